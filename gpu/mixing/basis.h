// MIX_BUILD_BASIS: turns a block's `integers` into what mixes its tokens.
//
// The basis is a product of Householder reflections, Q = H[0] H[1] ..., so it is orthogonal
// whatever the integers are, and depends on them smoothly. Mixed rows are Q' times the tokens'
// rows.
//
// On the GPU, `target` gets Q' itself, as [height][height]. The CPU needs half the multiplications
// with Q = I - Y' V. There `target` gets V and then Y, each as [MIX_REFLECTORS][MIX_BLOCK].
// MIX_BUILD_FACTORS gives a GPU those two as well. The reference is `basis_of` in
// tests/support/mixing_reference.py.
#pragma once
#include "mixing/lanes.h"

#define MAX_WEIGHT_CODE \
  8  // a token's weight is 2^(code / 2), with a code within plus or minus this
#define TOKEN_GROUPS (MIX_BLOCK / LANES)
#define EACH_GROUP_VEC(g, k) UNROLL_ON_GPU for (int g = 0; g < TOKEN_GROUPS; g++) EACH_VEC(k)

// A number for each token of a block.
typedef struct {
  Floats at[TOKEN_GROUPS][VECS];
} Column;

INLINE Column load_column(const float* at) {
  Column x;
  EACH_GROUP_VEC(g, k) x.at[g][k] = load_floats(at + LANES * g, k);
  return x;
}

INLINE void store_column(float* at, const Column* x) {
  EACH_GROUP_VEC(g, k) store_floats(at + LANES * g, k, x->at[g][k]);
}

INLINE float dot(const Column* a, const Column* b) {
  Floats sums[VECS];
  EACH_VEC(k) sums[k] = splat_float(0);
  EACH_GROUP_VEC(g, k) sums[k] = fmadd(a->at[g][k], b->at[g][k], sums[k]);
  return sum_lanes(sums);
}

// Takes v (v . x) from x. That projects if v has a length of 1, and reflects if it has sqrt(2).
INLINE void remove_along(Column* x, const Column* v) {
  const Floats factor = splat_float(-dot(x, v));
  EACH_GROUP_VEC(g, k) x->at[g][k] = fmadd(v->at[g][k], factor, x->at[g][k]);
}

// Sets the numbers outside tokens [first, end) to 0.
INLINE void keep_tokens(Column* x, uint32_t first, uint32_t end) {
  EACH_GROUP_VEC(g, k) {
    const Mask inside = less_than(lane_numbers(k) + (LANES * g - first), splat(end - first));
    x->at[g][k] = as_floats(where(inside, as_uints(x->at[g][k]), splat(0)));
  }
}

// Gives x this length, unless it is 0 or not finite: then x becomes 0.
INLINE void set_length(Column* x, float length) {
  const float square = dot(x, x);
  const int is_usable = square > 1e-30f && square < 1e30f;
  const float factor = is_usable ? length / sqrtf(square) : 0;
  EACH_GROUP_VEC(g, k) x->at[g][k] = is_usable ? x->at[g][k] * factor : splat_float(0);
}

INLINE Column unit_column(uint32_t token) {
  Column x;
  EACH_GROUP_VEC(g, k) x.at[g][k] = splat_float(1);
  keep_tokens(&x, token, token + 1);
  return x;
}

// Turns a direction into the reflector that maps token `pivot` onto it, or onto its opposite. Of
// the two, it takes the one that subtracts no nearly equal numbers. No direction gives no
// reflector.
INLINE void make_reflector(Column* x, uint32_t pivot, uint32_t tokens) {
  keep_tokens(x, pivot, tokens);
  const Column unit = unit_column(pivot);
  const float length = sqrtf(dot(x, x));
  const Floats added = splat_float(dot(x, &unit) < 0 ? -length : length);
  EACH_GROUP_VEC(g, k) x->at[g][k] = fmadd(unit.at[g][k], added, x->at[g][k]);
  set_length(x, 1.41421356f);
}

// Gives the weights for these codes.
INLINE Column weights_of(const Column* codes) {
  Column x;
  EACH_GROUP_VEC(g, k) {
    const Uints code = round_even(clamp(codes->at[g][k], MAX_WEIGHT_CODE)) + 2 * 127;
    x.at[g][k] = as_floats(code >> 1 << 23 | (code & 1) * (bits_of(1.41421356f) - bits_of(1)));
  }
  return x;
}

