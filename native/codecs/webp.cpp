// A still WebP whose chunks are in the standard's order. libwebp decodes it straight into place.
#include "codecs/codecs.h"
#include "codecs/libraries.h"

namespace vispipe::codecs {

Libwebp libwebp;

namespace {

// The flags of the VP8X chunk. A lossless frame has HAS_ALPHA too, in its fifth byte.
constexpr i64 HAS_XMP = 0x04, HAS_EXIF = 0x08, HAS_ALPHA = 0x10, ANIMATED_OR_RESERVED = 0xC3;

// Takes a file's chunks from its front.
struct Chunks {
  Bytes file;
  i64 at = 12;

  // Gives the next chunk's body, if it is whole and of this kind.
  std::optional<Bytes> take(std::string_view kind) {
    if (!file.has(at, 8) || file.part(at, 4).data != kind) return {};
    const i64 length = file.number(at + 4, 4), padded = aligned(length, 2);
    if (!file.has(at + 8, padded)) return {};
    const Bytes body{file.part(at + 8, length).data, true};
    at += 8 + padded;
    return body;
  }
};

struct Still {
  i64 height, width;
  bool has_alpha, is_lossless;
  Bytes frame;  // its chunks, with their heads
  std::string_view exif, xmp;
};

std::optional<Still> read_frame(Chunks& chunks, bool may_have_alpha_chunk) {
  Still still{};
  const i64 start = chunks.at;
  still.has_alpha = may_have_alpha_chunk && chunks.take("ALPH");
  if (const auto lossy = chunks.take("VP8 ")) {
    if (!lossy->has(0, 10)) return {};
    still.width = lossy->number(6, 2) & 0x3FFF, still.height = lossy->number(8, 2) & 0x3FFF;
  } else {
    const auto lossless = chunks.take("VP8L");
    if (!lossless || !lossless->has(0, 5) || still.has_alpha) return {};
    const i64 sides = lossless->number(1, 4);
    still.width = (sides & 0x3FFF) + 1, still.height = (sides >> 14 & 0x3FFF) + 1;
    still.has_alpha = lossless->number(4) & HAS_ALPHA;
    still.is_lossless = true;
  }
  if (!still.height || !still.width) return {};
  still.frame = chunks.file.part(start, chunks.at - start);
  return still;
}

// libwebp is given only the frame, so the VP8X chunk must agree with that.
bool agrees(Bytes canvas, const Still& still) {
  const i64 flags = canvas.number(0) & (HAS_ALPHA | ANIMATED_OR_RESERVED);
  return canvas.size() == 10 && flags == (still.has_alpha ? HAS_ALPHA : 0) &&
         canvas.number(4, 3) + 1 == still.width && canvas.number(7, 3) + 1 == still.height;
}

std::optional<Still> read_still(Bytes file) {
  file.is_little = true;
  const i64 length = 8 + file.number(4, 4);
  if (length > file.size()) return {};
  Chunks chunks{{file.part(0, length).data, true}};
  const auto canvas = chunks.take("VP8X");
  if (canvas) chunks.take("ICCP");
  auto still = read_frame(chunks, canvas.has_value());
  if (!still) return {};
  if (canvas) {
    if (!agrees(*canvas, *still)) return {};
    auto exif = chunks.take("EXIF");
    const auto xmp = chunks.take("XMP ");
    if (!exif) exif = chunks.take("EXIF");
    // libwebp ignores metadata that the flags do not announce.
    if (exif && canvas->number(0) & HAS_EXIF) still->exif = exif->data;
    if (xmp && canvas->number(0) & HAS_XMP) still->xmp = xmp->data;
  }
  if (chunks.at != length) return {};
  return still;
}

bool is_webp(Bytes file) { return file.starts_with("RIFF") && file.part(8, 4).data == "WEBP"; }

std::optional<Header> read_webp_header(Bytes file, Metadata counted) {
  const auto still = read_still(file);
  if (!still) return {};
  const i64 turn = orientation(counted, file, still->exif, still->xmp);
  const i64 byte_time = still->is_lossless ? 10 : 60;
  const i64 cpu_time = byte_time * still->frame.size() + 4 * still->height * still->width;
  return Header{still->height, still->width, turn, cpu_time};
}

std::optional<Pixels> decode_webp(Bytes file, i64) {
  const auto still = read_still(file);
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

const Codec WEBP{is_webp, read_webp_header, decode_webp};

}  // namespace vispipe::codecs
