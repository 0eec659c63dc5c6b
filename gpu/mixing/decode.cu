// The kernels that decode mixed blocks. Each one's header has its contract, and
// kvcodec/mixing/decoding.py has their order. The CPU twins are in native/mixing_paths.h.
#include "mixing/launch.cuh"

#include "mixing/decode_tile.h"
#include "mixing/rows.h"
#include "mixing/unmix.cuh"

// Numbers the tasks from the last layer back, then by unit, and then by block. So the bases' units
// that have no tile come last, and no tile waits for a warp on their account.
INLINE Task tile_task_of(const MixLaunch& launch, uint32_t number) {
  const uint32_t block = number % launch.block_count, tile = number / launch.block_count;
  const MixLayer* layer = launch.layers + (launch.layer_count - 1 - tile / launch.units);
  return {&launch, launch.blocks + block, layer, block, tile % launch.units};
}

// The launcher gives dynamic shared memory for the family's cells, then READER_BYTES of rANS words
// for each warp, then MIX_BLOCK classes for each warp.
KERNEL(mix_decode_tiles, 1024, 1) {
  extern __shared__ __align__(16) uint32_t shared[];
  const uint32_t family_words = (TKV2_TABLES + 1) * TKV2_CELLS, warp = warp_in_block();
  copy_to_shared(shared, launch.work.family, family_words);
  uint8_t* windows = (uint8_t*)(shared + family_words);
  uint8_t* row_classes = windows + blockDim.x / 32 * READER_BYTES + warp * MIX_BLOCK;
  EACH_TASK(number, launch) {
    const Task task = tile_task_of(launch, number);
    const uint32_t faults =
        decode_mixed_tile(&task, family_at(shared), row_classes, windows + warp * READER_BYTES);
    if (faults) atomicOr(launch.status, faults);
  }
}

// Gives the number of a share's Place in this launch; or PLACES or more if it has no work for it.
INLINE uint32_t destination_of(const MixLaunch& launch, const Share* share) {
  return share->array ? share->array->place - launch.first_place : PLACES;
}

INLINE void report(const MixLaunch& launch, Outcome outcome) {
  if (outcome.faults) atomicOr(launch.status, outcome.faults);
  if (launch.work.decode_only) {
    const uint32_t digest = reduce_add(outcome.digest);
    ONE_LANE atomicAdd(launch.status + 1, digest);
  }
}

#define STORING_KERNEL(name, blocks)                               \
  extern "C" __global__ void __launch_bounds__(32 * WARPS, blocks) \
      name(const __grid_constant__ MixLaunch launch, const __grid_constant__ Places places)

STORING_KERNEL(mix_store, 3) {
  __shared__ char* addresses[WARPS][GROUP];
  EACH_TASK(number, launch) {
    const Task task = task_of(&launch, number);
    Share share;
    Tkv2Job job;
    find_share(&share, &job, &task);
    const uint32_t place = destination_of(launch, &share);
    if (place >= PLACES) continue;
    Storer storer;
    open_storer(&storer, &task, &share, features_of(&task, &share), launch.source.stride,
                places.at + place, addresses[warp_in_block()]);
    report(launch, store_features(false, &task, &share, &storer));
  }
}

// Starts to fetch the small things that storing a strip reads. Otherwise each would be asked for
// only after the one before it, and would queue up behind the tile.
INLINE void prefetch_for_storing(const Task* task, const Share* share, const Place* place) {
  const MixLaunch* launch = task->launch;
  const MixBlock* block = task->block;
  const SlotMap slots = launch->work.slots;
  const MixPiece piece = piece_of(task);
  const uint32_t token = threadIdx.x, lane = FIRST_OWN_LANE;
  if (4 * lane < piece.bytes) prefetch(launch->work.bytes + piece.at + 4 * lane);
  prefetch(launch->weights + task->block_number * MIX_BLOCK + token);
  if (slots.data && token >= block->t0 && token < block->t1)
    prefetch((const char*)slots.data + slots.width * ((int64_t)block->row + place->shift + token));
  if (launch->mean && lane < share->tile.lanes)
    prefetch(launch->mean + share->array->feature + 4 * (share->first_lane + lane));
}

// Does the same from rows that are still mixed, with the factors in `target`.
//
// Blocks have 256 rows, and tasks 32 tokens, so that a thread block takes a strip of lanes whole.
// Every array's `dim` must be a power of two from 8 to 128: then such a strip is consecutive
// features, aligned to 16 bytes. The launcher gives a SharedTile of dynamic shared memory.
STORING_KERNEL(mix_unmix_and_store, 2) {
  extern __shared__ __align__(16) uint32_t shared[];
  __shared__ char* addresses[WARPS][GROUP];
  SharedTile* tile = (SharedTile*)shared;
  const Task task = task_of(&launch, blockIdx.x * WARPS + warp_in_block());
  Share share;
  Tkv2Job job;
  find_share(&share, &job, &task);
  const uint32_t place = destination_of(launch, &share);
  if (place >= PLACES) return;
  const uint32_t column = 4 * share.first_lane;
  prefetch_for_storing(&task, &share, places.at + place);
  fetch_tile(tile, features_of(&task, &share) + column, launch.source.stride, 4 * share.tile.lanes);
  Storer storer;
  open_storer(&storer, &task, &share, *tile->x - column, TILE_STRIDE, places.at + place,
              addresses[warp_in_block()]);
  unmix_tile(tile, factors_in(launch.target, task.block_number));
  report(launch, store_features(true, &task, &share, &storer));
}
