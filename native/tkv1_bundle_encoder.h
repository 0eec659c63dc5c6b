// Encodes a bundle of lanes in vectors. tkv1_bundle.h describes the method, and the reference is
// tkv1_encode.c, whose bytes and tallies this must match.
#pragma once
#include "tkv1_bundle.h"
#include "tkv1_bytes.h"

#define MAX_PENDING 24  // With a carry, these bits fit a word.

// `low` holds the 32 bits that `range` spans, and `high` the `pending` finished bits above them,
// and a carry. The lanes put those out together, when one of them has no room for more.
typedef struct {
  Uints low[VECS], high[VECS], range[VECS], pending[VECS];
} RangeEncoders;

static __attribute__((noinline)) void put_pending(ByteOutput* outputs, Uints high, Uints pending) {
  const Uints carries = shift_right(high, pending), counts = pending / 8;
  const Uints bytes = swap_lane_bytes(shift_left(high, 32 - pending));
  for (int l = 0; l < WIDTH; l++) {
    uint8_t* at = outputs[l].at;
    outputs[l].at = at + counts[l];
    put_bytes(at, carries[l], bytes[l]);
  }
}

INLINE void flush_encoders(RangeEncoders* encoders, ByteOutput* outputs) {
  EACH_VEC(v) {
    put_pending(outputs + v * WIDTH, encoders->high[v], encoders->pending[v]);
    encoders->high[v] = encoders->pending[v] = splat(0);
  }
}

// Encodes a bit in the active lanes, which is a one in those of `ones`. The vectors' `models` are
// `stride` apart. Without them, it is a bypass bit.
INLINE void encode_bits(RangeEncoders* encoders, ByteOutput* outputs, Uints* models, int stride,
                        const Mask active[VECS], const Mask ones[VECS]) {
  Uints bits[VECS];
  EACH_VEC(v) {
    const Uints before = encoders->range[v];
    const Uints bound = models ? bounds_of(before, models[v * stride]) : even_bounds(before);
    const Uints range = narrowed(before, bound, ones[v], active[v]);
    const Uints low = add_where(ones[v], encoders->low[v], bound);
    const Mask no_carry = at_least(every_lane(), low, encoders->low[v]);
    encoders->high[v] = add_where(no_carry, encoders->high[v] + 1, splat(-1));
    encoders->low[v] = low;
    bits[v] = zero_byte_bits(range, models ? 2 : 1);
    encoders->range[v] = shift_left(range, bits[v]);
    if (models) models[v * stride] = updated_models(models[v * stride], ones[v], active[v]);
  }
  Uints most = splat(0);
  EACH_VEC(v) most = max(most, encoders->pending[v] + bits[v]);
  if (UNLIKELY(any_lane(exceeds(most, MAX_PENDING)))) flush_encoders(encoders, outputs);
  EACH_VEC(v) {
    encoders->high[v] =
        shift_left(encoders->high[v], bits[v]) | shift_right(encoders->low[v], 32 - bits[v]);
    encoders->low[v] = shift_left(encoders->low[v], bits[v]);
    encoders->pending[v] += bits[v];
  }
}

typedef float Floats __attribute__((vector_size(4 * WIDTH)));

// A lane without the token has a residual of 0.
typedef struct {
  Uints magnitude[VECS], level[VECS];
  Uints below[VECS];  // the bits under the leading one, from the top down
  Mask negative[VECS];
} Decisions;

// Encodes the decisions whose models are in one tier. `is_first` is a constant.
INLINE void encode_tier(RangeEncoders* encoders, ByteOutput* outputs, uint32_t* models,
                        const Numbers* contexts, uint32_t first_level, int is_first,
                        const Decisions* of, const TokenRules rules[VECS]) {
  Uints tier[VECS * TIER_WORDS], place[VECS], mant[VECS];
  Mask active[VECS], ones[VECS];
  EACH_VEC(v) load_eights(models, contexts->lanes + v * WIDTH, tier + v * TIER_WORDS);
  EACH_VEC(v) active[v] = exceeds(of->magnitude[v], (1 << first_level) - 1);
  if (is_first) {
    Mask live[VECS];
    EACH_VEC(v) live[v] = rules[v].live, ones[v] = except(live[v], active[v]);
    encode_bits(encoders, outputs, tier, TIER_WORDS, live, ones);
    encode_bits(encoders, outputs, 0, 0, active, of->negative);
  }
  UNROLL_VECTORS for (int i = 0; i < TIER_LEVELS; i++) {
    if (!any_of(active)) break;
    EACH_VEC(v) ones[v] = exceeds(of->level[v], first_level + i);
    encode_bits(encoders, outputs, tier + 2 * i + 1, TIER_WORDS, active, ones);
    EACH_VEC(v) active[v] = ones[v];
  }
  EACH_VEC(v) {
    place[v] = of->level[v] - first_level, mant[v] = mant_models(tier + v * TIER_WORDS, place[v]);
    active[v] = at_least(every_lane(), splat(TIER_LEVELS - 1 - is_first), place[v] - is_first);
    ones[v] = active[v] & negative_lanes(of->below[v]);
  }
  encode_bits(encoders, outputs, mant, 1, active, ones);
  EACH_VEC(v) {
    put_mant_models(tier + v * TIER_WORDS, place[v], mant[v]);
    store_eights(models, contexts->lanes + v * WIDTH, tier + v * TIER_WORDS);
  }
}

