#include "cpu/resized.h"

#include <cstddef>

#include "core/threads.h"
#include "cpu/resample.h"
#include "cpu/warp.h"
#include "formats/orientation.h"

namespace vispipe {
namespace {

// The rest of a chain of records, and where its resized image is to go.
struct Chain {
  const ViewRecord* record;
  ResizedImage* result;
};

// Consecutive chains whose next record is the same, so that its image is made once.
struct Fork {
  ViewRecord record;
  ResizedImage* result = nullptr;  // of the one chain that may end with it
  std::vector<Chain> further;

  bool takes(const ViewRecord& other) const {
    return !std::memcmp(&record, &other, offsetof(ViewRecord, depth)) && (other.depth || !result);
  }
};

std::vector<Fork> forks_of(const std::vector<Chain>& chains) {
  std::vector<Fork> forks;
  for (const auto& [record, result] : chains) {
    if (forks.empty() || !forks.back().takes(*record)) forks.push_back({*record, nullptr, {}});
    Fork& fork = forks.back();
    if (record->depth) {
      fork.further.push_back({record + 1, result});
    } else {
      fork.result = result, fork.record.depth = 0;
    }
  }
  return forks;
}

void follow(const Image& input, const std::vector<Chain>& chains, i64 threads, const Step& step) {
  const std::vector<Fork> forks = forks_of(chains);
  const i64 count = forks.size();
  in_parallel(count, threads, [&](i64 i) {
    const Fork& fork = forks[i];
    ResizedImage made = step(input, fork.record);
    const i64 share = most<i64>(threads / count, 1);
    if (!fork.further.empty()) follow(made.image, fork.further, share, step);
    if (fork.result) *fork.result = std::move(made);
  });
}

}  // namespace

ResizedImage resampled(const Image& input, const ViewRecord& record) {
  const i64 height = record.rows.extent, width = record.columns.extent;
  // Grey that only the next view reads takes one byte for each pixel, and is resized sooner.
  const i64 bytes = record.grey && record.depth && !record.has_border() ? 1 : 3;
  ResizedImage made{{}, std::unique_ptr<u8[]>(new u8[bytes * height * width])};
  made.image = {made.memory.get(), height, width, bytes * width, bytes, bytes == 3};
  if (const Warp* mapping = reinterpret_cast<const Warp*>(record.warp)) {
    warp(input, *mapping, made.image);
  } else {
    const Turn turn(record, input.height, input.width);
    resample(turn.upright(input), record.view(), made.image);
  }
  return made;
}

std::vector<ResizedImage> resized_images_of(const Image& source, const Views& views, i64 threads,
                                            const Step& step) {
  std::vector<Chain> chains;
  for (const ViewRecord* first = views.first; first < views.last; first += first->depth + 1) {
    chains.push_back({first, nullptr});
  }
  std::vector<ResizedImage> resized(chains.size());
  for (size_t i = 0; i < chains.size(); i++) chains[i].result = &resized[i];
  follow(source, chains, threads, step);
  return resized;
}

}  // namespace vispipe
