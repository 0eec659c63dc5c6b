// Where the rows of a cache lie in memory. A row is the channels of one head at one token.
//
// This file holds declarations only, because cffi reads it to give Python the same layouts. The
// code that follows these descriptions to an address is in common/rows.h.
#pragma once
#include "common/portable.h"

// The element types. Code relies on their order: one of 32 bits, two of 16, then two of 8.
enum { FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2 };

// The reasons why a decoder's result must not be used: the coded bytes are damaged, the slot map
// points outside the pages, or a value is beyond the range of the destination's type.
//
// A run reports them in its `status`, which is two words: the OR of all faults, and the digest.
// The digest is a wrapping sum of the bits that a decode-only run computed but did not store. It
// keeps the compiler from removing the work, and lets tests compare decoders.
enum { FAULT_STREAM = 1, FAULT_SLOT = 2, FAULT_OVERFLOW = 4 };

// One layer's keys or values in memory, as a source or a destination. Strides are in bytes.
// Heads are numbered through all sequences. Without a slot map, row n of head h starts at
//   data + h / heads * outer_stride + h % heads * head_stride + (n + shift) * token_stride.
// With one, entry n + shift of the map gives a page and a token within that page instead.
typedef struct {
  uint64_t data;         // the address; 0 when there is nothing to write to
  int64_t outer_stride;  // between pages if there is a slot map, else between sequences
  int64_t head_stride, token_stride, channel_stride;
  uint32_t heads;             // in each sequence
  uint32_t page_size, pages;  // tokens in a page, and pages in the pool; used with a slot map only
  int32_t shift;              // added to a row's number before it is looked up
  float gain;                 // multiplies decoded values
  uint32_t dtype;             // FLOAT32 or another of the element types
} Place;

// An array of slots. Row n lies in slot data[n] = page * page_size + offset. -1 skips the row.
typedef struct {
  uint64_t data;   // the address; 0 when there is no slot map
  uint64_t width;  // bytes per entry: 4 or 8
} SlotMap;

// Two channels that RoPE rotates together. The coders see every row as such pairs.
typedef struct {
  uint64_t frequency;     // revolutions per token, in units of 2^-64; 0 if RoPE leaves them alone
  int32_t first, second;  // channels, or -1 for padding
} Pair;

// A small row (common/small_rows.h) is stored as signed bytes, in units of its peak over this.
enum { SMALL_ROW_UNITS = 127 };

// A small row that the container carries beside the streams.
typedef struct {
  uint64_t offset;                 // where its `dim` signed bytes start in `multiples`
  uint32_t place, head, row, dim;  // its destination, head, row number and channel count
  float unit;                      // a channel's value is its byte times this
} SmallRow;

// The small rows of all the destinations of a run.
typedef struct {
  const SmallRow* rows;  // sorted by place, head and row
  uint64_t count;
} SmallRows;

// The arguments of `restore_small_rows`, on the CPU and the GPU.
typedef struct {
  SmallRows small;
  const int8_t* multiples;  // the bytes of all the rows
  uint32_t* status;         // the faults, then the digest
  SlotMap slots;
  // `first_place` is the number of the launch's first Place (common/places.cuh). If `decode_only`
  // is set, the rows go into the digest and are not stored.
  uint32_t first_place, decode_only;
} SmallRowsLaunch;
