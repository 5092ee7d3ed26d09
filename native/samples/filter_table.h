// The samples and the weights of each output along an axis. The host makes them for both back ends.
#pragma once

#include <vector>

#include "core/table.h"
#include "cpu/interpolate.h"

namespace vispipe::samples {

using std::copysign;

#define DEVICE inline
#include "samples/pass.cuh"
#undef DEVICE

// A record's filters go on with those of `Method`, which resize in floats.
constexpr i64 FIRST_METHOD = std::size(FILTERS);

// The ring gains rows in whole groups, of which the last may hold only one that is read.
constexpr i32 MOST_FUSED_TAPS = RING_ROWS - GROUP_ROWS + 1;

struct FilterTable {
  i64 number = 0;  // no other table of this process has it
  std::vector<Reach> reaches;
  std::vector<f64> weights;  // the memory of [terms][outputs], in the arithmetic's own type
  i32 low = 0, high = 0;     // all of the samples that it reads
  i32 outputs_in_ring = 0;   // how many neighbours a fused pass can blend at once
};

// Gives the table of an axis that has this filter, for samples of one type.
std::shared_ptr<const FilterTable> table_of(const AxisRecord& axis, i64 filter,
                                            Arithmetic arithmetic, SampleType type);

}  // namespace vispipe::samples
