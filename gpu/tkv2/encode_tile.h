// Encodes one TKV2 tile in one pass: loads, undoing RoPE, rounding, AR(1) prediction and
// interleaved rANS (common/rans.h). `encode_tile`, at the end, is the entry.
//
// rANS is last in, first out, so this is tkv2/decode_tile.h backwards: the last token first, the
// steps in reverse order, and the words from the end of the buffer. Values are rounded first and
// predicted afterwards, so a token's residual needs only the token before it.
//
// The array's table piece must have been written. Every path gives the same bytes, and
// tests/support/tkv2_reference.py decodes them.
#pragma once
#include "tkv2/encode.h"
#include "tkv2/marking.h"

// Rounding errors that are spread evenly have a mean square of 1/12 of the squared step, which is
// what `error` asks for. A tile may exceed its root by 1.5%: by chance alone, full ones hardly do.
#define ALLOWED_SQUARED_ERROR (1.015f * 1.015f / 12)
// A trailer must leave this many bytes, so that a writer that overflows stays in front of it.
#define STREAM_ROOM 512

// What a decoder will find in a tile. With it, the CPU measures the error without decoding.
typedef struct {
  Model model;
  Trailer trailer;
  // Each token's, in the quantised modes. A sink's have SINK_BITS after the binary point.
  Uints integers[TKV2_BLOCK][4][VECS];
} TileRecord;

typedef struct {
  const Tkv2Work* work;
  Family family;
  Tile tile;
  Model model;
  Uints minus_rho[4][VECS];
  Floats per_step[VECS];
  Rows rows;
  PendingRow pending;  // the next row to be read
  Angles angles;
  WordWriter writer;
  Uints states[VECS];
  Trailer trailer;
  Uints zeros[VECS];           // the current group's word of the mask of zero rows
  Floats squared_error[VECS];  // in each lane's own steps
  uint32_t lost_signs;  // whether a zero row had a negative zero that the stream does not keep
  TileRecord* record;   // null if none is wanted, as always on the GPU
  uint32_t unrecorded;  // how many of the tile's tokens the record still lacks
} TileEncoder;

// Takes the tokens' integers one after another, from the tile's last token to its first.
INLINE void record_integers(TileEncoder* e, Uints n[4][VECS]) {
  if (!e->record) return;
  const uint32_t t = --e->unrecorded;
  EACH_CHANNEL_VEC(i, k) e->record->integers[t][i][k] = n[i][k];
}

// Sets up the group of token `t`, which is the first there to be read.
INLINE void open_group(TileEncoder* e, uint32_t t, int rotated, int access) {
  uint32_t faults = 0;  // the slots were checked when the rows were measured
  find_source_rows(&e->rows, e->work, &e->tile, t / GROUP * GROUP, &faults);
  request_row(&e->rows, t % GROUP, -1, access, &e->pending);
  if (access != BY_BF16_WORDS && e->trailer.zeros)
    load_mask(e->zeros, e->trailer.zeros, &e->tile, t);
  if (!rotated) return;
  set_angles(e->angles.cos, e->angles.sin, e->work, &e->tile,
             -(e->tile.job->start + e->tile.first + t));
  scale_angles(&e->angles, e->per_step);
}

// Loads row `index` of the group, un-rotated and in steps from the mean. A zero row counts as lying
// on the mean. Rows must be read one after another, from the group's last to its first.
INLINE void next_values(TileEncoder* e, uint32_t index, int rotated, int access,
                        Floats values[4][VECS]) {
  load_values(&e->rows, index, access, &e->pending, values);
  request_row(&e->rows, (index - 1) % GROUP, -1, access, &e->pending);
  Floats means[4][VECS];
  EACH_CHANNEL_VEC(i, k) means[i][k] = as_floats(e->model.mean[i][k]);
  centre_row(rotated, &e->angles, e->per_step, means, values);
  if (access != BY_BF16_WORDS && e->trailer.zeros)
    EACH_CHANNEL_VEC(i, k) values[i][k] = zero_where(is_marked(e->zeros[k], index), values[i][k]);
}

// On the lattice, the last channel's lowest bit follows from the others. Zero rows are not coded.
INLINE void drop_known_bits(const Model* model, int has_zeros, Uints residuals[4][VECS]) {
  EACH_VEC(k) residuals[3][k] = (Uints)((Ints)residuals[3][k] >> (Ints)model->lattice[k]);
  if (has_zeros)
    EACH_CHANNEL_VEC(i, k) residuals[i][k] &= where_present(model, i, k, 0xffffffff);
}

