// Decodes a bundle of lanes in vectors. tkv1_bundle.h describes the method, and the reference is
// tkv1_decode.c. No read goes past a substream's last byte, however damaged the bytes are.
#pragma once
#include "tkv1_bundle.h"

// A lane's next `left` bits wait in its `window`. Shifting more in is allowed, and gives zeros, but
// `refill` must then follow, which mends them. So the lanes' bytes are fetched only every few
// values.
typedef struct {
  Uints code[VECS], range[VECS], window[VECS], left[VECS];
} RangeDecoders;

typedef struct {
  const uint8_t* bytes[LANES];
  Numbers lengths;
  Numbers at;  // the byte after the window
} ByteSources;

// Gives the next four bytes, from `back` bytes before the windows' ends on. Those that a substream
// does not have are zeros.
static __attribute__((noinline)) Uints next_words(ByteSources* sources, int v, Uints back) {
  const Uints length = sources->lengths.vecs[v];
  const Uints from = min(sources->at.vecs[v] - back, length + 4), inside = min(from, length - 4);
  sources->at.vecs[v] = from + 4;
  Uints words = {0};
  _Pragma("GCC unroll 16") for (int l = 0; l < WIDTH; l++) {
    uint32_t word;
    memcpy(&word, sources->bytes[v * WIDTH + l] + inside[l], 4);
    words[l] = word;
  }
  return shift_left(swap_lane_bytes(words), 8 * (from - inside));
}

INLINE void refill(RangeDecoders* decoders, ByteSources* sources) {
  EACH_VEC(v) {
    const Uints left = decoders->left[v], missing = where(negative_lanes(left), -left, splat(0));
    const Uints words = next_words(sources, v, (left + missing) / 8);
    decoders->code[v] |= shift_right(words, 32 - missing);
    decoders->window[v] = shift_left(words, missing);
    decoders->left[v] = 32 - missing;
  }
}

// Decodes a bit in the active lanes, and sets those in which it is a one. The vectors' `models` are
// `stride` apart. Without them, it is a bypass bit.
INLINE void decode_bits(RangeDecoders* decoders, ByteSources* sources, Uints* models, int stride,
                        const Mask active[VECS], Mask ones[VECS]) {
  EACH_VEC(v) {
    const Uints before = decoders->range[v];
    const Uints bound = models ? bounds_of(before, models[v * stride]) : even_bounds(before);
    const Mask is_active = active[v], is_one = at_least(is_active, decoders->code[v], bound);
    const Uints code = subtract_where(is_one, decoders->code[v], bound);
    const Uints range = narrowed(before, bound, is_one, is_active);
    const Uints bits = zero_byte_bits(range, models ? 2 : 1);
    decoders->range[v] = shift_left(range, bits);
    decoders->code[v] = shift_left(code, bits) | shift_right(decoders->window[v], 32 - bits);
    decoders->window[v] = shift_left(decoders->window[v], bits);
    decoders->left[v] -= bits;
    if (models) models[v * stride] = updated_models(models[v * stride], is_one, is_active);
    ones[v] = is_one;
  }
  Uints left = splat(0);
  EACH_VEC(v) left |= decoders->left[v];
  if (UNLIKELY(any_lane(negative_lanes(left)))) refill(decoders, sources);
}

typedef struct {
  Uints magnitude[VECS], level[VECS];
  Mask negative[VECS];
  Mask more[VECS];  // the lanes whose unary bits have not ended
} Residuals;

// Decodes the decisions whose models are in one tier. `is_first` is a constant.
INLINE void decode_tier(RangeDecoders* decoders, ByteSources* sources, uint32_t* models,
                        const Numbers* contexts, uint32_t first_level, int is_first,
                        Residuals* residuals) {
  Uints tier[VECS * TIER_WORDS], place[VECS], mant[VECS];
  Mask *more = residuals->more, ones[VECS], has_mant[VECS];
  EACH_VEC(v) load_eights(models, contexts->lanes + v * WIDTH, tier + v * TIER_WORDS);
  if (is_first) {
    decode_bits(decoders, sources, tier, TIER_WORDS, more, ones);
    EACH_VEC(v) more[v] = except(more[v], ones[v]);
    EACH_VEC(v) residuals->magnitude[v] = where(more[v], splat(1), splat(0));
    decode_bits(decoders, sources, 0, 0, more, residuals->negative);
  }
  UNROLL_VECTORS for (int i = 0; i < TIER_LEVELS; i++) {
    if (!any_of(more)) break;
    decode_bits(decoders, sources, tier + 2 * i + 1, TIER_WORDS, more, more);
    EACH_VEC(v) residuals->level[v] = add_where(more[v], residuals->level[v], splat(1));
  }
  EACH_VEC(v) {
    place[v] = residuals->level[v] - first_level,
    mant[v] = mant_models(tier + v * TIER_WORDS, place[v]);
    has_mant[v] = at_least(every_lane(), splat(TIER_LEVELS - 1 - is_first), place[v] - is_first);
  }
  decode_bits(decoders, sources, mant, 1, has_mant, ones);
  EACH_VEC(v) {
    const Uints leading = where(has_mant[v], splat(2), residuals->magnitude[v]);
    residuals->magnitude[v] = add_where(ones[v], leading, splat(1));
    put_mant_models(tier + v * TIER_WORDS, place[v], mant[v]);
    store_eights(models, contexts->lanes + v * WIDTH, tier + v * TIER_WORDS);
  }
}

