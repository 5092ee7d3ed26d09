// Each lane of a vector is one line. Some lines' samples are fetched as f32, which holds those of
// every type; they are summed; and the results are delivered in the target's type and strides.
#include "samples/blend_avx2.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#include <utility>

#define WITH_AVX2 __attribute__((target("avx2,fma")))

namespace vispipe::samples {
namespace {

// Several vectors go together, and so share their weights and hide each other's latency.
constexpr i32 LANES = 8, VECTORS = 4, WIDTH = LANES * VECTORS;
constexpr i32 STRETCH = 64;  // the outputs that are made at once, so that the buffers stay in cache

// Where each of a vector's lines starts.
struct Lines {
  i64 starts[LANES];

  bool are_adjacent(i64 size) const {
    for (i32 lane = 1; lane < LANES; lane++) {
      if (starts[lane] != starts[0] + lane * size) return false;
    }
    return true;
  }
};

template <class T> WITH_AVX2 __m256 load_eight(i64 address) {
  const auto* half = reinterpret_cast<const __m128i*>(address);
  if constexpr (std::is_same_v<T, f32>) return _mm256_loadu_ps(reinterpret_cast<const f32*>(half));
  __m256i whole;
  if constexpr (std::is_same_v<T, u8>) whole = _mm256_cvtepu8_epi32(_mm_loadl_epi64(half));
  else if constexpr (std::is_same_v<T, u16>) whole = _mm256_cvtepu16_epi32(_mm_loadu_si128(half));
  else if constexpr (std::is_same_v<T, i16>) whole = _mm256_cvtepi16_epi32(_mm_loadu_si128(half));
  else whole = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(address));
  return _mm256_cvtepi32_ps(whole);
}

// The values must be ones that the type holds.
template <class T> WITH_AVX2 void store_eight(i64 address, __m256 values) {
  if constexpr (std::is_same_v<T, f32>) {
    return _mm256_storeu_ps(reinterpret_cast<f32*>(address), values);
  }
  const __m256i whole = _mm256_cvttps_epi32(values);
  if constexpr (sizeof(T) == 4) {
    return _mm256_storeu_si256(reinterpret_cast<__m256i*>(address), whole);
  }
  const __m128i low = _mm256_castsi256_si128(whole), high = _mm256_extracti128_si256(whole, 1);
  const __m128i half =
      std::is_signed_v<T> ? _mm_packs_epi32(low, high) : _mm_packus_epi32(low, high);
  auto* const target = reinterpret_cast<__m128i*>(address);
  if constexpr (sizeof(T) == 2) return _mm_storeu_si128(target, half);
  _mm_storel_epi64(target, _mm_packus_epi16(half, half));
}

WITH_AVX2 inline void transpose(__m256 (&square)[LANES]) {
  __m256 pairs[LANES], fours[LANES];
  for (i32 i = 0; i < LANES; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
  }
  for (const i32 i : {0, 1, 4, 5}) {
    fours[i + i % 2] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0x44);
    fours[i + i % 2 + 1] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0xEE);
  }
  for (i32 i = 0; i < LANES / 2; i++) {
    square[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    square[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}

// Copies samples first..stop of some lines to a vector's place in [samples][WIDTH].
template <class T>
WITH_AVX2 void fetch(const Lines& lines, i64 step, i64 first, i64 stop, f32* to) {
  i64 i = first;
  if (lines.are_adjacent(sizeof(T))) {
    const i64 start = lines.starts[0];
    for (; i < stop; i++, to += WIDTH) _mm256_storeu_ps(to, load_eight<T>(start + i * step));
  }
  for (; step == sizeof(T) && i + LANES <= stop; i += LANES) {
    __m256 square[LANES];
    for (i32 k = 0; k < LANES; k++) square[k] = load_eight<T>(lines.starts[k] + i * step);
    transpose(square);
    for (i32 k = 0; k < LANES; k++, to += WIDTH) _mm256_storeu_ps(to, square[k]);
  }
  for (; i < stop; i++, to += WIDTH) {
    for (i32 k = 0; k < LANES; k++) to[k] = f32(sample_at<T>(lines.starts[k] + i * step));
  }
}

// Does the reverse, for outputs first..stop.
template <class T>
WITH_AVX2 void deliver(const Lines& lines, i64 step, i64 first, i64 stop, f32* from) {
  i64 i = first;
  if (lines.are_adjacent(sizeof(T))) {
    const i64 start = lines.starts[0];
    for (; i < stop; i++, from += WIDTH) store_eight<T>(start + i * step, _mm256_loadu_ps(from));
  }
  for (; step == sizeof(T) && i + LANES <= stop; i += LANES) {
    __m256 square[LANES];
    for (i32 k = 0; k < LANES; k++, from += WIDTH) square[k] = _mm256_loadu_ps(from);
    transpose(square);
    for (i32 k = 0; k < LANES; k++) store_eight<T>(lines.starts[k] + i * step, square[k]);
  }
  for (; i < stop; i++, from += WIDTH) {
    for (i32 k = 0; k < LANES; k++) *reinterpret_cast<T*>(lines.starts[k] + i * step) = T(from[k]);
  }
}

// These two are in the order of SampleType.
constexpr decltype(&fetch<u8>) FETCH[] = {fetch<u8>, fetch<u16>, fetch<i16>, fetch<f32>,
                                          fetch<i32>};
constexpr decltype(&deliver<u8>) DELIVER[] = {deliver<u8>, deliver<u16>, deliver<i16>, deliver<f32>,
                                              deliver<i32>};

// One output's terms, among samples [from `low` on][WIDTH].
struct Terms {
  const Pass& pass;
  const f32* fetched;
  i64 low;
  i32 output;
  Reach reach;

  const f32* samples(i32 term) const {
    return fetched + (reach.source(tap_of(term, pass.swaps_terms)) - low) * WIDTH;
  }
  template <class Weight> Weight weight(i32 term) const {
    return pass.along.weight<Weight>(output, term);
  }
};

WITH_AVX2 inline void sum_single(const Terms& terms, f32* results) {
  __m256 sums[VECTORS] = {};
  for (i32 term = 0; term < terms.reach.count; term++) {
    const __m256 weight = _mm256_set1_ps(terms.weight<f32>(term));
    const f32* const samples = terms.samples(term);
    for (i32 v = 0; v < VECTORS; v++) {
      const __m256 sample = _mm256_loadu_ps(samples + v * LANES);
      sums[v] = term == 0                    ? sample * weight
                : term > terms.reach.unfused ? _mm256_fmadd_ps(sample, weight, sums[v])
                                             : sums[v] + sample * weight;
    }
  }
  for (i32 v = 0; v < VECTORS; v++) _mm256_storeu_ps(results + v * LANES, sums[v]);
}

WITH_AVX2 inline void sum_double(const Terms& terms, f32* results) {
  constexpr i32 HALVES = 2 * VECTORS, HALF = LANES / 2;
  __m256d sums[HALVES] = {};
  for (i32 term = 0; term < terms.reach.count; term++) {
    const __m256d weight = _mm256_set1_pd(terms.weight<f64>(term));
    const f32* const samples = terms.samples(term);
    for (i32 h = 0; h < HALVES; h++) {
      sums[h] += _mm256_cvtps_pd(_mm_loadu_ps(samples + h * HALF)) * weight;
    }
  }
  const i32 type = terms.pass.target_type;
  const i32 lowest = type == OF_U16 ? 0 : type == OF_I16 ? INT16_MIN : INT32_MIN;
  const i32 highest = type == OF_U16 ? UINT16_MAX : type == OF_I16 ? INT16_MAX : INT32_MAX;
  for (i32 h = 0; h < HALVES; h++) {
    if (type == OF_F32) {
      _mm_storeu_ps(results + h * HALF, _mm256_cvtpd_ps(sums[h]));
      continue;
    }
    const __m256d sign = _mm256_and_pd(sums[h], _mm256_set1_pd(-0.0));
    __m128i whole = _mm256_cvttpd_epi32(sums[h] + _mm256_or_pd(sign, _mm256_set1_pd(0.5)));
    whole = _mm_min_epi32(_mm_max_epi32(whole, _mm_set1_epi32(lowest)), _mm_set1_epi32(highest));
    _mm_storeu_ps(results + h * HALF, _mm_cvtepi32_ps(whole));
  }
}

WITH_AVX2 inline void sum_fixed(const Terms& terms, f32* results) {
  __m256i sums[VECTORS];
  for (__m256i& sum : sums) sum = _mm256_set1_epi32(Sum<FIXED>::empty());
  for (i32 term = 0; term < terms.reach.count; term++) {
    const __m256i weight = _mm256_set1_epi32(terms.weight<i32>(term));
    const f32* const samples = terms.samples(term);
    for (i32 v = 0; v < VECTORS; v++) {
      const __m256i sample = _mm256_cvttps_epi32(_mm256_loadu_ps(samples + v * LANES));
      sums[v] = _mm256_add_epi32(sums[v], _mm256_mullo_epi32(sample, weight));
    }
  }
  for (i32 v = 0; v < VECTORS; v++) {
    __m256i level = _mm256_srai_epi32(sums[v], Sum<FIXED>::FRACTION_BITS);
    level = _mm256_max_epi32(level, _mm256_setzero_si256());
    level = _mm256_min_epi32(level, _mm256_set1_epi32(255));
    _mm256_storeu_ps(results + v * LANES, _mm256_cvtepi32_ps(level));
  }
}

// Makes all the outputs of so many vectors of lines. The other lanes hold earlier samples or zeros.
WITH_AVX2 void blend(const Pass& pass, const Lines* from, const Lines* to, i32 vectors,
                     std::vector<f32>& fetched) {
  const Side& along = pass.along;
  alignas(32) f32 results[STRETCH * WIDTH];
  for (i32 first = 0; first < along.kept; first += STRETCH) {
    const i32 stop = least(first + STRETCH, along.kept);
    i64 low = INT32_MAX, high = 0;
    for (i32 output = first; output < stop; output++) {
      const Reach reach = along.reach(output);
      low = least<i64>(low, reach.source(0));
      high = most<i64>(high, reach.source(reach.count - 1) + 1);
    }
    fetched.resize(most<i64>(fetched.size(), (high - low) * WIDTH + 2 * LANES));
    f32* const samples = reinterpret_cast<f32*>(aligned(reinterpret_cast<i64>(fetched.data()), 64));
    for (i32 v = 0; v < vectors; v++) {
      FETCH[pass.source_type](from[v], along.source_step, low, high, samples + v * LANES);
    }
    for (i32 output = first; output < stop; output++) {
      const Terms terms{pass, samples, low, output, along.reach(output)};
      f32* const sums = results + (output - first) * WIDTH;
      if (pass.arithmetic == SINGLE) sum_single(terms, sums);
      if (pass.arithmetic == DOUBLE) sum_double(terms, sums);
      if (pass.arithmetic == FIXED) sum_fixed(terms, sums);
    }
    for (i32 v = 0; v < vectors; v++) {
      DELIVER[pass.target_type](to[v], along.target_step, first, stop, results + v * LANES);
    }
  }
}

// A run is the lines that follow each other in memory: a pixel's bands, or a band's lines.
void blend_runs(const Pass& pass) {
  const i64 lines = i64(pass.across.kept) * pass.bands;
  const i64 length = pass.is_interleaved ? pass.bands : pass.across.kept;
  // Short runs share a vector. A long one ends in a vector that repeats some of its lines.
  const i64 block = length < LANES ? lines : length;
  std::vector<f32> fetched;
  Lines from[VECTORS], to[VECTORS];
  i32 vectors = 0;
  for (i64 start = 0; start < lines; start += block) {
    for (i64 done = 0; done < block; done += LANES) {
      const i64 line = start + most<i64>(least(done, block - LANES), 0);
      i64 run = line / length, member = line % length;
      for (i32 lane = 0; lane < LANES; lane++) {
        const i32 band = i32(pass.is_interleaved ? member : run);
        const i64 place = pass.is_interleaved ? run : member;
        from[vectors].starts[lane] = pass.source_band(band) + place * pass.across.source_step;
        to[vectors].starts[lane] = target_line(pass, band, pass.across.offset + place) +
                                   pass.along.offset * pass.along.target_step;
        if (lane + 1 < block && ++member == length) run++, member = 0;
      }
      if (++vectors == VECTORS) blend(pass, from, to, std::exchange(vectors, 0), fetched);
    }
  }
  if (vectors) blend(pass, from, to, vectors, fetched);
}

// Blends corners one at a time. Only the instruction for a fused step makes that quick.
template <class Source>
WITH_AVX2 __attribute__((flatten)) void corners(const Pass pass, Share share) {
  const Side &rows = pass.across, &columns = pass.along;
  for (i32 row = i32(share.begin(rows.kept)); row < share.end(rows.kept); row++) {
    for (i32 band = 0; band < pass.bands; band++) {
      f32* const to = reinterpret_cast<f32*>(target_line(pass, band, rows.offset + row));
      const i64 plane = pass.source_band(band);
      for (i32 x = 0; x < columns.kept; x++) {
        to[columns.offset + x] = single_output<CORNERS, Source, f32>(pass, plane, band, row, x);
      }
    }
  }
}

constexpr decltype(&corners<u8>) CORNERS_OF[] = {corners<u8>, corners<u16>, corners<i16>,
                                                 corners<f32>};

}  // namespace

bool blend_with_avx2(const Pass& pass, Share share) {
  static const bool has_vectors = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (!has_vectors || pass.arithmetic == MOVE) return false;
  if (pass.arithmetic == CORNERS) return CORNERS_OF[pass.source_type](pass, share), true;
  Pass part = pass;
  const i64 first = share.begin(pass.across.kept);
  part.source += first * pass.across.source_step;
  part.across.offset += i32(first);
  part.across.kept = i32(share.end(pass.across.kept) - first);
  blend_runs(part);
  return true;
}

}  // namespace vispipe::samples
#else
bool vispipe::samples::blend_with_avx2(const Pass&, Share) { return false; }
#endif
