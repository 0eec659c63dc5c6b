// The encoder's first stage: sums up one tile as Tkv2Moments, from which tkv2/tabulate.h chooses
// the step and the models. It also records each row's size, by which tkv2/marking.h finds the zero
// rows and the small rows. `measure_tile`, at the end, is the entry.
//
// Values are measured with RoPE undone. Sinks are not counted, nor are tokens that are all zero,
// nor outliers: they would coarsen the step, and widen the models, for everything else. A tile is
// read once, and again whenever tokens turn out not to count. Each lane sums its own channels in
// token order, so that every path gets the same bits.
#pragma once
#include "tkv2/rows.h"

// A token's "jump" is its largest change from the counted token before it. Jumps are outliers if
// they stand far above all the rest: those over max_jump / OUTLIER_FACTOR must be at most one in
// OUTLIER_SHARE, or two. These are tuned. Lower values protect the step from milder outliers, but
// leave more of an ordinary heavy tail out of the models, where it costs escapes.
#define OUTLIER_FACTOR 5.0f
#define OUTLIER_SHARE 16
#define OUTLIER_ROUNDS 3      // each round reads the tile again, and can drop a lower tier of them
#define BF16_EPSILON 0x1p-7f  // a jump under this share of the largest mean is only rounding
// While a tile's peak has an exponent between these, its sums of squares stay well within f32.
#define MIN_EXPONENT (-30)
#define MAX_EXPONENT 50

// The loop over groups needs this of each head. It is worked out once for the tile.
typedef struct {
  Tkv2RowSize* row_sizes;
  uint32_t first_lane, lanes;
} MeasuredHead;

typedef struct {
  char* addresses[GROUP];
  MeasuredHead heads[LANES];
  uint32_t jumps[TKV2_BLOCK];   // each counted token's jump, as f32 bits
  uint8_t counted[TKV2_BLOCK];  // 1 for each token that counts
  // These are bf16. With the spare entries, neighbouring tokens are in different banks of shared
  // memory when each is read 16 bytes at a time.
  uint16_t __attribute__((aligned(16))) lane_peaks[GROUP][LANES + 8];
} MeasureScratch;

typedef struct {
  const Tkv2Work* work;
  Tile tile;
  Rows rows;
  MeasureScratch* scratch;
  uint32_t heads, faults;
} TileMeasurer;

// The peaks are added up in so many interleaved sums, which a CPU keeps in a vector.
#define PARTIAL_SUMS 8

INLINE Tkv2RowSize row_size_from(const uint16_t* lane_peaks, uint32_t lanes) {
  uint32_t peaks[PARTIAL_SUMS] = {0};
  float sums[PARTIAL_SUMS] = {0};
  UNROLL for (uint32_t first = 0; first < LANES; first += PARTIAL_SUMS) {
    if (first >= lanes) break;
    UNROLL_ON_GPU for (uint32_t i = 0; i < PARTIAL_SUMS; i++) {
      const uint32_t lane_peak = first + i < lanes ? (uint32_t)lane_peaks[first + i] << 16 : 0;
      peaks[i] = MAX(peaks[i], lane_peak);
      sums[i] = first ? sums[i] + float_of(lane_peak) : float_of(lane_peak);
    }
  }
  UNROLL for (uint32_t half = PARTIAL_SUMS / 2; half; half /= 2) {
    UNROLL for (uint32_t i = 0; i < half; i++) peaks[i] = MAX(peaks[i], peaks[i + half]),
                                               sums[i] += sums[i + half];
  }
  return (bits_of(sums[0]) & 0xffff0000) | peaks[0] >> 16;
}

