#include "samples/passes.h"

#include <stdexcept>

#include "formats/orientation.h"

namespace vispipe::samples {
namespace {

constexpr i64 ALIGNMENT = 256;
// A tile of a fused pass has at most so many interleaved bands, and goes down in so many steps.
constexpr i64 TILE_BANDS = 32, TILE_STEPS = 14;
enum Direction { DOWN, RIGHT, BANDS };  // a Place's strides

// Gives whether a warp of a fused pass would read neighbours, at offsets that fit 32 bits.
bool has_short_rows(const Row& row) {
  const i64 down = std::abs(row.row_stride), right = std::abs(row.column_stride);
  return right <= down && down <= INT32_MAX && right * row.width <= INT32_MAX;
}

// Gives a bound on the samples that one output blends, which needs no table.
i64 most_taps(const AxisRecord& axis, i64 filter) {
  const i64 method = filter - FIRST_METHOD;
  const f64 radius = method < 0 ? FILTERS[filter].radius : 1 + method % 2;
  const f64 scale = method < SHARP_LINEAR ? f64(axis.length) / f64(axis.resized) : 1;
  return 2 * i64(std::ceil(radius * most(scale, 1.0))) + 1;
}

// How one record is resampled.
struct Recipe {
  const AxisRecord* axes[2];
  i64 filter;  // an axis that keeps its length has COPY, and the other one tells
  Arithmetic arithmetic;
  SampleType between;  // the type of what the first of two passes makes
  bool blends[2];      // whether each axis has a table
  Direction first;
  bool is_fused = false;  // whether one pass does the work of two

  Recipe(const Row& row, const ViewRecord& record, bool is_on_gpu)
      : axes{&record.rows, &record.columns},
        filter(most(record.rows.filter, record.columns.filter)),
        between(SampleType(row.resized_type)),
        first(record.rows_first ? DOWN : RIGHT) {
    const i64 method = filter - FIRST_METHOD;
    if (method >= 0) {
      const FloatView view{{0, 0, record.rows.resized, 0, 0, 0, 0},
                           {0, 0, record.columns.resized, 0, 0, 0, 0}, method};
      arithmetic = view.has_one_pass() ? CORNERS : SINGLE;
    } else {
      arithmetic = filter < BOX ? MOVE : between == OF_U8 ? FIXED : DOUBLE;
    }
    // Pillow's mode I has room for what overshoots in the first pass.
    if (between == OF_I16) between = OF_I32;
    for (const Direction axis : {DOWN, RIGHT}) {
      blends[axis] = axes[axis]->filter != COPY || method >= SHARP_LINEAR;
    }
    if (is_on_gpu && has_two_passes() && !record.is_empty()) {
      const bool reads_rows = first == RIGHT && !Turn(record, 0, 0).swaps && has_short_rows(row);
      is_fused = reads_rows && most_taps(record.rows, filter) <= MOST_FUSED_TAPS;
    }
  }

  bool has_two_passes() const {
    const bool is_sum = arithmetic != MOVE && arithmetic != CORNERS;
    return is_sum && blends[DOWN] && blends[RIGHT] && !is_fused;
  }
  bool swaps_terms() const { return filter >= FIRST_METHOD + SHARP_LINEAR; }

