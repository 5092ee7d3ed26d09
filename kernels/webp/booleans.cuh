// VP8's arithmetic decoder. Each decision needs the last, so their latency is a file's time.
//
// The format keeps a range of 8 bits, and shifts it up after each decision. Here the range and the
// value are whole numbers below 2^24, held in floats, so the exponent does that shift for free.
// Every operation is exact, but for the one that rounds down as the format does.
//
// A decision needs a range of at least 2^7, and takes up to 7 bits of it. A refill brings it to
// 2^23 or more, which lasts for three decisions, or for a sign and three more.
#pragma once

using Share = f32;  // of the range, which a zero has

// The probability is in 256ths.
DEVICE Share share_of(u32 probability) { return f32(probability) * (1.f / 256); }

class Booleans {
 public:
  DEVICE Booleans(const Picture& picture, const Stream& from)
      : words(reinterpret_cast<const u32*>(picture.words)), stream(from) {
    fetch();
  }

  // Decides without a refill. A share of 1 gives zero, and leaves the stream as it is.
  DEVICE bool decide(Share share) {
    return split_range(share, bit_cast<f32>(bit_cast<u32>(stream.range) & EXPONENT));
  }

  // Refills and decides.
  DEVICE bool read(Share share = 0.5f) {
    const u32 range = bit_cast<u32>(stream.range);
    const u32 unwanted = (range >> 23) - (TOP_EXPONENT - 32);  // of the stream's next 32 bits
    const u32 fresh = __funnelshift_rc(__funnelshift_l(low, high, stream.position), 0, unwanted);
    const f32 scale = bit_cast<f32>(((TOP_EXPONENT + 127) << 23) - (range & EXPONENT));
    stream.value = fmaf(stream.value, scale, f32(fresh));
    stream.range = bit_cast<f32>((range & ~EXPONENT) | TOP_EXPONENT << 23);
    stream.position += 32 - unwanted;
    fetch();
    return split_range(share, 1 << 23);
  }

  // Gives whether the next decision would need a bit from beyond the stream's end.
  DEVICE bool has_run_out() const {
    const u32 spare_bits = (bit_cast<u32>(stream.range) >> 23) - (127 + 7);
    return stream.position - spare_bits > stream.end;
  }

  DEVICE const Stream& state() const { return stream; }
  DEVICE void prefetch_ahead() const { prefetch(words + stream.position / 32 + 32); }

 private:
  static constexpr u32 EXPONENT = 0x7F800000, TOP_EXPONENT = 127 + 23;

  // `top` is the range's highest bit, and the format's unit is a 128th of that. A zero gets one
  // unit and its share of the rest, rounded down: a sum with 2^23 units has no room for a fraction.
  DEVICE bool split_range(Share share, f32 top) {
    const f32 rest = fmaf(top, -1.f / 128, stream.range);
    const f32 rounded = __fmaf_rz(rest, share, top * 65536);
    const f32 split = fmaf(top, 1.f / 128 - 65536, rounded);
    const bool is_one = stream.value >= split;
    stream.range = is_one ? stream.range - split : split;
    stream.value = is_one ? stream.value - split : stream.value;
    return is_one;
  }

  // The words arrive while the next decisions are made.
  DEVICE void fetch() {
    const u32* next = words + stream.position / 32;
    high = __ldg(next);
    low = __ldg(next + 1);
  }

  const u32* words;
  Stream stream;
  u32 high, low;
};
