// Where the parts of a QuantizedCache's Layer lie. Reference: kvcodec/attention/layer.py.
//
// `head` is always `sequence * layer.heads + head in the sequence`.
#pragma once
#include "attention/formats.cuh"

INLINE uint8_t* slab_of(const Layer& layer, int kind, int64_t head, int position) {
  const int64_t slab = head * ceil_div(layer.capacity, SLAB_TOKENS) + position / SLAB_TOKENS;
  return layer.slabs[kind] + slab * slab_bytes(kind);
}

INLINE float* means_of(const Layer& layer, int kind, int64_t head) {
  return layer.means + (2 * head + kind) * DIM;
}

INLINE uint8_t* header_of(const Layer& layer, int64_t head, int position) {
  const int64_t page = head * ceil_div(layer.capacity, PAGE_TOKENS) + position / PAGE_TOKENS;
  return layer.headers + page * HEADER_BYTES;
}

// Returns the exact copy of a sink, or of a token in the ring.
INLINE uint16_t* exact_row(const Layer& layer, int kind, int64_t head, int position) {
  const int index = position < layer.sinks ? position : layer.sinks + position % layer.ring;
  return layer.exact + ((2 * head + kind) * (layer.sinks + layer.ring) + index) * DIM;
}

// Returns the exact copy of one of this call's tokens, which enters the ring only in `end_step`.
INLINE uint16_t* staged_row(const Layer& layer, const Step& step, int kind, int64_t head,
                            int token) {
  return step.staged_kv + ((2 * head + kind) * step.tokens + token) * DIM;
}
