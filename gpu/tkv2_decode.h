// Decodes one TKV2 tile: entropy decoding, prediction, RoPE, conversion and placement in one pass.
// The host has checked that the piece and the table lie within `bytes`, that the piece has room for
// its directory, and the shapes. Nothing inside the piece, the table or the slot map is trusted.
#pragma once
#include "tkv2_rows.h"

// A slot is `symbol << 24 | its offset within the symbol << 12 | frequency`. The escape's symbol
// is -128, which makes it the lowest entry of all.
#define ESCAPE_SLOT 0x80000001u

// The reader is topped up before every four steps or fewer.
INLINE void read_bits(WordReader* reader, Uints* states, const Uints* count, Uints* bits) {
  EACH_VEC(k) {
    bits[k] = states[k] & ((splat(1) << count[k]) - 1);
    states[k] = refill(reader, states[k] >> count[k]);
  }
}

// Up to 32 bits: the low 16, then the rest.
INLINE void read_wide(WordReader* reader, Uints* states, const Uints* count, Uints* bits) {
  Uints low[VECS], high[VECS], upper[VECS], longest = splat(0);
  EACH_VEC(k) low[k] = least(count[k], splat(16)), high[k] = count[k] - low[k], longest |= high[k];
  read_bits(reader, states, low, bits);
  if (!any_lane(below(splat(0), longest))) return;
  read_bits(reader, states, high, upper);
  EACH_VEC(k) bits[k] |= upper[k] << 16;
}

INLINE void read_escapes(WordReader* reader, Uints* states, const Uints* slots, Uints* symbols) {
  Uints count[VECS], bits[VECS], found = splat(0);
  EACH_VEC(k) {
    count[k] = pick(equal(slots[k], splat(ESCAPE_SLOT)), splat(ESCAPE_LENGTH_BITS), splat(0));
    found |= count[k];
  }
  if (!any_lane(below(splat(0), found))) return;
  top_up(reader);
  read_bits(reader, states, count, bits);
  EACH_VEC(k) count[k] = bits[k] + (count[k] & 1);
  read_wide(reader, states, count, bits);
  EACH_VEC(k)
    symbols[k] = pick(equal(count[k], splat(0)), symbols[k], bits[k] >> 1 ^ -(bits[k] & 1));
}

INLINE void read_symbols(WordReader* reader, Uints* states, const Model* model, Family family,
                         Uints symbols[4][VECS]) {
  Uints slots[4][VECS], lowest = splat(0);
  top_up(reader);
  EACH_CHANNEL(i)
    EACH_VEC(k) {
      const Uints slot =
          look_up(family, model->table[i][k], TKV2_SLOTS, states[k] & (TKV2_SLOTS - 1));
      states[k] = refill(reader, (slot & 0xfff) * (states[k] >> PRECISION) + (slot << 8 >> 20));
      slots[i][k] = slot, symbols[i][k] = (Uints)((Ints)slot >> 24);
      lowest = i || k ? least_signed(lowest, slot) : slot;
    }
  if (UNLIKELY(any_lane(equal(lowest, splat(ESCAPE_SLOT)))))
    EACH_CHANNEL_SELDOM(i) read_escapes(reader, states, slots[i], symbols[i]);
}

typedef struct {
  Reals step[VECS], base[4][VECS];
} Scale;

// One token's values, before RoPE. `above` has the integers of the last row that was no sink.
INLINE void read_values(WordReader* reader, Uints* states, const Model* model, Family family,
                        int sink, const Scale* scale, Uints above[4][VECS], Reals values[4][VECS]) {
  Uints n[4][VECS], bits[VECS];
  read_symbols(reader, states, model, family, n);
  if (UNLIKELY(model->most_shift)) {
    top_up(reader);
    EACH_CHANNEL_SELDOM(i) {
      read_bits(reader, states, model->shift[i], bits);
      EACH_VEC(k) n[i][k] = (n[i][k] << model->shift[i][k]) + bits[k] - half_of(model->shift[i][k]);
    }
  }
  if (UNLIKELY(sink)) {
    top_up(reader);
    EACH_CHANNEL_SELDOM(i) {
      Uints count[VECS];
      EACH_VEC(k) count[k] = where_present(model, i, k, SINK_BITS);
      read_bits(reader, states, count, bits);
      EACH_VEC(k) {
        const Uints fine = (n[i][k] << SINK_BITS) + bits[k] - half_of(count[k]);
        values[i][k] =
            fused(to_reals(fine) * (1.0f / (1 << SINK_BITS)), scale->step[k], scale->base[i][k]);
      }
    }
    return;
  }
  EACH_VEC(k) {
    UNROLL for (int i = 0; i < 3; i++) above[i][k] = predict(model, i, k, above[i][k]) + n[i][k];
    // On the lattice a lane's integers have an even sum, which gives the last one's lowest bit.
    const Uints last = predict(model, 3, k, above[3][k]), lattice = model->lattice[k];
    above[3][k] =
        last + (n[3][k] << lattice) + ((above[0][k] ^ above[1][k] ^ above[2][k] ^ last) & lattice);
    EACH_CHANNEL(i) values[i][k] = fused(to_reals(above[i][k]), scale->step[k], scale->base[i][k]);
  }
}

