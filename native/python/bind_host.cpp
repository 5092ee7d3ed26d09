// The module's functions for the codecs that decode one image on the host's threads.
#include "codecs/codecs.h"
#include "codecs/libraries.h"
#include "python/bindings.h"

namespace vispipe {
namespace {

void use_codecs(const std::vector<u64>& libwebp, const std::vector<u64>& libavif) {
  borrow(codecs::libwebp, libwebp);
  borrow(codecs::libavif, libavif);
}

nb::object decode_common(nb::bytes file, i64 metadata, i64 max_pixels, i64 threads) {
  const Bytes bytes{{file.c_str(), file.size()}};
  const codecs::Codec* const codec = codecs::codec_of(bytes);
  if (!codec) return nb::none();
  std::optional<codecs::Header> header;
  std::optional<codecs::Pixels> pixels;
  {
    const WithoutGil unlocked;
    header = codec->read_header(bytes, Metadata(metadata));
    if (header && header->height * header->width <= max_pixels) {
      pixels = codec->decode(bytes, threads);
    }
  }
  if (!pixels) return nb::none();
  u8* const data = pixels->row(0);
  const nb::capsule owner = owner_of(std::move(pixels->memory));
  const size_t shape[] = {size_t(pixels->height), size_t(pixels->width), size_t(pixels->channels)};
  return nb::make_tuple(nb::ndarray<nb::numpy, u8>(data, 3, shape, owner), header->turn);
}

}  // namespace

void bind_host(nb::module_& module) {
  module.def("use_codecs", use_codecs, "libwebp"_a, "libavif"_a);
  module.def("decode_common", decode_common, "file"_a, "metadata"_a, "max_pixels"_a, "threads"_a);
}

}  // namespace vispipe
