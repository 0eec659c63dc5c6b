// MIX_GRAM and MIX_REFLECT: the matrix products of mixing on the CPU.
//
// They are not a BLAS's, so that they keep to the caller's `threads`, and give the same bits with
// any instruction set. A task is 32 columns of one block, and so the launch has one layer.
#pragma once
#include "mixing/basis.h"

#define PANEL_ROWS (WIDTH == 16 ? 8 : 6)  // whose sums fill the registers
#define UNROLLED(r, rows) _Pragma("GCC unroll 8") for (int r = 0; r < (rows); r++)
#define GRAM_DEPTH 128  // features at a time, so that a panel of them stays in the nearest cache

// A matrix whose element (row, column) is at[row * row_stride + column * column_stride].
typedef struct {
  const float* at;
  int64_t row_stride, column_stride;
} Strided;

// Adds `rows` rows of `a` times two vectors' columns of `b` to those of `sums`.
INLINE void add_panel(int rows, Strided a, const float* b, uint32_t depth, float* sums) {
  Floats own[PANEL_ROWS][2];
  UNROLLED(r, rows) UNROLLED(k, 2) own[r][k] = load_floats(sums + r * LANES, k);
  for (const float* end = b + depth * LANES; b < end; b += LANES, a.at += a.column_stride) {
    const Floats left = load_floats(b, 0), right = load_floats(b, 1);
    UNROLLED(r, rows) {
      const Floats factor = splat_float(a.at[r * a.row_stride]);
      own[r][0] = fmadd(factor, left, own[r][0]), own[r][1] = fmadd(factor, right, own[r][1]);
    }
  }
  UNROLLED(r, rows) UNROLLED(k, 2) store_floats(sums + r * LANES, k, own[r][k]);
}

// Adds `a` times `b` to `sums`. `b` and `sums` have 32 columns and no gaps.
static void add_product(Strided a, uint32_t rows, const float* b, uint32_t depth, float* sums) {
  while (rows) {
    const uint32_t taken = rows >= PANEL_ROWS ? PANEL_ROWS : rows >= 4 ? 4 : 1;
    for (uint32_t column = 0; column < LANES; column += 2 * WIDTH) {
      if (taken == PANEL_ROWS)
        add_panel(PANEL_ROWS, a, b + column, depth, sums + column);
      else if (taken == 4)
        add_panel(4, a, b + column, depth, sums + column);
      else
        add_panel(1, a, b + column, depth, sums + column);
    }
    rows -= taken, a.at += taken * a.row_stride, sums += taken * LANES;
  }
}

// Adds the products of the rows of `source`, over the layer's `width`, to the Gram matrix in
// `target`. The task computes its columns from the diagonal down, and mirrors them.
INLINE void add_to_gram(const Task* task) {
  const MixLaunch* launch = task->launch;
  const uint32_t first = task->unit * LANES, tokens = task->block->tokens;
  if (first >= tokens) return;
  const int64_t stride = launch->source.stride;
  const float* in = first_row(task, launch->source, 0) + first * stride;
  const uint32_t rows = tokens - first, columns = MIN(rows, LANES);
  _Alignas(64) float sums[MIX_BLOCK][LANES] = {{0}}, panel[GRAM_DEPTH][LANES] = {{0}};
  for (uint32_t feature = 0; feature < task->layer->width; feature += GRAM_DEPTH) {
    const uint32_t depth = MIN(task->layer->width - feature, GRAM_DEPTH);
    for (uint32_t column = 0; column < columns; column++)
      for (uint32_t d = 0; d < depth; d++) panel[d][column] = in[column * stride + feature + d];
    add_product((Strided){in + feature, stride, 1}, rows, *panel, depth, *sums);
  }
  const int64_t apart = launch->target.stride;
  float* gram = first_row(task, launch->target, first) + first * apart;
  for (uint32_t row = 0; row < rows; row++)
    for (uint32_t column = 0; column < columns; column++) {
      gram[row * apart + column] += sums[row][column];
      if (row >= LANES) gram[column * apart + row] += sums[row][column];
    }
}

// Mixes 32 columns of `source` into `target`, or undoes that. Both have room for whole tasks.
// The reflectors are in the launch's `scratch`, as MIX_BUILD_BASIS left them.
INLINE void reflect_columns(const Task* task) {
  const MixLaunch* launch = task->launch;
  const uint32_t tokens = task->block->tokens, count = reflectors_of(task->block);
  const float* in = first_row(task, launch->source, task->unit * LANES);
  float* out = first_row(task, launch->target, task->unit * LANES);
  const float* v = reflectors_in((MixMatrix){launch->scratch, 0, 0}, task->block_number);
  const float* y = v + MIX_REFLECTORS * MIX_BLOCK;
  _Alignas(64) float x[MIX_BLOCK][LANES], along[MIX_REFLECTORS][LANES] = {{0}};
  for (uint32_t t = 0; t < launch->height; t++)
    memcpy(x[t], in + t * launch->source.stride, sizeof *x);
  add_product((Strided){launch->inverse ? v : y, MIX_BLOCK, 1}, count, *x, tokens, *along);
  for (uint32_t j = 0; j < count; j++)
    EACH_VEC(k) store_floats(along[j], k, -load_floats(along[j], k));
  add_product((Strided){launch->inverse ? y : v, 1, MIX_BLOCK}, tokens, *along, count, *x);
  for (uint32_t t = 0; t < launch->height; t++)
    memcpy(out + t * launch->target.stride, x[t], sizeof *x);
}
