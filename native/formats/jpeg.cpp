#include "formats/jpeg.h"

namespace vispipe::jpeg {
namespace {

constexpr i64 MAX_SIDE = 65500, MAX_BLOCKS_IN_MCU = 10, MAX_SHIFT = 13;  // libjpeg's
constexpr i64 MAX_SEGMENTS = 4096;       // a header of 256 MB, if they are full
constexpr i64 MAX_SCANS = 100;           // the CPU refuses more
constexpr i64 MAX_FILE_BYTES = 1 << 27;  // bit positions are 32-bit numbers, with room to spare
constexpr auto XMP = "http://ns.adobe.com/xap/1.0/\0"sv;
constexpr Kind VALID = OTHER;  // so far

// Walks a file's segments. Each method gives VALID, or else the kind of file that it has met.
class Walk {
 public:
  Walk(Bytes file, Script& script) : file(file), script(script) {}

  Kind read() {
    for (i64 segment = 0; segment < MAX_SEGMENTS; segment++) {
      const i64 marker = file.number(at, 2), length = file.number(at + 2, 2);
      if (marker == 0xFFD9 && !script.scans.empty()) return finish();
      if (length < 2 || !file.has(at, length + 3)) break;
      const Bytes body = file.part(at + 4, length - 2);
      at += 2 + length;
      if (const Kind kind = read_segment(marker, body)) return kind;
    }
    return script.scans.empty() ? UNUSUAL_JPEG : SHORT_JPEG;
  }

  i64 height = 0, width = 0, blocks = 0;
  std::string_view exif, xmp;

 private:
  Kind read_segment(i64 marker, Bytes body) {
    switch (marker) {
      case 0xFFC0: case 0xFFC1: case 0xFFC2: return read_frame(body, marker == 0xFFC2);
      case 0xFFC3: return LOSSLESS_JPEG;
      case 0xFFC9: case 0xFFCA: return ARITHMETIC_JPEG;
      case 0xFFC4: return read_codes(body);
      case 0xFFDB: return read_quantisers(body);
      case 0xFFDD: return interval = body.number(0, 2), body.size() == 2 ? VALID : UNUSUAL_JPEG;
      case 0xFFDA: return read_scan(body);
    }
    if (marker >> 4 != 0xFFE && marker != 0xFFFE) return UNUSUAL_JPEG;
    if (!script.scans.empty()) return VALID;  // metadata counts only before the first scan
    if (marker == 0xFFE0) has_jfif |= body.size() >= 14 && body.starts_with("JFIF\0"sv);
    if (marker == 0xFFEE && body.size() >= 12 && body.starts_with("Adobe")) adobe = body.number(11);
    if (marker == 0xFFE1 && exif.empty() && body.starts_with(EXIF)) exif = body.data;
    if (marker == 0xFFE1 && body.starts_with(XMP)) xmp = body.data;
    return VALID;
  }

  Kind read_frame(Bytes body, bool is_progressive_frame) {
    if (count || body.size() < 6) return UNUSUAL_JPEG;
    frame = body, is_progressive = is_progressive_frame;
    height = body.number(1, 2), width = body.number(3, 2), count = body.number(5);
    if (body.number(0) != 8) return DEEP_JPEG;
    if (count == 4) return CMYK_JPEG;
    if (file.size() > MAX_FILE_BYTES) return LONG_JPEG;
    if ((count != 1 && count != 3) || body.size() != 6 + 3 * count) return UNUSUAL_JPEG;
    if (least(height, width) == 0 || most(height, width) > MAX_SIDE) return UNUSUAL_JPEG;
    i64 mcu_blocks = 0;
    for (i64 c = 0; c < count; c++) {
      i32 across = i32(body.number(7 + 3 * c) >> 4), down = body.number(7 + 3 * c) & 15;
      const bool is_twin = count > 1 && name_of(c) == name_of((c + 1) % 3);
      if (is_twin || least(across, down) < 1 || most(across, down) > 4) return UNUSUAL_JPEG;
      if (count == 1) across = down = 1;  // a lone component is never interleaved
      script.components[c] = {across, down, 0}, mcu_blocks += across * down;
      script.most_across = most(script.most_across, across);
      script.most_down = most(script.most_down, down);
    }
    for (i64 c = 0; c < count; c++) {
      const auto& sampling = script.components[c];
      if (script.most_across % sampling.across || script.most_down % sampling.down) {
        return UNUSUAL_JPEG;
      }
    }
    blocks = mcus_across(1) * mcus_down(1) * mcu_blocks;
    return mcu_blocks > MAX_BLOCKS_IN_MCU ? UNUSUAL_JPEG : VALID;
  }

