// Encodes one TKV2 tile. rANS is last in, first out, so this is tkv2_decode.h backwards: the last
// token first, each step in the reverse order, and the words from the end of the buffer.
#pragma once
#include "tkv2/marking.h"
#include "tkv2/rows.h"

// A symbol's entry is `frequency << 16 | first slot`, at index symbol + 127. Symbols that have no
// slots have the escape's entry, and so has the last index, which stands for all that are further
// out.
#define SYMBOLS 256
#define ESCAPE_ENTRY 0x10000u

// Rounding errors that are spread evenly have a mean square of 1/12 of the squared step, which is
// what `error` asks for. A tile may exceed its root by 1.5%: by chance alone, full ones hardly do.
#define ALLOWED_SQUARED_ERROR (1.015f * 1.015f / 12)
#define STREAM_ROOM 512  // that a writer needs at least

// The writer makes room before every four steps or fewer.
INLINE void write_bits(WordWriter* writer, Uints* states, const Uints* count, const Uints* bits) {
  UNROLL for (int k = VECS - 1; k >= 0; k--) {
    const Mask full = below(splat(0xffffffff) >> count[k], states[k]);
    states[k] =
        spill(writer, states[k], full) << count[k] | (bits[k] & ((splat(1) << count[k]) - 1));
  }
}

INLINE void write_wide(WordWriter* writer, Uints* states, const Uints* count, const Uints* bits) {
  Uints low[VECS], high[VECS], upper[VECS], longest = splat(0);
  EACH_VEC(k) low[k] = least(count[k], splat(16)), high[k] = count[k] - low[k], longest |= high[k];
  EACH_VEC(k) upper[k] = bits[k] >> 16;
  if (any_lane(below(splat(0), longest))) write_bits(writer, states, high, upper);
  write_bits(writer, states, low, bits);
}

INLINE void write_escapes(WordWriter* writer, Uints* states, const Uints* entries,
                          const Uints* symbols) {
  Uints count[VECS], zigzag[VECS], length[VECS], found = splat(0);
  EACH_VEC(k) {
    count[k] = pick(equal(entries[k], splat(ESCAPE_ENTRY)), splat(ESCAPE_LENGTH_BITS), splat(0));
    found |= count[k];
  }
  if (!any_lane(below(splat(0), found))) return;
  EACH_VEC(k) {
    zigzag[k] = symbols[k] << 1 ^ (Uints)((Ints)symbols[k] >> 31);
    length[k] = pick(equal(count[k], splat(0)), splat(0), bit_length(zigzag[k] | 1));
  }
  make_room(writer);
  write_wide(writer, states, length, zigzag);
  EACH_VEC(k) length[k] -= 1;
  write_bits(writer, states, count, length);
}

INLINE void write_symbols(WordWriter* writer, Uints* states, const Model* model, Family family,
                          Uints symbols[4][VECS]) {
  Uints entries[4][VECS], lowest = splat(0xffffffff);
  EACH_CHANNEL(i)
    EACH_VEC(k) {
      entries[i][k] =
          look_up(family, model->table[i][k], least(symbols[i][k] + 127, splat(SYMBOLS - 1)));
      lowest = least(lowest, entries[i][k]);
    }
  if (UNLIKELY(any_lane(equal(lowest, splat(ESCAPE_ENTRY)))))
    UNROLL_ON_GPU for (int i = 3; i >= 0; i--)
        write_escapes(writer, states, entries[i], symbols[i]);
  make_room(writer);
  UNROLL for (int i = 3; i >= 0; i--) UNROLL for (int k = VECS - 1; k >= 0; k--) {
    const Uints frequency = entries[i][k] >> 16;
    const Uints state =
        spill(writer, states[k], below((frequency << (32 - PRECISION)) - 1, states[k]));
    states[k] = state + quotient(family, state, frequency) * (TKV2_CELLS - frequency) +
                (entries[i][k] & 0xffff);
  }
}

