// Lets g++ run the CUDA kernels unchanged. Each CUDA thread is a fiber; blocks run one at a time,
// so `__shared__` is static; a barrier or a shuffle parks the fiber until the others arrive.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define __device__
#define __constant__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct ShimIndex { unsigned x; };
extern ShimIndex threadIdx, blockIdx, gridDim;

namespace shim {
constexpr unsigned MAX_THREADS = 1024, STACK = 1 << 17;
enum State { READY, AT_WARP, AT_BLOCK, DONE };

// These are in fibers.cpp.
extern unsigned long long exchanged[MAX_THREADS][2];
extern unsigned turns[MAX_THREADS];
extern int vote, vote_result;
void park(State state);
void run_grid(void (*kernel)(), unsigned blocks, unsigned threads, bool reverse);
void multiply(bool is_signed, const unsigned char (&a)[4][4], const unsigned char (&b)[4][2][4],
              int (&sums)[4][4]);

template <class T> T shuffle(T value, int offset) {
  const unsigned t = threadIdx.x, turn = turns[t]++ % 2, lane = t % 32 + offset;
  memcpy(&exchanged[t][turn], &value, sizeof value);
  park(AT_WARP);
  if (lane < 32) memcpy(&value, &exchanged[t + offset][turn], sizeof value);
  return value;
}

template <class Args>
void launch(void (*kernel)(Args), const void* bytes, unsigned blocks, unsigned threads, bool reverse) {
  static Args args;
  static void (*current)(Args);
  memcpy(&args, bytes, sizeof args);
  current = kernel;
  run_grid([] { current(args); }, blocks, threads, reverse);
}
}  // namespace shim

#define SHIM_EXPORT(kernel)                                                                        \
  extern "C" void run_##kernel(const void* args, unsigned blocks, unsigned threads, bool reverse) { \
    shim::launch(kernel, args, blocks, threads, reverse);                                          \
  }

inline void __syncthreads() { shim::park(shim::AT_BLOCK); }
inline void __syncwarp() { shim::park(shim::AT_WARP); }
inline void __threadfence_block() {}
inline int __syncthreads_or(int x) { return shim::vote |= !!x, __syncthreads(), shim::vote_result; }
template <class T> T __shfl_sync(unsigned, T x, int lane) {
  return shim::shuffle(x, lane - int(threadIdx.x % 32));
}
template <class T> T __shfl_up_sync(unsigned, T x, int by) { return shim::shuffle(x, -by); }
template <class T> T __shfl_down_sync(unsigned, T x, int by) { return shim::shuffle(x, by); }
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> void __stwb(T* address, T value) { *address = value; }
template <class T, class U> T atomicAdd(T* at, U x) { T old = *at; *at += x; return old; }
template <class T, class U> T atomicMin(T* at, U x) { T old = *at; if (T(x) < old) *at = x; return old; }
template <class T, class U> T atomicMax(T* at, U x) { T old = *at; if (T(x) > old) *at = x; return old; }
template <class T, class U> T atomicOr(T* at, U x) { T old = *at; *at |= x; return old; }
inline int __ffsll(unsigned long long x) { return __builtin_ffsll(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int i = 0; i < 32; i++) reversed |= (x >> i & 1) << (31 - i);
  return reversed;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned long long joined(unsigned low, unsigned high) { return (high + 0ull) << 32 | low; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return joined(low, high) << by % 32 >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return joined(low, high) >> by % 32; }
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) { return joined(low, high) >> (by < 32 ? by : 32); }

// This is right where a double holds the exact result, as it does in kernels/webp/.
inline float __fmaf_rz(float a, float b, float c) {
  const double exact = double(a) * b + c;
  unsigned long long bits;
  memcpy(&bits, &exact, sizeof bits);
  bits &= ~0ull << 29;
  double cut;
  memcpy(&cut, &bits, sizeof cut);
  return cut;
}

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
  return sum;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned word = 0;
  for (int i = 0; i < 4; i++) word |= (joined(low, high) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return word;
}

// Stands for the tensor cores in kernels/resize/bands.cuh.
template <bool SIGNED> void multiply(uint4 a, const uint2 (&b)[4], int (&sums)[4][4]) {
  shim::multiply(SIGNED, (const unsigned char(&)[4][4])a, (const unsigned char(&)[4][2][4])b, sums);
}
