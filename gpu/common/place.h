// Where the rows of a cache lie in memory. Declarations only: Python takes its layouts from here.
#pragma once
#include "common/portable.h"

enum { FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2 };

// Why a decoder's result must not be used. Several can be set at once.
enum { FAULT_STREAM = 1, FAULT_SLOT = 2, FAULT_OVERFLOW = 4 };

// One layer's keys or values. Strides are in bytes.
typedef struct {
  uint64_t data;         // address; 0 when there is nothing to write to
  int64_t outer_stride;  // between pages if there is a slot map, else between sequences
  int64_t head_stride, token_stride, channel_stride;
  uint32_t heads;  // per sequence
  uint32_t page_size, pages;
  int32_t shift;  // added to a row's number before it is looked up
  float gain;     // multiplies decoded values
  uint32_t dtype;
} Place;

// Row n lies in slot data[n] = page * page_size + offset, or nowhere if that is -1.
typedef struct {
  uint64_t data;   // address; 0 when there is no slot map
  uint64_t width;  // bytes per entry: 4 or 8
} SlotMap;

// Two channels that RoPE turns together. The coders see every row as such pairs.
typedef struct {
  uint64_t frequency;     // turns per token, in units of 2^-64
  int32_t first, second;  // channels, or -1 for padding
} Pair;

// A small row (small_rows.h) is multiples of its peak divided by this.
enum { SMALL_ROW_UNITS = 127 };

// A small row that the container carries beside the streams.
typedef struct {
  uint64_t offset;  // of its `dim` bytes in `multiples`
  uint32_t place, head, row, dim;
  float unit;
} SmallRow;

typedef struct {
  const SmallRow* rows;  // sorted by place, head and row
  uint64_t count;
} SmallRows;

typedef struct {
  SmallRows small;
  const int8_t* multiples;
  uint32_t* status;  // faults, then the digest
  SlotMap slots;
  uint32_t first_place, decode_only;
} SmallRowsLaunch;
