// From indexed blocks to RGB planes, in libjpeg-turbo's integer arithmetic. Only the part of the
// image that the geometry reads is made, and coefficients never leave the chip.

// Beyond these, libjpeg-turbo's C and SIMD code disagree, so only Pillow can give its pixels.
constexpr i32 LARGEST_COEFFICIENT = 16383, LARGEST_SAMPLE = 511;

// One pass of the accurate integer IDCT over eight values, `STRIDE` apart.
template <i32 STRIDE, i32 SHIFT> DEVICE void idct_pass(i32* v) {
  const i32 d1 = v[STRIDE], d2 = v[2 * STRIDE], d3 = v[3 * STRIDE];
  const i32 d5 = v[5 * STRIDE], d6 = v[6 * STRIDE], d7 = v[7 * STRIDE];
  const i32 sum = (v[0] + v[4 * STRIDE]) * 8192 + (1 << (SHIFT - 1));
  const i32 difference = (v[0] - v[4 * STRIDE]) * 8192 + (1 << (SHIFT - 1));
  const i32 outer = 10703 * d2 + 4433 * d6, inner = 4433 * d2 - 10704 * d6;
  const i32 even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
  // The near-duplicates among these constants are libjpeg's.
  const i32 odd[4] = {
      11363 * d1 + 9633 * d3 + 6437 * d5 + 2260 * d7,
      9633 * d1 - 2259 * d3 - 11362 * d5 - 6436 * d7,
      6437 * d1 - 11362 * d3 + 2261 * d5 + 9633 * d7,
      2260 * d1 - 6436 * d3 + 9633 * d5 - 11363 * d7,
  };
#pragma unroll
  for (i32 i = 0; i < 4; i++) {
    v[i * STRIDE] = (even[i] + odd[i]) >> SHIFT;
    v[(7 - i) * STRIDE] = (even[i] - odd[i]) >> SHIFT;
  }
}

template <i32 LOW, i32 HIGH> DEVICE bool all_within(const i32 (&values)[64]) {
  u32 widest = 0;
#pragma unroll
  for (i32 i = 0; i < 64; i++) widest = most(widest, u32(values[i] - LOW));
  return widest <= HIGH - LOW;
}

DEVICE uint2 saturate_octet(const i32* v) { return {saturate_quad(v), saturate_quad(v + 4)}; }

// The work of the kernel jpeg_idct, in which a thread makes one 8 x 8 block, and a block of threads
// stays within one component. `decode` gives the dequantised coefficients, and a status.
template <class Decode> DEVICE void transform(const Decoding& args, Decode decode) {
  const Image image = Image::of_block(args, &File::first_idct);
  if (image.status) return;
  const Frame& frame = image.frame;
  const i32 block_in_file = blockIdx.x - image.file.first_idct;
  const i32 c = (block_in_file >= frame.components[1].first_idct) +
                (block_in_file >= frame.components[2].first_idct);
  const Component& component = frame.components[c];
  const u32 index = (block_in_file - component.first_idct) * IDCT_THREADS + threadIdx.x;
  const u32 row = index / component.columns, column = index % component.columns;
  if (row >= u32(component.rows)) return;
  i32 v[64];
  const u32 status = decode(image, c, component.top + row, component.left + column, v);
  if (status) return image.reject(status);

#pragma unroll
  for (i32 i = 0; i < 8; i++) idct_pass<8, 11>(v + i);
  if (!all_within<-LARGEST_COEFFICIENT, LARGEST_COEFFICIENT>(v)) return image.reject(OUT_OF_RANGE);
#pragma unroll
  for (i32 i = 0; i < 8; i++) idct_pass<1, 18>(v + 8 * i);
  if (!all_within<-LARGEST_SAMPLE - 1, LARGEST_SAMPLE>(v)) return image.reject(OUT_OF_RANGE);

  const i32 pitch = component.columns;
  uint2* out = image.scratch<uint2>(component.plane) + i64(row) * 8 * pitch + column;
#pragma unroll
  for (i32 i = 0; i < 64; i++) v[i] += 128;
#pragma unroll
  for (i32 line = 0; line < 8; line++) out[line * pitch] = saturate_octet(v + 8 * line);
}

