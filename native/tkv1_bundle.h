// What the vector decoder and the vector encoder both keep for a bundle of lanes (tkv1_path.h).
//
// The lanes go through their tokens and channels in step, and so through the binary decisions of a
// residual (gpu/tkv1/tables.h), in which a mask tells the lanes that take part. Each has its own
// context, but no gather fetches those, since many processors' gathers are slow. A context's models
// lie in "tiers" of eight words: tier n has levels 4n to 4n + 3, laid out as in a Tkv1Hot. One load
// for each lane and a transposition give a vector for each model, and most residuals need one tier.
//
// The includer defines WIDTH, the vector Uints and its Mask, and these:
//
//   at_least(among, a, b), equal(among, a, b)  unsigned comparisons, in the lanes of `among`
//   exceeds(a, b)                              a signed comparison with one number
//   every_lane(), negative_lanes(x), except(a, b), any_lane(mask)
//   where(mask, a, b)                          `a` in the lanes of the mask, else `b`
//   add_where(mask, a, b), subtract_where      `a`, with `b` applied in the lanes of the mask
//   min, max, magnitudes, swap_lane_bytes
//   shift_left(x, bits), shift_right           which give 0 from 32 bits on
//   multiply_halves(a, b)                      the upper 16 bits of the product of each half
//   zero_byte_bits(x, max_bytes)               the bits in the leading zero bytes
//   load_eights(base, offsets, out)            out[i][l] = base[offsets[l] + i], for i < 8
//   store_eights(base, offsets, in)            the reverse
#pragma once
#include "tkv1/model.h"

// Each decision waits for the one before, so several vectors take hardly longer than one.
#define LANES TKV1_BUNDLE_LANES
#define VECS (LANES / WIDTH)
#define EACH_VEC(v) UNROLL_VECTORS for (int v = 0; v < VECS; v++)
#define TIER_LEVELS 4
#define TIER_WORDS 8
#define TIERS (TKV1_LEVELS / TIER_LEVELS)

typedef int32_t Ints __attribute__((vector_size(4 * WIDTH)));

// A number for each lane, to be used as vectors or one by one.
typedef union {
  Uints vecs[VECS];
  uint32_t lanes[LANES];
} Numbers;

typedef struct {
  Numbers mu, rho;
  Numbers contexts;  // the offset in a tier of the first context of its class
  Numbers context;   // that of the context for its next residual
} BundleChannel;

// Where the encoder writes a lane's substream. The byte before `start` is used too.
typedef struct {
  uint8_t *start, *at;
  size_t room;
} ByteOutput;

struct Workspace {
  BundleChannel channels[TKV1_MAX_WIDTH];
  Numbers states[TKV1_MAX_WIDTH];    // each channel's last integer << 2
  Numbers tokens, sinks, sink_divs;  // as in a Member; a lane without one has no tokens
  Numbers max_residuals;             // the largest that cannot make an integer wrap at `sink_div`
  uint32_t prior[TKV1_CLASSES][TIERS][3 * TIER_WORDS];
  ByteOutput outputs[LANES];
  uint32_t max_tokens, tier_words;
  _Alignas(64) uint32_t models[];  // [TIERS][tier_words]
};

INLINE Uints splat(uint32_t x) { return (Uints){0} + x; }

INLINE int any_of(const Mask masks[VECS]) {
  Mask any = masks[0];
  EACH_VEC(v) any |= masks[v];
  return any_lane(any);
}

static Workspace* open_workspace(const uint32_t* prior, uint32_t max_width) {
  const size_t classes = 1 + LANES * MIN(max_width, TKV1_CLASSES);
  Workspace* work = aligned_alloc(64, sizeof(Workspace) + classes * sizeof work->prior[0]);
  if (!work) return 0;
  memset(work->outputs, 0, sizeof work->outputs);
  for (int context = 0; context < 3 * TKV1_CLASSES; context++, prior += TKV1_CONTEXT_WORDS)
    for (int level = 0; level < TKV1_LEVELS; level++) {
      uint32_t* tier = work->prior[context / 3][level / TIER_LEVELS] + context % 3 * TIER_WORDS;
      tier[level % TIER_LEVELS * 2] = prior[level ? 1 + TKV1_LEVELS + level : 0];
      tier[level % TIER_LEVELS * 2 + 1] = prior[1 + level];
    }
  return work;
}

static void close_workspace(Workspace* work) {
  for (int l = 0; l < LANES; l++)
    if (work->outputs[l].start) free(work->outputs[l].start - 1);
  free(work);
}

