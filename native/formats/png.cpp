#include "formats/png.h"

#include <array>

namespace vispipe::png {
namespace {

constexpr i64 MAX_CHUNKS = 1 << 20, MAX_SIDE = 1 << 20;  // as in vispipe/decode
constexpr i64 MAX_PIXELS = 1 << 30;                      // the kernels count them in 32 bits
constexpr i64 MAX_BYTES = 0xFF000000;                    // and so they do the inflated bytes
constexpr i64 MAX_RATIO = 1032;                          // of Deflate
constexpr auto SIGNATURE = "\x89PNG\r\n\x1A\n"sv, XMP = "XML:com.adobe.xmp\0"sv;
constexpr i64 GREY = 0, PALETTE = 3, CHANNELS[] = {1, 0, 3, 1, 2, 0, 4};  // by the type of colour

// PNG's CRC-32 of each byte. Only small chunks are summed, so one table is fast enough.
constexpr auto CRC_TABLE = [] {
  std::array<u32, 256> table{};
  for (u32 byte = 0; byte < 256; byte++) {
    u32 crc = byte;
    for (int bit = 0; bit < 8; bit++) crc = crc & 1 ? 0xEDB88320 ^ (crc >> 1) : crc >> 1;
    table[byte] = crc;
  }
  return table;
}();

u32 crc32_of(std::string_view data) {
  u32 crc = 0xFFFFFFFF;
  for (const char byte : data) crc = CRC_TABLE[u8(crc ^ u8(byte))] ^ (crc >> 8);
  return ~crc;
}

}  // namespace

Libdeflate libdeflate{};

// Metadata may have a bad checksum, and so may the pixels' chunks, whose stream has its own.
bool has_checksum(Bytes body) {
  const char* start = body.data.data() - 4;
  const Bytes stored{{start + 4 + body.size(), 4}};
  return crc32_of({start, body.data.size() + 4}) == stored.number(0, 4);
}

File::File(Bytes file, Background given)
    : file(file), background(given == KEYS_DECLINED ? DROPPED : given) {
  if (!file.starts_with(SIGNATURE)) return;
  std::string_view last;
  for (i64 chunk = 0, at = SIGNATURE.size(); chunk < MAX_CHUNKS; chunk++) {
    const i64 length = file.number(at, 4);
    if (length == SILENT || !file.has(at, 12 + length)) return;
    const auto name = file.part(at + 4, 4).data;
    const Bytes body = file.part(at + 8, length);
    at += 12 + length;
    if (chunk == 0) {
      if (name != "IHDR" || !read_header(body)) return;
    } else if (name == "IDAT") {
      if (stream.data.data() && last != name) return;
      if (last != name) stream = body;
      stream_bytes += length, pieces += blocks_for(length, PIECE_BYTES);
    } else if (name == "IEND") {
      const bool fits = inflated_bytes() <= least(MAX_RATIO * stream_bytes, MAX_BYTES);
      is_common = fits && has_valid_colours();
      if (given == KEYS_DECLINED && alphas.size()) is_common = false;
      layout.is_indexed |= is_grey && alphas.size() && background != DROPPED;
      return;
    } else if (!read_chunk(name, body)) {
      return;
    }
    last = name;
  }
}

bool File::read_header(Bytes header) {
  const i64 width = header.number(0, 4), height = header.number(4, 4);
  const i64 bits = header.number(8), type = header.number(9);
  if (header.size() != 13 || header.number(10, 3) || type > 6 || !CHANNELS[type]) return false;
  if (least(height, width) < 1 || most(height, width) > MAX_SIDE) return false;
  const bool is_packed = CHANNELS[type] == 1 && (bits == 1 || bits == 2 || bits == 4);
  layout.height = u32(height), layout.width = u32(width);
  layout.bits = u32(bits), layout.channels = u32(CHANNELS[type]);
  layout.row_bytes = u32(blocks_for(width * bits * layout.channels, 8));
  layout.is_indexed = type == PALETTE || is_packed, is_grey = type == GREY;
  layout.is_blended = layout.channels % 2 == 0 && background != DROPPED;
  layout.background = u32(background);
  return (bits == 8 || is_packed) && height * width <= MAX_PIXELS && has_checksum(header);
}

bool File::read_chunk(std::string_view name, Bytes body) {
  if (name == "PLTE" || name == "tRNS") {
    Bytes& chunk_body = name == "PLTE" ? colours : alphas;
    const bool is_due = !chunk_body.size() && !alphas.size() && !stream.data.data();
    chunk_body = body;
    return is_due && body.size() && body.size() <= 768 && has_checksum(body);
  }
  if (name == "fcTL" && !stream.data.data()) return is_whole_frame(body);
  if (name == "fdAT" && !stream.data.data()) return false;
  if (name == "eXIf") exif = body.data;
  if (name == "iTXt" && body.starts_with(XMP) && body.number(XMP.size(), 4) == 0) {
    xmp = body.data.substr(XMP.size() + 4);  // neither packed nor translated
  } else if (name == "tEXt" || name == "zTXt" || name == "iTXt") {
    for (const auto key : {"exif"sv, "Raw profile type exif"sv, XMP.substr(0, 17), "xmp"sv}) {
      has_other_metadata |= body.starts_with(key);
    }
  }
  return name[0] >= 'a' && name[0] <= 'z';
}

// Gives whether an animation's control chunk puts its frame over the whole image.
bool File::is_whole_frame(Bytes control) const {
  const i64 width = control.number(4, 4), height = control.number(8, 4);
  const i64 left = control.number(12, 4), top = control.number(16, 4);
  return width == layout.width && height == layout.height && left == 0 && top == 0;
}

bool File::has_valid_colours() const {
  const i64 entries = colours.size() / 3;
  if (is_grey && alphas.size()) return alphas.size() == 2 && !(alphas.number(0, 2) >> layout.bits);
  if (is_grey || layout.channels > 1) return !alphas.size();
  return entries && colours.size() % 3 == 0 && alphas.size() <= entries;
}

void File::make_palette(u32* palette) const {
  const u32 top = (1u << layout.bits) - 1;
  for (u32 index = 0; index <= top; index++) {
    Bytes entry = colours.part(3 * index, 3);
    entry.is_little = true;
    const u32 grey = 255 / top * index * 0x010101;
    const u32 colour = is_grey ? grey : u32(most<i64>(entry.number(0, 3), 0));  // or else black
    const u8 cover = u8(is_grey ? -(alphas.number(0, 2) != index) : alphas.number(index));
    palette[index] = background == DROPPED ? colour : blended(colour, cover, layout.background);
  }
}

bool inflate(Bytes stream, u8* to, i64 size) noexcept {
  if (!libdeflate.allocate || !libdeflate.inflate || !libdeflate.free) return false;
  const std::unique_ptr<void, void (*)(void*)> state(libdeflate.allocate(), libdeflate.free);
  if (!state) return false;
  return !libdeflate.inflate(state.get(), stream.data.data(), stream.size(), to, size, nullptr);
}

bool File::inflate(u8* rows) const noexcept {
  // libdeflate takes its input in one piece.
  std::unique_ptr<char[]> joined;
  if (stream.size() < stream_bytes) {
    joined.reset(new (std::nothrow) char[stream_bytes]);
    if (!joined) return false;
    each_chunk([&](std::string_view body, i64 at) { body.copy(joined.get() + at, body.size()); });
  }
  const char* from = joined ? joined.get() : stream.data.data();
  const i64 size = inflated_bytes();
  if (!png::inflate({{from, size_t(stream_bytes)}}, rows, size)) return false;
  for (i64 at = 0; at < size; at += layout.row_bytes + 1) {
    if (rows[at] > PAETH) return false;
  }
  return true;
}

bool File::describe(Metadata counted, Row& row) const {
  const bool reads_texts = counted == Metadata::EXIF_AND_XMP || counted == Metadata::EXIF;
  if (!is_common || (reads_texts && has_other_metadata)) return false;
  set_size(row, layout.height, layout.width, orientation(counted, file, exif, xmp));
  row.details = reinterpret_cast<i64>(this);
  // The figures are nanoseconds, measured on Hopper GPUs and their hosts. The GPU takes a least
  // time for one span, a share of its throughput, and a wavefront through the rows.
  const i64 size = inflated_bytes(), steps = blocks_for(layout.row_bytes, STEP_BYTES);
  const i64 one_span = 100'000 + 2 * least(size, MIN_SPAN_CELLS);
  const i64 share = stream_bytes / 25 + size / 200 + 100 * pieces;
  row.cpu_time = 5 * stream_bytes + 2 * size;
  row.gpu_time = one_span + share + 400 * steps + 480 * i64(layout.height);
  return true;
}

}  // namespace vispipe::png
