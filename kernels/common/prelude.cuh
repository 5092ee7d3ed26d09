// Types and helpers for every kernel. NVRTC has no standard headers, so nothing is included.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;

#define DEVICE __device__ __forceinline__
// Every kernel takes one struct, whose one definition the host's code shares.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

constexpr u32 WHOLE_WARP = 0xFFFFFFFF;

template <class T> DEVICE T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T most(T a, T b) { return a > b ? a : b; }
template <class T> DEVICE T clamp(T x, T low, T high) { return least(most(x, low), high); }

template <class To, class From> DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

DEVICE u32 byte_of(u32 word, i32 i) { return __byte_perm(word, 0, 0x4440 + i); }

// Four values, each clamped to 0..255, as the bytes of a word.
DEVICE u32 saturate_quad(const i32* v) {
  u32 word = 0;
#if __CUDA_ARCH__ >= 720
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(v[3]), "r"(v[2]));
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(v[1]), "r"(v[0]));
#else
  for (i32 i = 0; i < 4; i++) word |= u32(clamp(v[i], 0, 255)) << 8 * i;
#endif
  return word;
}

// Stores 16 or 32 bits in global memory. For a plain `if`, the compiler would branch.
template <class T> DEVICE void store_if(bool is_due, T* target, T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}"
                 :: "r"(u32(is_due)), "l"(target), "r"(value));
  } else {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2;}"
                 :: "r"(u32(is_due)), "l"(target), "h"(value));
  }
#else
  if (is_due) *target = value;
#endif
}

// Reads eight constant bytes, and has the L2 cache fetch the rest of their line.
DEVICE uint2 load_with_line(const uint2* source) {
#if __CUDA_ARCH__ >= 750
  uint2 pair;
  asm("ld.global.nc.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(pair.x), "=r"(pair.y) : "l"(source));
  return pair;
#else
  return __ldg(source);
#endif
}

DEVICE void prefetch(const void* source) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" :: "l"(source));
#endif
}

// A launch serves a whole batch: each job owns a run of blocks, which starts at its `first` field.
template <class Job>
DEVICE i32 job_of_block(const Job* jobs, i32 count, i64 Job::*first, u32 block = blockIdx.x) {
  const auto has_begun = [&](i32 job) { return u32(jobs[job].*first) <= block; };
  // Jobs are often alike, and then a guess saves a chain of dependent loads.
  const i32 guess = least(i32((block + 0.5f) * __fdividef(count, gridDim.x)), count - 1);
  const i32 next = least(guess + 1, count - 1);
  if (has_begun(guess) & (guess == next | !has_begun(next))) return guess;
  i32 low = 0;
  while (count > 1) {
    const i32 half = count / 2;
    if (has_begun(low + half)) low += half;
    count -= half;
  }
  return low;
}

// Combines the values of all earlier threads of the block, and gives `total` those of all.
// Zero must be neutral. Every thread of the block must call this.
template <i32 THREADS, class T, class Combine>
DEVICE T scan_block(T value, T& total, Combine combine) {
  __shared__ T warps[THREADS / 32];
  const i32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (i32 distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(WHOLE_WARP, value, distance);
    if (lane >= distance) value = combine(earlier, value);
  }
  const T in_warp = __shfl_up_sync(WHOLE_WARP, value, 1);
  if (lane == 31) warps[warp] = value;
  __syncthreads();
  T before = 0;
  total = 0;
  for (i32 w = 0; w < THREADS / 32; w++) {
    if (w == warp) before = total;
    total = combine(total, warps[w]);
  }
  __syncthreads();  // the next call overwrites `warps`
  return lane ? combine(before, in_warp) : before;
}

template <i32 THREADS, class T> DEVICE T sum_block(T value, T& total) {
  return scan_block<THREADS>(value, total, [](T a, T b) { return a + b; });
}
