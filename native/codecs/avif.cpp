// An AVIF in colour, through libavif with Pillow's settings. Pillow starts a thread on every core
// for each file, and its older releases hold the GIL while libavif decodes.
#include "codecs/codecs.h"
#include "codecs/libraries.h"

namespace vispipe::codecs {

Libavif libavif;

// These are libavif's structs as far as they are used here. Its releases 1.x only add to the ends
// of those that it allocates itself, and no other release is called.
struct AvifData {
  const char* data;
  size_t size;

  std::string_view view() const { return {data, size}; }
};

struct AvifImage {
  u32 width, height, depth, yuv_format, yuv_range, chroma_position;
  u8* planes[3];
  u32 plane_row_bytes[3], owns_planes;
  u8* alpha_plane;
  u32 alpha_row_bytes, owns_alpha, is_premultiplied;
  AvifData profile;
  u16 colour_codes[3], light_levels[2];
  u32 transforms, pixel_aspect[2], clean_aperture[8];
  u8 quarter_turns, mirror_axis;
  AvifData exif, xmp;
};

struct AvifDecoder {
  i32 codec, threads, source, allows_progressive, allows_incremental, ignores_exif, ignores_xmp;
  u32 max_pixels, max_side, max_frames, strict_checks;
  AvifImage* image;
};

struct AvifRgb {
  u32 width, height, depth, format, upsampling, downsampling;
  i32 avoids_libyuv, ignores_alpha, is_premultiplied, is_float, threads;
  u8* pixels;
  u32 row_bytes;
};

namespace {

constexpr u32 REQUIRES_PIXI = 1, CHECKS_APERTURE = 2;  // strict checks, which Pillow turns off
constexpr u32 IS_ROTATED = 4, IS_MIRRORED = 8;         // transforms
constexpr u32 YUV_GREY = 4, FORMAT_RGB = 0, FORMAT_RGBA = 1;

using Decoder = std::unique_ptr<AvifDecoder, void (*)(AvifDecoder*)>;

bool has_libavif() {
  const Libavif& lib = libavif;
  const bool is_whole = lib.version && lib.create && lib.destroy && lib.set_memory && lib.parse &&
                        lib.decode_frame && lib.set_rgb_defaults && lib.to_rgb;
  return is_whole && Bytes{lib.version()}.starts_with("1.");
}

// Gives a decoder that has read the file's boxes, or none.
Decoder parsed(Bytes file) {
  Decoder decoder(has_libavif() ? libavif.create() : nullptr, libavif.destroy);
  if (!decoder) return decoder;
  decoder->strict_checks &= ~(REQUIRES_PIXI | CHECKS_APERTURE);
  const bool has_failed = libavif.set_memory(decoder.get(), file.data.data(), file.size()) ||
                          libavif.parse(decoder.get());
  // Pillow's releases differ in how they convert grey.
  if (has_failed || decoder->image->yuv_format == YUV_GREY) decoder.reset();
  return decoder;
}

// The container's rotation and mirroring take the place of the EXIF's orientation.
i64 turn_of(const AvifImage& image, Metadata counted) {
  if (counted == Metadata::NONE) return 1;
  // By quarter turns to the left, and then: as it is, upside down, or with its sides exchanged.
  constexpr i64 TURNS[4][3] = {{1, 4, 2}, {8, 5, 7}, {3, 2, 4}, {6, 7, 5}};
  const i64 rotation = image.transforms & IS_ROTATED ? image.quarter_turns & 3 : 0;
  const i64 mirror = image.transforms & IS_MIRRORED ? 1 + (image.mirror_axis != 0) : 0;
  const i64 turn = TURNS[rotation][mirror];
  // Pillow overwrites an EXIF that disagrees, which then is not silent and so hides the XMP.
  if (turn != 1 || orientation(image.exif.view(), {}) != 1) return turn;
  return orientation(image.exif.view(), counted == Metadata::EXIF ? ""sv : image.xmp.view());
}

bool is_avif(Bytes file) {
  const std::string_view brand = file.part(4, 8).data;
  return brand == "ftypavif" || brand == "ftypavis";
}

std::optional<Header> read_avif_header(Bytes file, Metadata counted) {
  const Decoder decoder = parsed(file);
  if (!decoder) return {};
  const AvifImage& image = *decoder->image;
  const i64 height = image.height, width = image.width;
  return Header{height, width, turn_of(image, counted), 100 * file.size() + 8 * height * width};
}

std::optional<Pixels> decode_avif(Bytes file, i64 threads) {
  const Decoder decoder = parsed(file);
  if (!decoder) return {};
  const i64 height = decoder->image->height, width = decoder->image->width;
  decoder->threads = i32(useful_threads(threads, height, width));
  if (libavif.decode_frame(decoder.get(), 0)) return {};
  const AvifImage& image = *decoder->image;
  if (image.height != height || image.width != width || image.yuv_format == YUV_GREY) return {};

  Pixels pixels{height, width, image.alpha_plane ? 4 : 3};
  AvifRgb rgb{};
  libavif.set_rgb_defaults(&rgb, &image);
  rgb.depth = 8;
  rgb.format = image.alpha_plane ? FORMAT_RGBA : FORMAT_RGB;
  rgb.pixels = pixels.row(0), rgb.row_bytes = u32(pixels.row_bytes());
  if (libavif.to_rgb(&image, &rgb)) return {};
  return pixels;
}

}  // namespace

const Codec AVIF{is_avif, read_avif_header, decode_avif};

}  // namespace vispipe::codecs
