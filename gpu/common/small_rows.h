// A small row (one head at one token) is so much smaller than the rest of its array that the
// array's step would ruin it. The values of attention sinks are like that. Each such row is stored
// a second time, as signed bytes times a unit of its own, and replaces what the stream decodes to.
//
// TKV2 keeps them in its tiles (tkv2/trailer.h). For TKV1 the container carries them, and this
// file puts them in place. The reference is in tests/support/tkv2_reference.py.
#pragma once
#include "common/rows.h"

INLINE uint32_t small_element(int8_t multiple, float unit, const Place* place, uint32_t* faults) {
  return convert_element(bits_of((float)multiple * unit), FLOAT32, place, faults);
}

#define NO_SMALL_ROW ((uint64_t)1 << 32)  // beyond every row number

// Finds a head's first small row from `row` on, by binary search. Only a decode-only run asks, to
// leave the rows that will be replaced out of its digest.
INLINE uint64_t find_small_row(SmallRows small, uint32_t place, uint32_t head, uint32_t row) {
  const uint64_t key = (uint64_t)place << 32 | head;
  uint64_t begin = 0, end = small.count, found = NO_SMALL_ROW;
  while (begin < end) {
    const uint64_t middle = (begin + end) / 2;
    const SmallRow* other = small.rows + middle;
    const uint64_t other_key = (uint64_t)other->place << 32 | other->head;
    if (other_key < key || (other_key == key && other->row < row))
      begin = middle + 1;
    else
      end = middle, found = other_key == key ? other->row : NO_SMALL_ROW;
  }
  return found;
}

// Stores channels `begin`, `begin + stride` and so on of one row. The host has checked the row.
INLINE Outcome restore_small_row(const SmallRowsLaunch* launch, const SmallRow* small,
                                 const Place* place, uint32_t begin, uint32_t stride) {
  Outcome outcome = {0, 0};
  char* row = 0;
  if (!launch->decode_only) {
    row = row_address(place, launch->slots, head_address(place, small->head), small->row,
                      &outcome.faults);
    if (!row) return outcome;
  }
  for (uint32_t channel = begin; channel < small->dim; channel += stride) {
    const int8_t multiple = launch->multiples[small->offset + channel];
    const uint32_t element = small_element(multiple, small->unit, place, &outcome.faults);
    if (row)
      store_element(row + channel * place->channel_stride, place->dtype, element);
    else
      outcome.digest += element;
  }
  return outcome;
}
