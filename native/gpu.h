// The host's part of the GPU's work: the kernels' records for a whole batch, and the uploads.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "table.h"

namespace vispipe {

inline i64 blocks_for(i64 count, i64 each) { return (count + each - 1) / each; }
inline i64 aligned(i64 size, i64 alignment = 16) { return (size + alignment - 1) & -alignment; }

namespace gpu {

using Kernels = std::vector<std::pair<std::string, i32>>;  // names, with the threads in a block
using Rows = std::vector<const Row*>;
// Gives the host's and the GPU's address of room for records, which is copied before the launch.
using Reserve = std::function<std::pair<i64, i64>(i64 bytes)>;

// The argument that some Kernels share, and the number of blocks for each.
template <class Argument> struct Launch {
  Argument argument;
  std::vector<i64> blocks;
};

namespace resize {
#include "resample_records.cuh"

extern const Kernels KERNELS;

struct Window {
  i64 top, bottom, left, right;
};

// Gives the part of the upright image that a row's views read.
Window window_of(const Row& row);

// If the source `is_lasting`, a mere crop of it needs no work.
i64 scratch_bytes(const Row& row, bool is_lasting);

// Gives a launch for each level of resizing. Row i's image is at places[i], and the places of its
// sheets go to sheets[i]. `take` gives memory for those.
std::vector<Launch<Resampling>> pack(const Rows& rows, const Place* places, bool are_lasting,
                                     i64 scratch, const std::vector<Place*>& sheets,
                                     const Reserve& reserve, const std::function<i64(i64)>& take);
}  // namespace resize

namespace jpeg {
#include "jpeg_records.cuh"

extern const Kernels KERNELS;
extern const std::vector<std::string> VERDICTS;

struct Packed {
  Launch<Decoding> launch;
  i64 scratch_end;
};

i64 scratch_bytes(const Row& row);

// Row i's file is at uploads[i] on the GPU, and places[i] gets where its upright RGB will be.
Packed pack(const Rows& rows, const i64* uploads, i64 scratch, Place* places, const Reserve& reserve);
}  // namespace jpeg

struct Span {
  i64 address, length;
};

// Gives the offsets of spans that are laid end to end at multiples of 16, and then their total.
std::vector<i64> lay_out(const std::vector<Span>& spans);

// Copies `size` bytes of that layout, from `start`, to `staged`. Meanwhile this thread calls
// send(offset, bytes) for what is ready, so that the bus need not wait for the end.
void gather(const std::vector<Span>& spans, i64 start, i64 size, u8* staged, i64 threads,
            const std::function<void(i64, i64)>& send);

}  // namespace gpu
}  // namespace vispipe
