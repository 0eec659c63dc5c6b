// Measures the error of a TKV2 tile that has just been encoded, while its rows are still in the
// processor's cache. `add_tile_errors`, at the end, is the entry.
//
// No words are decoded. The values are rebuilt from the encoder's record of its integers, by the
// decoder's arithmetic (gpu/tkv2/decode_tile.h), and so have the bits that a decoder will store in
// the array's own type. The reference is `measure_errors` in kvcodec/codec/quality.py.
#pragma once
#include "tkv2/decode_tile.h"
#include "tkv2/encode_tile.h"

// Each lane has totals of its own, so that every path adds in the same order. They are doubles
// because f32 can hold neither every difference of two f32 nor its square.
typedef struct {
  double squares[LANES], largest[LANES];
} LaneErrors;

INLINE void add_error(LaneErrors* errors, uint32_t lane, float decoded, float original) {
  const double error = fabs((double)decoded - original);
  errors->squares[lane] += error * error;
  errors->largest[lane] = MAX(error, errors->largest[lane]);
}

// Rounds to f16 or fp8, ties to even, as `widen` of `narrow` would (common/rows.h). Adding a power
// of two whose last place in f32 is that of `x` in the narrow type makes the adder do the rounding.
INLINE Floats rounded_to_narrow(Floats x, uint32_t dtype) {
  const uint32_t mantissa = mantissa_bits(dtype);
  const uint32_t bias = (1u << (element_bits(dtype) - mantissa - 2)) - 1;
  // Subnormals have the last place of the smallest normal number, whose field in f32 is 128 - bias.
  const Uints exponent = max(as_uints(x) & F32_INFINITY, splat((128 - bias) << 23));
  const Floats anchor = as_floats((exponent + ((23 - mantissa) << 23)) | (as_uints(x) & 1u << 31));
  return x + anchor - anchor;
}

// Gives the values that `store_values` would leave in rows of this type.
INLINE void round_to_type(uint32_t dtype, Floats values[4][VECS]) {
  EACH_CHANNEL_VEC(i, k) values[i][k] = clamp(values[i][k], largest_finite(dtype));
  if (dtype == BFLOAT16)
    EACH_CHANNEL_VEC(i, k) values[i][k] = as_floats(rounded_to_bf16(values[i][k]) & 0xffff0000);
  else if (dtype != FLOAT32)
    EACH_CHANNEL_VEC(i, k) values[i][k] = rounded_to_narrow(values[i][k], dtype);
}

// Loads each lane's bits for the group's zero rows and small rows, which the trailer gives.
INLINE void load_trailer_rows(Uints marks[VECS], const TileDecoder* d, uint32_t group) {
  Uints small[VECS];
  EACH_VEC(k) marks[k] = small[k] = splat(0);
  if (d->trailer.zeros) load_mask(marks, d->trailer.zeros, &d->tile, group);
  if (d->trailer.small) load_mask(small, d->trailer.small, &d->tile, group);
  EACH_VEC(k) marks[k] |= small[k];
}

