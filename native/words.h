// The rest of the CPU's vector layer, on top of an instruction set's operations (vectors.h). Above
// all, it reads and writes the 16-bit words of interleaved rANS (gpu/common/rans.h).
//
// A reader never touches memory outside its tile, however damaged the words are, and a writer never
// leaves its room. Both check only in `ensure_words` and `ensure_room`, which must be called before
// every four steps or fewer.
#pragma once

// This is a hint that only the GPU's compiler needs.
INLINE Uints keep_in_register(Uints x) { return x; }

INLINE Floats magnitude(Floats x) { return as_floats(as_uints(x) & 0x7fffffff); }

// Gives the larger of `peak` and |x|. A NaN is larger than any number.
INLINE Floats max_magnitude(Floats peak, Floats x) {
  return as_floats(max(as_uints(peak), as_uints(magnitude(x))));
}

INLINE Uints rounded_to_bf16(Floats x) {  // ties to even; the result is in the upper half
  const Uints bits = as_uints(clamp(x, largest_finite(BFLOAT16)));
  return bits + 0x7fff + (bits >> 16 & 1);
}

// Clamps and rounds two values, and packs them into a word with `low` in the low half.
INLINE Uints to_bf16s(Floats low, Floats high) {
  return rounded_to_bf16(low) >> 16 | (rounded_to_bf16(high) & 0xffff0000);
}

INLINE Uints look_up(Family family, Uints table, Uints index) {
  return gather(family, table + index);
}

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

INLINE void open_writer(WordWriter* writer, uint8_t* out, uint32_t room) {
  *writer = (WordWriter){out, room, 0};
}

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
