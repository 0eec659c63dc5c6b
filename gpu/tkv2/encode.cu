// The four stages of TKV2's encoder. The CPU twins are in native/tkv2_paths.h and native/tkv2.c.
// A job of no tokens stands for an array's table piece, and precedes the array's other jobs.
#include "common/team.cuh"
#include "tkv2/launch.cuh"
#include "common/xxh3.cuh"

#include "tkv2/encode.h"
#include "tkv2/measure.h"
#include "tkv2/tabulate.h"

#define WARPS 8  // in a block of the first and the third stage
#define KERNEL(name, ...)                                   \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) \
      name(const __grid_constant__ Tkv2Launch launch, const __grid_constant__ Places places)

// A warp to a tile.
KERNEL(tkv2_measure, 32 * WARPS, 4) {
  __shared__ MeasureSpace spaces[WARPS];
  EACH_TILE(tile, launch) {
    const Tkv2Job* job = job_of(launch, tile);
    const uint32_t place = job->place - launch.first_place;
    if (place >= PLACES) continue;  // another launch has this source
    const uint32_t faults = measure_tile(&launch.work, job, tile - job->first_tile,
                                         places.at + place, spaces + warp_in_block());
    if (faults) atomicOr(launch.status, faults);
  }
}

// A block to a job, of which those for tables have work.
KERNEL(tkv2_tabulate, 1024) {
  const Tkv2Job* job = launch.work.jobs + launch.first_job + blockIdx.x;
  const uint32_t place = job->place - launch.first_place;
  if (!job->tokens && place < PLACES) tabulate(&launch.work, job, places.at[place].gain);
}

// A warp to a tile, which it writes at the end of the tile's room in `scratch`.
KERNEL(tkv2_encode, 32 * WARPS, 4) {
  constexpr uint32_t ENTRIES = (TKV2_TABLES + 1) * SYMBOLS, WORDS = ENTRIES + 2 * (TKV2_CELLS + 2);
  __shared__ __align__(16) uint32_t family[WORDS];
  __shared__ char* addresses[WARPS][GROUP];
  __shared__ uint64_t queues[WARPS][QUEUE_BYTES / 8];
  copy_to_shared(family, launch.work.family, WORDS);
  EACH_TILE(tile, launch) {
    Tkv2Job job = *job_of(launch, tile);
    const uint32_t place = job.place - launch.first_place, own = tile - launch.first_tile;
    if (place >= PLACES) continue;
    job.table_bytes = launch.work.summaries[job.place].table_bytes;
    const uint32_t size = encode_tile(&launch.work, {family, (const uint2*)(family + ENTRIES)},
                                      &job, tile - job.first_tile, places.at + place,
                                      addresses[warp_in_block()], queues[warp_in_block()],
                                      launch.scratch + (uint64_t)own * launch.room, launch.room);
    ONE_LANE launch.tile_bytes[own] = size;
  }
}

INLINE uint32_t front_bytes(const Tkv2Work& work,
                            const Tkv2Job* job) {  // of its piece, before any tile
  return job->tokens ? padded(4 * tiles_of(job)) : work.summaries[job->place].table_bytes;
}

// A block to a job: puts its piece together in `packed`, and fills in its entry of `index`.
// The size is left at 0 if a tile did not fit its room.
extern "C" __global__ void __launch_bounds__(XXH3_THREADS)
    tkv2_pack(const __grid_constant__ Tkv2Launch launch) {
  const Tkv2Job *jobs = launch.work.jobs + launch.first_job, *job = jobs + blockIdx.x;
  const uint32_t first_tile = job->first_tile - launch.first_tile, tiles = tiles_of(job);
  const uint32_t* sizes = launch.tile_bytes + first_tile;
  double before = 0;  // exact up to 2^53
  uint32_t overflowed = 0;
  EACH_OF(earlier, blockIdx.x) before += front_bytes(launch.work, jobs + earlier);
  EACH_OF(tile, first_tile) before += padded(launch.tile_bytes[tile]);
  EACH_OF(tile, tiles) overflowed |= !sizes[tile];
  uint8_t* piece = launch.packed + (uint64_t)team_sum(before);
  overflowed = team_most(overflowed);

  uint64_t size = front_bytes(launch.work, job);
  if (!job->tokens)
    EACH_OF(word, size / 8)
      ((uint64_t*)piece)[word] = ((const uint64_t*)(launch.work.bytes + job->table))[word];
  if (tiles % 2)
    EACH_OF(once, 1) ((uint32_t*)piece)[tiles] = 0;
  for (uint32_t first = 0; first < tiles; first += 32) {  // a warp to a tile
    const uint32_t warp = warp_in_block(), tile = first + warp, lane = FIRST_OWN_LANE;
    const uint32_t room = first + lane < tiles ? padded(sizes[first + lane]) : 0;
    const uint64_t at = size + total(lane < warp ? room : 0);
    size += total(room);
    if (tile >= tiles) continue;
    const uint32_t words = padded(sizes[tile]) / 8;
    const uint64_t* source =
        (const uint64_t*)(launch.scratch + (uint64_t)(first_tile + tile + 1) * launch.room) - words;
    uint64_t* target = (uint64_t*)(piece + at);
    ONE_LANE((uint32_t*)piece)[tile] = at + 8 * words - sizes[tile];
    for (uint32_t word = lane; word < words; word += 32 * 8) {
      uint64_t loaded[8];  // all at once, so that the loads overlap
      UNROLL for (uint32_t i = 0; i < 8; i++) loaded[i] = source[MIN(word + 32 * i, words - 1)];
      UNROLL for (uint32_t i = 0; i < 8; i++) if (word + 32 * i < words) target[word + 32 * i] =
          loaded[i];
    }
  }
  __syncthreads();
  const uint64_t checksum = overflowed ? 0 : xxh3((const uint64_t*)piece, size / 8);
  EACH_OF(once, 1)
    launch.index[2 * blockIdx.x] = overflowed ? 0 : size,
                     launch.index[2 * blockIdx.x + 1] = checksum;
}