// Adds the errors of the rows that the rANS stream gives. `access` is a constant (tkv2/rows.h).
// Channels that do not exist are 0 on both sides.
INLINE void add_stream_errors(int access, TileDecoder* d, const TileRecord* record,
                              LaneErrors* totals) {
  const Tkv2Job* job = d->tile.job;
  const uint32_t dtype = access == BY_BF16_WORDS ? BFLOAT16 : job->dtype;
  const int rotated = job->rotated, has_marks = d->trailer.zeros || d->trailer.small;
  const Scale scale = scale_of(d);
  LaneErrors errors = *totals;  // a local copy can stay in registers
  Angles angles = {};
  if (rotated) set_angles(angles.step_cos, angles.step_sin, d->work, &d->tile, 1);
  for (uint32_t group = 0; group < d->tile.tokens; group += GROUP) {
    Uints marks[VECS];
    load_trailer_rows(marks, d, group);
    find_source_rows(&d->rows, d->work, &d->tile, group, &d->faults);
    if (rotated)
      set_angles(angles.cos, angles.sin, d->work, &d->tile, job->start + d->tile.first + group);
    for (uint32_t index = 0; index < d->rows.count; index++) {
      const uint32_t t = group + index;
      Floats decoded[4][VECS], original[4][VECS];
      EACH_CHANNEL_VEC(i, k) decoded[i][k] = to_floats(record->integers[t][i][k]);
      if (UNLIKELY(t < d->model.sinks))
        EACH_CHANNEL_VEC(i, k) decoded[i][k] *= 1.0f / (1 << SINK_BITS);
      EACH_CHANNEL_VEC(i, k) decoded[i][k] = fmadd(decoded[i][k], scale.step[k], scale.base[i][k]);
      if (rotated) rotate_row(&angles, decoded);
      round_to_type(dtype, decoded);
      PendingRow pending;
      request_row(&d->rows, index, 1, access, &pending);
      load_values(&d->rows, index, access, &pending, original);
      if (has_marks)
        EACH_CHANNEL_VEC(i, k)
          decoded[i][k] = where_floats(is_marked(marks[k], t), original[i][k], decoded[i][k]);
      EACH_LANE(l)
        EACH_CHANNEL(i) add_error(&errors, l, LANE(decoded[i], l), LANE(original[i], l));
    }
  }
  *totals = errors;
}

// Adds the errors of the rows that `replace_small_rows` would store.
INLINE void add_small_row_errors(TileDecoder* d, LaneErrors* errors) {
  const Place* place = d->rows.place;
  for (uint32_t l = 0; l < d->tile.lanes; l++) {
    SmallRowCursor cursor = start_small_rows(&d->tile, &d->trailer, l);
    while (next_small_row(&cursor)) {
      const float unit = float_of(d->trailer.rows[cursor.unit_at]);
      const uint32_t word = d->trailer.rows[cursor.unit_at + cursor.offset];
      const int64_t token = d->tile.first + cursor.token;
      const char* row = row_address(place, d->work->slots, (char*)place->data,
                                    d->tile.job->row + token, &d->faults);
      EACH_CHANNEL_SELDOM(i) {
        if (!row || d->rows.at[i][l] == NO_CHANNEL) continue;
        const uint32_t element = small_element((int8_t)(word >> 8 * i), unit, place, &d->faults);
        add_error(errors, l, element_to_value(element, place->dtype),
                  load_value(row + d->rows.at[i][l], place->dtype));
      }
    }
  }
}

// Adds the errors of the job's tile `number` to `total`. `record` is what `encode_tile` made of it,
// and points into the tile's bytes, which must still be there.
INLINE void add_tile_errors(const Tkv2Work* work, const Tkv2Job* job, uint32_t number,
                            const Place* source, const TileRecord* record, Tkv2Errors* total) {
  if (!record->model.quantised) return;  // the elements keep their bits
  Place unscaled = *source;
  unscaled.gain = 1;
  char* addresses[GROUP];
  TileDecoder d = {.work = work, .tile = tile_of(job, number)};
  d.model = record->model, d.trailer = record->trailer;
  open_rows(&d.rows, work, &d.tile, &unscaled, addresses);
  LaneErrors errors = {};
  if (has_bf16_words(&d.rows))
    add_stream_errors(BY_BF16_WORDS, &d, record, &errors);
  else if (d.rows.access == BY_WORDS)
    add_stream_errors(BY_WORDS, &d, record, &errors);
  else
    add_stream_errors(BY_ELEMENTS, &d, record, &errors);
  if (d.trailer.small) add_small_row_errors(&d, &errors);
  EACH_LANE(l) {
    total->squares += errors.squares[l];
    total->largest = MAX(total->largest, errors.largest[l]);
  }
}