// Writes residuals; their low bits go raw in channels that are wider than the tables.
INLINE void write_residuals(WordWriter* writer, Uints* states, const Model* model, Family family,
                            Uints residuals[4][VECS]) {
  if (UNLIKELY(model->most_shift)) {
    make_room(writer);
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

// The same as -predict(), in the form that makes one instruction of the shift and an addition.
INLINE Uints minus_prediction(Uints minus_rho, Uints above) {
  return (Uints)((Ints)(minus_rho * above + 7) >> 4);
}

// The nearest integers; on the lattice, the nearest with an even sum. That takes rounding the
// other way the value that is furthest from its integer. Adds to `squared_error`.
INLINE void round_lanes(Reals values[4][VECS], int k, Uints lattice, Uints n[4][VECS],
                        Reals* squared_error) {
  Uints rank[4], worst = splat(0);  // the rest's magnitude, then the channel, then the rest's sign
  EACH_CHANNEL(i) {
    n[i][k] = nearest(values[i][k]);
    const Reals error = values[i][k] - to_reals(n[i][k]);
    const Uints rest = as_uints(error);
    *squared_error = fused(error, error, *squared_error);
    rank[i] = ((rest << 1 | rest >> 31) & ~6u) + 2 * i;
    worst = most(worst, rank[i]);
  }
  const Uints odd = (n[0][k] ^ n[1][k] ^ n[2][k] ^ n[3][k]) & lattice;
  const Uints nudge = odd * (1 - 2 * (worst & 1));
  // An error of e becomes one of 1 - e, whose square is larger by 1 - 2e.
  *squared_error =
      fused(as_reals(odd * bits_of(1)), fused(as_reals(worst >> 1), splat_real(-2), splat_real(1)),
            *squared_error);
  EACH_CHANNEL(i) n[i][k] = pick(equal(rank[i], worst), n[i][k] + nudge, n[i][k]);
}

typedef struct {
  const Tkv2Work* work;
  Family family;
  Tile tile;
  Model model;
  Uints minus_rho[4][VECS];
  Rows rows;
  Turns turns;
  WordWriter writer;
  Uints states[VECS];
  Trailer trailer;
  Uints zeros[VECS];          // the mask of the zero rows, for the group that has been reached
  Reals squared_error[VECS];  // in each lane's own steps
  uint32_t lost_signs;  // whether a zero row had a negative zero that the stream does not keep
} Encoding;

// Rows are read one after another, from the tile's last one up.
INLINE void reach_row(Encoding* e, uint32_t t, int rotated, int coupled) {
  if (!UNLIKELY(t % GROUP == GROUP - 1 || t == e->tile.tokens - 1)) return;
  uint32_t faults = 0;  // the slots were checked when the rows were measured
  find_source_rows(&e->rows, e->work, &e->tile, t / GROUP * GROUP, t % GROUP, -1, coupled, &faults);
  if (coupled != USUAL && e->trailer.zeros) load_mask(e->zeros, e->trailer.zeros, &e->tile, t);
  if (rotated)
    find_angles(e->turns.cos, e->turns.sin, e->work, &e->tile,
                -(e->tile.job->start + e->tile.first + t));
}

// Token `t`, un-rotated and in steps from the mean. A zero row counts as lying on the mean.
INLINE void next_values(Encoding* e, uint32_t t, int rotated, int coupled, const Reals* per_step,
                        Reals values[4][VECS]) {
  reach_row(e, t, rotated, coupled);
  load_values(&e->rows, t % GROUP, -1, coupled, values);
  if (rotated) turn_row(&e->turns, values);
  EACH_CHANNEL(i)
    EACH_VEC(k) values[i][k] = fused(values[i][k], per_step[k], -as_reals(e->model.mean[i][k]));
  if (coupled != USUAL && e->trailer.zeros)
    EACH_CHANNEL(i)
      EACH_VEC(k) values[i][k] = zero_where(is_marked(e->zeros[k], t), values[i][k]);
}

INLINE void encode_quantised(int coupled, Encoding* e) {
  Model* model = &e->model;
  const int rotated = e->tile.job->rotated, has_zeros = coupled != USUAL && e->trailer.zeros;
  const uint32_t sinks = MIN(model->sinks, e->tile.tokens);
  WordWriter writer = e->writer;
  Uints states[VECS], n[4][VECS], residuals[4][VECS];
  Reals per_step[VECS], values[4][VECS], squared_error[VECS];
  EACH_VEC(k)
    states[k] = e->states[k], per_step[k] = 1.0f / model->step[k], squared_error[k] = splat_real(0);
  if (rotated) find_angles(e->turns.step_cos, e->turns.step_sin, e->work, &e->tile, 1);
  if (e->tile.tokens > sinks) {
    next_values(e, e->tile.tokens - 1, rotated, coupled, per_step, values);
    EACH_VEC(k) round_lanes(values, k, model->lattice[k], n, squared_error + k);
  }
  NO_UNROLL for (uint32_t t = e->tile.tokens; t-- > sinks;) {
    EACH_CHANNEL(i)
      EACH_VEC(k) residuals[i][k] = n[i][k];
    if (has_zeros) mute_zero_rows(model, e->zeros, t, 0);
    if (UNLIKELY(t == sinks)) {
      EACH_CHANNEL(i)
        EACH_VEC(k) n[i][k] = splat(0);
    } else {
      next_values(e, t - 1, rotated, coupled, per_step, values);
      EACH_VEC(k) round_lanes(values, k, model->lattice[k], n, squared_error + k);
    }
    EACH_CHANNEL(i)
      EACH_VEC(k) residuals[i][k] += minus_prediction(e->minus_rho[i][k], n[i][k]);
    EACH_VEC(k) residuals[3][k] = (Uints)((Ints)residuals[3][k] >> (Ints)model->lattice[k]);
    if (has_zeros)
      EACH_CHANNEL(i)
        EACH_VEC(k) residuals[i][k] &= where_present(model, i, k, 0xffffffff);
    write_residuals(&writer, states, model, e->family, residuals);
  }
  NO_UNROLL for (uint32_t t = sinks; t--;) {
    next_values(e, t, rotated, coupled, per_step, values);
    if (has_zeros) mute_zero_rows(model, e->zeros, t, 0);
    make_room(&writer);
    UNROLL_ON_GPU for (int i = 3; i >= 0; i--) {
      Uints count[VECS];
      EACH_VEC(k) count[k] = where_present(model, i, k, SINK_BITS);
      EACH_VEC(k) n[i][k] = nearest(values[i][k] * (float)(1 << SINK_BITS)) + half_of(count[k]);
      write_bits(&writer, states, count, n[i]);
      EACH_VEC(k) residuals[i][k] = (Uints)((Ints)n[i][k] >> SINK_BITS);
    }
    write_residuals(&writer, states, model, e->family, residuals);
  }
  e->writer = writer;
  EACH_VEC(k) e->states[k] = states[k], e->squared_error[k] = squared_error[k];
}

// Whether the errors of the tile's rows, sinks and zero rows aside, are within what `error` allows.
// They need not be: a token that is repeated makes the same errors again and again.
INLINE int is_within_bound(const Encoding* e, float table_step) {
  const float parts = 4096;  // of a squared step; sums of integers are the same in any order
  const Model* model = &e->model;
  const uint32_t sinks = MIN(model->sinks, e->tile.tokens), words = mask_words(&e->tile);
  Uints rows[VECS], made = splat(0), values = splat(0);
  EACH_LANE(l) {
    LANE(rows, l) = e->tile.tokens - sinks;
    for (uint32_t w = 0; e->trailer.zeros && w < words; w++)
      LANE(rows, l) -=
          count_ones(e->trailer.zeros[head_of(&e->tile, l) * words + w] >> (w ? 0 : sinks));
  }
  EACH_VEC(k) {
    const Reals share = model->step[k] / table_step;
    made += nearest(e->squared_error[k] * share * share * parts);
    EACH_CHANNEL(i)
      values +=
          pick(equal(model->usual_tables[k] >> 8 * i & 255, splat(TKV2_TABLES)), splat(0), rows[k]);
  }
  return (float)total(made) <= (float)total(values) * (ALLOWED_SQUARED_ERROR * parts);
}

INLINE void encode_bits(int has_zeros, Encoding* e) {
  Model* model = &e->model;
  const uint32_t dtype = e->tile.job->dtype, mantissa = mantissa_bits(dtype),
                 sign = code_bits(dtype) - 1;
  WordWriter writer = e->writer;
  const uint32_t signs = e->trailer.footer.signs;
  Uints states[VECS], codes[4][VECS], zero_bits = splat(0);
  EACH_VEC(k) states[k] = e->states[k];
  NO_UNROLL for (uint32_t t = e->tile.tokens; t--;) {
    reach_row(e, t, 0, e->rows.coupled);
    load_codes(&e->rows, t % GROUP, -1, e->rows.coupled, codes);
    if (UNLIKELY(has_zeros)) mute_zero_rows(model, e->zeros, t, signs);
    Uints bits[4][VECS], symbols[4][VECS];
    EACH_CHANNEL(i)
      EACH_VEC(k) {
        const Uints code = codes[i][k], mean = model->mean[i][k];
        bits[i][k] = code >> model->dropped;
        symbols[i][k] = ((mean >> 1) - ((code & ((1u << sign) - 1)) >> mantissa)) << 1 |
                        ((code >> sign ^ mean) & 1);
      }
    if (UNLIKELY(has_zeros))
      EACH_CHANNEL(i)
        EACH_VEC(k) {
          const Mask zero = is_marked(e->zeros[k], t);
          zero_bits |= pick(zero, codes[i][k], splat(0));
          bits[i][k] = pick(zero, codes[i][k] >> sign, bits[i][k]);
          symbols[i][k] = pick(zero, splat(0), symbols[i][k]);
        }
    UNROLL for (int i = 3; i >= 0; i--) {
      if (i % 2) make_room(&writer);
      if (model->most_shift > 16)
        write_wide(&writer, states, model->shift[i], bits[i]);
      else
        write_bits(&writer, states, model->shift[i], bits[i]);
    }
    write_symbols(&writer, states, model, e->family, symbols);
  }
  e->writer = writer, e->lost_signs = !signs && highest(zero_bits);
  EACH_VEC(k) e->states[k] = states[k];
}

// Codes the tile's stream as its footer says. Gives 1 if that will do. If not, it changes the
// footer for another try.
INLINE int try_encoding(Encoding* e, uint8_t* out, uint32_t room) {
  Footer* footer = &e->trailer.footer;
  open_writer(&e->writer, out, room - footer->bytes);
  EACH_VEC(k) e->states[k] = splat(STATE_FLOOR);
  if (e->model.quantised) {
    if (UNLIKELY(footer->shrink)) shrink_step(&e->model, footer->shrink);
    WITH_COUPLING(e->rows, e->rows.coupled, e->trailer.zeros, encode_quantised, e);
    // Only `error` uses the lattice.
    const Tkv2Table head = *(const Tkv2Table*)(e->work->bytes + e->tile.job->table);
    if (head.mode != TKV2_LATTICE || footer->shrink == MOST_SHRINK || is_within_bound(e, head.step))
      return 1;
    footer->shrink++;
  } else {
    WITH_ZEROS(e->trailer.zeros, encode_bits, e);
    if (!e->lost_signs) return 1;
    footer->signs = 1;
  }
  footer->bytes = MAX(footer->bytes, sizeof(Footer));
  return 0;
}

// Writes the tile at the end of `out`, and zeros in front of it up to a multiple of 8 bytes. Gives
// its size, less HAS_TRAILER if it has one; or 0 if it does not fit. `room` is a multiple of 8, and
// at least 1024.
INLINE uint32_t encode_tile(const Tkv2Work* work, Family family, const Tkv2Job* job,
                            uint32_t number, const Place* place, char** addresses, void* queue,
                            uint8_t* out, uint32_t room) {
  Encoding e;
  e.work = work, e.family = family, e.tile = tile_of(job, number), e.trailer = no_trailer();
  const Tkv2Moments* moments = work->moments + job->first_tile + number;
  if (work->row_sizes &&
      !mark_rows(&e.trailer, work, &e.tile, moments, place, out, room, STREAM_ROOM))
    return 0;
  open_rows(&e.rows, work, &e.tile, place, addresses, queue);
  NO_UNROLL do {
    if (!read_model(&e.model, work, &e.tile, SYMBOLS)) return 0;
    EACH_CHANNEL(i)
      EACH_VEC(k) e.minus_rho[i][k] = in_register(-e.model.rho[i][k]);
  }
  while (!try_encoding(&e, out, room));

  make_room(&e.writer);
  if (e.writer.overflowed) return 0;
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
