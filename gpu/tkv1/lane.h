// Decodes one lane of a TKV1 batch, as a CUDA thread or in C. The plain twin is
// native/tkv1_decode.c followed by `Rope.rotate`.
//
// A lane has up to 7,056 models, but small residuals use only the first few of each context. Those
// are "hot": they live in `hot`, which is shared memory on the GPU, with HOT_STRIDE words between
// neighbours so that each thread of a warp keeps to its own bank. The others are "cold": they live
// in the lane's scratch, and a context gets its priors there when it first needs them.
//
// The host has checked the tables. The stream's bytes and the slot map are not trusted.
#pragma once
#include "common/rope.h"
#include "common/small_rows.h"
#include "tkv1/tables.h"

#ifdef __CUDACC__
#include "tkv1/reader.cuh"
#define HOT_STRIDE 32
#else
#include "tkv1_reader.h"
#define HOT_STRIDE 1
#endif

typedef struct {
  uint32_t* models;
  const uint32_t* prior;
  uint32_t* started;  // a bit for each context
} ColdModels;

INLINE uint32_t* cold_context(ColdModels cold, const Tkv1Chan* chan, uint32_t act) {
  const uint32_t context = 3 * chan->dense + act;
  uint32_t* models = cold.models + context * TKV1_CONTEXT_WORDS;
  if (!(cold.started[context / 32] >> context % 32 & 1)) {
    cold.started[context / 32] |= 1u << context % 32;
    const uint32_t* prior = cold.prior + (3 * chan->cls + act) * TKV1_CONTEXT_WORDS;
    for (int group = 0; group < TKV1_CONTEXT_WORDS; group += 7) {
      uint32_t words[7];  // loads first, so that they overlap
      UNROLL for (int i = 0; i < 7; i++) words[i] = prior[group + i];
      UNROLL for (int i = 0; i < 7; i++) models[group + i] = words[i];
    }
  }
  return models;
}

INLINE void start_hot_models(uint32_t* hot, const uint32_t* prior, const Tkv1Chan* chans,
                             const Tkv1Hot* where, uint32_t width) {
  for (uint32_t slot = 0, classes = 0; slot < width; slot++) {
    if (chans[slot].dense != classes) continue;  // not this class's first channel
    classes++;
    uint32_t* model = hot + where[slot].offset * HOT_STRIDE;
    for (uint32_t act = 0; act < 3; act++) {
      const uint32_t* context = prior + (3 * chans[slot].cls + act) * TKV1_CONTEXT_WORDS;
      for (uint32_t level = 0; level < where[slot].depth; level++, model += 2 * HOT_STRIDE) {
        model[0] = context[level ? 1 + TKV1_LEVELS + level : 0];
        model[HOT_STRIDE] = context[1 + level];
      }
    }
  }
}

// A magnitude of 2^24 means that the stream is damaged.
INLINE uint32_t read_magnitude(BitReader* reader, uint32_t* context, uint32_t depth,
                               ColdModels cold, const Tkv1Chan* chan, uint32_t act) {
  uint32_t level = 0, magnitude = 1;
  while (read_to_branch(reader, context + (2 * level + 1) * HOT_STRIDE) && ++level < depth)
    ensure_bits(reader);
  ensure_bits(reader);
  if (UNLIKELY(level == depth)) {
    uint32_t* models = cold_context(cold, chan, act);
    for (; read_to_branch(reader, models + 1 + level); ensure_bits(reader))
      if (++level == TKV1_LEVELS) return 1u << TKV1_LEVELS;
    ensure_bits(reader);
    magnitude = 2 + read_modelled(reader, models + 1 + TKV1_LEVELS + level);
  } else if (level) {
    magnitude = 2 + read_modelled(reader, context + 2 * level * HOT_STRIDE);
  }
  ensure_bits(reader);
  NO_UNROLL for (; UNLIKELY(level > 9); level--) {
    magnitude = 2 * magnitude + read_even(reader);
    ensure_bits(reader);
  }
  NO_UNROLL for (; level > 1; level--) magnitude = 2 * magnitude + read_even(reader);
  return magnitude;
}

// Decodes one token. A channel's `state` word is its last value << 2 | act.
INLINE uint32_t read_token(BitReader* reader, uint32_t* hot, uint32_t* state, ColdModels cold,
                           const Tkv1Chan* chans, const Tkv1Hot* where, uint32_t width,
                           int32_t scale) {
  uint32_t faults = 0;
  Tkv1Hot next = *where;  // loaded a channel ahead, since the first model's address needs it
  for (const Tkv1Chan* end = chans + width; chans < end; chans++, state += HOT_STRIDE) {
    const int32_t last = (int32_t)*state, mu = chans->mu, rho = chans->rho;
    const uint32_t act = last & 3, depth = next.depth;
    uint32_t* context = hot + (next.offset + 2 * depth * act) * HOT_STRIDE;
    next = *++where;
    uint32_t magnitude = 0, negative = 0;
    top_up(reader);  // enough for the zero flag, the sign and the first unary bit
    if (!read_to_branch(reader, context)) {
      negative = read_even(reader);
      magnitude = read_magnitude(reader, context, depth, cold, chans, act);
    }
    const int32_t residual = (int32_t)((magnitude ^ -negative) + negative);
    const int64_t value = mu + (rho * ((last >> 2) - mu) >> 4) + (int64_t)residual * scale;
    const int sound = (uint64_t)(value + 0xffffff) < 0x1ffffff && magnitude < 1u << TKV1_LEVELS;
    faults |= sound ? 0 : FAULT_STREAM;
    *state = sound ? (uint32_t)value << 2 | MIN(magnitude, 2) : 0;
  }
  return faults;
}

