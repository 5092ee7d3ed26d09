#include "formats/packets.h"

namespace vispipe::packets {
namespace {

using Text = std::string_view;
constexpr Text TWO_ZEROS = "\0\0"sv, START_CODE = "\0\0\1"sv;
constexpr Text MPEG2_SEQUENCE = "\0\0\1\xb3"sv;
constexpr Text MPEG4_LAYER = "\0\0\1\x20"sv, MPEG4_PICTURE = "\0\0\1\xb6"sv;
// A longer packet with neither a picture nor parameter sets has probably lost one to damage.
constexpr size_t MOST_HEADER_BYTES = 256;

// Reads bits from the highest down, and zeros beyond the end.
class Bits {
 public:
  explicit Bits(Text data) : data_(data) {}

  u32 take(i32 count) {
    u32 value = 0;
    for (; count > 0; count--, at_++) {
      value = value << 1 | (at_ / 8 < data_.size() && u8(data_[at_ / 8]) >> (7 - at_ % 8) & 1);
    }
    return value;
  }

  u32 golomb() {
    i32 zeros = 0;
    while (zeros < 31 && !take(1)) zeros++;
    return (1u << zeros) - 1 + take(zeros);
  }

  void skip_golombs(u32 count) {
    while (count--) golomb();
  }

 private:
  const Text data_;
  size_t at_ = 0;
};

std::string unescaped(Text unit) {
  std::string plain;
  for (size_t i = 0; i < unit.size(); i++) {
    if (i < 2 || unit.substr(i - 2, 3) != "\0\0\3"sv) plain += unit[i];
  }
  return plain;
}

void skip_scaling_list(Bits& bits, i32 size) {
  for (u32 scale = 8; size-- && scale;) {
    const u32 code = bits.golomb();
    scale = (code % 2 ? scale + (code + 1) / 2 : scale - code / 2) % 256;
  }
}

// Whether an H.264 sequence is of the Baseline, Main or High profile, and has no fields.
bool is_usual_sequence(Text unit) {
  const std::string plain = unescaped(unit.substr(1));
  Bits bits(plain);
  const u32 profile = bits.take(24) >> 16;
  bits.golomb();
  if (profile == 100) {
    bits.skip_golombs(3), bits.take(1);
    for (i32 list = bits.take(1) ? 0 : 8; list < 8; list++) {
      if (bits.take(1)) skip_scaling_list(bits, list < 6 ? 16 : 64);
    }
  } else if (profile != 66 && profile != 77) {
    return false;
  }
  bits.golomb();
  const u32 order_type = bits.golomb();
  if (order_type == 0) bits.golomb();
  if (order_type == 1) {
    bits.take(1), bits.skip_golombs(2);
    bits.skip_golombs(least(bits.golomb(), 255u));
  }
  bits.golomb(), bits.take(1), bits.skip_golombs(2);
  return bits.take(1);
}

// Collects the findings of a packet of H.264 or HEVC, one NAL unit at a time.
class Units {
 public:
  explicit Units(bool is_hevc) : is_hevc_(is_hevc) {}

  Findings of_prefixed(Text rest, size_t prefix) {
    while (rest.size() > prefix) {
      const size_t size = Bits(rest).take(i32(8 * prefix));
      if (!size || size > rest.size() - prefix) return {BROKEN, {}};
      add(rest.substr(prefix, size), 0);
      rest.remove_prefix(prefix + size);
    }
    return findings();
  }

  Findings of_divided(Text all) {
    for (size_t at = all.find(START_CODE); at != Text::npos;) {
      const size_t start = at + START_CODE.size();
      at = all.find(START_CODE, start);
      add(all.substr(start, at == Text::npos ? at : at - start), Text::npos);
    }
    return findings();
  }

 private:
  Findings findings() {
    if (has_picture_ && !is_needed_ && !findings_.traits) findings_.traits = DISPENSABLE;
    const bool are_headers =
        findings_.traits & PARAMETERS || (has_header_ && bytes_ <= MOST_HEADER_BYTES);
    if (are_headers && !has_picture_) findings_.traits |= FRAMELESS;
    if (is_leading_) findings_.traits |= LEADING;
    findings_.traits += layer_ * LAYER;
    return findings_;
  }

  // More zeros after a picture than `padding` may be data that was wiped.
  void add(Text padded, size_t padding) {
    const Text unit = padded.substr(0, padded.find_last_not_of('\0') + 1);
    if (unit.size() <= size_t(is_hevc_)) return;
    bytes_ += unit.size();
    if (!(is_hevc_ ? add_hevc(unit) : add_h264(unit))) return;
    has_picture_ = true;
    if (u8(unit[0]) >> 7) findings_.traits |= BROKEN;
    if (padded.size() - unit.size() > padding) findings_.traits |= UNUSUAL;
    // Encoders escape every pair of zeros that a byte below three follows.
    for (size_t at = 0; (at = unit.find(TWO_ZEROS, at)) != Text::npos;) {
      const size_t end = unit.find_first_not_of('\0', at);
      if (unit[end] == 1) return void(findings_.traits |= UNUSUAL);  // some muxers join units so
      if (end - at > 2 || unit[end] == 2) findings_.traits |= BROKEN;
      at = end;
    }
  }