// Turns the peaks of a group's lanes into the sizes of its rows. Here a lane takes a token.
INLINE void record_row_sizes(TileMeasurer* m, uint32_t group) {
  sync_lanes();
  NO_UNROLL for (uint32_t h = 0; h < m->heads; h++) {
    const MeasuredHead head = m->scratch->heads[h];
    EACH_LANE(l) {
      if (group + l >= m->tile.tokens) continue;
      const uint16_t* peaks = m->scratch->lane_peaks[l];
      // With a start and a count that the compiler knows, the usual case takes wide loads.
      head.row_sizes[group + l] = head.lanes == LANES
                                      ? row_size_from(peaks, LANES)
                                      : row_size_from(peaks + head.first_lane, head.lanes);
    }
  }
  sync_lanes();
}

// What a pass over a tile has found so far. Sums are of the counted tokens times `scale`. They are
// taken about the first of those, since a channel's mean can dwarf its deviation.
typedef struct {
  Floats base[4][VECS], last[4][VECS], sum[4][VECS], squares[4][VECS], changes[4][VECS], peak;
  Uints used_bits;
  Angles angles;
  Floats scale[VECS];
  uint32_t rows;  // how many were counted
} Sums;

// Loads row `index` of the group, notes its lanes' peaks, and gives its deviations from the base.
INLINE void inspect_row(int access, int rotated, const TileMeasurer* m, Sums* s, int32_t index,
                        const PendingRow* pending, Floats values[4][VECS]) {
  load_values(&m->rows, index, access, pending, values);
  Uints lane_peaks[VECS];
  EACH_VEC(k) {
    Floats lane_peak = magnitude(values[0][k]);
    UNROLL for (int i = 1; i < 4; i++) lane_peak = max_magnitude(lane_peak, values[i][k]);
    s->peak = max_magnitude(s->peak, lane_peak);
    // This rounds up to bf16, which a bf16 source does not need.
    lane_peaks[k] = as_uints(lane_peak) + (access == BY_BF16_WORDS ? 0 : 0xffff);
  }
  EACH_LANE(l) m->scratch->lane_peaks[index][l] = LANE(lane_peaks, l) >> 16;
  if (access == BY_ELEMENTS)  // which f32 sources always are
    EACH_CHANNEL_VEC(i, k) s->used_bits |= as_uints(values[i][k]);
  centre_row(rotated, &s->angles, s->scale, s->base, values);
}

// Adds a token to the sums, and gives its jump.
INLINE uint32_t count_row(Sums* s, Floats deviations[4][VECS]) {
  Floats jump = splat_float(0);
  EACH_CHANNEL_VEC(i, k) {
    const Floats deviation = deviations[i][k], change = deviation - s->last[i][k];
    s->last[i][k] = deviation;
    s->sum[i][k] += deviation;
    s->squares[i][k] = fmadd(deviation, deviation, s->squares[i][k]);
    s->changes[i][k] = fmadd(change, change, s->changes[i][k]);
    jump = i || k ? max_magnitude(jump, change) : magnitude(change);
  }
  s->rows++;
  return reduce_max(as_uints(jump));
}

// Gives a bit for each counted token of the group.
INLINE uint32_t counted_in(const MeasureScratch* scratch, uint32_t group) {
  Uints bits[VECS];
  EACH_LANE(l) LANE(bits, l) = (uint32_t)scratch->counted[group + l] << l;
  EACH_VEC(k) bits[0] |= bits[k];
  return reduce_or(bits[0]);
}

