// The rest of the CPU's vector layer, on top of an instruction set's operations (see vectors.h).
#pragma once

// The GPU's compiler takes the result for a new value, and so keeps it in a register for the loop
// that follows. It would otherwise work `x` out anew there, or load it from where it was spilled.
INLINE Uints in_register(Uints x) { return x; }

INLINE Reals magnitude(Reals x) { return as_reals(as_uints(x) & 0x7fffffff); }

// The larger magnitude. A NaN is larger than any number.
INLINE Reals farthest(Reals peak, Reals x) {
  return as_reals(most(as_uints(peak), as_uints(magnitude(x))));
}

INLINE Uints rounded_to_bf16(Reals x) {  // in the upper half
  const Uints bits = as_uints(within(x, largest_finite(BFLOAT16)));
  return bits + 0x7fff + (bits >> 16 & 1);
}

INLINE Uints to_bf16s(Reals low, Reals high) {
  return rounded_to_bf16(low) >> 16 | (rounded_to_bf16(high) & 0xffff0000);
}

INLINE Uints look_up(Family family, Uints table, Uints index) {
  return gather(family, table + index);
}

// Four steps take or give at most 128 words, and a vector's load or store can reach 16 further.
#define STEP_WORDS 144
#define READER_BYTES (6 * STEP_WORDS)

// Near the tile's end, the reader moves to a padded copy in `buffer`.
typedef struct {
  const uint16_t *at, *end;
  uint16_t* buffer;  // null once it has
  ptrdiff_t needed;  // how many words must be left for the next steps to be safe
} WordReader;

INLINE void open_reader(WordReader* reader, const uint16_t* words, const uint16_t* end,
                        uint8_t* buffer) {
  *reader = (WordReader){words, end, (uint16_t*)buffer, STEP_WORDS};
}

INLINE void top_up(WordReader* reader) {
  const ptrdiff_t left = reader->end - reader->at;
  if (!UNLIKELY(left < reader->needed)) return;
  if (reader->buffer) {
    memcpy(memset(reader->buffer, 0, READER_BYTES), reader->at, 2 * left);
    *reader = (WordReader){reader->buffer, reader->buffer + left, 0, 0};
  } else {
    reader->at = reader->end + 1;  // it has overrun, and stays so
  }
}

// Each state below 2^16 takes the next word, in the order of the lanes.
INLINE Uints refill(WordReader* reader, Uints state) { return take_words(&reader->at, state); }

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

INLINE void make_room(WordWriter* writer) {
  if (UNLIKELY(writer->at < 2 * STEP_WORDS)) writer->at = 2 * STEP_WORDS, writer->overflowed = 1;
}

// Each full state gives up its low word. They go before those written so far, in the order of the
// lanes.
INLINE Uints spill(WordWriter* writer, Uints state, Mask full) {
  writer->at -= 2 * give_words((uint16_t*)(writer->out + writer->at), state, full);
  return pick(full, state >> 16, state);
}
