// TKV1's plain encoder, for both layouts: AR(1) prediction, rounding, and adaptive binary
// arithmetic coding (docs/formats/tkv1.md).
//
// It codes one substream at a time. Each value is predicted from what the decoder will have
// reconstructed, so errors do not add up. The reference is the crate, whose streams in
// tests/data/vectors/ this must match byte for byte.
#include "tkv1/model.h"
#include "tkv1/quantise.h"
#include "tkv1_bytes.h"
#include "tkv1_substream.h"
#include "varint.h"

// `low` holds the 32 bits that `range` spans, `pending` finished bits above them, and a carry.
typedef struct {
  uint64_t low;
  uint32_t range, pending;
  uint8_t* out;
} RangeEncoder;

// Moves the pending bytes, at most three, to the output.
INLINE void flush(RangeEncoder* encoder) {
  const uint64_t top = encoder->low >> encoder->pending;
  put_bytes(encoder->out, top >> 32, swap_bytes(top));
  encoder->out += encoder->pending / 8;
  encoder->low = (uint32_t)encoder->low;
  encoder->pending = 0;
}

// Shifts a byte out if the range is below RANGE_MIN. The test is the sign of a difference rather
// than a comparison, which the compiler would turn into a branch.
INLINE void renormalise(RangeEncoder* encoder) {
  const uint32_t shift = ((uint64_t)encoder->range - RANGE_MIN) >> 60 & 8;
  encoder->low <<= shift;
  encoder->range <<= shift;
  encoder->pending += shift;
}

// Encodes a bit with a given probability, in 65536ths. A tiny one can take two bytes.
INLINE void encode_fixed(RangeEncoder* encoder, uint32_t bit, uint32_t probability_of_zero) {
  const uint32_t bound = (encoder->range >> 16) * probability_of_zero;
  encoder->range = (encoder->range & -bit) + ((bound ^ -bit) + bit);  // range - bound, or bound
  encoder->low += bound & -bit;
  renormalise(encoder);
  if (UNLIKELY(encoder->pending >= 16 || encoder->range < RANGE_MIN)) {
    renormalise(encoder);
    flush(encoder);
  }
}

INLINE void encode_bit(RangeEncoder* encoder, uint32_t bit, uint32_t* model) {
  const uint32_t counters = *model;
  *model = update_model(counters, bit);
  encode_fixed(encoder, bit, probability_of_zero(counters));
}

// Encodes the binary decisions of a channel's pending residual (gpu/tkv1/tables.h).
INLINE void encode_residual(RangeEncoder* encoder, Channel* channel) {
  const int64_t residual = channel->residual;
  uint32_t* context = context_of(channel);
  const uint32_t magnitude = llabs(residual);
  channel->activity = MIN(magnitude, 2);
  if (!magnitude) return encode_bit(encoder, 1, context);
  encode_bit(encoder, 0, context);
  encode_fixed(encoder, residual < 0, PROBABILITY_HALF);
  const int level = 31 - __builtin_clz(magnitude);
  for (int i = 0; i < level; i++) encode_bit(encoder, 1, context + 1 + i);
  encode_bit(encoder, 0, context + 1 + level);
  if (!level) return;
  encode_bit(encoder, magnitude >> (level - 1) & 1, context + 1 + TKV1_LEVELS + level);
  for (int i = level - 2; i >= 0; i--) encode_fixed(encoder, magnitude >> i & 1, PROBABILITY_HALF);
}

// Anything too far to code, NaN included, gives TKV1_LIMIT.
INLINE int64_t round_half_away(double value) {
  return UNLIKELY(!(fabs(value) < TKV1_LIMIT)) ? TKV1_LIMIT : rounded(value);
}

// These two set one token's residuals, in the GPU layout and in the CPU layout, and give the
// largest integer met. As that is done ahead of the coding, their divisions overlap instead of
// holding up its branches.

INLINE int64_t quantise_integers(Substream* sub, const float* row, double unit, int64_t scale,
                                 double squared_errors[2]) {
  int64_t reach = 0;
  for (Channel *channel = sub->channels, *end = channel + sub->count; channel < end; channel++) {
    const int64_t prediction = integer_prediction(channel);
    const double value = row[channel->offset] / unit;
    const int64_t residual = round_half_away((value - prediction) / scale);
    channel->last = prediction + residual * scale;
    const double error = value - channel->last;
    squared_errors[end - channel <= sub->count / 2] += error * error;
    reach = MAX(reach, MAX(llabs(residual), llabs(channel->last)));
    channel->residual = residual;
  }
  return reach;
}

INLINE int64_t quantise_reals(Substream* sub, double step, double scale) {
  int64_t reach = 0;
  for (Channel *channel = sub->channels, *end = channel + sub->count; channel < end; channel++) {
    const double prediction = real_prediction(channel, step);
    const int64_t residual = round_half_away((sub->row[channel->index] - prediction) / scale);
    channel->last_real = prediction + residual * scale;
    reach = MAX(reach, llabs(residual));
    channel->residual = residual;
  }
  return reach;
}

// Gives the substream's length, or a negative status. The byte before `out` is used too.
static int64_t encode_substream(Substream* sub, const Tkv1Format* format, const float* x,
                                int64_t tokens, int64_t position, uint8_t* out, int64_t room,
                                Tkv1Tally* tally) {
  RangeEncoder encoder = {0, 0xffffffff, 0, out};
  // These are in units, for the first and the second channels of the pairs. Every encoder adds
  // them up in the same order, since a retry's step follows from their sum.
  double squared_errors[2] = {0, 0};
  out[-1] = 0;
  for (int64_t t = sub->first; t < sub->end; t++) {
    if (room - (encoder.out - out) < room_for_token(sub->count)) return NO_ROOM;
    int64_t largest;
    if (format->gpu) {
      largest = quantise_integers(sub, x + t * format->hd, unit_of(format),
                                  integer_scale(format, position + t), squared_errors);
    } else {
      load_row(sub, format, x, tokens, t, position + t, 0, format->heads);
      largest = quantise_reals(sub, format->step, real_scale(format, position + t));
    }
    if (largest >= TKV1_LIMIT) return TOO_FAR;
    tally->reach = MAX(tally->reach, largest);
    for (Channel *channel = sub->channels, *end = channel + sub->count; channel < end; channel++) {
      encode_residual(&encoder, channel);
      flush(&encoder);
    }
  }
  tally->squared_error += tallied_error(squared_errors[0] + squared_errors[1], format->sink_div);
  flush(&encoder);  // with nothing pending, this leaves the four bytes of `low` at the end
  return encoder.out + 4 - out;
}

int encode_plainly(const Tkv1Format* format, const float* x, int64_t tokens, int64_t position,
                   int64_t s0, int64_t s1, uint8_t* out, int64_t room, int64_t* ends,
                   Tkv1Tally* tally) {
  Substream sub;
  if (open_substream(&sub, format)) return NO_MEMORY;
  int64_t at = 0;
  for (int64_t index = s0; index < s1; index++) {
    if (room - at < LENGTH_ROOM) return close_substream(&sub), NO_ROOM;
    start_substream(&sub, format, index, tokens, tokens);
    uint8_t* body = out + at + LENGTH_ROOM;  // It is moved back once its length is known.
    const int64_t length =
        encode_substream(&sub, format, x, tokens, position, body, room - at - LENGTH_ROOM, tally);
    if (length < 0) return close_substream(&sub), length;
    at += write_varint(out + at, length);
    memmove(out + at, body, length);
    at += length;
    ends[index - s0] = at;
  }
  close_substream(&sub);
  return DONE;
}
