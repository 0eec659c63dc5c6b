// The layout of a PagedCache's page, and the search that a ragged batch needs.
// Reference: kvcodec/attention/paged_cpu.py.
#pragma once
#include "attention/formats.cuh"

// Returns one KV head's page, which begins with its header.
INLINE uint8_t* page_at(const PagePool& pool, int page, int head) {
  return pool.data + page * pool.page_stride + head * pool.head_stride;
}

// Returns the slab that holds a position, in that position's page.
INLINE uint8_t* slab_in(uint8_t* page, int kind, int position) {
  constexpr int KEYS_AT = HEADER_BYTES;
  constexpr int VALUES_AT = KEYS_AT + PAGE_TOKENS / SLAB_TOKENS * KeyFormat::SLAB_BYTES;
  const int slab = (uint32_t)position % PAGE_TOKENS / SLAB_TOKENS;
  return page + (kind == KEYS ? KEYS_AT : VALUES_AT) + slab * slab_bytes(kind);
}

INLINE bool in_pool(const PagePool& pool, int page) { return (uint32_t)page < pool.pages; }

// Returns the `i` for which `starts[i] <= index < starts[i + 1]`, among `count` ranges: -1 if
// `index` comes before them, and `count` if after. The lanes count together, because the loads of a
// binary search would have to wait for each other.
INLINE int range_of(const int32_t* starts, int count, int index) {
  float passed = 0;
  PARTLY_UNROLL for (int i = LANE; i <= count; i += 32) passed += starts[i] <= index;
  return (int)warp_sum(passed) - 1;
}
