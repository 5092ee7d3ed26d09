// Reads the macroblocks' coefficients, which is half of a file's time.
#pragma once

#include <vector>

#include "vp8/macroblocks.h"

namespace vispipe::vp8 {

// A block's tokens are one walk through a graph, with a node for each decision. So the only branch
// that cannot be predicted is the block's end.
class TokenReader {
 public:
  // The rows of macroblocks take turns through the partitions.
  AVX2 TokenReader(const Header& header, std::vector<Booleans> partitions, i64 columns);

  // Reads the next row of macroblocks. Gives whether the stream held all of it.
  AVX2 bool read_row(const Modes* modes, Levels* levels);

 private:
  std::vector<u64> edges_;  // two for each node
  u64 starts_[BLOCK_TYPES][CONTEXTS];
  std::vector<Booleans> partitions_;
  std::vector<u32> above_;  // the contexts that each column's last macroblock has left
  size_t row_ = 0;
};

}  // namespace vispipe::vp8