// What it takes to turn a token's integers into output.
typedef struct {
  const uint32_t* state;
  const Pair* pairs;
  uint32_t half, rope;
  float unit, gain;
  float limit;  // of the output type
} Output;

INLINE void expand_pair(const Output* out, uint32_t i, uint64_t position, float* a, float* b,
                        uint32_t* peak) {
  *a = (float)((int32_t)out->state[i * HOT_STRIDE] >> 2) * out->unit;
  *b = (float)((int32_t)out->state[(out->half + i) * HOT_STRIDE] >> 2) * out->unit;
  if (out->rope) {
    const Turn turn = turn_at(out->pairs[i].frequency, position);
    rotate(a, b, turn.cos, turn.sin);
  }
  *a = clamped(*a * out->gain, out->limit, peak);
  *b = clamped(*b * out->gain, out->limit, peak);
}

// With a null `row`, the values go into the digest instead, so that no work can be optimised away.
INLINE void write_token(const Output* out, uint64_t position, char* row, const Place* place,
                        int in_eights, uint32_t* peak, uint32_t* digest) {
  if (in_eights) {
    for (uint32_t i = 0; i < out->half; i += 8) {
      float a[8], b[8];
      UNROLL for (int j = 0; j < 8; j++) expand_pair(out, i + j, position, a + j, b + j, peak);
      if (row) {
        store_eight(row, out->pairs[i].first, place->dtype, a);
        store_eight(row, out->pairs[i].second, place->dtype, b);
      } else {
        UNROLL for (int j = 0; j < 8; j++)* digest += bits_of(a[j]) + bits_of(b[j]);
      }
    }
    return;
  }
  for (uint32_t i = 0; i < out->half; i++) {
    const Pair pair = out->pairs[i];
    float a, b;
    expand_pair(out, i, position, &a, &b, peak);
    if (row) {
      store_element(row + pair.first * place->channel_stride, place->dtype, a);
      if (pair.second >= 0)
        store_element(row + pair.second * place->channel_stride, place->dtype, b);
    } else {
      *digest += bits_of(a) + bits_of(b);
    }
  }
}

INLINE int64_t joined(uint32_t high, uint32_t low) { return (int64_t)((uint64_t)high << 32 | low); }

// `hot` has room for the lane's `hot_words`, and `scratch` for its classes' models.
INLINE Outcome decode_lane(const Tkv1Tables* tables, uint32_t index, const Place* place,
                           SlotMap slots, int decode_only, uint32_t* hot, uint32_t* scratch) {
  const Tkv1Lane* lane = tables->lanes + index;
  const Tkv1LaneSide* side = tables->sides + index;
  const Tkv1Entry* entry = tables->entries + side->entry;
  const Tkv1Chan* chans = tables->chans + lane->chan;
  const Tkv1Hot* where = tables->hot + lane->chan;
  const uint32_t width = lane->width;
  decode_only |= lane->flags & TKV1_DECODE_ONLY;

  uint32_t started[(3 * TKV1_CLASSES + 31) / 32] = {0};
  const ColdModels cold = {scratch, tables->prior, started};
  uint32_t* state = hot + (side->hot_words - width) * HOT_STRIDE;
  start_hot_models(hot, tables->prior, chans, where, width);
  for (uint32_t slot = 0; slot < width; slot++)
    state[slot * HOT_STRIDE] = (uint32_t)chans[slot].mu << 2;  // which predicts mu itself

  const uint64_t offset = joined(side->offset, lane->offset);
  BitReader reader = open_reader(tables->stream, offset, lane->length);
  Outcome outcome = {0, 0};
  uint64_t small_row = 0;  // the next one, so that few tokens need a search
  // Tokens outside the range are decoded too: only its end shows that a lane is sound.
  for (uint32_t t = 0; t < lane->tokens; t++) {
    const uint32_t token = lane->first + t;
    outcome.faults |= read_token(&reader, hot, state, cold, chans, where, width,
                                 token < lane->sink ? 1 : lane->sink_div);
    if (token < entry->t0 || token >= entry->t1) continue;

    char* row = 0;
    if (decode_only) {  // a batch with small rows has its rows in order
      const uint32_t own = lane->row + t;
      if (own >= small_row)
        small_row = small_row_from(tables->small, entry->place, side->head, own);
      if (own == small_row) continue;
    } else {
      const int64_t number =
          entry->listed_rows < 0
              ? joined(side->row, lane->row) + t * joined(side->row_step, lane->row_step)
              : tables->rows[entry->listed_rows + (int64_t)side->head * (entry->t1 - entry->t0) +
                             (token - entry->t0)];
      if (number < 0) continue;
      row = row_address(place, slots, head_address(place, side->head), number, &outcome.faults);
      if (!row) continue;
    }
    const float limit = largest_finite(decode_only ? FLOAT32 : place->dtype);
    const Output out = {state,      tables->pairs + entry->pairs + lane->first_pair,
                        width / 2,  lane->flags & TKV1_ROPE,
                        lane->unit, place->gain,
                        limit};
    const int adjacent =
        place->dtype <= BFLOAT16 && 8 * place->channel_stride == code_bits(place->dtype);
    const int in_eights = entry->runs && (decode_only || (adjacent && (uint64_t)row % 16 == 0));
    uint32_t peak = 0;
    write_token(&out, entry->start + token, row, place, in_eights, &peak, &outcome.digest);
    const float step = lane->unit * (float)lane->sink_div * place->gain;
    if (overflows(float_of(peak), limit, step)) outcome.faults |= FAULT_OVERFLOW;
  }
  if (!ended_soundly(&reader, offset, lane->length)) outcome.faults |= FAULT_STREAM;
  return outcome;
}
