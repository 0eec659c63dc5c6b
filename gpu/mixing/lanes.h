// What the stages of mixing add to TKV2's vector layer (tkv2/tile.h), and how they find their task.
//
// A task is the work of one warp on the GPU. Those of MIX_FIND_BASIS and MIX_PACK take a thread
// block, whose warps share loops out with EACH_WARP. On the CPU, one thread does any task.
#pragma once
#include "mixing/work.h"
#include "tkv2/tile.h"

#ifdef __CUDACC__

typedef uint16_t Real;  // an element of a matrix

// These take 32 consecutive numbers, one for each lane. `k` is the vector.
INLINE Floats load_reals(const Real* at, int k) { return from_f16(at[FIRST_OWN_LANE]); }
INLINE Floats load_floats(const float* at, int k) { return at[FIRST_OWN_LANE]; }
INLINE void store_reals(Real* at, int k, Floats x) { at[FIRST_OWN_LANE] = to_f16s(x, 0); }
INLINE void store_floats(float* at, int k, Floats x) { at[FIRST_OWN_LANE] = x; }
INLINE Uints lane_numbers(int k) { return FIRST_OWN_LANE; }

INLINE float of_lane(const Floats x[VECS], uint32_t l) { return __shfl_sync(ALL_LANES, x[0], l); }

INLINE float sum_lanes(const Floats x[VECS]) {
  float sum = x[0];
  UNROLL for (int distance = 16; distance; distance /= 2) sum +=
      __shfl_xor_sync(ALL_LANES, sum, distance);
  return sum;
}

INLINE void prefetch(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }
INLINE void prefetch_strip(const Real* at) { prefetch(at + 4 * FIRST_OWN_LANE); }

// Has a strip of 32 rows from `at` on brought near, a row for each lane, as far as `rows` go.
INLINE void prefetch_rows(const Real* at, int64_t stride, uint32_t rows) {
  if (FIRST_OWN_LANE < rows)
    asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%0 + 128];" ::"l"(
        at + FIRST_OWN_LANE * stride));
}

#define ROWS_AT_ONCE 8  // loaded before any is used, so that the loads overlap

// Has so many rows of a strip brought nearer still, half a row for each of the first lanes.
INLINE void prefetch_next_rows(const Real* at, int64_t stride) {
  const uint32_t row = FIRST_OWN_LANE / 2, column = FIRST_OWN_LANE % 2 * MIX_STRIP / 2;
  if (row < ROWS_AT_ONCE) prefetch(at + row * stride + column);
}

// Adds to a counter that all tasks share, once for the whole warp, and gives what it held.
INLINE uint32_t claim(uint32_t* counter, uint32_t amount) {
  uint32_t before = 0;
  ONE_LANE before = atomicAdd(counter, amount);
  return __shfl_sync(ALL_LANES, before, 0);
}

#define IN_LANE(l) if (FIRST_OWN_LANE == (l))  // runs a statement in one lane
#define EACH_WARP(i, first, end) \
  for (uint32_t i = (first) + warp_in_block(); i < (end); i += blockDim.x / 32)
INLINE void sync_warps() { __syncthreads(); }

#else

typedef float Real;

INLINE Floats load_floats(const float* at, int k) {
  Floats x;
  memcpy(&x, at + k * WIDTH, sizeof x);
  return x;
}

INLINE void store_floats(float* at, int k, Floats x) { memcpy(at + k * WIDTH, &x, sizeof x); }
INLINE Floats load_reals(const Real* at, int k) { return load_floats(at, k); }
INLINE void store_reals(Real* at, int k, Floats x) { store_floats(at, k, x); }

INLINE Uints lane_numbers(int k) {
  Uints numbers;
  for (int i = 0; i < WIDTH; i++) numbers[i] = k * WIDTH + i;
  return numbers;
}

INLINE float of_lane(const Floats x[VECS], uint32_t l) { return LANE(x, l); }

// Adds in the same order whatever the width of a vector, so that all paths give the same bits.
INLINE float sum_lanes(const Floats x[VECS]) {
  typedef float Four __attribute__((vector_size(16)));
  Four f[8];
  memcpy(f, x, sizeof f);
  const Four sum = ((f[0] + f[4]) + (f[2] + f[6])) + ((f[1] + f[5]) + (f[3] + f[7]));
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void prefetch_strip(const Real* at) {
  for (int column = 0; column < MIX_STRIP; column += 16) __builtin_prefetch(at + column);
}

INLINE void prefetch_rows(const Real* at, int64_t stride, uint32_t rows) {}
INLINE void prefetch_next_rows(const Real* at, int64_t stride) {}

INLINE uint32_t claim(uint32_t* counter, uint32_t amount) {
  return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

#define IN_LANE(l)
#define ROWS_AT_ONCE 1
#define EACH_WARP(i, first, end) for (uint32_t i = (first); i < (end); i++)
INLINE void sync_warps(void) {}

#endif

typedef struct {
  const MixLaunch* launch;
  const MixBlock* block;
  const MixLayer* layer;
  uint32_t block_number, unit;
} Task;

// Tasks are numbered by block, then by layer, and then by unit.
INLINE Task task_of(const MixLaunch* launch, uint32_t number) {
  const uint32_t plane = number / launch->units, block = plane / launch->layer_count;
  const Task task = {launch, launch->blocks + block, launch->layers + plane % launch->layer_count,
                     block, number % launch->units};
  return task;
}

INLINE uint32_t task_count(const MixLaunch* launch) {
  return launch->block_count * launch->layer_count * launch->units;
}

INLINE int is_basis(const MixLayer* layer) { return !layer->arrays[0].heads; }

// Counts the block's leading tokens that are at the first positions.
INLINE uint32_t sinks_of(const MixBlock* block) {
  return block->start < MIX_SINKS ? MIN((uint32_t)(MIX_SINKS - block->start), block->tokens) : 0;
}

// A basis has a reflector for every four tokens that it mixes.
INLINE uint32_t reflectors_of(const MixBlock* block) {
  return (block->tokens - sinks_of(block) + 3) / 4;
}

// Counts the rows that a matrix has for each block of the task's layer.
INLINE uint32_t height_of(const Task* task) {
  return is_basis(task->layer) ? MIX_REFLECTORS : task->launch->height;
}

// Finds a column of the first row of the task's block.
INLINE Real* first_row(const Task* task, MixMatrix matrix, uint32_t column) {
  return (Real*)matrix.data + task->block_number * matrix.block_stride + column;
}

// Marks the task's block. Tasks may do so at the same time, and all write the same word.
INLINE void mark_unfit(const Task* task) { ONE_LANE task->launch->unfit[task->block_number] = 1; }
