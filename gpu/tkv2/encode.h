// Encodes one TKV2 tile in one pass: loads, undoing RoPE, rounding, AR(1) prediction and
// interleaved rANS (common/rans.h). `encode_tile`, at the end, is the entry.
//
// rANS is last in, first out, so this is tkv2/decode.h backwards: the last token first, the steps
// in reverse order, and the words from the end of the buffer. Values are rounded first and
// predicted afterwards, so a token's residual needs only the token before it.
//
// The array's table piece must have been written. Every path gives the same bytes, and
// tests/support/tkv2_reference.py decodes them.
#pragma once
#include "tkv2/marking.h"
#include "tkv2/rows.h"

// An encoding table has the entry `frequency << 16 | cumulative frequency` at index
// symbol + MAX_SYMBOL. Symbols without cells have the escape's entry, and so has the last index,
// which stands for all that are further out. The escape's entry is the lowest of all.
#define SYMBOLS 256
#define MAX_SYMBOL 127
#define ESCAPE_ENTRY 0x10000u  // frequency 1, cumulative frequency 0

// Rounding errors that are spread evenly have a mean square of 1/12 of the squared step, which is
// what `error` asks for. A tile may exceed its root by 1.5%: by chance alone, full ones hardly do.
#define ALLOWED_SQUARED_ERROR (1.015f * 1.015f / 12)
// A trailer must leave this many bytes, so that a writer that overflows still stays in front of it.
#define STREAM_ROOM 512

// Takes one step of `count` raw bits, at most 16, in each lane. The caller must call `ensure_room`
// before every four steps or fewer.
INLINE void write_bits(WordWriter* writer, Uints* states, const Uints* count, const Uints* bits) {
  UNROLL for (int k = VECS - 1; k >= 0; k--) {
    const Mask full = less_than(splat(0xffffffff) >> count[k], states[k]);
    states[k] = renormalise_out(writer, states[k], full) << count[k] |
                (bits[k] & ((splat(1) << count[k]) - 1));
  }
}

// Writes up to 32 raw bits in two steps, so that the decoder gets the low 16 first.
INLINE void write_bits32(WordWriter* writer, Uints* states, const Uints* count, const Uints* bits) {
  Uints low[VECS], high[VECS], upper[VECS], longest = splat(0);
  EACH_VEC(k) low[k] = min(count[k], splat(16)), high[k] = count[k] - low[k], longest |= high[k];
  EACH_VEC(k) upper[k] = bits[k] >> 16;
  if (any_lane(less_than(splat(0), longest))) write_bits(writer, states, high, upper);
  write_bits(writer, states, low, bits);
}

// Writes the raw bits that follow one channel's escapes. Other lanes write 0 bits.
INLINE void write_escapes(WordWriter* writer, Uints* states, const Uints* entries,
                          const Uints* symbols) {
  Uints count[VECS], zigzag[VECS], length[VECS], found = splat(0);
  EACH_VEC(k) {
    count[k] = where(equal(entries[k], splat(ESCAPE_ENTRY)), splat(ESCAPE_LENGTH_BITS), splat(0));
    found |= count[k];
  }
  if (!any_lane(less_than(splat(0), found))) return;
  EACH_VEC(k) {
    zigzag[k] = symbols[k] << 1 ^ (Uints)((Ints)symbols[k] >> 31);
    length[k] = where(equal(count[k], splat(0)), splat(0), bit_length(zigzag[k] | 1));
  }
  ensure_room(writer);
  write_bits32(writer, states, length, zigzag);
  EACH_VEC(k) length[k] -= 1;
  write_bits(writer, states, count, length);
}

// Encodes one token's symbols: any escapes' raw bits, then a rANS step for each channel.
INLINE void write_symbols(WordWriter* writer, Uints* states, const Model* model, Family family,
                          Uints symbols[4][VECS]) {
  Uints entries[4][VECS], lowest = splat(0xffffffff);
  EACH_CHANNEL_VEC(i, k) {
    entries[i][k] =
        look_up(family, model->table[i][k], min(symbols[i][k] + MAX_SYMBOL, splat(SYMBOLS - 1)));
    lowest = min(lowest, entries[i][k]);
  }
  if (UNLIKELY(any_lane(equal(lowest, splat(ESCAPE_ENTRY)))))
    UNROLL_ON_GPU for (int i = 3; i >= 0; i--)
        write_escapes(writer, states, entries[i], symbols[i]);
  ensure_room(writer);
  UNROLL for (int i = 3; i >= 0; i--) UNROLL for (int k = VECS - 1; k >= 0; k--) {
    const Uints frequency = entries[i][k] >> 16;
    const Uints state = renormalise_out(writer, states[k],
                                        less_than((frequency << (32 - SCALE_BITS)) - 1, states[k]));
    // This is x / f * M + x % f + c, with x % f written as x - x / f * f.
    states[k] = state + quotient(family, state, frequency) * (TKV2_CELLS - frequency) +
                (entries[i][k] & 0xffff);
  }
}

