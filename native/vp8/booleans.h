// VP8's arithmetic decoder, with the interface of the one in kernels/webp/booleans.cuh.
#pragma once

#include "core/bytes.h"

// Only the marked functions use these instructions, so the module loads on any x86-64.
#define AVX2 __attribute__((target("avx2,bmi,bmi2,lzcnt")))
#define DEVICE AVX2 inline __attribute__((always_inline))

namespace vispipe::vp8 {

using Share = u8;  // the probability of a zero, in 256ths

inline Share share_of(u32 probability) { return Share(probability); }

// The range is the top byte of its word, and the value's top byte lies beside it. They are shifted
// up only in the next decision, so that the count of leading zeros overlaps the multiplication.
class Booleans {
 public:
  static constexpr i32 SHARE_SHIFT = 48;  // where `choose` takes a share

  Booleans() = default;
  explicit Booleans(Bytes stream) : bytes_(stream.data) {}

  // The value must lie within the range, which every decision then keeps true.
  bool is_valid() const { return !bytes_.empty() && u8(bytes_[0]) < 255; }

  // Decides, and gives one of two words. It has no branch, since no CPU could predict it.
  DEVICE u64 choose(u64 shifted_share, u64 if_zero, u64 if_one) {
    const i64 shift = __builtin_clzll(range_);
    const u64 product = (range_ >> 56) * shifted_share << shift;
    const u64 split = (product + (UNIT - shifted_share)) & -UNIT;
    const u64 rest = (range_ << shift) - split;
    value_ <<= shift;
    spare_bits_ -= shift;
    if (__builtin_expect(spare_bits_ < 0, false)) refill();
    u64 reduced = value_;
    range_ = split;
    // A compiler would turn these three choices into one branch.
    asm("sub %[range], %[reduced]\n"
        "cmovae %[rest], %[range]\n"
        "cmovae %[if_one], %[chosen]\n"
        "cmovae %[reduced], %[value]"
        : [reduced] "+&r"(reduced), [range] "+&r"(range_), [chosen] "+&r"(if_zero),
          [value] "+&r"(value_)
        : [rest] "r"(rest), [if_one] "r"(if_one)
        : "cc");
    return if_zero;
  }

  DEVICE bool read(Share share = 128) { return choose(u64(share) << SHARE_SHIFT, 0, 1); }
  DEVICE bool decide(Share share) { return read(share); }

  // Gives whether the next decision would need a bit from beyond the stream's end.
  DEVICE bool has_run_out() const {
    return 8 * position_ - (spare_bits_ - __builtin_clzll(range_)) > 8 * i64(bytes_.size());
  }

 private:
  static constexpr u64 UNIT = u64(1) << 56;

  // Adds seven bytes, which are zeros beyond the stream's end.
  DEVICE void refill() {
    const i64 left = i64(bytes_.size()) - position_;
    u64 word = 0;
    if (left >= 8) {
      word = __builtin_bswap64(load<u64>(bytes_.data() + position_));
    } else {
      for (i64 i = 0; i < left; i++) word |= u64(u8(bytes_[position_ + i])) << (56 - 8 * i);
    }
    value_ |= word >> 8 << -spare_bits_;
    spare_bits_ += 56;
    position_ += 7;
  }

  u64 value_ = 0, range_ = 255 * UNIT;
  i64 spare_bits_ = -8;  // of the value, below its top byte
  i64 position_ = 0;     // of the next byte
  std::string_view bytes_;
};

}  // namespace vispipe::vp8
