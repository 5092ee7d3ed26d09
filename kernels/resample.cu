// The two passes of a resize, for a batch of images of any sizes and strides.
//
// `across` is the axis that the reference resizes first and `down` the other; the comments call
// their samples columns and rows, though a view may swap them. Between the passes, each word holds
// one channel of four rows, so that both passes can use four-byte dot products.
#include "resample_direct.cu"
#include "taps.cu"

// Four lines (a word each) of four samples (a byte each), for the three channels.
struct Quad {
  uint4 channel[3];
};

// For each line and channel, a sum for each byte of the weights.
struct Sums {
  i32 parts[3][4][3] = {};

  DEVICE void add(const Quad& quad, uint4 weights) {
#pragma unroll
    for (i32 c = 0; c < 3; c++) {
      const uint4 lines = quad.channel[c];
      const u32 words[4] = {lines.x, lines.y, lines.z, lines.w};
#pragma unroll
      for (i32 line = 0; line < 4; line++) {
        i32* part = parts[c][line];
        part[0] = __dp4a(words[line], weights.x, u32(part[0]));
        part[1] = __dp4a(words[line], weights.y, u32(part[1]));
        part[2] = dot_signed(words[line], weights.z, part[2]);
      }
    }
  }

  // The four lines' results as bytes.
  DEVICE u32 round(i32 c) const {
    i32 lines[4];
#pragma unroll
    for (i32 line = 0; line < 4; line++) {
      const i32* part = parts[c][line];
      const i32 sum = u32(part[0]) + (u32(part[1]) << 8) + (u32(part[2]) << 16) + (1 << (BITS - 1));
      lines[line] = sum >> BITS;
    }
    return saturate_quad(lines);
  }
};

// Reads 4 N bytes at any alignment. Three more bytes must follow them.
template <i32 N> DEVICE void load_unaligned(const u8* address, u32 (&words)[N]) {
  const u32 skew = reinterpret_cast<u64>(address) % 4;
  const u32* aligned = reinterpret_cast<const u32*>(address - skew);
  u32 raw[N + 1];
#pragma unroll
  for (i32 i = 0; i < N; i++) raw[i] = __ldg(aligned + i);
  raw[N] = skew ? __ldg(aligned + N) : 0;
#pragma unroll
  for (i32 i = 0; i < N; i++) words[i] = __funnelshift_r(raw[i], raw[i + 1], 8 * skew);
}

// The part of the source that a view reads.
struct Source {
  const u8* corner;
  i64 column, row, channel;  // strides
  i32 columns, rows;

  DEVICE Source(const Job& job) {
    const Axis &across = job.view.across, &down = job.view.down;
    column = job.strides[!job.view.swapped];
    row = job.strides[job.view.swapped];
    channel = job.strides[2];
    corner = reinterpret_cast<const u8*>(job.source + (across.origin + across.low) * column +
                                         (down.origin + down.low) * row);
    columns = across.high - across.low;
    rows = down.high - down.low;
  }

  // Samples past the edges repeat the last one; their weights are zero.
  DEVICE Quad load(i32 column_quad, i32 row_quad) const {
    const i32 x = 4 * column_quad;
    const u8* lines[4];
#pragma unroll
    for (i32 line = 0; line < 4; line++) {
      lines[line] = corner + least(4 * row_quad + line, rows - 1) * row + x * column;
    }
    u32 words[3][4];
    if (x + 7 <= columns && column == 1) {
#pragma unroll
      for (i32 i = 0; i < 12; i++) {
        u32 word[1];
        load_unaligned(lines[i % 4] + i / 4 * channel, word);
        words[i / 4][i % 4] = word[0];
      }
    } else if (x + 4 < columns && column == 3 && channel == 1) {
#pragma unroll
      for (i32 line = 0; line < 4; line++) {
        u32 w[3];
        load_unaligned(lines[line], w);
        words[0][line] = __byte_perm(__byte_perm(w[0], w[1], 0x0630), w[2], 0x5210);
        words[1][line] = __byte_perm(__byte_perm(w[0], w[1], 0x0741), w[2], 0x6210);
        words[2][line] = __byte_perm(__byte_perm(w[0], w[1], 0x0052), w[2], 0x7410);
      }
    } else if (x + 5 < columns && column == 4 && channel == 1) {
#pragma unroll
      for (i32 line = 0; line < 4; line++) {
        u32 w[4];
        load_unaligned(lines[line], w);
#pragma unroll
        for (i32 c = 0; c < 3; c++) {
          const u32 pick = 0x40 + 0x11 * c;
          words[c][line] =
              __byte_perm(__byte_perm(w[0], w[1], pick), __byte_perm(w[2], w[3], pick), 0x5410);
        }
      }
    } else {
#pragma unroll
      for (i32 i = 0; i < 12; i++) words[i / 4][i % 4] = 0;
#pragma unroll 1
      for (i32 j = 0; j < 4; j++) {
        const i64 offset = least(j, columns - 1 - x) * column;
#pragma unroll
        for (i32 i = 0; i < 12; i++) {
          words[i / 4][i % 4] |= u32(__ldg(lines[i % 4] + offset + i / 4 * channel)) << 8 * j;
        }
      }
    }
    Quad quad;
#pragma unroll
    for (i32 c = 0; c < 3; c++) {
      quad.channel[c] = {words[c][0], words[c][1], words[c][2], words[c][3]};
    }
    return quad;
  }
};

// The image between the passes: [row quad][channel][column], with columns padded to whole quads.
struct Between {
  u32* words;
  i32 pitch, row_quads;

