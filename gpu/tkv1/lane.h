// Decodes one lane of a TKV1 batch, as a CUDA thread or in C: adaptive binary arithmetic decoding,
// AR(1) prediction, RoPE and the stores. `decode_lane`, at the end, is the entry. tkv1/tables.h
// gives the layout and the binarisation. The reference is native/tkv1_decode.c followed by
// `Rope.rotate`.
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
#include "tkv1/range_decoder.cuh"
#define HOT_STRIDE 32
#else
#include "tkv1_range_decoder.h"
#define HOT_STRIDE 1
#endif

typedef struct {
  uint32_t* models;
  const uint32_t* prior;
  uint32_t* started;  // a bit for each context
} ColdModels;

// Finds a context's cold models, and copies its priors there if this is their first use.
INLINE uint32_t* cold_context(ColdModels cold, const Tkv1Chan* chan, uint32_t activity) {
  const uint32_t context = 3 * chan->dense + activity;
  uint32_t* models = cold.models + context * TKV1_CONTEXT_WORDS;
  if (!(cold.started[context / 32] >> context % 32 & 1)) {
    cold.started[context / 32] |= 1u << context % 32;
    const uint32_t* prior = cold.prior + (3 * chan->cls + activity) * TKV1_CONTEXT_WORDS;
    for (int group = 0; group < TKV1_CONTEXT_WORDS; group += 7) {
      uint32_t words[7];  // a seventh of a context, loaded at once so that the loads overlap
      UNROLL for (int i = 0; i < 7; i++) words[i] = prior[group + i];
      UNROLL for (int i = 0; i < 7; i++) models[group + i] = words[i];
    }
  }
  return models;
}

INLINE void start_hot_models(uint32_t* hot, const uint32_t* prior, const Tkv1Chan* chans,
                             const Tkv1Hot* layout, uint32_t width) {
  for (uint32_t c = 0, classes = 0; c < width; c++) {
    if (chans[c].dense != classes) continue;  // not this class's first channel
    classes++;
    uint32_t* model = hot + layout[c].offset * HOT_STRIDE;
    for (uint32_t activity = 0; activity < 3; activity++) {
      const uint32_t* context = prior + (3 * chans[c].cls + activity) * TKV1_CONTEXT_WORDS;
      for (uint32_t level = 0; level < layout[c].depth; level++, model += 2 * HOT_STRIDE) {
        model[0] = context[level ? 1 + TKV1_LEVELS + level : 0];
        model[HOT_STRIDE] = context[1 + level];
      }
    }
  }
}

// Decodes the magnitude of a residual that is not 0. The first `depth` levels have hot models, at
// `context`. A result of 2^24 means that the stream is damaged.
INLINE uint32_t decode_magnitude(RangeDecoder* decoder, uint32_t* context, uint32_t depth,
                                 ColdModels cold, const Tkv1Chan* chan, uint32_t activity) {
  uint32_t level = 0, magnitude = 1;
  while (decode_and_branch(decoder, context + (2 * level + 1) * HOT_STRIDE) && ++level < depth)
    ensure_bits(decoder);
  ensure_bits(decoder);
  if (UNLIKELY(level == depth)) {
    uint32_t* models = cold_context(cold, chan, activity);
    for (; decode_and_branch(decoder, models + 1 + level); ensure_bits(decoder))
      if (++level == TKV1_LEVELS) return 1u << TKV1_LEVELS;
    ensure_bits(decoder);
    magnitude = 2 + decode_bit(decoder, models + 1 + TKV1_LEVELS + level);
  } else if (level) {
    magnitude = 2 + decode_bit(decoder, context + 2 * level * HOT_STRIDE);
  }
  ensure_bits(decoder);
  // level - 1 bypass bits remain, and `ensure_bits` provides for eight at a time.
  NO_UNROLL for (; UNLIKELY(level > 9); level--) {
    magnitude = 2 * magnitude + decode_bypass(decoder);
    ensure_bits(decoder);
  }
  NO_UNROLL for (; level > 1; level--) magnitude = 2 * magnitude + decode_bypass(decoder);
  return magnitude;
}

// Decodes one token, and gives the faults. A channel's `state` is its last integer << 2 | activity.
INLINE uint32_t decode_token(RangeDecoder* decoder, uint32_t* hot, uint32_t* state, ColdModels cold,
                             const Tkv1Chan* chans, const Tkv1Hot* layout, uint32_t width,
                             int32_t scale) {
  uint32_t faults = 0;
  Tkv1Hot next = *layout;  // loaded a channel ahead, since the first model's address needs it
  for (const Tkv1Chan* end = chans + width; chans < end; chans++, state += HOT_STRIDE) {
    const int32_t last = (int32_t)*state, mu = chans->mu, rho = chans->rho;
    const uint32_t activity = last & 3, depth = next.depth;
    uint32_t* context = hot + (next.offset + 2 * depth * activity) * HOT_STRIDE;
    next = *++layout;
    uint32_t magnitude = 0, negative = 0;
    fill_buffer(decoder);  // enough for the zero flag, the sign and the first unary bit
    if (!decode_and_branch(decoder, context)) {
      negative = decode_bypass(decoder);
      magnitude = decode_magnitude(decoder, context, depth, cold, chans, activity);
    }
    const int32_t residual = (int32_t)((magnitude ^ -negative) + negative);
    // The integer is the AR(1) prediction plus the residual. Its magnitude must be below 2^24.
    const int64_t value = mu + (rho * ((last >> 2) - mu) >> 4) + (int64_t)residual * scale;
    const int valid = (uint64_t)(value + 0xffffff) < 0x1ffffff && magnitude < 1u << TKV1_LEVELS;
    faults |= valid ? 0 : FAULT_STREAM;
    *state = valid ? (uint32_t)value << 2 | MIN(magnitude, 2) : 0;
  }
  return faults;
}

