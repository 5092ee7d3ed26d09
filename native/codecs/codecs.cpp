#include "codecs/codecs.h"

namespace vispipe::codecs {

const Codec* codec_of(Bytes file) {
  for (const Codec* codec : {&WEBP, &AVIF, &GIF, &TIFF}) {
    if (codec->matches(file)) return codec;
  }
  return nullptr;
}

void describe(Bytes file, Metadata counted, Row& row) {
  const Codec* const codec = codec_of(file);
  const auto header = codec ? codec->read_header(file, counted) : std::nullopt;
  if (!header) return;
  set_size(row, header->height, header->width, header->turn);
  row.cpu_time = header->cpu_time;
}

}  // namespace vispipe::codecs
