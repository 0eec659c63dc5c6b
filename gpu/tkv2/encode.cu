// TKV2's encoder, as four kernels that run in order on one stream:
//
//   tkv2_measure    a warp to a tile             rows -> moments and row sizes (tkv2/measure.h)
//   tkv2_tabulate   a thread block to an array   moments -> the table piece (tkv2/tabulate.h)
//   tkv2_encode     a warp to a tile             rows -> rANS words in `scratch` (tkv2/encode.h)
//   tkv2_pack       a thread block to a piece    tiles -> pieces and their checksums
//
// tkv2/jobs.h describes the buffers. The launch bounds allow 64 registers a thread. The CPU twins,
// which write the same bytes, are in native/tkv2_paths.h and native/tkv2.c.
#include "common/cta.cuh"
#include "tkv2/launch.cuh"
#include "common/xxh3.cuh"

#include "tkv2/encode.h"
#include "tkv2/measure.h"
#include "tkv2/tabulate.h"

#define WARPS 8  // in a thread block of tkv2_measure or tkv2_encode
#define KERNEL(name, ...)                                   \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) \
      name(const __grid_constant__ Tkv2Launch launch, const __grid_constant__ Places places)

KERNEL(tkv2_measure, 32 * WARPS, 4) {
  __shared__ MeasureScratch scratches[WARPS];
  EACH_TILE(tile, launch) {
    const Tkv2Job* job = job_of(launch, tile);
    const uint32_t place = job->place - launch.first_place;
    if (place >= PLACES) continue;  // another launch has this source
    const uint32_t faults = measure_tile(&launch.work, job, tile - job->first_tile,
                                         places.at + place, scratches + warp_in_block());
    if (faults) atomicOr(launch.status, faults);
  }
}

// Each job gets a thread block, but only the jobs for table pieces have work.
KERNEL(tkv2_tabulate, 1024) {
  const Tkv2Job* job = launch.work.jobs + launch.first_job + blockIdx.x;
  const uint32_t place = job->place - launch.first_place;
  if (!job->tokens && place < PLACES) tabulate(&launch.work, job, places.at[place].gain);
}

// A warp writes its tile at the end of the tile's room in `scratch`.
KERNEL(tkv2_encode, 32 * WARPS, 4) {
  // The symbols' entries are followed by a 64-bit reciprocal for each frequency from 0 to
  // TKV2_CELLS, and one more, which makes the size a multiple of 16 bytes.
  constexpr uint32_t ENTRIES = (TKV2_TABLES + 1) * SYMBOLS, WORDS = ENTRIES + 2 * (TKV2_CELLS + 2);
  __shared__ __align__(16) uint32_t family[WORDS];
  __shared__ char* addresses[WARPS][GROUP];
  __shared__ uint64_t queues[WARPS][QUEUE_BYTES / 8];
  copy_to_shared(family, launch.work.family, WORDS);
  EACH_TILE(tile, launch) {
    Tkv2Job job = *job_of(launch, tile);
    const uint32_t place = job.place - launch.first_place, index = tile - launch.first_tile;
    if (place >= PLACES) continue;
    job.table_bytes = launch.work.summaries[job.summary].table_bytes;
    const uint32_t size = encode_tile(&launch.work, {family, (const uint2*)(family + ENTRIES)},
                                      &job, tile - job.first_tile, places.at + place,
                                      addresses[warp_in_block()], queues[warp_in_block()],
                                      launch.scratch + (uint64_t)index * launch.room, launch.room);
    ONE_LANE launch.tile_bytes[index] = size;
  }
}

// Gives the size of what precedes a piece's tiles: their directory, or all of a table piece.
INLINE uint32_t front_bytes(const Tkv2Work& work, const Tkv2Job* job) {
  return job->tokens ? padded(4 * tiles_of(job)) : work.summaries[job->summary].table_bytes;
}

// A thread block puts one job's piece together in `packed`, and fills in its entry of `index`.
// The size is left at 0 if a tile did not fit its room.
extern "C" __global__ void __launch_bounds__(XXH3_THREADS)
    tkv2_pack(const __grid_constant__ Tkv2Launch launch) {
  const Tkv2Job *jobs = launch.work.jobs + launch.first_job, *job = jobs + blockIdx.x;
  const uint32_t first_tile = job->first_tile - launch.first_tile, tiles = tiles_of(job);
  const uint32_t* sizes = launch.tile_bytes + first_tile;
  double before = 0;  // the bytes of earlier pieces, which a double counts exactly up to 2^53
  uint32_t overflowed = 0;
  EACH_OF(earlier, blockIdx.x) before += front_bytes(launch.work, jobs + earlier);
  EACH_OF(tile, first_tile) before += padded(launch.tile_bytes[tile]);
  EACH_OF(tile, tiles) overflowed |= !sizes[tile];
  uint8_t* piece = launch.packed + (uint64_t)cta_sum(before);
  overflowed = cta_max(overflowed);

  uint32_t* directory = (uint32_t*)piece;
  uint64_t size = front_bytes(launch.work, job);
  if (!job->tokens)
    EACH_OF(word, size / 8)
      ((uint64_t*)piece)[word] = ((const uint64_t*)(launch.work.bytes + job->table))[word];
  if (tiles % 2) ONE_THREAD directory[tiles] = 0;         // the directory's padding
  for (uint32_t first = 0; first < tiles; first += 32) {  // a warp to a tile
    const uint32_t warp = warp_in_block(), tile = first + warp, lane = FIRST_OWN_LANE;
    const uint32_t room = first + lane < tiles ? padded(sizes[first + lane]) : 0;
    const uint64_t at = size + reduce_add(lane < warp ? room : 0);
    size += reduce_add(room);
    if (tile >= tiles) continue;
    const uint32_t words = padded(sizes[tile]) / 8;
    const uint64_t* source =
        (const uint64_t*)(launch.scratch + (uint64_t)(first_tile + tile + 1) * launch.room) - words;
    uint64_t* target = (uint64_t*)(piece + at);
    // A tile's size is HAS_TRAILER too small if it has a trailer, which sets that bit here.
    ONE_LANE directory[tile] = at + 8 * words - sizes[tile];
    for (uint32_t word = lane; word < words; word += 32 * 8) {
      uint64_t loaded[8];  // all at once, so that the loads overlap
      UNROLL for (uint32_t i = 0; i < 8; i++) loaded[i] = source[MIN(word + 32 * i, words - 1)];
      UNROLL for (uint32_t i = 0; i < 8; i++) {
        if (word + 32 * i < words) target[word + 32 * i] = loaded[i];
      }
    }
  }
  __syncthreads();
  const uint64_t checksum = overflowed ? 0 : xxh3((const uint64_t*)piece, size / 8);
  ONE_THREAD {
    launch.index[2 * blockIdx.x] = overflowed ? 0 : size;
    launch.index[2 * blockIdx.x + 1] = checksum;
  }
}