  Kind read_codes(Bytes body) {
    i64 next = 0;
    while (body.has(next, 17)) {
      const i64 name = body.number(next);
      i64 symbols = 0;
      for (const u8 more : body.part(next + 1, 16).data) symbols += more;
      if (name & 0xEC || symbols > 256) return UNUSUAL_JPEG;
      codes[name >> 4][name & 3] = place_of(body, next + 1), next += 17 + symbols;
    }
    return next == body.size() ? VALID : UNUSUAL_JPEG;
  }

  Kind read_quantisers(Bytes body) {
    i64 next = 0;
    for (i64 name; (name = body.number(next)) != SILENT; next += name & 16 ? 129 : 65) {
      if (name & 0xEC) return UNUSUAL_JPEG;
      quantisers[name & 3] = place_of(body, next);
    }
    return next == body.size() ? VALID : UNUSUAL_JPEG;
  }

  Kind read_scan(Bytes body) {
    const i64 members = body.number(0), band = 1 + 2 * members;
    if (members < 1 || members > count || body.size() != band + 3) return UNUSUAL_JPEG;
    if (!is_progressive && members < count) return SEVERAL_SCANS_JPEG;
    Header scan{};
    const u32 earlier = u32(body.number(band + 2) >> 4);
    scan.first = u32(body.number(band)), scan.last = u32(body.number(band + 1));
    scan.shift = body.number(band + 2) & 15, scan.is_refinement = earlier != 0;
    const bool is_band = scan.first ? members == 1 && scan.first <= scan.last && scan.last < 64
                                    : scan.last == (is_progressive ? 0 : 63);
    const bool is_step = earlier ? earlier == scan.shift + 1 : scan.shift <= MAX_SHIFT;
    if (!is_band || !is_step || script.scans.size() == MAX_SCANS) return UNUSUAL_JPEG;
    if (!is_progressive && (scan.first || body.number(band + 2))) return UNUSUAL_JPEG;
    for (i64 member = 0, c = 0; member < members; member++, c++) {
      while (c < count && name_of(c) != body.number(1 + 2 * member)) c++;
      const i64 tables = body.number(2 + 2 * member);
      if (c == count || !advance(c, scan) || !add_part(c, members == 1, tables, scan)) {
        return UNUSUAL_JPEG;
      }
    }
    // With one set of tables the bits cannot tell one block of an MCU from another. A decoder's
    // state must not either, or it would never synchronise.
    scan.period = scan.sets == 1 ? 1 : scan.mcu_blocks;
    const i64 mcus = scan.blocks / scan.mcu_blocks;
    scan.interval = u32(interval ? least(interval, mcus) : mcus);
    scan.segments = u32(blocks_for(mcus, scan.interval));
    // The GPU finds the end of a sequential file's only scan itself.
    scan.start = u32(at), scan.limit = u32(is_progressive ? pass_data() + 2 : file.size());
    script.scans.push_back(scan);
    return is_progressive ? VALID : finish();
  }

  // Gives whether a scan brings just the bits of a component's coefficients that are next.
  bool advance(i64 c, const Header& scan) {
    if (scan.first && !lowest[c][0]) return false;
    for (u32 k = scan.first; k <= scan.last; k++) {
      if (lowest[c][k] != (scan.is_refinement ? scan.shift + 2 : 0)) return false;
      lowest[c][k] = u8(scan.shift + 1);
    }
    return true;
  }

  // Gives whether the component has the tables that the scan needs.
  bool add_part(i64 c, bool is_alone, i64 tables, Header& scan) {
    Script::Sampling& sampling = script.components[c];
    const i64 factors = frame.number(8 + 3 * c);
    if (factors > 3 || tables & 0xCC) return false;
    if (!sampling.quantisers) sampling.quantisers = quantisers[factors];  // later ones do not count
    Part& part = scan.parts[c];
    part = {is_alone ? 1 : u32(sampling.across), is_alone ? 1 : u32(sampling.down),
            scan.mcu_blocks, 0};
    scan.mcu_blocks += part.across * part.down;
    scan.mcus_across = u32(mcus_across(sampling.across / part.across));
    scan.blocks = u32(scan.mcus_across * mcus_down(sampling.down / part.down) * scan.mcu_blocks);

    const bool has_dc = !scan.first && !scan.is_refinement, has_ac = scan.last;
    const u32 dc = has_dc * codes[0][tables >> 4], ac = has_ac * codes[1][tables & 3];
    u32& set = part.set;
    while (set < scan.sets && (scan.codes[set][0] != dc || scan.codes[set][1] != ac)) set++;
    scan.sets = most(scan.sets, set + 1), scan.codes[set][0] = dc, scan.codes[set][1] = ac;
    for (u32 block = part.first_in_mcu; block < scan.mcu_blocks; block++) {
      scan.pattern |= set << 2 * block;
    }
    return sampling.quantisers && has_dc == bool(dc) && has_ac == bool(ac);
  }

