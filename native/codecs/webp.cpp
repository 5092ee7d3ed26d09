// A still WebP whose chunks are in the standard's order. libwebp decodes it straight into place.
#include "codecs/codecs.h"
#include "codecs/libraries.h"
#include "formats/webp.h"

namespace vispipe::codecs {

Libwebp libwebp;

namespace {

std::optional<Header> read_webp_header(Bytes file, Metadata counted) {
  const auto still = webp::read_still(file);
  if (!still) return {};
  const i64 turn = orientation(counted, file, still->exif, still->xmp);
  return Header{still->height, still->width, turn, still->cpu_time()};
}

std::optional<Pixels> decode_webp(Bytes file, i64) {
  const auto still = webp::read_still(file);
  if (!still) return {};
  const auto decode_into = still->has_alpha ? libwebp.decode_rgba : libwebp.decode_rgb;
  if (!decode_into) return {};
  Pixels pixels{still->height, still->width, still->has_alpha ? 4 : 3};
  const std::string_view frame = still->frame.data;
  const i64 size = pixels.height * pixels.row_bytes();
  if (!decode_into(frame.data(), frame.size(), pixels.row(0), size, int(pixels.row_bytes()))) {
    return {};
  }
  return pixels;
}

}  // namespace

const Codec WEBP{webp::is_webp, read_webp_header, decode_webp};

}  // namespace vispipe::codecs
