// The kernels that decode mixed blocks. Each one's header has its contract, and
// kvcodec/mixing/decoding.py has their order. The CPU twins are in native/mixing_paths.h.
#include "mixing/launch.cuh"

#include "mixing/decode_tile.h"
#include "mixing/rows.h"

// The launcher gives dynamic shared memory for the family's cells, then READER_BYTES of rANS words
// for each warp, then MIX_BLOCK classes for each warp.
KERNEL(mix_decode_tiles, 1024, 1) {
  extern __shared__ __align__(16) uint32_t shared[];
  const uint32_t family_words = (TKV2_TABLES + 1) * TKV2_CELLS, warp = warp_in_block();
  copy_to_shared(shared, launch.work.family, family_words);
  uint8_t* rings = (uint8_t*)(shared + family_words);
  uint8_t* row_classes = rings + blockDim.x / 32 * READER_BYTES + warp * MIX_BLOCK;
  EACH_TASK(number, launch) {
    const Task task = task_of(&launch, number);
    const uint32_t faults =
        decode_mixed_tile(&task, {shared, nullptr}, row_classes, rings + warp * READER_BYTES);
    if (faults) atomicOr(launch.status, faults);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 3)
    mix_store(const __grid_constant__ MixLaunch launch, const __grid_constant__ Places places) {
  __shared__ char* addresses[WARPS][GROUP];
  EACH_TASK(number, launch) {
    const Task task = task_of(&launch, number);
    Share share;
    find_share(&share, &task);
    if (!share.array) continue;
    const uint32_t place = share.array->place - launch.first_place;
    if (place >= PLACES) continue;  // another launch has this destination
    const Outcome outcome = store_features(&task, &share, places.at + place,
                                           addresses[warp_in_block()]);
    if (outcome.faults) atomicOr(launch.status, outcome.faults);
    if (launch.work.decode_only) {
      const uint32_t digest = reduce_add(outcome.digest);
      ONE_LANE atomicAdd(launch.status + 1, digest);
    }
  }
}
