#include "samples/tiff_segments.h"

#include <atomic>
#include <vector>

#include "codecs/lzw.h"
#include "core/threads.h"
#include "formats/png.h"

namespace vispipe::samples {
namespace {

enum Compression { UNCOMPRESSED = 1, LZW = 5, DEFLATE = 8, OLD_DEFLATE = 32946, ZSTD = 50000 };
enum Predictor { NO_PREDICTOR = 1, DIFFERENCES, FLOAT_DIFFERENCES };
constexpr i64 MAX_SIDE = 1 << 20, THREAD_BYTES = 1 << 20, VECTOR_BYTES = 16;

bool decompress(Bytes stream, i64 compression, Unzstd unzstd, u8* to, i64 size) {
  switch (compression) {
    case LZW: return lzw::decode_tiff(stream, to, size);
    case DEFLATE: case OLD_DEFLATE: return png::inflate(stream, to, size);
    case ZSTD: return unzstd && unzstd(to, size, stream.data.data(), stream.size()) == size_t(size);
    case UNCOMPRESSED: return i64(stream.data.copy(reinterpret_cast<char*>(to), size)) == size;
    default: return false;
  }
}

// Adds to each value all those before it. In a register, the sum need not wait for the last store.
template <class T> void accumulate_one_band(T* values, i64 count) {
  T sum = 0;
  i64 i = 0;
  for (; i + 8 <= count; i += 8) {  // compilers unroll this, which is nearly twice as fast
    for (i64 k = 0; k < 8; k++) values[i + k] = sum += values[i + k];
  }
  for (; i < count; i++) values[i] = sum += values[i];
}

// Adds to each value those of its band in all the pixels before it.
template <class T> void accumulate(T* values, i64 count, i64 bands, std::vector<u8>& spare) {
  if (bands == 1) return accumulate_one_band(values, count);
  // A load stalls if it straddles two recent stores. So these passes sum up runs of pixels until a
  // run is whole vectors, and the last one then steps by runs.
  spare.resize(count * sizeof(T));
  T* from = values;
  T* to = reinterpret_cast<T*>(spare.data());
  i64 run = bands;
  for (; run * sizeof(T) % VECTOR_BYTES; run *= 2) {
    std::copy_n(from, least(run, count), to);
    for (i64 i = run; i < count; i++) to[i] = from[i] + from[i - run];
    std::swap(from, to);
  }
  if (from != values) std::copy_n(from, count, values);
  for (i64 i = run; i < count; i++) values[i] += values[i - run];
}

// Turns a decompressed row into `count` samples of this machine, which is little-endian.
template <class T>
void restore(u8* row, i64 count, i64 bands, const SegmentCoding& coding, std::vector<u8>& spare) {
  constexpr i64 SIZE = sizeof(T);
  if (coding.predictor == FLOAT_DIFFERENCES) {  // all the samples' high bytes come first, and so on
    accumulate(row, count * SIZE, bands, spare);
    spare.assign(row, row + count * SIZE);
    const u8* const bytes = spare.data();
    for (i64 i = 0; i < count; i++) {
      for (i64 b = 0; b < SIZE; b++) row[i * SIZE + b] = bytes[(SIZE - 1 - b) * count + i];
    }
    return;
  }
  for (i64 i = 0; coding.is_big_endian && i < count; i++) {
    std::reverse(row + i * SIZE, row + (i + 1) * SIZE);
  }
  if (coding.predictor == DIFFERENCES) accumulate(reinterpret_cast<T*>(row), count, bands, spare);
}

bool decode(Bytes file, const SegmentCoding& coding, const Segment& segment, const Planes& planes,
            Unzstd unzstd, std::vector<u8>& tile, std::vector<u8>& spare) {
  const auto [offset, bytes, plane, top, left] = segment;
  if (offset < 0 || bytes <= 0 || bytes > file.size() - offset) return false;
  if (plane < 0 || plane >= planes.count) return false;
  if (top < 0 || top >= planes.height || left < 0 || left >= planes.width) return false;
  const i64 pixel_bytes = planes.bands * planes.sample_bytes;
  const i64 row_bytes = coding.width * pixel_bytes;
  const i64 rows = least(coding.height, planes.height - top);
  const i64 stored_rows = coding.is_tiled ? coding.height : rows;
  const i64 line = plane * planes.height + top;
  u8* const corner = planes.data + (line * planes.width + left) * pixel_bytes;
  const bool is_in_place = left == 0 && coding.width == planes.width && stored_rows == rows;
  if (!is_in_place) tile.resize(stored_rows * row_bytes);
  u8* const stored = is_in_place ? corner : tile.data();
  const Bytes stream = file.part(offset, bytes);
  const i64 stored_bytes = stored_rows * row_bytes;
  if (!decompress(stream, coding.compression, unzstd, stored, stored_bytes)) return false;
  const auto restore_row = planes.sample_bytes == 1   ? restore<u8>
                           : planes.sample_bytes == 2 ? restore<u16>
                                                      : restore<u32>;
  const i64 shown_bytes = least(coding.width, planes.width - left) * pixel_bytes;
  for (i64 y = 0; y < rows; y++) {
    u8* const row = stored + y * row_bytes;
    restore_row(row, coding.width * planes.bands, planes.bands, coding, spare);
    if (!is_in_place) std::copy_n(row, shown_bytes, corner + y * planes.width * pixel_bytes);
  }
  return true;
}

}  // namespace

bool decode_segments(Bytes file, const SegmentCoding& coding, const Segment* segments, i64 count,
                     const Planes& planes, Unzstd unzstd, i64 threads) {
  const i64 size = planes.sample_bytes;
  if (size != 1 && size != 2 && size != 4) return false;
  if (least(coding.height, coding.width) <= 0 || most(coding.height, coding.width) > MAX_SIDE) {
    return false;
  }
  // Readers disagree on whether a predictor counts where nothing is compressed.
  const i64 last_predictor = coding.compression == UNCOMPRESSED ? NO_PREDICTOR : FLOAT_DIFFERENCES;
  if (coding.predictor < NO_PREDICTOR || coding.predictor > last_predictor) return false;
  const i64 bytes = planes.count * planes.height * planes.width * planes.bands * size;
  const i64 shares = most<i64>(least(least(threads, count), bytes / THREAD_BYTES), 1);
  std::atomic<bool> is_valid = true;
  in_parallel(shares, shares, [&](i64 share) {
    try {
      std::vector<u8> tile, spare;
      for (i64 i = count * share / shares; is_valid && i < count * (share + 1) / shares; i++) {
        if (!decode(file, coding, segments[i], planes, unzstd, tile, spare)) is_valid = false;
      }
    } catch (const std::exception&) {  // there is no memory for a tile
      is_valid = false;
    }
  });
  return is_valid;
}

}  // namespace vispipe::samples
