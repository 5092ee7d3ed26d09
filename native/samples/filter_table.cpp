#include "samples/filter_table.h"

#include <array>
#include <atomic>
#include <map>

namespace vispipe::samples {
namespace {

constexpr i64 CACHE_BYTES = 8 << 20;  // of each thread, which then needs no lock

// These use the C library's sine, as Pillow does, since a weight's last bits show in an f32.
f64 library_sinc(f64 x) { return x == 0 ? 1 : std::sin(x * PI) / (x * PI); }

f64 library_shape(i32 filter, f64 x) {
  const f64 a = std::fabs(x);
  if (filter == HAMMING && a > 0) {
    return a < 1 ? library_sinc(a) * (0.54f + 0.46f * std::cos(a * PI)) : 0;
  }
  if (filter == LANCZOS) return x >= -3 && x < 3 ? library_sinc(x) * library_sinc(x / 3) : 0;
  return shape(filter, x);
}

template <class Weight> void set_weight(FilterTable& table, i64 output, i64 term, Weight weight) {
  const i64 outputs = table.reaches.size();
  table.weights.resize(most<i64>(table.weights.size(),
                                 blocks_for((term + 1) * outputs * sizeof weight, sizeof(f64))));
  u8* const memory = reinterpret_cast<u8*>(table.weights.data());
  std::memcpy(memory + (term * outputs + output) * sizeof weight, &weight, sizeof weight);
}

void fill_picks(FilterTable& table, const Axis& axis, SampleType type) {
  Picker picker(axis);
  for (i32 i = 0; i < axis.kept; i++) {
    i32 source = picker.pick(axis, axis.first + i);
    // For its mode I;16 alone, Pillow multiplies the step and does not add it up.
    if (axis.filter == PICK_PILLOW && type == OF_U16) {
      source = least(i32((axis.first + i + 0.5) * axis.scale), axis.length - 1);
    }
    table.reaches[i] = {source, 1, source, 0};
  }
}

void fill_as_pillow(FilterTable& table, const Axis& axis, Arithmetic arithmetic) {
  std::vector<f64> raw;
  for (i32 i = 0; i < axis.kept; i++) {
    const Window window(axis, axis.first + i);
    raw.clear();
    f64 total = 0;
    for (i32 source = window.start; source < window.stop; source++) {
      raw.push_back(library_shape(axis.filter, (source - window.centre + 0.5) * window.shrink));
      total += raw.back();
    }
    table.reaches[i] = {window.start, i32(raw.size()), axis.length - 1, 0};
    for (size_t term = 0; term < raw.size(); term++) {
      const f64 weight = total == 0 ? raw[term] : raw[term] / total;
      if (arithmetic == DOUBLE) {
        set_weight(table, i, term, weight);
      } else {
        set_weight(table, i, term, i32(weight * (1 << BITS) + (weight < 0 ? -0.5 : 0.5)));
      }
    }
  }
}

void fill_as_torch(FilterTable& table, const AxisRecord& record, i64 method, bool is_corners) {
  const FloatAxis axis{record.origin, record.length, record.resized, record.first,
                       record.kept,   record.offset, record.extent};
  for (i32 i = 0; i < axis.kept; i++) {
    const FilterTaps taps(axis, method, i);
    const i32 start = i32(taps.start), last = i32(taps.last);
    const bool is_same = axis.length == axis.resized;
    // Without antialiasing, torch also blends an axis that keeps its length. The zeros among those
    // weights spread NaN and infinity.
    Reach& reach = table.reaches[i];
    reach = !is_same        ? Reach{start, taps.count, last, taps.unfused}
            : taps.is_cubic ? Reach{start - 1, 4, last, 0}
                            : Reach{start, 2, start, 0};
    if (is_corners) set_weight(table, i, 0, taps.fraction);
    for (i32 term = 0; !is_corners && term < reach.count; term++) {
      set_weight(table, i, term, is_same ? f32(term == !taps.is_cubic) : taps.weight(term));
    }
  }
}

// Gives whether any so many neighbours read only what the ring of a fused pass holds at one time.
bool fit_in_ring(const std::vector<Reach>& reaches, size_t neighbours) {
  for (size_t i = 0; i < reaches.size(); i++) {
    const Reach& last = reaches[least(i + neighbours, reaches.size()) - 1];
    if (last.final_source() - reaches[i].source(0) >= MOST_FUSED_TAPS) return false;
  }
  return true;
}

FilterTable make(const AxisRecord& axis, i64 filter, Arithmetic arithmetic, SampleType type) {
  static std::atomic<i64> count;
  FilterTable table;
  table.number = count++;
  table.reaches.resize(axis.kept);
  if (arithmetic == MOVE) {
    fill_picks(table, axis.axis(), type);
  } else if (filter < FIRST_METHOD) {
    fill_as_pillow(table, axis.axis(), arithmetic);
  } else {
    fill_as_torch(table, axis, filter - FIRST_METHOD, arithmetic == CORNERS);
  }
  table.low = i32(axis.length);
  for (const Reach& reach : table.reaches) {
    table.low = least(table.low, reach.source(0));
    table.high = most(table.high, reach.final_source() + 1);
  }
  i32& outputs = table.outputs_in_ring = SAMPLE_WARPS;
  while (outputs > 1 && !fit_in_ring(table.reaches, outputs)) outputs--;
  return table;
}

}  // namespace

std::shared_ptr<const FilterTable> table_of(const AxisRecord& axis, i64 filter,
                                            Arithmetic arithmetic, SampleType type) {
  using Key = std::array<i64, 7>;
  thread_local std::map<Key, std::shared_ptr<const FilterTable>> cache;
  thread_local i64 cached_bytes = 0;
  const Key key{axis.length, axis.resized, axis.first, axis.kept, filter, arithmetic, type};
  if (const auto known = cache.find(key); known != cache.end()) return known->second;
  const auto table = std::make_shared<const FilterTable>(make(axis, filter, arithmetic, type));
  const i64 bytes = 256 + axis.kept * sizeof(Reach) + table->weights.capacity() * sizeof(f64);
  if (bytes > CACHE_BYTES) return table;
  if (cached_bytes + bytes > CACHE_BYTES) cache.clear(), cached_bytes = 0;
  cached_bytes += bytes;
  return cache[key] = table;
}

}  // namespace vispipe::samples