INLINE void accumulate_group(int access, int rotated, const TileMeasurer* m, Sums* s,
                             uint32_t group) {
  const uint32_t counted = counted_in(m->scratch, group);
  uint32_t* jumps = m->scratch->jumps + group;  // all lanes store the same there
  PendingRow pending[ROWS_IN_FLIGHT];
  Floats values[4][VECS];
  // The index is signed, so that the compiler need not allow for `index + r` to wrap around.
  NO_UNROLL for (int32_t index = 0, count = m->rows.count; index < count;) {
    if (access != BY_ELEMENTS && ROWS_IN_FLIGHT > 1 && s->rows) {
      // The counted rows that follow without a gap are taken several at a time.
      const uint32_t run = count_ones(counted >> index & ~((counted >> index) + 1));
      const int32_t end = index + run / ROWS_IN_FLIGHT * ROWS_IN_FLIGHT;
      NO_UNROLL for (; index < end; index += ROWS_IN_FLIGHT) {
        EACH_IN_FLIGHT(r) request_row(&m->rows, index + r, 1, access, pending + r);
        prefetch_in_group(&m->rows, index + ROWS_AHEAD, access);
        EACH_IN_FLIGHT(r) {
          inspect_row(access, rotated, m, s, index + r, pending + r, values);
          jumps[index + r] = count_row(s, values);
        }
      }
      if (index == count) break;
    }
    request_row(&m->rows, index, 1, access, pending);
    inspect_row(access, rotated, m, s, index, pending, values);
    if (counted >> index & 1) {
      if (UNLIKELY(!s->rows))  // The base was 0 until now.
        EACH_CHANNEL_VEC(i, k) s->base[i][k] = values[i][k], values[i][k] = splat_float(0);
      jumps[index] = count_row(s, values);
    }
    index++;
  }
}

// Reads the tile once, and sums up its counted tokens times `scale`.
INLINE void accumulate(int access, int rotated, TileMeasurer* m, float scale, Tkv2Moments* out) {
  const Tkv2Job* job = m->tile.job;
  Sums s = {};
  EACH_VEC(k) s.scale[k] = splat_float(scale);
  if (rotated) set_angles(s.angles.step_cos, s.angles.step_sin, m->work, &m->tile, -(uint64_t)1);
  for (uint32_t group = 0;; group += GROUP) {
    // A group's first rows are on their way while the one before is finished.
    if (group < m->tile.tokens) {
      find_source_rows(&m->rows, m->work, &m->tile, group, &m->faults);
      UNROLL for (int r = 0; r < ROWS_AHEAD; r += ROWS_IN_FLIGHT)
          prefetch_in_group(&m->rows, r, access);
    }
    if (group) record_row_sizes(m, group - GROUP);
    if (group >= m->tile.tokens) break;
    if (rotated) {
      set_angles(s.angles.cos, s.angles.sin, m->work, &m->tile,
                 -(job->start + m->tile.first + group));
      scale_angles(&s.angles, s.scale);
    }
    accumulate_group(access, rotated, m, &s, group);
  }
  const uint32_t peak_bits = reduce_max(as_uints(s.peak)), all_bits = reduce_or(s.used_bits);
  EACH_CHANNEL_LANE(i, l) {
    const float mean = LANE(s.sum[i], l) / (float)MAX(s.rows, 1);
    out->mean[i][l] = (mean + LANE(s.base[i], l)) * reciprocal_of_power(scale);
    out->squares[i][l] = LANE(s.squares[i], l) - mean * LANE(s.sum[i], l);
    out->changes[i][l] = LANE(s.changes[i], l);
  }
  ONE_LANE out->scale = scale, out->rows = s.rows, out->peak = peak_bits, out->used_bits = all_bits;
  sync_lanes();
}

// Calls `accumulate` with constants that leave a usual tile's loop only what it needs.
INLINE void measure_once(TileMeasurer* m, const Place* place, float scale, Tkv2Moments* out) {
  const int rotated = m->tile.job->rotated;
  open_rows(&m->rows, m->work, &m->tile, place, m->scratch->addresses);
  if (m->tile.lanes == LANES && has_bf16_words(&m->rows)) {
    use_all_lanes(&m->rows.word_pair, 1);
    if (rotated)
      accumulate(BY_BF16_WORDS, 1, m, scale, out);
    else
      accumulate(BY_BF16_WORDS, 0, m, scale, out);
  } else if (m->rows.access == BY_WORDS) {
    accumulate(BY_WORDS, rotated, m, scale, out);
  } else {
    accumulate(BY_ELEMENTS, rotated, m, scale, out);
  }
}

