// MIX_QUANTISE: chooses a tile's classes, and rounds its coefficients from `source` to `target`.
//
// The variance of a coefficient is taken to be its row's times its column's. Three passes estimate
// those: the columns alone, the rows given the columns, and the columns given the rows. A fourth
// rounds. Where the tables make small integers much cheaper than the next, rounding favours them,
// which saves more bits than a coarser step with the same error would.
//
// None of these choices binds a decoder. Rows beyond the block's tokens must be zeros in `source`.
#pragma once
#include "mixing/tile.h"

// A column whose variance is far under this, in squared steps, says little about the rows.
#define TRUSTED_VARIANCE 0.3f
#define UNIT_VARIANCE_CLASS 7  // that of TKV2's table for a deviation of one step
#define MIN_ROW_CLASS (-16)
#define MAX_ROW_CLASS 48
// The cost of rounding away from zero falls about as the square of a class's distance from this.
#define UNBIASED_CLASS 10
// On a GPU, a value meets up to eight roundings to f16, which add at most this share of its square.
#define F16_NOISE 6e-7f
// With a profile, a strip's trailing rows are dropped if their integers' mean square is at most
// this, times the share of the axes that come before the strip. Such integers hardly pay for their
// bits, and a decoder saves the strip's products. The first axes are spared, since at a coarse step
// they hold nearly all the integers, however sparse.
#define SPARSE_ENERGY (1.0f / 24)
#define MAX_COEFFICIENT (60000.0f * MIX_UNIT)  // in steps; a GPU decodes into f16

typedef struct {
  float rows[MIX_BLOCK];  // first each row's energy, and then what weighs it in a column's variance
  uint8_t classes[MIX_BLOCK];
} QuantiseScratch;

typedef struct {
  const Real* in;
  int64_t stride;
  uint32_t height, columns;  // `columns` may be under MIX_STRIP, and the others then read as 0
} Strip;

INLINE Strip strip_of(const Task* task, uint32_t number) {
  const MixMatrix in = task->launch->source;
  const Strip strip = {first_row(task, in, task->layer->coefficient_column + number * MIX_STRIP),
                       in.stride, height_of(task), task->layer->width - number * MIX_STRIP};
  return strip;
}

// Loads rows from `first` on, in steps times `gain`.
INLINE void load_rows(const Strip* strip, uint32_t first, float gain,
                      Floats x[ROWS_AT_ONCE][4][VECS]) {
  UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) EACH_CHANNEL_VEC(i, k) x[r][i][k] =
      load_reals(strip->in + (first + r) * strip->stride + 32 * i, k);
  // A layer of a profile has too few tiles for other warps to hide the wait for memory.
  const uint32_t next = first + ROWS_AT_ONCE < strip->height ? first + ROWS_AT_ONCE : 0;
  prefetch_next_rows(strip->in + next * strip->stride, strip->stride);
  UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) EACH_CHANNEL_VEC(i, k) {
    const Mask exists = less_than(lane_numbers(k) + 32 * i, splat(strip->columns));
    x[r][i][k] = as_floats(where(exists, as_uints(x[r][i][k] * (gain * MIX_UNIT)), splat(0)));
  }
}

// Gives each column's sum of squares, with each row's weight.
INLINE void sum_columns(const Strip* strip, const float* weights, float gain,
                        Floats sums[4][VECS]) {
  EACH_CHANNEL_VEC(i, k) sums[i][k] = splat_float(0);
  NO_UNROLL for (uint32_t first = 0; first < strip->height; first += ROWS_AT_ONCE) {
    Floats x[ROWS_AT_ONCE][4][VECS];
    load_rows(strip, first, gain, x);
    UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) EACH_CHANNEL_VEC(i, k) sums[i][k] =
        fmadd(x[r][i][k] * weights[first + r], x[r][i][k], sums[i][k]);
  }
}

// Classes are a third of an octave of the deviation apart. An f32's bits are nearly its logarithm.
#define CLASSES_PER_BIT_PATTERN (1.5f / (1 << 23))

INLINE Floats class_of_variance(Floats variance) {
  return to_floats(as_uints(variance) - bits_of(1)) * CLASSES_PER_BIT_PATTERN;
}

INLINE float variance_of_class(int32_t cls) {
  return float_of(bits_of(1) + (int32_t)((float)cls / CLASSES_PER_BIT_PATTERN));
}

