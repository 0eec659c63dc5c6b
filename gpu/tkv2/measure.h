// Sums up one tile for the choice of the step and the models, which tkv2_tabulate.h then makes.
//
// Sinks are not counted, nor tokens that are all zero. Nor are a few tokens that differ from their
// neighbours far more than all the others do: they would coarsen the step, and widen the models,
// for everything else. It also leaves each row's size, by which tkv2_marking.h finds rows to set
// apart.
#pragma once
#include "tkv2/rows.h"

#define OUTLIER_FACTOR 5.0f
#define OUTLIER_SHARE 16  // at most one token in this many
#define OUTLIER_ROUNDS 3

// What the loop over groups needs of a head, worked out once for the tile.
typedef struct {
  Tkv2RowSize* row_sizes;
  uint32_t first_lane, lanes;
} MeasuredHead;

typedef struct {
  char* addresses[GROUP];
  uint64_t queue[QUEUE_BYTES / 8];
  MeasuredHead heads[LANES];
  uint32_t jumps[TKV2_BLOCK];  // the f32 bits of a row's largest change from the last counted one
  uint8_t counted[TKV2_BLOCK];
  // As bf16, for the group's tokens. Two spare entries put each token's first in a bank of its own.
  uint16_t lane_peaks[GROUP][LANES + 2];
} MeasureSpace;

typedef struct {
  const Tkv2Work* work;
  Tile tile;
  Rows rows;
  MeasureSpace* space;
  uint32_t heads, faults;
} Measuring;

INLINE Tkv2RowSize row_size_from(const uint16_t* lane_peaks, uint32_t lanes) {
  uint32_t peak = 0;
  float sum = 0;
  UNROLL_ON_GPU for (uint32_t lane = 0; lane < lanes; lane++) {
    const uint32_t own = (uint32_t)lane_peaks[lane] << 16;
    peak = MAX(peak, own), sum += float_of(own);
  }
  return (bits_of(sum) & 0xffff0000) | peak >> 16;
}

// Turns the peaks of a group's lanes into the sizes of its rows. Here a lane takes a token.
INLINE void keep_row_sizes(Measuring* m, uint32_t group) {
  sync_lanes();
  NO_UNROLL for (uint32_t h = 0; h < m->heads; h++) {
    const MeasuredHead head = m->space->heads[h];
    EACH_LANE(l) {
      if (l >= m->rows.count) continue;
      const uint16_t* peaks = m->space->lane_peaks[l] + head.first_lane;
      // A count that the compiler knows lets it unroll the usual case whole.
      head.row_sizes[group + l] =
          head.lanes == LANES ? row_size_from(peaks, LANES) : row_size_from(peaks, head.lanes);
    }
  }
}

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
      Uints lane_peaks[VECS];
      EACH_VEC(k) {
        Reals lane_peak = magnitude(values[0][k]);
        UNROLL for (int i = 1; i < 4; i++) lane_peak = farthest(lane_peak, values[i][k]);
        peak = farthest(peak, lane_peak);
        lane_peaks[k] = as_uints(lane_peak) + (coupled == USUAL ? 0 : 0xffff);
      }
      EACH_LANE(l) m->space->lane_peaks[own][l] = LANE(lane_peaks, l) >> 16;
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
          jump = i || k ? farthest(jump, change) : magnitude(change);
        }
      m->space->jumps[t] = highest(as_uints(jump));  // the same from every lane
    }
    keep_row_sizes(m, group);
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

// Notes whether the tile has zero rows, and how small the others get. Stops counting the tokens
// that are all zero, and gives whether it did.
INLINE int drop_zeros(const Measuring* m, Tkv2Moments* out) {
  const uint32_t tokens = m->tile.tokens, all = (1u << JUMPS_EACH) - 1;
  // A lane takes every 32nd token, and has a bit for each in the first two of these.
  Uints any_zero[VECS], all_zero[VECS], inverse[VECS];  // the least size has the highest inverse
  EACH_VEC(k) any_zero[k] = inverse[k] = splat(0), all_zero[k] = splat(all);
  NO_UNROLL for (uint32_t h = 0; h < m->heads; h++) {
    const MeasuredHead head = m->space->heads[h];
    EACH_LANE(l) {
      uint32_t zeros = 0, least_size = F32_INFINITY;
      UNROLL_ON_GPU for (uint32_t j = 0; j < JUMPS_EACH; j++) {
        if (j * LANES + l >= tokens) continue;
        const Tkv2RowSize size = head.row_sizes[j * LANES + l];
        zeros |= is_zero_row(size) << j;
        if (!is_zero_row(size)) least_size = MIN(least_size, size);
      }
      LANE(any_zero, l) |= zeros, LANE(all_zero, l) &= zeros;
      LANE(inverse, l) = MAX(LANE(inverse, l), ~bits_of(sum_of_peaks(least_size) / head.lanes));
    }
  }
  EACH_VEC(k) any_zero[0] |= any_zero[k], inverse[0] = most(inverse[0], inverse[k]);
  const uint32_t has_zeros = highest(any_zero[0]) != 0, least_size = ~highest(inverse[0]);
  ONE_LANE out->has_zeros = has_zeros, out->least_size = float_of(least_size);
  if (!has_zeros) return 0;
  Uints dropped[VECS];
  EACH_LANE(l) {
    LANE(dropped, l) = 0;
    for (uint32_t t = l; t < tokens; t += LANES)
      if (LANE(all_zero, l) >> t / LANES & m->space->counted[t])
        m->space->counted[t] = 0, LANE(dropped, l) = 1;
  }
  sync_lanes();
  EACH_VEC(k) dropped[0] |= dropped[k];
  return highest(dropped[0]);
}

// Gives the faults.
INLINE uint32_t measure_tile(const Tkv2Work* work, const Tkv2Job* job, uint32_t number,
                             const Place* place, MeasureSpace* space) {
  Measuring m;
  m.work = work, m.tile = tile_of(job, number), m.space = space, m.faults = 0;
  Tkv2Moments* out = work->moments + job->first_tile + number;
  open_rows(&m.rows, work, &m.tile, place, space->addresses, space->queue);
  m.heads = heads_in(&m.tile);
  // If there are only sinks, they count after all; but not the first, unless it is alone.
  const uint32_t sinks = m.tile.first                     ? 0
                         : job->array_tokens > job->sinks ? job->sinks
                                                          : job->array_tokens > 1;
  sync_lanes();
  EACH_LANE(l) {
    for (uint32_t t = l; t < TKV2_BLOCK; t += LANES) space->counted[t] = t >= sinks;
    if (l >= m.heads) continue;
    const HeadPart part = part_of(&m.tile, l);
    const MeasuredHead head = {row_sizes_of(work, &m.tile, l), part.first_lane, part.lanes};
    space->heads[l] = head;
  }
  float scale = 1;
  NO_UNROLL for (int round = 0;;) {
    WITH_COUPLING(m.rows, m.rows.coupled, 0, add_up, &m, scale, out);
    if (drop_zeros(&m, out)) continue;
    // Squares of very large or very small values leave f32's range, so those are scaled first.
    const uint32_t peak = out->peak, exponent = MIN(MAX(peak >> 23, 1), 253);
    if (scale == 1 && peak && peak < F32_INFINITY && (exponent < 127 - 30 || exponent > 127 + 50))
      scale = float_of((exponent < 127 ? 254 - exponent : 254 + 50 - exponent) << 23);
    else if (!drop_outliers(space, m.tile.tokens, out) || round++ >= OUTLIER_ROUNDS)
      return m.faults;
  }
}