// Writes residuals; their low bits go raw in channels that are wider than the tables.
INLINE void write_residuals(WordWriter* writer, Uints* states, const Model* model, Family family,
                            Uints residuals[4][VECS]) {
  if (UNLIKELY(model->max_shift)) {
    ensure_room(writer);
    UNROLL_ON_GPU for (int i = 3; i >= 0; i--) {
      Uints shift[VECS];
      EACH_VEC(k) shift[k] = shift_of(model, i, k);
      EACH_VEC(k) residuals[i][k] += half_of(shift[k]);
      write_bits(writer, states, shift, residuals[i]);
      EACH_VEC(k) residuals[i][k] = (Uints)((Ints)residuals[i][k] >> (Ints)shift[k]);
    }
  }
  write_symbols(writer, states, model, family, residuals);
}

// Gives -predict(), since -((a + 8) >> 4) = (-a + 7) >> 4. In this form, the shift and the addition
// that follows are one instruction.
INLINE Uints minus_prediction(Uints minus_rho, Uints prev) {
  return (Uints)((Ints)(minus_rho * prev + 7) >> 4);
}

// Rounds vector `k` to the nearest integers, and adds to `squared_error`. A lattice lane needs the
// nearest integers with an even sum (D4). If the sum is odd, the value with the largest rounding
// error is rounded the other way, as in Conway and Sloane's algorithm.
INLINE void round_lanes(Floats values[4][VECS], int k, Uints lattice, Uints n[4][VECS],
                        Floats* squared_error) {
  // A rank is an error's magnitude, with the channel in bits 1 and 2 and the error's sign in bit 0.
  // So the highest rank tells which channel to move, and which way.
  Uints rank[4], worst = splat(0);
  EACH_CHANNEL(i) {
    n[i][k] = round_even(values[i][k]);
    const Floats error = values[i][k] - to_floats(n[i][k]);
    const Uints error_bits = as_uints(error);
    *squared_error = fmadd(error, error, *squared_error);
    rank[i] = ((error_bits << 1 | error_bits >> 31) & ~6u) + 2 * i;
    worst = max(worst, rank[i]);
  }
  const Uints odd = (n[0][k] ^ n[1][k] ^ n[2][k] ^ n[3][k]) & lattice;
  const Uints nudge = odd * (1 - 2 * (worst & 1));
  // An error of e becomes one of 1 - e, whose square is larger by 1 - 2e.
  *squared_error =
      fmadd(as_floats(odd * bits_of(1)),
            fmadd(as_floats(worst >> 1), splat_float(-2), splat_float(1)), *squared_error);
  EACH_CHANNEL(i) n[i][k] = where(equal(rank[i], worst), n[i][k] + nudge, n[i][k]);
}

typedef struct {
  const Tkv2Work* work;
  Family family;
  Tile tile;
  Model model;
  Uints minus_rho[4][VECS];
  Rows rows;
  Angles angles;
  WordWriter writer;
  Uints states[VECS];
  Trailer trailer;
  Uints zeros[VECS];           // the current group's word of the mask of zero rows
  Floats squared_error[VECS];  // in each lane's own steps
  uint32_t lost_signs;  // whether a zero row had a negative zero that the stream does not keep
} TileEncoder;

// Prepares to read token `t`, by setting up its group if it is the first there to be read. Tokens
// must be read one after another, from the tile's last to its first.
INLINE void seek_row(TileEncoder* e, uint32_t t, int rotated, int access) {
  if (!UNLIKELY(t % GROUP == GROUP - 1 || t == e->tile.tokens - 1)) return;
  uint32_t faults = 0;  // the slots were checked when the rows were measured
  find_source_rows(&e->rows, e->work, &e->tile, t / GROUP * GROUP, t % GROUP, -1, access, &faults);
  if (access != BY_BF16_WORDS && e->trailer.zeros)
    load_mask(e->zeros, e->trailer.zeros, &e->tile, t);
  if (rotated)
    set_angles(e->angles.cos, e->angles.sin, e->work, &e->tile,
               -(e->tile.job->start + e->tile.first + t));
}

// Loads token `t`, un-rotated and in steps from the mean. A zero row counts as lying on the mean.
INLINE void next_values(TileEncoder* e, uint32_t t, int rotated, int access, const Floats* per_step,
                        Floats values[4][VECS]) {
  seek_row(e, t, rotated, access);
  load_values(&e->rows, t % GROUP, -1, access, values);
  if (rotated) rotate_row(&e->angles, values);
  EACH_CHANNEL_VEC(i, k)
    values[i][k] = fmadd(values[i][k], per_step[k], -as_floats(e->model.mean[i][k]));
  if (access != BY_BF16_WORDS && e->trailer.zeros)
    EACH_CHANNEL_VEC(i, k) values[i][k] = zero_where(is_marked(e->zeros[k], t), values[i][k]);
}

