#include <atomic>
#include <thread>

#include "gpu.h"
#include "threads.h"

namespace vispipe::gpu {

constexpr i64 PIECE_BYTES = 256 << 10;  // what a thread copies at a time
constexpr i64 THREAD_PIECES = 3;        // fewer are not worth waking a thread for
constexpr i64 SEND_PIECES = 8;          // smaller copies leave the bus idle between them

std::vector<i64> lay_out(const std::vector<Span>& spans) {
  std::vector<i64> offsets{0};
  for (const Span& span : spans) offsets.push_back(offsets.back() + aligned(span.length));
  return offsets;
}

void gather(const std::vector<Span>& spans, i64 start, i64 size, u8* staged, i64 threads,
            const std::function<void(i64, i64)>& send) {
  const std::vector<i64> offsets = lay_out(spans);
  const i64 count = spans.size(), pieces = blocks_for(size, PIECE_BYTES);
  std::vector<std::atomic<bool>> is_copied(pieces);
  const auto caller = std::this_thread::get_id();
  i64 sent = 0, ready = 0;
  in_parallel(pieces, least(threads, pieces / THREAD_PIECES), [&](i64 piece) {
    const i64 low = start + piece * PIECE_BYTES, high = least(low + PIECE_BYTES, start + size);
    i64 i = std::upper_bound(offsets.begin(), offsets.end(), low) - offsets.begin() - 1;
    for (; i < count && offsets[i] < high; i++) {
      const i64 from = most(low, offsets[i]), to = least(high, offsets[i] + spans[i].length);
      const u8* source = reinterpret_cast<const u8*>(spans[i].address + from - offsets[i]);
      if (from < to) std::memcpy(staged + from - start, source, to - from);
    }
    is_copied[piece] = true;
    if (std::this_thread::get_id() != caller) return;  // only it has the GPU's context
    while (ready < pieces - 1 && is_copied[ready]) ready++;
    if (ready - sent < SEND_PIECES) return;
    send(sent * PIECE_BYTES, (ready - sent) * PIECE_BYTES);
    sent = ready;
  });
  send(sent * PIECE_BYTES, size - sent * PIECE_BYTES);
}

}  // namespace vispipe::gpu
