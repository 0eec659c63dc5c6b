// Decodes one TKV2 tile in one pass: interleaved rANS (common/rans.h), AR(1) prediction, RoPE,
// conversion to the destination's type, and the stores. `decode_tile`, at the end, is the entry.
//
// A coded tile is a 32-bit state for each lane, then 16-bit words, then any trailer. It is valid
// only if it ends with every state at RANS_L and no word left. All lanes work on one token at a
// time. The reference is `decode_array` in tests/support/tkv2_reference.py.
//
// The host has checked the shapes, and that the piece and the table lie within `bytes`, are aligned
// to 8 bytes and have at least 16 each. Nothing inside them or the slot map is trusted.
#pragma once
#include "tkv2/rows.h"
#include "tkv2/trailer.h"

// A cell of a decoding table is `symbol << 24 | (cell - cumulative frequency) << 12 | frequency`,
// so one look-up serves a whole step. The escape has symbol -128 and frequency 1, which makes it
// the lowest cell of all as a signed number: one minimum tells whether a token has any escape.
#define ESCAPE_CELL 0x80000001u

// Takes one step of `count` raw bits, at most 16, in each lane. The caller must call `ensure_words`
// before every four steps or fewer.
INLINE void read_bits(WordReader* reader, Uints* states, const Uints* count, Uints* bits) {
  EACH_VEC(k) {
    bits[k] = states[k] & ((splat(1) << count[k]) - 1);
    states[k] = renormalise(reader, states[k] >> count[k]);
  }
}

// Reads up to 32 raw bits in two steps: the low 16, then the rest.
INLINE void read_bits32(WordReader* reader, Uints* states, const Uints* count, Uints* bits) {
  Uints low[VECS], high[VECS], upper[VECS], longest = splat(0);
  EACH_VEC(k) low[k] = min(count[k], splat(16)), high[k] = count[k] - low[k], longest |= high[k];
  read_bits(reader, states, low, bits);
  if (!any_lane(less_than(splat(0), longest))) return;
  read_bits(reader, states, high, upper);
  EACH_VEC(k) bits[k] |= upper[k] << 16;
}

// Replaces one channel's escapes by the symbols that they stand for. Other lanes read 0 bits.
INLINE void read_escapes(WordReader* reader, Uints* states, const Uints* cells, Uints* symbols) {
  Uints count[VECS], bits[VECS], found = splat(0);
  EACH_VEC(k) {
    count[k] = where(equal(cells[k], splat(ESCAPE_CELL)), splat(ESCAPE_LENGTH_BITS), splat(0));
    found |= count[k];
  }
  if (!any_lane(less_than(splat(0), found))) return;
  ensure_words(reader);
  read_bits(reader, states, count, bits);
  EACH_VEC(k) count[k] = bits[k] + (count[k] & 1);  // adds 1 in the lanes that escaped
  read_bits32(reader, states, count, bits);
  EACH_VEC(k)
    symbols[k] = where(equal(count[k], splat(0)), symbols[k], bits[k] >> 1 ^ -(bits[k] & 1));
}

// Decodes one token's symbols: a rANS step for each of the four channels, then any escapes.
INLINE void read_symbols(WordReader* reader, Uints* states, const Model* model, Family family,
                         Uints symbols[4][VECS]) {
  Uints cells[4][VECS], lowest = splat(0);
  ensure_words(reader);
  EACH_CHANNEL_VEC(i, k) {
    const Uints cell = look_up(family, model->table[i][k], states[k] & (TKV2_CELLS - 1));
    const Uints frequency = cell & 0xfff;
    states[k] = renormalise(reader, frequency * (states[k] >> SCALE_BITS) + (cell << 8 >> 20));
    cells[i][k] = cell, symbols[i][k] = (Uints)((Ints)cell >> 24);
    lowest = i || k ? min_signed(lowest, cell) : cell;
  }
  if (UNLIKELY(any_lane(equal(lowest, splat(ESCAPE_CELL)))))
    EACH_CHANNEL_SELDOM(i) read_escapes(reader, states, cells[i], symbols[i]);
}

typedef struct {
  Floats step[VECS], base[4][VECS];  // a value is its integer times `step`, plus `base`
} Scale;