#define JUMPS_EACH (TKV2_BLOCK / LANES)

// Counts the jumps above `bound`. Each lane holds every 32nd token's.
INLINE uint32_t count_jumps(Uints jumps[JUMPS_EACH][VECS], uint32_t bound) {
  Uints count = splat(0);
  UNROLL_ON_GPU for (int j = 0; j < JUMPS_EACH; j++) {
    EACH_VEC(k) count += where(less_than(splat(bound), jumps[j][k]), splat(1), splat(0));
  }
  return reduce_add(count);
}

// Finds the median jump, leaving out tokens that repeat the one before, such as padding.
INLINE void find_median_jump(Uints jumps[JUMPS_EACH][VECS], Tkv2Moments* out) {
  Uints means[VECS];
  EACH_LANE(l) {
    LANE(means, l) = 0;
    EACH_CHANNEL_SELDOM(i) LANE(means, l) = MAX(LANE(means, l), bits_of(fabsf(out->mean[i][l])));
  }
  EACH_VEC(k) means[0] = max(means[0], means[k]);
  const uint32_t moving =
      count_jumps(jumps, bits_of(float_of(reduce_max(means[0])) * BF16_EPSILON * out->scale));
  // Positive floats are ordered like their bits, so this bisects on the exponent and the top three
  // bits of the mantissa.
  uint32_t median = 0;
  NO_UNROLL for (uint32_t bit = 1u << 30; bit >= 1u << 20; bit >>= 1) {
    if (2 * count_jumps(jumps, median | bit) > moving) median |= bit;
  }
  const float median_jump = float_of(median) * reciprocal_of_power(out->scale);
  ONE_LANE out->median_jump = median_jump, out->moving = moving;
}

// Stops counting the tokens on both sides of each outlying jump, if at least three tokens remain.
// Gives whether it did.
INLINE int drop_outliers(MeasureScratch* scratch, uint32_t tokens, Tkv2Moments* out) {
  Uints jumps[JUMPS_EACH][VECS], largest = splat(0);
  UNROLL_ON_GPU for (int j = 0; j < JUMPS_EACH; j++) {
    EACH_LANE(l) {
      const uint32_t t = j * LANES + l;
      LANE(jumps[j], l) = t < tokens && scratch->counted[t] ? scratch->jumps[t] : 0;
    }
    EACH_VEC(k) largest = max(largest, jumps[j][k]);
  }
  find_median_jump(jumps, out);
  const uint32_t top = reduce_max(largest), rows = out->rows;
  const uint32_t bound =
      top >= F32_INFINITY ? F32_INFINITY - 1 : bits_of(float_of(top) / OUTLIER_FACTOR);
  const uint32_t count = count_jumps(jumps, bound);
  if (!count || count > MAX(rows / OUTLIER_SHARE, 2) || rows < 2 * count + 3) return 0;
  sync_lanes();
  ONE_LANE for (uint32_t t = 0, before = 0; t < tokens; t++) {
    if (!scratch->counted[t]) continue;
    if (scratch->jumps[t] > bound) scratch->counted[before] = scratch->counted[t] = 0;
    before = t;
  }
  sync_lanes();
  return 1;
}

