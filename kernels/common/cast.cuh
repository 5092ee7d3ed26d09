// The narrow float types, and the one rule that converts between any two types.
// vispipe/base/dtypes.py is its twin. The integer code defines the narrow types; where a GPU has
// an instruction with the same results, it takes that code's place.
#pragma once
#include "common/prelude.cuh"

template <class Bits, i32 MANTISSA, i32 BIAS, u32 LARGEST, u32 NOT_A_NUMBER, bool INFINITE>
struct Narrow {
  Bits bits;

  static constexpr i32 SHIFT = 23 - MANTISSA, SIGN = 8 * sizeof(Bits) - 1;
  static constexpr bool SATURATES = sizeof(Bits) == 1;

  DEVICE f32 widen() const {
    if (BIAS == 127) return bit_cast<f32>(u32(bits) << 16);
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Bits) == 2) {
      f32 wide;
      asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
      return wide;
    }
#endif
    const u32 magnitude = bits & ((1u << SIGN) - 1), sign = u32(bits >> SIGN) << 31;
    // The product moves the exponent to f32's bias, and makes subnormals normal.
    const f32 finite = bit_cast<f32>(magnitude << SHIFT) * bit_cast<f32>((254u - BIAS) << 23);
    const u32 special = INFINITE && magnitude == LARGEST + 1 ? 0x7F800000 : 0x7FC00000;
    return bit_cast<f32>((magnitude > LARGEST ? special : bit_cast<u32>(finite)) | sign);
  }

  static DEVICE Narrow round(f32 x) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Bits) == 2) {
      u32 pair;  // the forms for one value are slower
      if (BIAS == 127) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(x));
      else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(x));
      return {Bits(x != x ? NOT_A_NUMBER : pair)};
    }
#endif
    const u32 all = bit_cast<u32>(x), magnitude = all & 0x7FFFFFFF;
    const u32 to_even = (1u << (SHIFT - 1)) - 1 + (all >> SHIFT & 1);
    if (BIAS == 127) return {Bits(x != x ? NOT_A_NUMBER : (all + to_even) >> 16)};
    // Adding this makes the f32 adder round at the spacing of our subnormals.
    const u32 magic = (127u + 1 - BIAS + SHIFT) << 23;
    const u32 subnormal = bit_cast<u32>(bit_cast<f32>(magnitude) + bit_cast<f32>(magic)) - magic;
    const u32 normal = (magnitude - ((127u - BIAS) << 23) + to_even) >> SHIFT;
    const u32 code = magnitude < (128u - BIAS) << 23 ? subnormal : normal;
    const u32 number = least(code, SATURATES ? LARGEST : LARGEST + 1) | all >> 31 << SIGN;
    return {Bits(x != x ? NOT_A_NUMBER : number)};
  }

  DEVICE Narrow canonical() const {
    return {(bits & ((1u << SIGN) - 1)) > LARGEST + INFINITE ? Bits(NOT_A_NUMBER) : bits};
  }
};

using f16 = Narrow<u16, 10, 15, 0x7BFF, 0x7E00, true>;
using bf16 = Narrow<u16, 7, 127, 0x7F7F, 0x7FC0, true>;
using f8e4m3 = Narrow<u8, 3, 7, 0x7E, 0x7F, false>;
using f8e5m2 = Narrow<u8, 2, 15, 0x7B, 0x7E, true>;

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;
template <class T> constexpr bool WIDE = SAME<T, f32> || SAME<T, f64>;
template <class T>
constexpr bool NARROW = SAME<T, f16> || SAME<T, bf16> || SAME<T, f8e4m3> || SAME<T, f8e5m2>;
template <class T> constexpr bool SIGNED = T(-1) < T(0);
template <class T> constexpr u64 HIGHEST = ~0ull >> (64 - 8 * sizeof(T) + SIGNED<T>);
template <class T> constexpr i64 LOWEST = SIGNED<T> ? -i64(HIGHEST<T>) - 1 : 0;

// To f32, marking any loss in the last bit, so that a second rounding is still right.
template <class T> DEVICE f32 round_to_odd(T x) {
  if constexpr (SAME<T, f32> || sizeof(T) <= 2) {
    return f32(x);
  } else {
    if constexpr (sizeof(T) == 8 && !WIDE<T>) {
      if (fabs(f64(x)) >= 9007199254740992.0 && (x & 0x7FF)) x = (x | 0xFFF) ^ 0x7FF;
    }
    const f64 wide = f64(x);
    const f32 single = f32(wide);
    const u32 towards_zero = bit_cast<u32>(single) - (fabs(f64(single)) > fabs(wide));
    return bit_cast<f32>(towards_zero | (f64(single) != wide));
  }
}

template <class To, class From> DEVICE To cast(From x) {
  if constexpr (SAME<To, From>) {
    return x;
  } else if constexpr (NARROW<From>) {
    return cast<To>(x.widen());
  } else if constexpr (SAME<To, bool>) {
    return x != 0;
  } else if constexpr (NARROW<To>) {
    return To::round(round_to_odd(x));
  } else if constexpr (WIDE<To> || SAME<From, bool>) {
    return To(x);
  } else if constexpr (WIDE<From>) {
    // A highest value that the float cannot hold rounds up to the first one out of range.
    if (x >= From(HIGHEST<To>)) return To(HIGHEST<To>);
    return x <= From(LOWEST<To>) ? To(LOWEST<To>) : x != x ? To(0) : To(x);
  } else {
    if constexpr (LOWEST<From> < LOWEST<To>) x = most(x, From(LOWEST<To>));
    if constexpr (HIGHEST<From> > HIGHEST<To>) x = least(x, From(HIGHEST<To>));
    return To(x);
  }
}

// The value as it is stored: every NaN is positive and quiet, with no payload.
template <class T> DEVICE T canonical(T x) {
  if constexpr (NARROW<T>) {
    return x.canonical();
  } else if constexpr (SAME<T, f32>) {
    return bit_cast<f32>(x != x ? 0x7FC00000u : bit_cast<u32>(x));
  } else if constexpr (SAME<T, f64>) {
    return bit_cast<f64>(x != x ? 0x7FF8000000000000ull : bit_cast<u64>(x));
  } else {
    return x;
  }
}

template <class T, i32 N> DEVICE void make_canonical(T (&values)[N]) {
  if constexpr (SAME<T, bf16> || SAME<T, f16>) {
    // Testing two at a time is cheaper, and nearly always enough: only a NaN carries into the sign.
    u32 carries = 0;
#pragma unroll
    for (i32 i = 0; i < N; i += 2) {
      u32 pair;
      memcpy(&pair, values + i, sizeof pair);
      carries |= (pair & 0x7FFF7FFF) + (SAME<T, bf16> ? 0x007F007F : 0x03FF03FF);
    }
    if ((carries & 0x80008000) == 0) return;
  }
#pragma unroll
  for (i32 i = 0; i < N; i++) values[i] = canonical(values[i]);
}

// The primitives of vispipe/expr/evaluate.py that C++ cannot spell directly.
template <class T> DEVICE T choose(bool first, T a, T b) { return first ? a : b; }
// In the top half of a register, where comparisons have put it already.
DEVICE bf16 choose(bool first, bf16 a, bf16 b) {
  return {u16(bit_cast<u32>(first ? a.widen() : b.widen()) >> 16)};
}
DEVICE f32 nearest(f32 x) { return rintf(x); }
DEVICE f64 nearest(f64 x) { return rint(x); }
template <class T> DEVICE T lesser(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T greater(T a, T b) { return a > b || a != a ? a : b; }
