// How a thread finds, loads and stores its tile of a strided tensor.
//
// A tile is WIDTH runs of LANES elements. The runs are an image's channels, so that a change
// between CHW and HWC moves whole vectors; or, to keep several loads in flight, parts of the lanes'
// own axis or steps of a reduction. The generated code before this gives the constants and structs.
#pragma once

// The thread's position: its row of the batch, and its index along each other dimension.
struct Cursor {
  u64 row;
  u32 index[RANK];
  i32 lanes[WIDTH];  // how many of each run's elements exist; never more than of the run before
  i32 step;          // a reduction's place within its group

  DEVICE bool is_whole() const { return lanes[WIDTH - 1] == LANES; }
};

DEVICE u64 thread_number() { return u64(blockIdx.x) * THREADS + threadIdx.x; }

// Counts to `number` through the dimensions. The cursor's lanes are not yet set.
DEVICE Cursor position(const Tiles& args, u64 number) {
  Cursor at;
  at.row = number;
  at.step = 0;
#pragma unroll
  for (i32 d = 0; d < RANK; d++) {
    at.index[d] = 0;
    if (args.extents[d] > 1) {
      // A division, by a reciprocal that gives the quotient or one less.
      const u64 rest = __umul64hi(at.row, args.reciprocals[d]);
      const u32 remainder = u32(at.row) - u32(rest) * args.extents[d];
      const bool is_short = remainder >= args.extents[d];
      at.index[d] = remainder - (is_short ? args.extents[d] : 0);
      at.row = rest + is_short;
    }
  }
  return at;
}

// Sets the lanes of a cursor whose first run has so many others before it along the lanes' axis.
DEVICE void count_lanes(const Tiles& args, Cursor& at, i64 runs_before) {
  const i64 left = at.row < args.rows ? args.length - runs_before * LANES : 0;
  const bool is_whole = left >= (WIDTH - 1) * args.spread + LANES;
#pragma unroll
  for (i32 c = 0; c < WIDTH; c++) at.lanes[c] = LANES;
  if (!is_whole) {
#pragma unroll
    for (i32 c = 0; c < WIDTH; c++) at.lanes[c] = clamp<i64>(left - c * args.spread, 0, LANES);
  }
}

DEVICE Cursor locate(const Tiles& args, u64 number) {
  Cursor at = position(args, number);
  // The lanes' dimension is the first or the second. Indexing by it would put `at` in slow memory.
  count_lanes(args, at, at.index[0] + (args.lanes_second ? at.index[RANK > 1] - at.index[0] : 0));
  return at;
}

struct Place {
  char* address;
  i64 lane, run;  // strides in bytes
};

DEVICE Place place(const Operand& operand, const Cursor& at) {
  u64 address = operand.address + at.row * operand.row + at.step * operand.step;
#pragma unroll
  for (i32 d = 0; d < RANK; d++) address += at.index[d] * u64(operand.strides[d]);
  return {reinterpret_cast<char*>(address), operand.lane, operand.run};
}

// A caller's rows may each have their own memory. Then `address` is that of a table of them.
DEVICE Place place_of_input(const Operand& operand, const Cursor& at) {
  if (operand.is_table) return place(reinterpret_cast<const Operand*>(operand.address)[at.row], at);
  return place(operand, at);
}

template <i32 BYTES> struct Vector;
template <> struct Vector<1> { using Type = u8; };
template <> struct Vector<2> { using Type = u16; };
template <> struct Vector<4> { using Type = u32; };
template <> struct Vector<8> { using Type = uint2; };
template <> struct Vector<16> { using Type = uint4; };
template <class T> constexpr i32 VECTOR_BYTES = sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16;

// Whether a run with all its elements is whole vectors.
template <class T> DEVICE bool has_dense_runs(const Place& p) {
  const u32 skew = u32(reinterpret_cast<u64>(p.address) | p.run) % VECTOR_BYTES<T>;
  return p.lane == sizeof(T) && skew == 0;
}

// Whether the runs alternate, and are whole vectors together.
template <class T> DEVICE bool is_interleaved(const Place& p, const Cursor& at) {
  return CHANNELS && at.is_whole() && p.run == sizeof(T) && p.lane == WIDTH * sizeof(T) &&
         reinterpret_cast<u64>(p.address) % VECTOR_BYTES<T> == 0;
}

template <class T, i32 N> DEVICE void load_vectors(const char* address, T (&values)[N]) {
  using V = typename Vector<VECTOR_BYTES<T>>::Type;
#pragma unroll
  for (i32 i = 0; i < i32(sizeof values / sizeof(V)); i++) {
    // What is read once leaves the cache first, which keeps a reduction's partial results there.
    const V* source = reinterpret_cast<const V*>(address) + i;
    const V vector = READS_ONCE ? __ldcs(source) : __ldg(source);
    memcpy(values + i * sizeof(V) / sizeof(T), &vector, sizeof vector);
  }
}

template <class T, i32 N> DEVICE void store_vectors(char* address, T (&values)[N]) {
  using V = typename Vector<VECTOR_BYTES<T>>::Type;
  if constexpr (ANY_NAN) make_canonical(values);
#pragma unroll
  for (i32 i = 0; i < i32(sizeof values / sizeof(V)); i++) {
    V vector;
    memcpy(&vector, values + i * sizeof(V) / sizeof(T), sizeof vector);
    // The compiler would split a plain store, to share its parts with the path for odd strides.
    __stwb(reinterpret_cast<V*>(address) + i, vector);
  }
}

