// Finds where each 8 x 8 block starts in a scan that refines AC coefficients.
//
// The bits that a symbol takes depend on which of its block's coefficients are already set, so a
// wrong guess never recovers, and one warp follows each scan from its start. All its threads take
// the same steps. Whatever does not depend on the last step they work out beforehand, each for
// itself: the symbol that would start at each bit, and what lies before each zero of a block.
// A step is then two reads of shared memory.

constexpr i32 SKIP_THREADS = 32 * SKIP_WARPS;
constexpr u32 STRETCH = 128;  // the blocks by which a scan trails the one that it depends on

struct Skipper {
  // No block takes more bits: each coefficient a code and a sign, and then a run's code and length.
  static constexpr u32 BLOCK_BITS = 63 * 17 + 30, RING = 2048, UNIT_WORDS = 8;
  static constexpr u32 SET = 0, ZEROS = 64, LIMIT = 65, ROW = 68;

  struct Shared {
    // The symbol at each bit: the zeros that it takes, and its length, value size << 5 and
    // whether it sets a coefficient << 9.
    u8 advances[RING];
    u16 details[RING];
    // A row for each of 32 blocks. Entry n counts the set coefficients before the nth zero.
    // A step that ends a block reads beyond the row, and does not use what it finds.
    u8 rows[32 * ROW + BAD_CODE];
  };

  const Stream stream;
  Shared& shared;
  const Reader reader{stream, 0};
  const u32 lane = threadIdx.x % 32, first = stream.first(), last = stream.last();
  u32 position = 0, known = 0;  // the ring has the symbols before the bit `known`
  u32 run = 0, segment = 0, left = stream.header.interval;  // blocks in the run, and the interval
  bool is_damaged = false;

  DEVICE void look_ahead() {
    constexpr u32 UNIT = 32 * UNIT_WORDS;
    __syncwarp();
    for (known = most(known, position & -UNIT); known + UNIT <= position + RING; known += UNIT) {
      u32 words[UNIT_WORDS + 1], windows[UNIT_WORDS], entries[UNIT_WORDS];
#pragma unroll
      for (u32 i = 0; i <= UNIT_WORDS; i++) words[i] = reader.word(known / 32 + i);
#pragma unroll
      for (u32 i = 0; i < UNIT_WORDS; i++) {
        windows[i] = __funnelshift_l(words[i + 1], words[i], lane);
        entries[i] = reader.look_up(windows[i]);
      }
#pragma unroll
      for (u32 i = 0; i < UNIT_WORDS; i++) {
        const u32 symbol = reader.completed(entries[i], windows[i]), size = value_size(symbol);
        const u32 advance = step_advance(symbol), at = known % RING + 32 * i + lane;
        const bool sets = size && advance != END_OF_BLOCK;
        shared.advances[at] = sets && size > 1 ? BAD_CODE : advance;
        shared.details[at] = step_length(symbol) | size << 5 | sets << 9;
      }
    }
    __syncwarp();
  }

  DEVICE void describe(u64 mask, u8* row) const {
    u32 zeros = 0, set = 0;
    for (u32 k = first; k <= last; k++) {
      if (mask >> k & 1) set++;
      else row[++zeros] = set;
    }
    row[SET] = set, row[ZEROS] = zeros;
    row[LIMIT] = zeros + (mask >> last & 1);  // taking the last zero ends the block, if it is last
  }

  // Passes a block's symbols, but not their correction bits. Bit n of the result says that its
  // nth zero is now set.
  DEVICE u64 pass_symbols(const u8* row) {
    if (known < position + BLOCK_BITS) look_ahead();
    const u32 limit = row[LIMIT];
    u32 corrections = 0, zeros = 0, at, advance, details;
    u64 set = 0;
    do {
      at = position + corrections;
      advance = shared.advances[at % RING], details = shared.details[at % RING];
      zeros += advance, position += step_length(details);
      corrections = row[zeros];
      set |= u64(details >> 9) << zeros % 64;
    } while (zeros < limit);
    if (advance != END_OF_BLOCK) {
      is_damaged |= zeros > row[ZEROS];
    } else if (const u32 size = details >> 5) {
      run = run_length(reader.window(at), make_entry(step_length(details), size)) - 1;
    }
    return set;
  }

  DEVICE void end_interval() {
    const u32 end = stream.segment_ends()[segment++];
    is_damaged |= run || end - position >= 8;
    position = end, left = stream.header.interval;
  }

  // Passes up to 32 blocks. Each thread prepares one of them, and stores what is found for it.
  DEVICE void pass_blocks(u32 from, u32 count) {
    u64* const mask = stream.masks() + from + least(lane, count - 1);
    u8* const row = shared.rows + lane * ROW;
    u64 old = *mask, set = 0;
    u32 start = 0;
    __syncwarp();
    describe(old, row);
    __syncwarp();
    for (u32 i = 0; i < count && !is_damaged; i++) {
      if (left == 0) end_interval();
      const u32 here = position | (run ? IN_RUN : 0), corrections = shared.rows[i * ROW + SET];
      const u64 newly_set = run ? (run--, 0) : pass_symbols(shared.rows + i * ROW);
      if (lane == i) start = here, set = newly_set;
      position += corrections, left--;
    }
    is_damaged |= position / 32 > reader.last_word;
    if (lane >= count || is_damaged) return;
    stream.positions()[from + lane] = start;
    for (; set; set &= set - 1) {
      const u32 zero = __ffsll(set) - 1;
      old |= 1ull << (first + zero - 1 + row[zero]);
    }
    *mask = old;
  }

  DEVICE void pass_stretch(u32 from) {
    const u32 blocks = stream.header.blocks, to = least(from + STRETCH, blocks);
    for (; from < to && !is_damaged; from += 32) pass_blocks(from, least(to - from, 32u));
    if (to == blocks && !is_damaged) end_interval();
    if (is_damaged) stream.reject(DAMAGED);
  }
};

// A block for each component of each image, and in it a warp for each refinement, in file order.
KERNEL(SKIP_THREADS) jpeg_skip(const Decoding args) {
  __shared__ Skipper::Shared shared[SKIP_WARPS];
  const Image image(args, blockIdx.x % args.count);  // luma is the slowest, and so starts first
  if (Stream(args, image.first_scan).scan.is_indexed) return;
  const u32 c = blockIdx.x / args.count, warp = threadIdx.x / 32;
  for (i32 next = image.first_scan; !image.block_skips();) {
    u32 taken = 0, warp_scan = 0;
    for (; next < image.file.scans_to && taken < SKIP_WARPS; next++) {
      const Header& header = Stream(args, next).header;
      if (header.first && header.is_refinement && header.parts[c].across && taken++ <= warp) {
        warp_scan = next;
      }
    }
    if (taken == 0) return;
    Skipper skipper{Stream(args, warp_scan), shared[warp]};
    const u32 stretches = (skipper.stream.header.blocks + STRETCH - 1) / STRETCH;
    for (u32 round = 0; round < stretches + taken - 1; round++) {
      if (warp < taken && round - warp < stretches) skipper.pass_stretch((round - warp) * STRETCH);
      __syncthreads();
    }
  }
}
