// TKV2's encoder, as four kernels that run in order on one stream:
//
//   tkv2_measure    a warp to a tile             rows -> moments and row sizes (tkv2/measure.h)
//   tkv2_tabulate   a thread block to an array   moments -> the table piece (tkv2/tabulate.h)
//   tkv2_encode     a warp to a tile             rows -> words in `scratch` (tkv2/encode_tile.h)
//   tkv2_pack       a thread block to a piece    tiles -> pieces and checksums (tkv2/pack.cuh)
//
// All but the first start early (common/early_start.cuh). tkv2/jobs.h describes the buffers. The
// launch bounds allow 64 registers a thread. The CPU twins, which write the same bytes, are in
// native/tkv2_paths.h and native/tkv2.c.
#include "common/cta.cuh"
#include "common/early_start.cuh"
#include "tkv2/launch.cuh"

#include "tkv2/encode_tile.h"
#include "tkv2/measure.h"
#include "tkv2/tabulate.h"

#include "tkv2/pack.cuh"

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

// The launch's jobs start with the first array's.
KERNEL(tkv2_tabulate, 1024) {
  await_previous_kernel();
  const Tkv2Job* job = last_job(launch, [](const Tkv2Job& job) {
    return job.summary + (job.tokens != 0) <= blockIdx.x;  // An array's table is its first job.
  });
  const uint32_t place = job->place - launch.first_place;
  if (place >= PLACES) return;
  tabulate(&launch.work, job, places.at[place].gain);
  const Tkv2Summary* summary = launch.work.summaries + job->summary;  // Thread 0 wrote it.
  if (threadIdx.x == 0 && bits_of(summary->peak) >= F32_INFINITY) launch.status[1] = 1;
}

// Orders a launch's tiles as those of every other array, and then those of the arrays between.
// Undoing RoPE makes keys slower than values. A launch has only about one tile for each warp, so in
// their own order, some SMs would get keys alone. If arrays differ in size, any order does as well.
INLINE uint32_t keys_before_values(const Tkv2Launch& launch, uint32_t index) {
  const uint32_t each = launch.array_tiles;
  const uint32_t half = (launch.end_tile - launch.first_tile) / each / 2 * each;
  if (index >= 2 * half) return index;
  const uint32_t is_second = index >= half, rest = index - is_second * half;
  return (2 * (rest / each) + is_second) * each + rest % each;
}

// A warp writes its tile at the end of the tile's room in `scratch`.
// The launcher gives dynamic shared memory for the family's entries, then WRITER_BYTES for each
// warp, then GROUP row addresses for each warp.
KERNEL(tkv2_encode, 1024, 1) {
  extern __shared__ __align__(16) uint32_t shared[];
  const uint32_t warp = warp_in_block();
  copy_to_shared(shared, launch.work.family, FAMILY_ENTRY_WORDS);
  await_previous_kernel();
  const Family family = family_at(shared, launch.work.setting.lossless);
  uint8_t* buffers = (uint8_t*)(shared + FAMILY_ENTRY_WORDS);
  char** addresses = (char**)(buffers + blockDim.x / 32 * WRITER_BYTES) + warp * GROUP;
  EACH_TILE(dealt, launch) {
    const uint32_t index = keys_before_values(launch, dealt - launch.first_tile);
    const uint32_t tile = launch.first_tile + index;
    Tkv2Job job = *job_of(launch, tile);
    const uint32_t place = job.place - launch.first_place;
    if (place >= PLACES) continue;
    job.table_bytes = launch.work.summaries[job.summary].table_bytes;
    const uint32_t size =
        encode_tile(&launch.work, family, &job, tile - job.first_tile, places.at + place, addresses,
                    buffers + warp * WRITER_BYTES, launch.scratch + (uint64_t)index * launch.room,
                    launch.room, 0);
    ONE_LANE launch.tile_bytes[index] = size;
  }
}

// A thread block takes a job.
extern "C" __global__ void __launch_bounds__(XXH3_THREADS)
    tkv2_pack(const __grid_constant__ Tkv2Launch launch) {
  await_previous_kernel();
  pack_piece(launch, blockIdx.x);
}
