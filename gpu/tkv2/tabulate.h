// Turns the moments of an array's tiles into its spread, its step and its table piece.
//
// A team does this together: a block on the GPU, one thread in C. The includer defines
// EACH_OF(i, count), which shares a loop out, and team_sum and team_most, which also synchronise.
#pragma once
#include "tkv2/tile.h"

#define CHANNEL_CAP 1.8  // the spread is at most this many times the median channel's deviation
#define TOKEN_CAP 2.0f   // nor much more than the usual token's
#define NOISE 0x1p-20f   // a channel that varies less, relative to the largest mean, is constant
#define VERBATIM_CLASS 13
#define NARROW_DIM 8  // in fewer channels, ordinary rows would often look small by chance

INLINE int exists(const Tkv2Work* work, const Tkv2Job* job, uint32_t c) {
  return channel_of(pairs_of(work, job, c / 4), c % 4) >= 0;
}

// With a single row there is no deviation, and its size has to do instead.
INLINE Tkv2Channel combine(const Tkv2Moments* tile, uint32_t blocks, uint32_t strips, uint32_t i,
                           uint32_t l) {
  double rows = 0, mean = 0, squares = 0, changes = 0;
  PARTLY_UNROLL for (uint32_t block = 0; block < blocks; block++, tile += strips) {
    const double unscale = (double)(1 / tile->scale) * (1 / tile->scale),
                 gap = tile->mean[i][l] - mean;
    const double share = tile->rows / MAX(rows + tile->rows, 1);
    squares += MAX(tile->squares[i][l], 0) * unscale + gap * gap * rows * share;
    // The gap between the means stands in for the jump from one tile to the next.
    changes += tile->changes[i][l] * unscale + (rows && tile->rows ? gap * gap : 0);
    mean += gap * share;
    rows += tile->rows;
  }
  Tkv2Channel channel = {0, (float)fabs(mean), 0};
  if (rows > 1) channel.mean = (float)mean, channel.deviation = (float)sqrt(squares / rows);
  if (squares > 0 && rows > 1)
    channel.correlation = (float)(1 - changes / (rows - 1) / (2 * squares / rows));
  return channel;
}

INLINE double count_above(const Tkv2Channel* channels, uint32_t count, float bound) {
  uint32_t above = 0;
  EACH_OF(c, count) above += channels[c].deviation > bound;
  return team_sum(above);
}

// The RMS deviation of channels from their means, kept near the median channel's.
INLINE float spread_of(const Tkv2Channel* channels, uint32_t count, uint32_t real_count) {
  double variance = 0;
  uint32_t largest_mean = 0;
  EACH_OF(c, count) {
    variance += (double)channels[c].deviation * channels[c].deviation;
    largest_mean = MAX(largest_mean, bits_of(fabsf(channels[c].mean)));
  }
  const double rms = sqrt(team_sum(variance) / real_count);
  const double varying = count_above(channels, count, NOISE * float_of(team_most(largest_mean)));
  if (!varying) return 0;
  if (2 * count_above(channels, count, (float)(rms / CHANNEL_CAP)) >= varying) return (float)rms;
  uint32_t median = 0;  // positive floats are ordered like their bits
  for (uint32_t bit = 1u << 30; bit >= 1u << 8; bit >>= 1)
    if (2 * count_above(channels, count, float_of(median | bit)) >= varying) median |= bit;
  return (float)(CHANNEL_CAP * float_of(median));
}

// Large tokens that the tiles did not drop, such as a run of padding, must not widen the spread
// either. They show as a spread far above what the usual row's jump suggests. A smooth cache has
// that too, to a degree, but its jumps are all alike.
INLINE float within_usual_jumps(float spread, const Tkv2Channel* channels, uint32_t count,
                                uint32_t real_count, const Tkv2Moments* moments, uint32_t tiles) {
  double logarithms = 0, rows = 0, changes = 0;  // a float's bits are nearly its logarithm
  EACH_OF(tile, tiles) {
    logarithms += (double)(bits_of(moments[tile].usual_jump) >> 16) * moments[tile].moving;
    rows += moments[tile].moving;
  }
  if (!(rows = team_sum(rows))) return spread;
  // The largest change among n normal channels is near 1.25 + 0.34 log2(n) deviations.
  const float largest =
      1.25f + 0.34f * (float)((bits_of((float)MIN(real_count, 4 * LANES)) >> 23) - 127);
  const float usual = float_of((uint32_t)(team_sum(logarithms) / rows) << 16) / largest;
  if (!(spread > TOKEN_CAP * usual)) return spread;
  EACH_OF(c, count)
    changes +=
        (double)channels[c].deviation * channels[c].deviation * (1 - channels[c].correlation);
  const int uneven = sqrt(team_sum(changes) / real_count) > 1.5 * usual;
  return uneven || spread > 4 * TOKEN_CAP * usual ? usual : spread;
}

