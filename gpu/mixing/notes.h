// The notes of a layer's piece: what restores its arrays, besides the coefficients.
//
//   [a NoteHeader for each array] [each array's means, first rows and small rows] [zeros]
//
// First rows are those at position 0, as 16-bit integers. Small rows (common/small_rows.h) have
// 8 bits a value, and at coarse steps those at position 0 count among them.
// Both are stored as the cache has them, and replace what the mix gives.
#pragma once
#include "mixing/piece.h"

#define FIRST_ROW_UNITS 32767

typedef struct {
  float step;
  uint32_t contents;  // a sum of the following
} NoteHeader;

enum { HAS_MEANS = 1, HAS_FIRST_ROWS = 2, ONE_SMALL_ROW = 4 };

// Precedes the integers of a row that is stored apart.
typedef struct {
  uint32_t where;  // 256 times the head, plus the token
  float unit;
} RowHeader;

INLINE uint32_t arrays_in(const MixLayer* layer) { return layer->arrays[1].heads ? 2 : 1; }
INLINE uint32_t whole_words(uint32_t bytes) { return (bytes + 3) & ~3u; }

INLINE uint32_t row_bytes(const MixArray* array, uint32_t item) {
  return sizeof(RowHeader) + whole_words(item * array->dim);
}

// Where the sections of an array's notes start, from the first of them on, and where they end.
typedef struct {
  uint64_t first_rows, small_rows, end;
} Sections;

INLINE Sections sections_of(const MixArray* array, uint32_t contents) {
  Sections at;
  at.first_rows = contents & HAS_MEANS ? whole_words(array->heads * array->dim) : 0;
  at.small_rows =
      at.first_rows + (contents & HAS_FIRST_ROWS ? array->heads * row_bytes(array, 2) : 0);
  at.end = at.small_rows + (uint64_t)(contents / ONE_SMALL_ROW) * row_bytes(array, 1);
  return at;
}

typedef struct {
  float step;           // 0 if the notes are not valid
  const int8_t* means;  // null if there are none
  const uint8_t *first_rows, *small_rows;
  uint32_t first_count, small_count;
} Notes;

// Reads the notes of the layer's array `which`, and checks that they lie within the piece.
INLINE Notes open_notes(const Task* task, uint32_t which) {
  const PartBytes part = find_part(task, 0);
  const NoteHeader* headers = (const NoteHeader*)part.begin;
  const uint32_t arrays = arrays_in(task->layer);
  const Notes none = {0, 0, 0, 0, 0, 0};
  uint64_t at = arrays * sizeof(NoteHeader);
  if (!part.begin || at > (uint64_t)(part.end - part.begin)) return none;
  if (which) at += sections_of(task->layer->arrays, headers[0].contents).end;
  const MixArray* array = task->layer->arrays + which;
  const NoteHeader header = headers[which];
  const Sections own = sections_of(array, header.contents);
  // The step is positive and finite just if its bits lie in [1, F32_INFINITY).
  if (at + own.end > (uint64_t)(part.end - part.begin) ||
      bits_of(header.step) - 1 >= F32_INFINITY - 1)
    return none;
  const uint8_t* begin = part.begin + at;
  const Notes notes = {header.step,
                       header.contents & HAS_MEANS ? (const int8_t*)begin : 0,
                       begin + own.first_rows,
                       begin + own.small_rows,
                       header.contents & HAS_FIRST_ROWS ? array->heads : 0,
                       header.contents / ONE_SMALL_ROW};
  return notes;
}

// Finds a row that is stored apart. The first rows come first, and then the small ones.
INLINE const RowHeader* row_apart(const Notes* notes, const MixArray* array, uint32_t number) {
  return (const RowHeader*)(number < notes->first_count
                                ? notes->first_rows + number * row_bytes(array, 2)
                                : notes->small_rows +
                                      (number - notes->first_count) * row_bytes(array, 1));
}

INLINE int are_notes_valid(const Task* task) {
  Uints wrong[VECS];
  EACH_VEC(k) wrong[k] = splat(0);
  NO_UNROLL for (uint32_t which = 0; which < arrays_in(task->layer); which++) {
    const Notes notes = open_notes(task, which);
    const MixArray* array = task->layer->arrays + which;
    if (!notes.step) return 0;
    EACH_LANE(l)
      for (uint32_t number = l; number < notes.first_count + notes.small_count; number += LANES) {
        const RowHeader row = *row_apart(&notes, array, number);
        LANE(wrong, l) |= row.where / MIX_BLOCK >= array->heads ||
                          row.where % MIX_BLOCK >= task->block->tokens ||
                          bits_of(row.unit) >= F32_INFINITY;
      }
  }
  EACH_VEC(k) wrong[0] |= wrong[k];
  return !reduce_or(wrong[0]);
}
