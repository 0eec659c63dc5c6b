// Sums up one tile for the choice of the step and the models, which tkv2_tabulate.h then makes.
//
// Sinks are not counted. Nor are a few tokens that differ from their neighbours far more than all
// the others do: they would coarsen the step, and widen the models, for everything else.
#pragma once
#include "tkv2_rows.h"

#define OUTLIER_FACTOR 5.0f
#define OUTLIER_SHARE 16  // at most one token in this many
#define OUTLIER_ROUNDS 3

typedef struct {
  char* addresses[GROUP];
  uint64_t queue[QUEUE_BYTES / 8];
  uint32_t jumps[TKV2_BLOCK];  // the f32 bits of a row's largest change from the last counted one
  uint8_t counted[TKV2_BLOCK];
} MeasureSpace;

typedef struct {
  const Tkv2Work* work;
  Tile tile;
  Rows rows;
  MeasureSpace* space;
  uint32_t faults;
} Measuring;

// Sums are taken about the first counted row, since a channel's mean can dwarf its deviation.
INLINE void add_up(int coupled, Measuring* m, float scale, Tkv2Moments* out) {
  const Tkv2Job* job = m->tile.job;
  const int rotated = job->rotated;
  Turns turns;
  Reals base[4][VECS], last[4][VECS], sum[4][VECS], squares[4][VECS], changes[4][VECS],
      peak = splat_real(0);
  Uints used_bits = splat(0);
  uint32_t rows = 0;
  EACH_CHANNEL(i)
    EACH_VEC(k) base[i][k] = last[i][k] = sum[i][k] = squares[i][k] = changes[i][k] = splat_real(0);
  if (rotated) find_angles(turns.step_cos, turns.step_sin, m->work, &m->tile, -(uint64_t)1);
  for (uint32_t group = 0; group < m->tile.tokens; group += GROUP) {
    find_source_rows(&m->rows, m->work, &m->tile, group, 0, 1, coupled, &m->faults);
    if (rotated)
      find_angles(turns.cos, turns.sin, m->work, &m->tile, -(job->start + m->tile.first + group));
    PARTLY_UNROLL for (uint32_t own = 0; own < m->rows.count; own++) {
      const uint32_t t = group + own;
      Reals values[4][VECS], jump = splat_real(0);
      load_values(&m->rows, own, 1, coupled, values);
      EACH_CHANNEL(i)
        EACH_VEC(k) peak = farthest(peak, values[i][k]);
      if (!coupled)
        EACH_CHANNEL(i)
          EACH_VEC(k) used_bits |= as_uints(values[i][k]);
      if (rotated) turn_row(&turns, values);
      if (!m->space->counted[t]) continue;
      if (UNLIKELY(!rows++))
        EACH_CHANNEL(i)
          EACH_VEC(k) base[i][k] = values[i][k] * -scale;
      EACH_CHANNEL(i)
        EACH_VEC(k) {
          const Reals deviation = fused(values[i][k], splat_real(scale), base[i][k]),
                      change = deviation - last[i][k];
          last[i][k] = deviation;
          sum[i][k] += deviation;
          squares[i][k] = fused(deviation, deviation, squares[i][k]);
          changes[i][k] = fused(change, change, changes[i][k]);
          jump = farthest(jump, change);
        }
      m->space->jumps[t] = highest(as_uints(jump));  // the same from every lane
    }
  }
  const uint32_t peak_bits = highest(as_uints(peak)), all_bits = union_of(used_bits);
  EACH_CHANNEL_SELDOM(i)
    EACH_LANE(l) {
      const float mean = LANE(sum[i], l) / (float)MAX(rows, 1);
      out->mean[i][l] = (mean - LANE(base[i], l)) / scale;
      out->squares[i][l] = LANE(squares[i], l) - mean * LANE(sum[i], l);
      out->changes[i][l] = LANE(changes[i], l);
    }
  ONE_LANE out->scale = scale, out->rows = rows, out->peak = peak_bits, out->used_bits = all_bits;
  sync_lanes();
}

#define JUMPS_EACH (TKV2_BLOCK / LANES)