// Fills `reflectors`, which is [MIX_REFLECTORS][MIX_BLOCK], from the stored integers. The first
// follows from the weights, so that the first mixed row is the tokens' weighted mean.
INLINE void load_reflectors(const Task* task, float* reflectors) {
  const MixLaunch* launch = task->launch;
  const Real* stored = first_row(task, launch->integers, 0);
  EACH_WARP(j, 0, MAX(reflectors_of(task->block), 1)) {
    Column x;
    EACH_GROUP_VEC(g, k)
    x.at[g][k] = load_reals(stored + j * launch->integers.stride + LANES * g, k) * (float)MIX_UNIT;
    if (!j) x = weights_of(&x);
    if (!j && !task->unit) store_column(launch->weights + task->block_number * MIX_BLOCK, &x);
    make_reflector(&x, sinks_of(task->block) + j, task->block->tokens);
    store_column(reflectors + j * MIX_BLOCK, &x);
  }
  sync_warps();
}

// Multiplies x by H[0] ... H[count - 1].
INLINE void reflect(Column* x, const float* reflectors, uint32_t count) {
  NO_UNROLL while (count--) {
    const Column v = load_column(reflectors + count * MIX_BLOCK);
    remove_along(x, &v);
  }
}

#ifdef __CUDACC__

// A thread block is one task, and each of its warps makes a row.
INLINE void build_basis(const Task* task, float* reflectors) {
  load_reflectors(task, reflectors);
  const MixLaunch* launch = task->launch;
  const uint32_t row = task->unit * (blockDim.x / 32) + warp_in_block(), height = launch->height;
  if (row >= height) return;
  Column x = unit_column(row);
  // Reflectors whose pivot lies beyond the row leave it alone.
  const uint32_t sinks = sinks_of(task->block);
  reflect(&x, reflectors, MIN(reflectors_of(task->block), MAX(row + 1, sinks) - sinks));
  Real* out = (Real*)launch->target.data + ((uint64_t)task->block_number * height + row) * height;
  EACH_GROUP_VEC(g, k)
  if (LANES * g + FIRST_OWN_LANE < height) store_reals(out + LANES * g, k, x.at[g][k]);
}

// The tensor cores take a matrix as squares of 16 by 16, or "fragments", with 16 bytes for each
// lane.
#define FRAGMENTS (MIX_REFLECTORS * MIX_BLOCK / 256)  // of V, or of Y

// Finds an element of a matrix whose fragments are stored row by row.
INLINE uint32_t in_fragments(uint32_t row, uint32_t column, uint32_t columns) {
  const uint32_t fragment = row / 16 * (columns / 16) + column / 16;
  const uint32_t lane = row % 8 * 4 + column % 8 / 2, word = row % 16 / 8 + column % 16 / 8 * 2;
  return 256 * fragment + 8 * lane + 2 * word + column % 2;
}

INLINE Real* factors_in(MixMatrix bases, uint32_t block) {
  return (Real*)bases.data + (uint64_t)block * 2 * MIX_REFLECTORS * MIX_BLOCK;
}

// Writes V and then -Y' as fragments. A thread block is one task, and a warp takes a reflector.
INLINE void build_factors(const Task* task, float* reflectors) {
  load_reflectors(task, reflectors);
  const uint32_t j = task->unit * (blockDim.x / 32) + warp_in_block();
  Column v = unit_column(MIX_BLOCK);  // zeros
  if (j < reflectors_of(task->block)) v = load_column(reflectors + j * MIX_BLOCK);
  Column y = v;
  reflect(&y, reflectors, MIN(j, reflectors_of(task->block)));
  Real* out = factors_in(task->launch->target, task->block_number);
  EACH_GROUP_VEC(g, k) {
    const uint32_t token = LANES * g + FIRST_OWN_LANE;
    out[in_fragments(j, token, MIX_BLOCK)] = to_f16s(v.at[g][k], 0);
    out[256 * FRAGMENTS + in_fragments(token, j, MIX_REFLECTORS)] = to_f16s(-y.at[g][k], 0);
  }
}

#else

INLINE float* reflectors_in(MixMatrix bases, uint32_t block) {
  return (float*)bases.data + (size_t)block * 2 * MIX_REFLECTORS * MIX_BLOCK;
}

// Row j of Y is H[0] ... H[j - 1] times row j of V.
INLINE void build_basis(const Task* task) {
  float* v = reflectors_in(task->launch->target, task->block_number);
  load_reflectors(task, v);
  for (uint32_t j = 0; j < reflectors_of(task->block); j++) {
    Column y = load_column(v + j * MIX_BLOCK);
    reflect(&y, v, j);
    store_column(v + (MIX_REFLECTORS + j) * MIX_BLOCK, &y);
  }
}

#endif
