// TKV2's loops over jobs, compiled once for each instruction set. The includer defines PATH.
#pragma once
#include "words.h"

#include "profile/rows.h"
#include "tkv2/decode.h"
#include "tkv2/encode.h"
#include "tkv2/measure.h"

// A value is at most a symbol, an escape of 37 bits, 23 raw bits, a sink's 4 and a small row's 16.
#define MOST_TILE_BYTES (12 * 4 * LANES * TKV2_BLOCK)

#ifdef ONLY_DECODERS  // for the fuzzer, whose sanitizers make the rest slow to compile
#define measure 0
#define encode 0
#define rebuild 0
#else
static void measure(const Tkv2Work* work, const Tkv2Job* job, const Place* place) {
  MeasureSpace space;
  for (uint32_t tile = 0; tile < tiles_of(job); tile++)
    measure_tile(work, job, tile, place, &space);
}

static int64_t encode(const Tkv2Work* work, const Tkv2Job* given, const Place* place, uint8_t* out,
                      int64_t room) {
  Tkv2Job job = *given;
  job.table_bytes = work->summaries[job.place].table_bytes;
  const uint32_t tiles = tiles_of(&job);
  int64_t size = job.tokens ? padded(4 * tiles) : job.table_bytes;
  if (size > room) return NO_ROOM;
  if (!job.tokens) return memcpy(out, work->bytes + job.table, size), size;
  uint8_t* scratch = malloc(MOST_TILE_BYTES);
  if (!scratch) return NO_MEMORY;
  memset(out, 0, size);
  char* addresses[GROUP];
  for (uint32_t tile = 0; tile < tiles; tile++) {
    const uint32_t used =
        encode_tile(work, work->family, &job, tile, place, addresses, 0, scratch, MOST_TILE_BYTES);
    if (!used || size + padded(used) > room) return free(scratch), used ? NO_ROOM : DAMAGED;
    memcpy(out + size, scratch + MOST_TILE_BYTES - padded(used), padded(used));
    size += padded(used);
    ((uint32_t*)out)[tile] = size - used;
  }
  free(scratch);
  return size;
}

static void rebuild(const Tkv2Work* work, const ProfileRows* from, const Tkv2Job* job,
                    const Place* place, uint32_t* status) {
  char* addresses[GROUP];
  for (uint32_t tile = 0; tile < tiles_of(job); tile++)
    for (uint32_t t = 0; t < TKV2_BLOCK; t += GROUP) {
      const Outcome outcome = rebuild_rows(work, from, job, tile, t, place, addresses);
      status[0] |= outcome.faults;
      status[1] += outcome.digest;
    }
}
#endif

static void decode(const Tkv2Work* work, const Tkv2Job* job, const Place* place, uint32_t* status) {
  char* addresses[GROUP];
  uint16_t buffer[READER_BYTES / 2];
  for (uint32_t tile = 0; tile < tiles_of(job); tile++) {
    const Outcome outcome =
        decode_tile(work, work->family, job, tile, place, addresses, (uint8_t*)buffer);
    status[0] |= outcome.faults;
    status[1] += outcome.digest;
  }
}

const Tkv2Path PATH = {measure, encode, decode, rebuild};
