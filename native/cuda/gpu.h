// The host's part of the GPU's work: the kernels' records for a whole batch, and the uploads.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "formats/orientation.h"

namespace vispipe {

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
#include "resize/resample_records.cuh"

extern const Kernels KERNELS;

// Gives the part of the upright image that a row's views read, which is at least one pixel.
Rectangle window_of(const Row& row);

// If the source `is_lasting`, a mere crop of it needs no work.
i64 scratch_bytes(const Row& row, bool is_lasting);

// Gives a launch for each level of resizing. Row i's image is at places[i], and the places of its
// resized images go to resized[i]. `take` gives memory for those.
std::vector<Launch<Resampling>> pack(const Rows& rows, const Place* places, bool are_lasting,
                                     i64 scratch, const std::vector<Place*>& resized,
                                     const Reserve& reserve, const std::function<i64(i64)>& take);
}  // namespace resize

// What a decoder's kernels are launched with. They may leave each row's status at `report`.
struct Packed {
  std::string argument;
  std::vector<i64> blocks;
  i64 scratch_end, report;
};

// The host's part of one of the GPU's decoders.
struct Decoder {
  Kernels kernels;
  std::vector<std::string> status_names;
  i64 (*scratch_bytes)(const Row& row);
  // Row i's upload lies from uploads[i] to uploads[i + 1] on the GPU, and places[i] gets where its
  // upright RGB will be.
  Packed (*pack)(const Rows& rows, const i64* uploads, i64 scratch, Place* places,
                 const Reserve& reserve);
};

extern const Decoder SEQUENTIAL_DECODER, PROGRESSIVE_DECODER, PNG_DECODER, WEBP_DECODER;

template <class Argument> std::string bytes_of(const Argument& argument) {
  return {reinterpret_cast<const char*>(&argument), sizeof argument};
}

struct Span {
  i64 address, length;
};

// Gives the offsets of spans that are laid end to end at multiples of 16, and then their total.
std::vector<i64> lay_out(const std::vector<Span>& spans);

// Queues the copy of some staged bytes to the GPU.
using Send = std::function<void(i64 offset, i64 bytes)>;

// Has several threads stage `size` bytes of the spans' layout, from `start`. Meanwhile this thread
// sends what is ready, so that the bus need not wait for the end.
void gather(const std::vector<Span>& spans, i64 start, i64 size, u8* staged, i64 threads,
            const Send& send);

}  // namespace gpu
}  // namespace vispipe
