// The first page of a TIFF, if it has 8-bit grey, RGB or RGBA in strips, which are compressed with
// LZW, with Deflate or not at all.
#include <atomic>
#include <map>

#include "codecs/codecs.h"
#include "codecs/lzw.h"
#include "core/threads.h"
#include "formats/png.h"

namespace vispipe::codecs {
namespace {

enum Tag {
  SUBFILE_TYPE = 254, WIDTH = 256, HEIGHT = 257, BITS = 258, COMPRESSION = 259, PHOTOMETRIC = 262,
  FILL_ORDER = 266, DOCUMENT = 269, DESCRIPTION = 270, MAKE = 271, MODEL = 272, STRIP_OFFSETS = 273,
  ORIENTATION = 274, BANDS = 277, STRIP_HEIGHT = 278, STRIP_BYTES = 279, X_RESOLUTION = 282,
  Y_RESOLUTION = 283, PLANAR = 284, PAGE_NAME = 285, X_POSITION = 286, Y_POSITION = 287,
  RESOLUTION_UNIT = 296, PAGE_NUMBER = 297, SOFTWARE = 305, DATE = 306, ARTIST = 315, HOST = 316,
  PREDICTOR = 317, WHITE_POINT = 318, PRIMARIES = 319, EXTRA_SAMPLES = 338, SAMPLE_FORMAT = 339,
  XMP = 700,
  // EXIF, IPTC, colour profiles and GeoTIFF lie between these, and none of them bears on a pixel.
  FIRST_METADATA = 33000, LAST_METADATA = 42999,
};
enum Type { BYTE = 1, ASCII = 2, SHORT = 3, LONG = 4, RATIONAL = 5, UNDEFINED = 7 };
constexpr i64 TYPE_BYTES[] = {0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4};
enum Compression { NONE = 1, LZW = 5, DEFLATE = 8, OLD_DEFLATE = 32946 };
constexpr i64 GREY = 1, RGB = 2;  // of PHOTOMETRIC
constexpr i64 STRAIGHT_ALPHA = 2, DIFFERENCES = 2;  // of EXTRA_SAMPLES and of PREDICTOR
constexpr i64 ALL_ROWS = 0xFFFFFFFF;  // of STRIP_HEIGHT
constexpr i64 MAX_STRIP_BYTES = 1 << 30;  // Pillow counts them in an int
constexpr i64 MAX_SIDE = 65535;  // Python applies the limit on a side to any longer one
constexpr i64 MAX_TAGS = 256;

struct Field {
  i64 type, count;
  Bytes values;

  i64 operator[](i64 i) const { return values.number(i * TYPE_BYTES[type], TYPE_BYTES[type]); }
};

// Gives whether a tag is known, and has the type and the count that the standard gives it.
bool is_regular(i64 tag, const Field& field) {
  const bool is_integer = field.type == SHORT || field.type == LONG;
  switch (tag) {
    case SUBFILE_TYPE: case WIDTH: case HEIGHT: case COMPRESSION: case PHOTOMETRIC: case FILL_ORDER:
    case ORIENTATION: case BANDS: case STRIP_HEIGHT: case PLANAR: case RESOLUTION_UNIT:
    case PREDICTOR: case EXTRA_SAMPLES:
      return is_integer && field.count == 1;
    case BITS: case STRIP_OFFSETS: case STRIP_BYTES: case PAGE_NUMBER: case SAMPLE_FORMAT:
      return is_integer;
    case X_RESOLUTION: case Y_RESOLUTION: case X_POSITION: case Y_POSITION:
      return field.type == RATIONAL && field.count == 1;
    case WHITE_POINT: case PRIMARIES:
      return field.type == RATIONAL;
    case DOCUMENT: case DESCRIPTION: case MAKE: case MODEL: case PAGE_NAME: case SOFTWARE:
    case DATE: case ARTIST: case HOST:
      return field.type == ASCII;
    case XMP:
      return field.type == BYTE || field.type == UNDEFINED;
    default:
      return tag >= FIRST_METADATA && tag <= LAST_METADATA;
  }
}

// The tags of a file's first page. There are none unless all are regular, whole and in order.
class Tags {
 public:
  explicit Tags(Bytes file) {
    if (!read(file)) fields.clear();
  }

