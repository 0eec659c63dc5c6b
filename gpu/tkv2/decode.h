// Decodes one TKV2 tile: entropy decoding, prediction, RoPE, conversion and placement in one pass.
// The host has checked the shapes, and that the piece and the table lie within `bytes` and have at
// least 16 bytes each. Nothing inside the piece, the table or the slot map is trusted.
#pragma once
#include "tkv2/rows.h"
#include "tkv2/trailer.h"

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
      const Uints slot = look_up(family, model->table[i][k], states[k] & (TKV2_CELLS - 1));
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
      Uints shift[VECS];
      EACH_VEC(k) shift[k] = shift_of(model, i, k);
      read_bits(reader, states, shift, bits);
      EACH_VEC(k) n[i][k] = (n[i][k] << shift[k]) + bits[k] - half_of(shift[k]);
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

// One token's elements, bit for bit. `raw` gets the bits that the stream holds uncoded.
INLINE void read_codes(WordReader* reader, Uints* states, const Model* model, Family family,
                       uint32_t dtype, Uints codes[4][VECS], Uints raw[4][VECS]) {
  const uint32_t mantissa = mantissa_bits(dtype), sign = code_bits(dtype) - 1;
  read_symbols(reader, states, model, family, codes);
  EACH_CHANNEL(i) {
    Uints* bits = raw[i];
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

typedef struct {
  const Tkv2Work* work;
  Family family;
  Tile tile;
  Model model;
  Rows rows;
  Trailer trailer;
  WordReader reader;
  Uints states[VECS];
  Uints digest[VECS];  // the sum of the f32 patterns that a decode-only run does not store
  uint32_t faults;
} Decoding;

// Beside the values of `coupled` in tkv2_rows.h, the GPU has one for decode-only runs without zero
// rows. That keeps their digest out of the usual loop.
#define DIGEST_ONLY 3

INLINE void decode_quantised(int coupled, Decoding* d) {
  const Tkv2Job* job = d->tile.job;
  const int rotated = job->rotated;
  const int decode_only = coupled < USUAL ? d->work->decode_only : coupled == DIGEST_ONLY;
  const int has_zeros = coupled < USUAL && d->trailer.zeros;
  const float gain = d->rows.place->gain;
  WordReader reader = d->reader;
  Turns turns;
  Uints states[VECS], above[4][VECS], zeros[VECS], small[VECS];
  Scale scale;
  Reals peak = splat_real(0);
  EACH_VEC(k) zeros[k] = small[k] = splat(0);
  EACH_VEC(k) states[k] = d->states[k], scale.step[k] = d->model.step[k] * gain;
  EACH_CHANNEL(i)
    EACH_VEC(k)
      above[i][k] = splat(0), scale.base[i][k] = as_reals(d->model.mean[i][k]) * scale.step[k];
  if (rotated) find_angles(turns.step_cos, turns.step_sin, d->work, &d->tile, 1);
  // Tokens outside the range are decoded too: only its end shows that a tile is sound.
  for (uint32_t group = 0; group < d->tile.tokens; group += GROUP) {
    if (coupled != DIGEST_ONLY) find_rows(&d->rows, d->work, &d->tile, group, &d->faults);
    if (has_zeros) load_mask(zeros, d->trailer.zeros, &d->tile, group);
    if (decode_only && d->trailer.small) load_mask(small, d->trailer.small, &d->tile, group);
    if (rotated)
      find_angles(turns.cos, turns.sin, d->work, &d->tile, job->start + d->tile.first + group);
    NO_UNROLL for (uint32_t t = group, end = MIN(group + GROUP, d->tile.tokens); t < end; t++) {
      Reals values[4][VECS];
      if (has_zeros) mute_zero_rows(&d->model, zeros, t, 0);
      read_values(&reader, states, &d->model, d->family, t < d->model.sinks, &scale, above, values);
      if (rotated) turn_row(&turns, values);
      if (has_zeros)
        EACH_CHANNEL(i)
          EACH_VEC(k) {
            const Mask zero = is_marked(zeros[k], t);
            above[i][k] = pick(zero, splat(0), above[i][k]);
            values[i][k] = zero_where(zero, values[i][k]);
          }
      char* row = coupled == DIGEST_ONLY ? 0 : d->rows.addresses[t - group];
      if (row) {
        EACH_CHANNEL(i)
          EACH_VEC(k) peak = farthest(peak, values[i][k]);
        store_values(&d->rows, row, coupled, values);
      } else if (decode_only) {
        EACH_VEC(k) {
          Uints sum = d->digest[k];
          EACH_CHANNEL(i) sum += as_uints(values[i][k]);
          d->digest[k] = pick(is_marked(small[k], t), d->digest[k], sum);
        }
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

// Stores one lane's part of a small row in the common case, in far fewer instructions.
// Gives 0 if it is not that case. A short decode waits for its tile with the most small rows.
INLINE int store_small_couples(const Rows* rows, uint32_t lane, char* row, uint32_t word,
                               float unit) {
  const Place* place = rows->place;
  if (!rows->coupled || !(128 * unit * place->gain <= largest_finite(FLOAT16))) return 0;
  float x[4];
  EACH_CHANNEL(i) x[i] = (float)(int8_t)(word >> 8 * i) * unit * place->gain;
  const int crossed = rows->crossed;
  *(uint32_t*)(row + rows->at[0][OWNED(lane)]) =
      pack_halves(x[0], crossed ? x[2] : x[1], place->dtype);
  *(uint32_t*)(row + (crossed ? rows->at[1][OWNED(lane)] : rows->at[2][OWNED(lane)])) =
      pack_halves(crossed ? x[1] : x[2], x[3], place->dtype);
  return 1;
}

// Replaces what the stream gave for the small rows. Each lane stores the same elements as it did
// then, so nothing needs to wait for anything.
INLINE void restore_tile_rows(Decoding* d) {
  const Tkv2Job* job = d->tile.job;
  const Place* place = d->rows.place;
  EACH_LANE(l) {
    if (l >= d->tile.lanes) continue;
    SmallRowWalk walk = start_small_rows(&d->tile, &d->trailer, l);
    while (next_small_row(&walk)) {
      const uint32_t at = walk.unit_at, token = d->tile.first + walk.token;
      if (walk.token >= d->tile.tokens || at + walk.row_words > d->trailer.row_words ||
          d->trailer.rows[at] >= F32_INFINITY) {
        d->faults |= FAULT_STREAM;
        break;
      }
      const float unit = float_of(d->trailer.rows[at]);
      const uint32_t word = d->trailer.rows[at + walk.offset];
      char* row = 0;
      if (!d->work->decode_only) {
        if (token < job->t0 || token >= job->t1) continue;
        row = row_address(place, d->work->slots, (char*)place->data, (int64_t)job->row + token,
                          &d->faults);
        if (!row || store_small_couples(&d->rows, l, row, word, unit)) continue;
      }
      EACH_CHANNEL_SELDOM(i) {
        if (d->rows.at[i][OWNED(l)] == NO_CHANNEL) continue;
        const uint32_t code = small_code((int8_t)(word >> 8 * i), unit, place, &d->faults);
        if (row)
          store_code(row + d->rows.at[i][OWNED(l)], place->dtype, code);
        else
          LANE(d->digest, l) += code;
      }
    }
  }
}

// Converts one token's elements to the destination's type, and stores them.
INLINE void put_codes(Decoding* d, uint32_t t, Uints codes[4][VECS]) {
  const uint32_t dtype = d->tile.job->dtype;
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

INLINE void decode_bits(int has_zeros, Decoding* d) {
  const uint32_t dtype = d->tile.job->dtype, sign = code_bits(dtype) - 1;
  WordReader reader = d->reader;
  Uints states[VECS], zeros[VECS];
  EACH_VEC(k) states[k] = d->states[k], zeros[k] = splat(0);
  EACH_CHANNEL(i)
    EACH_VEC(k) {
      d->model.shift[i][k] = in_register(d->model.shift[i][k]);
      d->model.mean[i][k] = in_register(d->model.mean[i][k]);
    }
  NO_UNROLL for (uint32_t t = 0; t < d->tile.tokens; t++) {
    if (t % GROUP == 0) {
      find_rows(&d->rows, d->work, &d->tile, t, &d->faults);
      if (has_zeros) load_mask(zeros, d->trailer.zeros, &d->tile, t);
    }
    Uints codes[4][VECS], raw[4][VECS];
    if (UNLIKELY(has_zeros)) mute_zero_rows(&d->model, zeros, t, d->trailer.footer.signs);
    read_codes(&reader, states, &d->model, d->family, dtype, codes, raw);
    if (UNLIKELY(has_zeros))
      EACH_CHANNEL(i)
        EACH_VEC(k) codes[i][k] = pick(is_marked(zeros[k], t), raw[i][k] << sign, codes[i][k]);
    put_codes(d, t, codes);
  }
  d->reader = reader;
  EACH_VEC(k) d->states[k] = states[k];
}

// A stored piece has the elements as they are, as [heads][tokens][dim]. Gives whether it is sound.
INLINE int decode_stored(Decoding* d, const uint8_t* piece) {
  const Tkv2Job* job = d->tile.job;
  const int64_t item = code_bits(job->dtype) / 8, row_bytes = job->dim * item;
  const uint64_t bytes = (uint64_t)job->heads * job->tokens * row_bytes;
  if (job->piece_bytes != TKV2_STORED_HEAD + (bytes + 7) / 8 * 8) return 0;
  const char* first_row =
      (const char*)piece + TKV2_STORED_HEAD + (d->tile.first - job->first) * row_bytes;
  Uints offsets[4][VECS];  // of each channel from there. A piece has under 2^32 bytes
  EACH_LANE(l) {
    const uint32_t lane = d->tile.first_lane + MIN(l, d->tile.lanes - 1);
    EACH_CHANNEL_SELDOM(i)
      LANE(offsets[i], l) = lane / job->quads * job->tokens * row_bytes +
                            MAX(channel_of(pairs_of(d->work, job, lane), i), 0) * item;
  }
  NO_UNROLL for (uint32_t t = 0; t < d->tile.tokens; t++) {
    if (t % GROUP == 0) find_rows(&d->rows, d->work, &d->tile, t, &d->faults);
    Uints codes[4][VECS];
    EACH_CHANNEL_SELDOM(i)
      EACH_LANE(l) {
        const char* at = first_row + t * row_bytes + LANE(offsets[i], l);
        LANE(codes[i], l) = d->rows.at[i][OWNED(l)] == NO_CHANNEL ? 0 : load_code(at, job->dtype);
      }
    put_codes(d, t, codes);
  }
  return 1;
}

// Finds the parts of the trailer that ends at `end`. Gives 0 unless it is sound, and within `room`.
INLINE int read_trailer(Trailer* trailer, const Tile* tile, const uint8_t* end, uint32_t room) {
  if (room < sizeof(Footer)) return 0;
  const Footer footer = trailer->footer = ((const Footer*)end)[-1];
  const uint32_t fixed = sizeof(Footer) + (footer.has_zeros + footer.has_small) * mask_bytes(tile);
  if ((footer.has_zeros | footer.has_small | footer.signs) > 1 || footer.shrink > MOST_SHRINK ||
      footer.bytes % 8 || footer.bytes < fixed || footer.bytes > room)
    return 0;
  if (footer.has_zeros) trailer->zeros = (uint32_t*)(end - fixed);
  if (footer.has_small) trailer->small = (uint32_t*)(end - sizeof(Footer) - mask_bytes(tile));
  trailer->rows = (uint32_t*)(end - footer.bytes), trailer->row_words = (footer.bytes - fixed) / 4;
  return 1;
}

// Gives whether the tile is sound.
INLINE int decode_coded(Decoding* d, const uint8_t* piece, uint8_t* buffer) {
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
        l < d->tile.lanes ? words[2 * l] | (uint32_t)words[2 * l + 1] << 16 : STATE_FLOOR;
  open_reader(&d->reader, words + 2 * d->tile.lanes, (const uint16_t*)(piece + end - footer.bytes),
              buffer);
  if (d->model.quantised) {
    if (UNLIKELY(footer.shrink)) shrink_step(&d->model, footer.shrink);
    if (VECS == 1 && d->work->decode_only && !d->trailer.zeros) {
      decode_quantised(DIGEST_ONLY, d);
    } else {
      WITH_COUPLING(d->rows, d->rows.coupled || d->work->decode_only, d->trailer.zeros,
                    decode_quantised, d);
    }
    if (d->trailer.small) restore_tile_rows(d);
  } else {
    WITH_ZEROS(d->trailer.zeros, decode_bits, d);
  }
  Uints astray = splat(0);
  EACH_VEC(k) astray |= d->states[k] ^ STATE_FLOOR;
  return close_reader(&d->reader) & !highest(astray);
}

// `addresses` has room for GROUP pointers, and `buffer` for READER_BYTES.
INLINE Outcome decode_tile(const Tkv2Work* work, Family family, const Tkv2Job* job, uint32_t number,
                           const Place* place, char** addresses, uint8_t* buffer) {
  Decoding d;
  d.work = work, d.family = family, d.tile = tile_of(job, number), d.faults = 0;
  EACH_VEC(k) d.digest[k] = splat(0);
  open_rows(&d.rows, work, &d.tile, place, addresses, 0);
  const uint8_t* piece = work->bytes + job->piece;
  const int is_stored = !*(const uint64_t*)piece;  // a directory's first offset is never 0
  const int sound =
      UNLIKELY(is_stored) ? decode_stored(&d, piece) : decode_coded(&d, piece, buffer);
  Outcome outcome = {d.faults | (sound ? 0 : FAULT_STREAM), 0};
  EACH_LANE(l)
    if (l < d.tile.lanes) outcome.digest += LANE(d.digest, l);
  return outcome;
}
