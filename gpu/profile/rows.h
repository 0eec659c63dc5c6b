// The last stage of decoding with a profile: scales the products' rows, adds the mean, applies RoPE
// and stores them. It uses TKV2's jobs and tiles. The plain twin is in tests/profile/test_profile.py.
#pragma once
#include "common/small_rows.h"
#include "tkv2/rows.h"

#ifdef __CUDACC__
#define PRODUCTS FLOAT16
#else
#define PRODUCTS FLOAT32
#endif

// Does the tile's tokens [t, t + GROUP).
INLINE Outcome rebuild_rows(const Tkv2Work* work, const ProfileRows* from, const Tkv2Job* job,
                            uint32_t number, uint32_t t, const Place* place, char** addresses) {
  const Tile tile = tile_of(job, number);
  const uint32_t heads = job->heads / from->sequences, tokens = job->t1 - job->t0;
  const int64_t item = code_bits(PRODUCTS) / 8;
  Outcome outcome = {0, 0};
  if (t >= tile.tokens || tile.first + t >= job->t1 || tile.first + t + GROUP <= job->t0)
    return outcome;
  Rows rows;
  open_rows(&rows, work, &tile, place, addresses, 0);
  find_rows(&rows, work, &tile, t, &outcome.faults);

  const char* source[OWN];  // the lane's head in the first token's row
  const float* first_row[OWN];
  Uints channels[4][VECS];  // a channel that does not exist repeats channel 0
  Reals mean[4][VECS], peak = splat_real(0);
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
  Turns turns;
  find_angles(turns.step_cos, turns.step_sin, work, &tile, 1);
  find_angles(turns.cos, turns.sin, work, &tile, job->start + tile.first + t);

  for (uint32_t batch = 0; batch < GROUP; batch += 4) {
    Reals loaded[4][4][VECS];  // four rows at once, so that the loads overlap
    float steps[4];
    UNROLL_ON_GPU for (int r = 0; r < 4; r++) {
      const uint32_t row = MIN(MAX(tile.first + t + batch + r, job->t0), job->t1 - 1) - job->t0;
      steps[r] = from->steps[row];
      EACH_CHANNEL_SELDOM(i)
        EACH_LANE(l) {
          const uint32_t code = load_code(
              source[OWNED(l)] + item * (row * from->row_stride + LANE(channels[i], l)), PRODUCTS);
          LANE(loaded[r][i], l) = float_of(code);
        }
    }
    UNROLL_ON_GPU for (int r = 0; r < 4; r++) {
      const uint32_t token = tile.first + t + batch + r;
      Reals values[4][VECS];
      EACH_CHANNEL(i)
        EACH_VEC(k) {
          const Reals product =
              PRODUCTS == FLOAT16 ? from_f16(as_uints(loaded[r][i][k])) : loaded[r][i][k];
          values[i][k] = fused(product, splat_real(steps[r]), mean[i][k]);
        }
      if (UNLIKELY(job->start + token == 0 && !job->t0))
        EACH_CHANNEL_SELDOM(i)
          EACH_LANE(l) LANE(values[i], l) = first_row[OWNED(l)][LANE(channels[i], l)];
      turn_row(&turns, values);
      if (token < job->t0 || token >= job->t1) continue;
      EACH_CHANNEL(i)
        EACH_VEC(k) {
          values[i][k] *= place->gain;
          peak = farthest(peak, values[i][k]);
        }
      if (UNLIKELY(work->decode_only))
        EACH_LANE(l) {
          const uint32_t head = (tile.first_lane + l) / job->quads, row = job->row + token;
          if (small_row_from(from->small, job->place, head, row) == row) continue;
          EACH_CHANNEL_SELDOM(i)
            if (rows.at[i][OWNED(l)] != NO_CHANNEL) outcome.digest += bits_of(LANE(values[i], l));
        }
      if (addresses[batch + r]) store_values(&rows, addresses[batch + r], rows.coupled, values);
    }
  }
  // A profile's errors have no hard bound, so a quarter beyond the range counts as overshoot.
  const float limit = largest_finite(place->dtype), largest = float_of(highest(as_uints(peak)));
  if (bits_of(largest) >= F32_INFINITY || overflows(largest, limit, limit / 4))
    outcome.faults |= FAULT_OVERFLOW;
  return outcome;
}