// Writes the bits that a sink has after the binary point, and gives its integers.
INLINE void write_sink_bits(TileEncoder* e, Floats values[4][VECS], Uints n[4][VECS]) {
  EACH_CHANNEL_VEC(i, k) n[i][k] = round_even(values[i][k] * (float)(1 << SINK_BITS));
  record_integers(e, n);
  ensure_room(&e->writer);
  UNROLL_ON_GPU for (int i = 3; i >= 0; i--) {
    Uints count[VECS];
    EACH_VEC(k) count[k] = where_present(&e->model, i, k, SINK_BITS), n[i][k] += half_of(count[k]);
    write_bits(&e->writer, e->states, count, n[i]);
    EACH_VEC(k) n[i][k] = (Uints)((Ints)n[i][k] >> SINK_BITS);
  }
}

// Reads row `index` of the group, and gives the residuals of the token after it. `n` has that
// token's integers, and gets this one's.
INLINE void next_residuals(TileEncoder* e, uint32_t index, int rotated, int access,
                           Uints n[4][VECS], Uints residuals[4][VECS]) {
  Floats values[4][VECS];
  EACH_CHANNEL_VEC(i, k) residuals[i][k] = n[i][k];
  next_values(e, index, rotated, access, values);
  EACH_VEC(k) round_lanes(values, k, e->model.lattice[k], n, e->squared_error + k);
  record_integers(e, n);
  EACH_CHANNEL_VEC(i, k) residuals[i][k] += minus_prediction(e->minus_rho[i][k], n[i][k]);
  drop_known_bits(&e->model, access != BY_BF16_WORDS && e->trailer.zeros, residuals);
}

// Encodes tokens (first, last] of any tile in a quantised mode, none of which is a sink. On entry,
// `n` has the integers of token `last`, whose group is open; and at the end, those of token
// `first`. `access` is a constant (tkv2/rows.h).
INLINE void encode_predicted(int access, TileEncoder* e, uint32_t first, uint32_t last,
                             Uints n[4][VECS]) {
  const int rotated = e->tile.job->rotated;
  NO_UNROLL for (uint32_t t = last; t > first; t--) {
    Uints residuals[4][VECS];
    if (e->trailer.zeros) skip_zero_rows(&e->model, e->zeros, t, 0);
    if (t % GROUP == 0) open_group(e, t - 1, rotated, access);
    next_residuals(e, (t - 1) % GROUP, rotated, access, n, residuals);
    write_residuals(&e->writer, e->states, &e->model, e->family, residuals);
  }
}

// Does the same for a usual tile: a full one of bf16 words, without zero rows. `rotated` is a
// constant. The innermost loop takes one token's rANS steps, which wait for each other, while it
// prepares the next token. It is one straight run of code, in which the two can interleave, and
// which is left for all that is rare: raw bits, escapes, and making room.
INLINE void encode_usual(int rotated, TileEncoder* e, uint32_t first, uint32_t last,
                         Uints n[4][VECS]) {
  const Model* model = &e->model;
  Uints residuals[4][VECS];
  Entry entries[4][VECS];  // of the token whose steps are still to be taken
  // To begin with, these are the entries of channels that do not exist, whose steps do nothing.
  EACH_CHANNEL_VEC(i, k)
    entries[i][k] = entry_of(e->family, splat(TKV2_TABLES * ENCODING_TABLE), splat(0));
  use_all_lanes(&e->rows.word_pair, 1);
  NO_UNROLL for (uint32_t end = last; end > first;) {
    if (end % GROUP == 0) open_group(e, end - 1, rotated, BY_BF16_WORDS);
    const uint32_t group = (end - 1) / GROUP * GROUP;
    const int32_t lowest =
        same_in_all_lanes((model->max_shift ? end - 1 : MAX(group, first)) - group);
    int32_t index = end - 1 - group;
    NO_UNROLL do {
      next_residuals(e, index--, rotated, BY_BF16_WORDS, n, residuals);
      EACH_CHANNEL_BACKWARDS(i) {
        push_symbols(&e->writer, e->states, entries[i]);
        find_entries(e->family, model->table[i], residuals[i], entries[i]);
      }
    }
    while ((index >= lowest) & !needs_preparing(&e->writer, entries));
    end = group + index + 1;
    if (UNLIKELY(model->max_shift)) {
      write_low_bits(&e->writer, e->states, model, residuals);
      EACH_CHANNEL(i) find_entries(e->family, model->table[i], residuals[i], entries[i]);
    }
    prepare_steps(&e->writer, e->states, residuals, entries);
  }
  push_token(&e->writer, e->states, entries);
}

