#include <atomic>
#include <thread>

#include "core/threads.h"
#include "cuda/gpu.h"

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#define VISPIPE_STREAMS_STORES
#endif

namespace vispipe::gpu {

constexpr i64 PIECE_BYTES = 256 << 10;  // what a thread copies at a time
constexpr i64 THREAD_PIECES = 3;        // fewer are not worth waking a thread for
constexpr i64 SEND_BYTES = 2 << 20;     // smaller copies leave the bus idle between them

// Writes past the caches, since the bus is slower to read what is still in a core's cache.
static void copy_uncached(u8* to, const u8* from, i64 bytes) {
#ifdef VISPIPE_STREAMS_STORES
  const i64 lead = least<i64>(-reinterpret_cast<i64>(to) & 15, bytes);
  std::memcpy(to, from, lead);
  for (to += lead, from += lead, bytes -= lead; bytes >= 16; to += 16, from += 16, bytes -= 16) {
    const __m128i piece = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), piece);
  }
  _mm_sfence();
#endif
  std::memcpy(to, from, bytes);
}

std::vector<i64> lay_out(const std::vector<Span>& spans) {
  std::vector<i64> offsets{0};
  for (const Span& span : spans) offsets.push_back(offsets.back() + aligned(span.length));
  return offsets;
}

void gather(const std::vector<Span>& spans, i64 start, i64 size, u8* staged, i64 threads,
            const Send& send) {
  const std::vector<i64> offsets = lay_out(spans);
  const i64 count = spans.size(), pieces = blocks_for(size, PIECE_BYTES);
  std::vector<std::atomic<bool>> is_staged(pieces);
  const auto caller = std::this_thread::get_id();
  i64 sent = 0, ready = 0;  // in pieces
  in_parallel(pieces, least(threads, pieces / THREAD_PIECES), [&](i64 piece) {
    const i64 low = start + piece * PIECE_BYTES, high = least(low + PIECE_BYTES, start + size);
    i64 i = std::upper_bound(offsets.begin(), offsets.end(), low) - offsets.begin() - 1;
    for (; i < count && offsets[i] < high; i++) {
      const i64 from = most(low, offsets[i]), to = least(high, offsets[i] + spans[i].length);
      const u8* source = reinterpret_cast<const u8*>(spans[i].address + from - offsets[i]);
      if (from < to) copy_uncached(staged + from - start, source, to - from);
    }
    is_staged[piece] = true;
    if (std::this_thread::get_id() != caller) return;  // only it has the GPU's context
    while (ready < pieces - 1 && is_staged[ready]) ready++;
    if ((ready - sent) * PIECE_BYTES < SEND_BYTES) return;
    send(sent * PIECE_BYTES, (ready - sent) * PIECE_BYTES);
    sent = ready;
  });
  send(sent * PIECE_BYTES, size - sent * PIECE_BYTES);
}

}  // namespace vispipe::gpu