// Chooses the rows' classes, and gives the highest, or 0 if a coefficient is out of range. The
// first `apart` rows have no say in the columns' classes.
INLINE uint32_t classify_rows(const Task* task, TileExtent tile, uint32_t apart,
                              QuantiseScratch* scratch) {
  const float share = 1.0f / (float)(tile.rows - apart);
  Floats energies[MIX_BLOCK / LANES][VECS], trust[VECS], peak = splat_float(0);
  EACH_LANE(l)
    for (uint32_t row = l; row < MIX_BLOCK; row += LANES)
      scratch->rows[row] = row < apart ? 0 : share;
  sync_lanes();
  UNROLL_ON_GPU for (int j = 0; j < MIX_BLOCK / LANES; j++) EACH_VEC(k) trust[k] = energies[j][k] =
      splat_float(0);
  NO_UNROLL for (uint32_t s = 0; s < tile.strips; s++) {
    const Strip strip = strip_of(task, tile.first_strip + s);
    Floats inverse[4][VECS];
    sum_columns(&strip, scratch->rows, 1, inverse);
    EACH_CHANNEL_VEC(i, k) {
      const Floats variance = inverse[i][k];
      inverse[i][k] = 1.0f / (variance + TRUSTED_VARIANCE);
      trust[k] = fmadd(variance, inverse[i][k], trust[k]);
    }
    // A lane keeps the energy of every 32nd row.
    UNROLL_ON_GPU for (uint32_t j = 0; j < MIX_BLOCK / LANES; j++) {
      NO_UNROLL for (uint32_t at = 0; at < LANES && LANES * j + at < strip.height;
                     at += ROWS_AT_ONCE) {
        Floats x[ROWS_AT_ONCE][4][VECS];
        load_rows(&strip, LANES * j + at, 1, x);
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
          Floats terms[VECS];
          EACH_VEC(k) terms[k] = splat_float(0);
          EACH_CHANNEL_VEC(i, k) {
            terms[k] = fmadd(x[r][i][k] * inverse[i][k], x[r][i][k], terms[k]);
            peak = max_magnitude(peak, x[r][i][k]);
          }
          const float energy = sum_lanes(terms);
          IN_LANE(at + r) LANE(energies[j], at + r) += energy;
        }
      }
    }
  }
  if (!(float_of(reduce_max(as_uints(peak))) < MAX_COEFFICIENT)) return 0;
  const float per_trust = 1 / (sum_lanes(trust) + 1e-3f);
  Uints highest = splat(0);
  sync_lanes();
  UNROLL_ON_GPU for (uint32_t j = 0; j < MIX_BLOCK / LANES; j++) {
    Uints classes[VECS];
    EACH_VEC(k) {
      const Uints cls =
          round_even(clamp(class_of_variance(energies[j][k] * per_trust), CLASS_BIAS));
      classes[k] = min(max(cls + CLASS_BIAS, splat(CLASS_BIAS + MIN_ROW_CLASS)),
                       splat(CLASS_BIAS + MAX_ROW_CLASS));
      highest = max(highest, classes[k]);
    }
    EACH_LANE(l) {
      const uint32_t row = LANES * j + l, cls = scratch->classes[row] = LANE(classes, l);
      scratch->rows[row] = row < apart ? 0 : share / variance_of_class((int32_t)cls - CLASS_BIAS);
    }
  }
  sync_lanes();
  return reduce_max(highest);
}

// The squared errors of the layer's keys, and of its values.
typedef struct {
  Floats sums[2][VECS];
} TileErrors;

// Tells whether a strip's trailing rows are to be dropped, from their integers' squares.
INLINE int is_sparse(const Task* task, uint32_t number, const Floats energies[VECS]) {
  const uint32_t before = number * MIX_STRIP, width = task->layer->width;
  const uint32_t count = (task->block->tokens - MIX_LEADING_ROWS) * MIN(width - before, MIX_STRIP);
  return sum_lanes(energies) <= SPARSE_ENERGY * (float)before / (float)width * (float)count;
}

