// Runs the threads of a block as fibers. Every compiled kernel calls this one optimised copy.
#include <stdio.h>
#include <ucontext.h>

#include "cuda.h"

ShimIndex threadIdx, blockIdx, gridDim;

namespace shim {
unsigned long long exchanged[MAX_THREADS][2];
unsigned turns[MAX_THREADS];
int vote, vote_result;

static State states[MAX_THREADS];
// The odd length keeps the stacks' tops from all falling into the same sets of the cache.
static char stacks[MAX_THREADS][STACK + 11 * 64];
static unsigned threads, started, made;
static bool backwards;
static void (*body)();

static unsigned in_order(unsigned i, unsigned count) { return backwards ? count - 1 - i : i; }

// swapcontext and setcontext make a system call, which would be most of the tests' time. So a
// fiber is made only once, and is idle between blocks.
#define SHIM_JUMP __attribute__((noipa)) static void
static void *parked[MAX_THREADS][5], *idle[MAX_THREADS][5], *home[5];
SHIM_JUMP resume(void** to) { __builtin_longjmp(to, 1); }
SHIM_JUMP hand_over(void** from, void** to) {
  if (!__builtin_setjmp(from)) resume(to);
}
SHIM_JUMP start(ucontext_t& fresh) {
  if (!__builtin_setjmp(home)) setcontext(&fresh);
}

void park(State state) {
  states[threadIdx.x] = state;
  hand_over(parked[threadIdx.x], home);
}

// A thread that ends without parking hands its fiber to the next one, which saves most switches.
static void fiber() {
  for (const unsigned number = made++;;) {
    body();
    states[threadIdx.x] = DONE;
    if (started == threads) hand_over(idle[number], home);
    else threadIdx.x = in_order(started++, threads);
  }
}

static void start_new_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[made], 0, sizeof stacks[made]};
  makecontext(&context, fiber, 0);
  start(context);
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
  memset(turns, 0, threads * sizeof *turns);
  started = 0;
  for (unsigned number = 0; started < threads; number++) {
    threadIdx.x = in_order(started++, threads);
    number < made ? hand_over(home, idle[number]) : start_new_fiber();
  }
  for (;;) {
    bool moved = false;
    for (unsigned warp = 0; warp < threads; warp += 32) moved |= release(warp, 32, AT_WARP);
    if (!moved && (moved = release(0, threads, AT_BLOCK))) vote_result = vote, vote = 0;
    if (!moved) break;
    for (unsigned i = 0; i < threads; i++) {
      threadIdx.x = in_order(i, threads);
      if (states[threadIdx.x] == READY) hand_over(home, parked[threadIdx.x]);
    }
  }
  for (unsigned t = 0; t < threads; t++) {
    if (states[t] != DONE) fputs("shim: threads wait at different barriers\n", stderr), abort();
  }
}

void run_grid(void (*kernel)(), unsigned blocks, unsigned block_threads, bool reverse) {
  body = kernel, threads = block_threads, backwards = reverse;
  gridDim.x = blocks;
  for (unsigned i = 0; i < blocks; i++) blockIdx.x = in_order(i, blocks), run_block();
}

// Each lane has some bytes of 16 x 32 weights and of four tiles of 8 x 32 samples, in the layout
// of mma.m16n8k32. It puts them in their places, waits for the warp, and takes its dot products.
void multiply(bool is_signed, const unsigned char (&a)[4][4], const unsigned char (&b)[4][2][4],
              int (&sums)[4][4]) {
  struct Operands { short weights[16][32], samples[4][8][32]; };
  static Operands shared[2][MAX_THREADS / 32];
  const unsigned group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  Operands& warp = shared[turns[threadIdx.x]++ % 2][threadIdx.x / 32];
  for (int word = 0; word < 4; word++) {
    short* const weights = warp.weights[group + word % 2 * 8] + word / 2 * 16 + member * 4;
    for (int i = 0; i < 4; i++) weights[i] = is_signed ? (signed char)a[word][i] : a[word][i];
  }
  for (int word = 0; word < 8; word++) {
    short* const samples = warp.samples[word / 2][group] + word % 2 * 16 + member * 4;
    for (int i = 0; i < 4; i++) samples[i] = b[word / 2][word % 2][i];
  }
  park(AT_WARP);
  for (int tile = 0; tile < 4; tile++) {
    for (int place = 0; place < 4; place++) {
      const short* const weights = warp.weights[group + place / 2 * 8];
      const short* const samples = warp.samples[tile][member * 2 + place % 2];
      int sum = 0;
#pragma GCC unroll 0  // so that it is vectorised
      for (int k = 0; k < 32; k++) sum += weights[k] * samples[k];
      sums[tile][place] = unsigned(sums[tile][place]) + sum;
    }
  }
}
}  // namespace shim
