// One pass over samples as they are stored: its record and its arithmetic, for the GPU and the CPU.
// Whoever includes this declares the basics of common/prelude.cuh and resize/interpolation.cuh.
#pragma once

// A thread of the kernel makes one output in so many lines, which share their weights.
constexpr i32 SAMPLE_THREADS = 256, THREAD_LINES = 4;
// A block of kernels/samples/fused.cu holds so many rows between the two axes, and makes them in
// groups. Each of its warps then makes one row of the target.
constexpr i32 RING_ROWS = 32, GROUP_ROWS = 8, SAMPLE_WARPS = SAMPLE_THREADS / 32;

// The first four are `SAMPLE_TYPES` in vispipe/base/pixel_format.py. The last lies between passes.
enum SampleType { OF_U8, OF_U16, OF_I16, OF_F32, OF_I32 };

enum Arithmetic {
  MOVE,     // each output is one sample, or is picked along both axes
  FIXED,    // Pillow's for 8 bits
  DOUBLE,   // Pillow's for deeper samples
  SINGLE,   // torch's
  CORNERS,  // torch's for small outputs, which blends both axes at once
};

// Reads memory that no thread of the launch writes.
template <class T> DEVICE T constant_at(const T* address) {
#ifdef __CUDA_ARCH__
  return __ldg(address);
#else
  return *address;
#endif
}

template <class T> DEVICE T sample_at(i64 address) {
  return constant_at(reinterpret_cast<const T*>(address));
}

// The samples that one output reads along an axis. The sample `last` stands for any beyond it.
struct alignas(16) Reach {
  i32 start, count, last;
  i32 unfused;  // as in FilterTaps

  DEVICE i32 source(i32 tap) const { return least(most(start + tap, 0), last); }
  DEVICE i32 final_source() const { return source(count - 1); }
};

DEVICE i32 tap_of(i32 term, bool swaps_terms) { return swaps_terms && term < 2 ? 1 - term : term; }

// One axis of a pass. `kept` outputs land at `offset` among `extent`, and the rest are border.
struct Side {
  i64 source_step, target_step;  // in bytes
  i64 reaches;                   // the address of a Reach for each output, or 0 if it is a copy
  i64 weights;                   // the address of [terms][kept]
  i32 offset, kept, extent;

  DEVICE bool keeps(i32 output) const { return output >= 0 && output < kept; }
  DEVICE Reach reach(i32 output) const {
#ifdef __CUDA_ARCH__
    return bit_cast<Reach>(__ldg(reinterpret_cast<const uint4*>(reaches) + output));
#else
    return reinterpret_cast<const Reach*>(reaches)[output];
#endif
  }
  DEVICE i32 picked(i32 output) const { return reaches ? reach(output).start : output; }

  template <class Weight> DEVICE Weight weight(i32 output, i32 term) const {
    return reinterpret_cast<const Weight*>(weights)[i64(term) * kept + output];
  }
};

// The part of the target that one block of a fused pass makes.
struct Tile {
  i32 bands, columns, rows;
  i32 rows_at_once;  // so many neighbours read no more than the ring holds
};

// Blends along one axis. A line is one band at one place across it.
// A fused pass, which only the GPU has, blends the columns (`along`) and then the rows (`across`).
struct Pass {
  i64 first_block;
  i64 source, target;
  i64 picks;  // the address of an i64 for each band, which is its number in the source, or 0
  i64 source_band_step, target_band_step;
  Side along, across;
  i32 bands;
  i32 arithmetic, source_type, target_type;
  i32 swaps_terms;  // whether a sum begins with its second sample
  // The order of the source's memory: whether bands come innermost, and `along` before `across`.
  i32 is_interleaved, is_along_inner;
  f32 fill[3];  // these are equal unless there are three bands
  Tile tile;    // zeros, unless it is fused

  DEVICE bool is_fused() const { return tile.rows != 0; }
  DEVICE i64 source_band(i32 band) const {
    return source + (picks ? reinterpret_cast<const i64*>(picks)[band] : band) * source_band_step;
  }
};