  // Gives a bound on the bytes between two passes, which needs no table.
  i64 between_bytes(i64 bands) const {
    const AxisRecord& second = *axes[1 - first];
    const i64 scale = second.length / second.resized + 1;
    const i64 lines = least(second.length, (second.kept + 8) * scale);
    return aligned(axes[first]->kept * lines * bands * size_of(between), ALIGNMENT);
  }
};

void check(const Row& row, const Raster& source, const ViewRecord& record, const Recipe& recipe) {
  const auto fits = [](const AxisRecord& axis, i64 length) {
    return is_within(axis.origin, axis.length, length) &&
           is_within(axis.first, axis.kept, axis.resized) &&
           is_within(axis.offset, axis.kept, axis.extent);
  };
  const i64 method = recipe.filter - FIRST_METHOD;
  const bool is_known = method < 0 ? least(record.rows.filter, record.columns.filter) >= COPY &&
                                         recipe.filter <= LANCZOS
                                   : method < ELEVEN_BITS && row.resized_type == OF_F32;
  const bool keeps_type = row.resized_type == source.type || row.resized_type == OF_F32;
  if (!is_known || !keeps_type || record.warp || record.grey) {
    throw std::invalid_argument("the view cannot be applied to samples as they are stored");
  }
  if (record.is_empty()) return;
  if (!fits(record.rows, source.height) || !fits(record.columns, source.width)) {
    throw std::invalid_argument("the view does not fit the image");
  }
}

// Gives dense memory at an address. `inner` is the axis of pixels that runs fastest.
Raster dense(i64 address, Raster raster, Direction inner, bool is_interleaved) {
  const i64 lengths[] = {raster.height, raster.width}, size = size_of(raster.type);
  i64* const strides = raster.place.strides;
  raster.place.address = address;
  strides[inner] = is_interleaved ? size * raster.bands : size;
  strides[1 - inner] = strides[inner] * lengths[inner];
  strides[BANDS] = is_interleaved ? size : size * raster.height * raster.width;
  return raster;
}

// Gives a pass that copies all of its target, which the caller then makes blend or fill.
Pass copying(const Raster& from, const Raster& to, Direction along) {
  const i64 *steps = from.place.strides, lengths[] = {to.height, to.width};
  const auto side = [&](i32 axis) {
    const i32 length = i32(lengths[axis]);
    return Side{steps[axis], to.place.strides[axis], 0, 0, 0, length, length};
  };
  Pass pass{};
  pass.source = from.place.address, pass.target = to.place.address, pass.picks = from.picks;
  pass.source_band_step = steps[BANDS], pass.target_band_step = to.place.strides[BANDS];
  pass.along = side(along), pass.across = side(1 - along);
  pass.bands = i32(to.bands);
  pass.source_type = from.type, pass.target_type = to.type;
  const i64 nearest = least(std::abs(steps[DOWN]), std::abs(steps[RIGHT]));
  pass.is_interleaved = to.bands > 1 && std::abs(steps[BANDS]) < nearest;
  pass.is_along_inner = std::abs(steps[along]) <= std::abs(steps[1 - along]);
  return pass;
}

void set_border(Pass& pass, const ViewRecord& record, Direction along) {
  const auto [on_along, on_across] = along == DOWN ? std::pair(record.rows, record.columns)
                                                   : std::pair(record.columns, record.rows);
  pass.along.offset = i32(on_along.offset), pass.across.offset = i32(on_across.offset);
  pass.along.kept = record.is_empty() ? 0 : i32(on_along.kept);
  pass.across.kept = record.is_empty() ? 0 : i32(on_across.kept);
  for (i32 band = 0; band < 3; band++) {
    const u32 bits = u32(record.fill[band]);  // see vispipe/plan/samples.py
    pass.fill[band] = record.has_border() ? load<f32>(&bits) : 0;
  }
}

// Gives the length of the fewest parts, of about one length, that are no longer than a limit.
i32 even_share(i64 length, i64 limit) { return i32(blocks_for(length, blocks_for(length, limit))); }

// A tile has as many samples of a row as a block has threads, and those lie close together.
Tile tile_of(const Pass& pass, i32 rows_at_once) {
  const i32 width = pass.along.kept;
  Tile tile{};
  if (pass.is_interleaved) {
    tile.bands = even_share(pass.bands, TILE_BANDS);
    tile.columns = even_share(width, SAMPLE_THREADS / tile.bands);
  } else {
    tile.columns = even_share(width, SAMPLE_THREADS);
    tile.bands = even_share(pass.bands, SAMPLE_THREADS / tile.columns);
  }
  tile.rows = rows_at_once * even_share(blocks_for(pass.across.kept, rows_at_once), TILE_STEPS);
  tile.rows_at_once = rows_at_once;
  return tile;
}

void add_record(Raster from, const ViewRecord& record, const Recipe& recipe, const Raster& to,
                const Memory& memory, std::vector<Pass>& passes) {
  std::shared_ptr<const FilterTable> tables[2];
  for (const Direction axis : {DOWN, RIGHT}) {
    const AxisRecord& part = *recipe.axes[axis];
    if (recipe.blends[axis] && !record.is_empty()) {
      tables[axis] = table_of(part, recipe.filter, recipe.arithmetic, to.type);
    }
    const i64 start = tables[axis] ? part.origin : part.origin + part.first;
    from.place.address += start * from.place.strides[axis];
  }
  const auto use_table = [&](Side& side, i32 axis) {
    if (tables[axis]) std::tie(side.reaches, side.weights) = memory.locate(tables[axis]);
  };
  const auto blending = [&](const Raster& target, Direction along) {
    Pass pass = copying(from, target, along);
    pass.arithmetic = recipe.arithmetic, pass.swaps_terms = recipe.swaps_terms();
    use_table(pass.along, along);
    return pass;
  };

  const bool takes_both =
      recipe.arithmetic == MOVE || recipe.arithmetic == CORNERS || recipe.is_fused;
  Direction last = takes_both || recipe.blends[RIGHT] ? RIGHT : DOWN;
  if (recipe.has_two_passes() && !record.is_empty()) {
    const Direction first = recipe.first;
    last = Direction(1 - first);
    // The first pass makes only the lines that the second reads.
    const i64 low = tables[last]->low, lines = tables[last]->high - low;
    const i64 kept = recipe.axes[first]->kept;
    from.place.address += low * from.place.strides[last];
    Raster between{{}, first == DOWN ? kept : lines, first == DOWN ? lines : kept, to.bands,
                   recipe.between};
    // Writes are cheapest in the source's order. But the CPU's vectors take neighbouring lines, so
    // a pass that must gather those leaves planes, in which the next one need not.
    const Pass order = copying(from, between, first);
    const bool is_interleaved = order.is_interleaved && (memory.is_on_gpu || !order.is_along_inner);
    const i64 address = memory.scratch(recipe.between_bytes(to.bands));
    between = dense(address, between, order.is_along_inner ? first : last, is_interleaved);
    passes.push_back(blending(between, first));
    from = between;
    from.place.address -= low * from.place.strides[last];
  }
  Pass pass = blending(to, last);
  if (takes_both) use_table(pass.across, DOWN);
  set_border(pass, record, last);
  if (recipe.is_fused) {
    if (record.has_border()) {  // a fused pass makes none, so a plain one first fills everything
      Pass& filling = passes.emplace_back(pass);
      filling.along.kept = filling.across.kept = 0;
    }
    pass.tile = tile_of(pass, tables[DOWN]->outputs_in_ring);
  }
  passes.push_back(pass);
}

}  // namespace

i64 bytes_of(const Row& row, const ViewRecord& record) {
  const i64 samples = record.rows.extent * record.columns.extent * row.bands;
  return aligned(samples * size_of(row.resized_type), ALIGNMENT);
}

Needs needs_of(const Row& row, bool is_on_gpu) {
  Needs needs;
  for (const ViewRecord& record : Views(row)) {
    const Recipe recipe(row, record, is_on_gpu);
    if (recipe.has_two_passes() && !record.is_empty()) {
      needs.scratch += recipe.between_bytes(row.bands);
    }
    (record.depth ? needs.scratch : needs.resized) += bytes_of(row, record);
  }
  return needs;
}

Raster add_passes(const Row& row, Raster source, const ViewRecord* record, const Memory& memory,
                  std::vector<Pass>& passes) {
  for (;; record++) {
    const Turn turn(*record, source.height, source.width);
    source.place = turn.upright(source.place);
    if (turn.swaps) std::swap(source.height, source.width);
    const Recipe recipe(row, *record, memory.is_on_gpu);
    check(row, source, *record, recipe);
    const bool is_last = record->depth == 0;
    const i64 address = (is_last ? memory.resized : memory.scratch)(bytes_of(row, *record));
    const Raster shape{{}, record->rows.extent, record->columns.extent, row.bands,
                       SampleType(row.resized_type)};
    const Raster made = dense(address, shape, RIGHT, is_last && memory.interleaves);
    add_record(source, *record, recipe, made, memory, passes);
    if (is_last) return made;
    source = made;
  }
}

}  // namespace vispipe::samples
