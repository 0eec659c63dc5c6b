// The last stage of decoding a profile's unmixed stream: row = RoPE(product * step + mean) * gain.
//
// The products are rows of features (`ProfileRows` in tkv2/jobs.h), and each token has its own
// step. The row at position 0 is replaced by one that was stored apart. The work is cut into TKV2's
// jobs and tiles, and written against its vector layer (tkv2/tile.h). Only tokens [t0, t1) of a job
// are read or stored. The reference is in tests/profile/test_unmixed.py.
#pragma once
#include "tkv2/rows.h"

#ifdef __CUDACC__
#define PRODUCT_DTYPE FLOAT16
#else
#define PRODUCT_DTYPE FLOAT32
#endif

// A profile's errors have no hard bound, so a quarter beyond a type's range counts as overshoot.
#define OVERSHOOT_DIVISOR 4

// Rebuilds tokens [t, t + GROUP) of the job's tile `number`. `addresses` has room for GROUP.
INLINE Outcome rebuild_rows(const Tkv2Work* work, const ProfileRows* from, const Tkv2Job* job,
                            uint32_t number, uint32_t t, const Place* place, char** addresses) {
  const Tile tile = tile_of(job, number);
  const uint32_t heads = job->heads / from->sequences, tokens = job->t1 - job->t0;
  const int64_t item = element_bits(PRODUCT_DTYPE) / 8;
  Outcome outcome = {0, 0};
  if (t >= tile.tokens || tile.first + t >= job->t1 || tile.first + t + GROUP <= job->t0)
    return outcome;
  Rows rows;
  open_rows(&rows, work, &tile, place, addresses);
  find_rows(&rows, work, &tile, t, &outcome.faults);

  const char* source[OWN_LANES];  // the lane's head in the first token's row
  const float* first_row[OWN_LANES];
  Uints channels[4][VECS];  // a channel that does not exist repeats channel 0
  Floats mean[4][VECS], peak = splat_float(0);
  EACH_LANE(l) {
    const uint32_t lane = tile.first_lane + (l < tile.lanes ? l : 0), head = lane / job->quads;
    const int64_t column = job->first_channel + head % heads * job->dim, sequence = head / heads;
    source[OWNED(l)] = (const char*)from->rows +
                       item * (sequence * tokens * from->row_stride + column - from->first_column);
    first_row[OWNED(l)] = from->first_rows + sequence * from->features + column;
    EACH_CHANNEL_SELDOM(i) {
      LANE(channels[i], l) = MAX(channel_of(pairs_of(work, job, lane), i), 0);
      LANE(mean[i], l) = from->mean[column + LANE(channels[i], l)];
    }
  }
  Angles angles = {};
  set_angles(angles.step_cos, angles.step_sin, work, &tile, 1);
  set_angles(angles.cos, angles.sin, work, &tile, job->start + tile.first + t);

  for (uint32_t batch = 0; batch < GROUP; batch += 4) {
    Floats loaded[4][4][VECS];  // four rows at once, so that the loads overlap
    float steps[4];
    UNROLL_ON_GPU for (int r = 0; r < 4; r++) {
      const uint32_t row = MIN(MAX(tile.first + t + batch + r, job->t0), job->t1 - 1) - job->t0;
      steps[r] = from->steps[row];
      EACH_CHANNEL_LANE(i, l) {
        const uint32_t element =
            load_element(source[OWNED(l)] + item * (row * from->row_stride + LANE(channels[i], l)),
                         PRODUCT_DTYPE);
        LANE(loaded[r][i], l) = float_of(element);
      }
    }
    UNROLL_ON_GPU for (int r = 0; r < 4; r++) {
      const uint32_t token = tile.first + t + batch + r;
      Floats values[4][VECS];
      EACH_CHANNEL_VEC(i, k) {
        const Floats product =
            PRODUCT_DTYPE == FLOAT16 ? from_f16(as_uints(loaded[r][i][k])) : loaded[r][i][k];
        values[i][k] = fmadd(product, splat_float(steps[r]), mean[i][k]);
      }
      if (UNLIKELY(job->start + token == 0 && !job->t0))
        EACH_CHANNEL_LANE(i, l) LANE(values[i], l) = first_row[OWNED(l)][LANE(channels[i], l)];
      rotate_row(&angles, values);
      if (token < job->t0 || token >= job->t1) continue;
      EACH_CHANNEL_VEC(i, k) {
        values[i][k] *= place->gain;
        peak = max_magnitude(peak, values[i][k]);
      }
      if (UNLIKELY(work->decode_only))
        EACH_LANE(l) {
          EACH_CHANNEL_SELDOM(i)
            if (rows.at[i][OWNED(l)] != NO_CHANNEL) outcome.digest += bits_of(LANE(values[i], l));
        }
      if (addresses[batch + r]) store_values(&rows, addresses[batch + r], rows.access, values);
    }
  }
  const float limit = largest_finite(place->dtype), largest = float_of(reduce_max(as_uints(peak)));
  if (bits_of(largest) >= F32_INFINITY || overflows(largest, limit, limit / OVERSHOOT_DIVISOR))
    outcome.faults |= FAULT_OVERFLOW;
  return outcome;
}