struct Passes {
  u64 passes;
  i32 count;
};

// The sum of one output's terms. Its `Value` is also the type of the weights.
template <i32 ARITHMETIC> struct Sum;

template <> struct Sum<FIXED> {
  using Value = i32;
  static constexpr i32 FRACTION_BITS = 22;

  DEVICE static i32 empty() { return 1 << (FRACTION_BITS - 1); }
  DEVICE static i32 add(i32 sum, i32, i32, i32 sample, i32 weight) { return sum + sample * weight; }
  template <class Target> DEVICE static Target result(i32 sum) {
    return Target(least(most(sum >> FRACTION_BITS, 0), 255));
  }
};

template <> struct Sum<DOUBLE> {
  using Value = f64;

  DEVICE static f64 empty() { return 0; }
  DEVICE static f64 add(f64 sum, i32, i32, f64 sample, f64 weight) { return sum + sample * weight; }
  template <class Target> DEVICE static Target result(f64 sum) {
    if constexpr (Target(0.5) != 0) {
      return Target(sum);
    } else {
      const i32 whole = i32(sum + copysign(0.5, sum));
      constexpr i32 lowest = Target(-1) < Target(1) ? -32768 : 0;
      return Target(sizeof(Target) == 4 ? whole : least(most(whole, lowest), lowest + 65535));
    }
  }
};

template <> struct Sum<SINGLE> {
  using Value = f32;

  // These give the bits of `add_term` with no branch, since a warp's outputs differ in `unfused`.
  DEVICE static f32 empty() { return -0.0f; }
  DEVICE static f32 add(f32 sum, i32 term, i32 unfused, f32 sample, f32 weight) {
    const bool is_rounded = term <= unfused;
    return fmaf(sample * (is_rounded ? weight : 1), is_rounded ? 1 : weight, sum);
  }
  template <class Target> DEVICE static Target result(f32 sum) { return sum; }
};

// Gives one output of a side in several lines. `read(line, source)` gives a line's sample.
template <i32 ARITHMETIC, class Target, i32 LINES, class Read>
DEVICE void blend(const Side& side, i32 output, bool swaps_terms, const Read& read,
                  Target (&values)[LINES]) {
  using Terms = Sum<ARITHMETIC>;
  using Value = typename Terms::Value;
  const Reach reach = side.reach(output);
  const Value* weights = reinterpret_cast<const Value*>(side.weights) + output;
  Value sums[LINES];
  for (Value& sum : sums) sum = Terms::empty();
#ifdef __CUDA_ARCH__
#pragma unroll 2  // this has enough loads in flight, and more would spill registers
#endif
  for (i32 term = 0; term < reach.count; term++, weights += side.kept) {
    const Value weight = constant_at(weights);
    const i32 source = reach.source(tap_of(term, ARITHMETIC == SINGLE && swaps_terms));
    for (i32 i = 0; i < LINES; i++) {
      sums[i] = Terms::add(sums[i], term, reach.unfused, Value(read(i, source)), weight);
    }
  }
  for (i32 i = 0; i < LINES; i++) values[i] = Terms::template result<Target>(sums[i]);
}

// One output of a pass that needs no Sum. Its `along` is the columns.
template <i32 ARITHMETIC, class Source, class Target>
DEVICE Target single_output(const Pass& pass, i64 plane, i32 band, i32 row, i32 column) {
  const Side &rows = pass.across, &columns = pass.along;
  const auto at = [&](i32 y, i32 x) {
    return Target(sample_at<Source>(plane + y * rows.source_step + x * columns.source_step));
  };
  if constexpr (ARITHMETIC == MOVE) {
    return at(rows.picked(row), columns.picked(column));
  } else {
    const Reach y = rows.reach(row), x = columns.reach(column);
    const f32 v = rows.weight<f32>(row, 0), u = columns.weight<f32>(column, 0);
    const f32 a = at(y.source(0), x.source(0)), b = at(y.source(0), x.source(1));
    const f32 d = at(y.source(1), x.source(0)), e = at(y.source(1), x.source(1));
    // torch takes bands eight at a time, and adds those in another order than the rest.
    if (band >= pass.bands / 8 * 8) return four_corners(a, b, d, e, u, v);
    const f32 lower = fmaf(v * u, e, v * (1 - u) * d);
    return fmaf((1 - v) * (1 - u), a, fmaf((1 - v) * u, b, lower));
  }
}

