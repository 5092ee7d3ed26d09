// The passes that blend, in the vectors of AVX2. Their bits are those of kernels/samples/pass.cuh.
#pragma once

#include "samples/filter_table.h"

namespace vispipe::samples {

// The part of a pass that one of several threads does.
struct Share {
  i64 number, shares;

  i64 begin(i64 count) const { return count * number / shares; }
  i64 end(i64 count) const { return count * (number + 1) / shares; }
};

inline i64 target_line(const Pass& pass, i32 band, i64 place_across) {
  return pass.target + band * pass.target_band_step + place_across * pass.across.target_step;
}

// Makes all but the border, and gives true; or does nothing, if the pass or the CPU is not for it.
bool blend_with_avx2(const Pass& pass, Share share);

}  // namespace vispipe::samples