// Gives every lane its priors and its channels. The lanes without a member share a class of their
// own, whose models they load and store but never change.
static void start_bundle(Workspace* work, const Bundle* bundle) {
  uint8_t classes[1 + LANES * TKV1_CLASSES] = {0};
  uint32_t count = 1;
  work->max_tokens = 0;
  for (uint32_t l = 0; l < LANES; l++) {
    const Member none = {.sink_div = 1}, *member = l < bundle->count ? bundle->members + l : &none;
    const uint32_t first = member->chans ? count : 0;
    for (uint32_t c = 0; c < bundle->width; c++) {
      const Tkv1Chan chan = member->chans ? member->chans[c] : (Tkv1Chan){0};
      BundleChannel* channel = work->channels + c;
      if (first + chan.dense == count) classes[count++] = chan.cls;
      channel->mu.lanes[l] = chan.mu, channel->rho.lanes[l] = chan.rho;
      channel->contexts.lanes[l] = channel->context.lanes[l] =
          (first + chan.dense) * 3 * TIER_WORDS;
      work->states[c].lanes[l] = (uint32_t)chan.mu << 2;  // which predicts mu itself
    }
    work->tokens.lanes[l] = member->tokens, work->sinks.lanes[l] = member->sinks;
    work->sink_divs.lanes[l] = member->sink_div;
    work->max_residuals.lanes[l] = MIN((4 * TKV1_LIMIT - 1) / member->sink_div, TKV1_LIMIT - 1);
    work->max_tokens = MAX(work->max_tokens, member->tokens);
  }
  work->tier_words = count * 3 * TIER_WORDS;
  uint32_t* models = work->models;
  for (int tier = 0; tier < TIERS; tier++)
    for (uint32_t i = 0; i < count; i++, models += 3 * TIER_WORDS)
      memcpy(models, work->prior[classes[i]][tier], sizeof work->prior[0][0]);
}

// What one vector's lanes have at a token.
typedef struct {
  Mask live;  // the lanes that have the token
  Uints scale, max_residual;
} TokenRules;

INLINE TokenRules rules_at(const Workspace* work, int v, uint32_t t) {
  const Mask is_sink = at_least(every_lane(), work->sinks.vecs[v], splat(t + 1));
  return (TokenRules){at_least(every_lane(), work->tokens.vecs[v], splat(t + 1)),
                      where(is_sink, splat(1), work->sink_divs.vecs[v]),
                      where(is_sink, splat(TKV1_LIMIT - 1), work->max_residuals.vecs[v])};
}

// Tells from the largest magnitudes of a token whether a lane fails `is_valid_token`.
INLINE int is_too_far(const TokenRules rules[VECS], const Uints max_residual[VECS],
                      const Uints max_integer[VECS]) {
  Mask far[VECS];
  EACH_VEC(v)
    far[v] = at_least(rules[v].live, max_residual[v], rules[v].max_residual + 1) |
             at_least(rules[v].live, max_integer[v], splat(TKV1_LIMIT));
  return any_of(far);
}

INLINE Uints predictions(const Workspace* work, uint32_t c, int v) {
  const Uints mu = work->channels[c].mu.vecs[v], last = (Uints)((Ints)work->states[c].vecs[v] >> 2);
  return mu + (Uints)((Ints)(work->channels[c].rho.vecs[v] * (last - mu)) >> 4);
}

INLINE void choose_context(BundleChannel* channel, int v, Uints magnitude) {
  channel->context.vecs[v] = channel->contexts.vecs[v] + min(magnitude, splat(2)) * TIER_WORDS;
}

// These two are the vector twins of gpu/tkv1/model.h.

INLINE Uints bounds_of(Uints range, Uints models) {
  return (range >> 16) * ((2 * 65536 + 1 - (models & 0xffff) - (models >> 16)) >> 1);
}

INLINE Uints updated_models(Uints models, Mask ones, Mask active) {
  const Uints shares = multiply_halves(models, splat(65536 >> 4 | 65536 >> 7 << 16));
  return add_where(ones, subtract_where(active, models, shares), splat(MODEL_FALL));
}

INLINE Uints even_bounds(Uints range) { return range >> 1 & ~(PROBABILITY_HALF - 1u); }

INLINE Uints narrowed(Uints range, Uints bound, Mask ones, Mask active) {
  return where(ones, range - bound, where(active, bound, range));
}

// A residual's `mant` is in the tier where its unary bits end. These fetch and put back that model,
// for the lanes whose `place`, their level's number in the tier, is under TIER_LEVELS.

INLINE Uints mant_models(const Uints tier[TIER_WORDS], Uints place) {
  Uints models = tier[0];
  UNROLL_VECTORS for (int i = 1; i < TIER_LEVELS; i++) models =
      where(equal(every_lane(), place, splat(i)), tier[2 * i], models);
  return models;
}

INLINE void put_mant_models(Uints tier[TIER_WORDS], Uints place, Uints models) {
  UNROLL_VECTORS for (int i = 0; i < TIER_LEVELS; i++) tier[2 * i] =
      where(equal(every_lane(), place, splat(i)), models, tier[2 * i]);
}