// A thread's outputs: at `place` along the pass, in the lines `line`, `line + gap` and so on.
struct ThreadOutputs {
  const Pass& pass;
  i32 band, place, line, gap;

  template <i32 ARITHMETIC, class Source, class Target> DEVICE void run() const {
    const Side along = pass.along, across = pass.across;
    const i32 output = place - along.offset;
    // A line of the border reads the nearest line that is kept, so that no read needs a branch.
    i32 lines[THREAD_LINES];
    Target values[THREAD_LINES] = {};
    if (along.keeps(output)) {
      for (i32 i = 0; i < THREAD_LINES; i++) {
        lines[i] = least(most(line + i * gap - across.offset, 0), across.kept - 1);
      }
      const i64 plane = pass.source_band(band);
      if constexpr (ARITHMETIC == MOVE || ARITHMETIC == CORNERS) {
        for (i32 i = 0; i < THREAD_LINES; i++) {
          const i32 row = lines[i];
          values[i] = single_output<ARITHMETIC, Source, Target>(pass, plane, band, row, output);
        }
      } else {
        const auto read = [&](i32 i, i32 source) {
          const i64 start = plane + lines[i] * across.source_step;
          return sample_at<Source>(start + source * along.source_step);
        };
        blend<ARITHMETIC>(along, output, pass.swaps_terms, read, values);
      }
    }
    const Target fill = Target(pass.fill[band % 3]);
    const i64 first = pass.target + band * pass.target_band_step + place * along.target_step;
    for (i32 i = 0; i < THREAD_LINES; i++) {
      const i32 at = line + i * gap;
      if (at >= across.extent) break;
      const bool is_kept = along.keeps(output) && across.keeps(at - across.offset);
      *reinterpret_cast<Target*>(first + at * across.target_step) = is_kept ? values[i] : fill;
    }
  }
};

template <class Source, class Runner> DEVICE void run_in_f32(const Pass& pass, const Runner& on) {
  if (pass.arithmetic == MOVE) return on.template run<MOVE, Source, f32>();
  if (pass.arithmetic == DOUBLE) return on.template run<DOUBLE, Source, f32>();
  if (pass.arithmetic == SINGLE) return on.template run<SINGLE, Source, f32>();
  on.template run<CORNERS, Source, f32>();
}

// Calls on.run<arithmetic, source's type, target's type>() for a pass.
template <class Runner> DEVICE void run_typed(const Pass& pass, const Runner& on) {
  const i32 from = pass.source_type, to = pass.target_type;
  if (pass.arithmetic == FIXED) return on.template run<FIXED, u8, u8>();
  if (pass.arithmetic == DOUBLE && to != OF_F32) {
    if (from == OF_U16) return on.template run<DOUBLE, u16, u16>();
    if (from == OF_I32) return on.template run<DOUBLE, i32, i16>();
    if (to == OF_I32) return on.template run<DOUBLE, i16, i32>();
    return on.template run<DOUBLE, i16, i16>();
  }
  if (to == OF_U8) return on.template run<MOVE, u8, u8>();
  if (to == OF_U16) return on.template run<MOVE, u16, u16>();
  if (to == OF_I16) return on.template run<MOVE, i16, i16>();
  if (from == OF_U8) return run_in_f32<u8>(pass, on);
  if (from == OF_U16) return run_in_f32<u16>(pass, on);
  if (from == OF_I16) return run_in_f32<i16>(pass, on);
  run_in_f32<f32>(pass, on);
}
