// The encoder's second stage: turns the moments of an array's tiles into its spread, its step and
// its table piece. `tabulate`, at the end, is the entry.
//
// One thread block does this on the GPU, and one thread in C. The includer defines
// EACH_OF(i, count), which shares a loop out, and cta_sum and cta_max, which are also barriers
// (common/cta.cuh). Both write the same table.
//
// None of these choices binds a decoder, but changing a constant changes the bytes. The constants
// for the spread decide how fine the step is. Those for the models affect only the size.
#pragma once
#include "tkv2/tile.h"

#define ONE_THREAD EACH_OF(once, 1)

// The spread is at most this many times the median channel's deviation. It is tuned: a lower cap
// gives ordinary channels a finer step beside a few large ones, and costs bits.
#define CHANNEL_CAP 1.8
#define NOISE 0x1p-20f  // a channel that varies less, relative to the largest mean, is constant
// These tuned ratios tell large tokens from a smooth cache (`cap_by_jumps`). Lower ones catch
// milder cases, but give more smooth caches a finer step than they need.
#define TOKEN_CAP 2.0f
#define SMOOTH_CAP 8.0f
#define UNEVEN_JUMPS 1.5
// As a linear fit, the largest change among n normal channels is this many deviations.
#define LARGEST_CHANGE(log2_n) (1.25f + 0.34f * (float)(log2_n))
// A value is off by step / 2 at most, or by step / sqrt(2) once RoPE has mixed a pair. Both factors
// are rounded down.
#define STEP_PER_MAX_ERROR(rotated) ((rotated) ? 1.414213 : 1.999999)
// This share of the peak is set aside from `max_error`, for f32's rounding and for RoPE's angles.
#define ARITHMETIC_ERROR(rotated) ((rotated) ? 0x1p-16 : 0x1p-21)
// Steps and peaks stay between these, so that 1 / step and the decoder's sums are normal f32s.
#define MIN_STEP 0x1p-120
#define MAX_MAGNITUDE 0x1p124
#define ROUNDING_VARIANCE (1.0f / 12)  // that of an error spread evenly over one step
// Under this variance, a deviation of a quarter of a step, a channel nearly always rounds alike.
#define NARROW_VARIANCE 0.06f
#define ALTERNATING 0.25f  // the variance of a channel that alternates between two integers
// Rounding's effect on a variance is fitted by these multiples of variance * mean_square.
enum { NOISE_FIT = 4, NARROW_FIT = 24 };
// The lossless tables' ratios of mean to deviation are 0.1, 0.55, 1.1, 1.85, 3.2 and 6.3. These
// bounds lie between them, so this gives the index of the nearest.
#define NEAREST_RATIO(m, d) \
  ((m > 0.3f * d) + (m > 0.8f * d) + (m > 1.4f * d) + (m > 2.4f * d) + (m > 4.5f * d))
#define THIRD_OF_OCTAVE(x) ((x > 1.26f) + (x > 1.587f))  // for x in [1, 2): 2^(1/3) and 2^(2/3)
#define VERBATIM_CLASS 13  // its deviation is 4 symbols, or two octaves, around the RMS
#define NARROW_DIM 8       // in fewer channels, ordinary rows would often look small by chance

INLINE int channel_exists(const Tkv2Work* work, const Tkv2Job* job, uint32_t c) {
  return channel_of(pairs_of(work, job, c / 4), c % 4) >= 0;
}

#define BLOCKS_AT_ONCE (2 * ROWS_IN_FLIGHT)

