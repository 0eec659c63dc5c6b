// Finds the parts of a piece, which is not trusted.
//
// The host has checked that the piece lies within `bytes`, is aligned to 8 bytes, is under 4 GB,
// and holds its directory. A basis's piece holds its notes too.
#pragma once
#include "mixing/tile.h"

typedef struct {
  const uint8_t *begin, *end;  // `begin` is null if the directory is not valid
} PartBytes;

INLINE MixPiece piece_of(const Task* task) {
  const MixLaunch* launch = task->launch;
  return launch->pieces[(uint64_t)task->block_number * launch->block_pieces + task->layer->piece];
}

// Part 0 is the notes, and the tiles follow. Each ends on a multiple of 8 bytes.
INLINE PartBytes find_part(const Task* task, uint32_t number) {
  const MixLaunch* launch = task->launch;
  const MixPiece piece = piece_of(task);
  const uint8_t* bytes = launch->work.bytes + piece.at;
  const uint32_t* directory = (const uint32_t*)bytes;
  const uint32_t begin = directory[number], first = directory_bytes(launch, task->layer);
  const uint32_t end =
      number < tiles_in(launch, task->layer) ? directory[number + 1] & ~7u : piece.bytes;
  PartBytes part = {0, 0};
  if ((number ? begin >= first && begin % 2 == 0 : begin == first) && begin <= end &&
      end <= piece.bytes)
    part.begin = bytes + begin, part.end = bytes + end;
  return part;
}

// Reads what the basis's notes say of the task's layer. They follow a directory of two entries.
INLINE StripCounts claimed_strips(const Task* task) {
  const MixLaunch* launch = task->launch;
  const MixPiece basis = launch->pieces[(uint64_t)task->block_number * launch->block_pieces];
  return ((const StripCounts*)(launch->work.bytes + basis.at + 8))[task->layer->number];
}
