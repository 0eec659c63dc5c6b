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
#include "tkv2/decode.h"

typedef struct {
  const Tkv2Work* work;
  Family family;
  Tile tile;
  Model model;
  Rows rows;
  Trailer trailer;
  WordReader reader;
  Uints states[VECS];
  Uints prev[4][VECS];  // the integers from which the next token is predicted
  Uints digest[VECS];   // each lane's share of a decode-only run's digest
  uint32_t faults;
} TileDecoder;

// An integer and a mean each have 32 bits, so with a step under this, no value can overflow bf16.
#define MAX_SAFE_STEP 0x1p90f

// Gives the array's step, in the destination's units.
INLINE float step_of_rows(const TileDecoder* d) {
  return ((const Tkv2Table*)(d->work->bytes + d->tile.job->table))->step * d->rows.place->gain;
}

INLINE Scale scale_of(const TileDecoder* d) {
  Scale scale;
  EACH_VEC(k) scale.step[k] = d->model.step[k] * d->rows.place->gain;
  EACH_CHANNEL_VEC(i, k) scale.base[i][k] = as_floats(d->model.mean[i][k]) * scale.step[k];
  return scale;
}

// Leaves out the `small` rows, whose values will be replaced.
INLINE void add_to_digest(TileDecoder* d, Floats values[4][VECS], const Uints* small, uint32_t t) {
  EACH_VEC(k) {
    Uints sum = d->digest[k];
    EACH_CHANNEL(i) sum += as_uints(values[i][k]);
    d->digest[k] = where(is_marked(small[k], t), d->digest[k], sum);
  }
}

// Decodes the first `tokens` tokens of any tile in a quantised mode. `access` is a constant
// (tkv2/rows.h). What the loop changes is copied to local variables, so that it stays in registers.
INLINE void decode_quantised(int access, TileDecoder* d, uint32_t tokens) {
  const Tkv2Job* job = d->tile.job;
  const int rotated = job->rotated, decode_only = d->work->decode_only;
  const int has_zeros = d->trailer.zeros != 0;
  const Scale scale = scale_of(d);
  WordReader reader = d->reader;
  Angles angles = {};
  Uints states[VECS], prev[4][VECS], zeros[VECS], small[VECS];
  Floats peak = splat_float(0);
  EACH_VEC(k) zeros[k] = small[k] = splat(0), states[k] = d->states[k];
  EACH_CHANNEL_VEC(i, k) prev[i][k] = splat(0);
  if (rotated) set_angles(angles.step_cos, angles.step_sin, d->work, &d->tile, 1);
  // Tokens outside the range are decoded too: only its end shows that a tile is valid.
  for (uint32_t group = 0; group < tokens; group += GROUP) {
    find_rows(&d->rows, d->work, &d->tile, group, &d->faults);
    if (has_zeros) load_mask(zeros, d->trailer.zeros, &d->tile, group);
    if (decode_only && d->trailer.small) load_mask(small, d->trailer.small, &d->tile, group);
    if (rotated)
      set_angles(angles.cos, angles.sin, d->work, &d->tile, job->start + d->tile.first + group);
    NO_UNROLL for (uint32_t t = group, end = MIN(group + GROUP, tokens); t < end; t++) {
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
      char* row = d->rows.addresses[t - group];
      if (row) {
        EACH_CHANNEL_VEC(i, k) peak = max_magnitude(peak, values[i][k]);
        store_values(&d->rows, row, access, values);
      } else if (decode_only) {
        add_to_digest(d, values, small, t);
      }
    }
  }
  // Rounding to the lattice, and then RoPE, move a value by less than two steps.
  if (overflows(float_of(reduce_max(as_uints(peak))), largest_finite(d->rows.place->dtype),
                2 * step_of_rows(d)))
    d->faults |= FAULT_OVERFLOW;
  d->reader = reader;
  EACH_VEC(k) d->states[k] = states[k];
  EACH_CHANNEL_VEC(i, k) d->prev[i][k] = prev[i][k];
}

// What the loop over a usual tile keeps from one token to the next.
typedef struct {
  Scale scale;
  Angles angles;
  Uints residuals[4][VECS];  // of the token that is to be stored next
  Uints small[VECS];         // for a decode-only run: the group's word of the mask
} UsualTokens;

// Turns the residuals into a row of the group (`address_at`). If `has_next`, it takes the next
// token's rANS steps meanwhile, for which `ensure_words` must have been called. Each step waits for
// the one before it, through two loads, so a part of the other work goes into each wait.
INLINE void finish_token(int rotated, int decode_only, int has_next, TileDecoder* d, UsualTokens* u,
                         uint32_t at) {
  Floats values[4][VECS];
  char* row = decode_only ? 0 : address_at(&d->rows, at);
  EACH_CHANNEL(i) {
    Uints cells[VECS];
    if (has_next) find_cells(d->states, d->family, d->model.table[i], cells);
    if (i == 0) reconstruct(&d->model, &u->scale, u->residuals, d->prev, values);
    if (i == 1 && rotated) rotate_row(&u->angles, values);
    if (i == 2 && decode_only) add_to_digest(d, values, u->small, at / sizeof(char*));
    if (i == 2 && !decode_only) store_bf16_words(&d->rows, row, values);
    if (has_next) pop_symbols(&d->reader, d->states, cells, u->residuals[i]);
  }
}

