// The rest of the CPU's vector layer, on top of an instruction set's operations (vectors.h). Above
// all, it takes the steps of interleaved rANS (gpu/common/rans.h), and reads and writes their
// words.
//
// A reader never touches memory outside its tile, however damaged the words are, and a writer never
// leaves its room. Both check only in `ensure_words` and `ensure_room`, which must be called before
// every four steps or fewer.
#pragma once

INLINE Floats magnitude(Floats x) { return as_floats(as_uints(x) & 0x7fffffff); }

// Gives the larger of `peak` and |x|. A NaN is larger than any number.
INLINE Floats max_magnitude(Floats peak, Floats x) {
  return as_floats(max(as_uints(peak), as_uints(magnitude(x))));
}

INLINE Uints rounded_to_bf16(Floats x) {  // ties to even; the result is in the upper half
  return as_uints(x) + 0x7fff + (as_uints(x) >> 16 & 1);
}

// Rounds two values that bf16 can hold, and packs them into a word with `low` in the low half.
INLINE Uints pack_bf16s(Floats low, Floats high) {
  return rounded_to_bf16(low) >> 16 | (rounded_to_bf16(high) & 0xffff0000);
}

// Does the same for any values, which it clamps.
INLINE Uints to_bf16s(Floats low, Floats high) {
  return pack_bf16s(clamp(low, largest_finite(BFLOAT16)), clamp(high, largest_finite(BFLOAT16)));
}

// Finds the cell that a rANS state points at. A table's offset is a multiple of its size.
INLINE Uints look_up_cell(Family family, Uints table, Uints state) {
  return gather(family, table | (state & ((1 << SCALE_BITS) - 1)));
}

// A cell is `symbol << 24 | offset << 12 | frequency`. Its offset is its number less its symbol's
// cumulative frequency, so one look-up serves a whole step.
INLINE Uints symbol_of(Uints cell) { return (Uints)((Ints)cell >> 24); }

INLINE Uints pop_symbol(Uints state, Uints cell) {
  return (cell & 0xfff) * (state >> SCALE_BITS) + (cell << 8 >> 20);
}

// A symbol's entry in an encoding table is `frequency << 16 | cumulative frequency`.
typedef Uints Entry;

INLINE Entry look_up_entry(Family family, Uints table, Uints index) {
  return gather(family, table + index);
}

// Gives 0 unless the entry is the escape's. That has frequency 1 and cumulative frequency 0, and so
// is the lowest of all.
INLINE Uints escape_mark(Entry entry) { return (entry - 0x10001) & 0x80000000; }

// Gives the highest state that needs no renormalising before the symbol.
INLINE Uints highest_state(Entry entry) { return (entry >> 16 << (32 - SCALE_BITS)) - 1; }

// Takes the step x / f * M + x % f + c. The quotient is under 2^22, so rounding x and 1 / f to f32
// moves it by under a half. Adding 2^23 then rounds it to an integer, in the sum's low bits. That
// is the quotient, or one more, which a negative remainder shows.
INLINE Uints push_symbol(Uints state, Entry entry) {
  const Uints frequency = entry >> 16, other_cells = (1 << SCALE_BITS) - frequency;
  const Floats reciprocal = 1.0f / to_floats(frequency), two_to_23 = splat_float(0x1p23f);
  const Uints guess =
      as_uints(fmadd(unsigned_to_floats(state), reciprocal, two_to_23)) - as_uints(two_to_23);
  const Uints remainder = state - guess * frequency, too_large = (Uints)((Ints)remainder >> 31);
  return (guess << SCALE_BITS) + (entry & 0xffff) + remainder - (too_large & other_cells);
}

// Adds to `chosen` in the lanes of the mask, and to `other` in the rest.
INLINE void add_to_either(Mask mask, Uints* chosen, Uints* other, Uints x) {
  *chosen = where(mask, *chosen + x, *chosen), *other = where(mask, *other, *other + x);
}

// Tells whether any lane is in the mask, or either condition holds for any thread.
INLINE int any_lane_of(Mask mask, int a, int b) { return any_lane(mask) | a | b; }
// Compares magnitudes, which are ordered like their bits.
INLINE Mask at_least(Floats a, Floats b) { return less_than(as_uints(b), as_uints(a) + 1); }

// A vector's load or store can reach 16 words beyond those that the steps move.
#define MARGIN (RANS_BURST_WORDS + 16)  // in words
// The buffer holds the tile's last words, fewer than MARGIN, and room to overrun them.
#define READER_BYTES (2 * 3 * MARGIN)

// Near the tile's end, the reader moves to a padded copy in `buffer`.
typedef struct {
  const uint16_t *at, *end;
  uint16_t* buffer;  // null once the reader has moved there
  ptrdiff_t needed;  // how many words must be left for the next steps to be safe
} WordReader;

INLINE void open_reader(WordReader* reader, const uint16_t* words, const uint16_t* end,
                        uint8_t* buffer) {
  *reader = (WordReader){words, end, (uint16_t*)buffer, MARGIN};
}

// Tells, in at least one thread, whether `ensure_words` has anything to do.
INLINE int lacks_words(const WordReader* reader) {
  return reader->end - reader->at < reader->needed;
}

INLINE void ensure_words(WordReader* reader) {
  const ptrdiff_t left = reader->end - reader->at;
  if (!UNLIKELY(left < reader->needed)) return;
  if (reader->buffer) {
    memcpy(memset(reader->buffer, 0, READER_BYTES), reader->at, 2 * left);
    *reader = (WordReader){reader->buffer, reader->buffer + left, 0, 0};
  } else {
    reader->at = reader->end + 1;  // it has overrun, and stays so
  }
}

// Renormalises after a decoding step: each state x below RANS_L takes the next word, in the order
// of the lanes.
INLINE Uints renormalise(WordReader* reader, Uints x) { return expand_words(&reader->at, x); }

// Gives whether exactly all words were taken.
INLINE int close_reader(WordReader* reader) { return reader->at == reader->end; }

typedef struct {
  uint8_t* out;
  size_t at;  // in bytes
  uint32_t overflowed;
} WordWriter;

#define WRITER_BYTES 8  // Only the GPU gathers its words in a buffer.

INLINE void open_writer(WordWriter* writer, uint8_t* out, uint32_t room, uint8_t* buffer) {
  *writer = (WordWriter){out, room, 0};
}

// Gives 0 in all lanes unless `ensure_room` has something to do.
INLINE Uints room_mark(const WordWriter* writer) { return splat(writer->at < 2 * MARGIN); }

// A writer that runs out of room notes that, and goes on over its own output.
INLINE void ensure_room(WordWriter* writer) {
  if (UNLIKELY(writer->at < 2 * MARGIN)) writer->at = 2 * MARGIN, writer->overflowed = 1;
}

// Renormalises before an encoding step: each state that would overflow gives up its low word. The
// words go before those written so far, in the order of the lanes.
INLINE Uints renormalise_out(WordWriter* writer, Uints state, Mask full) {
  writer->at -= 2 * compress_words((uint16_t*)(writer->out + writer->at), state, full);
  return where(full, state >> 16, state);
}

// Gives the offset of the first word, before which a tile's states and a header still fit; or 0 if
// the writer ran out of room.
INLINE uint32_t close_writer(WordWriter* writer) {
  ensure_room(writer);
  return writer->overflowed ? 0 : writer->at;
}