  // These two give whether the unit is part of a picture.
  bool add_h264(Text unit) {
    const i32 type = unit[0] & 31;
    const bool is_slice = type == 1 || type == 5;
    if (is_slice ? unit[0] & 0x60 : type == 10 || type == 11) is_needed_ = true;
    if (type >= 6 && type <= 12) has_header_ = true;
    if (type == 5) findings_.traits |= FRESH;
    if (type == 7 || type == 8) findings_.traits |= PARAMETERS;
    if (type == 7) findings_.format += unit;
    const bool is_extension = (type >= 2 && type <= 4) || (type >= 13 && type <= 21);
    if (is_extension || (type == 7 && !is_usual_sequence(unit))) findings_.traits |= UNUSUAL;
    return is_slice;
  }

  bool add_hevc(Text unit) {
    const i32 type = unit[0] >> 1 & 63;
    if (type < 32) layer_ = most((unit[1] & 7) - 1, layer_);
    if (type < 32 ? type > 14 || type % 2 : type == 36 || type == 37) is_needed_ = true;
    if (type == 8 || type == 9) is_leading_ = true;
    if (type >= 32 && type <= 40) has_header_ = true;
    if (type >= 16 && type <= 21) findings_.traits |= FRESH;
    if (type >= 32 && type <= 34) findings_.traits |= PARAMETERS;
    if (type == 33) findings_.format += unit;
    if (unit[0] & 1 || unit[1] & 0xF8) findings_.traits |= UNUSUAL;  // a second view, or alpha
    return type < 32;
  }

  const bool is_hevc_;
  bool has_picture_ = false, has_header_ = false, is_needed_ = false, is_leading_ = false;
  size_t bytes_ = 0;
  i32 layer_ = 0;
  Findings findings_;
};

// Any frame of VP9 may change the size, which is usual only if a keyframe does it.
void add_vp9(Text frame, Findings& findings) {
  Bits bits(frame);
  if (bits.take(2) != 2) return void(findings.traits |= BROKEN);
  const u32 profile = bits.take(2);
  if (profile) findings.traits |= UNUSUAL;  // it is not 4:2:0 in 8 bits
  if (profile == 3) bits.take(1);
  if (bits.take(1)) return void(findings.traits &= ~FRAMELESS);  // it shows an earlier frame
  const bool is_key = !bits.take(1), is_shown = bits.take(1), is_resilient = bits.take(1);
  if (is_shown) findings.traits &= ~FRAMELESS;
  if (profile) return;
  if (is_key) {
    bits.take(24);
    findings.traits |= FRESH;
    findings.format = std::to_string(bits.take(4)) + " ";
    findings.format += std::to_string(bits.take(32));
    if (bits.take(1)) findings.traits |= UNUSUAL;  // it is to be shown at another size
    return;
  }
  const bool is_intra = !is_shown && bits.take(1);
  bits.take(is_resilient ? 20 : 22);
  if (is_intra || !bits.take(3)) findings.traits |= UNUSUAL;  // no reference lends it its size
}

// A packet of several frames ends in a list of their sizes.
Findings of_vp9(Text packet) {
  Findings findings{FRAMELESS, {}};
  const u8 marker = packet.back();
  const size_t count = (marker & 7) + 1, each = (marker >> 3 & 3) + 1, list = 2 + count * each;
  if (marker >> 5 != 6 || list > packet.size() || u8(packet[packet.size() - list]) != marker) {
    return add_vp9(packet, findings), findings;
  }
  const Text sizes = packet.substr(packet.size() - list + 1);
  for (size_t i = 0; i < count; i++) {
    size_t size = 0;
    for (size_t byte = 0; byte < each; byte++) {
      size |= size_t(u8(sizes[i * each + byte])) << 8 * byte;
    }
    if (size > packet.size()) return {BROKEN, {}};
    if (size) add_vp9(packet.substr(0, size), findings);
    packet.remove_prefix(size);
  }
  return findings;
}

// Gives at most `size` bytes of the header with this start code, if a packet begins with one.
std::string header_after(Text packet, Text code, size_t size) {
  const size_t at = packet.substr(0, MOST_HEADER_BYTES).find(code);
  if (at == Text::npos) return {};
  const Text header = packet.substr(at + code.size(), size);
  return std::string(header.substr(0, header.find(START_CODE)));
}

}  // namespace

Findings inspect(Text packet, Text codec, i64 prefix) {
  if (codec == "vp9" && !packet.empty()) return of_vp9(packet);
  if (codec == "vp8" && !packet.empty()) return {packet[0] & 0x10 ? 0 : FRAMELESS, {}};
  if (codec == "mpeg4") {
    const size_t second = packet.find(MPEG4_PICTURE, packet.find(MPEG4_PICTURE) + 1);
    return {second == Text::npos ? 0 : PACKED, header_after(packet, MPEG4_LAYER, 16)};
  }
  if (codec == "mpeg1video" || codec == "mpeg2video") {
    return {0, header_after(packet, MPEG2_SEQUENCE, 3)};
  }
  if (codec != "h264" && codec != "hevc") return {};
  Units units(codec == "hevc");
  if (prefix < 1 || prefix > 4) return units.of_divided(packet);
  const Findings findings = units.of_prefixed(packet, prefix);
  // Some muxers leave the start codes in, and FFmpeg notices.
  const bool has_start_code = packet.substr(0, 4) == "\0\0\0\1"sv;
  return findings.traits & BROKEN && has_start_code ? Findings{UNUSUAL, {}} : findings;
}

}  // namespace vispipe::packets
