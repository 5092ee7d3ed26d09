#include "view.h"

#include <stdexcept>

namespace vispipe {

void Axis::set_filter(std::string_view name, bool is_fused) {
  static constexpr struct {
    std::string_view name;
    Filter filter;
    f64 radius;
  } KNOWN[] = {
      {"opencv", OPENCV, 0},
      {"copy", COPY, 0},
      {"pick_pillow", PICK_PILLOW, 0},
      {"pick_floor", PICK_FLOOR, 0},
      {"pick_centre", PICK_CENTRE, 0},
      {"box", BOX, 0.5},
      {"bilinear", BILINEAR, 1},
      {"hamming", HAMMING, 1},
      {"bicubic", BICUBIC, 2},
      {"lanczos", LANCZOS, 3},
  };
  for (const auto& known : KNOWN) {
    if (known.name != name) continue;
    filter = is_fused ? PICK_CENTRE_FUSED : known.filter;
    if (length == resized && filter != OPENCV) filter = COPY;
    scale = f64(length) / resized;
    support = known.radius * most(scale, 1.0);
    return;
  }
  throw std::invalid_argument("the filter is unknown");
}

}  // namespace vispipe