  // Gives a field with no values for a tag that is absent.
  Field operator[](Tag tag) const {
    const auto found = fields.find(tag);
    return found == fields.end() ? Field{} : found->second;
  }

  i64 number(Tag tag, i64 fallback = SILENT) const {
    const Field field = (*this)[tag];
    return field.count ? field[0] : fallback;
  }

  // Gives whether a tag has this value for each band.
  bool is_uniform(Tag tag, i64 bands, i64 value) const {
    const Field field = (*this)[tag];
    if (field.count != bands) return false;
    for (i64 band = 0; band < bands; band++) {
      if (field[band] != value) return false;
    }
    return true;
  }

 private:
  bool read(Bytes file) {
    const i64 start = file.number(4, 4);
    if (start < 8) return false;
    const i64 count = file.number(start, 2);
    if (count > MAX_TAGS || !file.has(start, 2 + 12 * most<i64>(count, 0) + 4)) return false;
    i64 total_bytes = 0;
    for (i64 entry = start + 2; entry < start + 2 + 12 * count; entry += 12) {
      const i64 tag = file.number(entry, 2);
      Field field{file.number(entry + 2, 2), file.number(entry + 4, 4), {}};
      const bool is_in_order = fields.empty() || tag > fields.rbegin()->first;
      if (!is_in_order || field.type >= i64(std::size(TYPE_BYTES))) return false;
      const i64 bytes = field.count * TYPE_BYTES[field.type];
      const i64 at = bytes > 4 ? file.number(entry + 8, 4) : entry + 8;
      if (!bytes || !file.has(at, bytes) || !is_regular(tag, field)) return false;
      field.values = {file.part(at, bytes).data, file.is_little};
      fields[tag] = field;
      total_bytes += bytes;
    }
    return total_bytes <= file.size();
  }

  std::map<i64, Field> fields;
};

struct Page {
  i64 height, width, bands, turn;
  i64 compression, predictor;
  i64 strip_height;
  Field offsets, lengths;  // of the strips

