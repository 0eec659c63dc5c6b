// The parts of TKV1's channel statistics that must match the crate to the last bit, and so need its
// order of summation, or libm. kvcodec/tkv1/statistics.py does the rest, and api.h has the
// contracts.
#include "tkv1_substream.h"

int tkv1_sums(const Tkv1Format* format, const float* x, int64_t tokens, int64_t counted, int64_t h0,
              int64_t h1, double* mean, double* c0, double* c1) {
  Substream sub;
  if (open_substream(&sub, format)) return NO_MEMORY;
  const int64_t first = h0 * format->hd, end = h1 * format->hd;
  double* last = calloc(end, sizeof(double));
  if (!last) return close_substream(&sub), NO_MEMORY;
  for (int64_t j = first; j < end; j++) mean[j] = c0[j] = c1[j] = 0;
  for (int64_t t = 0; t < counted; t++) {
    load_row(&sub, format, x, tokens, t, t, h0, h1);
    for (int64_t j = first; j < end; j++) mean[j] += sub.row[j];
  }
  for (int64_t j = first; j < end; j++) mean[j] /= counted;
  for (int64_t t = 0; t < counted; t++) {
    load_row(&sub, format, x, tokens, t, t, h0, h1);
    for (int64_t j = first; j < end; j++) {
      const double deviation = sub.row[j] - mean[j];
      c0[j] += deviation * deviation;
      c1[j] += deviation * last[j];
      last[j] = deviation;
    }
  }
  free(last);
  close_substream(&sub);
  return DONE;
}

void tkv1_classes(const double* variance, int64_t count, double step, uint8_t* cls) {
  for (int64_t j = 0; j < count; j++) {
    // Class 8 is a deviation of one step, and four classes make an octave. 1e-9 keeps out log2(0).
    const double level = round(4 * log2(fmax(sqrt(variance[j]) / step, 1e-9))) + 8;
    cls[j] = (uint8_t)fmin(fmax(level, 0), TKV1_CLASSES - 1);
  }
}

double tkv1_sum_of_squares(const float* x, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += (double)x[i] * x[i];
  return sum;
}