INLINE int reaches_level(const Decisions* of, uint32_t level, Mask lanes[VECS]) {
  EACH_VEC(v) lanes[v] = exceeds(of->level[v], level - 1);
  return any_of(lanes);
}

INLINE void encode_residuals(RangeEncoders* encoders, Workspace* work, BundleChannel* channel,
                             const Numbers* residuals, const TokenRules rules[VECS]) {
  ByteOutput* outputs = work->outputs;
  Decisions of;
  EACH_VEC(v) {
    of.magnitude[v] = magnitudes(residuals->vecs[v]);
    of.negative[v] = negative_lanes(residuals->vecs[v]);
    // A magnitude is exact as an f32, whose exponent is its level, and whose mantissa has the rest.
    const Uints as_f32 =
        (Uints) __builtin_convertvector((Ints)max(of.magnitude[v], splat(1)), Floats);
    of.level[v] = (as_f32 >> 23) - 127, of.below[v] = as_f32 << 9;
  }
  Mask active[VECS], ones[VECS];
  encode_tier(encoders, outputs, work->models, &channel->context, 0, 1, &of, rules);
  for (uint32_t tier = 1; UNLIKELY(reaches_level(&of, tier * TIER_LEVELS, active)); tier++)
    encode_tier(encoders, outputs, work->models + tier * work->tier_words, &channel->context,
                tier * TIER_LEVELS, 0, &of, rules);
  for (uint32_t level = 2; reaches_level(&of, level, active); level++) {
    EACH_VEC(v) ones[v] = negative_lanes(of.below[v] <<= 1);
    encode_bits(encoders, outputs, 0, 0, active, ones);
  }
  EACH_VEC(v) choose_context(channel, v, of.magnitude[v]);
}

// Fills `values` with the bits of each channel's f32 at token `t`. A lane without that token gets
// another's, which nothing looks at.
static void load_tokens(const Bundle* bundle, int64_t hd, uint32_t t, Numbers* values) {
  const uint32_t half = bundle->width / 2;
  const float* rows[LANES];
  for (uint32_t l = 0; l < LANES; l++) {
    const Member* member = bundle->members + (l < bundle->count ? l : 0);
    rows[l] = member->values + MIN(t, member->tokens - 1) * hd;
  }
  _Alignas(64) uint32_t copies[WIDTH][8], offsets[WIDTH];
  for (uint32_t l = 0; l < WIDTH; l++) offsets[l] = 8 * l;
  for (uint32_t side = 0; side < 2; side++, values += half) {
    uint32_t i = 0;
    for (; i + 8 <= half; i += 8)
      EACH_VEC(v) {
        Uints eights[8];
        for (int l = 0; l < WIDTH; l++)
          memcpy(copies[l], rows[v * WIDTH + l] + side * hd / 2 + i, 32);
        load_eights(copies[0], offsets, eights);
        UNROLL_VECTORS for (int j = 0; j < 8; j++) values[i + j].vecs[v] = eights[j];
      }
    for (; i < half; i++)
      for (int l = 0; l < LANES; l++) values[i].lanes[l] = bits_of(rows[l][side * hd / 2 + i]);
  }
}

// What the lanes' tallies are made from.
typedef struct {
  double squared_errors[2][LANES];  // in units: of the pairs' first channels, and of their second
  Numbers reach;
} LaneTallies;

// Turns one channel's values into residuals, and its predictions into integers. The compiler makes
// vectors of this loop. `weights` is 1 for the lanes that have the token, and else 0.
INLINE void quantise_lanes(Quantiser quantiser, const uint32_t* restrict scales,
                           const double* restrict per_scales, const double* restrict weights,
                           uint32_t* restrict values, uint32_t* restrict integers,
                           double* restrict squared_errors, int binary) {
  for (int l = 0; l < LANES; l++) {
    quantiser.scale = scales[l], quantiser.per_scale = per_scales[l];
    const Quantised made = quantise(&quantiser, float_of(values[l]), integers[l], binary);
    values[l] = made.residual, integers[l] = made.integer;
    squared_errors[l] += made.error * made.error * weights[l];
  }
}

