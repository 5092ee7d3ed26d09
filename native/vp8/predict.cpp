// Predicts each macroblock from its neighbours, and adds its differences.
#include "vp8/decoder.h"

#ifdef VISPIPE_VP8
#include "vp8/strip.h"

namespace vispipe::vp8 {
namespace {

using Rows = Lanes[16];

DEVICE Lanes signed_levels(Lanes levels) {
  return Lanes(_mm256_sign_epi16(__m256i(levels & 0x7FFF), __m256i(levels)));
}

DEVICE Lanes signed_product(Lanes a, i32 factor) {
  return Lanes(_mm256_mulhi_epi16(__m256i(a), __m256i(each(factor))));
}

// As in `inverse_dct`, for sixteen blocks.
DEVICE void transform_four(Lanes& a, Lanes& b, Lanes& c, Lanes& d) {
  constexpr i32 COSINE = 20091, SINE = 35468 - 65536;  // each is one less than its factor
  const Lanes outer = b + signed_product(b, COSINE) + d + signed_product(d, SINE);
  const Lanes inner = b + signed_product(b, SINE) - d - signed_product(d, COSINE);
  const Lanes sum = a + c, gap = a - c;
  a = sum + outer;
  b = gap + inner;
  c = gap - inner;
  d = sum - outer;
}

// Gives the differences as rows of pixels, and whether they are sure to be libwebp's. `dcs` are
// those from Y2, and at most MAX_MAGNITUDES.
DEVICE bool transform(const u16 (&levels)[16][16], const i16* steps, Lanes dcs, Rows& rows) {
  Unsigned sums{};
  for (const auto& lanes : levels) sums += Unsigned(load_lanes(lanes) & 0x7FFF);
  const Lanes max_total = MAX_MAGNITUDES - magnitude(dcs);
  const Lanes step = each(most(steps[0], steps[1]));
  const Lanes total = Lanes(sums * Unsigned(step));
  if (any(upper_product(Lanes(sums), step) | excess(total, max_total))) return false;

  Rows b;
  for (i32 i = 0; i < 16; i++) b[i] = signed_levels(load_lanes(levels[i])) * each(steps[i > 0]);
  b[0] += dcs + 4;  // this rounds the division by eight
  for (i32 i = 0; i < 4; i++) transform_four(b[i], b[i + 4], b[i + 8], b[i + 12]);
  for (i32 y = 0; y < 4; y++) {
    Lanes* const x = b + 4 * y;
    transform_four(x[0], x[1], x[2], x[3]);
    const __m256i x0 = __m256i(x[0] >> 3), x1 = __m256i(x[1] >> 3);
    const __m256i x2 = __m256i(x[2] >> 3), x3 = __m256i(x[3] >> 3);
    const __m256i left[] = {_mm256_unpacklo_epi16(x0, x1), _mm256_unpackhi_epi16(x0, x1)};
    const __m256i right[] = {_mm256_unpacklo_epi16(x2, x3), _mm256_unpackhi_epi16(x2, x3)};
    for (i32 half = 0; half < 2; half++) {
      rows[8 * half + y] = Lanes(_mm256_unpacklo_epi32(left[half], right[half]));
      rows[8 * half + 4 + y] = Lanes(_mm256_unpackhi_epi32(left[half], right[half]));
    }
  }
  return true;
}

// Turns Y2 into each luma block's DC. Gives whether those are within bounds.
DEVICE bool transform_y2(const u16 (&levels)[16], const i16* steps, Lanes& dcs) {
  const Lanes signs_applied = signed_levels(load_lanes(levels));
  i32 block[16];
  for (i32 i = 0; i < 16; i++) block[i] = signs_applied[i] * steps[i > 0];
  bool is_bounded = inverse_walsh(block);
  for (i32 i = 0; i < 16; i++) {
    is_bounded &= abs(block[i]) <= MAX_MAGNITUDES;
    dcs[lane_of(i / 4, i % 4)] = i16(block[i]);
  }
  return is_bounded;
}

// Gives the pixel that starts at a byte, over and over.
template <i32 CHANNELS> DEVICE Lanes repeated(const u8* pixel) {
  return Lanes(_mm256_set1_epi32(pixel[0] | pixel[CHANNELS - 1] << 16));
}

// Gives the mean of a macroblock's borders, as far as they are in the picture.
template <i32 ROWS>
DEVICE Lanes mean_of_borders(const u8* here, i64 pitch, bool has_top, bool has_left) {
  constexpr i32 CHANNELS = Plane<ROWS>::CHANNELS;
  if (!has_top && !has_left) return each(128);
  u8 means[CHANNELS];
  for (i32 channel = 0; channel < CHANNELS; channel++) {
    u32 top = 0, left = 0;
    for (i32 i = 0; i < ROWS; i++) {
      top += here[channel + i * CHANNELS - pitch];
      left += here[channel + i * pitch - CHANNELS];
    }
    // A lone border counts twice.
    means[channel] = u8(((has_top ? top : left) + (has_left ? left : top) + ROWS) / (2 * ROWS));
  }
  return repeated<CHANNELS>(means);
}

// Draws a macroblock's part of a plane that is predicted as a whole.
template <i32 ROWS>
DEVICE void draw_whole(Plane<ROWS>& plane, i64 column, bool has_top, u32 mode,
                       const Rows& differences) {
  constexpr i32 CHANNELS = Plane<ROWS>::CHANNELS;
  const i64 pitch = plane.pitch;
  u8* const here = plane.at(0, column);
  // Each mode is a sum of a term for the row and a term for the column.
  const Lanes uses_left = each(-(mode == HORIZONTAL || mode == TRUE_MOTION));
  Lanes of_columns = widened(here - pitch) & each(-(mode != HORIZONTAL));
  of_columns -= repeated<CHANNELS>(here - pitch - CHANNELS) & each(-(mode == TRUE_MOTION));
  if (mode == MEAN) of_columns = mean_of_borders<ROWS>(here, pitch, has_top, column > 0);
  for (i32 y = 0; y < ROWS; y++) {
    const Lanes of_row = repeated<CHANNELS>(here + y * pitch - CHANNELS) & uses_left;
    store_narrowed(here + y * pitch, clamped(of_columns + of_row, 0, 255) + differences[y]);
  }
}

// For each mode, the three samples of a block's border from which each pixel follows. An index with
// its top bit set gives a zero, so a shuffle of bytes also widens them.
struct BorderIndices {
  u16 of[MODES][3][16];