// Rounds one strip at a step of 1 / `gain`. Gives its depth: all rows beyond that are zeros.
INLINE uint32_t round_strip(const Task* task, uint32_t number, float gain, uint32_t apart,
                            uint32_t highest_row, const QuantiseScratch* scratch, uint8_t* classes,
                            TileErrors* errors) {
  const MixLaunch* launch = task->launch;
  const Strip strip = strip_of(task, number);
  Real* out = first_row(task, launch->target, task->layer->coefficient_column + number * MIX_STRIP);
  Floats squares[4][VECS], trailing[VECS];
  Uints columns[4][VECS], end = splat(0), leading_end = splat(0);
  EACH_VEC(k) trailing[k] = splat_float(0);
  sum_columns(&strip, scratch->rows, gain, squares);
  EACH_CHANNEL_VEC(i, k) {
    const Floats cls = class_of_variance(squares[i][k]) + (float)UNIT_VARIANCE_CLASS;
    // Classes that give table 0 in every row would differ at a cost, and to no effect.
    columns[i][k] =
        max(round_even(clamp(cls, CLASS_BIAS)) + CLASS_BIAS, splat(2 * CLASS_BIAS - highest_row));
    squares[i][k] = splat_float(0);
  }
  EACH_CHANNEL_LANE(i, l) classes[32 * i + l] = LANE(columns[i], l);
  NO_UNROLL for (uint32_t first = 0; first < strip.height; first += ROWS_AT_ONCE) {
    Floats x[ROWS_AT_ONCE][4][VECS];
    Floats energy[VECS];
    EACH_VEC(k) energy[k] = splat_float(0);
    load_rows(&strip, first, gain, x);
    UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
      // The basis is whole numbers already. Attention cannot average away an error in the mean.
      const float dead_zone = is_basis(task->layer) || first + r < apart ? 0 : launch->dead_zone;
      const uint32_t row = scratch->classes[first + r];
      EACH_CHANNEL_VEC(i, k) {
        const Uints cls = min(max(class_of(columns[i][k], row), splat(1)), splat(UNBIASED_CLASS));
        const Floats size = magnitude(x[r][i][k]), distance = to_floats(UNBIASED_CLASS - cls);
        const Uints n = round_even(fmadd(distance * -dead_zone, distance, size));
        const Floats whole = to_floats(n), error = whole - size;
        squares[i][k] = fmadd(error, error, fmadd(size * F16_NOISE, size, squares[i][k]));
        energy[k] = fmadd(whole, whole, energy[k]);
        const Uints sign = as_uints(x[r][i][k]) & 0x80000000;
        store_reals(out + (first + r) * launch->target.stride + 32 * i, k,
                    as_floats(as_uints(whole * (1.0f / MIX_UNIT)) | sign));
      }
    }
    EACH_VEC(k) end = where(equal(as_uints(energy[k]), splat(0)), end, splat(first + ROWS_AT_ONCE));
    if (first < MIX_LEADING_ROWS)
      leading_end = end;
    else
      EACH_VEC(k) trailing[k] += energy[k];
  }
  if (launch->step && reduce_max(end) > MIX_LEADING_ROWS && is_sparse(task, number, trailing)) {
    clear_rows(out, launch->target.stride, MIX_LEADING_ROWS, strip.height);
    end = leading_end;
  }
  const MixArray* keys = task->layer->arrays;
  EACH_CHANNEL_VEC(i, k) {
    const Uints column = lane_numbers(k) + (number * MIX_STRIP + 32 * i),
                own = as_uints(squares[i][k]);
    const Mask is_key = less_than(column, splat(keys->heads * keys->dim));
    errors->sums[0][k] += as_floats(where(is_key, own, splat(0)));
    errors->sums[1][k] += as_floats(where(is_key, splat(0), own));
  }
  return (reduce_max(end) + DEPTH_UNIT - 1) / DEPTH_UNIT;
}

// Gives the larger of the keys' and the values' mean squared errors in the tile.
INLINE float worst_error(const Task* task, TileExtent tile, const TileErrors* errors) {
  const MixArray* keys = task->layer->arrays;
  const uint32_t first = tile.first_strip * MIX_STRIP;
  const uint32_t end = MIN(first + tile.strips * MIX_STRIP, task->layer->width);
  const uint32_t middle = MIN(MAX(keys->heads * keys->dim, first), end);
  const float of_keys = sum_lanes(errors->sums[0]) / (float)MAX(middle - first, 1);
  const float of_values = sum_lanes(errors->sums[1]) / (float)MAX(end - middle, 1);
  return MAX(of_keys, of_values) / (float)tile.rows;
}

INLINE void quantise_tile(const Task* task, QuantiseScratch* scratch) {
  const TileExtent tile = extent_of(task);
  if (!tile.strips) return;
  const MixLaunch* launch = task->launch;
  MixClasses* chosen = launch->classes + part_number(task);
  // The sinks' rows and the mean's, or the basis's weights, spread over the columns in their own
  // way.
  const uint32_t apart = MIN(is_basis(task->layer) ? 1 : sinks_of(task->block) + 1, tile.rows - 1);
  sync_lanes();
  const uint32_t highest_row = classify_rows(task, tile, apart, scratch);
  uint32_t shrink = 0;
  ONE_LANE for (uint32_t s = 0; s < MIX_TILE_STRIPS; s++) chosen->depths[s] = 0;
  NO_UNROLL while (highest_row) {
    const float step = (float)(SHRINK_PARTS - shrink) / SHRINK_PARTS;
    TileErrors errors;
    EACH_VEC(k) errors.sums[0][k] = errors.sums[1][k] = splat_float(0);
    NO_UNROLL for (uint32_t s = 0; s < tile.strips; s++) {
      const uint32_t depth = round_strip(task, tile.first_strip + s, 1 / step, apart, highest_row,
                                         scratch, chosen->columns[s], &errors);
      ONE_LANE chosen->depths[s] = depth;
    }
    if (!launch->allowed_error || is_basis(task->layer)) break;
    const float excess = worst_error(task, tile, &errors) * step * step / launch->allowed_error;
    if (excess <= 1) break;
    if (shrink == MAX_TILE_SHRINK) {
      mark_unfit(task);
      break;
    }
    // The error goes about as the square of the step.
    const uint32_t parts = (uint32_t)((float)(SHRINK_PARTS - shrink) / sqrtf(excess));
    shrink = MIN(MAX(SHRINK_PARTS - parts, shrink + 1), MAX_TILE_SHRINK);
  }
  if (!highest_row) mark_unfit(task);
  EACH_LANE(l)
    for (uint32_t row = l; highest_row && row < MIX_BLOCK; row += LANES)
      chosen->rows[row] = scratch->classes[row];
  ONE_LANE chosen->shrink = shrink;
}
