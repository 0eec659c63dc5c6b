// TKV1's plain decoder, for a whole stream of either layout. The tests hold the lane decoder
// against it.
#include "tkv1_reader.h"
#include "tkv1_walk.h"

// Gives TKV1_LIMIT for a residual that no sound stream has.
INLINE int64_t read_residual(BitReader* reader, Slot* slot) {
  uint32_t* context = context_of(slot);
  slot->act = 0;
  if (read_to_branch(reader, context)) return 0;
  const int64_t negative = read_even(reader);
  int level = 0;
  while (read_to_branch(reader, context + 1 + level))
    if (++level == TKV1_LEVELS) return TKV1_LIMIT;
  int64_t magnitude = level ? 2 + read_modelled(reader, context + 1 + TKV1_LEVELS + level) : 1;
  for (int i = 1; i < level; i++) magnitude = 2 * magnitude + read_even(reader);
  slot->act = MIN(magnitude, 2);
  return (1 - 2 * negative) * magnitude;
}

static int decode_substream(Walk* walk, const Tkv1Format* format, const uint8_t* bytes,
                            int64_t length, int64_t t0, int64_t t1, float* out) {
  BitReader reader = open_reader(bytes, 0, length);
  const float unit = unit_of(format);
  Slot* const end = walk->slots + walk->count;
  for (int64_t t = walk->first; t < walk->end; t++) {
    const int64_t scale = integer_scale(format, t);
    const double step = real_scale(format, t);
    for (Slot* slot = walk->slots; slot < end; slot++) {
      const int64_t residual = read_residual(&reader, slot);
      if (residual == TKV1_LIMIT) return DAMAGED;
      if (format->gpu) {
        slot->last = integer_prediction(slot) + residual * scale;
        if (llabs(slot->last) >= TKV1_LIMIT) return DAMAGED;
      } else {
        slot->last_real = real_prediction(slot, format->step) + residual * step;
        walk->row[slot->channel] = slot->last_real;
      }
    }
    if (t < t0 || t >= t1) continue;
    turn_row(walk, format, t, 1, 0, format->heads);
    for (Slot* slot = walk->slots; slot < end; slot++)
      out[slot->offset + (t - t0) * format->hd] =
          format->gpu ? (float)slot->last * unit : (float)walk->row[slot->channel];
  }
  return ended_soundly(&reader, 0, length) ? DONE : DAMAGED;
}

int tkv1_decode(const Tkv1Format* format, const uint8_t* data, const int64_t* offsets,
                const int64_t* lengths, int64_t s0, int64_t s1, int64_t tokens, int64_t t0,
                int64_t t1, float* out) {
  Walk walk;
  if (open_walk(&walk, format)) return NO_MEMORY;
  int status = DONE;
  for (int64_t index = s0; index < s1 && status == DONE; index++) {
    start_substream(&walk, format, index, tokens, t1 - t0);
    status = decode_substream(&walk, format, data + offsets[index], lengths[index], t0, t1, out);
  }
  close_walk(&walk);
  return status;
}
