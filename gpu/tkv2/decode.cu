// Decodes TKV2's interleaved rANS straight into the destination's rows.
//
// A warp takes one tile at a time, and each thread is one lane with one rANS state. Warps do not
// communicate once the frequency tables are loaded. tkv2/decode_tile.h has the work, and says what
// the host must have checked. The CPU twin is in native/tkv2_paths.h.
//
// The launcher gives dynamic shared memory for the family's cells, then READER_BYTES of rANS words
// for each warp, then GROUP row addresses for each warp. The launch bounds allow 64 registers a
// thread, and the kernel is at that limit.
#include "tkv2/launch.cuh"

#include "tkv2/decode_tile.h"

extern "C" __global__ void __launch_bounds__(1024, 1)
    tkv2_decode(const __grid_constant__ Tkv2Launch launch, const __grid_constant__ Places places) {
  extern __shared__ __align__(16) uint32_t shared[];
  const uint32_t family_words = (TKV2_TABLES + 1) * TKV2_CELLS, warp = warp_in_block();
  copy_to_shared(shared, launch.work.family, family_words);
  uint8_t* windows = (uint8_t*)(shared + family_words);
  char** addresses = (char**)(windows + blockDim.x / 32 * READER_BYTES) + warp * GROUP;

  EACH_TILE(tile, launch) {
    const Tkv2Job* job = job_of(launch, tile);
    const uint32_t place = job->place - launch.first_place;
    if (place >= PLACES) continue;  // another launch has this destination
    const Outcome outcome =
        decode_tile(&launch.work, family_at(shared), job, tile - job->first_tile, places.at + place,
                    addresses, windows + warp * READER_BYTES);
    report(launch, outcome);
  }
}
