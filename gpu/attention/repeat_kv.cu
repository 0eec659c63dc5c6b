// Repeats the KV heads of a packed QKV projection for GQA, and sums their gradients.
// Reference: kvcodec/attention/repeat.py.
//
// With H query heads and Hkv KV heads of dimension D, the *narrow* tensor is [tokens, (H +
// 2·Hkv)·D] and the *wide* one is [tokens, 3·H·D]. Both are contiguous, and aligned to a *pack*:
// WIDTH elements that are loaded as one. A thread takes one pack of the narrow tensor and its
// copies in the wide one, so each byte is read once and written once. Sums are in f32, in the order
// of the heads.
//
// Defines: DTYPE and DTYPE_BYTES; GROUP, which is H / Hkv; and WIDTH, which divides D.
#include "attention/ptx.cuh"
#include "common/place.h"

#if DTYPE_BYTES == 4
typedef float Element;
INLINE float to_float(Element x) { return x; }
INLINE Element from_float(float x) { return x; }
#else
typedef uint16_t Element;
INLINE float to_float(Element x) { return DTYPE == FLOAT16 ? from_half(x) : from_bfloat(x); }
INLINE Element from_float(float x) { return DTYPE == FLOAT16 ? to_half(x) : to_bfloat(x); }
#endif

struct alignas(WIDTH * sizeof(Element)) Pack {
  Element x[WIDTH];
};

// These are the sizes, in packs, of the narrow tensor, of a head, and of a token's queries.
struct Shape {
  int64_t size, head, queries;
};

// Finds a narrow pack's first copy in the wide tensor, and returns whether the pack is repeated.
INLINE bool locate(Shape shape, int64_t narrow, int64_t* wide) {
  const uint32_t queries = shape.queries, head = shape.head, width = queries + 2 * queries / GROUP;
  // Division is much cheaper in 32 bits, so those are used where they suffice.
  const int64_t token = narrow >> 32 ? narrow / width : (uint32_t)narrow / width;
  const uint32_t at = narrow - token * width;
  *wide =
      token * 3 * queries + at + (at < queries ? 0 : (at - queries) / head * head * (GROUP - 1));
  return at >= queries;
}

extern "C" __global__ void repeat_heads(const Pack* narrow, Pack* wide, Shape shape) {
  const int64_t from = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (from >= shape.size) return;
  const Pack pack = narrow[from];
  int64_t to;
  const int copies = locate(shape, from, &to) ? GROUP : 1;
  for (int copy = 0; copy < copies; copy++) wide[to + copy * shape.head] = pack;
}

extern "C" __global__ void sum_heads(Pack* narrow, const Pack* wide, Shape shape) {
  const int64_t to = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (to >= shape.size) return;
  int64_t from;
  const bool repeated = locate(shape, to, &from);
  Pack pack = wide[from];
  if (repeated) {
    float sums[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) sums[i] = to_float(pack.x[i]);
    UNROLL for (int copy = 1; copy < GROUP; copy++) {
      const Pack next = wide[from + copy * shape.head];
      UNROLL for (int i = 0; i < WIDTH; i++) sums[i] += to_float(next.x[i]);
    }
    UNROLL for (int i = 0; i < WIDTH; i++) pack.x[i] = from_float(sums[i]);
  }
  narrow[to] = pack;
}