// Decodes one token's values, before RoPE. `prev` has the integers of the last token that was
// no sink. A sink is not predicted, and has SINK_BITS after the binary point.
INLINE void read_values(WordReader* reader, Uints* states, const Model* model, Family family,
                        int sink, const Scale* scale, Uints prev[4][VECS], Floats values[4][VECS]) {
  Uints n[4][VECS], bits[VECS];
  read_symbols(reader, states, model, family, n);
  if (UNLIKELY(model->max_shift)) {
    ensure_words(reader);
    EACH_CHANNEL_SELDOM(i) {
      Uints shift[VECS];
      EACH_VEC(k) shift[k] = shift_of(model, i, k);
      read_bits(reader, states, shift, bits);
      EACH_VEC(k) n[i][k] = (n[i][k] << shift[k]) + bits[k] - half_of(shift[k]);
    }
  }
  if (UNLIKELY(sink)) {
    ensure_words(reader);
    EACH_CHANNEL_SELDOM(i) {
      Uints count[VECS];
      EACH_VEC(k) count[k] = where_present(model, i, k, SINK_BITS);
      read_bits(reader, states, count, bits);
      EACH_VEC(k) {
        const Uints fine = (n[i][k] << SINK_BITS) + bits[k] - half_of(count[k]);
        values[i][k] =
            fmadd(to_floats(fine) * (1.0f / (1 << SINK_BITS)), scale->step[k], scale->base[i][k]);
      }
    }
    return;
  }
  EACH_VEC(k) {
    UNROLL for (int i = 0; i < 3; i++) prev[i][k] = predict(model, i, k, prev[i][k]) + n[i][k];
    // On the lattice a lane's integers have an even sum, which gives the last one's lowest bit.
    const Uints last = predict(model, 3, k, prev[3][k]), lattice = model->lattice[k];
    prev[3][k] =
        last + (n[3][k] << lattice) + ((prev[0][k] ^ prev[1][k] ^ prev[2][k] ^ last) & lattice);
    EACH_CHANNEL(i) values[i][k] = fmadd(to_floats(prev[i][k]), scale->step[k], scale->base[i][k]);
  }
}

// Decodes one token's elements, bit for bit. A symbol gives the exponent and the sign, and the
// mantissa follows in raw bits, which `raw` also gets.
INLINE void read_elements(WordReader* reader, Uints* states, const Model* model, Family family,
                          uint32_t dtype, Uints elements[4][VECS], Uints raw[4][VECS]) {
  const uint32_t mantissa = mantissa_bits(dtype), sign = element_bits(dtype) - 1;
  read_symbols(reader, states, model, family, elements);
  EACH_CHANNEL(i) {
    Uints* bits = raw[i];
    if (i % 2 == 0) ensure_words(reader);  // a channel takes up to two steps
    if (model->max_shift > 16)
      read_bits32(reader, states, model->shift[i], bits);
    else
      read_bits(reader, states, model->shift[i], bits);
    EACH_VEC(k) {
      const Uints symbol = elements[i][k], mean = model->mean[i][k];
      const Uints exponent = ((mean >> 1) - (symbol >> 1)) << mantissa & ((1u << sign) - 1);
      elements[i][k] = ((symbol ^ mean) & 1) << sign | exponent | bits[k] << model->dropped;
    }
  }
}

typedef struct {
  const Tkv2Work* work;
  Family family;
  Tile tile;
  Model model;
  Rows rows;
  Trailer trailer;
  WordReader reader;
  Uints states[VECS];
  Uints digest[VECS];  // each lane's share of a decode-only run's digest
  uint32_t faults;
} TileDecoder;