// What is needed to turn a token's integers into output. The lane has `half` pairs.
typedef struct {
  const uint32_t* state;
  const Pair* pairs;
  uint32_t half, rope;
  float unit, gain;
  float limit;  // the output type's largest number
} Output;

INLINE void dequantise_pair(const Output* out, uint32_t i, uint64_t position, float* a, float* b,
                            uint32_t* peak) {
  *a = (float)((int32_t)out->state[i * HOT_STRIDE] >> 2) * out->unit;
  *b = (float)((int32_t)out->state[(out->half + i) * HOT_STRIDE] >> 2) * out->unit;
  if (out->rope) {
    const Rotation rotation = rotation_at(out->pairs[i].frequency, position);
    rotate(a, b, rotation.cos, rotation.sin);
  }
  *a = clamp_with_peak(*a * out->gain, out->limit, peak);
  *b = clamp_with_peak(*b * out->gain, out->limit, peak);
}

// Stores one token, eight channels at a time if `in_eights`. With a null `row`, the values go into
// the digest instead, so that no work can be optimised away.
INLINE void store_token(const Output* out, uint64_t position, char* row, const Place* place,
                        int in_eights, uint32_t* peak, uint32_t* digest) {
  if (in_eights) {
    for (uint32_t i = 0; i < out->half; i += 8) {
      float a[8], b[8];
      UNROLL for (int j = 0; j < 8; j++) dequantise_pair(out, i + j, position, a + j, b + j, peak);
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
    dequantise_pair(out, i, position, &a, &b, peak);
    if (row) {
      store_value(row + pair.first * place->channel_stride, place->dtype, a);
      if (pair.second >= 0) store_value(row + pair.second * place->channel_stride, place->dtype, b);
    } else {
      *digest += bits_of(a) + bits_of(b);
    }
  }
}

INLINE int64_t join_words(uint32_t high, uint32_t low) {
  return (int64_t)((uint64_t)high << 32 | low);
}

// Decodes lane `index` into `place`. `hot` has room for the lane's `hot_words`, and `scratch` for
// its classes' models.
INLINE Outcome decode_lane(const Tkv1Tables* tables, uint32_t index, const Place* place,
                           SlotMap slots, int decode_only, uint32_t* hot, uint32_t* scratch) {
  const Tkv1Lane* lane = tables->lanes + index;
  const Tkv1LaneSide* side = tables->sides + index;
  const Tkv1Entry* entry = tables->entries + side->entry;
  const Tkv1Chan* chans = tables->chans + lane->chan;
  const Tkv1Hot* layout = tables->hot + lane->chan;
  const uint32_t width = lane->width;
  decode_only |= lane->flags & TKV1_DECODE_ONLY;

  uint32_t started[(3 * TKV1_CLASSES + 31) / 32] = {0};
  const ColdModels cold = {scratch, tables->prior, started};
  uint32_t* state = hot + (side->hot_words - width) * HOT_STRIDE;
  start_hot_models(hot, tables->prior, chans, layout, width);
  for (uint32_t c = 0; c < width; c++)
    state[c * HOT_STRIDE] = (uint32_t)chans[c].mu << 2;  // which predicts mu itself

  const uint64_t offset = join_words(side->offset, lane->offset);
  RangeDecoder decoder = open_decoder(tables->stream, offset, lane->length);
  Outcome outcome = {0, 0};
  uint64_t small_row = 0;  // the next one, so that few tokens need a search
  // Tokens outside the range are decoded too: only its end shows that a lane is valid.
  for (uint32_t t = 0; t < lane->tokens; t++) {
    const uint32_t token = lane->first + t;
    outcome.faults |= decode_token(&decoder, hot, state, cold, chans, layout, width,
                                   token < lane->sink ? 1 : lane->sink_div);
    if (token < entry->t0 || token >= entry->t1) continue;

    char* row = 0;
    if (decode_only) {  // a batch with small rows has its rows in order
      const uint32_t number = lane->row + t;
      if (number >= small_row)
        small_row = find_small_row(tables->small, entry->place, side->head, number);
      if (number == small_row) continue;
    } else {
      const int64_t number =
          entry->listed_rows < 0
              ? join_words(side->row, lane->row) + t * join_words(side->row_step, lane->row_step)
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
        place->dtype <= BFLOAT16 && 8 * place->channel_stride == element_bits(place->dtype);
    const int in_eights = entry->runs && (decode_only || (adjacent && (uint64_t)row % 16 == 0));
    uint32_t peak = 0;
    store_token(&out, entry->start + token, row, place, in_eights, &peak, &outcome.digest);
    const float step = lane->unit * (float)lane->sink_div * place->gain;
    if (overflows(float_of(peak), limit, step)) outcome.faults |= FAULT_OVERFLOW;
  }
  if (!ended_exactly(&decoder, offset, lane->length)) outcome.faults |= FAULT_STREAM;
  return outcome;
}