// One token's elements, bit for bit.
INLINE void read_codes(WordReader* reader, Uints* states, const Model* model, Family family,
                       uint32_t dtype, Uints codes[4][VECS]) {
  const uint32_t mantissa = mantissa_bits(dtype), sign = code_bits(dtype) - 1;
  read_symbols(reader, states, model, family, codes);
  EACH_CHANNEL(i) {
    Uints bits[VECS];
    if (i % 2 == 0) top_up(reader);
    if (model->most_shift > 16)
      read_wide(reader, states, model->shift[i], bits);
    else
      read_bits(reader, states, model->shift[i], bits);
    EACH_VEC(k) {
      const Uints symbol = codes[i][k], mean = model->mean[i][k];
      const Uints exponent = ((mean >> 1) - (symbol >> 1)) << mantissa & ((1u << sign) - 1);
      codes[i][k] = ((symbol ^ mean) & 1) << sign | exponent | bits[k] << model->dropped;
    }
  }
}

// For a destination of another type. Unlike a lossy value, this one may be infinite or a NaN.
INLINE uint32_t converted(uint32_t code, uint32_t from, const Place* to, uint32_t* faults) {
  const float value = value_of(code, from), limit = largest_finite(to->dtype);
  const uint32_t magnitude = bits_of(value) & 0x7fffffff, sign = code_bits(to->dtype) - 1;
  if (magnitude >= F32_INFINITY)
    return bits_of(value) >> 31 << sign |
           (magnitude > F32_INFINITY ? (1u << sign) - 1 : infinite_code(to->dtype));
  if (overflows(fabsf(value * to->gain), limit, 0)) *faults |= FAULT_OVERFLOW;
  return code_of(MIN(MAX(value * to->gain, -limit), limit), to->dtype);
}

typedef struct {
  const Tkv2Work* work;
  Family family;
  Tile tile;
  Model model;
  Rows rows;
  WordReader reader;
  Uints states[VECS];
  Uints digest[VECS];  // the sum of the f32 patterns that a decode-only run does not store
  uint32_t faults;
} Decoding;

INLINE void decode_quantised(int coupled, Decoding* d) {
  const Tkv2Job* job = d->tile.job;
  const int rotated = job->rotated, decode_only = d->work->decode_only;
  const float gain = d->rows.place->gain;
  WordReader reader = d->reader;
  Turns turns;
  Uints states[VECS], above[4][VECS];
  Scale scale;
  Reals peak = splat_real(0);
  EACH_VEC(k) states[k] = d->states[k], scale.step[k] = d->model.step[k] * gain;
  EACH_CHANNEL(i)
    EACH_VEC(k)
      above[i][k] = splat(0), scale.base[i][k] = as_reals(d->model.mean[i][k]) * scale.step[k];
  if (rotated) find_angles(turns.step_cos, turns.step_sin, d->work, &d->tile, 1);
  // Tokens outside the range are decoded too: only its end shows that a tile is sound.
  for (uint32_t group = 0; group < d->tile.tokens; group += GROUP) {
    find_rows(&d->rows, d->work, &d->tile, group, &d->faults);
    if (rotated)
      find_angles(turns.cos, turns.sin, d->work, &d->tile, job->start + d->tile.first + group);
    NO_UNROLL for (uint32_t t = group, end = MIN(group + GROUP, d->tile.tokens); t < end; t++) {
      Reals values[4][VECS];
      read_values(&reader, states, &d->model, d->family, t < d->model.sinks, &scale, above, values);
      if (rotated) turn_row(&turns, values);
      char* row = d->rows.addresses[t - group];
      if (row) {
        EACH_CHANNEL(i)
          EACH_VEC(k) peak = farthest(peak, values[i][k]);
        store_values(&d->rows, row, coupled, values);
      } else if (decode_only) {
        EACH_CHANNEL(i)
          EACH_VEC(k) d->digest[k] += as_uints(values[i][k]);
      }
    }
  }
  const float widest = ((const Tkv2Table*)(d->work->bytes + job->table))->step * gain;
  if (overflows(float_of(highest(as_uints(peak))), largest_finite(d->rows.place->dtype),
                2 * widest))
    d->faults |= FAULT_OVERFLOW;
  d->reader = reader;
  EACH_VEC(k) d->states[k] = states[k];
}

