// torch's resize in f32, as in ../interpolation.cuh. The detail of some terms is how many of them,
// after the first, are rounded before they are added.

fn with_term(total: Bits, terms: Terms, i: u32, value: Bits) -> Bits {
  let weight = Bits(weight_of(terms, i), 0);
  if i > terms.detail { return fused_f32(value, weight, total); }
  let term = mul_f32(value, weight);
  return select(add_f32(total, term), term, i == 0);
}

fn blend(y: Terms, x: Terms, channel: u32) -> Bits {
  var total = Bits();
  for (var i = 0u; i < y.count; i++) {
    var line = Bits();
    for (var j = 0u; j < x.count; j++) {
      line = with_term(line, x, j, value_of(y, i, x, j, channel));
    }
    total = with_term(total, y, i, line);
  }
  return total;
}
