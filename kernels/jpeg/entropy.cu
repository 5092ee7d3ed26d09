// Finds where each 8 x 8 block starts in a stream, and its DC value. This serves sequential scans,
// and the first scan of each band in a progressive file.
//
// The stream is cut into chunks, one for each thread. Between two symbols, a decoder's whole state
// is its position, the block within the MCU and the index within the block; one that starts from a
// wrong guess soon drifts into the true state. So each chunk is decoded from a guess, and again
// whenever its predecessor's exit differs from its own entry.

constexpr i32 CHUNK_WORDS = CHUNK_BITS / 32, GROUP_THREADS = GROUP_CHUNKS + LEAD_CHUNKS;
constexpr u32 STAGED_SETS = 2;  // a third set of tables is rare, and stays in global memory
constexpr i32 STEPS_IN_A_ROW = 4;

// A state is the bits past the chunk's start, then the MCU's block << 8, then the index << 16.
struct Chunk {
  u32 entry, exit;
  u32 blocks;  // those that end in this chunk; after `jpeg_place`, those before it
};
static_assert(sizeof(Chunk) == CHUNK_RECORD_BYTES);

DEVICE Chunk* chunks_of(const Decoding& args, const Stream& stream) {
  return reinterpret_cast<Chunk*>(args.chunks) + i64(stream.scan.first_group) * GROUP_CHUNKS;
}

DEVICE i32 chunk_count(const Stream& stream) {
  return (stream.tables.stream_bytes + CHUNK_BITS / 8 - 1) / (CHUNK_BITS / 8);
}

// A block of threads works on a group of chunks, with their bits and tables in shared memory.
// It also takes LEAD_CHUNKS from the group before, after which its first entry is seldom wrong.
struct Group {
  struct Staged {
    Lookups lookups[STAGED_SETS];
    // Each chunk with the first word of the next, which also spreads the chunks over the banks.
    u32 words[GROUP_THREADS][CHUNK_WORDS + 1];
    u32 slack[3];  // a walk reads ahead, and ignores what lies past that word
  };

  const Stream& stream;
  Staged& staged;
  i32 first;  // the chunk of thread 0; negative in the first group

  DEVICE Group(const Stream& stream, Staged& staged) : stream(stream), staged(staged) {
    first = (blockIdx.x - stream.scan.first_group) * GROUP_CHUNKS - LEAD_CHUNKS;
  }

  DEVICE void stage(const Decoding& args) const {
    const uint4* tables = reinterpret_cast<const uint4*>(stream.tables.lookups);
    const i32 vectors = least(stream.header.sets, STAGED_SETS) * sizeof(Lookups) / 16;
#pragma unroll 5
    for (i32 i = threadIdx.x; i < vectors; i += GROUP_THREADS) {
      reinterpret_cast<uint4*>(staged.lookups)[i] = tables[i];
    }
    const u32 words = (stream.tables.stream_bytes + 3) / 4;
    const auto at = [&](u32 word) { return word < words ? __ldg(stream.words + word) : 0; };
    const u32 t = threadIdx.x, base = first * CHUNK_WORDS;
    staged.words[t][CHUNK_WORDS] = at(base + (t + 1) * CHUNK_WORDS);
#pragma unroll 16
    for (i32 i = 0; i < CHUNK_WORDS; i++) {
      const u32 chunk = i * (GROUP_THREADS / CHUNK_WORDS) + t / CHUNK_WORDS;
      staged.words[chunk][t % CHUNK_WORDS] = at(base + i * GROUP_THREADS + t);
    }
    __syncthreads();
  }

