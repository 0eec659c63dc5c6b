// Stores the small rows that a container carries (common/small_rows.h), a warp to a row.
//
// Thread i of a warp stores channels i, i + 32 and so on. The kernel must run after the decoder
// whose output it replaces. The CPU twin is native/small_rows.c.
#include "common/places.cuh"
#include "common/small_rows.h"

extern "C" __global__ void __launch_bounds__(256)
    restore_small_rows(const __grid_constant__ SmallRowsLaunch launch,
                       const __grid_constant__ Places places) {
  const uint64_t index = ((uint64_t)blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (index >= launch.small.count) return;
  const SmallRow small = launch.small.rows[index];
  const uint32_t place = small.place - launch.first_place;
  if (place >= PLACES) return;  // another launch has this destination
  const Outcome outcome =
      restore_small_row(&launch, &small, places.at + place, threadIdx.x % 32, 32);
  if (outcome.faults) atomicOr(launch.status, outcome.faults);
  const uint32_t digest = __reduce_add_sync(0xffffffff, outcome.digest);
  if (digest && threadIdx.x % 32 == 0) atomicAdd(launch.status + 1, digest);
}
