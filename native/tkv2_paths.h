// TKV2's loops over the tiles of one job. They are the CPU twins of the kernels in gpu/tkv2/ and
// gpu/profile/, and call the same headers, with one thread for all 32 lanes of a tile.
//
// This file is compiled once for each instruction set. The includer first defines its vector layer
// (vectors.h), and PATH, which is the name of the Tkv2Path to define.
#pragma once
#include "words.h"

#include "profile/rows.h"
#include "tkv2/decode_tile.h"
#include "tkv2/encode_tile.h"
#include "tkv2/measure.h"
#include "tkv2_errors.h"

// A value takes at most a symbol of 10 bits, an escape's 37, 23 raw bits, a sink's 4 and a small
// row's 16. That is 90 bits, so 12 bytes also leave room for the states, the masks and the footer.
#define MAX_TILE_BYTES (12 * 4 * LANES * TKV2_BLOCK)

INLINE void report(uint32_t* status, Outcome outcome) {
  status[0] |= outcome.faults, status[1] += outcome.digest;
}

#ifdef ONLY_DECODERS  // for the fuzzer, whose sanitizers make the rest slow to compile
#define measure 0
#define encode 0
#define rebuild 0
#else
static void measure(const Tkv2Work* work, const Tkv2Job* job, const Place* place) {
  MeasureScratch scratch;
  for (uint32_t tile = 0; tile < tiles_of(job); tile++)
    measure_tile(work, job, tile, place, &scratch);
}

typedef struct {
  uint8_t tile[MAX_TILE_BYTES];
  TileRecord record;
} EncodeScratch;

// Writes the job's piece, and gives its size or a negative status. `errors` may be null.
static int64_t encode(const Tkv2Work* work, const Tkv2Job* given, const Place* place, uint8_t* out,
                      int64_t room, Tkv2Errors* errors) {
  if (errors) *errors = (Tkv2Errors){0, 0};
  Tkv2Job job = *given;
  job.table_bytes = work->summaries[job.summary].table_bytes;
  const uint32_t tiles = tiles_of(&job);
  int64_t size = job.tokens ? padded(4 * tiles) : job.table_bytes;
  if (size > room) return NO_ROOM;
  if (!job.tokens) return memcpy(out, work->bytes + job.table, size), size;
  EncodeScratch* scratch = aligned_alloc(_Alignof(EncodeScratch), sizeof(EncodeScratch));
  if (!scratch) return NO_MEMORY;
  TileRecord* record = errors ? &scratch->record : 0;
  memset(out, 0, size);
  char* addresses[GROUP];
  for (uint32_t tile = 0; tile < tiles; tile++) {
    const uint32_t used = encode_tile(work, work->family, &job, tile, place, addresses, 0,
                                      scratch->tile, MAX_TILE_BYTES, record);
    if (!used || size + padded(used) > room) return free(scratch), used ? NO_ROOM : DAMAGED;
    if (errors) add_tile_errors(work, &job, tile, place, record, errors);
    memcpy(out + size, scratch->tile + MAX_TILE_BYTES - padded(used), padded(used));
    size += padded(used);
    ((uint32_t*)out)[tile] = size - used;  // odd, which is HAS_TRAILER, if the tile has one
  }
  free(scratch);
  return size;
}

static void rebuild(const Tkv2Work* work, const ProfileRows* from, const Tkv2Job* job,
                    const Place* place, uint32_t* status) {
  char* addresses[GROUP];
  for (uint32_t tile = 0; tile < tiles_of(job); tile++)
    for (uint32_t t = 0; t < TKV2_BLOCK; t += GROUP)
      report(status, rebuild_rows(work, from, job, tile, t, place, addresses));
}
#endif

static void decode(const Tkv2Work* work, const Tkv2Job* job, const Place* place, uint32_t* status) {
  char* addresses[GROUP];
  uint16_t buffer[READER_BYTES / 2];
  for (uint32_t tile = 0; tile < tiles_of(job); tile++)
    report(status, decode_tile(work, work->family, job, tile, place, addresses, (uint8_t*)buffer));
}

#include "mixing_paths.h"

const Tkv2Path PATH = {measure, encode, decode, rebuild, mix};