// Notes whether the tile has zero rows, and how small the others get. Stops counting the tokens
// that are all zero, and gives whether it did.
INLINE int drop_zeros(const TileMeasurer* m, Tkv2Moments* out) {
  const uint32_t tokens = m->tile.tokens, all = (1u << JUMPS_EACH) - 1;
  // A lane takes every 32nd token, and has a bit for each in `any_zero` and `all_zero`. `inverse`
  // is the complement of the smallest size's bits, so that a maximum over the lanes finds the
  // minimum.
  Uints any_zero[VECS], all_zero[VECS], inverse[VECS];
  EACH_VEC(k) any_zero[k] = inverse[k] = splat(0), all_zero[k] = splat(all);
  NO_UNROLL for (uint32_t h = 0; h < m->heads; h++) {
    const MeasuredHead head = m->scratch->heads[h];
    EACH_LANE(l) {
      uint32_t zeros = 0, min_size = F32_INFINITY;
      UNROLL_ON_GPU for (uint32_t j = 0; j < JUMPS_EACH; j++) {
        if (j * LANES + l >= tokens) continue;
        const Tkv2RowSize size = head.row_sizes[j * LANES + l];
        zeros |= is_zero_row(size) << j;
        if (!is_zero_row(size)) min_size = MIN(min_size, size);
      }
      LANE(any_zero, l) |= zeros, LANE(all_zero, l) &= zeros;
      LANE(inverse, l) = MAX(LANE(inverse, l), ~bits_of(sum_of_peaks(min_size) / head.lanes));
    }
  }
  EACH_VEC(k) any_zero[0] |= any_zero[k], inverse[0] = max(inverse[0], inverse[k]);
  const uint32_t has_zeros = reduce_max(any_zero[0]) != 0, min_size = ~reduce_max(inverse[0]);
  ONE_LANE out->has_zeros = has_zeros, out->min_size = float_of(min_size);
  if (!has_zeros) return 0;
  Uints dropped[VECS];
  EACH_LANE(l) {
    LANE(dropped, l) = 0;
    for (uint32_t t = l; t < tokens; t += LANES)
      if (LANE(all_zero, l) >> t / LANES & m->scratch->counted[t])
        m->scratch->counted[t] = 0, LANE(dropped, l) = 1;
  }
  sync_lanes();
  EACH_VEC(k) dropped[0] |= dropped[k];
  return reduce_max(dropped[0]);
}

// Measures the job's tile `number`, and gives the faults.
INLINE uint32_t measure_tile(const Tkv2Work* work, const Tkv2Job* job, uint32_t number,
                             const Place* place, MeasureScratch* scratch) {
  TileMeasurer m;
  m.work = work, m.tile = tile_of(job, number), m.scratch = scratch, m.faults = 0;
  Tkv2Moments* out = work->moments + job->first_tile + number;
  m.heads = heads_in(&m.tile);
  // If there are only sinks, they count after all; but not the first, unless it is alone.
  const uint32_t sinks = m.tile.first                     ? 0
                         : job->array_tokens > job->sinks ? job->sinks
                                                          : job->array_tokens > 1;
  sync_lanes();
  EACH_LANE(l) {
    for (uint32_t t = l; t < TKV2_BLOCK; t += LANES)
      scratch->counted[t] = t >= sinks && t < m.tile.tokens;
    if (l >= m.heads) continue;
    const HeadPart part = part_of(&m.tile, l);
    const MeasuredHead head = {row_sizes_of(work, &m.tile, l), part.first_lane, part.lanes};
    scratch->heads[l] = head;
  }
  float scale = 1;
  NO_UNROLL for (int round = 0;;) {
    measure_once(&m, place, scale, out);
    if (drop_zeros(&m, out)) continue;
    // Squares of very small or very large values leave f32's range. The tile is then read again
    // with a scale that brings its peak to 2^0, or down to 2^MAX_EXPONENT. Exponents are
    // biased by 127 here, so the field 254 - e is the reciprocal of the field e.
    const uint32_t peak = out->peak, exponent = MIN(MAX(peak >> 23, 1), 253);
    if (scale == 1 && peak && peak < F32_INFINITY &&
        (exponent < 127 + MIN_EXPONENT || exponent > 127 + MAX_EXPONENT))
      scale = float_of((exponent < 127 ? 254 - exponent : 254 + MAX_EXPONENT - exponent) << 23);
    else if (!drop_outliers(scratch, m.tile.tokens, out) || round++ >= OUTLIER_ROUNDS)
      return m.faults;
  }
}
