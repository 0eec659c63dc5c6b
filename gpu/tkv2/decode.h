// The steps that decode one token of a TKV2 tile: interleaved rANS (common/rans.h), escapes, raw
// bits and AR(1) prediction. All lanes take them together. tkv2/decode_tile.h has the loops over
// tokens, and the reference is `tile_rows` in tests/support/tkv2_reference.py.
#pragma once
#include "tkv2/rows.h"
#include "tkv2/trailer.h"

// The escape's symbol is the lowest of all, so one minimum tells whether a token has any escape.
#define ESCAPE ((uint32_t) - 128)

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
INLINE void read_escapes(WordReader* reader, Uints* states, Uints* symbols) {
  Uints count[VECS], bits[VECS], found = splat(0);
  EACH_VEC(k) {
    count[k] = where(equal(symbols[k], splat(ESCAPE)), splat(ESCAPE_LENGTH_BITS), splat(0));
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

// A rANS step has two halves. The first finds the cells that the states point at, in a channel's
// tables. The caller must call `ensure_words` before every four steps or fewer.
INLINE void find_cells(const Uints* states, Family family, const Uints* tables, Uints* cells) {
  EACH_VEC(k) cells[k] = look_up_cell(family, tables[k], states[k]);
}

// The second takes those cells' symbols out of the states.
INLINE void pop_symbols(WordReader* reader, Uints* states, const Uints* cells, Uints* symbols) {
  EACH_VEC(k) {
    states[k] = renormalise(reader, pop_symbol(states[k], cells[k]));
    symbols[k] = symbol_of(cells[k]);
  }
}

INLINE Mask has_escape(Uints symbols[4][VECS]) {
  Uints lowest = symbols[0][0];
  EACH_CHANNEL_VEC(i, k) lowest = min_signed(lowest, symbols[i][k]);
  return equal(lowest, splat(ESCAPE));
}

INLINE void resolve_escapes(WordReader* reader, Uints* states, Uints symbols[4][VECS]) {
  if (UNLIKELY(any_lane(has_escape(symbols))))
    EACH_CHANNEL_SELDOM(i) read_escapes(reader, states, symbols[i]);
}

// Takes a rANS step for each of the four channels.
INLINE void pop_token(WordReader* reader, Uints* states, const Model* model, Family family,
                      Uints symbols[4][VECS]) {
  ensure_words(reader);
  EACH_CHANNEL(i) {
    Uints cells[VECS];
    find_cells(states, family, model->table[i], cells);
    pop_symbols(reader, states, cells, symbols[i]);
  }
}

// Decodes one token's symbols.
INLINE void read_symbols(WordReader* reader, Uints* states, const Model* model, Family family,
                         Uints symbols[4][VECS]) {
  pop_token(reader, states, model, family, symbols);
  resolve_escapes(reader, states, symbols);
}

typedef struct {
  Floats step[VECS], base[4][VECS];  // a value is its integer times `step`, plus `base`
} Scale;

// Turns symbols into residuals, whose low bits are raw in channels that are wider than the tables.
INLINE void read_low_bits(WordReader* reader, Uints* states, const Model* model, Uints n[4][VECS]) {
  if (!UNLIKELY(model->max_shift)) return;
  ensure_words(reader);
  Uints shifts[4][VECS], bits[VECS];
  current_shifts(model, shifts);
  EACH_CHANNEL_SELDOM(i) {
    read_bits(reader, states, shifts[i], bits);
    EACH_VEC(k) n[i][k] = (n[i][k] << shifts[i][k]) + bits[k] - half_of(shifts[i][k]);
  }
}

// Adds the prediction from `prev` to the residuals `n`. Gives the values, and the integers in
// `prev`.
INLINE void reconstruct(const Model* model, const Scale* scale, Uints n[4][VECS],
                        Uints prev[4][VECS], Floats values[4][VECS]) {
  EACH_VEC(k) {
    UNROLL for (int i = 0; i < 3; i++) prev[i][k] = predict(model, i, k, prev[i][k]) + n[i][k];
    // On the lattice a lane's integers have an even sum, which gives the last one's lowest bit.
    const Uints last = predict(model, 3, k, prev[3][k]), lattice = model->lattice[k];
    prev[3][k] =
        last + (n[3][k] << lattice) + ((prev[0][k] ^ prev[1][k] ^ prev[2][k] ^ last) & lattice);
    EACH_CHANNEL(i) values[i][k] = fmadd(to_floats(prev[i][k]), scale->step[k], scale->base[i][k]);
  }
}

// Decodes one token's values, before RoPE. `prev` has the integers of the last token that was
// no sink. A sink is not predicted, and has SINK_BITS after the binary point.
INLINE void read_values(WordReader* reader, Uints* states, const Model* model, Family family,
                        int sink, const Scale* scale, Uints prev[4][VECS], Floats values[4][VECS]) {
  Uints n[4][VECS], bits[VECS];
  read_symbols(reader, states, model, family, n);
  read_low_bits(reader, states, model, n);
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
  reconstruct(model, scale, n, prev, values);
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
