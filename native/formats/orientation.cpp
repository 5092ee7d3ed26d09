#include "formats/orientation.h"

#include "formats/png.h"

namespace vispipe {
namespace {

constexpr i64 ORIENTATION_TAG = 274, SHORT = 3, LONG = 4;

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

// torchvision takes the first two bytes of the tag's value, whatever its type.
i64 as_torchvision_reads(Bytes tiff) {
  tiff.is_little = tiff.starts_with("II");
  if (tiff.number(2, 2) != 42) return SILENT;
  const i64 start = tiff.number(4, 4);
  if (start == SILENT) return SILENT;
  const i64 end = start + 2 + 12 * tiff.number(start, 2);
  for (i64 entry = start + 2; entry < end && tiff.has(entry, 2); entry += 12) {
    if (tiff.number(entry, 2) == ORIENTATION_TAG) return tiff.number(entry + 8, 2);
  }
  return SILENT;
}

// Gives a JPEG's first APP1 segment without its label, even if that is not the EXIF.
Bytes first_app1(Bytes jpeg) {
  for (i64 at = 2; jpeg.has(at, 4);) {
    const i64 marker = jpeg.number(at + 1), length = most<i64>(jpeg.number(at + 2, 2), 2);
    const bool has_length = marker >= 0xC0 && marker != 0xFF && (marker < 0xD0 || marker > 0xD9);
    if (jpeg.number(at) != 0xFF || !has_length) {
      at++;  // libjpeg passes over stray bytes
    } else if (marker == 0xDA || !jpeg.has(at, 2 + length)) {
      break;
    } else if (marker == 0xE1) {
      const i64 skipped = least<i64>(length, 2 + EXIF.size());
      return jpeg.part(at + 2 + skipped, length - skipped);
    } else {
      at += 2 + length;
    }
  }
  return {};
}

// Gives a PNG's first eXIf chunk that libpng accepts before the pixels.
Bytes early_exif_chunk(Bytes file) {
  for (i64 at = 8, length; (length = file.number(at, 4)) != SILENT; at += 12 + length) {
    if (!file.has(at, 12 + length)) break;
    const auto name = file.part(at + 4, 4).data;
    const Bytes body = file.part(at + 8, length);
    if (name == "IDAT") break;
    const bool has_byte_order = body.starts_with("II") || body.starts_with("MM");
    if (name == "eXIf" && has_byte_order && png::has_checksum(body)) return body;
  }
  return {};
}

i64 valid_or_upright(i64 value) { return value >= 1 && value <= 8 ? value : 1; }

}  // namespace

i64 orientation(std::string_view exif, std::string_view xmp) {
  i64 value = from_exif({exif});
  if (value == SILENT) value = from_xmp(xmp);
  return valid_or_upright(value);
}

i64 torchvision_orientation(Bytes file) {
  const bool is_jpeg = file.starts_with("\xFF\xD8");
  if (!is_jpeg && !file.starts_with("\x89PNG")) return 1;
  const Bytes exif = is_jpeg ? first_app1(file) : early_exif_chunk(file);
  return valid_or_upright(as_torchvision_reads(exif));
}

i64 orientation(Metadata counted, Bytes file, std::string_view exif, std::string_view xmp) {
  if (counted == Metadata::NONE) return 1;
  if (counted == Metadata::TORCHVISION) return torchvision_orientation(file);
  return orientation(exif, counted == Metadata::EXIF ? ""sv : xmp);
}

}  // namespace vispipe
