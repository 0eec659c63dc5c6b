// MIX_FIND_BASIS: chooses a block's weights and reflectors, and writes them to `integers`.
//
// `source` is the Gram matrix of the tokens' rows in a few layers, as [height][height]. Its leading
// eigenvectors would decorrelate the tokens best. A few subspace iterations come within 0.2% of the
// size that those give. Each reflector is rounded before the next is derived, so the later ones
// make up for it. None of this binds a decoder.
//
// If the launch has `weights`, they hold each token's wanted code on entry, not yet rounded.
#pragma once
#include "mixing/basis.h"

#define SUBSPACE_ITERATIONS 4
// Sinks get a step four times finer. A profile's is twice as fine, since more gains too little.
#define SINK_WEIGHT_CODE(launch) ((launch)->step ? 2.0f : 4.0f)
#define GROUPS_AT_ONCE (TOKEN_GROUPS / VECS)  // whose sums stay in eight registers
#define START_STRIDE 97  // a prime; the search starts from tokens this far apart

// How long a reflector's direction is before it is rounded. An error in it leaks the energy of its
// row into the others, so the first ones are stored more finely. This fits the sizes on SmolLM2.
INLINE float resolution_of(uint32_t reflector) { return 40 + 640 / (float)(reflector + 5); }

typedef struct {
  float columns[MIX_REFLECTORS][MIX_BLOCK];
  float weights[MIX_BLOCK];
} BasisScratch;

INLINE void store_integers(const Task* task, uint32_t row, const Column* x) {
  Real* out = first_row(task, task->launch->integers, 0) + row * task->launch->integers.stride;
  EACH_GROUP_VEC(g, k) store_reals(out + LANES * g, k, x->at[g][k] * (1.0f / MIX_UNIT));
}

INLINE void round_column(Column* x, float limit) {
  EACH_GROUP_VEC(g, k) x->at[g][k] = to_floats(round_even(clamp(x->at[g][k], limit)));
}

// Stores the weights' codes, and gives the weights of the tokens that are mixed.
INLINE Column choose_weights(const Task* task) {
  const MixLaunch* launch = task->launch;
  Column codes, sinks;
  EACH_GROUP_VEC(g, k)
  codes.at[g][k] = splat_float(0), sinks.at[g][k] = splat_float(SINK_WEIGHT_CODE(launch));
  if (launch->weights) codes = load_column(launch->weights + task->block_number * MIX_BLOCK);
  keep_tokens(&codes, sinks_of(task->block), task->block->tokens);
  keep_tokens(&sinks, 0, sinks_of(task->block));
  EACH_GROUP_VEC(g, k) codes.at[g][k] += sinks.at[g][k];
  round_column(&codes, MAX_WEIGHT_CODE);
  store_integers(task, 0, &codes);
  Column weights = weights_of(&codes);
  keep_tokens(&weights, sinks_of(task->block), task->block->tokens);
  return weights;
}

// Multiplies column j by the Gram matrix of the weighted rows.
INLINE void multiply_by_gram(const Task* task, BasisScratch* scratch, uint32_t j) {
  const MixLaunch* launch = task->launch;
  const Real* gram = first_row(task, launch->source, 0);
  const Column weights = load_column(scratch->weights);
  Column x = load_column(scratch->columns[j]);
  EACH_GROUP_VEC(g, k) x.at[g][k] *= weights.at[g][k];
  store_column(scratch->columns[j], &x);
  sync_lanes();
  UNROLL_ON_GPU for (uint32_t first = 0; first < TOKEN_GROUPS; first += GROUPS_AT_ONCE) {
    Floats sums[GROUPS_AT_ONCE][VECS];
    UNROLL for (int g = 0; g < GROUPS_AT_ONCE; g++) EACH_VEC(k) sums[g][k] = splat_float(0);
    PARTLY_UNROLL for (uint32_t t = 0; t < task->block->tokens; t++) {
      const Floats factor = splat_float(scratch->columns[j][t]);
      const Real* row = gram + t * launch->source.stride + LANES * first;
      UNROLL for (int g = 0; g < GROUPS_AT_ONCE; g++) EACH_VEC(k) sums[g][k] =
          fmadd(load_reals(row + LANES * g, k), factor, sums[g][k]);
    }
    UNROLL for (int g = 0; g < GROUPS_AT_ONCE; g++) EACH_VEC(k) x.at[first + g][k] = sums[g][k];
  }
  keep_tokens(&x, sinks_of(task->block), task->block->tokens);
  EACH_GROUP_VEC(g, k) x.at[g][k] *= weights.at[g][k];
  sync_lanes();
  store_column(scratch->columns[j], &x);
}

// Takes v from the columns after j, as `remove_along` does. All warps must call it.
INLINE void remove_from_later(BasisScratch* scratch, const Column* v, uint32_t j, uint32_t count) {
  EACH_WARP(later, j + 1, count) {
    Column x = load_column(scratch->columns[later]);
    remove_along(&x, v);
    store_column(scratch->columns[later], &x);
  }
  sync_warps();
}

// Makes the columns orthonormal, by the modified Gram-Schmidt process.
INLINE void orthonormalise(BasisScratch* scratch, uint32_t count) {
  NO_UNROLL for (uint32_t j = 0; j < count; j++) {
    Column v = load_column(scratch->columns[j]);
    set_length(&v, 1);
    remove_from_later(scratch, &v, j, count);
    EACH_WARP(once, 0, 1) store_column(scratch->columns[j], &v);
  }
  sync_warps();
}

// The rows of `source` must have MIX_BLOCK columns.
INLINE void find_basis(const Task* task, BasisScratch* scratch) {
  const uint32_t sinks = sinks_of(task->block), tokens = task->block->tokens;
  const uint32_t count = MIN(reflectors_of(task->block), task->launch->reflectors);
  EACH_WARP(j, 0, MIX_REFLECTORS) {
    // No count of tokens but 97 and 194 shares a factor with the stride.
    const uint32_t mixed = MAX(tokens - sinks, 1), stride = mixed % START_STRIDE ? START_STRIDE : 3;
    Column x = j ? unit_column(sinks + j * stride % mixed) : choose_weights(task);
    store_column(scratch->columns[j], &x);
    if (!j) store_column(scratch->weights, &x);
    keep_tokens(&x, 0, 0);
    if (j && j >= count) store_integers(task, j, &x);
  }
  sync_warps();
  NO_UNROLL for (int iteration = 0; iteration < SUBSPACE_ITERATIONS; iteration++) {
    orthonormalise(scratch, count);
    EACH_WARP(j, 1, count) multiply_by_gram(task, scratch, j);
    sync_warps();
  }
  NO_UNROLL for (uint32_t j = 0; j < count; j++) {
    Column v = load_column(scratch->columns[j]);
    if (j) {
      keep_tokens(&v, sinks + j, tokens);
      set_length(&v, resolution_of(j));
      round_column(&v, resolution_of(j));
      EACH_WARP(once, 0, 1) store_integers(task, j, &v);
    }
    make_reflector(&v, sinks + j, tokens);
    remove_from_later(scratch, &v, j, count);
  }
}
