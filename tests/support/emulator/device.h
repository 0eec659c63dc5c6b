// This is just enough of CUDA, and of gpu/attention/ptx.cuh, to run the attention kernels on a CPU.
//
// Threads are fibres. A warp runs as far ahead of the others as barriers allow, cp.async copies
// land as late as they may, and shared memory starts as NaN, so that missing waits show.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <utility>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define SHARED_BYTES(name) uint8_t* const name = shared_memory

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim;
static uint8_t* shared_memory;

enum State { NEW, AT_WARP, AT_BLOCK, FINISHED };
struct AsyncCopy {
  void* to;
  const void* from;
  int group;
};
static struct Fibre {
  State state;
  jmp_buf jump;
  std::vector<AsyncCopy> copies;
  int groups, exchanges;
  alignas(16) char stack[1 << 16];
} fibres[256];
static jmp_buf scheduler;
#define SELF fibres[threadIdx.x]

static __attribute__((noinline)) void pause(State state) {
  SELF.state = state;
  if (!_setjmp(SELF.jump)) _longjmp(scheduler, 1);
}
static void __syncthreads() { pause(AT_BLOCK); }

// Waits for the whole warp, and returns the value that each of its lanes passed.
template <class T>
static const T* exchange(T mine) {
  static T values[8][2][32];
  T* all = values[threadIdx.x / 32][SELF.exchanges++ % 2];
  all[threadIdx.x % 32] = mine;
  pause(AT_WARP);
  return all;
}
template <class T>
static T __shfl_sync(unsigned, T x, int lane) {
  return exchange(x)[lane];
}
template <class T>
static T __shfl_xor_sync(unsigned, T x, int distance) {
  return exchange(x)[threadIdx.x % 32 ^ distance];
}
static uint32_t __ballot_sync(unsigned, bool vote) {
  const bool* votes = exchange(vote);
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= (uint32_t)votes[lane] << lane;
  return bits;
}
static int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
static float __fdividef(float a, float b) { return a / b; }
static void atomicOr(uint32_t* word, uint32_t bits) { *word |= bits; }
static uint32_t __byte_perm(uint32_t a, uint32_t b, uint32_t choice) {
  uint32_t word = 0;
  for (int i = 0; i < 4; i++)
    word |= (((uint64_t)b << 32 | a) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return word;
}

// These are the plain twins of the instructions in ptx.cuh.
static float from_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
static uint16_t to_half(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }
static uint16_t to_bfloat(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static uint32_t to_half2(float low, float high) {
  return to_half(low) | (uint32_t)to_half(high) << 16;
}
static uint32_t splat_half2(uint16_t half) { return half * 0x10001u; }
static uint32_t fma_half2(uint32_t a, uint32_t b, uint32_t c) {
  return to_half2(from_half(a) * from_half(b) + from_half(c),
                  from_half(a >> 16) * from_half(b >> 16) + from_half(c >> 16));
}
static uint32_t sub_half2(uint32_t a, uint32_t b) {
  return fma_half2(b, splat_half2(to_half(-1)), a);
}
static uint32_t mul_half2(uint32_t a, uint32_t b) { return fma_half2(a, b, 0); }
static uint32_t and_or(uint32_t word, uint32_t mask, uint32_t fill) { return word & mask | fill; }
static float fast_exp2(float exponent) { return exp2f(exponent); }

static __attribute__((noinline)) void mma_m16n8k16(float (&c)[4], uint4 a, uint32_t b0,
                                                   uint32_t b1) {
  struct Operands {
    float rows[2][4], column[4];
  } mine;
  for (int i = 0; i < 4; i++) {
    mine.rows[0][i] = from_half((i < 2 ? a.x : a.z) >> 16 * (i % 2));
    mine.rows[1][i] = from_half((i < 2 ? a.y : a.w) >> 16 * (i % 2));
    mine.column[i] = from_half((i < 2 ? b0 : b1) >> 16 * (i % 2));
  }
  const Operands* all = exchange(mine);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int k = 0; k < 16; k++) {
    for (int i = 0; i < 4; i++) {
      c[i] +=
          all[4 * g + k / 4].rows[i / 2][k % 4] * all[4 * (2 * t + i % 2) + k / 4].column[k % 4];
    }
  }
}

static void cp_async_16(void* to, const void* from) {
  memset(to, 0xff, 16);
  SELF.copies.push_back({to, from, SELF.groups});
}
static void cp_async_commit() { SELF.groups++; }
template <int PENDING>
static void cp_async_wait() {
  std::erase_if(SELF.copies, [](AsyncCopy f) {
    return f.group < SELF.groups - PENDING && (*(uint4*)f.to = *(const uint4*)f.from, true);
  });
}

static void (*thread_body)();

static __attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (SELF.state != NEW) _longjmp(SELF.jump, 1);
  static ucontext_t start;
  if (!start.uc_stack.ss_sp) getcontext(&start);
  start.uc_stack = {SELF.stack, 0, sizeof SELF.stack};
  makecontext(&start, thread_body, 0);
  setcontext(&start);
}

// Runs one thread block. Returns false if a warp's lanes diverge at an exchange or a barrier.
static bool run_block() {
  for (unsigned i = 0; i < blockDim.x; i++) {
    fibres[i].state = NEW, fibres[i].groups = fibres[i].exchanges = 0, fibres[i].copies.clear();
  }
  for (bool busy = true; std::exchange(busy, false);) {
    for (Fibre* warp = fibres; warp < fibres + blockDim.x; warp += 32) {
      if (warp->state == FINISHED) continue;
      do {
        for (int lane = 0; lane < 32; lane++) resume(warp - fibres + lane);
        for (int lane = 0; lane < 32; lane++) {
          if (warp[lane].state != warp->state) return false;
        }
      } while (warp->state == AT_WARP);
      busy |= warp->state == AT_BLOCK;
    }
  }
  return true;
}

template <class... Parameters>
static bool run_grid(void (*function)(Parameters...), int blocks, int threads, uint8_t* shared,
                     int bytes, void** addresses) {
  static void (*kernel)(Parameters...);
  static void** given;
  kernel = function, given = addresses, blockDim.x = threads, shared_memory = shared;
  thread_body = [] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      kernel(*(Parameters*)given[I]...);
    }(std::index_sequence_for<Parameters...>());
    pause(FINISHED);
  };
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(shared, 0xff, bytes);
    if (!run_block()) return false;
  }
  return true;
}

#define ENTRY(kernel)                                                               \
  extern "C" bool run_##kernel(int blocks, int threads, uint8_t* shared, int bytes, \
                               void** addresses) {                                  \
    return run_grid(kernel, blocks, threads, shared, bytes, addresses);             \
  }
