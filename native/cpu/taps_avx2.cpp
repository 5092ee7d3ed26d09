// Applies taps with AVX2. Only the marked functions use it, so the module loads on any x86-64.
// Both routines widen two neighbouring taps' samples to 16 bits, for one multiply-add of pairs.
#include "cpu/taps.h"

#ifdef VISPIPE_AVX2
#include <immintrin.h>

#ifdef _MSC_VER
#define NOMINMAX
#include <windows.h>
#endif

#if defined(__GNUC__) || defined(__clang__)
#define AVX2 __attribute__((target("avx2")))
#else
#define AVX2
#endif

namespace vispipe {
namespace {

// Eight sums of products.
template <bool IS_SPLIT> struct Sums {
  __m256i low, high;

  AVX2 void start(__m256i value) { low = value, high = _mm256_setzero_si256(); }

  AVX2 void add(__m256i samples, __m256i low_weights, __m256i high_weights) {
    low = _mm256_add_epi32(low, _mm256_madd_epi16(samples, low_weights));
    if (IS_SPLIT) high = _mm256_add_epi32(high, _mm256_madd_epi16(samples, high_weights));
  }

  AVX2 __m256i total() const {
    return IS_SPLIT ? _mm256_add_epi32(low, _mm256_slli_epi32(high, Taps::SPLIT)) : low;
  }
};

// Drops the fractions of two vectors of sums, and packs them to 16 bits.
AVX2 inline __m256i narrow(__m256i a, __m256i b, __m256i bits) {
  return _mm256_packs_epi32(_mm256_srav_epi32(a, bits), _mm256_srav_epi32(b, bits));
}

template <bool IS_SPLIT> AVX2 void rows(const Image source, const Taps& taps, const Image target) {
  const __m256i zero = _mm256_setzero_si256(), bits = _mm256_set1_epi32(taps.bits);
  const __m256i half = _mm256_set1_epi32(1 << (taps.bits - 1));
  const i64 bytes = source.row_bytes(), step = source.row_step;
  for (i64 row = 0; row < target.height; row++) {
    const i64 count = taps.spans[row].count;
    const i16* low = taps.low.data() + row * taps.pitch;
    const i16* high = IS_SPLIT ? taps.high.data() + row * taps.pitch : low;
    const u8* from = source.row_begin(taps.spans[row].start);
    u8* to = target.row_begin(row);
    for (i64 done = 0; done < bytes; done += AVX2_BYTES) {
      const i64 place = least(done, bytes - AVX2_BYTES);  // the last vector overlaps the one before
      Sums<IS_SPLIT> sums[4];
      for (auto& sum : sums) sum.start(half);
      for (i64 tap = 0; tap < count; tap += 2) {
        // An odd last row is paired with itself, at a weight of zero.
        const u8* upper = from + place + tap * step;
        const u8* lower = tap + 1 < count ? upper + step : upper;
        // Many rows are more streams than the processor follows by itself.
        _mm_prefetch(reinterpret_cast<const char*>(upper) + 256, _MM_HINT_T0);
        _mm_prefetch(reinterpret_cast<const char*>(lower) + 256, _MM_HINT_T0);
        const __m256i a = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(upper));
        const __m256i b = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(lower));
        const __m256i left = _mm256_unpacklo_epi8(a, b), right = _mm256_unpackhi_epi8(a, b);
        const __m256i lows = _mm256_set1_epi32(load<i32>(low + tap));
        const __m256i highs = _mm256_set1_epi32(load<i32>(high + tap));
        sums[0].add(_mm256_unpacklo_epi8(left, zero), lows, highs);
        sums[1].add(_mm256_unpackhi_epi8(left, zero), lows, highs);
        sums[2].add(_mm256_unpacklo_epi8(right, zero), lows, highs);
        sums[3].add(_mm256_unpackhi_epi8(right, zero), lows, highs);
      }
      const __m256i levels = _mm256_packus_epi16(narrow(sums[0].total(), sums[1].total(), bits),
                                                 narrow(sums[2].total(), sums[3].total(), bits));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + place), levels);
    }
  }
}