  i64 rows_in(i64 strip) const { return least(strip_height, height - strip * strip_height); }
};

bool has_plain_samples(const Tags& tags, i64 bands) {
  const i64 photometric = tags.number(PHOTOMETRIC), extra = tags.number(EXTRA_SAMPLES);
  const bool is_grey = photometric == GREY && bands == 1 && extra == SILENT;
  const bool is_rgb = photometric == RGB && bands == 3 && extra == SILENT;
  const bool is_rgba = photometric == RGB && bands == 4 && extra == STRAIGHT_ALPHA;
  if (!is_grey && !is_rgb && !is_rgba) return false;
  const bool is_unsigned = !tags[SAMPLE_FORMAT].count || tags.is_uniform(SAMPLE_FORMAT, bands, 1);
  return is_unsigned && tags.is_uniform(BITS, bands, 8) && tags.number(PLANAR, 1) == 1 &&
         tags.number(FILL_ORDER, 1) == 1;
}

bool has_known_compression(const Page& page) {
  if (page.compression == NONE) return page.predictor == 1;
  const bool is_known = page.compression == LZW || page.compression == DEFLATE ||
                        page.compression == OLD_DEFLATE;
  return is_known && (page.predictor == 1 || page.predictor == DIFFERENCES);
}

// The strips may not hold more than the file does, which bounds the work of reading them.
bool has_plain_strips(const Page& page, Bytes file) {
  const i64 count = blocks_for(page.height, page.strip_height);
  if (page.offsets.count != count || page.lengths.count != count) return false;
  i64 total_bytes = 0;
  for (i64 strip = 0; strip < count; strip++) {
    const i64 offset = page.offsets[strip], length = page.lengths[strip];
    if (offset < 8 || !length || !file.has(offset, length)) return false;
    const i64 row_bytes = page.width * page.bands;
    // libtiff cuts a strip that seems far too long.
    if (length > 2 * page.strip_height * row_bytes + 1024) return false;
    if (page.compression == NONE && length != page.rows_in(strip) * row_bytes) return false;
    total_bytes += length;
  }
  return total_bytes <= file.size();
}

std::optional<Page> first_page(Bytes file) {
  file.is_little = file.starts_with("II");
  const Tags tags(file);
  Page page{};
  page.height = tags.number(HEIGHT), page.width = tags.number(WIDTH);
  page.bands = tags.number(BANDS, 1);
  page.compression = tags.number(COMPRESSION, NONE), page.predictor = tags.number(PREDICTOR, 1);
  if (least(page.height, page.width) <= 0 || most(page.height, page.width) > MAX_SIDE) return {};
  if (!has_plain_samples(tags, page.bands) || !has_known_compression(page)) return {};

  const i64 stated_rows = tags.number(STRIP_HEIGHT, ALL_ROWS);
  const i64 rows = stated_rows == ALL_ROWS ? page.height : stated_rows;
  if (!rows || rows > MAX_STRIP_BYTES / (page.width * page.bands)) return {};
  page.strip_height = least(rows, page.height);
  page.offsets = tags[STRIP_OFFSETS], page.lengths = tags[STRIP_BYTES];
  if (!has_plain_strips(page, file)) return {};

  page.turn = tags[ORIENTATION].count ? tags.number(ORIENTATION)
                                      : orientation({}, tags[XMP].values.data);
  if (page.turn < 1 || page.turn > 8) return {};
  return page;
}

bool is_tiff(Bytes file) { return file.starts_with("II*\0"sv) || file.starts_with("MM\0*"sv); }

std::optional<Header> read_tiff_header(Bytes file, Metadata counted) {
  const auto page = first_page(file);
  // Of the policies that turn no other file, one turns a TIFF. Only Python tells them apart.
  if (!page || (counted == Metadata::NONE && page->turn != 1)) return {};
  const i64 byte_time = page->compression == NONE ? 1 : 3;
  const i64 cpu_time = byte_time * page->height * page->width * page->bands;
  return Header{page->height, page->width, page->turn, cpu_time};
}

// With the number of bands known, the compiler keeps a pixel in registers.
template <i64 BANDS> void add_up(u8* row, i64 width) {
  u8 sums[BANDS] = {};
  for (i64 x = 0; x < width; x++) {
    for (i64 band = 0; band < BANDS; band++, row++) *row = sums[band] += *row;
  }
}

bool decode_strip(const Page& page, Bytes file, i64 strip, const Pixels& pixels) noexcept {
  const Bytes stream = file.part(page.offsets[strip], page.lengths[strip]);
  const i64 top = strip * page.strip_height, rows = page.rows_in(strip);
  u8* const to = pixels.row(top);
  const i64 size = rows * pixels.row_bytes();
  if (page.compression == NONE) {
    std::memcpy(to, stream.data.data(), size);
  } else if (page.compression == LZW) {
    if (!lzw::decode_tiff(stream, to, size)) return false;
  } else if (!png::inflate(stream, to, size)) {
    return false;
  }
  if (page.predictor == DIFFERENCES) {
    const auto undo = page.bands == 1 ? add_up<1> : page.bands == 3 ? add_up<3> : add_up<4>;
    for (i64 y = top; y < top + rows; y++) undo(pixels.row(y), page.width);
  }
  return true;
}

std::optional<Pixels> decode_tiff(Bytes file, i64 threads) {
  const auto page = first_page(file);
  if (!page) return {};
  Pixels pixels{page->height, page->width, page->bands};
  std::atomic<bool> is_valid{true};
  threads = useful_threads(threads, page->height, page->width);
  in_parallel(page->offsets.count, threads, [&](i64 strip) {
    if (is_valid && !decode_strip(*page, file, strip, pixels)) is_valid = false;
  });
  if (!is_valid) return {};
  return pixels;
}

}  // namespace

const Codec TIFF{is_tiff, read_tiff_header, decode_tiff};

}  // namespace vispipe::codecs
