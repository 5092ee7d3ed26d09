#include "orientation.h"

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

}  // namespace

i64 orientation(std::string_view exif, std::string_view xmp) {
  i64 value = from_exif({exif});
  if (value == SILENT) value = from_xmp(xmp);
  return value >= 1 && value <= 8 ? value : 1;
}

}  // namespace vispipe
