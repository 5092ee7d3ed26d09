// Takes a frame through its three steps: the modes, the tokens and the pixels.
#include "vp8/decoder.h"

#ifndef VISPIPE_VP8
bool vispipe::vp8::decode(const webp::KeyFrame&, u8*, i64) { return false; }
#else
#include "cpu/blend.h"
#include "vp8/schedule.h"
#include "vp8/strip.h"
#include "vp8/tokens.h"

namespace vispipe::vp8 {
namespace {

constexpr i64 THREAD_MACROBLOCKS = 2048;  // fewer do not repay a second thread
constexpr i64 BAND_MACROBLOCKS = 256;     // so many at a time repay the waking of that thread
constexpr i64 LEAD_BANDS = 8;             // these last a few milliseconds, for which it may be away

// Gives none unless all are valid. The sizes of all but the last come first, in three bytes each.
std::vector<Booleans> partitions_of(const webp::KeyFrame& frame, i64 count) {
  const Bytes& body = frame.body;
  std::vector<Booleans> partitions;
  i64 start = frame.modes_end + 3 * (count - 1);
  for (i64 i = 0; i < count; i++) {
    if (start >= body.size()) return {};
    const i64 size = i + 1 < count ? body.number(frame.modes_end + 3 * i, 3) : body.size() - start;
    if (!partitions.emplace_back(body.part(start, size)).is_valid()) return {};
    start += size;
  }
  return partitions;
}

// Reads a row of macroblocks. Gives whether the stream held all of it.
AVX2 bool read_row_of_modes(Booleans& stream, const Header& header, i64 row, i64 columns,
                            Modes* modes) {
  Booleans bits = stream;  // a copy can stay in registers
  const auto& shares = reinterpret_cast<const ModeShares&>(MODE_PROBABILITIES);
  u32 left = OUTSIDE;
  for (i64 column = 0; column < columns; column++) {
    const u32 above = row ? modes[column - columns].luma_modes[3] : OUTSIDE;
    modes[column] = {};
    left = read_modes(bits, header, shares, above, left, modes[column]);
  }
  stream = bits;
  return !bits.has_run_out();
}

// Turns rows of macroblocks into RGB, from the top down.
class Painter {
 public:
  Painter(const webp::KeyFrame& frame, const Header& header, u8* rgb)
      : frame_(frame), header_(header), rgb_(rgb) {}

  // Gives whether the pixels are sure to be libwebp's.
  AVX2 bool paint(i64 row, const Modes* modes, const Levels* levels) {
    u8* const has_inner_edges = has_inner_edges_.data();
    if (!predict_row(header_, modes, levels, row > 0, predicted_, has_inner_edges)) return false;
    // The next prediction needs the samples as they were before the filter.
    filtered_.luma.advance(8);
    filtered_.chroma.advance(8);
    filtered_.luma.copy_rows(predicted_.luma, 0, 0, 16);
    filtered_.chroma.copy_rows(predicted_.chroma, 0, 0, 8);
    filter_row(header_, modes, has_inner_edges, row > 0, filtered_);
    // The next row's filter will change some of the samples of the lower half.
    const i64 top = 16 * row, height = frame_.height;
    const i64 end = row + 1 < frame_.rows() ? top + 8 : height;
    for (i64 y = most<i64>(top - 8, 0); y < end; y++) {
      const i64 near = y / 2, far = clamp<i64>(near + (y % 2 ? 1 : -1), 0, (height - 1) / 2);
      colours_.convert(filtered_.luma.at(y - top), filtered_.chroma.at(near - top / 2),
                       filtered_.chroma.at(far - top / 2), rgb_ + 3 * y * frame_.width);
    }
    return true;
  }

 private:
  const webp::KeyFrame& frame_;
  const Header& header_;
  u8* const rgb_;
  Strip predicted_{frame_.columns()}, filtered_{frame_.columns()};
  std::vector<u8> has_inner_edges_ = std::vector<u8>(frame_.columns());
  Colours colours_{frame_.width};
};

AVX2 bool decode_frame(const webp::KeyFrame& frame, u8* rgb, i64 threads) {
  constexpr i64 TAG_BYTES = webp::KeyFrame::TAG_BYTES;
  Booleans first(frame.body.part(TAG_BYTES, frame.modes_end - TAG_BYTES));
  if (!first.is_valid()) return false;
  Header header{};
  read_fields(first, header);
  std::vector<Booleans> partitions = partitions_of(frame, header.partitions);
  if (first.has_run_out() || partitions.empty()) return false;

  const i64 rows = frame.rows(), columns = frame.columns();
  threads = rows * columns < THREAD_MACROBLOCKS ? 1 : clamp<i64>(threads, 1, 2);
  // One thread does best with levels that stay in its cache.
  const i64 band = threads > 1 ? blocks_for(BAND_MACROBLOCKS, columns) : 1;
  const i64 lead = threads > 1 ? LEAD_BANDS * band : 1;
  const std::unique_ptr<Modes[]> modes(new Modes[rows * columns]);
  const std::unique_ptr<Levels[]> levels(new Levels[lead * columns]);  // a ring of rows
  TokenReader tokens(header, std::move(partitions), columns);
  Painter painter(frame, header, rgb);
  return Schedule(rows, band, lead).run(threads, [&](Step step, i64 row) {
    Modes* const its_modes = &modes[row * columns];
    Levels* const its_levels = &levels[row % lead * columns];
    if (step == READ_MODES) return read_row_of_modes(first, header, row, columns, its_modes);
    if (step == READ_TOKENS) return tokens.read_row(its_modes, its_levels);
    return painter.paint(row, its_modes, its_levels);
  });
}

}  // namespace

bool decode(const webp::KeyFrame& frame, u8* rgb, i64 threads) {
  const bool is_supported = uses_vectors() && __builtin_cpu_supports("bmi2");
  return is_supported && decode_frame(frame, rgb, threads);
}

}  // namespace vispipe::vp8
#endif
