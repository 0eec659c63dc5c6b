// Turns the integers that a lane decodes to into rows: the unit, RoPE, the gain, and the stores.
// The lane decoder (tkv1/lane.h) and the CPU's decoders share it.
//
// A token's integers come as `state` words, each the integer << 2 with two bits of the decoder's.
#pragma once
#include "common/rope.h"
#include "common/small_rows.h"
#include "tkv1/tables.h"

// The lane's records are copies, which a GPU keeps in registers: it has almost no cache left.
typedef struct {
  const Tkv1Tables* tables;
  Tkv1Lane lane;
  Tkv1LaneSide side;
  Tkv1Entry entry;
  const Place* place;
  SlotMap slots;
  char* head;            // where the lane's head starts in the place
  uint32_t decode_only;  // the values go into the digest, so that no work can be optimised away
  uint64_t small_row;    // the next one, so that few tokens need a search
  Outcome outcome;
} LaneOutput;

INLINE int64_t join_words(uint32_t high, uint32_t low) {
  return (int64_t)((uint64_t)high << 32 | low);
}

INLINE LaneOutput open_output(const Tkv1Tables* tables, uint32_t index, const Place* place,
                              SlotMap slots, int decode_only) {
  const Tkv1LaneSide side = tables->sides[index];
  LaneOutput out = {tables, tables->lanes[index], side, tables->entries[side.entry], place, slots};
  out.decode_only = decode_only || out.lane.flags & TKV1_DECODE_ONLY;
  if (!out.decode_only) out.head = head_address(place, side.head);
  return out;
}

// Tells whether the lane's token `t` is wanted, and sets its row, which is null for the digest.
INLINE int find_row(LaneOutput* out, uint32_t t, char** row) {
  const Tkv1Lane* lane = &out->lane;
  const Tkv1LaneSide* side = &out->side;
  const Tkv1Entry* entry = &out->entry;
  const uint32_t token = lane->first + t;
  *row = 0;
  if (token < entry->t0 || token >= entry->t1) return 0;
  if (out->decode_only) {  // a batch with small rows has its rows in order
    const uint32_t number = lane->row + t;
    if (number >= out->small_row)
      out->small_row = find_small_row(out->tables->small, entry->place, side->head, number);
    return number != out->small_row;
  }
  const int64_t number =
      entry->listed_rows < 0
          ? join_words(side->row, lane->row) + t * join_words(side->row_step, lane->row_step)
          : out->tables->rows[entry->listed_rows + (int64_t)side->head * (entry->t1 - entry->t0) +
                              (token - entry->t0)];
  if (number >= 0)
    *row = row_address(out->place, out->slots, out->head, number, &out->outcome.faults);
  return *row != 0;
}

// What is needed to turn one token's integers into values. The lane has `half` pairs.
typedef struct {
  const Pair* pairs;
  uint64_t position;
  uint32_t half, rope;
  float unit, gain;
  float limit;  // the output type's largest number
} Scaling;

INLINE Scaling scaling_of(const LaneOutput* out, uint32_t t) {
  const Tkv1Lane* lane = &out->lane;
  const Scaling scaling = {out->tables->pairs + out->entry.pairs + lane->first_pair,
                           (uint64_t)out->entry.start + lane->first + t,
                           lane->width / 2,
                           lane->flags & TKV1_ROPE,
                           lane->unit,
                           out->place->gain,
                           largest_finite(out->decode_only ? FLOAT32 : out->place->dtype)};
  return scaling;
}

// Tells whether the row can be stored in aligned runs of eight channels.
INLINE int is_in_eights(const LaneOutput* out, const char* row) {
  const Place* place = out->place;
  const int adjacent =
      place->dtype <= BFLOAT16 && 8 * place->channel_stride == element_bits(place->dtype);
  return out->entry.runs && (!row || (adjacent && (uint64_t)row % 16 == 0));
}

// `peak` is the bits of the largest magnitude that was clamped to the scaling's limit.
INLINE void check_peak(LaneOutput* out, const Scaling* scaling, uint32_t peak) {
  const float step = scaling->unit * (float)out->lane.sink_div * scaling->gain;
  if (overflows(float_of(peak), scaling->limit, step)) out->outcome.faults |= FAULT_OVERFLOW;
}

INLINE void store_pair(LaneOutput* out, char* row, Pair pair, float a, float b) {
  const Place* place = out->place;
  if (row) {
    store_value(row + pair.first * place->channel_stride, place->dtype, a);
    if (pair.second >= 0) store_value(row + pair.second * place->channel_stride, place->dtype, b);
  } else {
    out->outcome.digest += bits_of(a) + bits_of(b);
  }
}

// Makes the values of `count` pairs from pair `first` on. There are `stride` words between states.
INLINE void dequantise(const Scaling* scaling, const uint32_t* state, int64_t stride, int64_t first,
                       int count, float* a, float* b, uint32_t* peak) {
  UNROLL for (int i = 0; i < count; i++) {
    a[i] = (float)((int32_t)state[(first + i) * stride] >> 2) * scaling->unit;
    b[i] = (float)((int32_t)state[(scaling->half + first + i) * stride] >> 2) * scaling->unit;
  }
  if (scaling->rope) {
    uint64_t frequencies[TKV1_MAX_WIDTH / 2];  // C compilers make whole vectors only of a copy
    UNROLL for (int i = 0; i < count; i++) frequencies[i] = scaling->pairs[first + i].frequency;
    UNROLL for (int i = 0; i < count; i++) {
      const Rotation rotation = rotation_at(frequencies[i], scaling->position);
      rotate(a + i, b + i, rotation.cos, rotation.sin);
    }
  }
  UNROLL for (int i = 0; i < count; i++) {
    a[i] = clamp_with_peak(a[i] * scaling->gain, scaling->limit, peak);
    b[i] = clamp_with_peak(b[i] * scaling->gain, scaling->limit, peak);
  }
}

INLINE void store_token(LaneOutput* out, uint32_t t, char* row, const uint32_t* state,
                        uint32_t stride) {
  const Scaling scaling = scaling_of(out, t);
  uint32_t peak = 0;
  if (is_in_eights(out, row)) {
    for (uint32_t i = 0; i < scaling.half; i += 8) {
      float a[8], b[8];
      dequantise(&scaling, state, stride, i, 8, a, b, &peak);
      if (row) {
        store_eight(row, scaling.pairs[i].first, out->place->dtype, a);
        store_eight(row, scaling.pairs[i].second, out->place->dtype, b);
      } else {
        UNROLL for (int j = 0; j < 8; j++) out->outcome.digest += bits_of(a[j]) + bits_of(b[j]);
      }
    }
  } else {
    NO_UNROLL for (uint32_t i = 0; i < scaling.half; i++) {
      float a, b;
      dequantise(&scaling, state, stride, i, 1, &a, &b, &peak);
      store_pair(out, row, scaling.pairs[i], a, b);
    }
  }
  check_peak(out, &scaling, peak);
}