// Decodes a usual tile (`is_usual`) from token `first` on, which starts a group and is no sink.
// `rotated` and `decode_only` are constants. The innermost loop is one straight run of code, which
// is left for all that is rare: escapes, raw bits, and fetching more words.
INLINE void decode_usual(int rotated, int decode_only, TileDecoder* d, uint32_t first) {
  const Model* model = &d->model;
  const uint32_t tokens = d->tile.tokens;
  UsualTokens u = {};
  u.scale = scale_of(d);
  if (rotated) set_angles(u.angles.step_cos, u.angles.step_sin, d->work, &d->tile, 1);
  pop_token(&d->reader, d->states, model, d->family, u.residuals);
  NO_UNROLL for (uint32_t group = first; group < tokens; group += GROUP) {
    if (!decode_only) find_rows(&d->rows, d->work, &d->tile, group, &d->faults);
    if (decode_only && d->trailer.small) load_mask(u.small, d->trailer.small, &d->tile, group);
    if (rotated)
      set_angles(u.angles.cos, u.angles.sin, d->work, &d->tile,
                 d->tile.job->start + d->tile.first + group);
    // The tile's last token has no next one. It is finished after the loops.
    const uint32_t with_next = group + GROUP < tokens ? GROUP : GROUP - 1;
    // Otherwise each token has raw bits, or may differ from the last in whether it is stored.
    const int is_even = !model->max_shift && (decode_only || has_all_or_none(&d->rows));
    NO_UNROLL for (uint32_t index = 0; index < GROUP;) {
      resolve_escapes(&d->reader, d->states, u.residuals);
      read_low_bits(&d->reader, d->states, model, u.residuals);
      use_all_lanes(&d->rows.word_pair, !decode_only && d->rows.addresses[index]);
      if (index == with_next) break;
      ensure_words(&d->reader);
      const uint32_t last = sizeof(char*) * (is_even ? with_next - 1 : index);
      uint32_t at = sizeof(char*) * index;
      NO_UNROLL do {
        finish_token(rotated, decode_only, 1, d, &u, at);
        at += sizeof(char*);
      }
      while (!any_lane_of(has_escape(u.residuals), lacks_words(&d->reader), at > last));
      index = same_in_all_lanes(at) / sizeof(char*);
    }
  }
  finish_token(rotated, decode_only, 0, d, &u, sizeof(char*) * (GROUP - 1));
}

// Most tiles of most caches are usual: full, without zero rows, and bound for bf16 words.
INLINE int is_usual(const TileDecoder* d) {
  if (d->trailer.zeros || d->tile.lanes < LANES || d->tile.tokens % GROUP) return 0;
  return d->work->decode_only || (has_bf16_words(&d->rows) && step_of_rows(d) < MAX_SAFE_STEP);
}

// Decodes all tokens of a tile in a quantised mode.
INLINE void decode_values(TileDecoder* d) {
  const uint32_t tokens = d->tile.tokens, sink_groups = (d->model.sinks + GROUP - 1) / GROUP;
  const uint32_t unusual = is_usual(d) ? MIN(sink_groups * GROUP, tokens) : tokens;
  const int rotated = d->tile.job->rotated, decode_only = d->work->decode_only;
  EACH_CHANNEL_VEC(i, k) d->prev[i][k] = splat(0);
  if (unusual && (d->rows.access == BY_WORDS || decode_only))
    decode_quantised(BY_WORDS, d, unusual);
  else if (unusual)
    decode_quantised(BY_ELEMENTS, d, unusual);
  if (unusual == tokens) return;
  if (decode_only)
    decode_usual(rotated, 1, d, unusual);
  else if (rotated)
    decode_usual(1, 0, d, unusual);
  else
    decode_usual(0, 0, d, unusual);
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
  if (!read_model(&d->model, d->work, &d->tile, DECODING_TABLE) ||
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
    decode_values(d);
    if (d->trailer.small) {
      // Finding these again takes less time than keeping them in registers through the loops.
      open_rows(&d->rows, d->work, &d->tile, d->rows.place, d->rows.addresses);
      replace_small_rows(d);
    }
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
  TileDecoder d = {};
  d.work = work, d.family = family, d.tile = tile_of(job, number), d.faults = 0;
  EACH_VEC(k) d.digest[k] = splat(0);
  open_rows(&d.rows, work, &d.tile, place, addresses);
  const uint8_t* piece = work->bytes + job->piece;
  const int is_stored = !*(const uint64_t*)piece;  // a directory's first offset is never 0
  const int valid =
      UNLIKELY(is_stored) ? decode_stored(&d, piece) : decode_coded(&d, piece, buffer);
  Outcome outcome = {d.faults | (valid ? 0 : FAULT_STREAM), 0};
  EACH_LANE(l)
    if (l < d.tile.lanes) outcome.digest += LANE(d.digest, l);
  return outcome;
}
