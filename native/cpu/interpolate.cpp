#include "cpu/interpolate.h"

#include <stdexcept>
#include <utility>
#include <vector>

namespace vispipe {
namespace {

bool fits(const FloatAxis& axis, i64 source_length, i64 target_length) {
  return is_within(axis.origin, axis.length, source_length) && axis.extent == target_length &&
         is_within(axis.first, axis.kept, least<i64>(axis.resized, 1 << 24)) &&
         is_within(axis.offset, axis.kept, target_length);
}

// The first pass: makes the planes of one row.
class Across {
 public:
  Across(const FloatView& view, const FloatSource& from) : from_(from) {
    for (i64 column = 0; column < view.columns.kept; column++) {
      const FilterTaps& x = outputs.emplace_back(view.columns, view.method, column);
      for (i32 j = 0; j < x.count; j++) taps_.push_back({i32(x.source(j)), x.weight(j)});
    }
  }

  void run(i64 row, f32* line) {
    if (from_.blur_rows == 1) {
      return blend(line, [&](i64 x, i32 c) { return from_.plain(row, x, c); });
    }
    blur(row);
    blend(line, [&](i64 x, i32 c) { return blurred_[3 * x + c]; });
  }

  std::vector<FilterTaps> outputs;

 private:
  // As FloatSource::at, for a whole row in loops that compilers vectorise.
  void blur(i64 row) {
    const i64 count = from_.blur_columns, values = 3 * from_.width;
    blurred_.assign(values, 0);
    wide_.resize(values + 3 * (count - 1));
    for (i64 y = 0; y < from_.blur_rows; y++) {
      const i64 line = from_.under(row, y, from_.blur_rows, from_.height);
      for (i64 x = 0; x < from_.width + count - 1; x++) {
        const i64 column = from_.under(0, x, count, from_.width);
        for (i32 c = 0; c < 3; c++) wide_[3 * x + c] = from_.plain(line, column, c);
      }
      for (i64 x = 0; x < count; x++) {
        const f32 weight = from_.blur[y * count + x];
        for (i64 i = 0; i < values; i++) blurred_[i] = fmaf(wide_[3 * x + i], weight, blurred_[i]);
      }
    }
  }

  template <class Sample> void blend(f32* line, Sample sample) const {
    const Tap* tap = taps_.data();
    const size_t width = outputs.size();
    for (const FilterTaps& x : outputs) {
      f32 sums[3] = {};
      for (i32 j = 0; j < x.count; j++, tap++) {
        for (i32 c = 0; c < 3; c++) {
          sums[c] = add_term(sums[c], j, x.unfused, sample(tap->source, c), tap->weight);
        }
      }
      for (i32 c = 0; c < 3; c++) line[c * width] = sums[c];
      line++;
    }
  }

  struct Tap {
    i32 source;
    f32 weight;
  };
  const FloatSource from_;
  std::vector<Tap> taps_;
  std::vector<f32> wide_, blurred_;
};

void run(const FloatSource& from, const FloatView& view, const Image& to) {
  Across across(view, from);
  // Rows of the first pass are kept for the next outputs, within a bound on their memory.
  const i64 width = to.width, wanted = 4 * (view.rows.length / view.rows.resized) + 8;
  const i64 slots = least(wanted, (i64(1) << 24) / width + 1);
  std::vector<f32> lines(slots * 3 * width);
  std::vector<i64> held(slots, -1);
  for (i64 row = 0; row < to.height; row++) {
    const FilterTaps y(view.rows, view.method, row);
    const auto plane = [&](i32 c) {
      return reinterpret_cast<f32*>(to.at(row, 0) + c * to.channel_step);
    };
    for (i32 c = 0; c < 3 && view.has_one_pass(); c++) {
      for (i64 x = 0; x < width; x++) {
        plane(c)[x] = one_pass(from, view.method, y, across.outputs[x], c);
      }
    }
    for (i32 i = 0; i < y.count && !view.has_one_pass(); i++) {
      const i64 source = y.source(i);
      f32* line = &lines[source % slots * 3 * width];
      if (std::exchange(held[source % slots], source) != source) across.run(source, line);
      const f32 weight = y.weight(i);
      for (i32 c = 0; c < 3; c++, line += width) {
        f32* sums = plane(c);
        for (i64 x = 0; x < width; x++) sums[x] = add_term(sums[x], i, y.unfused, line[x], weight);
      }
    }
  }
}

#if defined(__x86_64__) && defined(__GNUC__)
// Without the instruction, each fused step is a call to the C library, with the same result.
__attribute__((target("avx2,fma"), flatten))
void run_fused(const FloatSource& from, const FloatView& view, const Image& to) {
  run(from, view, to);
}
const auto quickest =
    __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? run_fused : run;
#else
const auto quickest = run;
#endif

}  // namespace

void interpolate(const Image& source, const FloatView& view, const f32* levels, const Blur& blur,
                 const Image& target) {
  const FloatAxis &rows = view.rows, &columns = view.columns;
  if (!fits(rows, source.height, target.height) || !fits(columns, source.width, target.width) ||
      (target.width > 1 && target.column_step != sizeof(f32)) ||
      view.method < 0 || view.method > ELEVEN_BITS) {
    throw std::invalid_argument("the view does not fit the images");
  }
  const bool has_border = rows.kept < rows.extent || columns.kept < columns.extent;
  for (i64 i = 0; has_border && i < 3 * rows.extent; i++) {
    std::memset(target.at(i / 3, 0) + i % 3 * target.channel_step, 0, target.width * sizeof(f32));
  }
  const FloatSource from{source.at(rows.origin, columns.origin), source.row_step,
                         source.column_step, source.channel_step, rows.length, columns.length,
                         levels, blur.weights, blur.rows, blur.columns};
  quickest(from, view, target.part(rows.offset, columns.offset, rows.kept, columns.kept));
}

}  // namespace vispipe
