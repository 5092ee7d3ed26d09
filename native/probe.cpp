#include "probe.h"

#include "gpu.h"

namespace vispipe {
namespace {

using namespace std::literals;
constexpr i64 ORIENTATION_TAG = 274, SHORT = 3, LONG = 4, SILENT = -1;
constexpr i64 MAX_SIDE = 65500, MAX_BLOCKS_IN_MCU = 10;  // libjpeg's
constexpr auto EXIF = "Exif\0\0"sv, XMP = "http://ns.adobe.com/xap/1.0/\0"sv;

// Bytes whose every read is checked against their end.
struct Bytes {
  std::string_view data;
  bool is_little = false;

  bool has(i64 at, i64 count) const { return at + count <= i64(data.size()); }
  bool starts_with(std::string_view text) const { return data.substr(0, text.size()) == text; }

  // Gives SILENT past the end.
  i64 number(i64 at, i64 count) const {
    if (!has(at, count)) return SILENT;
    i64 value = 0;
    for (i64 i = 0; i < count; i++) value = value << 8 | u8(data[at + (is_little ? count - 1 - i : i)]);
    return value;
  }
};

i64 from_exif(Bytes exif) {
  while (exif.starts_with(EXIF)) exif.data.remove_prefix(EXIF.size());
  exif.is_little = exif.starts_with("II");
  const i64 start = exif.number(4, 4);
  if ((!exif.is_little && !exif.starts_with("MM")) || start == SILENT) return SILENT;
  const i64 end = start + 2 + 12 * exif.number(start, 2);
  for (i64 entry = start + 2; entry < end && exif.has(entry, 4); entry += 12) {
    const i64 type = exif.number(entry + 2, 2);  // the standard says SHORT; some writers use LONG
    if (exif.number(entry, 2) == ORIENTATION_TAG && (type == SHORT || type == LONG)) {
      return exif.number(entry + 8, type == SHORT ? 2 : 4);
    }
  }
  return SILENT;
}

i64 from_xmp(std::string_view xmp) {
  constexpr auto NAME = "tiff:Orientation"sv;
  for (size_t at; (at = xmp.find(NAME)) != xmp.npos;) {
    xmp.remove_prefix(at + NAME.size());
    for (const auto joint : {"=\""sv, ">"sv}) {
      const i64 digit = Bytes{xmp}.number(joint.size(), 1) - '0';
      if (Bytes{xmp}.starts_with(joint) && digit >= 0 && digit <= 9) return digit;
    }
  }
  return SILENT;
}

Kind coding_of(i64 marker) {
  switch (marker) {
    case 0xFFC0: case 0xFFC1: return SEQUENTIAL_JPEG;
    case 0xFFC2: return PROGRESSIVE_JPEG;
    case 0xFFC3: return LOSSLESS_JPEG;
    case 0xFFC9: case 0xFFCA: return ARITHMETIC_JPEG;
    default: return OTHER;
  }
}

bool is_skipped(i64 marker) {
  return marker == 0xFFC4 || marker == 0xFFDB || marker == 0xFFDD || marker == 0xFFFE ||
         marker >> 4 == 0xFFE;
}

// Fills in the size and the sampling, and gives `coding` if this is an 8-bit grey or colour frame.
Kind read_frame(Bytes frame, Kind coding, Row& row) {
  const i64 height = frame.number(1, 2), width = frame.number(3, 2), count = frame.number(5, 1);
  if (count == SILENT) return UNUSUAL_JPEG;
  if (frame.number(0, 1) != 8) return DEEP_JPEG;
  if (count == 4) return CMYK_JPEG;
  if ((count != 1 && count != 3) || i64(frame.data.size()) != 6 + 3 * count) return UNUSUAL_JPEG;
  i64 sampling = 0, most_across = 0, most_down = 0, mcu_blocks = 0;
  for (i64 c = 0; c < count; c++) {
    i64 factors = frame.number(7 + 3 * c, 1);
    const bool is_twin = count > 1 && frame.data[6 + 3 * c] == frame.data[6 + (c + 1) % 3 * 3];
    const auto is_valid = [](i64 factor) { return factor >= 1 && factor <= 4; };
    if (is_twin || !is_valid(factors >> 4) || !is_valid(factors & 15)) return UNUSUAL_JPEG;
    if (count == 1) factors = 0x11;  // a lone component is never interleaved
    sampling |= factors << 8 * c;
    most_across = most(most_across, factors >> 4), most_down = most(most_down, factors & 15);
    mcu_blocks += (factors >> 4) * (factors & 15);
  }
  for (i64 rest = sampling; rest; rest >>= 8) {
    if (most_across % (rest >> 4 & 15) || most_down % (rest & 15)) return UNUSUAL_JPEG;
  }
  if (mcu_blocks > MAX_BLOCKS_IN_MCU || least(height, width) == 0 || most(height, width) > MAX_SIDE) {
    return UNUSUAL_JPEG;
  }
  row.height = row.turn > 4 ? width : height, row.width = row.turn > 4 ? height : width;
  row.sampling = sampling;
  row.blocks = blocks_for(width, 8 * most_across) * blocks_for(height, 8 * most_down) * mcu_blocks;
  if (coding != SEQUENTIAL_JPEG) return coding;
  if (row.blocks > 4 * row.length) return SHORT_JPEG;  // a block takes two bits or more
  return row.length > gpu::jpeg::MAX_FILE_BYTES ? LONG_JPEG : coding;
}

// Walks the segments up to the first scan, since an orientation may follow the frame header.
Kind read_jpeg(Bytes file, bool is_oriented, Row& row) {
  Kind coding = OTHER;
  std::string_view frame, exif, xmp;
  for (i64 segment = 0, at = 2; segment < gpu::jpeg::MAX_SEGMENTS && file.has(at, 4); segment++) {
    const i64 marker = file.number(at, 2), length = file.number(at + 2, 2);
    const Bytes content{file.data.substr(at + 4, most<i64>(length - 2, 0))};
    at += 2 + length;
    if (marker == 0xFFDA && coding) {
      row.turn = is_oriented ? orientation(exif, xmp) : 1;
      return read_frame({frame}, coding, row);
    } else if (coding_of(marker) && !coding) {
      coding = coding_of(marker), frame = content.data;
    } else if (marker == 0xFFE1) {
      if (exif.empty() && content.starts_with(EXIF)) exif = content.data;
      if (content.starts_with(XMP)) xmp = content.data;
    } else if (!is_skipped(marker)) {
      break;
    }
  }
  return UNUSUAL_JPEG;
}

}  // namespace

i64 orientation(std::string_view exif, std::string_view xmp) {
  i64 value = from_exif({exif});
  if (value == SILENT) value = from_xmp(xmp);
  return value >= 1 && value <= 8 ? value : 1;
}

Row probe_file(std::string_view file, bool is_oriented) {
  Row row{};
  row.address = reinterpret_cast<i64>(file.data()), row.length = file.size();
  row.kind = Bytes{file}.starts_with("\xFF\xD8") ? read_jpeg({file}, is_oriented, row) : OTHER_FILE;
  return row;
}

Row probe_pixels(const Image& pixels) {
  Row row{};
  row.kind = HOST_PIXELS, row.height = pixels.height, row.width = pixels.width, row.length = 1;
  row.row_stride = pixels.row_step, row.column_stride = pixels.column_step;
  row.channel_stride = pixels.channel_step;
  for (const i64 reach : {(row.height - 1) * row.row_stride, (row.width - 1) * row.column_stride,
                          2 * row.channel_stride}) {
    row.length += std::abs(reach), row.corner += most<i64>(-reach, 0);
  }
  row.address = reinterpret_cast<i64>(pixels.data) - row.corner;
  return row;
}

}  // namespace vispipe
