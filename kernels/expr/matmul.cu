// target[m][n] = left[m][k] x right[k][n], all dense f32.
//
// A block makes a 128 x 128 tile and a thread 8 x 8 of it, as four 4 x 4 corners, so that a warp's
// reads of shared memory do not collide. Each sum runs in order of k, with every product rounded:
// that is what the CPU can repeat, and it rules out fused multiply-adds and the tensor cores.
// A load or an index takes the turn of a multiplication or an addition, so the loop has few.
#include "common/cast.cuh"

constexpr i32 DEPTH = 16, HALF = TILE / 2;
static_assert(THREADS == 4 * HALF);

// Starts a copy to shared memory. From sm_80 on it needs no register, and the sums leave few.
template <class T> DEVICE void start_copy(f32* target, const f32* source) {
#if __CUDA_ARCH__ >= 800
  const u32 shared = __cvta_generic_to_shared(target);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
               :: "r"(shared), "l"(source), "n"(sizeof(T)) : "memory");
#else
  *reinterpret_cast<T*>(target) = __ldg(reinterpret_cast<const T*>(source));
#endif
}

DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

KERNEL(THREADS, 2) matmul(const Matmul args) {
  // Eight floats of padding spread the transposing copies over the banks.
  __shared__ __align__(16) f32 lefts[2][DEPTH][TILE + 8], rights[2][DEPTH][TILE];
  const f32* left = reinterpret_cast<const f32*>(args.left);
  const f32* right = reinterpret_cast<const f32*>(args.right);
  const u32 across = (args.n + TILE - 1) / TILE;
  const i64 top = i64(blockIdx.x / across) * TILE, side = i64(blockIdx.x % across) * TILE;
  const u32 t = threadIdx.x, x = t % 16 * 4, y = t / 16 * 4;

  // Beyond the last row or column, a thread copies the first. Those sums are never stored.
  const auto row_at = [&](u32 i) { return left + (top + i < args.m ? top + i : 0) * args.k; };
  const auto column_at = [&](u32 i) { return right + (side + i < args.n ? side + i : 0); };
  const f32* upper = row_at(t / 4) + t % 4;
  const f32* lower = row_at(t / 4 + HALF) + t % 4;
  const f32* line = column_at(t % 32 * 4) + t / 32 * args.n;
  const bool has_vectors = (args.right | args.target | 4 * args.n) % 16 == 0;

  const auto fetch = [&](i64 k, i32 buffer) {
    if (has_vectors && k + DEPTH <= args.k) {
#pragma unroll
      for (i32 i = 0; i < DEPTH; i += 4) {
        start_copy<f32>(&lefts[buffer][i + t % 4][t / 4], upper + i);
        start_copy<f32>(&lefts[buffer][i + t % 4][t / 4 + HALF], lower + i);
      }
#pragma unroll
      for (i32 i = 0; i < DEPTH; i += THREADS / 32) {
        start_copy<float4>(&rights[buffer][i + t / 32][t % 32 * 4], line + i * args.n);
      }
      upper += DEPTH;
      lower += DEPTH;
      line += DEPTH * args.n;
      return;
    }
    // Zeros beyond the last term add nothing.
#pragma unroll 1
    for (u32 i = t; i < DEPTH * TILE; i += THREADS) {
      f32* of_left = &lefts[buffer][i % DEPTH][i / DEPTH];
      if (k + i % DEPTH < args.k) start_copy<f32>(of_left, row_at(i / DEPTH) + k + i % DEPTH);
      else *of_left = 0;
      f32* of_right = &rights[buffer][i / TILE][i % TILE];
      const i64 inner = k + i / TILE;
      if (inner < args.k) start_copy<f32>(of_right, column_at(i % TILE) + inner * args.n);
      else *of_right = 0;
    }
  };

  f32 sums[8][8] = {};
  fetch(0, 0);
#pragma unroll 1
  for (i64 k = 0; k < args.k; k += DEPTH) {
    const i32 buffer = u32(k) / DEPTH % 2;
    finish_copies();
    if (k + DEPTH < args.k) fetch(k + DEPTH, buffer ^ 1);
#pragma unroll
    for (i32 inner = 0; inner < DEPTH; inner++) {
      f32 a[8], b[8];
#pragma unroll
      for (i32 i = 0; i < 8; i++) {
        a[i] = lefts[buffer][inner][y + i / 4 * HALF + i % 4];
        b[i] = rights[buffer][inner][x + i / 4 * HALF + i % 4];
      }
#pragma unroll
      for (i32 i = 0; i < 64; i++) sums[i / 8][i % 8] += a[i / 8] * b[i % 8];
    }
  }

#pragma unroll
  for (i32 i = 0; i < 16; i++) {
    const i64 row = top + y + i / 8 * HALF + i / 2 % 4, column = side + x + i % 2 * HALF;
    if (row >= args.m || column >= args.n) continue;
    f32 four[4];
#pragma unroll
    for (i32 j = 0; j < 4; j++) four[j] = canonical(sums[i / 2][i % 2 * 4 + j]);
    f32* out = reinterpret_cast<f32*>(args.target) + row * args.n + column;
    if (has_vectors) {
      __stwb(reinterpret_cast<float4*>(out), float4{four[0], four[1], four[2], four[3]});
    } else {
#pragma unroll
      for (i32 j = 0; j < 4; j++) {
        if (column + j < args.n) out[j] = four[j];
      }
    }
  }
}
