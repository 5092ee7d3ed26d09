// target[m][n] = left[m][k] x right[k][n], all dense f32.
//
// A block makes a 128 x 128 tile and a thread 8 x 8 of it, as four 4 x 4 corners, so that a warp's
// reads of shared memory do not collide. Each sum runs in order of k, with every product rounded:
// that is what the CPU can repeat, and it rules out fused multiply-adds and the tensor cores.

constexpr i32 DEPTH = 8, HALF = TILE / 2, EACH = TILE * DEPTH / THREADS;

KERNEL(THREADS, 2) matmul(const Matmul args) {
  // Four floats of padding spread the transposing stores over the banks.
  __shared__ __align__(16) f32 lefts[2][DEPTH][TILE + 4], rights[2][DEPTH][TILE];
  const f32* left = reinterpret_cast<const f32*>(args.left);
  const f32* right = reinterpret_cast<const f32*>(args.right);
  const u32 across = (args.n + TILE - 1) / TILE;
  const i64 top = i64(blockIdx.x / across) * TILE, side = i64(blockIdx.x % across) * TILE;
  const i32 t = threadIdx.x, x = t % 16 * 4, y = t / 16 * 4;

  // Zeros beyond the edges add nothing.
  f32 next_left[EACH], next_right[EACH];
  const auto fetch = [&](i64 k) {
#pragma unroll
    for (i32 i = 0; i < EACH; i++) {
      const i32 at = t + i * THREADS;
      const i64 row = top + at / DEPTH, inner = k + at % DEPTH;
      next_left[i] = row < args.m && inner < args.k ? left[row * args.k + inner] : 0;
      const i64 line = k + at / TILE, column = side + at % TILE;
      next_right[i] = line < args.k && column < args.n ? right[line * args.n + column] : 0;
    }
  };

  f32 sums[8][8] = {};
  fetch(0);
  for (i64 k = 0; k < args.k; k += DEPTH) {
    const i32 buffer = k / DEPTH % 2;
#pragma unroll
    for (i32 i = 0; i < EACH; i++) {
      const i32 at = t + i * THREADS;
      lefts[buffer][at % DEPTH][at / DEPTH] = next_left[i];
      rights[buffer][at / TILE][at % TILE] = next_right[i];
    }
    __syncthreads();
    fetch(k + DEPTH);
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

  f32* target = reinterpret_cast<f32*>(args.target);
#pragma unroll
  for (i32 i = 0; i < 16; i++) {
    const i64 row = top + y + i / 8 * HALF + i / 2 % 4, column = side + x + i % 2 * HALF;
    if (row >= args.m || column >= args.n) continue;
    const f32* four = &sums[i / 2][i % 2 * 4];
    f32* out = target + row * args.n + column;
    if (args.n % 4 == 0) {
      *reinterpret_cast<float4*>(out) = {four[0], four[1], four[2], four[3]};
    } else {
#pragma unroll
      for (i32 j = 0; j < 4; j++) {
        if (column + j < args.n) out[j] = four[j];
      }
    }
  }
}