// Encodes the tokens of a tile in a quantised mode. `access` is a constant, BY_WORDS or
// BY_ELEMENTS.
INLINE void encode_quantised(int access, TileEncoder* e) {
  Model* model = &e->model;
  const int rotated = e->tile.job->rotated, has_zeros = e->trailer.zeros != 0;
  const uint32_t last = e->tile.tokens - 1, sinks = model->sinks;
  Uints n[4][VECS];
  Floats values[4][VECS];
  EACH_VEC(k) e->per_step[k] = 1.0f / model->step[k], e->squared_error[k] = splat_float(0);
  if (rotated) set_angles(e->angles.step_cos, e->angles.step_sin, e->work, &e->tile, 1);
  e->unrecorded = e->tile.tokens;
  open_group(e, last, rotated, access);
  if (last >= sinks) {
    next_values(e, last % GROUP, rotated, access, values);
    EACH_VEC(k) round_lanes(values, k, model->lattice[k], n, e->squared_error + k);
    record_integers(e, n);
    if (access != BY_WORDS || has_zeros || e->tile.lanes < LANES || !has_bf16_words(&e->rows))
      encode_predicted(access, e, sinks, last, n);
    else if (rotated)
      encode_usual(1, e, sinks, last, n);
    else
      encode_usual(0, e, sinks, last, n);
  }
  // The sinks, and the token after them, are not predicted. The encoder's sinks lie in one group.
  NO_UNROLL for (uint32_t t = MIN(sinks, last) + 1; t--;) {
    if (t < sinks) next_values(e, t, rotated, access, values);
    if (has_zeros) skip_zero_rows(model, e->zeros, t, 0);
    if (t < sinks)
      write_sink_bits(e, values, n);
    else
      drop_known_bits(model, has_zeros, n);
    write_residuals(&e->writer, e->states, model, e->family, n);
  }
}

// Tells whether the tile's errors, sinks and zero rows aside, are within what `error` allows.
// They need not be: a token that is repeated makes the same errors again and again.
INLINE int is_within_bound(const TileEncoder* e, float table_step) {
  // Errors are added up as integers, in these parts of a squared step, so that every path gets the
  // same sum whatever its order.
  const float parts = 4096;
  const Model* model = &e->model;
  const uint32_t sinks = MIN(model->sinks, e->tile.tokens), words = mask_words(&e->tile);
  Uints rows[VECS], error_sum = splat(0), values = splat(0);
  EACH_LANE(l) {
    LANE(rows, l) = e->tile.tokens - sinks;
    for (uint32_t w = 0; e->trailer.zeros && w < words; w++)
      LANE(rows, l) -=
          count_ones(e->trailer.zeros[head_of(&e->tile, l) * words + w] >> (w ? 0 : sinks));
  }
  EACH_VEC(k) {
    const Floats share = model->step[k] / table_step;
    error_sum += round_even(e->squared_error[k] * share * share * parts);
    EACH_CHANNEL(i)
      values +=
          where(equal(model->base_tables[k] >> 8 * i & 255, splat(TKV2_TABLES)), splat(0), rows[k]);
  }
  return (float)reduce_add(error_sum) <=
         (float)reduce_add(values) * (ALLOWED_SQUARED_ERROR * parts);
}

// Encodes the tokens of a tile in an exact mode. RoPE plays no part.
INLINE void encode_exact(int has_zeros, TileEncoder* e) {
  Model* model = &e->model;
  const uint32_t dtype = e->tile.job->dtype, mantissa = mantissa_bits(dtype),
                 sign = element_bits(dtype) - 1;
  WordWriter writer = e->writer;
  const uint32_t signs = e->trailer.footer.signs;
  Uints states[VECS], elements[4][VECS], zero_bits = splat(0);
  EACH_VEC(k) states[k] = e->states[k];
  NO_UNROLL for (uint32_t t = e->tile.tokens; t--;) {
    if (UNLIKELY(t == e->tile.tokens - 1 || t % GROUP == GROUP - 1))
      open_group(e, t, 0, e->rows.access);
    load_elements(&e->rows, t % GROUP, e->rows.access, &e->pending, elements);
    request_row(&e->rows, (t - 1) % GROUP, -1, e->rows.access, &e->pending);
    if (UNLIKELY(has_zeros)) skip_zero_rows(model, e->zeros, t, signs);
    Uints bits[4][VECS], symbols[4][VECS];
    EACH_CHANNEL_VEC(i, k) {
      const Uints element = elements[i][k], mean = model->mean[i][k];
      bits[i][k] = element >> model->dropped;
      symbols[i][k] = ((mean >> 1) - ((element & ((1u << sign) - 1)) >> mantissa)) << 1 |
                      ((element >> sign ^ mean) & 1);
    }
    if (UNLIKELY(has_zeros))
      EACH_CHANNEL_VEC(i, k) {
        const Mask zero = is_marked(e->zeros[k], t);
        zero_bits |= where(zero, elements[i][k], splat(0));
        bits[i][k] = where(zero, elements[i][k] >> sign, bits[i][k]);
        symbols[i][k] = where(zero, splat(0), symbols[i][k]);
      }
    UNROLL for (int i = 3; i >= 0; i--) {
      if (i % 2) ensure_room(&writer);
      if (model->max_shift > 16)
        write_bits32(&writer, states, model->shift[i], bits[i]);
      else
        write_bits(&writer, states, model->shift[i], bits[i]);
    }
    write_symbols(&writer, states, model, e->family, symbols);
  }
  e->writer = writer, e->lost_signs = !signs && reduce_max(zero_bits);
  EACH_VEC(k) e->states[k] = states[k];
}