// Encodes the tokens of a tile in a quantised mode. `access` is a constant (tkv2/rows.h). The loop
// loads one token ahead: `n` has the integers of token t - 1 by the time token t is written.
INLINE void encode_quantised(int access, TileEncoder* e) {
  Model* model = &e->model;
  const int rotated = e->tile.job->rotated, has_zeros = access != BY_BF16_WORDS && e->trailer.zeros;
  const uint32_t sinks = MIN(model->sinks, e->tile.tokens);
  WordWriter writer = e->writer;
  Uints states[VECS], n[4][VECS], residuals[4][VECS];
  Floats per_step[VECS], values[4][VECS], squared_error[VECS];
  EACH_VEC(k)
    states[k] = e->states[k], per_step[k] = 1.0f / model->step[k],
    squared_error[k] = splat_float(0);
  if (rotated) set_angles(e->angles.step_cos, e->angles.step_sin, e->work, &e->tile, 1);
  if (e->tile.tokens > sinks) {
    next_values(e, e->tile.tokens - 1, rotated, access, per_step, values);
    EACH_VEC(k) round_lanes(values, k, model->lattice[k], n, squared_error + k);
  }
  NO_UNROLL for (uint32_t t = e->tile.tokens; t-- > sinks;) {
    EACH_CHANNEL_VEC(i, k) residuals[i][k] = n[i][k];
    if (has_zeros) skip_zero_rows(model, e->zeros, t, 0);
    if (UNLIKELY(t == sinks)) {
      EACH_CHANNEL_VEC(i, k) n[i][k] = splat(0);
    } else {
      next_values(e, t - 1, rotated, access, per_step, values);
      EACH_VEC(k) round_lanes(values, k, model->lattice[k], n, squared_error + k);
    }
    EACH_CHANNEL_VEC(i, k) residuals[i][k] += minus_prediction(e->minus_rho[i][k], n[i][k]);
    EACH_VEC(k) residuals[3][k] = (Uints)((Ints)residuals[3][k] >> (Ints)model->lattice[k]);
    if (has_zeros)
      EACH_CHANNEL_VEC(i, k) residuals[i][k] &= where_present(model, i, k, 0xffffffff);
    write_residuals(&writer, states, model, e->family, residuals);
  }
  NO_UNROLL for (uint32_t t = sinks; t--;) {
    next_values(e, t, rotated, access, per_step, values);
    if (has_zeros) skip_zero_rows(model, e->zeros, t, 0);
    ensure_room(&writer);
    UNROLL_ON_GPU for (int i = 3; i >= 0; i--) {
      Uints count[VECS];
      EACH_VEC(k) count[k] = where_present(model, i, k, SINK_BITS);
      EACH_VEC(k) n[i][k] = round_even(values[i][k] * (float)(1 << SINK_BITS)) + half_of(count[k]);
      write_bits(&writer, states, count, n[i]);
      EACH_VEC(k) residuals[i][k] = (Uints)((Ints)n[i][k] >> SINK_BITS);
    }
    write_residuals(&writer, states, model, e->family, residuals);
  }
  e->writer = writer;
  EACH_VEC(k) e->states[k] = states[k], e->squared_error[k] = squared_error[k];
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
    seek_row(e, t, 0, e->rows.access);
    load_elements(&e->rows, t % GROUP, -1, e->rows.access, elements);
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
INLINE int try_encoding(TileEncoder* e, uint8_t* out, uint32_t room) {
  Footer* footer = &e->trailer.footer;
  open_writer(&e->writer, out, room - footer->bytes);
  EACH_VEC(k) e->states[k] = splat(RANS_L);
  if (e->model.quantised) {
    if (UNLIKELY(footer->shrink)) shrink_step(&e->model, footer->shrink);
    DISPATCH_ACCESS(e->rows, e->rows.access != BY_ELEMENTS, e->trailer.zeros, encode_quantised, e);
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
// a multiple of 8, and at least 1024. `addresses` and `queue` are as for `open_rows`.
INLINE uint32_t encode_tile(const Tkv2Work* work, Family family, const Tkv2Job* job,
                            uint32_t number, const Place* place, char** addresses, void* queue,
                            uint8_t* out, uint32_t room) {
  TileEncoder e;
  e.work = work, e.family = family, e.tile = tile_of(job, number), e.trailer = no_trailer();
  const Tkv2Moments* moments = work->moments + job->first_tile + number;
  if (!mark_rows(&e.trailer, work, &e.tile, moments, place, out, room, STREAM_ROOM)) return 0;
  open_rows(&e.rows, work, &e.tile, place, addresses, queue);
  NO_UNROLL do {
    if (!read_model(&e.model, work, &e.tile, SYMBOLS)) return 0;
    EACH_CHANNEL_VEC(i, k) e.minus_rho[i][k] = keep_in_register(-e.model.rho[i][k]);
  }
  while (!try_encoding(&e, out, room));

  ensure_room(&e.writer);
  if (e.writer.overflowed) return 0;
  // The final states go in front of the words, where the decoder starts from them.
  const uint32_t first = e.writer.at / 2 - 2 * e.tile.lanes;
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