// A component at the image's resolution: eight samples of row `y`, from a multiple of eight.
DEVICE void upsample(const u8* scratch, const Component& component, i32 y, i32 x, i32 (&out)[8]) {
  const i32 wide = component.widening, tall = component.heightening;
  const i32 last = component.width - 1;
  const auto line = [&](i32 row) {
    row = clamp(row, 0, component.height - 1) - 8 * component.top;
    return scratch + component.plane + i64(row * component.columns - component.left) * 8;
  };
  const u8* near = line(tall == 1 ? y : tall == 2 ? y / 2 : y / tall);

  if (wide == 1 && tall == 1) {
    const uint2 words = __ldg(reinterpret_cast<const uint2*>(near + x));
#pragma unroll
    for (i32 i = 0; i < 8; i++) out[i] = byte_of(i < 4 ? words.x : words.y, i % 4);
  } else if (wide == 2 && tall <= 2 && last >= 2) {
    // Three parts of the nearer sample to one of the further, in each direction that doubles.
    const u8* far = tall == 2 ? line(y / 2 + (y % 2 ? 1 : -1)) : near;
    const i32 centre = x / 2, before = most(centre - 1, 0), after = least(centre + 4, last);
    const u32 nears = __ldg(reinterpret_cast<const u32*>(near + centre));
    const u32 fars = __ldg(reinterpret_cast<const u32*>(far + centre));
    i32 blend[6];
    blend[0] = 3 * __ldg(near + before) + __ldg(far + before);
    blend[5] = 3 * __ldg(near + after) + __ldg(far + after);
#pragma unroll
    for (i32 i = 0; i < 4; i++) {
      blend[i + 1] = centre + i > last ? blend[5] : 3 * byte_of(nears, i) + byte_of(fars, i);
    }
    const i32 left_bias = tall == 2 ? 8 : 4, right_bias = tall == 2 ? 7 : 8;
#pragma unroll
    for (i32 i = 0; i < 4; i++) {
      out[2 * i] = (3 * blend[i + 1] + blend[i] + left_bias) >> 4;
      out[2 * i + 1] = (3 * blend[i + 1] + blend[i + 2] + right_bias) >> 4;
    }
  } else if (wide == 1 && tall == 2) {
    const u8* far = line(y / 2 + (y % 2 ? 1 : -1));
#pragma unroll
    for (i32 i = 0; i < 8; i++) out[i] = (3 * near[x + i] + far[x + i] + 1 + y % 2) >> 2;
  } else {
#pragma unroll
    for (i32 i = 0; i < 8; i++) out[i] = near[least((x + i) / wide, last)];
  }
}

// A thread makes eight pixels of COLOUR_ROWS rows.
KERNEL(THREADS) jpeg_colour(const Decoding args) {
  const Image image = Image::of_block(args, &File::first_colour);
  if (image.status) return;
  const Frame frame = image.frame;  // a copy, or each store would make the compiler read it again
  const u32 index = (blockIdx.x - image.file.first_colour) * THREADS + threadIdx.x;
  const u32 octets = frame.columns / 8;
  const u32 first = index / octets * COLOUR_ROWS, octet = index % octets;
  uint2* out = image.scratch<uint2>(frame.rgb) + octet;
  for (i32 row = first; row < least<i32>(first + COLOUR_ROWS, frame.rows); row++) {
    i32 samples[3][8];
#pragma unroll
    for (i32 c = 0; c < 3; c++) {
      const i32 y = frame.top + row, x = frame.left + 8 * octet;
      upsample(image.scratch<u8>(0), frame.components[c], y, x, samples[c]);
    }
    if (!frame.is_rgb) {
#pragma unroll
      for (i32 i = 0; i < 8; i++) {
        const i32 luma = samples[0][i] * 65536 + 32768;
        const i32 blue = samples[1][i] - 128, red = samples[2][i] - 128;
        samples[0][i] = (luma + 91881 * red) >> 16;
        samples[1][i] = (luma - 22554 * blue - 46802 * red) >> 16;
        samples[2][i] = (luma + 116130 * blue) >> 16;
      }
    }
#pragma unroll
    for (i32 c = 0; c < 3; c++) {
      out[u64(c * frame.rows + row) * octets] = saturate_octet(samples[c]);
    }
  }
}
