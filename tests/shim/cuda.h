// Lets g++ run the CUDA kernels unchanged. Each CUDA thread is a fiber; blocks run one at a time,
// so `__shared__` is static; a barrier or a shuffle parks the fiber until the others arrive.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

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
static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace shim {
constexpr unsigned MAX_THREADS = 512, STACK = 1 << 17;
enum State { READY, AT_WARP, AT_BLOCK, DONE };
static ucontext_t scheduler;
static State states[MAX_THREADS];
static char stacks[MAX_THREADS][STACK];
static unsigned long long exchanged[MAX_THREADS][2];
static unsigned turns[MAX_THREADS], threads, started;
static int vote, vote_result;
static bool backwards;
static void (*body)();

static unsigned in_order(unsigned i, unsigned count) { return backwards ? count - 1 - i : i; }

// swapcontext makes a system call, which would be most of the tests' time. AddressSanitizer
// must not see these jumps, since it knows of one stack only.
#define SHIM_JUMP __attribute__((noinline, no_sanitize_address)) static void
static void *fibers[MAX_THREADS][5], *home[5];
SHIM_JUMP resume(void** to) { __builtin_longjmp(to, 1); }
SHIM_JUMP hand_over(void** from, void** to) {
  if (!__builtin_setjmp(from)) resume(to);
}
SHIM_JUMP start(ucontext_t& fresh) {
  if (!__builtin_setjmp(home)) setcontext(&fresh);
}

static void park(State state) {
  states[threadIdx.x] = state;
  hand_over(fibers[threadIdx.x], home);
}

// A thread that ends without parking hands its fiber to the next one, which saves most switches.
static void fiber() {
  for (;;) {
    body();
    if (started == threads) park(DONE);
    states[threadIdx.x] = DONE;
    threadIdx.x = in_order(started++, threads);
  }
}

static bool release(unsigned first, unsigned count, State at) {
  bool any = false;
  for (unsigned t = first; t < first + count; t++) {
    if (states[t] != at && states[t] != DONE) return false;
    any |= states[t] == at;
  }
  for (unsigned t = first; t < first + count; t++) if (states[t] == at) states[t] = READY;
  return any;
}

static void run_block() {
  static ucontext_t fresh[MAX_THREADS];
  memset(turns, 0, sizeof turns);
  for (started = 0; started < threads;) {
    ucontext_t& context = fresh[started];
    if (!context.uc_link) getcontext(&context);
    context.uc_stack = {stacks[started], 0, STACK};
    context.uc_link = &scheduler;
    makecontext(&context, fiber, 0);
    threadIdx.x = in_order(started++, threads);
    start(context);
  }
  for (;;) {
    bool moved = false;
    for (unsigned warp = 0; warp < threads; warp += 32) moved |= release(warp, 32, AT_WARP);
    if (!moved && (moved = release(0, threads, AT_BLOCK))) vote_result = vote, vote = 0;
    if (!moved) break;
    for (unsigned i = 0; i < threads; i++) {
      threadIdx.x = in_order(i, threads);
      if (states[threadIdx.x] == READY) hand_over(home, fibers[threadIdx.x]);
    }
  }
  for (unsigned t = 0; t < threads; t++) {
    if (states[t] != DONE) fputs("shim: threads wait at different barriers\n", stderr), abort();
  }
}

template <class T> T shuffle(T value, int offset) {
  const unsigned t = threadIdx.x, turn = turns[t]++ % 2, lane = t % 32 + offset;
  memcpy(&exchanged[t][turn], &value, sizeof value);
  park(AT_WARP);
  if (lane < 32) memcpy(&value, &exchanged[t + offset][turn], sizeof value);
  return value;
}

template <class Args> void launch(void (*kernel)(Args), const void* bytes, unsigned blocks) {
  static Args args;
  static void (*current)(Args);
  memcpy(&args, bytes, sizeof args);
  current = kernel;
  gridDim.x = blocks;
  body = [] { current(args); };
  for (unsigned i = 0; i < blocks; i++) blockIdx.x = in_order(i, blocks), run_block();
}
}  // namespace shim

#define SHIM_EXPORT(kernel)                                                                        \
  extern "C" void run_##kernel(const void* args, unsigned blocks, unsigned threads, bool reverse) { \
    shim::threads = threads, shim::backwards = reverse;                                            \
    shim::launch(kernel, args, blocks);                                                            \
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

// Stands for the tensor cores in kernels/resize/bands.cuh, with the operand layout of mma.m16n8k32.
template <bool SIGNED> void multiply(uint4 a, const uint2 (&b)[4], int (&sums)[4][4]) {
  struct Operands { unsigned char a[4][4], b[4][2][4]; };
  static Operands shared[2][shim::MAX_THREADS];
  const unsigned lane = threadIdx.x % 32;
  Operands* warp = shared[shim::turns[threadIdx.x]++ % 2] + threadIdx.x - lane;
  memcpy(warp[lane].a, &a, sizeof a), memcpy(warp[lane].b, b, sizeof b);
  shim::park(shim::AT_WARP);
  for (int t = 0; t < 4; t++) {
    for (int i = 0; i < 16; i++) {
      const int word = i / 4, byte = warp[lane / 4 * 4 + t].a[word][i % 4];
      const int weight = SIGNED ? (signed char)byte : byte;
      for (int j = 0; weight && j < 8; j++) {
        const int sample = warp[(lane % 4 * 2 + j % 2) * 4 + t].b[j / 2][word / 2][i % 4];
        sums[j / 2][word % 2 * 2 + j % 2] += weight * sample;
      }
    }
  }
}