// Merges the moments of channel `i` of lane `l` over all blocks. Their means are taken about the
// first that counts, since a channel's mean can dwarf its deviation. The correlation is
// 1 - mean(change^2) / (2 * variance). With a single token there is no deviation, and the value's
// magnitude stands in for it.
INLINE Tkv2Channel merge_moments(const Tkv2Moments* tiles, uint32_t blocks, uint32_t strips,
                                 uint32_t i, uint32_t l) {
  double rows = 0, base = 0, sum = 0, squares = 0, changes = 0;
  NO_UNROLL for (uint32_t first = 0; first < blocks; first += BLOCKS_AT_ONCE) {
    struct {
      float mean, squares, changes, scale;
      uint32_t rows;
    } loaded[BLOCKS_AT_ONCE];  // all at once, so that the loads overlap
    UNROLL_ON_GPU for (uint32_t b = 0; b < BLOCKS_AT_ONCE; b++) {
      const Tkv2Moments* tile = tiles + (uint64_t)MIN(first + b, blocks - 1) * strips;
      const uint32_t exists = -(uint32_t)(first + b < blocks);  // Other blocks are made empty.
      loaded[b].mean = tile->mean[i][l], loaded[b].scale = tile->scale;
      loaded[b].squares = float_of(bits_of(tile->squares[i][l]) & exists);
      loaded[b].changes = float_of(bits_of(tile->changes[i][l]) & exists);
      loaded[b].rows = tile->rows & exists;
    }
    double gap_times_rows[BLOCKS_AT_ONCE], rows_before[BLOCKS_AT_ONCE];
    UNROLL_ON_GPU for (uint32_t b = 0; b < BLOCKS_AT_ONCE; b++) {
      const double count = loaded[b].rows, reciprocal = reciprocal_of_power(loaded[b].scale);
      const double unscale = reciprocal * reciprocal;
      base = rows ? base : loaded[b].mean;
      const double offset = count ? loaded[b].mean - base : 0;
      gap_times_rows[b] = count ? offset * rows - sum : 0, rows_before[b] = rows;
      rows += count, sum += count * offset;
      squares += MAX(loaded[b].squares, 0) * unscale + count * offset * offset;
      changes += loaded[b].changes * unscale;
    }
    // A tile's first token is predicted by the mean alone. The gap between the tile's mean and that
    // of all earlier tiles stands in for its change. A division in the loop above would be a
    // branch, and the GPU's compiler would put the loads off until after it.
    UNROLL_ON_GPU for (uint32_t b = 0; b < BLOCKS_AT_ONCE; b++) {
      const double gap = gap_times_rows[b] / MAX(rows_before[b], 1);
      changes += gap * gap;
    }
  }
  const double mean_offset = sum / MAX(rows, 1), mean = base + mean_offset;
  squares = MAX(squares - mean_offset * sum, 0);
  Tkv2Channel channel = {0, (float)fabs(mean), 0};
  if (rows > 1) channel.mean = (float)mean, channel.deviation = (float)sqrt(squares / rows);
  if (squares > 0 && rows > 1)
    channel.correlation = (float)(1 - changes / (rows - 1) / (2 * squares / rows));
  return channel;
}

INLINE double count_above(const Tkv2Channel* channels, uint32_t count, float bound) {
  uint32_t above = 0;
  EACH_OF(c, count) above += channels[c].deviation > bound;
  return cta_sum(above);
}

// Gives min(RMS of the channels' deviations, CHANNEL_CAP * their median), where the median leaves
// out constant channels. `real_count` is how many of the `count` channels exist.
INLINE float spread_of(const Tkv2Channel* channels, uint32_t count, uint32_t real_count) {
  double variance = 0;
  uint32_t largest_mean = 0;
  EACH_OF(c, count) {
    variance += (double)channels[c].deviation * channels[c].deviation;
    largest_mean = MAX(largest_mean, bits_of(fabsf(channels[c].mean)));
  }
  const double rms = sqrt(cta_sum(variance) / real_count);
  const double varying = count_above(channels, count, NOISE * float_of(cta_max(largest_mean)));
  if (!varying) return 0;
  if (2 * count_above(channels, count, (float)(rms / CHANNEL_CAP)) >= varying) return (float)rms;
  // Positive floats are ordered like their bits, so this bisects on all but the lowest eight.
  uint32_t median = 0;
  for (uint32_t bit = 1u << 30; bit >= 1u << 8; bit >>= 1)
    if (2 * count_above(channels, count, float_of(median | bit)) >= varying) median |= bit;
  return (float)(CHANNEL_CAP * float_of(median));
}

