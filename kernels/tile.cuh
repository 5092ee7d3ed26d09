// How a thread finds, loads and stores its tile of a strided tensor.
//
// A tile is LANES elements along one axis by WIDTH along a short one, such as an image's channels,
// so that a change between CHW and HWC reads and writes whole vectors. The generated code before
// this file gives LANES, WIDTH, RANK and the structs; the code after it gives `evaluate`.
#pragma once

// The thread's position: its row of the batch, and its index along each other dimension.
struct Cursor {
  u64 row;
  u64 index[RANK];
  i32 lanes;  // how many of the tile's lanes exist
  i32 step;   // how far a reduction has advanced
};

DEVICE Cursor locate(const Tiles& args) {
  Cursor at;
  at.row = u64(blockIdx.x) * THREADS + threadIdx.x;
  at.step = 0;
  u64 tile = 0;
#pragma unroll
  for (i32 d = 0; d < RANK; d++) {
    at.index[d] = 0;
    if (args.extents[d] > 1) {
      const u64 rest = at.row / args.extents[d];
      at.index[d] = at.row - rest * args.extents[d];
      at.row = rest;
    }
    if (d == args.lane_dimension) tile = at.index[d];
  }
  const i64 left = at.row < args.rows ? args.length - i64(tile) * LANES : 0;
  at.lanes = i32(clamp<i64>(left, 0, LANES));
  return at;
}

struct Place {
  char* address;
  i64 lane, channel;  // strides in bytes
};

DEVICE Place place_in(const Operand& operand, const Cursor& at) {
  i64 offset = at.step * operand.step;
#pragma unroll
  for (i32 d = 0; d < RANK; d++) offset += i64(at.index[d]) * operand.strides[d];
  return {reinterpret_cast<char*>(operand.address + offset), operand.lane, operand.channel};
}

// A LISTED operand's rows each have their own memory, described in a table at its address.
template <bool LISTED> DEVICE Place place(const Operand& operand, const Cursor& at) {
  if (LISTED) return place_in(reinterpret_cast<const Operand*>(operand.address)[at.row], at);
  Place found = place_in(operand, at);
  found.address += i64(at.row) * operand.row;
  return found;
}

template <i32 BYTES> struct Vector;
template <> struct Vector<4> { using Type = u32; };
template <> struct Vector<8> { using Type = uint2; };
template <> struct Vector<16> { using Type = uint4; };
template <class T> constexpr i32 VECTOR_BYTES = sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16;

template <class T> DEVICE bool is_aligned(const char* address) {
  return reinterpret_cast<u64>(address) % VECTOR_BYTES<T> == 0;
}

template <bool STORE, class T, i32 N> DEVICE void move_vectors(char* address, T (&values)[N]) {
  using V = typename Vector<VECTOR_BYTES<T>>::Type;
  constexpr i32 EACH = sizeof(V) / sizeof(T);
#pragma unroll
  for (i32 i = 0; i < N / EACH; i++) {
    V vector;
    if constexpr (STORE) {
      memcpy(&vector, values + i * EACH, sizeof vector);
      reinterpret_cast<V*>(address)[i] = vector;
    } else {
      vector = __ldg(reinterpret_cast<const V*>(address) + i);
      memcpy(values + i * EACH, &vector, sizeof vector);
    }
  }
}

template <class T> DEVICE bool is_interleaved(const Place& p, i32 lanes) {
  return WIDTH > 1 && lanes == LANES && p.channel == sizeof(T) && p.lane == WIDTH * sizeof(T) &&
         is_aligned<T>(p.address);
}

// W and L are 1 along an axis that the operand lacks. Lanes past the end repeat the last one.
template <class T, i32 W, i32 L> DEVICE void load(const Place& p, i32 lanes, T (&tile)[W][L]) {
  if constexpr (W > 1 && L > 1) {
    if (is_interleaved<T>(p, lanes)) {
      T flat[W * L];
      move_vectors<false>(p.address, flat);
#pragma unroll
      for (i32 i = 0; i < W * L; i++) tile[i % W][i / W] = flat[i];
      return;
    }
  }
#pragma unroll
  for (i32 c = 0; c < W; c++) {
    char* address = p.address + c * p.channel;
    if constexpr (L > 1) {
      if (lanes == L && p.lane == sizeof(T) && is_aligned<T>(address)) {
        move_vectors<false>(address, tile[c]);
        continue;
      }
    }
#pragma unroll
    for (i32 l = 0; l < L; l++) {
      tile[c][l] = *reinterpret_cast<const T*>(address);
      if (l + 1 < lanes) address += p.lane;
    }
  }
}

template <class T> DEVICE void store(const Place& p, i32 lanes, T (&tile)[WIDTH][LANES]) {
  if (is_interleaved<T>(p, lanes)) {
    T flat[WIDTH * LANES];
#pragma unroll
    for (i32 i = 0; i < WIDTH * LANES; i++) flat[i] = tile[i % WIDTH][i / WIDTH];
    move_vectors<true>(p.address, flat);
    return;
  }
#pragma unroll
  for (i32 c = 0; c < WIDTH; c++) {
    char* address = p.address + c * p.channel;
    if (lanes == LANES && p.lane == sizeof(T) && is_aligned<T>(address)) {
      move_vectors<true>(address, tile[c]);
    } else {
#pragma unroll
      for (i32 l = 0; l < LANES; l++) {
        if (l < lanes) *reinterpret_cast<T*>(address + l * p.lane) = tile[c][l];
      }
    }
  }
}

// An entry of a 256-entry table. Callers pass 0 for an axis that the tables do not vary along.
template <class T> DEVICE T lookup(const Place& p, i32 channel, i32 lane, u8 level) {
  return reinterpret_cast<const T*>(p.address + channel * p.channel + lane * p.lane)[level];
}
