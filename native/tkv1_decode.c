// TKV1's plain decoder, for a whole stream of either layout (docs/formats/tkv1.md).
//
// It decodes one substream at a time, and is the reference that the tests hold the other decoders
// against. The header has been checked, but the substreams' bytes are not trusted.
#include "tkv1_range_decoder.h"
#include "tkv1_substream.h"

static int decode_substream(Substream* sub, const Tkv1Format* format, const uint8_t* bytes,
                            int64_t length, int64_t t0, int64_t t1, float* out) {
  RangeDecoder decoder = open_decoder(bytes, length);
  const float unit = unit_of(format);
  Channel* const end = sub->channels + sub->count;
  for (int64_t t = sub->first; t < sub->end; t++) {
    const int64_t scale = integer_scale(format, t);
    const double step = real_scale(format, t);
    for (Channel* channel = sub->channels; channel < end; channel++) {
      const int64_t residual = decode_residual(&decoder, context_of(channel));
      channel->activity = MIN(llabs(residual), 2);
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
  return ended_exactly(&decoder) ? DONE : DAMAGED;
}

int decode_plainly(const Tkv1Format* format, const uint8_t* data, const int64_t* offsets,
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