// Decodes the tokens of a tile in a quantised mode. `access` is a constant (tkv2/rows.h). The
// reader and the states are copied to local variables, so that they stay in registers.
INLINE void decode_quantised(int access, TileDecoder* d) {
  const Tkv2Job* job = d->tile.job;
  const int rotated = job->rotated;
  const int decode_only = access < BY_BF16_WORDS ? d->work->decode_only : access == DIGEST_ONLY;
  const int has_zeros = access < BY_BF16_WORDS && d->trailer.zeros;
  const float gain = d->rows.place->gain;
  WordReader reader = d->reader;
  Angles angles;
  Uints states[VECS], prev[4][VECS], zeros[VECS], small[VECS];
  Scale scale;
  Floats peak = splat_float(0);
  EACH_VEC(k) zeros[k] = small[k] = splat(0);
  EACH_VEC(k) states[k] = d->states[k], scale.step[k] = d->model.step[k] * gain;
  EACH_CHANNEL_VEC(i, k)
    prev[i][k] = splat(0), scale.base[i][k] = as_floats(d->model.mean[i][k]) * scale.step[k];
  if (rotated) set_angles(angles.step_cos, angles.step_sin, d->work, &d->tile, 1);
  // Tokens outside the range are decoded too: only its end shows that a tile is valid.
  for (uint32_t group = 0; group < d->tile.tokens; group += GROUP) {
    if (access != DIGEST_ONLY) find_rows(&d->rows, d->work, &d->tile, group, &d->faults);
    if (has_zeros) load_mask(zeros, d->trailer.zeros, &d->tile, group);
    if (decode_only && d->trailer.small) load_mask(small, d->trailer.small, &d->tile, group);
    if (rotated)
      set_angles(angles.cos, angles.sin, d->work, &d->tile, job->start + d->tile.first + group);
    NO_UNROLL for (uint32_t t = group, end = MIN(group + GROUP, d->tile.tokens); t < end; t++) {
      Floats values[4][VECS];
      if (has_zeros) skip_zero_rows(&d->model, zeros, t, 0);
      read_values(&reader, states, &d->model, d->family, t < d->model.sinks, &scale, prev, values);
      if (rotated) rotate_row(&angles, values);
      if (has_zeros)
        EACH_CHANNEL_VEC(i, k) {
          const Mask zero = is_marked(zeros[k], t);
          prev[i][k] = where(zero, splat(0), prev[i][k]);
          values[i][k] = zero_where(zero, values[i][k]);
        }
      char* row = access == DIGEST_ONLY ? 0 : d->rows.addresses[t - group];
      if (row) {
        EACH_CHANNEL_VEC(i, k) peak = max_magnitude(peak, values[i][k]);
        store_values(&d->rows, row, access, values);
      } else if (decode_only) {
        EACH_VEC(k) {
          Uints sum = d->digest[k];
          EACH_CHANNEL(i) sum += as_uints(values[i][k]);
          d->digest[k] = where(is_marked(small[k], t), d->digest[k], sum);
        }
      }
    }
  }
  // Rounding to the lattice, and then RoPE, move a value by less than two steps.
  const float step = ((const Tkv2Table*)(d->work->bytes + job->table))->step * gain;
  if (overflows(float_of(reduce_max(as_uints(peak))), largest_finite(d->rows.place->dtype),
                2 * step))
    d->faults |= FAULT_OVERFLOW;
  d->reader = reader;
  EACH_VEC(k) d->states[k] = states[k];
}

// Stores one lane's part of a small row as a WordPair, which takes far fewer instructions than the
// general case. That matters because a short decode waits for its tile with the most small rows.
// Gives 0, and stores nothing, unless the rows are in words and no byte (up to 128) can overflow.
INLINE int store_small_words(const Rows* rows, uint32_t l, char* row, uint32_t word, float unit) {
  const Place* place = rows->place;
  if (rows->access == BY_ELEMENTS || !(128 * unit * place->gain <= largest_finite(FLOAT16)))
    return 0;
  float x[4];
  EACH_CHANNEL(i) x[i] = (float)(int8_t)(word >> 8 * i) * unit * place->gain;
  const int interleaved = rows->interleaved;
  *(uint32_t*)(row + rows->at[0][OWNED(l)]) =
      pack_halves(x[0], interleaved ? x[2] : x[1], place->dtype);
  *(uint32_t*)(row + (interleaved ? rows->at[1][OWNED(l)] : rows->at[2][OWNED(l)])) =
      pack_halves(interleaved ? x[1] : x[2], x[3], place->dtype);
  return 1;
}

// Replaces what the stream gave for the small rows. Each lane stores the same elements as it did
// then, so nothing needs to wait for anything.
INLINE void replace_small_rows(TileDecoder* d) {
  const Tkv2Job* job = d->tile.job;
  const Place* place = d->rows.place;
  EACH_LANE(l) {
    if (l >= d->tile.lanes) continue;
    SmallRowCursor cursor = start_small_rows(&d->tile, &d->trailer, l);
    while (next_small_row(&cursor)) {
      const uint32_t at = cursor.unit_at, token = d->tile.first + cursor.token;
      if (cursor.token >= d->tile.tokens || at + cursor.row_words > d->trailer.row_words ||
          d->trailer.rows[at] >= F32_INFINITY) {
        d->faults |= FAULT_STREAM;
        break;
      }
      const float unit = float_of(d->trailer.rows[at]);
      const uint32_t word = d->trailer.rows[at + cursor.offset];
      char* row = 0;
      if (!d->work->decode_only) {
        if (token < job->t0 || token >= job->t1) continue;
        row = row_address(place, d->work->slots, (char*)place->data, (int64_t)job->row + token,
                          &d->faults);
        if (!row || store_small_words(&d->rows, l, row, word, unit)) continue;
      }
      EACH_CHANNEL_SELDOM(i) {
        if (d->rows.at[i][OWNED(l)] == NO_CHANNEL) continue;
        const uint32_t element = small_element((int8_t)(word >> 8 * i), unit, place, &d->faults);
        if (row)
          store_element(row + d->rows.at[i][OWNED(l)], place->dtype, element);
        else
          LANE(d->digest, l) += element;
      }
    }
  }
}