INLINE uint32_t count_jumps(Uints jumps[JUMPS_EACH][VECS], uint32_t above) {
  Uints count = splat(0);
  UNROLL_ON_GPU for (int j = 0; j < JUMPS_EACH; j++) EACH_VEC(k) count +=
      pick(below(splat(above), jumps[j][k]), splat(1), splat(0));
  return total(count);
}

// A repeat, such as padding, differs from the row before it by bf16's rounding at most.
INLINE void find_usual_jump(Uints jumps[JUMPS_EACH][VECS], Tkv2Moments* out) {
  Uints means[VECS];
  EACH_LANE(l) {
    LANE(means, l) = 0;
    EACH_CHANNEL_SELDOM(i) LANE(means, l) = MAX(LANE(means, l), bits_of(fabsf(out->mean[i][l])));
  }
  EACH_VEC(k) means[0] = most(means[0], means[k]);
  const uint32_t moving =
      count_jumps(jumps, bits_of(float_of(highest(means[0])) * 0x1p-7f * out->scale));
  uint32_t median = 0;  // positive floats are ordered like their bits
  NO_UNROLL for (uint32_t bit = 1u << 30; bit >= 1u << 20;
                 bit >>= 1) if (2 * count_jumps(jumps, median | bit) > moving) median |= bit;
  ONE_LANE out->usual_jump = float_of(median) / out->scale, out->moving = moving;
}

// Stops counting the rows on both sides of the largest jumps, if those are few. Gives whether it
// did.
INLINE int drop_outliers(MeasureSpace* space, uint32_t tokens, Tkv2Moments* out) {
  Uints jumps[JUMPS_EACH][VECS], largest = splat(0);
  UNROLL_ON_GPU for (int j = 0; j < JUMPS_EACH; j++) {
    EACH_LANE(l) {
      const uint32_t t = j * LANES + l;
      LANE(jumps[j], l) = t < tokens && space->counted[t] ? space->jumps[t] : 0;
    }
    EACH_VEC(k) largest = most(largest, jumps[j][k]);
  }
  find_usual_jump(jumps, out);
  const uint32_t top = highest(largest), rows = out->rows;
  const uint32_t bound =
      top >= F32_INFINITY ? F32_INFINITY - 1 : bits_of(float_of(top) / OUTLIER_FACTOR);
  const uint32_t count = count_jumps(jumps, bound);
  if (!count || count > MAX(rows / OUTLIER_SHARE, 2) || rows < 2 * count + 3) return 0;
  sync_lanes();
  ONE_LANE for (uint32_t t = 0, before = 0; t < tokens; t++) {
    if (!space->counted[t]) continue;
    if (space->jumps[t] > bound) space->counted[before] = space->counted[t] = 0;
    before = t;
  }
  sync_lanes();
  return 1;
}

// Gives the faults.
INLINE uint32_t measure_tile(const Tkv2Work* work, const Tkv2Job* job, uint32_t number,
                             const Place* place, MeasureSpace* space) {
  Measuring m;
  m.work = work, m.tile = tile_of(job, number), m.space = space, m.faults = 0;
  Tkv2Moments* out = work->moments + job->first_tile + number;
  open_rows(&m.rows, work, &m.tile, place, space->addresses, space->queue);
  // If there are only sinks, they count after all; but not the first, unless it is alone.
  const uint32_t sinks = m.tile.first                     ? 0
                         : job->array_tokens > job->sinks ? job->sinks
                                                          : job->array_tokens > 1;
  sync_lanes();
  EACH_LANE(l)
    for (uint32_t t = l; t < TKV2_BLOCK; t += LANES) space->counted[t] = t >= sinks;
  float scale = 1;
  NO_UNROLL for (int round = 0;; round++) {
    WITH_COUPLING(m.rows, m.rows.coupled, add_up, &m, scale, out);
    // Squares of very large or very small values leave f32's range, so those are scaled first.
    const uint32_t peak = out->peak, exponent = MIN(MAX(peak >> 23, 1), 253);
    if (scale == 1 && peak && peak < F32_INFINITY && (exponent < 127 - 30 || exponent > 127 + 50))
      scale = float_of((exponent < 127 ? 254 - exponent : 254 + 50 - exponent) << 23);
    else if (!drop_outliers(space, m.tile.tokens, out) || round >= OUTLIER_ROUNDS)
      return m.faults;
  }
}