// Large tokens that the tiles did not drop, such as a run of padding, must not widen the spread
// either. They do not move the median jump, so that gives a second estimate of the deviation:
//
//   typical  = the geometric mean of the tiles' median jumps / jump_per_deviation
//   rms_jump = sqrt(mean over the channels of deviation^2 * (1 - correlation))
//
// For independent normal tokens, both are about equal to the spread. `typical` replaces it if
//
//   spread > SMOOTH_CAP * typical, or
//   spread > TOKEN_CAP * typical and rms_jump > UNEVEN_JUMPS * typical.
//
// The last condition spares a smooth cache, whose jumps are small too, but are all alike.
INLINE float cap_by_jumps(float spread, const Tkv2Channel* channels, uint32_t count,
                          uint32_t real_count, const Tkv2Moments* moments, uint32_t tiles) {
  double logarithms = 0, rows = 0, changes = 0;  // a float's bits are nearly its logarithm
  EACH_OF(tile, tiles) {
    logarithms += (double)(bits_of(moments[tile].median_jump) >> 16) * moments[tile].moving;
    rows += moments[tile].moving;
  }
  if (!(rows = cta_sum(rows))) return spread;
  // The exponent field of a tile's count of channels gives its logarithm, rounded down.
  const float jump_per_deviation =
      LARGEST_CHANGE((bits_of((float)MIN(real_count, 4 * LANES)) >> 23) - 127);
  const float typical = float_of((uint32_t)(cta_sum(logarithms) / rows) << 16) / jump_per_deviation;
  if (!(spread > TOKEN_CAP * typical)) return spread;
  EACH_OF(c, count)
    changes +=
        (double)channels[c].deviation * channels[c].deviation * (1 - channels[c].correlation);
  const int uneven = sqrt(cta_sum(changes) / real_count) > UNEVEN_JUMPS * typical;
  return uneven || spread > SMOOTH_CAP * typical ? typical : spread;
}

// Gives the step, or 0 if f32's own rounding would break the bound, so that the array must be kept
// verbatim.
INLINE float step_of(const Tkv2Setting* setting, const Tkv2Job* job, float gain, float spread,
                     float peak) {
  if (!peak) return 1;
  double step = setting->step_per_spread * spread;
  if (setting->max_error) {
    const double allowed = setting->max_error / gain - peak * ARITHMETIC_ERROR(job->rotated);
    step = allowed * STEP_PER_MAX_ERROR(job->rotated);
  } else if (!spread) {
    // Constants come back exactly from a step that is a power of two, 21 octaves under their peak.
    step = float_of(bits_of(peak) & F32_INFINITY) * 0x1p-21;
  }
  // A step must be at least f32's last place at the peak, 2^-23 of it, or eight of those with RoPE.
  // An RMS bound has set nothing aside for that rounding, so it needs a margin on top.
  const double margin = spread && !setting->max_error ? 8 : 1;
  const double finest = peak * margin * (job->rotated && spread ? 0x1p-20 : 0x1p-23);
  if (!(step >= finest && step >= MIN_STEP && peak <= (float)MAX_MAGNITUDE)) return 0;
  // The low 12 bits are dropped, so that the order in which threads added up the spread does not
  // show in the step.
  return float_of(bits_of((float)MIN(step, MAX_MAGNITUDE)) & 0xfffff000);
}

typedef struct {
  int32_t mean;
  uint32_t cls, rho;  // the class, and the code for `rho_of`; in exact modes, `rho` is the sign
} ChannelModel;

// Chooses a channel's mean, its AR(1) coefficient, and the class that suits its residuals.
// Variances are in squared steps.
INLINE ChannelModel choose_quantised(const Tkv2Work* work, Tkv2Channel channel, float step,
                                     const Tkv2Table* header) {
  const uint32_t offset = header->class_offset;
  const float parts = (float)(1 << (header->means >> 4));
  ChannelModel model = {(int32_t)rintf(channel.mean / step * parts), 0, 0};
  const float deviation = channel.deviation / step, variance = deviation * deviation;
  // This estimates the variance of the rounded integers. Rounding adds noise, which no prediction
  // removes, but a channel that stays inside one bin has none. Between those cases the estimate is
  // an empirical fit in variance * mean_square. A narrow channel can at worst alternate.
  const float off_centre = channel.mean / step - (float)model.mean / parts;
  const float mean_square = variance + off_centre * off_centre;
  const float noise = MIN(ROUNDING_VARIANCE, NOISE_FIT * variance * mean_square);
  const float rounded = variance < NARROW_VARIANCE
                            ? MIN(variance * mean_square * NARROW_FIT, ALTERNATING)
                            : variance + noise;
  const float covariance = MIN(variance, rounded) * MIN(channel.correlation, 1.0f);
  // The best coefficient is covariance / rounded. This takes the code that is nearest to it.
  while (model.rho < 7 &&
         32 * covariance > rounded * (float)(rho_of(model.rho) + rho_of(model.rho + 1)))
    model.rho++;
  const float a = (float)rho_of(model.rho) / 16;
  // The residual x[t] - a * x[t - 1] has this variance. The last term is the prediction's rounding.
  const float residual = rounded * (1 + a * a) - 2 * a * covariance +
                         (model.rho ? MIN(rounded / 4, ROUNDING_VARIANCE) : 0);
  for (uint32_t leap = 64; leap; leap /= 2)  // a bisection, which counts the bounds below it
    if (model.cls + leap < TKV2_CLASSES && residual > work->class_bounds[model.cls + leap - 1])
      model.cls += leap;
  if (model.cls) model.cls = MIN(MAX(model.cls, offset + 1), offset + MAX_CLASS_CODE);
  return model;
}

