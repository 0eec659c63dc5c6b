// The sums behind TKV1's channel statistics, in token order. Each path compiles its own vectors.
#pragma once
#include "common/portable.h"

INLINE void add_deviation(double deviation, double* c0, double* c1, double* last) {
  *c0 += deviation * deviation;
  *c1 += deviation * *last;
  *last = deviation;
}

// Sums one head that needs no rotation. Its second pass then mostly finds it in the cache.
static void sum_head(const float* restrict x, int64_t hd, int64_t counted, double* restrict mean,
                     double* restrict c0, double* restrict c1, double* restrict last) {
  for (const float* row = x; row < x + counted * hd; row += hd)
    for (int64_t c = 0; c < hd; c++) mean[c] += row[c];
  for (int64_t c = 0; c < hd; c++) mean[c] /= counted;
  for (const float* row = x; row < x + counted * hd; row += hd)
    for (int64_t c = 0; c < hd; c++) add_deviation(row[c] - mean[c], c0 + c, c1 + c, last + c);
}
