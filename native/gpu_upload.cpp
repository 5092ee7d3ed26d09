#include <atomic>
#include <thread>

#include "gpu.h"
#include "threads.h"

namespace vispipe::gpu {

constexpr i64 PIECE_BYTES = 256 << 10;  // what a thread copies at a time
constexpr i64 THREAD_PIECES = 3;        // fewer are not worth waking a thread for
constexpr i64 SEND_BYTES = 2 << 20;     // smaller copies leave the bus idle between them

std::vector<i64> lay_out(const std::vector<Span>& spans) {
  std::vector<i64> offsets{0};
  for (const Span& span : spans) offsets.push_back(offsets.back() + aligned(span.length));
  return offsets;
}

void stage(const std::vector<i64>& edges, i64 threads, const std::function<void(i64)>& make,
           const Send& send) {
  const i64 count = edges.size() - 1;
  std::vector<std::atomic<bool>> is_made(count);
  const auto caller = std::this_thread::get_id();
  i64 sent = 0, ready = 0;
  in_parallel(count, threads, [&](i64 piece) {
    make(piece);
    is_made[piece] = true;
    if (std::this_thread::get_id() != caller) return;  // only it has the GPU's context
    while (ready < count - 1 && is_made[ready]) ready++;
    if (edges[ready] - sent < SEND_BYTES) return;
    send(sent, edges[ready] - sent);
    sent = edges[ready];
  });
  send(sent, edges[count] - sent);
}

void gather(const std::vector<Span>& spans, i64 start, i64 size, u8* staged, i64 threads,
            const Send& send) {
  const std::vector<i64> offsets = lay_out(spans);
  const i64 count = spans.size(), pieces = blocks_for(size, PIECE_BYTES);
  std::vector<i64> edges;
  for (i64 piece = 0; piece <= pieces; piece++) edges.push_back(least(piece * PIECE_BYTES, size));
  const auto copy = [&](i64 piece) {
    const i64 low = start + edges[piece], high = start + edges[piece + 1];
    i64 i = std::upper_bound(offsets.begin(), offsets.end(), low) - offsets.begin() - 1;
    for (; i < count && offsets[i] < high; i++) {
      const i64 from = most(low, offsets[i]), to = least(high, offsets[i] + spans[i].length);
      const u8* source = reinterpret_cast<const u8*>(spans[i].address + from - offsets[i]);
      if (from < to) std::memcpy(staged + from - start, source, to - from);
    }
  };
  stage(edges, least(threads, pieces / THREAD_PIECES), copy, send);
}

}  // namespace vispipe::gpu
