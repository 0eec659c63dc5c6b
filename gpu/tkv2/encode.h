// The steps that encode one token of a TKV2 tile: rounding, AR(1) prediction, raw bits, escapes and
// interleaved rANS (common/rans.h). They are those of tkv2/decode.h, in reverse order.
// tkv2/encode_tile.h has the loops over tokens.
#pragma once
#include "tkv2/rows.h"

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

// A symbol without cells has the escape's entry.
INLINE Entry entry_of(Family family, Uints table, Uints symbol) {
  return look_up_entry(family, table, min(symbol + TKV2_MAX_SYMBOL, splat(TKV2_ENTRIES - 1)));
}

// Writes the raw bits that follow one channel's escapes. Other lanes write 0 bits.
INLINE void write_escapes(WordWriter* writer, Uints* states, const Entry* entries,
                          const Uints* symbols) {
  Uints count[VECS], zigzag[VECS], length[VECS], found = splat(0);
  EACH_VEC(k) {
    const Mask escapes = less_than(splat(0), escape_mark(entries[k]));
    count[k] = where(escapes, splat(ESCAPE_LENGTH_BITS), splat(0));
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

// Looks up one channel's symbols.
INLINE void find_entries(Family family, const Uints* tables, const Uints* symbols, Entry* entries) {
  EACH_VEC(k) entries[k] = entry_of(family, tables[k], symbols[k]);
}

INLINE Uints escape_marks(Entry entries[4][VECS]) {
  Uints marks = splat(0);
  EACH_CHANNEL_VEC(i, k) marks |= escape_mark(entries[i][k]);
  return marks;
}

// Tells whether `prepare_steps` has anything to do.
INLINE int needs_preparing(const WordWriter* writer, Entry entries[4][VECS]) {
  return any_lane(less_than(splat(0), escape_marks(entries) | room_mark(writer)));
}

// Writes the raw bits of a token's escapes, and makes room for its rANS steps.
INLINE void prepare_steps(WordWriter* writer, Uints* states, Uints symbols[4][VECS],
                          Entry entries[4][VECS]) {
  if (any_lane(less_than(splat(0), escape_marks(entries))))
    EACH_CHANNEL_BACKWARDS(i) write_escapes(writer, states, entries[i], symbols[i]);
  ensure_room(writer);
}

// Takes one channel's rANS step.
INLINE void push_symbols(WordWriter* writer, Uints* states, const Entry* entries) {
  UNROLL for (int k = VECS - 1; k >= 0; k--) {
    const Mask full = less_than(highest_state(entries[k]), states[k]);
    states[k] = push_symbol(renormalise_out(writer, states[k], full), entries[k]);
  }
}

INLINE void push_token(WordWriter* writer, Uints* states, Entry entries[4][VECS]) {
  EACH_CHANNEL_BACKWARDS(i) push_symbols(writer, states, entries[i]);
}

// Encodes one token's symbols.
INLINE void write_symbols(WordWriter* writer, Uints* states, const Model* model, Family family,
                          Uints symbols[4][VECS]) {
  Entry entries[4][VECS];
  EACH_CHANNEL(i) find_entries(family, model->table[i], symbols[i], entries[i]);
  if (UNLIKELY(needs_preparing(writer, entries))) prepare_steps(writer, states, symbols, entries);
  push_token(writer, states, entries);
}

// Turns residuals into symbols. Their low bits go raw in channels that are wider than the tables.
INLINE void write_low_bits(WordWriter* writer, Uints* states, const Model* model,
                           Uints residuals[4][VECS]) {
  Uints shifts[4][VECS];
  ensure_room(writer);
  current_shifts(model, shifts);
  UNROLL_ON_GPU for (int i = 3; i >= 0; i--) {
    EACH_VEC(k) residuals[i][k] += half_of(shifts[i][k]);
    write_bits(writer, states, shifts[i], residuals[i]);
    EACH_VEC(k) residuals[i][k] = (Uints)((Ints)residuals[i][k] >> (Ints)shifts[i][k]);
  }
}

INLINE void write_residuals(WordWriter* writer, Uints* states, const Model* model, Family family,
                            Uints residuals[4][VECS]) {
  if (UNLIKELY(model->max_shift)) write_low_bits(writer, states, model, residuals);
  write_symbols(writer, states, model, family, residuals);
}

// Gives -predict(), since -((a + 8) >> 4) = (-a + 7) >> 4. In this form, the shift and the addition
// that follows are one instruction.
INLINE Uints minus_prediction(Uints minus_rho, Uints prev) {
  return (Uints)((Ints)(minus_rho * prev + 7) >> 4);
}

INLINE Floats where_floats(Mask mask, Floats a, Floats b) {
  return as_floats(where(mask, as_uints(a), as_uints(b)));
}

// Rounds vector `k` to the nearest integers, and adds to `squared_error`. A lattice lane needs the
// nearest integers with an even sum (D4). If the sum is odd, the value with the largest rounding
// error is rounded the other way, as in Conway and Sloane's algorithm.
INLINE void round_lanes(Floats values[4][VECS], int k, Uints lattice, Uints n[4][VECS],
                        Floats* squared_error) {
  Floats errors[4];
  EACH_CHANNEL(i) {
    n[i][k] = round_even(values[i][k]);
    errors[i] = values[i][k] - to_floats(n[i][k]);
    *squared_error = fmadd(errors[i], errors[i], *squared_error);
  }
  // The largest error wins two rounds of a knockout, and the later channel wins a tie.
  const Mask is_1 = at_least(magnitude(errors[1]), magnitude(errors[0]));
  const Mask is_3 = at_least(magnitude(errors[3]), magnitude(errors[2]));
  const Floats lower = where_floats(is_1, errors[1], errors[0]);
  const Floats upper = where_floats(is_3, errors[3], errors[2]);
  const Mask is_upper = at_least(magnitude(upper), magnitude(lower));
  const Floats worst = where_floats(is_upper, upper, lower);
  const Mask odd = less_than(splat(0), ((n[0][k] + n[1][k] + n[2][k]) ^ n[3][k]) & lattice);
  const Uints nudge = where(odd, (Uints)((Ints)as_uints(worst) >> 31) | 1, splat(0));
  const Uints upper_nudge = where(is_upper, nudge, splat(0));
  add_to_either(is_1, &n[1][k], &n[0][k], nudge - upper_nudge);
  add_to_either(is_3, &n[3][k], &n[2][k], upper_nudge);
  // An error of e becomes one of 1 - e, whose square is larger by 1 - 2e.
  const Floats half_growth = 0.5f - magnitude(worst);
  *squared_error =
      where_floats(odd, fmadd(half_growth, splat_float(2), *squared_error), *squared_error);
}
