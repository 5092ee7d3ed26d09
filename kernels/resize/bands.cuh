// A pass of a resize as a banded matrix product, in the integer arithmetic of the tensor cores.
//
// A warp makes a band of 16 neighbouring outputs for 32 lines, and takes 32 samples of each line in
// a step. With a lane's number as 4 g + t, the lane supplies samples 8 t .. 8 t + 7 (an octet) of
// lines 4 g .. 4 g + 3, and ends up with outputs 2 g and 2 g + 1 of lines 8 t .. 8 t + 7. So what
// one pass makes is already the octets that the next one needs.
#pragma once

// Where a band reads, in octets from the axis's `low`, and its weights: for each step and each of
// their three bytes, four words for each lane. Short weights have no middle byte.
struct Band {
  static constexpr i32 STEP_VECTORS = STEP_BYTES / 16;
  i32 first, last, steps, bits;
  bool is_short;
  uint4* weights;

  DEVICE Band(const Axis& axis, u64 scratch, i32 number)
      : bits(axis.bits), is_short(axis.short_weights) {
    const i32 begin = axis.first + BAND * number;
    const i32 end = least(begin + BAND, axis.first + axis.count);
    const i32 low = most<f64>(begin * axis.scale - axis.margin, axis.low);
    const i32 high = least<f64>(end * axis.scale + axis.margin, axis.high - 1);
    first = (low - axis.low) / 8;
    last = (high - axis.low) / 8;
    steps = least((last - first) / 4 + 1, axis.steps);
    weights = reinterpret_cast<uint4*>(scratch + axis.weights);
    weights += i64(number) * axis.steps * STEP_VECTORS;
  }

  // The word that holds one byte of an output's weights for four samples.
  DEVICE u32& word(i32 output, i32 quad, i32 byte) const {
    quad -= 2 * first;
    const i32 lane = output % BAND / 2 * 4 + quad % 8 / 2;
    uint4* vector = weights + i64(quad / 8) * STEP_VECTORS + 32 * byte + lane;
    return reinterpret_cast<u32*>(vector)[quad % 2 * 2 + output % 2];
  }
};

#ifdef __CUDA_ARCH__
#ifndef MMA_ARCH  // the tests set it, to run older GPUs' code on a newer one
#define MMA_ARCH __CUDA_ARCH__
#endif

// CUDA's mma.m16n8k32 for each of four sets of eight lines: sums += weights x samples.
template <bool SIGNED> DEVICE void multiply(uint4 a, const uint2 (&b)[4], i32 (&sums)[4][4]) {
#pragma unroll
  for (i32 j = 0; j < 4; j++) {
    i32* d = sums[j];
#if MMA_ARCH >= 800
#define MMA(type)                                                                       \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".u8.s32 "                          \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                  \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b[j].x), "r"(b[j].y))
    if constexpr (SIGNED) MMA("s8");
    else MMA("u8");
#else
    const u32 weights[4] = {a.x, a.y, a.z, a.w};
#pragma unroll
    for (i32 part = 0; part < 4; part++) {
      const u32 four_weights = weights[part], samples = part < 2 ? b[j].x : b[j].y;
      i32* pair = d + part % 2 * 2;
#if MMA_ARCH >= 750
#define MMA(type)                                                                       \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".u8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(pair[0]), "+r"(pair[1]) : "r"(four_weights), "r"(samples))
      if constexpr (SIGNED) MMA("s8");
      else MMA("u8");
#else  // no tensor cores: the lanes fetch each other's operands
#pragma unroll
      for (i32 i = 0; i < 8; i++) {
        const u32 x = __shfl_sync(WHOLE_WARP, samples, threadIdx.x % 4 * 8 + i);
        const u32 w = __shfl_sync(WHOLE_WARP, four_weights, i % 4, 4);
        i32& sum = pair[i / 4];
        if constexpr (SIGNED) asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(w));
        else sum = __dp4a(x, w, u32(sum));
      }
#endif
    }
#endif
  }
}
#endif

// For each channel, an octet of each of four lines.
using Octets = uint2[3][4];

// Gives each channel's two octets of results. `load(octet, octets)` supplies the lane's samples.
template <bool SHORT, class Load>
DEVICE void resample(const Band& band, uint4 (&results)[3], Load load) {
  const i32 lane = threadIdx.x % 32;
  i32 sums[3][4][4];
#pragma unroll
  for (i32 i = 0; i < 48; i++) sums[i / 16][i / 4 % 4][i % 4] = 1 << (band.bits - 1);
#pragma unroll 1
  for (i32 step = 0; step < band.steps; step++) {
    const uint4* at = band.weights + i64(step) * Band::STEP_VECTORS + lane;
    const uint4 low = __ldg(at), high = __ldg(at + 64);
    const uint4 middle = SHORT ? uint4{} : __ldg(at + 32);
    // The compiler moves those loads behind the samples', to spare registers.
    prefetch(at), prefetch(at + 64);
    if (!SHORT) prefetch(at + 32);
    Octets octets;
    load(least(band.first + 4 * step + lane % 4, band.last), octets);  // beyond it, weights are 0
#pragma unroll
    for (i32 c = 0; c < 3; c++) {
      i32 upper[4][4] = {};
      multiply<true>(high, octets[c], upper);
      if constexpr (!SHORT) {
#pragma unroll
        for (i32 i = 0; i < 16; i++) upper[i / 4][i % 4] *= 256;
        multiply<false>(middle, octets[c], upper);
      }
#pragma unroll
      for (i32 i = 0; i < 16; i++) sums[c][i / 4][i % 4] += u32(upper[i / 4][i % 4]) << 8;
      multiply<false>(low, octets[c], sums[c]);
    }
  }
#pragma unroll
  for (i32 c = 0; c < 3; c++) {
    i32 levels[4][4];
#pragma unroll
    for (i32 i = 0; i < 16; i++) levels[i / 4][i % 4] = sums[c][i % 4][i / 4] >> band.bits;
    results[c] = {saturate_quad(levels[0]), saturate_quad(levels[1]), saturate_quad(levels[2]),
                  saturate_quad(levels[3])};
  }
}
