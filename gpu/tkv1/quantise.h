// Rounds a value to an integer of TKV1's GPU layout, without the two f64 divisions of the format
// but with their results. The reference is `quantise_integers` in native/tkv1_encode.c.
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

typedef struct {
  double unit, per_unit;
  double scale, per_scale;  // `per_scale` is 0 unless multiplying by it is exact
} Quantiser;

INLINE Quantiser quantiser_for(float unit) {
  const Quantiser quantiser = {unit, 1.0 / unit, 1, 1};
  return quantiser;
}

INLINE void set_scale(Quantiser* quantiser, uint32_t scale) {
  if (scale == quantiser->scale) return;
  quantiser->scale = scale;
  quantiser->per_scale = scale & (scale - 1) ? 0 : 1.0 / scale;
}

// One step of Newton's method brings the product within 2^-104 of the quotient. A quotient of two
// f32 is at least 2^-78 from any midpoint between doubles, so both round alike.
INLINE double in_units(const Quantiser* quantiser, double value) {
  const double estimate = value * quantiser->per_unit;
  return fma(fma(-estimate, quantiser->unit, value), quantiser->per_unit, estimate);
}

typedef struct {
  int32_t residual, integer;
  uint32_t too_far;  // whether either reached 2^24, which makes both 0
  double error;    // in units
} Quantised;

INLINE Quantised quantise(const Quantiser* quantiser, float value, int32_t prediction) {
  const double exact = in_units(quantiser, value), offset = exact - prediction;
  const double steps =
      quantiser->per_scale ? offset * quantiser->per_scale : offset / quantiser->scale;
  const double residual = trunc(steps + copysign(ALMOST_HALF, steps));
  const double integer = prediction + residual * quantiser->scale;
  const int fits = fabs(residual) < TKV1_LIMIT && fabs(integer) < TKV1_LIMIT;  // NaN does not
  const Quantised made = {fits ? (int32_t)residual : 0, fits ? (int32_t)integer : 0, !fits,
                          exact - integer};
  return made;
}
