// Decodes TKV2 tiles, a warp to a tile. The CPU twin is native/tkv2_paths.h.
//
// Shared memory holds the family's slots, then each warp's ring of words, then each warp's row
// addresses.
#include "tkv2/launch.cuh"

#include "tkv2/decode.h"

extern "C" __global__ void __launch_bounds__(1024, 1)
    tkv2_decode(const __grid_constant__ Tkv2Launch launch, const __grid_constant__ Places places) {
  extern __shared__ __align__(16) uint32_t shared[];
  const uint32_t family_words = (TKV2_TABLES + 1) * TKV2_CELLS, warp = warp_in_block();
  copy_to_shared(shared, launch.work.family, family_words);
  uint8_t* rings = (uint8_t*)(shared + family_words);
  char** addresses = (char**)(rings + blockDim.x / 32 * READER_BYTES) + warp * GROUP;

  EACH_TILE(tile, launch) {
    const Tkv2Job* job = job_of(launch, tile);
    const uint32_t place = job->place - launch.first_place;
    if (place >= PLACES) continue;  // another launch has this destination
    const Outcome outcome =
        decode_tile(&launch.work, {shared, nullptr}, job, tile - job->first_tile, places.at + place,
                    addresses, rings + warp * READER_BYTES);
    report(launch, outcome);
  }
}