  // Moves to the marker that ends a scan's data, or else to the file's last bytes.
  i64 pass_data() {
    for (size_t marker; (marker = file.data.find('\xFF', at)) != file.data.npos; at = marker + 1) {
      const i64 next = file.number(marker + 1);
      if (next != 0 && next >> 3 != 0xD0 >> 3) return at = marker;
    }
    return at = file.size() - 1;
  }

  Kind finish() {
    const bool is_named_rgb = name_of(0) == 'R' && name_of(1) == 'G' && name_of(2) == 'B';
    script.is_rgb = !has_jfif && (adobe == SILENT ? is_named_rgb : adobe == 0);
    // A block takes a bit or more for its DC value, and in a sequential scan one for its end.
    if (blocks > (is_progressive ? 32 : 4) * file.size()) return SHORT_JPEG;
    for (i64 c = 0; c < count; c++) {
      if (std::count(lowest[c], lowest[c] + 64, 1) < 64) return INCOMPLETE_JPEG;
    }
    return is_progressive ? PROGRESSIVE_JPEG : SEQUENTIAL_JPEG;
  }

  i64 name_of(i64 c) const { return frame.number(6 + 3 * c); }
  u32 place_of(Bytes body, i64 offset) const { return u32(at - body.size() + offset); }
  // These count MCUs that are so many times smaller than those of an interleaved scan.
  i64 mcus_across(i64 times) const { return blocks_for(width * times, 8 * script.most_across); }
  i64 mcus_down(i64 times) const { return blocks_for(height * times, 8 * script.most_down); }

  const Bytes file;
  Script& script;
  Bytes frame;
  i64 at = 2, count = 0, interval = 0, adobe = SILENT;
  bool is_progressive = false, has_jfif = false;
  u32 quantisers[4] = {}, codes[2][4] = {};  // the places of those in force
  u8 lowest[3][64] = {};  // one more than each coefficient's lowest bit so far, or zero
};

}  // namespace

// The figures here and below were measured on an H100 and its host, a Xeon.
i64 host_index_time(const Header& scan) {
  const i64 bytes = scan.limit - scan.start, blocks = scan.blocks;
  if (!scan.is_refinement) return 2'000 + 9 * bytes + blocks;
  return scan.first ? 2'000 + 19 * bytes + 20 * blocks : 0;
}

i64 longest_index_time(const Script& script) {
  i64 longest = 0;
  for (const Header& scan : script.scans) longest = most(longest, host_index_time(scan));
  return longest;
}

// Most of it goes to the refinements, which the GPU follows SKIP_WARPS at a time.
i64 gpu_index_time(const Script& script) {
  i64 slowest = 0;
  for (i64 c = 0; c < 3; c++) {
    i64 before = 0, longest = 0, taken = 0;
    for (const Header& scan : script.scans) {
      if (!scan.first || !scan.is_refinement || !scan.parts[c].across) continue;
      if (taken++ % SKIP_WARPS == 0) before += longest, longest = 0;
      longest = most<i64>(longest, 80 * i64(scan.limit - scan.start) + 300 * i64(scan.blocks));
    }
    slowest = most(slowest, before + longest);
  }
  return 200'000 + slowest;
}

// A file's scans are indexed side by side, by the host or by the GPU, whichever is quicker.
static i64 progressive_time(const Script& script) {
  return 150'000 + least(longest_index_time(script), gpu_index_time(script));
}

Kind probe(Bytes file, Metadata counted, Row& row, Script& script) {
  Walk walk(file, script);
  const Kind kind = walk.read();
  if (kind != SEQUENTIAL_JPEG && kind != PROGRESSIVE_JPEG) return kind;
  set_size(row, walk.height, walk.width, orientation(counted, file, walk.exif, walk.xmp));
  row.details = reinterpret_cast<i64>(&script);
  const bool is_sequential = kind == SEQUENTIAL_JPEG;
  row.cpu_time = (is_sequential ? 10 : 30) * (file.size() + 8 * walk.blocks);
  row.gpu_time = is_sequential ? 17'000 : progressive_time(script);
  return kind;
}

}  // namespace vispipe::jpeg
