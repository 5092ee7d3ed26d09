// Lists the terms of a resize for kernels that cannot compute them: WGSL has no f64.
// Each kept output gets a line: its count, a detail, and then each term's sample and weight.
#include <tuple>

#include "bindings.h"
#include "interpolate.h"
#include "taps.h"

namespace vispipe {
namespace {

struct Lines {
  const i64 count, pitch;
  std::vector<i32> words;

  Lines(i64 count, i64 terms) : count(count), pitch(2 + 2 * terms), words(count * pitch) {}

  // `term` gives the sample and the weight. The line's spare room repeats its last term.
  template <class Term> void set(i64 line, i32 terms, i32 detail, Term term) {
    i32* own = &words[line * pitch];
    own[0] = terms, own[1] = detail;
    for (i32 i = 0; 2 + 2 * i < pitch; i++) {
      std::tie(own[2 + 2 * i], own[3 + 2 * i]) = term(least(i, terms - 1));
    }
  }

  nb::object array() {
    return nb::ndarray<nb::numpy, i32>(words.data(), {size_t(count), size_t(pitch)}).cast();
  }
};

template <class Record> Record record_of(const std::vector<i64>& fields) {
  if (fields.size() * sizeof(i64) != sizeof(Record)) throw std::invalid_argument("a wrong record");
  return load<Record>(fields.data());
}

nb::object integer_terms(const std::vector<i64>& fields) {
  const Axis axis = record_of<AxisRecord>(fields).axis();
  if (axis.filter < BOX) {
    Lines lines(axis.kept, 1);
    Picker picker(axis);
    for (i32 kept = 0; kept < axis.kept; kept++) {
      const i32 sample = picker.pick(axis, axis.first + kept);
      lines.set(kept, 1, 0, [&](i32) { return std::pair(sample, 1); });
    }
    return lines.array();
  }
  const Taps taps(axis, 0);
  Lines lines(axis.kept, taps.pitch);
  for (i32 kept = 0; kept < axis.kept; kept++) {
    const Window window(axis, axis.first + kept);
    lines.set(kept, window.stop - window.start, taps.bits, [&](i32 i) {
      return std::pair(window.start + i, window.fixed(window.start + i, taps.bits));
    });
  }
  return lines.array();
}

nb::tuple float_terms(const std::vector<i64>& fields) {
  const auto view = record_of<FloatView>(fields);
  const auto along = [&](const FloatAxis& axis) {
    std::vector<Terms> outputs;
    i32 longest = 0;
    for (i64 kept = 0; kept < axis.kept; kept++) {
      longest = most(longest, outputs.emplace_back(axis, view.method, kept).count);
    }
    Lines lines(axis.kept, longest);
    for (i64 kept = 0; kept < axis.kept; kept++) {
      const Terms& own = outputs[kept];
      const i32 detail = view.has_one_pass() ? load<i32>(&own.fraction) : own.unfused;
      lines.set(kept, own.count, detail, [&](i32 i) {
        const f32 weight = own.weight(i);
        return std::pair(i32(own.source(i)), load<i32>(&weight));
      });
    }
    return lines.array();
  };
  return nb::make_tuple(along(view.rows), along(view.columns), view.has_one_pass());
}

std::vector<i64> fields_of(const AxisRecord& axis) {
  std::vector<i64> fields(sizeof axis / sizeof(i64));
  std::memcpy(fields.data(), &axis, sizeof axis);
  return fields;
}

nb::list view_records(i64 views, i64 count) {
  nb::list records;
  for (const ViewRecord& own : Views(views, count)) {
    nb::dict record;
    record["rows"] = fields_of(own.rows), record["columns"] = fields_of(own.columns);
    record["rows_first"] = own.rows_first != 0, record["turn"] = own.turn;
    record["fill"] = nb::make_tuple(own.fill[0], own.fill[1], own.fill[2]);
    record["is_warp"] = own.warp != 0, record["ends_sheet"] = own.depth == 0;
    records.append(record);
  }
  return records;
}

}  // namespace

void bind_terms(nb::module_& module) {
  module.def("integer_terms", integer_terms, "axis"_a);
  module.def("float_terms", float_terms, "view"_a);
  module.def("view_records", view_records, "views"_a, "count"_a);
}

}  // namespace vispipe