// The step, or 0 if f32's own rounding would break the bound and the array must be kept verbatim.
INLINE float step_of(const Tkv2Setting* setting, const Tkv2Job* job, float gain, float spread,
                     float peak) {
  if (!peak) return 1;
  double step = setting->step_per_spread * spread;
  if (setting->max_error) {
    const double allowed = setting->max_error / gain - peak * (job->rotated ? 0x1p-16 : 0x1p-21);
    step = allowed * (job->rotated ? 1.414213 : 1.999999);
  } else if (!spread) {  // a power of two, so that constants come back exactly
    step = float_of(bits_of(peak) & F32_INFINITY) * 0x1p-21;
  }
  // `max_error` has left room for f32's rounding above. An RMS bound needs that rounding to be
  // small.
  const double margin = spread && !setting->max_error ? 8 : 1;
  const double finest = peak * margin * (job->rotated && spread ? 0x1p-20 : 0x1p-23);
  if (!(step >= finest && step >= 0x1p-120 && peak <= 0x1p124f)) return 0;
  // Few bits, so that the order in which a team added up the spread makes no difference.
  return float_of(bits_of((float)MIN(step, 0x1p124)) & 0xfffff000);
}

typedef struct {
  int32_t mean;
  uint32_t cls, rho;  // the code
} Choice;

INLINE Choice choose_quantised(const Tkv2Work* work, Tkv2Channel channel, float step,
                               const Tkv2Table* head) {
  const uint32_t offset = head->class_offset;
  const float parts = (float)(1 << (head->means >> 4));
  Choice choice = {(int32_t)rintf(channel.mean / step * parts), 0, 0};
  const float deviation = channel.deviation / step, variance = deviation * deviation;
  // Rounding adds noise, which no prediction removes. A channel that stays inside one bin has none.
  const float off_centre = channel.mean / step - (float)choice.mean / parts;
  const float reach = variance + off_centre * off_centre,
              noise = MIN(1.0f / 12, 4 * variance * reach);
  const float total = variance < 0.06f ? MIN(variance * reach * 24, 0.25f) : variance + noise;
  const float covariance = MIN(variance, total) * MIN(channel.correlation, 1.0f);
  while (choice.rho < 7 &&
         32 * covariance > total * (float)(rho_of(choice.rho) + rho_of(choice.rho + 1)))
    choice.rho++;
  const float a = (float)rho_of(choice.rho) / 16;
  const float residual =
      total * (1 + a * a) - 2 * a * covariance + (choice.rho ? MIN(total / 4, 1.0f / 12) : 0);
  while (choice.cls < TKV2_CLASSES - 1 && residual > work->class_bounds[choice.cls]) choice.cls++;
  if (choice.cls) choice.cls = MIN(MAX(choice.cls, offset + 1), offset + 31);
  return choice;
}

// A lossless table is for a ratio of mean to deviation, and a third of an octave of the RMS.
INLINE Choice choose_bits(Tkv2Channel channel, uint32_t dtype, int lossless) {
  const float mean = fabsf(channel.mean), deviation = channel.deviation;
  const uint32_t rms = bits_of((float)sqrt((double)mean * mean + (double)deviation * deviation));
  const int32_t bias = (1 << (code_bits(dtype) - mantissa_bits(dtype) - 2)) - 1;
  Choice choice = {MAX((int32_t)(rms >> 23) - 127, -bias), VERBATIM_CLASS, channel.mean < 0};
  if (rms >= F32_INFINITY) choice.mean = 0, choice.rho = 0;
  if (!lossless) return choice;
  const float octave = float_of((rms & 0x7fffff) | 0x3f800000);
  const uint32_t ratio = (mean > 0.3f * deviation) + (mean > 0.8f * deviation) +
                         (mean > 1.4f * deviation) + (mean > 2.4f * deviation) +
                         (mean > 4.5f * deviation);
  choice.cls = rms >= F32_INFINITY || (deviation && choice.mean == -bias) ? TKV2_TABLES - 1
               : !deviation ? 0
                            : 1 + 3 * ratio + (octave > 1.26f) + (octave > 1.587f);
  return choice;
}

INLINE void choose_lane(const Tkv2Work* work, const Tkv2Job* job, const Tkv2Table* head,
                        const Tkv2Channel* channels, uint32_t lane, Choice* choices) {
  uint32_t narrowest = TKV2_CLASSES;
  EACH_CHANNEL(i) {
    const Choice none = {0, 0, 0};
    choices[i] = !exists(work, job, 4 * lane + i) ? none
                 : head->mode > TKV2_LATTICE
                     ? choose_bits(channels[4 * lane + i], job->dtype, head->mode == TKV2_LOSSLESS)
                     : choose_quantised(work, channels[4 * lane + i], head->step, head);
    narrowest = MIN(narrowest, choices[i].cls);
  }
  if (head->mode != TKV2_LATTICE || narrowest < LATTICE_CLASS) return;
  EACH_CHANNEL(i) {
    choices[i] = choose_quantised(work, channels[4 * lane + i], head->step * LATTICE_SCALE, head);
    choices[i].cls = MAX(choices[i].cls, LATTICE_CLASS);
  }
}

