// TKV1's encoder, for both layouts.
#include "tkv1/model.h"
#include "tkv1_walk.h"
#include "varint.h"

// A residual is at most 26 modelled bits, which cost under 11 each, and 23 even ones.
#define MOST_BYTES_PER_VALUE 40
#define LENGTH_ROOM 10

// `low` holds the 32 bits that `range` spans, `pending` finished bits above them, and a carry.
typedef struct {
  uint64_t low;
  uint32_t range, pending;
  uint8_t* out;
} BitWriter;

// Moves the pending bytes, at most three, to the output, and adds the carry to those before them.
// There is room on both sides, so neither needs a branch.
INLINE void flush(BitWriter* writer) {
  uint8_t* before = writer->out - 1;
  const uint32_t sum = *before + (writer->low >> 32 >> writer->pending);
  *before = sum;
  // The whole number is below 2^32 * 256^shifts, so a carry never runs off the front.
  if (UNLIKELY(sum > 255))
    while (!++*--before) {
    }
  const uint32_t bytes = __builtin_bswap32(writer->low >> writer->pending);
  memcpy(writer->out, &bytes, 4);
  writer->out += writer->pending / 8;
  writer->low = (uint32_t)writer->low;
  writer->pending = 0;
}

// Arithmetic rather than a comparison, which the compiler would turn into a branch.
INLINE void normalise(BitWriter* writer) {
  const uint32_t shift = ((uint64_t)writer->range - (1u << 24)) >> 60 & 8;
  writer->low <<= shift;
  writer->range <<= shift;
  writer->pending += shift;
}

INLINE void write_bit(BitWriter* writer, uint32_t bit, uint32_t chance_of_zero) {
  const uint32_t bound = (writer->range >> 16) * chance_of_zero;
  writer->range = (writer->range & -bit) + ((bound ^ -bit) + bit);  // range - bound, or bound
  writer->low += bound & -bit;
  normalise(writer);
  if (UNLIKELY(writer->pending >= 16 || writer->range < 1u << 24)) {
    normalise(writer);
    flush(writer);
  }
}

INLINE void write_modelled(BitWriter* writer, uint32_t bit, uint32_t* model) {
  const uint32_t counters = *model;
  *model = adapted(counters, bit);
  write_bit(writer, bit, chance_of_zero(counters));
}

INLINE void write_residual(BitWriter* writer, Slot* slot) {
  const int64_t residual = slot->residual;
  uint32_t* context = context_of(slot);
  const uint32_t magnitude = llabs(residual);
  slot->act = MIN(magnitude, 2);
  if (!magnitude) return write_modelled(writer, 1, context);
  write_modelled(writer, 0, context);
  write_bit(writer, residual < 0, 32768);
  const int level = 31 - __builtin_clz(magnitude);
  for (int i = 0; i < level; i++) write_modelled(writer, 1, context + 1 + i);
  write_modelled(writer, 0, context + 1 + level);
  if (!level) return;
  write_modelled(writer, magnitude >> (level - 1) & 1, context + 1 + TKV1_LEVELS + level);
  for (int i = level - 2; i >= 0; i--) write_bit(writer, magnitude >> i & 1, 32768);
}

// C's `round` without the call. Anything too far to code, NaN included, gives TKV1_LIMIT.
INLINE int64_t nearest(double value) {
  if (UNLIKELY(!(fabs(value) < TKV1_LIMIT))) return TKV1_LIMIT;
  return (int64_t)(value + copysign(0.49999999999999994, value));
}

// These two set one token's residuals, and give the largest integer met. Done ahead of the coding,
// their divisions overlap instead of holding up its branches.

INLINE int64_t quantise_integers(Walk* walk, const float* row, double unit, int64_t scale,
                                 double* squared_error) {
  int64_t reach = 0;
  for (Slot *slot = walk->slots, *end = slot + walk->count; slot < end; slot++) {
    const int64_t prediction = integer_prediction(slot);
    const double value = row[slot->offset] / unit;
    const int64_t residual = nearest((value - prediction) / scale);
    slot->last = prediction + residual * scale;
    *squared_error += (value - slot->last) * (value - slot->last);
    reach = MAX(reach, MAX(llabs(residual), llabs(slot->last)));
    slot->residual = residual;
  }
  return reach;
}

INLINE int64_t quantise_reals(Walk* walk, double step, double scale) {
  int64_t reach = 0;
  for (Slot *slot = walk->slots, *end = slot + walk->count; slot < end; slot++) {
    const double prediction = real_prediction(slot, step);
    const int64_t residual = nearest((walk->row[slot->channel] - prediction) / scale);
    slot->last_real = prediction + residual * scale;
    reach = MAX(reach, llabs(residual));
    slot->residual = residual;
  }
  return reach;
}

// Gives the substream's length, or a negative status. The byte before `out` is used too.
static int64_t encode_substream(Walk* walk, const Tkv1Format* format, const float* x,
                                int64_t tokens, int64_t position, uint8_t* out, int64_t room,
                                Tkv1Tally* tally) {
  BitWriter writer = {0, 0xffffffff, 0, out};
  double squared_error = 0;  // in units
  out[-1] = 0;
  for (int64_t t = walk->first; t < walk->end; t++) {
    if (room - (writer.out - out) < MOST_BYTES_PER_VALUE * walk->count + 8) return NO_ROOM;
    int64_t largest;
    if (format->gpu) {
      largest = quantise_integers(walk, x + t * format->hd, unit_of(format),
                                  integer_scale(format, position + t), &squared_error);
    } else {
      load_row(walk, format, x, tokens, t, position + t, 0, format->heads);
      largest = quantise_reals(walk, format->step, real_scale(format, position + t));
    }
    if (largest >= TKV1_LIMIT) return TOO_FAR;
    tally->reach = MAX(tally->reach, largest);
    for (Slot *slot = walk->slots, *end = slot + walk->count; slot < end; slot++) {
      write_residual(&writer, slot);
      flush(&writer);
    }
  }
  tally->squared_error += squared_error / format->sink_div / format->sink_div * 0x1p16;
  flush(&writer);  // with nothing pending, this leaves the four bytes of `low` at the end
  return writer.out + 4 - out;
}

int tkv1_encode(const Tkv1Format* format, const float* x, int64_t tokens, int64_t position,
                int64_t s0, int64_t s1, uint8_t* out, int64_t room, int64_t* ends,
                Tkv1Tally* tally) {
  Walk walk;
  if (open_walk(&walk, format)) return NO_MEMORY;
  int64_t at = 0;
  for (int64_t index = s0; index < s1; index++) {
    if (room - at < LENGTH_ROOM) return close_walk(&walk), NO_ROOM;
    start_substream(&walk, format, index, tokens, tokens);
    uint8_t* body = out + at + LENGTH_ROOM;
    const int64_t length =
        encode_substream(&walk, format, x, tokens, position, body, room - at - LENGTH_ROOM, tally);
    if (length < 0) return close_walk(&walk), length;
    at += write_varint(out + at, length);
    memmove(out + at, body, length);
    ends[index - s0] = at += length;
  }
  close_walk(&walk);
  return DONE;
}
