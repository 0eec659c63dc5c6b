// TKV2's encoder, as four kernels that run in order on one stream:
//
//   tkv2_measure    a warp to a tile             rows -> moments and row sizes (tkv2/measure.h)
//   tkv2_tabulate   a thread block to an array   moments -> the table piece (tkv2/tabulate.h)
//   tkv2_encode     a warp to a tile             rows -> words in `scratch` (tkv2/encode_tile.h)
//   tkv2_pack       a thread block to a piece    tiles -> pieces and their checksums
//
// tkv2/jobs.h describes the buffers. The launch bounds allow 64 registers a thread. The CPU twins,
// which write the same bytes, are in native/tkv2_paths.h and native/tkv2.c.
#include "common/cta.cuh"
#include "tkv2/launch.cuh"
#include "common/xxh3.cuh"

#include "tkv2/encode_tile.h"
#include "tkv2/measure.h"
#include "tkv2/tabulate.h"

#define KERNEL(name, ...)                                   \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) \
      name(const __grid_constant__ Tkv2Launch launch, const __grid_constant__ Places places)

// The launcher gives a MeasureScratch of dynamic shared memory for each warp.
KERNEL(tkv2_measure, 1024, 1) {
  static_assert(sizeof(MeasureScratch) == TKV2_MEASURE_BYTES);
  extern __shared__ MeasureScratch scratches[];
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
// The launcher gives dynamic shared memory for the family's entries, then WRITER_BYTES for each
// warp, then GROUP row addresses for each warp.
KERNEL(tkv2_encode, 1024, 1) {
  extern __shared__ __align__(16) uint32_t shared[];
  const uint32_t family_words = (TKV2_TABLES + 1) * TKV2_ENTRIES * sizeof(Entry) / 4;
  const uint32_t warp = warp_in_block();
  copy_to_shared(shared, launch.work.family, family_words);
  uint8_t* buffers = (uint8_t*)(shared + family_words);
  char** addresses = (char**)(buffers + blockDim.x / 32 * WRITER_BYTES) + warp * GROUP;
  EACH_TILE(tile, launch) {
    Tkv2Job job = *job_of(launch, tile);
    const uint32_t place = job.place - launch.first_place, index = tile - launch.first_tile;
    if (place >= PLACES) continue;
    job.table_bytes = launch.work.summaries[job.summary].table_bytes;
    const uint32_t size = encode_tile(&launch.work, family_at(shared), &job, tile - job.first_tile,
                                      places.at + place, addresses, buffers + warp * WRITER_BYTES,
                                      launch.scratch + (uint64_t)index * launch.room, launch.room);
    ONE_LANE launch.tile_bytes[index] = size;
  }
}

// Gives the size of what precedes a piece's tiles: their directory, or all of a table piece.
INLINE uint32_t front_bytes(const Tkv2Work& work, const Tkv2Job* job) {
  return job->tokens ? padded(4 * tiles_of(job)) : work.summaries[job->summary].table_bytes;
}

// A warp copies. It has many loads under way at a time, as one thread block must fill an SM's path.
INLINE void copy_words(uint64_t* target, const uint64_t* source, uint32_t words) {
  constexpr int32_t AT_ONCE = 16;
  target += FIRST_OWN_LANE, source += FIRST_OWN_LANE;
  for (int32_t left = words - FIRST_OWN_LANE; left > 0; left -= 32 * AT_ONCE) {
    uint64_t loaded[AT_ONCE];
    UNROLL for (int32_t i = 0; i < AT_ONCE; i++) loaded[i] =
        32 * i < left ? __ldcs(source + 32 * i) : 0;
    UNROLL for (int32_t i = 0; i < AT_ONCE; i++) if (32 * i < left) target[32 * i] = loaded[i];
    target += 32 * AT_ONCE, source += 32 * AT_ONCE;
  }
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
    copy_words(target, source, words);
  }
  __syncthreads();
  const uint64_t checksum = overflowed ? 0 : xxh3((const uint64_t*)piece, size / 8);
  ONE_THREAD {
    launch.index[2 * blockIdx.x] = overflowed ? 0 : size;
    launch.index[2 * blockIdx.x + 1] = checksum;
  }
}