// Chooses the form of the means, and the offset of the classes.
INLINE void fit_fields(const Tkv2Work* work, const Tkv2Channel* channels, uint32_t count,
                       Tkv2Table* head) {
  const float step = head->step * (head->mode == TKV2_LATTICE ? LATTICE_SCALE : 1);
  uint32_t mean = 0, deviation = 0;
  EACH_OF(c, count) {
    mean = MAX(mean, bits_of(fabsf(channels[c].mean)));
    deviation = MAX(deviation, bits_of(channels[c].deviation));
  }
  const float reach = float_of(team_most(mean)) / step,
              widest = float_of(team_most(deviation)) / step;
  const uint32_t bytes = reach < 127 ? 1 : reach < 32767 ? 2 : 4;
  uint32_t fraction = 0;
  while (fraction < 4 && reach * (float)(2 << fraction) < (float)((1u << (8 * bytes - 1)) - 1))
    fraction++;
  head->means = bytes | fraction << 4;
  while (head->class_offset + 32 < TKV2_CLASSES &&
         widest * widest > work->class_bounds[head->class_offset + 31])
    head->class_offset++;
}

// In an ordinary row, the mean of the lanes' peaks is about 1.4 times the RMS. That mean is the
// measure of a row's size since a sink may have a large channel or two. A head that is small as a
// whole is no sink, so the limit goes by the head's own RMS where that is under the spread.
INLINE float small_limit_of(const Tkv2Job* job, const Tkv2Channel* head, float spread) {
  double squares = 0;
  PARTLY_UNROLL for (uint32_t c = 0; c < 4 * job->quads; c++) squares +=
      (double)head[c].mean * head[c].mean + (double)head[c].deviation * head[c].deviation;
  const float limit = TKV2_SMALL_PERCENT / 100.0f * MIN(spread, (float)sqrt(squares / job->dim));
  // Few bits, as in the step.
  return float_of(bits_of(limit * MIN(job->dim, NARROW_DIM) / NARROW_DIM) & 0xffff0000);
}

// `job` is the array's first, and its table has room for means of four bytes.
INLINE void tabulate(const Tkv2Work* work, const Tkv2Job* job, float gain) {
  const uint32_t lanes = job->heads * job->quads, strips = strips_of(job),
                 blocks = blocks_of(job->array_tokens);
  const Tkv2Moments* moments = work->moments + job->first_tile;
  Tkv2Channel* channels = work->channels + job->first_channel;
  uint32_t peak = 0, zeros = 23;
  EACH_OF(tile, blocks * strips) {
    peak = MAX(peak, moments[tile].peak);
    while (moments[tile].used_bits & ((1u << zeros) - 1)) zeros--;
  }
  EACH_OF(c, 4 * lanes)
    channels[c] = combine(moments + c / 4 / LANES, blocks, strips, c % 4, c / 4 % LANES);
  peak = team_most(peak), zeros = 23 - team_most(23 - zeros);
  const uint32_t real_count = job->heads * job->dim;
  const float spread = within_usual_jumps(spread_of(channels, 4 * lanes, real_count), channels,
                                          4 * lanes, real_count, moments, blocks * strips);

  EACH_OF(h, job->heads)
    work->small_limits[job->first_channel / 4 + h] =
        small_limit_of(job, channels + 4 * job->quads * h, spread);

  const Tkv2Setting* setting = &work->setting;
  Tkv2Table head = {setting->lossless ? 0 : step_of(setting, job, gain, spread, float_of(peak)), 0,
                    0, 1, 0};
  if (head.step) {
    head.mode = setting->max_error || !spread ? TKV2_PLAIN : TKV2_LATTICE, head.extra = job->sinks;
    fit_fields(work, channels, 4 * lanes, &head);
  } else {
    head.mode = setting->lossless ? TKV2_LOSSLESS : TKV2_VERBATIM,
    head.extra = job->dtype == FLOAT32 ? zeros : 0;
  }
  const uint32_t width = head.means & 15;
  const Tkv2Summary summary = {spread, float_of(peak), table_bytes_of(lanes, width)};
  uint8_t *table = work->bytes + job->table, *means = table + sizeof head;
  uint8_t* bytes = means + 4 * lanes * width;
  EACH_OF(once, 1) {
    *(Tkv2Table*)table = head, work->summaries[job->place] = summary;
    for (uint8_t* pad = bytes + 4 * lanes; pad < table + summary.table_bytes; pad++) *pad = 0;
  }
  EACH_OF(lane, lanes) {
    Choice choices[4];
    choose_lane(work, job, &head, channels, lane, choices);
    EACH_CHANNEL(i) {
      const uint32_t c = 4 * lane + i;
      for (uint32_t b = 0; b < width; b++) means[c * width + b] = choices[i].mean >> 8 * b;
      bytes[c] = (choices[i].cls ? choices[i].cls - head.class_offset : 0) | choices[i].rho << 5;
    }
  }
}
