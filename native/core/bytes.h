// Untrusted bytes, whose every read is checked against their end.
#pragma once

#include <string_view>

#include "core/image.h"

namespace vispipe {

using namespace std::literals;
constexpr i64 SILENT = -1;

struct Bytes {
  std::string_view data;
  bool is_little = false;

  i64 size() const { return data.size(); }
  bool has(i64 at, i64 count) const { return at + count <= size(); }
  bool starts_with(std::string_view text) const { return data.substr(0, text.size()) == text; }
  // Gives as much of this part as there is.
  Bytes part(i64 at, i64 count) const { return {data.substr(least(at, size()), count)}; }

  // Gives SILENT past the end.
  i64 number(i64 at, i64 count = 1) const {
    if (!has(at, count)) return SILENT;
    i64 value = 0;
    for (i64 i = 0; i < count; i++) {
      value = value << 8 | u8(data[at + (is_little ? count - 1 - i : i)]);
    }
    return value;
  }
};

}  // namespace vispipe
