// Stores the rows that a profile's products made: a block to a tile, a warp to 32 of its tokens.
#include "tkv2/launch.cuh"

#include "profile/rows.h"

extern "C" __global__ void __launch_bounds__(TKV2_BLOCK, 3)
    profile_rows(const __grid_constant__ Tkv2Launch launch,
                 const __grid_constant__ ProfileRows from, const __grid_constant__ Places places) {
  __shared__ char* addresses[TKV2_BLOCK];
  const uint32_t tile = launch.first_tile + blockIdx.x, t = GROUP * warp_in_block();
  const Tkv2Job* job = job_of(launch, tile);
  const uint32_t place = job->place - launch.first_place;
  if (place >= PLACES) return;  // another launch has this destination
  report(launch, rebuild_rows(&launch.work, &from, job, tile - job->first_tile, t,
                              places.at + place, addresses + t));
}