  DEVICE Between(const Job& job)
      : words(reinterpret_cast<u32*>(job.scratch + job.view.between)),
        pitch((job.view.across.count + 3) / 4 * 4),
        row_quads((job.view.down.high - job.view.down.low + 3) / 4) {}

  DEVICE u32* at(i32 row_quad, i32 c, i32 column) const {
    return words + (i64(row_quad) * 3 + c) * pitch + column;
  }

  DEVICE void store(i32 row_quad, i32 column, const Sums& sums) const {
    if (column >= pitch) return;
#pragma unroll
    for (i32 c = 0; c < 3; c++) *at(row_quad, c, column) = sums.round(c);
  }
};

constexpr i32 WARPS = PASS_THREADS / 32, STAGED_QUADS = 128;

// A block makes 32 columns of ROW_QUADS row quads; a thread makes one column of a quad at a time.
KERNEL(PASS_THREADS, 5) across(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_across)];
  const i32 count = job.view.across.count, quads = job.view.across.quads;
  const i32* starts = starts_of(job.view.across, job.scratch);
  const uint4* weights = weights_of(job.view.across, job.scratch);
  const Source source(job);
  const Between between(job);
  const i32 block = blockIdx.x - job.first_across, blocks_across = (count + 31) / 32;
  const i32 left = block % blocks_across * 32, top = block / blocks_across * ROW_QUADS;
  const i32 bottom = least(top + ROW_QUADS, between.row_quads);
  const i32 source_quads = (source.columns + 3) / 4;

  if (most(source.row, -source.row) < most(source.column, -source.column)) {
    // Rows are neighbours in memory, so the threads of a warp go down them, and read directly.
    const i32 row_quad = top + threadIdx.x % ROW_QUADS;
    if (row_quad >= bottom) return;
    const i32 right = least(left + 32, between.pitch);
    for (i32 x = left + threadIdx.x / ROW_QUADS; x < right; x += PASS_THREADS / ROW_QUADS) {
      const i32 column = least(x, count - 1), start = starts[column];
      Sums sums;
#pragma unroll 1
      for (i32 q = start; q < least(start + quads, source_quads); q++) {
        sums.add(source.load(q, row_quad), weights[i64(q - start) * count + column]);
      }
      between.store(row_quad, x, sums);
    }
    return;
  }

  // Each warp stages its stretch of four rows in shared memory, split into channels.
  __shared__ uint4 staged[WARPS][3][STAGED_QUADS];
  const i32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const i32 column = least(left + lane, count - 1), start = starts[column];
  const i32 begin = starts[left];
  const i32 end = least(starts[least(left + 31, count - 1)] + quads, source_quads);
  for (i32 row_quad = top + warp; row_quad < bottom; row_quad += WARPS) {
    Sums sums;
    for (i32 from = begin; from < end; from += STAGED_QUADS) {
      const i32 to = least(from + STAGED_QUADS, end);
#pragma unroll 1
      for (i32 q = from + lane; q < to; q += 32) {
        const Quad quad = source.load(q, row_quad);
#pragma unroll
        for (i32 c = 0; c < 3; c++) staged[warp][c][q - from] = quad.channel[c];
      }
      __syncwarp();
#pragma unroll 1
      for (i32 q = most(start, from); q < least(start + quads, to); q++) {
        const i32 i = q - from;
        sums.add({{staged[warp][0][i], staged[warp][1][i], staged[warp][2][i]}},
                 __ldg(weights + i64(q - start) * count + column));
      }
      __syncwarp();
    }
    between.store(row_quad, left + lane, sums);
  }
}

// A thread makes four neighbouring pixels of DOWN_ROWS rows. The target's channels are planes.
KERNEL(PASS_THREADS, 6) down(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_down)];
  const Axis& axis = job.view.down;
  const Between between(job);
  const u64 index = u64(blockIdx.x - job.first_down) * PASS_THREADS + threadIdx.x;
  const i32 band = index / (between.pitch / 4), x = index % (between.pitch / 4) * 4;
  const i32 count = axis.count, quads = axis.quads, pixels = least(job.view.across.count - x, 4);
  const i32* starts = starts_of(axis, job.scratch);
  const uint4* weights = weights_of(axis, job.scratch);
  const i64 step = job.view.across.target_stride, pitch = axis.target_stride, plane = job.view.plane;
  const u64 target = job.target + job.view.target_offset + x * step;

  for (i32 row = band * DOWN_ROWS; row < least((band + 1) * DOWN_ROWS, count); row++) {
    const i32 start = __ldg(starts + row);
    Sums sums;
#pragma unroll 1
    for (i32 q = start; q < least(start + quads, between.row_quads); q++) {
      Quad quad;
#pragma unroll
      for (i32 c = 0; c < 3; c++) {
        quad.channel[c] = __ldg(reinterpret_cast<const uint4*>(between.at(q, c, x)));
      }
      sums.add(quad, __ldg(weights + i64(q - start) * count + row));
    }
#pragma unroll
    for (i32 c = 0; c < 3; c++) {
      const u64 address = target + c * plane + row * pitch;
      const u32 word = sums.round(c);
      if (pixels == 4 && step == 1 && address % 4 == 0) {
        *reinterpret_cast<u32*>(address) = word;
      } else {
#pragma unroll 1
        for (i32 i = 0; i < pixels; i++) reinterpret_cast<u8*>(address)[i * step] = word >> 8 * i;
      }
    }
  }
}
