// A still WebP whose chunks are in the standard's order. What native/vp8/ does not take, libwebp
// decodes straight into place.
#include "codecs/codecs.h"
#include "codecs/libraries.h"
#include "formats/webp.h"
#include "vp8/decoder.h"

namespace vispipe::codecs {

Libwebp libwebp;

// This is libwebp's WebPDecoderConfig, with its parts laid flat.
struct WebpConfig {
  i32 features[10];
  i32 format, width, height, is_callers_memory;
  u8* pixels;
  i32 row_bytes;
  size_t size;
  u8 rest_of_output[80];
  i32 other_options[10], uses_thread, later_options[8];
};
static_assert(sizeof(WebpConfig) == 240);

namespace {

constexpr i32 STRUCTS_VERSION = 0x0209, FORMAT_RGB = 0, FORMAT_RGBA = 1;
constexpr i64 THREAD_PIXELS = 1 << 20;  // a smaller image does not repay a thread

std::optional<Header> read_webp_header(Bytes file, Metadata counted) {
  const auto still = webp::read_still(file);
  if (!still) return {};
  const i64 turn = orientation(counted, file, still->exif, still->xmp);
  return Header{still->height, still->width, turn, still->cpu_time()};
}

std::optional<Pixels> decode_webp(Bytes file, i64 threads) {
  const auto still = webp::read_still(file);
  if (!still) return {};
  Pixels pixels{still->height, still->width, still->has_alpha ? 4 : 3};
  const auto frame = webp::read_key_frame(*still);
  if (frame && vp8::decode(*frame, pixels.row(0), threads)) return pixels;

  if (!libwebp.set_defaults || !libwebp.decode) return {};
  WebpConfig config;
  if (!libwebp.set_defaults(&config, STRUCTS_VERSION)) return {};
  config.format = still->has_alpha ? FORMAT_RGBA : FORMAT_RGB;
  config.is_callers_memory = true;
  config.pixels = pixels.row(0);
  config.row_bytes = i32(pixels.row_bytes());
  config.size = pixels.height * pixels.row_bytes();
  // A second thread then makes a lossy file's pixels, while this one reads its streams.
  config.uses_thread = threads > 1 && pixels.height * pixels.width >= THREAD_PIXELS;
  if (libwebp.decode(still->frame.data.data(), still->frame.size(), &config)) return {};
  return pixels;
}

}  // namespace

const Codec WEBP{webp::is_webp, read_webp_header, decode_webp};

}  // namespace vispipe::codecs