// Turns a token's values into residuals. Gives whether an integer or a residual is too far.
static int quantise_tokens(Workspace* work, uint32_t width, float unit,
                           const TokenRules rules[VECS], Numbers* values, LaneTallies* tallies) {
  Numbers scales, live, integers;
  Uints max_residual[VECS], max_integer[VECS];
  EACH_VEC(v) {
    scales.vecs[v] = rules[v].scale, live.vecs[v] = where(rules[v].live, splat(1), splat(0));
    max_residual[v] = max_integer[v] = splat(0);
  }
  double per_scales[LANES], weights[LANES];
  uint32_t not_binary = 0;
  for (int l = 0; l < LANES; l++) {
    per_scales[l] = 1.0 / (int32_t)scales.lanes[l], weights[l] = (int32_t)live.lanes[l];
    not_binary |= scales.lanes[l] & (scales.lanes[l] - 1);
  }
  const Quantiser quantiser = quantiser_for(unit);
  for (uint32_t c = 0; c < width; c++) {
    double* squared_errors = tallies->squared_errors[c >= width / 2];
    EACH_VEC(v) integers.vecs[v] = predictions(work, c, v);
    if (not_binary)
      quantise_lanes(quantiser, scales.lanes, per_scales, weights, values[c].lanes, integers.lanes,
                     squared_errors, 0);
    else
      quantise_lanes(quantiser, scales.lanes, per_scales, weights, values[c].lanes, integers.lanes,
                     squared_errors, 1);
    EACH_VEC(v) {
      values[c].vecs[v] = where(rules[v].live, values[c].vecs[v], splat(0));
      work->states[c].vecs[v] = integers.vecs[v] << 2;
      max_residual[v] = max(max_residual[v], magnitudes(values[c].vecs[v]));
      max_integer[v] = max(max_integer[v], magnitudes(integers.vecs[v]));
    }
  }
  EACH_VEC(v) {
    const Uints reach = where(rules[v].live, max(max_residual[v], max_integer[v]), splat(0));
    tallies->reach.vecs[v] = max(tallies->reach.vecs[v], reach);
  }
  return is_too_far(rules, max_residual, max_integer);
}

// Makes sure that every lane has room for `size` more bytes.
static int reserve_bytes(ByteOutput* outputs, size_t size) {
  for (ByteOutput* output = outputs; output < outputs + LANES; output++) {
    const size_t used = output->at - output->start, room = 2 * (used + size);
    if (used + size <= output->room) continue;
    uint8_t* memory = realloc(output->start ? output->start - 1 : 0, 1 + room);
    if (!memory) return NO_MEMORY;
    *memory = 0;
    *output = (ByteOutput){memory + 1, memory + 1 + used, room};
  }
  return DONE;
}

static int encode_bundle(Workspace* work, Bundle* bundle, int64_t hd, float unit) {
  start_bundle(work, bundle);
  ByteOutput* outputs = work->outputs;
  for (int l = 0; l < LANES; l++) outputs[l].at = outputs[l].start;
  RangeEncoders encoders;
  EACH_VEC(v) {
    encoders.low[v] = encoders.high[v] = encoders.pending[v] = splat(0);
    encoders.range[v] = splat(0xffffffff);
  }
  LaneTallies tallies = {0};
  Numbers values[TKV1_MAX_WIDTH];
  for (uint32_t t = 0; t < work->max_tokens; t++) {
    if (reserve_bytes(outputs, room_for_token(bundle->width))) return NO_MEMORY;
    TokenRules rules[VECS];
    EACH_VEC(v) rules[v] = rules_at(work, v, t);
    load_tokens(bundle, hd, t, values);
    if (quantise_tokens(work, bundle->width, unit, rules, values, &tallies)) return TOO_FAR;
    for (uint32_t c = 0; c < bundle->width; c++)
      encode_residuals(&encoders, work, work->channels + c, values + c, rules);
  }
  flush_encoders(&encoders, outputs);
  Numbers last_bytes;
  EACH_VEC(v) last_bytes.vecs[v] = swap_lane_bytes(encoders.low[v]);
  for (uint32_t l = 0; l < bundle->count; l++) {
    Member* member = bundle->members + l;
    put_bytes(outputs[l].at, 0, last_bytes.lanes[l]);
    member->bytes = outputs[l].start, member->length = outputs[l].at + 4 - outputs[l].start;
    const double squared_error = tallies.squared_errors[0][l] + tallies.squared_errors[1][l];
    member->tally = (Tkv1Tally){.reach = tallies.reach.lanes[l],
                                .squared_error = tallied_error(squared_error, member->sink_div)};
  }
  return DONE;
}
