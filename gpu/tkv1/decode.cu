// Decodes a TKV1 batch, one thread to a lane. In TKV1 a lane is a substream: a few channels of one
// head over one block of tokens, with a range decoder of its own. tkv1/lane.h has the work, and
// tkv1/tables.h the layout. tests/tkv1/kernels.c has its C twin.
//
// Shared memory limits how many lanes run at once, so the host (kvcodec/tkv1/layout.py) gives each
// warp just as much as its lanes need. It also puts lanes with the same channels into one warp:
// their residuals are of like size, so the threads loop about equally often. Warps never
// communicate.
#include "common/places.cuh"
#include "tkv1/lane.h"
#include "tkv1/shared.cuh"

extern "C" __global__ void __launch_bounds__(384, 1)
    tkv1_decode(const __grid_constant__ Tkv1Launch launch, const __grid_constant__ Places places) {
  const Tkv1Warp warp = launch.warps[(blockIdx.x * blockDim.x + threadIdx.x) / 32];
  uint32_t* state = own_shared_words(warp.shared);
  const uint32_t member = threadIdx.x % 32;
  if (member >= warp.count) return;
  const uint32_t index = launch.order[warp.first + member];
  const Tkv1LaneSide* side = launch.tables.sides + index;
  const uint32_t place = launch.tables.entries[side->entry].place - launch.first_place;
  if (place >= PLACES) return;  // another launch has this destination

  uint32_t* scratch =
      launch.scratch + join_words(side->scratch, launch.tables.lanes[index].scratch);
  const Outcome outcome = decode_lane(&launch.tables, index, places.at + place, launch.slots,
                                      launch.decode_only, state, scratch);
  if (outcome.faults) atomicOr(launch.status, outcome.faults);
  if (outcome.digest) atomicAdd(launch.status + 1, outcome.digest);
}
