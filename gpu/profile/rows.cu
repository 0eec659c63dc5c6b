// Stores the rows that a profile's matrix products made. profile/rows.h has the contract.
//
// A thread block takes one tile, and each of its eight warps takes 32 of the tile's tokens. Shared
// memory holds the address of each token's row. The CPU twin is in native/tkv2_paths.h.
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
