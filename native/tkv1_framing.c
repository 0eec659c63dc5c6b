// Writes and reads the two variable-length lists of a TKV1 stream: its channels and its substreams
// (docs/formats/tkv1.md, "Bytes"). No read goes beyond `size`, whatever the bytes claim.
#include "varint.h"

#define NO_RHO 0x80  // added to a channel's class if no `rho` follows it

int64_t tkv1_write_channels(const Tkv1Format* format, int ar, uint8_t* out) {
  int64_t at = 0;
  for (int64_t j = 0; j < format->heads * format->hd; j++) {
    at += write_varint(out + at, (uint64_t)format->mu[j] << 1 ^ (uint64_t)(format->mu[j] >> 63));
    out[at++] = format->cls[j] | (ar ? 0 : NO_RHO);
    if (ar) out[at++] = format->rho[j];
  }
  return at;
}

int64_t tkv1_read_channels(const uint8_t* data, int64_t size, int64_t at, int64_t count, int ar,
                           int64_t* mu, uint8_t* rho, uint8_t* cls) {
  for (int64_t j = 0; j < count; j++) {
    uint64_t zigzag;
    at = read_varint(data, size, at, &zigzag);
    if (at < 0 || size - at < 1 + ar) return DAMAGED;
    mu[j] = (int64_t)(zigzag >> 1 ^ -(zigzag & 1));
    cls[j] = data[at++] & ~NO_RHO;
    rho[j] = ar ? data[at++] : 0;
  }
  return at;
}

int64_t tkv1_find_substreams(const uint8_t* data, int64_t size, int64_t at, int64_t count,
                             int64_t* offsets, int64_t* lengths) {
  for (int64_t i = 0; i < count; i++) {
    uint64_t length;
    at = read_varint(data, size, at, &length);
    if (at < 0 || length > (uint64_t)(size - at)) return DAMAGED;
    offsets[i] = at;
    lengths[i] = length;
    at += length;
  }
  return at;
}