// Converts one token's elements to the destination's type, and stores them.
INLINE void put_elements(TileDecoder* d, uint32_t t, Uints elements[4][VECS]) {
  const uint32_t dtype = d->tile.job->dtype;
  char* row = d->rows.addresses[t % GROUP];
  if (dtype == BFLOAT16 && d->rows.place->dtype == FLOAT32)
    EACH_CHANNEL_VEC(i, k) elements[i][k] <<= 16;
  else if (d->rows.place->dtype != dtype && (row || d->work->decode_only))
    EACH_CHANNEL_LANE(i, l)
      LANE(elements[i], l) =
          convert_element(LANE(elements[i], l), dtype, d->rows.place, &d->faults);
  if (row)
    store_elements(&d->rows, row, d->rows.access, elements);
  else if (d->work->decode_only)
    EACH_CHANNEL_VEC(i, k) d->digest[k] += elements[i][k];
}

// Decodes the tokens of a tile in an exact mode. RoPE plays no part.
INLINE void decode_exact(int has_zeros, TileDecoder* d) {
  const uint32_t dtype = d->tile.job->dtype, sign = element_bits(dtype) - 1;
  WordReader reader = d->reader;
  Uints states[VECS], zeros[VECS];
  EACH_VEC(k) states[k] = d->states[k], zeros[k] = splat(0);
  EACH_CHANNEL_VEC(i, k) {
    d->model.shift[i][k] = keep_in_register(d->model.shift[i][k]);
    d->model.mean[i][k] = keep_in_register(d->model.mean[i][k]);
  }
  NO_UNROLL for (uint32_t t = 0; t < d->tile.tokens; t++) {
    if (t % GROUP == 0) {
      find_rows(&d->rows, d->work, &d->tile, t, &d->faults);
      if (has_zeros) load_mask(zeros, d->trailer.zeros, &d->tile, t);
    }
    Uints elements[4][VECS], raw[4][VECS];
    if (UNLIKELY(has_zeros)) skip_zero_rows(&d->model, zeros, t, d->trailer.footer.signs);
    read_elements(&reader, states, &d->model, d->family, dtype, elements, raw);
    if (UNLIKELY(has_zeros))
      EACH_CHANNEL_VEC(i, k)
        elements[i][k] = where(is_marked(zeros[k], t), raw[i][k] << sign, elements[i][k]);
    put_elements(d, t, elements);
  }
  d->reader = reader;
  EACH_VEC(k) d->states[k] = states[k];
}

// Copies a tile from a stored piece, which has the elements as they are, as [heads][tokens][dim].
// Gives whether the piece is valid.
INLINE int decode_stored(TileDecoder* d, const uint8_t* piece) {
  const Tkv2Job* job = d->tile.job;
  const int64_t item = element_bits(job->dtype) / 8, row_bytes = job->dim * item;
  const uint64_t bytes = (uint64_t)job->heads * job->tokens * row_bytes;
  if (job->piece_bytes != TKV2_STORED_HEAD + (bytes + 7) / 8 * 8) return 0;
  const char* first_row =
      (const char*)piece + TKV2_STORED_HEAD + (d->tile.first - job->first) * row_bytes;
  Uints offsets[4][VECS];  // each channel's, from `first_row`; a piece has under 2^32 bytes
  EACH_LANE(l) {
    const uint32_t lane = d->tile.first_lane + MIN(l, d->tile.lanes - 1);
    EACH_CHANNEL_SELDOM(i)
      LANE(offsets[i], l) = lane / job->quads * job->tokens * row_bytes +
                            MAX(channel_of(pairs_of(d->work, job, lane), i), 0) * item;
  }
  NO_UNROLL for (uint32_t t = 0; t < d->tile.tokens; t++) {
    if (t % GROUP == 0) find_rows(&d->rows, d->work, &d->tile, t, &d->faults);
    Uints elements[4][VECS];
    EACH_CHANNEL_LANE(i, l) {
      const char* at = first_row + t * row_bytes + LANE(offsets[i], l);
      LANE(elements[i], l) =
          d->rows.at[i][OWNED(l)] == NO_CHANNEL ? 0 : load_element(at, job->dtype);
    }
    put_elements(d, t, elements);
  }
  return 1;
}