// Chooses a channel's model for an exact mode. Its "mean" is the exponent of its RMS. The lossless
// family has a table for each of six ratios of mean to deviation, times three thirds of an octave
// of the RMS (kvcodec/tkv2/family.py). Its last table is flat, for channels that suit none of
// those.
INLINE ChannelModel choose_exact(Tkv2Channel channel, uint32_t dtype, int lossless) {
  const float mean = fabsf(channel.mean), deviation = channel.deviation;
  const uint32_t rms = bits_of((float)sqrt((double)mean * mean + (double)deviation * deviation));
  const int32_t bias = (1 << (element_bits(dtype) - mantissa_bits(dtype) - 2)) - 1;
  ChannelModel model = {MAX((int32_t)(rms >> 23) - 127, -bias), VERBATIM_CLASS, channel.mean < 0};
  if (rms >= F32_INFINITY) model.mean = 0, model.rho = 0;
  if (!lossless) return model;
  const float mantissa = float_of((rms & 0x7fffff) | 0x3f800000);
  model.cls = rms >= F32_INFINITY || (deviation && model.mean == -bias) ? TKV2_TABLES - 1
              : !deviation                                              ? 0
                           : 1 + 3 * NEAREST_RATIO(mean, deviation) + THIRD_OF_OCTAVE(mantissa);
  return model;
}

// Chooses a lane's four models. If they put it on the lattice, it chooses again for that step.
INLINE void choose_lane(const Tkv2Work* work, const Tkv2Job* job, const Tkv2Table* header,
                        const Tkv2Channel* channels, uint32_t lane, ChannelModel* models) {
  uint32_t narrowest = TKV2_CLASSES;
  EACH_CHANNEL(i) {
    const ChannelModel none = {0, 0, 0};
    models[i] =
        !channel_exists(work, job, 4 * lane + i) ? none
        : header->mode > TKV2_LATTICE
            ? choose_exact(channels[4 * lane + i], job->dtype, header->mode == TKV2_LOSSLESS)
            : choose_quantised(work, channels[4 * lane + i], header->step, header);
    narrowest = MIN(narrowest, models[i].cls);
  }
  if (header->mode != TKV2_LATTICE || narrowest < LATTICE_CLASS) return;
  EACH_CHANNEL(i) {
    models[i] =
        choose_quantised(work, channels[4 * lane + i], header->step * LATTICE_SCALE, header);
    models[i].cls = MAX(models[i].cls, LATTICE_CLASS);
  }
}

// Chooses the narrowest means that hold the largest, with up to four bits after the binary point,
// and the lowest class offset that still reaches the widest channel.
INLINE void fit_fields(const Tkv2Work* work, const Tkv2Channel* channels, uint32_t count,
                       Tkv2Table* header) {
  const float step = header->step * (header->mode == TKV2_LATTICE ? LATTICE_SCALE : 1);
  uint32_t mean = 0, deviation = 0;
  EACH_OF(c, count) {
    mean = MAX(mean, bits_of(fabsf(channels[c].mean)));
    deviation = MAX(deviation, bits_of(channels[c].deviation));
  }
  const float max_mean = float_of(cta_max(mean)) / step,
              widest = float_of(cta_max(deviation)) / step;
  const uint32_t bytes = max_mean < 127 ? 1 : max_mean < 32767 ? 2 : 4;
  uint32_t fraction = 0;
  while (fraction < 4 && max_mean * (float)(2 << fraction) < (float)((1u << (8 * bytes - 1)) - 1))
    fraction++;
  header->means = bytes | fraction << 4;
  while (header->class_offset + MAX_CLASS_CODE + 1 < TKV2_CLASSES &&
         widest * widest > work->class_bounds[header->class_offset + MAX_CLASS_CODE])
    header->class_offset++;
}

