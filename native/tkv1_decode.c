// TKV1's plain decoder, for a whole stream of either layout (docs/formats/tkv1.md).
//
// It decodes one substream at a time, and is the reference that the tests hold the lane decoder
// against. The header has been checked, but the substreams' bytes are not trusted.
#include "tkv1_range_decoder.h"
#include "tkv1_substream.h"

// Decodes the binary decisions of one residual (gpu/tkv1/tables.h). Gives TKV1_LIMIT for one that
// no valid stream has.
INLINE int64_t decode_residual(RangeDecoder* decoder, Channel* channel) {
  uint32_t* context = context_of(channel);
  channel->activity = 0;
  if (decode_and_branch(decoder, context)) return 0;
  const int64_t negative = decode_bypass(decoder);
  int level = 0;
  while (decode_and_branch(decoder, context + 1 + level))
    if (++level == TKV1_LEVELS) return TKV1_LIMIT;
  int64_t magnitude = level ? 2 + decode_bit(decoder, context + 1 + TKV1_LEVELS + level) : 1;
  for (int i = 1; i < level; i++) magnitude = 2 * magnitude + decode_bypass(decoder);
  channel->activity = MIN(magnitude, 2);
  return (1 - 2 * negative) * magnitude;
}

static int decode_substream(Substream* sub, const Tkv1Format* format, const uint8_t* bytes,
                            int64_t length, int64_t t0, int64_t t1, float* out) {
  RangeDecoder decoder = open_decoder(bytes, 0, length);
  const float unit = unit_of(format);
  Channel* const end = sub->channels + sub->count;
  for (int64_t t = sub->first; t < sub->end; t++) {
    const int64_t scale = integer_scale(format, t);
    const double step = real_scale(format, t);
    for (Channel* channel = sub->channels; channel < end; channel++) {
      const int64_t residual = decode_residual(&decoder, channel);
      if (residual == TKV1_LIMIT) return DAMAGED;
      if (format->gpu) {
        channel->last = integer_prediction(channel) + residual * scale;
        if (llabs(channel->last) >= TKV1_LIMIT) return DAMAGED;
      } else {
        channel->last_real = real_prediction(channel, format->step) + residual * step;
        sub->row[channel->index] = channel->last_real;
      }
    }
    if (t < t0 || t >= t1) continue;
    rotate_row(sub, format, t, 1, 0, format->heads);
    for (Channel* channel = sub->channels; channel < end; channel++)
      out[channel->offset + (t - t0) * format->hd] =
          format->gpu ? (float)channel->last * unit : (float)sub->row[channel->index];
  }
  return ended_exactly(&decoder, 0, length) ? DONE : DAMAGED;
}

int tkv1_decode(const Tkv1Format* format, const uint8_t* data, const int64_t* offsets,
                const int64_t* lengths, int64_t s0, int64_t s1, int64_t tokens, int64_t t0,
                int64_t t1, float* out) {
  Substream sub;
  if (open_substream(&sub, format)) return NO_MEMORY;
  int status = DONE;
  for (int64_t index = s0; index < s1 && status == DONE; index++) {
    start_substream(&sub, format, index, tokens, t1 - t0);
    status = decode_substream(&sub, format, data + offsets[index], lengths[index], t0, t1, out);
  }
  close_substream(&sub);
  return status;
}