  DEVICE i32 segment_at(u32 position) const {
    const u32* ends = stream.segment_ends();
    i32 low = 0, high = stream.header.segments - 1;
    while (low < high) {
      const i32 middle = (low + high) / 2;
      if (ends[middle] > position) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  // Decodes thread `t`'s chunk from `entry`. The visitor hears of each step and each restart.
  // With STRIDES, a step may cover several symbols.
  template <bool STRIDES, class Visitor>
  DEVICE Chunk walk(i32 t, u32 entry, Visitor&& visitor) const {
    const u32 origin = (first + t) * CHUNK_BITS;  // positions below count from the chunk's start
    const i32 end = least<u32>(CHUNK_BITS, 8 * stream.tables.stream_bytes - origin);
    const u32 pattern = stream.header.pattern, period = stream.header.period;
    const u32 *words = staged.words[t], low = stream.first(), high = stream.last();
    i32 position = entry & 255;
    // Twice the block's number in the MCU, since the pattern has two bits for each.
    u32 b = entry >> 8 & 255, k = entry >> 16, blocks = 0;

    const auto peek = [&](i32 words_ahead = 0) {
      const u32* at = words + u32(position) / 32 + words_ahead;
      return __funnelshift_l(at[1], at[0], position);
    };
    const auto search = [&](u32 window) {
      return stream.tables.codes[pattern >> b & 3][k != 0].decode(window, k == 0);
    };
    // Written without branches: threads of a warp end their blocks at different steps.
    const auto take = [&](u32 step, u32 symbol, u32 window) {
      visitor.step(blocks, k, step, symbol, window, origin + position);
      position += step_length(step);
      k += step_advance(step);
      const u32 next = b + 2 == 2 * period ? 0 : b + 2;
      const bool ends = k > high;
      const bool is_run = PROGRESSIVE && ends && step_advance(symbol) == END_OF_BLOCK;
      b = ends ? next : b;
      blocks += is_run ? run_length(window, symbol) : ends;
      k = ends ? low : k;
    };

    for (u32 segment = segment_at(origin + position); position < end;) {
      const i32 limit = least<u32>(stream.segment_ends()[segment] - origin, end + 64);
      // A step is under 32 bits, so this loop need not look for the interval's end.
      const i32 stop = stream.header.sets <= STAGED_SETS ? least(end, limit - 31) : 0;
      // A round lasts as long as this chain of steps, and a branch costs as much as a step. So
      // several go in a row: past `stop` or at a long code the entry is zero, which does nothing.
      for (u32 window = peek(), symbol; position < stop;) {
#pragma unroll
        for (i32 i = 0; i < STEPS_IN_A_ROW; i++) {
          const u32 following = peek(1);
          const u32* entries = staged.lookups[pattern >> b & 1].entries;
          symbol = entries[Lookups::index(window, k)] & (position - stop) >> 31;
          // A walk that takes single symbols must leave the chunk where this one does.
          const bool stays = !PROGRESSIVE || position + 16 <= end;
          const bool strides = STRIDES && stays && long_step_fits(symbol, high - k);
          const u32 step = strides ? long_step(symbol) : symbol;
          take(step, symbol, window);
          window = __funnelshift_l(following, window, step);
        }
        if (symbol == 0 && position < stop) {
          symbol = search(window);
          take(symbol, symbol, window);
          window = peek();
        }
      }
      while (position < least(end, limit)) {
        const u32 window = peek(), bits_left = limit - position;
        u32 symbol = stream.tables.lookups[pattern >> b & 3].entries[Lookups::index(window, k)];
        if (symbol == 0) symbol = search(window);
        // A symbol that would cross the interval's end is the padding.
        take(step_length(symbol) <= bits_left ? symbol : make_step(bits_left, 0), symbol, window);
      }
      if (position == limit && ++segment < stream.header.segments) {
        visitor.restart(blocks, k, segment);
        b = 0, k = low;
      }
    }
    return {entry, (position - end) | b << 8 | k << 16, blocks};
  }
};

struct Guessing {
  DEVICE void step(u32, u32, u32, u32, u32, u32) const {}
  DEVICE void restart(u32, u32, i32) const {}
};

// The first launch guesses. The later ones carry exits from group to group, and mostly do nothing.
template <bool FIRST> DEVICE void synchronise(const Decoding& args) {
  __shared__ Group::Staged staged;
  __shared__ Chunk chunks[GROUP_THREADS];
  __shared__ u8 queue[GROUP_THREADS];
  __shared__ i32 queued[2];
  const Stream stream = Stream::of_block(args, &Scan::first_group);
  if (stream.block_skips()) return;
  const Group group(stream, staged);
  const i32 t = threadIdx.x, index = group.first + t, count = chunk_count(stream);
  if (group.first + LEAD_CHUNKS >= count) return;
  Chunk* stored = chunks_of(args, stream);
  const i32 earliest = FIRST ? 0 : LEAD_CHUNKS - 1;
  const bool exists = t >= earliest && index >= 0 && index < count;
  const bool follows = exists && t > earliest && index > 0;

  if (t == 0) queued[0] = 0;
  if constexpr (FIRST) {
    group.stage(args);
    if (exists) chunks[t] = group.walk<true>(t, stream.first() << 16, Guessing{});
    __syncthreads();
  } else {
    // The group before may be rewriting its last exit. Either value will do: `jpeg_place` checks.
    if (exists) chunks[t] = stored[index];
    __syncthreads();
    if (!__syncthreads_or(follows && chunks[t].entry != chunks[t - 1].exit)) return;
    group.stage(args);
  }

  for (i32 round = 0; round < MAX_ROUNDS; round++) {
    // Few chunks are stale after the first rounds; a queue packs them into few warps.
    if (follows && chunks[t].entry != chunks[t - 1].exit) {
      chunks[t].entry = chunks[t - 1].exit;
      queue[atomicAdd(&queued[round % 2], 1)] = t;
    }
    if (t == 0) queued[1 - round % 2] = 0;
    __syncthreads();
    const i32 stale = queued[round % 2];
    if (stale == 0) break;
    if (t < stale) {
      chunks[queue[t]] = group.walk<true>(queue[t], chunks[queue[t]].entry, Guessing{});
    }
    __syncthreads();
  }
  if (exists && t >= LEAD_CHUNKS) stored[index] = chunks[t];
}

KERNEL(GROUP_THREADS) jpeg_guess(const Decoding args) { synchronise<true>(args); }
KERNEL(GROUP_THREADS) jpeg_repair(const Decoding args) { synchronise<false>(args); }

// A block for each scan. If every entry is the exit before it, all are true, since the first is.
KERNEL(THREADS) jpeg_place(const Decoding args) {
  constexpr i32 EACH = 8;
  const Stream stream(args, blockIdx.x);
  if (!stream.has_chunks() || stream.block_skips()) return;
  Chunk* chunks = chunks_of(args, stream);
  const i32 count = chunk_count(stream);
  u32 carried = 0;
  for (i32 base = 0; base < count; base += THREADS * EACH) {
    const i32 first = base + threadIdx.x * EACH;
    u32 blocks[EACH], thread_blocks = 0, total;
    bool settled = true;
#pragma unroll
    for (i32 i = 0; i < EACH; i++) {
      const i32 index = least(first + i, count - 1);
      thread_blocks += blocks[i] = first + i < count ? chunks[index].blocks : 0;
      settled &= index == 0 || chunks[index].entry == chunks[index - 1].exit;
    }
    if (!settled) stream.reject(UNSYNCHRONISED);
    u32 before = carried + sum_block<THREADS>(thread_blocks, total);
#pragma unroll
    for (i32 i = 0; i < EACH; i++) {
      if (first + i < count) chunks[first + i].blocks = before;
      before += blocks[i];
    }
    carried += total;
  }
  if (threadIdx.x == 0 && carried < stream.header.blocks) stream.reject(DAMAGED);
}

// From true entries, a bad code or a miscounted interval is real damage.
struct Indexing {
  const Stream& stream;
  const u32 first, total = stream.header.blocks;
  const u32 low = stream.first(), high = stream.last(), shift = stream.header.shift;
  u32* const positions = stream.positions();
  i16* const dc_values = stream.dc_values();
  u64* const masks = stream.masks();
  u32 status = DECODED;

  DEVICE void reject_if(bool is_wrong, u32 reason) { status = most(status, is_wrong * reason); }

  DEVICE void step(u32 blocks, u32 k, u32 step, u32 symbol, u32 window, u32 position) {
    const u32 block = first + blocks, advance = step_advance(step);
    // What follows the last block is not data, but further runs could overflow the count.
    const bool is_data = block < total, is_dc = is_data & (k == 0) & (advance == 1);
    reject_if(is_data ? advance == BAD_CODE : PROGRESSIVE && advance, DAMAGED);
    if (!PROGRESSIVE) store_if(is_dc, positions + block, position + step_length(step));
    store_if(is_dc, dc_values + block, i16(coded_value(window, symbol)));
    if (!PROGRESSIVE || !is_data || k == 0 || advance == 0 || advance >= END_OF_BLOCK) return;
    if (k == low) positions[block] = position;
    if (value_size(symbol) == 0) return;
    if (k + advance - 1 > high) return reject_if(true, DAMAGED);
    // libjpeg keeps 16 bits, and so could take a larger value for a zero.
    reject_if(value_size(symbol) + shift > 15, OUT_OF_RANGE);
    atomicOr(masks + block, 1ull << (k + advance - 1));
  }

  DEVICE void restart(u32 blocks, u32 k, i32 segment) {
    const u32 expected = segment * stream.header.interval * stream.header.mcu_blocks;
    reject_if(k != low || first + blocks != expected, DAMAGED);
  }
};

KERNEL(GROUP_THREADS) jpeg_index(const Decoding args) {
  __shared__ Group::Staged staged;
  const Stream stream = Stream::of_block(args, &Scan::first_group);
  if (stream.block_skips()) return;
  const Group group(stream, staged);
  const i32 t = threadIdx.x, index = group.first + t, count = chunk_count(stream);
  if (group.first + LEAD_CHUNKS >= count) return;
  group.stage(args);
  if (t < LEAD_CHUNKS || index >= count) return;
  const Chunk chunk = chunks_of(args, stream)[index];
  Indexing indexing{stream, chunk.blocks};
  group.walk<!PROGRESSIVE>(t, chunk.entry, indexing);
  if (indexing.status) stream.reject(indexing.status);
}

// DC values are coded as differences within a component and a restart interval. A block sums one
// component of one scan. Bit 32 of a running sum says that a restart has cut off what came before.
KERNEL(THREADS) jpeg_dc(const Decoding args) {
  constexpr i32 EACH = 16;
  constexpr u64 CUT = 1ull << 32;
  const auto join = [](u64 a, u64 b) { return b & CUT ? b : (a & CUT) | u32(a + b); };
  const Stream stream(args, blockIdx.x / 3);
  const Header& header = stream.header;
  const Part part = header.parts[blockIdx.x % 3];
  const u32 per_mcu = part.across * part.down, mcu_blocks = header.mcu_blocks;
  if (!per_mcu || header.first || !stream.has_chunks() || stream.block_skips()) return;
  const u32 count = header.blocks / mcu_blocks * per_mcu, per_interval = header.interval * per_mcu;
  i16* values = stream.dc_values() + part.first_in_mcu;
  u64 carried = 0;
  for (u32 base = 0; base < count; base += THREADS * EACH) {
    const u32 first = base + threadIdx.x * EACH;
    u32 in_mcu = first % per_mcu, in_interval = first % per_interval;
    u32 place = first / per_mcu * mcu_blocks + in_mcu, places[EACH];
    u64 sums[EACH], thread_sum = 0, total;
#pragma unroll
    for (i32 i = 0; i < EACH; i++) {
      const u32 difference = first + i < count ? values[places[i] = place] : 0;
      thread_sum = sums[i] = join(thread_sum, difference | (in_interval ? 0 : CUT));
      if (++in_interval == per_interval) in_interval = 0;
      place++;
      if (++in_mcu == per_mcu) in_mcu = 0, place += mcu_blocks - per_mcu;
    }
    const u64 before = join(carried, scan_block<THREADS>(thread_sum, total, join));
#pragma unroll
    for (i32 i = 0; i < EACH; i++) {
      if (first + i >= count) break;
      const i32 value = u32(join(before, sums[i]));
      if (value != i16(value)) stream.reject(OUT_OF_RANGE);
      values[places[i]] = value;
    }
    carried = join(carried, total);
  }
}
