#include "cpu/resized.h"

#include <exception>

#include "core/threads.h"
#include "cpu/resample.h"
#include "cpu/warp.h"
#include "formats/orientation.h"

namespace vispipe {
namespace {

// Follows one chain of records to its end.
ResizedImage resized_image_of(const Image& source, const ViewRecord* record) {
  for (ResizedImage input{source, nullptr};; record++) {
    const i64 height = record->rows.extent, width = record->columns.extent;
    // Grey that only the next view reads takes one byte for each pixel, and is resized sooner.
    const i64 bytes = record->grey && record->depth && !record->has_border() ? 1 : 3;
    ResizedImage made{{}, std::unique_ptr<u8[]>(new u8[bytes * height * width])};
    made.image = {made.memory.get(), height, width, bytes * width, bytes, bytes == 3};
    const Turn turn(*record, input.image.height, input.image.width);
    if (const Warp* mapping = reinterpret_cast<const Warp*>(record->warp)) {
      warp(input.image, *mapping, made.image);
    } else {
      resample(turn.upright(input.image), record->view(), made.image);
    }
    if (!record->depth) return made;
    input = std::move(made);
  }
}

}  // namespace

std::vector<ResizedImage> resized_images_of(const Image& source, const Views& views, i64 threads) {
  std::vector<const ViewRecord*> chains;
  for (const ViewRecord* first = views.first; first < views.last; first += first->depth + 1) {
    chains.push_back(first);
  }
  std::vector<ResizedImage> resized(chains.size());
  std::vector<std::exception_ptr> failures(chains.size());
  in_parallel(chains.size(), threads, [&](i64 i) {
    try {
      resized[i] = resized_image_of(source, chains[i]);
    } catch (...) {
      failures[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
  return resized;
}

}  // namespace vispipe
