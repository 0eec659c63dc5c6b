// TKV1's channel statistics (docs/formats/tkv1.md), which must match the crate to the last bit, and
// so need its order of summation, and libm. api.h has the contracts.
#include "tkv1/quantise.h"
#include "tkv1_path.h"
#include "tkv1_substream.h"
#include "tkv1_sums.h"

#define MIN_RESIDUAL_SHARE 0.05  // the crate never expects prediction to leave less of the variance

// Sums heads [h0, h1) together, since they share each token's angles.
static int sum_rotated(const Tkv1Format* format, const float* x, int64_t tokens, int64_t counted,
                       int64_t h0, int64_t h1, double* mean, double* c0, double* c1, double* last) {
  Substream sub;
  if (open_substream(&sub, format)) return NO_MEMORY;
  const int64_t first = h0 * format->hd, end = h1 * format->hd;
  for (int64_t t = 0; t < counted; t++) {
    load_row(&sub, format, x, tokens, t, t, h0, h1);
    for (int64_t j = first; j < end; j++) mean[j] += sub.row[j];
  }
  for (int64_t j = first; j < end; j++) mean[j] /= counted;
  for (int64_t t = 0; t < counted; t++) {
    load_row(&sub, format, x, tokens, t, t, h0, h1);
    for (int64_t j = first; j < end; j++)
      add_deviation(sub.row[j] - mean[j], c0 + j, c1 + j, last + j);
  }
  close_substream(&sub);
  return DONE;
}

int tkv1_sums(int path, const Tkv1Format* format, const float* x, int64_t tokens, int64_t counted,
              int64_t h0, int64_t h1, double* mean, double* c0, double* c1) {
  const int64_t hd = format->hd;
  double* last = calloc(h1 * hd, sizeof(double));
  if (!last) return NO_MEMORY;
  for (int64_t j = h0 * hd; j < h1 * hd; j++) mean[j] = c0[j] = c1[j] = 0;
  const Tkv1Path* vectors = vector_path(path);
  int status = DONE;
  if (format->rotated)
    status = sum_rotated(format, x, tokens, counted, h0, h1, mean, c0, c1, last);
  else
    for (int64_t j = h0 * hd; j < h1 * hd; j += hd)
      (vectors ? vectors->sum_head : sum_head)(x + j * tokens, hd, counted, mean + j, c0 + j,
                                               c1 + j, last + j);
  free(last);
  return status;
}

void tkv1_fit(const Tkv1Sums* sums, int64_t heads, int64_t hd, int ar, int is_keys,
              double* variance, uint8_t* rho) {
  for (int64_t j = 0; j < heads * hd; j++) {
    const double correlation = ar && sums->c0[j] ? sums->c1[j] / sums->c0[j] : 0;
    rho[j] = rounded(MIN(MAX(correlation * 16, 0), 15));
    const double share = 1 - (rho[j] / 16.0) * (rho[j] / 16.0);
    variance[j] = sums->c0[j] / sums->counted * MAX(share, MIN_RESIDUAL_SHARE);
  }
  // The two channels of a RoPE pair share their variance.
  for (double* head = variance; is_keys && head < variance + heads * hd; head += hd)
    for (int64_t i = 0; i < hd / 2; i++)
      head[i] = head[hd / 2 + i] = 0.5 * (head[i] + head[hd / 2 + i]);
}

void tkv1_channels(const double* mean, const double* variance, int64_t count, double step,
                   double unit, int64_t* mu, uint8_t* cls) {
  for (int64_t j = 0; j < count; j++) {
    // Class 8 is a deviation of one step, and four classes make an octave. The clamp keeps out
    // log2(0) and infinity.
    const double deviation = MIN(MAX(sqrt(variance[j]) / step, 1e-9), 1e9);
    const int64_t level = rounded(4 * log2(deviation)) + 8;
    cls[j] = MIN(MAX(level, 0), TKV1_CLASSES - 1);
    mu[j] = rounded(mean[j] / unit);
  }
}

double tkv1_sum_of_squares(const float* x, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += (double)x[i] * x[i];
  return sum;
}