// Finds the parts of the trailer that ends at `end`. Gives 0 unless it is valid and fits `room`.
INLINE int read_trailer(Trailer* trailer, const Tile* tile, const uint8_t* end, uint32_t room) {
  if (room < sizeof(Footer)) return 0;
  const Footer footer = trailer->footer = ((const Footer*)end)[-1];
  const uint32_t fixed = sizeof(Footer) + (footer.has_zeros + footer.has_small) * mask_bytes(tile);
  if ((footer.has_zeros | footer.has_small | footer.signs) > 1 || footer.shrink > MAX_SHRINK ||
      footer.bytes % 8 || footer.bytes < fixed || footer.bytes > room)
    return 0;
  if (footer.has_zeros) trailer->zeros = (uint32_t*)(end - fixed);
  if (footer.has_small) trailer->small = (uint32_t*)(end - sizeof(Footer) - mask_bytes(tile));
  trailer->rows = (uint32_t*)(end - footer.bytes), trailer->row_words = (footer.bytes - fixed) / 4;
  return 1;
}

// Finds a tile by the directory of a coded piece, and decodes it. Gives whether it is valid.
INLINE int decode_coded(TileDecoder* d, const uint8_t* piece, uint8_t* buffer) {
  const Tkv2Job* job = d->tile.job;
  const uint32_t* directory = (const uint32_t*)piece;
  const uint32_t index = d->tile.index, tiles = blocks_of(job->tokens) * strips_of(job);
  if (tiles > job->piece_bytes / 4) return 0;
  const uint32_t begin = directory[index] & ~HAS_TRAILER, state_bytes = 4 * d->tile.lanes;
  const uint32_t end = index + 1 < tiles ? directory[index + 1] & ~7u : job->piece_bytes;
  if (end > job->piece_bytes || begin > end || end - begin < state_bytes) return 0;
  d->trailer = no_trailer();
  if (directory[index] & HAS_TRAILER &&
      !read_trailer(&d->trailer, &d->tile, piece + end, end - begin - state_bytes))
    return 0;
  const Footer footer = d->trailer.footer;
  if (!read_model(&d->model, d->work, &d->tile, TKV2_CELLS) ||
      (d->model.quantised ? footer.signs : footer.shrink || footer.has_small))
    return 0;

  const uint16_t* words = (const uint16_t*)(piece + begin);
  EACH_LANE(l)
    LANE(d->states, l) =
        l < d->tile.lanes ? words[2 * l] | (uint32_t)words[2 * l + 1] << 16 : RANS_L;
  open_reader(&d->reader, words + 2 * d->tile.lanes, (const uint16_t*)(piece + end - footer.bytes),
              buffer);
  if (d->model.quantised) {
    if (UNLIKELY(footer.shrink)) shrink_step(&d->model, footer.shrink);
    if (VECS == 1 && d->work->decode_only && !d->trailer.zeros) {
      decode_quantised(DIGEST_ONLY, d);
    } else {
      DISPATCH_ACCESS(d->rows, d->rows.access != BY_ELEMENTS || d->work->decode_only,
                      d->trailer.zeros, decode_quantised, d);
    }
    if (d->trailer.small) replace_small_rows(d);
  } else {
    DISPATCH_ZEROS(d->trailer.zeros, decode_exact, d);
  }
  Uints unfinished = splat(0);
  EACH_VEC(k) unfinished |= d->states[k] ^ RANS_L;
  return close_reader(&d->reader) & !reduce_max(unfinished);
}

// Decodes the job's tile `number` into `place`. `addresses` has room for GROUP pointers, and
// `buffer` for READER_BYTES.
INLINE Outcome decode_tile(const Tkv2Work* work, Family family, const Tkv2Job* job, uint32_t number,
                           const Place* place, char** addresses, uint8_t* buffer) {
  TileDecoder d;
  d.work = work, d.family = family, d.tile = tile_of(job, number), d.faults = 0;
  EACH_VEC(k) d.digest[k] = splat(0);
  open_rows(&d.rows, work, &d.tile, place, addresses, 0);
  const uint8_t* piece = work->bytes + job->piece;
  const int is_stored = !*(const uint64_t*)piece;  // a directory's first offset is never 0
  const int valid =
      UNLIKELY(is_stored) ? decode_stored(&d, piece) : decode_coded(&d, piece, buffer);
  Outcome outcome = {d.faults | (valid ? 0 : FAULT_STREAM), 0};
  EACH_LANE(l)
    if (l < d.tile.lanes) outcome.digest += LANE(d.digest, l);
  return outcome;
}
