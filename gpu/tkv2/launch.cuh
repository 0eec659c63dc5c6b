// What TKV2's kernels share: dealing tiles out to warps, finding a tile's job, and reporting.
//
// The grid is persistent: each warp takes one tile after another, until none are left. An SM gets
// one thread block. Of several, it would favour the oldest, and leave the youngest to finish alone,
// with too few warps to hide their waits. All threads of a warp make each call together.
#pragma once
#include "common/places.cuh"
#include "common/warp.cuh"

#include "tkv2/tile.h"

INLINE uint32_t warp_in_block() { return same_in_all_lanes(threadIdx.x / 32); }

// Gives the thread block's tile `number`, which may lie beyond the launch's. Tiles are dealt out in
// sets of neighbours, one for each of an SM's warp schedulers. Neighbours take about equally long,
// which keys and values do not, so the schedulers finish together.
INLINE uint32_t tile_at(const Tkv2Launch& launch, uint32_t number) {
  const uint32_t set = number / TKV2_TILE_SET * gridDim.x + blockIdx.x;
  return launch.first_tile + set * TKV2_TILE_SET + number % TKV2_TILE_SET;
}

// Gives the thread block's next tile that no warp has taken yet.
INLINE uint32_t take_tile(const Tkv2Launch& launch, uint32_t* taken) {
  uint32_t number = 0;
  ONE_LANE number = atomicAdd(taken, 1);
  return tile_at(launch, same_in_all_lanes(number));
}

// All of the thread block must come here, once.
#define EACH_TILE(tile, launch)                                                  \
  __shared__ uint32_t taken;                                                     \
  if (threadIdx.x == 0) taken = blockDim.x / 32;                                 \
  __syncthreads();                                                               \
  for (uint32_t tile = tile_at(launch, warp_in_block()); tile < launch.end_tile; \
       tile = take_tile(launch, &taken))

// Finds the launch's last job that `is_reached`, which its first one is. This is a 32-way search,
// with a probe to a lane.
template <typename Condition>
INLINE const Tkv2Job* last_job(const Tkv2Launch& launch, Condition is_reached) {
  uint32_t first = launch.first_job, count = launch.end_job - first;
  while (count > 1) {
    const uint32_t stride = (count + 31) / 32, probe = FIRST_OWN_LANE * stride;
    const bool reached = probe < count && is_reached(launch.work.jobs[first + probe]);
    const uint32_t skipped = (__popc(__ballot_sync(ALL_LANES, reached)) - 1) * stride;
    first += skipped, count = min(stride, count - skipped);
  }
  return launch.work.jobs + first;
}

INLINE const Tkv2Job* job_of(const Tkv2Launch& launch, uint32_t tile) {
  return last_job(launch, [=](const Tkv2Job& job) { return job.first_tile <= tile; });
}

// The whole thread block copies, and waits. Both addresses and the size are multiples of 16 bytes.
INLINE void copy_to_shared(uint32_t* shared, const uint32_t* source, uint32_t words) {
  for (uint32_t i = threadIdx.x; i < words / 4; i += blockDim.x)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared + 4 * i)),
                 "l"(source + 4 * i));
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Adds a warp's outcome to the launch's `status`.
INLINE void report(const Tkv2Launch& launch, Outcome outcome) {
  if (outcome.faults) atomicOr(launch.status, outcome.faults);
  if (launch.work.decode_only) {
    const uint32_t digest = reduce_add(outcome.digest);
    ONE_LANE atomicAdd(launch.status + 1, digest);
  }
}