// Sorts alternating elements into their runs.
template <class T, i32 W, i32 L> DEVICE void separate(const T (&flat)[W * L], T (&tile)[W][L]) {
  if constexpr (sizeof(T) == 1) {
    // Three permutations make a word, where the compiler would shift and mask each byte.
    u32 words[W * L / 4];
    memcpy(words, flat, sizeof words);
    const auto pair = [&](i32 i) {
      return __byte_perm(words[i / 4], words[(i + W) / 4], i % 4 | (4 + (i + W) % 4) << 4);
    };
#pragma unroll
    for (i32 i = 0; i < W * L / 4; i++) {
      const i32 c = i % W, l = i / W * 4;
      const u32 word = __byte_perm(pair(l * W + c), pair((l + 2) * W + c), 0x5410);
      memcpy(&tile[c][l], &word, sizeof word);
    }
  } else {
#pragma unroll
    for (i32 i = 0; i < W * L; i++) tile[i % W][i / W] = flat[i];
  }
}

// W and L are 1 along an axis that the operand lacks. Elements that do not exist repeat others.
template <class T, i32 W, i32 L>
DEVICE void load(const Place& p, const Cursor& at, T (&tile)[W][L]) {
  if constexpr (L > 1) {
    // The last runs may be missing altogether, as where a reduction's axis is no power of two.
    bool are_whole = at.is_whole();
    if constexpr (!CHANNELS) {
      i32 counts = 0;
#pragma unroll
      for (i32 c = 0; c < W; c++) counts |= at.lanes[c];
      are_whole = counts == L;
    }
    if (are_whole && has_dense_runs<T>(p)) {
#pragma unroll
      for (i32 c = 0; c < W; c++) {
        load_vectors(p.address + (CHANNELS || at.lanes[c] ? c * p.run : 0), tile[c]);
      }
      return;
    }
    if (W > 1 && is_interleaved<T>(p, at)) {
      T flat[W * L];
      load_vectors(p.address, flat);
      separate(flat, tile);
      return;
    }
  }
#pragma unroll
  for (i32 c = 0; c < W; c++) {
    const char* address = p.address + (at.lanes[c] ? c * p.run : 0);
#pragma unroll
    for (i32 l = 0; l < L; l++) {
      tile[c][l] = *reinterpret_cast<const T*>(address);
      if (l + 1 < at.lanes[c]) address += p.lane;
    }
  }
}

template <class T, i32 W> DEVICE void store(const Place& p, const Cursor& at, T (&tile)[W][LANES]) {
  if (at.is_whole() && has_dense_runs<T>(p)) {
#pragma unroll
    for (i32 c = 0; c < W; c++) store_vectors(p.address + c * p.run, tile[c]);
  } else if (is_interleaved<T>(p, at)) {
    T flat[W * LANES];
#pragma unroll
    for (i32 i = 0; i < W * LANES; i++) flat[i] = tile[i % W][i / W];
    store_vectors(p.address, flat);
  } else {
#pragma unroll
    for (i32 i = 0; i < W * LANES; i++) {
      const i32 c = i / LANES, l = i % LANES;
      T* target = reinterpret_cast<T*>(p.address + c * p.run + l * p.lane);
      if (l < at.lanes[c]) *target = ANY_NAN ? canonical(tile[c][l]) : tile[c][l];
    }
  }
}

// An entry of a table in global memory. Callers pass 0 for what the tables do not vary along.
template <class T> DEVICE T lookup(const Place& p, i32 c, i32 l, u32 level) {
  using Bits = typename Vector<sizeof(T)>::Type;
  const Bits* table = reinterpret_cast<const Bits*>(p.address + c * p.run + l * p.lane);
  return bit_cast<T>(__ldg(table + level));
}

// Copies 256-entry tables to shared memory, where scattered reads are several times quicker.
template <class T, i32 W> DEVICE void stage(const Operand& operand, T (&tables)[W][256]) {
  const Place p = {reinterpret_cast<char*>(operand.address), 0, operand.run};
#pragma unroll
  for (i32 c = 0; c < W; c++) tables[c][threadIdx.x] = lookup<T>(p, c, 0, threadIdx.x);
}

// The entry of a staged table for lane `l` of a run of bytes. One dot product both picks the byte
// and scales it, and does so beside the integer units, which limit these kernels.
template <class T, class Byte, i32 L> DEVICE T entry(const T* table, const Byte (&run)[L], i32 l) {
  u32 offset;
  if constexpr (L == 1) {
    offset = bit_cast<u8>(run[0]) * sizeof(T);
  } else {
    u32 word;
    memcpy(&word, run + l / 4 * 4, sizeof word);
    offset = __dp4a(word, u32(sizeof(T)) << 8 * (l % 4), 0u);
  }
  return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(table) + offset);
}

// The tables of 65,536 entries, one after another. A block gets so much only from its launch.
#ifdef __CUDA_ARCH__
extern __shared__ uint4 large_tables[];
#else
static uint4 large_tables[LARGE_TABLE_BYTES / 16 + 1];
#endif

template <class T> DEVICE T* large_table(i32 offset) {
  return reinterpret_cast<T*>(large_tables + offset / 16);
}

template <class T> DEVICE void stage_large(const Operand& operand, i32 offset) {
  const uint4* table = reinterpret_cast<const uint4*>(operand.address) + threadIdx.x;
#pragma unroll
  for (i32 i = 0; i < i32(sizeof(T) << 16) / 16; i += THREADS) {
    large_table<uint4>(offset)[i + threadIdx.x] = __ldg(table + i);
  }
}