// Gives the shuffle that turns the bytes of four pixels, in both halves of a vector, into
// R0 R1 G0 G1 B0 B1 0 0 | R2 R3 G2 G3 B2 B3 0 0. It serves every dense layout.
AVX2 __m256i pairing(const Image& source) {
  u8 order[32];
  std::memset(order, 0x80, sizeof order);
  for (i64 pixel = 0; pixel < 4; pixel++) {
    for (i64 c = 0; c < 3; c++) {
      const i64 byte = pixel * source.column_step + c * source.channel_step - source.lowest(4);
      order[pixel / 2 * 16 + 4 * c + pixel % 2 * 2] = u8(byte);
    }
  }
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(order));
}

// Spreads four weights to match `pairing`.
AVX2 inline __m256i paired_weights(const i16* weights) {
  return _mm256_blend_epi32(_mm256_set1_epi32(load<i32>(weights)),
                            _mm256_set1_epi32(load<i32>(weights + 2)), 0xF0);
}

// Gives the sum of a's halves beside the sum of b's.
AVX2 inline __m256i add_halves(__m256i a, __m256i b) {
  return _mm256_add_epi32(_mm256_blend_epi32(a, b, 0xF0), _mm256_permute2x128_si256(a, b, 0x21));
}

template <bool IS_SPLIT>
AVX2 void columns(const Image source, const Taps& taps, const Image target) {
  const __m256i order = pairing(source), bits = _mm256_set1_epi32(taps.bits);
  const __m256i half = _mm256_blend_epi32(_mm256_set1_epi32(1 << (taps.bits - 1)),
                                          _mm256_setzero_si256(), 0xF0);
  const Taps::Span* spans = taps.spans.data();
  const i16* low = taps.low.data();
  const i16* high = IS_SPLIT ? taps.high.data() : low;
  // Every output takes the longest span's steps, so that the loop's end is predicted.
  const i64 count = taps.longest, pitch = taps.pitch, lowest = source.lowest(4);
  for (i64 column = 0; column < target.width; column++, low += pitch, high += pitch) {
    const u8* from = source.at(0, spans[column].start) + lowest;
    Sums<IS_SPLIT> sums[AVX2_ROWS];
    for (auto& sum : sums) sum.start(half);
    for (i64 tap = 0; tap < count; tap += 4, from += 4 * source.column_step) {
      const __m256i lows = paired_weights(low + tap), highs = paired_weights(high + tap);
      for (i64 row = 0; row < AVX2_ROWS; row++) {
        const auto* pixels = reinterpret_cast<const __m128i*>(from + row * source.row_step);
        const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(pixels));
        sums[row].add(_mm256_shuffle_epi8(twice, order), lows, highs);
      }
    }
    const __m256i words = narrow(add_halves(sums[0].total(), sums[2].total()),
                                 add_halves(sums[1].total(), sums[3].total()), bits);
    const __m128i levels =
        _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    const i32 pixels[] = {_mm_cvtsi128_si32(levels), _mm_extract_epi32(levels, 1),
                          _mm_extract_epi32(levels, 2), _mm_extract_epi32(levels, 3)};
    for (i64 row = 0; row < AVX2_ROWS; row++) std::memcpy(target.at(row, column), pixels + row, 4);
  }
}

}  // namespace

bool has_avx2() {
#ifdef _MSC_VER
  return IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE);
#else
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2");
#endif
}

void blend_rows_avx2(const Image& source, const Taps& taps, const Image& target) {
  (taps.is_split ? rows<true> : rows<false>)(source, taps, target);
}

void blend_columns_avx2(const Image& source, const Taps& taps, const Image& target) {
  (taps.is_split ? columns<true> : columns<false>)(source, taps, target);
}

}  // namespace vispipe
#endif