// Gives the size below which a row of this head is small. A row's size is the mean of its lanes'
// peaks, and not its own peak, because a sink may have a large channel or two. A head that is small
// as a whole is no sink, so the limit goes by the head's own RMS where that is under the spread.
INLINE float small_limit_of(const Tkv2Job* job, const Tkv2Channel* head, float spread) {
  double squares = 0;
  WIDELY_UNROLL for (uint32_t c = 0; c < 4 * job->quads; c++) {
    squares += (double)head[c].mean * head[c].mean + (double)head[c].deviation * head[c].deviation;
  }
  const float limit = TKV2_SMALL_PERCENT / 100.0f * MIN(spread, (float)sqrt(squares / job->dim));
  // The low bits are dropped for the same reason as the step's.
  return float_of(bits_of(limit * MIN(job->dim, NARROW_DIM) / NARROW_DIM) & 0xffff0000);
}

// Writes an array's table piece and its summary. `job` is the array's first, and its table must
// have room for means of four bytes.
INLINE void tabulate(const Tkv2Work* work, const Tkv2Job* job, float gain) {
  const uint32_t lanes = job->heads * job->quads, strips = strips_of(job),
                 blocks = blocks_of(job->array_tokens);
  const Tkv2Moments* moments = work->moments + job->first_tile;
  Tkv2Channel* channels = work->channels + job->first_channel;
  uint32_t peak = 0, zeros = 23;  // `zeros` counts the low mantissa bits that no value uses
  EACH_OF(tile, blocks * strips) {
    peak = MAX(peak, moments[tile].peak);
    while (moments[tile].used_bits & ((1u << zeros) - 1)) zeros--;
  }
  EACH_OF(c, 4 * lanes)
    channels[c] = merge_moments(moments + c / 4 / LANES, blocks, strips, c % 4, c / 4 % LANES);
  peak = cta_max(peak), zeros = 23 - cta_max(23 - zeros);
  const uint32_t real_count = job->heads * job->dim;
  const float spread = cap_by_jumps(spread_of(channels, 4 * lanes, real_count), channels, 4 * lanes,
                                    real_count, moments, blocks * strips);

  const Tkv2Setting* setting = &work->setting;
  // In exact modes, a mean is an exponent, which takes one byte.
  Tkv2Table header = {setting->lossless ? 0 : step_of(setting, job, gain, spread, float_of(peak)),
                      0, 0, /*means=*/1, 0};
  if (header.step) {
    header.mode = setting->max_error || !spread ? TKV2_PLAIN : TKV2_LATTICE;
    header.extra = job->sinks;
    fit_fields(work, channels, 4 * lanes, &header);
  } else {
    header.mode = setting->lossless ? TKV2_LOSSLESS : TKV2_VERBATIM;
    header.extra = job->dtype == FLOAT32 ? zeros : 0;
  }
  const uint32_t width = header.means & 15;
  const Tkv2Summary summary = {spread, float_of(peak), table_bytes_of(lanes, width)};
  uint8_t *table = work->bytes + job->table, *means = table + sizeof header;
  uint8_t* bytes = means + 4 * lanes * width;
  ONE_THREAD {
    *(Tkv2Table*)table = header, work->summaries[job->summary] = summary;
    for (uint8_t* pad = bytes + 4 * lanes; pad < table + summary.table_bytes; pad++) *pad = 0;
  }
  // The lanes and the heads share one loop, so that different threads take them side by side.
  EACH_OF(task, lanes + job->heads) {
    if (task >= lanes) {
      const uint32_t head = task - lanes;
      work->small_limits[job->first_channel / 4 + head] =
          small_limit_of(job, channels + 4 * job->quads * head, spread);
      continue;
    }
    ChannelModel models[4];
    choose_lane(work, job, &header, channels, task, models);
    EACH_CHANNEL(i) {
      const uint32_t c = 4 * task + i;
      for (uint32_t b = 0; b < width; b++) means[c * width + b] = models[i].mean >> 8 * b;
      bytes[c] = (models[i].cls ? models[i].cls - header.class_offset : 0) |
                 (models[i].rho << CLASS_CODE_BITS);
    }
  }
}