// A magnitude is 2^24 if its substream is damaged.
INLINE Residuals decode_residuals(RangeDecoders* decoders, ByteSources* sources, Workspace* work,
                                  const Numbers* contexts, const TokenRules rules[VECS]) {
  Residuals residuals;
  EACH_VEC(v) residuals.more[v] = rules[v].live, residuals.level[v] = splat(0);
  decode_tier(decoders, sources, work->models, contexts, 0, 1, &residuals);
  for (uint32_t tier = 1; UNLIKELY(any_of(residuals.more)); tier++) {
    if (tier == TIERS) {
      EACH_VEC(v)
        residuals.magnitude[v] = where(residuals.more[v], splat(2), residuals.magnitude[v]);
      break;
    }
    decode_tier(decoders, sources, work->models + tier * work->tier_words, contexts,
                tier * TIER_LEVELS, 0, &residuals);
  }
  for (uint32_t level = 2;; level++) {
    Mask active[VECS], ones[VECS];
    EACH_VEC(v) active[v] = exceeds(residuals.level[v], level - 1);
    if (!any_of(active)) return residuals;
    decode_bits(decoders, sources, 0, 0, active, ones);
    EACH_VEC(v) {
      const Uints doubled = add_where(active[v], residuals.magnitude[v], residuals.magnitude[v]);
      residuals.magnitude[v] = add_where(ones[v], doubled, splat(1));
    }
  }
}

// Decodes token `t` into the workspace's states. Gives whether an integer or a residual is too far.
INLINE int decode_tokens(RangeDecoders* decoders, ByteSources* sources, Workspace* work,
                         uint32_t width, uint32_t t) {
  TokenRules rules[VECS];
  Uints max_residual[VECS], max_integer[VECS];
  EACH_VEC(v) rules[v] = rules_at(work, v, t), max_residual[v] = max_integer[v] = splat(0);
  for (uint32_t c = 0; c < width; c++) {
    BundleChannel* channel = work->channels + c;
    const Residuals residuals = decode_residuals(decoders, sources, work, &channel->context, rules);
    EACH_VEC(v) {
      const Uints magnitude = residuals.magnitude[v], span = magnitude * rules[v].scale;
      const Uints integer = predictions(work, c, v) + where(residuals.negative[v], -span, span);
      work->states[c].vecs[v] = integer << 2;
      choose_context(channel, v, magnitude);
      max_residual[v] = max(max_residual[v], magnitude);
      max_integer[v] = max(max_integer[v], magnitudes(integer));
    }
  }
  return is_too_far(rules, max_residual, max_integer);
}

// Hands each member its states of token `t`, side by side.
static void store_tokens(const Workspace* work, const Bundle* bundle, uint32_t t, StoreToken* store,
                         void* destination) {
  const uint32_t stride = (bundle->width + 7) / 8 * 8;
  _Alignas(64) uint32_t rows[WIDTH * TKV1_MAX_WIDTH], offsets[WIDTH];
  for (uint32_t l = 0; l < WIDTH; l++) offsets[l] = l * stride;
  for (uint32_t first = 0; first < bundle->count; first += WIDTH) {
    for (uint32_t c = 0; c < stride; c += 8) {
      Uints states[8];
      UNROLL_VECTORS for (int i = 0; i < 8; i++) states[i] =
          work->states[c + i].vecs[first / WIDTH];
      store_eights(rows + c, offsets, states);
    }
    for (uint32_t l = first; l < MIN(first + WIDTH, bundle->count); l++)
      if (t < bundle->members[l].tokens) store(destination, l, t, rows + offsets[l - first]);
  }
}

static int decode_bundle(Workspace* work, const Bundle* bundle, StoreToken* store,
                         void* destination) {
  start_bundle(work, bundle);
  ByteSources sources;
  for (uint32_t l = 0; l < LANES; l++) {
    const Member* member = bundle->members + (l < bundle->count ? l : 0);
    sources.bytes[l] = member->bytes, sources.lengths.lanes[l] = member->length;
    sources.at.lanes[l] = 0;
  }
  RangeDecoders decoders;
  EACH_VEC(v) {
    decoders.code[v] = next_words(&sources, v, splat(0)), decoders.range[v] = splat(0xffffffff);
    decoders.window[v] = decoders.left[v] = splat(0);
  }
  for (uint32_t t = 0; t < work->max_tokens; t++) {
    if (decode_tokens(&decoders, &sources, work, bundle->width, t)) return DAMAGED;
    store_tokens(work, bundle, t, store, destination);
  }
  // A valid substream is consumed exactly, and leaves `code` at 0.
  Numbers flaws;
  EACH_VEC(v) {
    const Uints consumed = sources.at.vecs[v] - decoders.left[v] / 8;
    flaws.vecs[v] = decoders.code[v] | (consumed ^ sources.lengths.vecs[v]);
  }
  for (uint32_t l = 0; l < bundle->count; l++)
    if (flaws.lanes[l]) return DAMAGED;
  return DONE;
}
