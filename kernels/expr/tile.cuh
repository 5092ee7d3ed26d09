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
  i32 step;          // how far a reduction has advanced

  DEVICE bool is_whole() const { return lanes[WIDTH - 1] == LANES; }
};

DEVICE Cursor locate(const Tiles& args) {
  Cursor at;
  at.row = u64(blockIdx.x) * THREADS + threadIdx.x;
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
  // The lanes' dimension is the first or the second. Indexing by it would put `at` in slow memory.
  const u32 tile = at.index[0] + (args.lanes_second ? at.index[RANK > 1] - at.index[0] : 0);
  const i64 left = at.row < args.rows ? args.length - i64(tile) * LANES : 0;
  const bool is_whole = left >= (WIDTH - 1) * args.spread + LANES;
#pragma unroll
  for (i32 c = 0; c < WIDTH; c++) at.lanes[c] = LANES;
  if (!is_whole) {
#pragma unroll
    for (i32 c = 0; c < WIDTH; c++) at.lanes[c] = clamp<i64>(left - c * args.spread, 0, LANES);
  }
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

// Whether each run is whole vectors.
template <class T> DEVICE bool has_dense_runs(const Place& p, const Cursor& at) {
  const u32 skew = u32(reinterpret_cast<u64>(p.address) | p.run) % VECTOR_BYTES<T>;
  return at.is_whole() && p.lane == sizeof(T) && skew == 0;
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
    const V vector = __ldg(reinterpret_cast<const V*>(address) + i);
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
    reinterpret_cast<V*>(address)[i] = vector;
  }
}

// W and L are 1 along an axis that the operand lacks. Elements that do not exist repeat others.
template <class T, i32 W, i32 L>
DEVICE void load(const Place& p, const Cursor& at, T (&tile)[W][L]) {
  if constexpr (L > 1) {
    if (has_dense_runs<T>(p, at)) {
#pragma unroll
      for (i32 c = 0; c < W; c++) load_vectors(p.address + c * p.run, tile[c]);
      return;
    }
    if (W > 1 && is_interleaved<T>(p, at)) {
      T flat[W * L];
      load_vectors(p.address, flat);
#pragma unroll
      for (i32 i = 0; i < W * L; i++) tile[i % W][i / W] = flat[i];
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
  if (has_dense_runs<T>(p, at)) {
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

// Copies 256-entry tables to shared memory, where scattered reads are several times quicker.
template <class T, i32 W> DEVICE void stage(const Operand& operand, T (&tables)[W][256]) {
  static_assert(THREADS == 256);
#pragma unroll
  for (i32 c = 0; c < W; c++) {
    const T* table = reinterpret_cast<const T*>(operand.address + c * operand.run);
    tables[c][threadIdx.x] = table[threadIdx.x];
  }
}

// An entry of a table in global memory. Callers pass 0 for what the tables do not vary along.
template <class T> DEVICE T lookup(const Place& p, i32 c, i32 l, u8 level) {
  using Bits = typename Vector<sizeof(T)>::Type;
  const Bits* table = reinterpret_cast<const Bits*>(p.address + c * p.run + l * p.lane);
  return bit_cast<T>(__ldg(table + level));
}
