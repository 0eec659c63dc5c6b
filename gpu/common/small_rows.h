// Small rows: rows (one head, one token) that are so much smaller than the rest of their array that
// its step would ruin them. The values of attention sinks are like that. Each is stored a second
// time, as signed bytes times a unit of its own, and replaces what the stream decodes to.
//
// TKV2 keeps them in its tiles (tkv2_trailer.h). For TKV1 and for profiles the container carries
// them, and this file puts them in place. The plain twin is in tests/support/tkv2_reference.py.
#pragma once
#include "common/rows.h"

INLINE uint32_t small_code(int8_t multiple, float unit, const Place* place, uint32_t* faults) {
  return converted(bits_of((float)multiple * unit), FLOAT32, place, faults);
}

#define NO_SMALL_ROW ((uint64_t)1 << 32)

// The first of a head's rows, from `row` on, that will be replaced. Only a decode-only run asks, to
// leave such rows out of its digest.
INLINE uint64_t small_row_from(SmallRows small, uint32_t place, uint32_t head, uint32_t row) {
  const uint64_t array_and_head = (uint64_t)place << 32 | head;
  uint64_t first = 0, end = small.count, found = NO_SMALL_ROW;
  while (first < end) {
    const uint64_t middle = (first + end) / 2;
    const SmallRow* other = small.rows + middle;
    const uint64_t its = (uint64_t)other->place << 32 | other->head;
    if (its < array_and_head || (its == array_and_head && other->row < row))
      first = middle + 1;
    else
      end = middle, found = its == array_and_head ? other->row : NO_SMALL_ROW;
  }
  return found;
}

// Stores channels `first`, `first + stride` and so on of one row. The host has checked the row.
INLINE Outcome restore_small_row(const SmallRowsLaunch* launch, const SmallRow* small,
                                 const Place* place, uint32_t first, uint32_t stride) {
  Outcome outcome = {0, 0};
  char* row = 0;
  if (!launch->decode_only) {
    row = row_address(place, launch->slots, head_address(place, small->head), small->row,
                      &outcome.faults);
    if (!row) return outcome;
  }
  for (uint32_t channel = first; channel < small->dim; channel += stride) {
    const int8_t multiple = launch->multiples[small->offset + channel];
    const uint32_t code = small_code(multiple, small->unit, place, &outcome.faults);
    if (row)
      store_code(row + channel * place->channel_stride, place->dtype, code);
    else
      outcome.digest += code;
  }
  return outcome;
}