// Codes the tile as its footer says, and gives 1 if the result can stay. Otherwise it changes the
// footer for another try: a finer step if the errors were too large, or the signs of zeros.
INLINE int try_encoding(TileEncoder* e, uint8_t* buffer, uint8_t* out, uint32_t room) {
  Footer* footer = &e->trailer.footer;
  open_writer(&e->writer, out, room - footer->bytes, buffer);
  EACH_VEC(k) e->states[k] = splat(RANS_L);
  if (e->model.quantised) {
    if (UNLIKELY(footer->shrink)) shrink_step(&e->model, footer->shrink);
    if (e->rows.access == BY_WORDS)
      encode_quantised(BY_WORDS, e);
    else
      encode_quantised(BY_ELEMENTS, e);
    // Only `error` uses the lattice.
    const Tkv2Table header = *(const Tkv2Table*)(e->work->bytes + e->tile.job->table);
    if (header.mode != TKV2_LATTICE || footer->shrink == MAX_SHRINK ||
        is_within_bound(e, header.step))
      return 1;
    footer->shrink++;
  } else {
    DISPATCH_ZEROS(e->trailer.zeros, encode_exact, e);
    if (!e->lost_signs) return 1;
    footer->signs = 1;
  }
  footer->bytes = MAX(footer->bytes, sizeof(Footer));
  return 0;
}

// Writes the job's tile `number` at the end of `out`, and zeros in front of it up to a multiple of
// 8 bytes. Gives its size, less HAS_TRAILER if it has a trailer, or 0 if it does not fit. `room` is
// a multiple of 8, and at least 1024. `addresses` is as for `open_rows`, and `buffer` has room for
// WRITER_BYTES. `record` is filled in unless it is null.
INLINE uint32_t encode_tile(const Tkv2Work* work, Family family, const Tkv2Job* job,
                            uint32_t number, const Place* place, char** addresses, uint8_t* buffer,
                            uint8_t* out, uint32_t room, TileRecord* record) {
  TileEncoder e = {};
  e.record = record;
  e.work = work, e.family = family, e.tile = tile_of(job, number), e.trailer = no_trailer();
  const Tkv2Moments* moments = work->moments + job->first_tile + number;
  if (!mark_rows(&e.trailer, work, &e.tile, moments, place, out, room, STREAM_ROOM)) return 0;
  NO_UNROLL do {
    // A second try is rare, so nothing is kept in registers for it.
    open_rows(&e.rows, work, &e.tile, place, addresses);
    if (!read_model(&e.model, work, &e.tile, ENCODING_TABLE)) return 0;
    EACH_CHANNEL_VEC(i, k) e.minus_rho[i][k] = keep_in_register(-e.model.rho[i][k]);
  }
  while (!try_encoding(&e, buffer, out, room));
  if (record) record->model = e.model, record->trailer = e.trailer;

  const uint32_t first_word = close_writer(&e.writer);
  if (!first_word) return 0;
  // The final states go in front of the words, where the decoder starts from them.
  const uint32_t first = first_word / 2 - 2 * e.tile.lanes;
  uint16_t* words = (uint16_t*)out + first;
  EACH_LANE(l) {
    if (l < e.tile.lanes)
      words[2 * l] = LANE(e.states, l), words[2 * l + 1] = LANE(e.states, l) >> 16;
    if (l < first % 4) words[-1 - (int)l] = 0;
  }
  if (!e.trailer.footer.bytes) return room - 2 * first;
  ONE_LANE((Footer*)(out + room))[-1] = e.trailer.footer;
  return room - 2 * first - HAS_TRAILER;
}
