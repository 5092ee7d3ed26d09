// target[m][n] = left[m][k] x right[k][n], all dense f32.
//
// A block makes a 128 x 128 tile and a thread 8 x 8 of it, as four 4 x 4 corners, so that a warp's
// reads of shared memory do not collide. Each sum runs in order of k, with every product rounded:
// that is what the CPU can repeat, and it rules out fused multiply-adds and the tensor cores.
// Every other instruction takes the turn of a multiplication or an addition, so the loop has few.
#include "common/cast.cuh"

constexpr i32 DEPTH = 16, HALF = TILE / 2;
constexpr i32 PART = 4 * THREADS / TILE;  // the depth that a block fetches, four floats a thread

// Four neighbours, of which `count` exist. Zeros stand for the others, and add nothing.
DEVICE float4 load_some(const f32* source, i64 count) {
  const auto one = [&](i32 i) { return i < count ? __ldg(source + i) : 0.0f; };
  return {one(0), one(1), one(2), one(3)};
}

KERNEL(THREADS, 2) matmul(const Matmul args) {
  // Four floats of padding spread the transposing stores over the banks.
  __shared__ __align__(16) f32 lefts[2][DEPTH][TILE + 4], rights[2][DEPTH][TILE];
  const u32 across = (args.n + TILE - 1) / TILE;
  const i64 top = i64(blockIdx.x / across) * TILE, side = i64(blockIdx.x % across) * TILE;
  const i32 t = threadIdx.x, x = t % 16 * 4, y = t / 16 * 4;

  // Beyond the edges, a thread fetches the first row or column. Those sums are never stored.
  const i32 left_row = t / (PART / 4), left_inner = t % (PART / 4) * 4;
  const i32 right_inner = t / (TILE / 4), right_column = t % (TILE / 4) * 4;
  const i64 row = top + left_row < args.m ? top + left_row : 0;
  const i64 column = side + right_column < args.n ? side + right_column : 0;
  const f32* left = reinterpret_cast<const f32*>(args.left) + row * args.k + left_inner;
  const f32* right = reinterpret_cast<const f32*>(args.right) + right_inner * args.n + column;
  const bool is_aligned = (args.left | args.right | 4 * (args.k | args.n)) % 16 == 0;

  float4 next_left[DEPTH / PART], next_right[DEPTH / PART];
  const auto fetch = [&](i64 terms) {
    if (is_aligned && terms >= DEPTH) {
#pragma unroll
      for (i32 i = 0; i < DEPTH / PART; i++) {
        next_left[i] = __ldg(reinterpret_cast<const float4*>(left + i * PART));
        next_right[i] = __ldg(reinterpret_cast<const float4*>(right + i * PART * args.n));
      }
    } else {
#pragma unroll
      for (i32 i = 0; i < DEPTH / PART; i++) {
        const bool has_line = i * PART + right_inner < terms;
        next_left[i] = load_some(left + i * PART, terms - i * PART - left_inner);
        next_right[i] = load_some(right + i * PART * args.n, has_line ? args.n - column : 0);
      }
    }
    left += DEPTH;
    right += DEPTH * args.n;
  };

  f32 sums[8][8] = {};
  fetch(args.k);
  i32 buffer = 0;
#pragma unroll 1
  for (i64 terms = args.k; terms > 0; terms -= DEPTH, buffer ^= 1) {
#pragma unroll
    for (i32 i = 0; i < DEPTH / PART; i++) {
      const f32 four[] = {next_left[i].x, next_left[i].y, next_left[i].z, next_left[i].w};
#pragma unroll
      for (i32 j = 0; j < 4; j++) lefts[buffer][i * PART + left_inner + j][left_row] = four[j];
      f32* line = rights[buffer][i * PART + right_inner];
      *reinterpret_cast<float4*>(line + right_column) = next_right[i];
    }
    __syncthreads();
    if (terms > DEPTH) fetch(terms - DEPTH);
#pragma unroll 8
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

  const bool has_vectors = (args.target | 4 * args.n) % 16 == 0;
#pragma unroll
  for (i32 i = 0; i < 16; i++) {
    const i64 row = top + y + i / 8 * HALF + i / 2 % 4, column = side + x + i % 2 * HALF;
    if (row >= args.m || column >= args.n) continue;
    f32 four[4];
#pragma unroll
    for (i32 j = 0; j < 4; j++) four[j] = canonical(sums[i / 2][i % 2 * 4 + j]);
    f32* out = reinterpret_cast<f32*>(args.target) + row * args.n + column;
    if (has_vectors) {
      *reinterpret_cast<float4*>(out) = {four[0], four[1], four[2], four[3]};
    } else {
#pragma unroll
      for (i32 j = 0; j < 4; j++) {
        if (column + j < args.n) out[j] = four[j];
      }
    }
  }
}
