#include "formats/webp.h"

namespace vispipe::webp {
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

// The figures are nanoseconds, measured on an H200. The modes and the tokens are read side by side.
i64 gpu_time(const KeyFrame& frame) {
  const i64 streams = most(250 * frame.modes_end, 370 * (frame.body.size() - frame.modes_end));
  const i64 macroblocks = 2900 * frame.rows() * frame.columns();
  const i64 wavefronts = 4000 * (frame.rows() + frame.columns());
  return 400'000 + streams + macroblocks + wavefronts;
}

}  // namespace

i64 Still::cpu_time() const { return (is_lossless ? 10 : 70) * frame.size() + 4 * height * width; }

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

std::optional<KeyFrame> read_key_frame(const Still& still) {
  constexpr i64 MAX_BYTES = 1 << 28;  // the kernels count bits in 32 bits
  if (still.is_lossless || still.has_alpha) return {};
  const Bytes chunk{still.frame.data, true};
  const Bytes body{chunk.part(8, chunk.number(4, 4)).data, true};
  const i64 tag = body.number(0, 3), version = tag >> 1 & 7;
  const bool is_key = !(tag & 1), is_shown = tag & 0x10;
  const i64 modes_end = KeyFrame::TAG_BYTES + (tag >> 5);
  if (!is_key || version > 3 || !is_shown || body.part(3, 3).data != "\x9D\x01\x2A") return {};
  if (modes_end >= body.size() || body.size() > MAX_BYTES) return {};
  return KeyFrame{body, still.height, still.width, modes_end};
}

bool is_webp(Bytes file) { return file.starts_with("RIFF") && file.part(8, 4).data == "WEBP"; }

bool describe(Bytes file, Metadata counted, Row& row, KeyFrame& frame) {
  const auto still = is_webp(file) ? read_still(file) : std::nullopt;
  const auto found = still ? read_key_frame(*still) : std::nullopt;
  if (!found) return false;
  frame = *found;
  set_size(row, frame.height, frame.width, orientation(counted, file, still->exif, still->xmp));
  row.details = reinterpret_cast<i64>(&frame);
  row.cpu_time = still->cpu_time();
  row.gpu_time = gpu_time(frame);
  return true;
}

}  // namespace vispipe::webp
