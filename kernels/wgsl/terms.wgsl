// What the resizes share. Their target is rows x columns x 3, and each adds `blend`, which makes
// one channel of one pixel from the terms of its row and of its column.
//
// The host computes the terms, since that takes f64: see native/bind_terms.cpp.

// The terms of one output along one axis. One in the border has none.
struct Terms { count: u32, detail: u32, address: u32 }

fn terms_at(address: u32) -> Terms { return Terms(word(address), word(address + 4), address + 8); }
fn sample_of(terms: Terms, i: u32) -> u32 { return word(terms.address + 8 * i); }
fn weight_of(terms: Terms, i: u32) -> u32 { return word(terms.address + 8 * i + 4); }

fn address_of(y: Terms, i: u32, x: Terms, j: u32, channel: u32) -> u32 {
  let pixel = args.pixels + sample_of(y, i) * args.down + sample_of(x, j) * args.across;
  return pixel + channel * args.deep;
}

// Reads f32 pixels, or 8-bit ones through a table of each channel's levels.
fn value_of(y: Terms, i: u32, x: Terms, j: u32, channel: u32) -> Bits {
  let address = address_of(y, i, x, j, channel);
  if args.levels == 0 { return load_32(address); }
  return load_32(args.levels + 4 * (256 * channel + load_8(address).x));
}

fn element(index: u32) -> Bits {
  let channel = args.first_channel + index % args.channels;
  let pixel = index / args.channels;
  let y = terms_at(args.rows + pixel / args.width * args.row_bytes);
  let x = terms_at(args.columns + pixel % args.width * args.column_bytes);
  if y.count == 0 || x.count == 0 { return Bits(args.fill >> (8 * channel) & 0xFF, 0); }
  return blend(y, x, channel);
}
