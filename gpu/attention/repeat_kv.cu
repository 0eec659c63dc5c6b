// Repeats the KV heads of packed [tokens, (H + 2·Hkv)·D], and sums their gradients.
// Reference: attention/repeat.py.
//
// A thread takes one piece of the narrow tensor, so each byte is read once and written once.
// Defines: DTYPE and DTYPE_BYTES; GROUP, which is H / Hkv; WIDTH, the elements in a piece.
#include "attention/halves.cuh"
#include "common/place.h"

#if DTYPE_BYTES == 4
typedef float Element;
INLINE float widened(Element x) { return x; }
INLINE Element narrowed(float x) { return x; }
#else
typedef uint16_t Element;
INLINE float widened(Element x) { return DTYPE == FLOAT16 ? from_half(x) : from_bfloat(x); }
INLINE Element narrowed(float x) { return DTYPE == FLOAT16 ? to_half(x) : to_bfloat(x); }
#endif

struct alignas(WIDTH * sizeof(Element)) Piece {
  Element x[WIDTH];
};

// Sizes are in pieces.
struct Shape {
  int64_t size, head, queries;
};

// Where a narrow piece's first copy lies in the wide tensor. Gives whether there are more.
INLINE bool locate(Shape shape, int64_t narrow, int64_t* wide) {
  const uint32_t queries = shape.queries, head = shape.head, width = queries + 2 * queries / GROUP;
  const int64_t token = narrow >> 32 ? narrow / width : (uint32_t)narrow / width;
  const uint32_t at = narrow - token * width;
  *wide =
      token * 3 * queries + at + (at < queries ? 0 : (at - queries) / head * head * (GROUP - 1));
  return at >= queries;
}

extern "C" __global__ void repeat_heads(const Piece* narrow, Piece* wide, Shape shape) {
  const int64_t from = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (from >= shape.size) return;
  const Piece piece = narrow[from];
  int64_t to;
  const int copies = locate(shape, from, &to) ? GROUP : 1;
  for (int copy = 0; copy < copies; copy++) wide[to + copy * shape.head] = piece;
}

extern "C" __global__ void sum_heads(Piece* narrow, const Piece* wide, Shape shape) {
  const int64_t to = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (to >= shape.size) return;
  int64_t from;
  const bool repeated = locate(shape, to, &from);
  Piece piece = wide[from];
  if (repeated) {
    float sums[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) sums[i] = widened(piece.x[i]);
    UNROLL for (int copy = 1; copy < GROUP; copy++) {
      const Piece next = wide[from + copy * shape.head];
      UNROLL for (int i = 0; i < WIDTH; i++) sums[i] += widened(next.x[i]);
    }
    UNROLL for (int i = 0; i < WIDTH; i++) piece.x[i] = narrowed(sums[i]);
  }
  narrow[to] = piece;
}
