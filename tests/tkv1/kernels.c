// The C twins of the kernels in gpu/tkv1/, which run the same headers a thread at a time. The tests
// put them in the kernels' place. PLACES is defined as for those.
#include <stdlib.h>

#include "tkv1/lane.h"
#include "tkv1/lane_encoder.h"
#include "tkv1/measure.h"
#include "tkv1/pack.h"

// This one takes the arguments of `tkv1_decode_lanes` in native/api.h.
int tkv1_decode(int path, const Tkv1Tables* tables, int64_t first, int64_t end, const Place* places,
                SlotMap slots, int decode_only, uint32_t* status) {
  uint32_t state[TKV1_MAX_HOT_WORDS], scratch[TKV1_CLASSES * TKV1_CLASS_WORDS];
  for (int64_t index = first; index < end; index++) {
    const Place* place = places + tables->entries[tables->sides[index].entry].place;
    const Outcome outcome = decode_lane(tables, index, place, slots, decode_only, state, scratch);
    status[0] |= outcome.faults, status[1] += outcome.digest;
  }
  return 0;
}

typedef struct {
  uint32_t blocks, threads, shared_bytes;
} Grid;

void tkv1_measure(const Grid* grid, const Tkv1MeasureLaunch* launch, const Place* places) {
  for (uint32_t block = 0; block < grid->blocks; block++) {
    const uint32_t index = block / launch->blocks_per_array, place = index - launch->first_place;
    for (uint32_t thread = 0; place < PLACES && thread < grid->threads; thread++)
      measure_pair(launch, launch->sources.arrays + index, places + place,
                   block % launch->blocks_per_array * grid->threads + thread);
  }
}

// A lane's words must end before those of the next warp begin.
void tkv1_encode(const Grid* grid, const Tkv1EncodeLaunch* launch, const Place* places) {
  enum { MAX_WORDS = 2048, UNTOUCHED = 0x5a };
  const uint32_t members = grid->threads / 32;
  for (uint32_t index = 0; index < grid->blocks * members; index++) {
    const Tkv1EncodingWarp* warp = launch->warps + index;
    const uint32_t place = launch->jobs[warp->job].array - launch->first_place;
    const int is_last = index % members == members - 1 || !warp[1].count;
    const uint32_t words =
        ((is_last ? grid->shared_bytes / 4 : warp[1].shared) - warp->shared) / 32;
    for (uint32_t member = 0; place < PLACES && member < warp->count; member++) {
      uint32_t state[MAX_WORDS];
      memset(state, UNTOUCHED, sizeof state);
      const Tkv1JobTally own =
          encode_lane(launch, warp->job, warp->first + member, places + place, state);
      Tkv1JobTally* tally = launch->tallies + warp->job;
      tally->squared_error += own.squared_error;
      tally->max_length = MAX(tally->max_length, own.max_length);
      for (uint32_t i = words; i < MAX_WORDS; i++)
        if (state[i] != UNTOUCHED * 0x01010101u) abort();
    }
  }
}

void tkv1_pack(const Grid* grid, const Tkv1EncodeLaunch* launch) {
  for (uint32_t i = 0; i < MIN(grid->blocks * grid->threads / 32, launch->substream_count); i++)
    for (uint32_t thread = 0; thread < 32; thread++) pack_substream(launch, i, thread, 32);
}

void tkv1_small_rows(const Grid* grid, const Tkv1SmallRowsLaunch* launch, const Place* places) {
  for (uint64_t row = 0; row < MIN(grid->blocks * grid->threads / 32, launch->small.count); row++) {
    const SmallRow* small = launch->small.rows + row;
    const uint32_t place = small->place - launch->first_place;
    for (uint32_t thread = 0; place < PLACES && thread < 32; thread++)
      read_small_row(small, places + place, launch->slots, launch->multiples, thread, 32);
  }
}

// Applies moves to a range encoder, and gives the length of the substream that it writes to `out`.
uint32_t encode_moves(const Move* moves, uint32_t count, uint8_t* out) {
  uint32_t words[64];
  RangeEncoder encoder = open_encoder(words, 64);
  for (uint32_t i = 0; i < count; i++) apply_move(&encoder, moves[i]);
  const uint32_t length = close_encoder(&encoder);
  for (uint32_t i = 0; i < length; i++) out[i] = coded_byte(words, i);
  return length;
}