INLINE void decode_bits(Decoding* d) {
  const uint32_t dtype = d->tile.job->dtype;
  WordReader reader = d->reader;
  Uints states[VECS];
  EACH_VEC(k) states[k] = d->states[k];
  NO_UNROLL for (uint32_t t = 0; t < d->tile.tokens; t++) {
    if (t % GROUP == 0) find_rows(&d->rows, d->work, &d->tile, t, &d->faults);
    Uints codes[4][VECS];
    read_codes(&reader, states, &d->model, d->family, dtype, codes);
    char* row = d->rows.addresses[t % GROUP];
    if (dtype == BFLOAT16 && d->rows.place->dtype == FLOAT32)
      EACH_CHANNEL(i)
        EACH_VEC(k) codes[i][k] <<= 16;
    else if (d->rows.place->dtype != dtype && (row || d->work->decode_only))
      EACH_CHANNEL_SELDOM(i)
        EACH_LANE(l)
          LANE(codes[i], l) = converted(LANE(codes[i], l), dtype, d->rows.place, &d->faults);
    if (row) {
      store_codes(&d->rows, row, d->rows.coupled, codes);
    } else if (d->work->decode_only) {
      EACH_CHANNEL(i)
        EACH_VEC(k) d->digest[k] += codes[i][k];
    }
  }
  d->reader = reader;
  EACH_VEC(k) d->states[k] = states[k];
}

// `addresses` has room for GROUP pointers, and `buffer` for READER_BYTES.
INLINE Outcome decode_tile(const Tkv2Work* work, Family family, const Tkv2Job* job, uint32_t number,
                           const Place* place, char** addresses, uint8_t* buffer) {
  Outcome outcome = {FAULT_STREAM, 0};
  Decoding d;
  d.work = work, d.family = family, d.tile = tile_of(job, number), d.faults = 0;
  EACH_VEC(k) d.digest[k] = splat(0);
  const uint8_t* piece = work->bytes + job->piece;
  const uint32_t* directory = (const uint32_t*)piece;
  const uint32_t index = d.tile.index, last = blocks_of(job->tokens) * strips_of(job) - 1;
  const uint32_t begin = directory[index],
                 end = index < last ? directory[index + 1] & ~7u : job->piece_bytes;
  if (begin & 1 || end > job->piece_bytes || begin > end || end - begin < 4 * d.tile.lanes ||
      !read_model(&d.model, work, &d.tile))
    return outcome;

  const uint16_t* words = (const uint16_t*)(piece + begin);
  EACH_LANE(l)
    LANE(d.states, l) =
        l < d.tile.lanes ? words[2 * l] | (uint32_t)words[2 * l + 1] << 16 : STATE_FLOOR;
  open_reader(&d.reader, words + 2 * d.tile.lanes, (const uint16_t*)(piece + end), buffer);
  open_rows(&d.rows, work, &d.tile, place, addresses, 0);
  if (d.model.quantised) {
    WITH_COUPLING(d.rows, d.rows.coupled || work->decode_only, decode_quantised, &d);
  } else {
    decode_bits(&d);
  }

  Uints astray = splat(0);
  EACH_VEC(k) astray |= d.states[k] ^ STATE_FLOOR;
  const int sound = close_reader(&d.reader) & !highest(astray);
  outcome.faults = d.faults | (sound ? 0 : FAULT_STREAM);
  EACH_LANE(l)
    if (l < d.tile.lanes) outcome.digest += LANE(d.digest, l);
  return outcome;
}