  BorderIndices() {
    for (i32 mode = 0; mode < MODES; mode++) {
      for (i32 pixel = 0; pixel < 16; pixel++) {
        const i32 halves = BORDER_PLACES[mode][pixel], place = halves >> 1;
        const i32 directed[] = {halves & 1 ? place + 1 : place - 1, place, place + 1};
        const i32 true_motion[] = {3 - pixel / 4, 4, 5 + pixel % 4};
        for (i32 i = 0; i < 3; i++) {
          const i32 index = mode == TRUE_MOTION ? true_motion[i] : directed[i];
          of[mode][i][pixel] = u16(0x8000 | clamp(index, 0, 12));
        }
      }
    }
  }
} const BORDER_INDICES;

// Gives a luma block's prediction. All three kinds are made, since that is quicker than a branch.
DEVICE Lanes predict_block(const u8* block, i64 pitch, u32 mode) {
  u32 left = 0;
  for (i32 y = 0; y < 4; y++) left = left << 8 | block[y * pitch - 1];
  const u8* const top = block - pitch;
  const u32 near = load<u32>(top), far = load<u32>(top + 4);
  const __m128i along_top = _mm_slli_si128(_mm_setr_epi32(top[-1] << 24, near, far, 0), 1);
  const __m256i border = _mm256_broadcastsi128_si256(along_top | _mm_cvtsi32_si128(left));
  Lanes picked[3];
  for (i32 i = 0; i < 3; i++) {
    picked[i] = Lanes(_mm256_shuffle_epi8(border, __m256i(load_lanes(BORDER_INDICES.of[mode][i]))));
  }
  const Lanes outer = picked[0] + picked[2];
  const Lanes directed = (outer + picked[1] + picked[1] + 2) >> 2;
  const Lanes true_motion = clamped(outer - picked[1], 0, 255);
  const __m128i sum = _mm_sad_epu8(_mm_setr_epi32(left, near, 0, 0), _mm_setzero_si128());
  const Lanes mean = (Lanes(_mm256_broadcastw_epi16(sum)) + 4) >> 3;
  return each(mode) == each(MEAN) ? mean : each(mode) == each(TRUE_MOTION) ? true_motion : directed;
}

// Draws the luma of a macroblock whose blocks are each predicted alone.
DEVICE void draw_split(Plane<16>& plane, i64 column, const Modes& modes, const Rows& differences) {
  const i64 pitch = plane.pitch;
  u8* const here = plane.at(0, column);
  // All four blocks at the right edge take these from the macroblock row above.
  for (i32 y = 3; y < 15; y += 4) std::memcpy(here + y * pitch + 16, here - pitch + 16, 4);
  for (i32 y = 0; y < 4; y++) {
    for (i32 x = 0; x < 4; x++) {
      u8* const block = here + 4 * (y * pitch + x);
      const u8* const rows = reinterpret_cast<const u8*>(differences + 4 * y) + 8 * x;
      const __m256i added = _mm256_setr_epi64x(load<i64>(rows), load<i64>(rows + 32),
                                               load<i64>(rows + 64), load<i64>(rows + 96));
      const u32 mode = modes.luma_modes[y] >> 8 * x & 255;
      const auto pixels = __v4si(narrowed(predict_block(block, pitch, mode) + Lanes(added)));
      for (i32 row = 0; row < 4; row++) {
        const i32 four = pixels[row];
        std::memcpy(block + row * pitch, &four, 4);
      }
    }
  }
}

// Turns four of U and then four of V into pairs, in each half of the lanes.
DEVICE Lanes paired(Lanes row) {
  return Lanes(_mm256_unpacklo_epi16(__m256i(row), _mm256_srli_si256(__m256i(row), 8)));
}

template <i32 ROWS> void start_row(Plane<ROWS>& plane, bool has_top) {
  if (has_top) plane.advance(1);
  for (i32 y = 0; y < ROWS; y++) std::memset(plane.at(y) - 2, LEFT_OF_PICTURE, 2);
}

}  // namespace

bool predict_row(const Header& header, const Modes* modes, const Levels* levels, bool has_top,
                 Strip& strip, u8* has_inner_edges) {
  static constexpr Rows NONE{};
  start_row(strip.luma, has_top);
  start_row(strip.chroma, has_top);
  u8* const top_right = strip.luma.at(-1, strip.columns);
  std::memset(top_right, top_right[-1], 4);
  for (i64 column = 0; column < strip.columns; column++, modes++, levels++) {
    const Segment& segment = header.segments[modes->segment];
    Lanes dcs{};
    Rows found;
    if (levels->has_y2 && !transform_y2(levels->y2, segment.y2_steps, dcs)) return false;
    const bool has_luma = levels->has_luma || any(dcs);
    if (has_luma && !transform(levels->luma, segment.luma_steps, dcs, found)) return false;
    if (modes->is_split) {
      draw_split(strip.luma, column, *modes, has_luma ? found : NONE);
    } else {
      draw_whole(strip.luma, column, has_top, modes->luma_modes[0] & 255, has_luma ? found : NONE);
    }
    const bool has_chroma = levels->has_chroma;
    if (has_chroma) {
      if (!transform(levels->chroma, segment.chroma_steps, Lanes{}, found)) return false;
      for (i32 y = 0; y < 8; y++) found[y] = paired(found[y]);
    }
    draw_whole(strip.chroma, column, has_top, modes->chroma_mode, has_chroma ? found : NONE);
    has_inner_edges[column] = modes->is_split || has_luma || has_chroma;
  }
  return true;
}

}  // namespace vispipe::vp8
#endif
