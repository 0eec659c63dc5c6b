// Rounds a value to an integer of TKV1's GPU layout, mostly without the two f64 divisions of the
// format but with their results, and checks integers against their limit. The reference is
// `quantise_integers` in native/tkv1_encode.c.
#pragma once
#include "tkv1/tables.h"

// Adding this with a number's sign, and truncating, rounds halves away from zero. It is the last
// double below 0.5, since 0.5 itself would round that same number up to 1.
#define ALMOST_HALF 0.49999999999999994

// This is C's `round` without the call, for a number that an int64_t can hold.
INLINE int64_t rounded(double number) { return (int64_t)(number + copysign(ALMOST_HALF, number)); }

// Gives a lane's sum of squared errors, in units, as the integer that a Tkv1Tally adds up.
INLINE int64_t tallied_error(double squared_error, double sink_div) {
  return (int64_t)fmin(squared_error / sink_div / sink_div * 65536, 0x1p62);
}

// Tells whether a token's integers and residuals were all below 2^24, although they were computed
// in 32 bits. `max_integer` is the largest of its integers plus 2^24 - 1, without a sign. A valid
// residual spans under 2^25, and one that spans under 2^26 cannot have made its integer wrap.
INLINE int is_valid_token(uint32_t max_residual, uint32_t max_integer, uint32_t scale) {
  return max_residual < TKV1_LIMIT && (uint64_t)max_residual * scale < 4 * TKV1_LIMIT &&
         max_integer < 2 * TKV1_LIMIT - 1;
}

typedef struct {
  double unit, per_unit, per_scale;
  uint32_t scale;
} Quantiser;

INLINE Quantiser quantiser_for(float unit) {
  const Quantiser quantiser = {unit, 1.0 / unit, 1, 1};
  return quantiser;
}

INLINE void set_scale(Quantiser* quantiser, uint32_t scale) {
  if (scale != quantiser->scale) quantiser->scale = scale, quantiser->per_scale = 1.0 / scale;
}

// Tells whether multiplying by `per_scale` is exact.
INLINE int is_binary(const Quantiser* quantiser) {
  return !(quantiser->scale & (quantiser->scale - 1));
}

// One step of Newton's method brings the product within 2^-104 of the quotient. A quotient of two
// f32 is at least 2^-78 from any midpoint between doubles, so both round alike.
INLINE double in_units(const Quantiser* quantiser, double value) {
  const double estimate = value * quantiser->per_unit;
  return fma(fma(-estimate, quantiser->unit, value), quantiser->per_unit, estimate);
}

// Gives a magnitude of 2^24 or more for any number that has one.
INLINE int32_t truncated(double number) {
#ifdef __CUDA_ARCH__
  return __double2int_rz(number);
#else
  return (int32_t)(fabs(number) < TKV1_LIMIT ? number : copysign(TKV1_LIMIT, number));
#endif
}

// These mean something only if they pass `is_valid_token`.
typedef struct {
  int32_t residual, integer;
  double error;  // in units
} Quantised;

// `binary` is a constant, which may be 1 only if the quantiser `is_binary`.
INLINE Quantised quantise(const Quantiser* quantiser, float value, int32_t prediction, int binary) {
  const double exact = in_units(quantiser, value), offset = exact - prediction;
  const double steps = binary ? offset * quantiser->per_scale : offset / (int32_t)quantiser->scale;
  const int32_t residual = truncated(steps + copysign(ALMOST_HALF, steps));
  const int32_t integer = prediction + residual * quantiser->scale;
  const Quantised made = {residual, integer, exact - integer};
  return made;
}
