// The kernels that encode mixed blocks. Each one's header has its contract, and
// kvcodec/mixing/encoding.py has their order. The CPU twins are in native/mixing_paths.h.
#include "common/cta.cuh"
#include "mixing/launch.cuh"
#include "common/xxh3.cuh"

#include "mixing/encode_tile.h"
#include "mixing/find_basis.h"
#include "mixing/quantise.h"
#include "mixing/rows.h"
#include "mixing/write_notes.h"

KERNEL(mix_gather, 32 * WARPS, 3) {
  __shared__ char* addresses[WARPS][GROUP];
  EACH_TASK(number, launch) {
    const Task task = task_of(&launch, number);
    gather_features(&task, addresses[warp_in_block()]);
  }
}

// A thread block takes a task. The launcher gives a BasisScratch of dynamic shared memory.
KERNEL(mix_find_basis, 1024) {
  extern __shared__ __align__(16) uint32_t shared[];
  const Task task = task_of(&launch, blockIdx.x);
  find_basis(&task, (BasisScratch*)shared);
}

KERNEL(mix_quantise, 32 * WARPS, 2) {
  __shared__ QuantiseScratch scratches[WARPS];
  EACH_TASK(number, launch) {
    const Task task = task_of(&launch, number);
    quantise_tile(&task, scratches + warp_in_block());
  }
}

KERNEL(mix_encode_tiles, 32 * WARPS, 4) {
  __shared__ __align__(16) uint32_t family[FAMILY_ENTRY_WORDS];
  __shared__ uint8_t row_classes[WARPS][MIX_BLOCK];
  __shared__ __align__(8) uint8_t buffers[WARPS][WRITER_BYTES];
  copy_to_shared(family, launch.work.family, FAMILY_ENTRY_WORDS);
  EACH_TASK(number, launch) {
    const Task task = task_of(&launch, number);
    encode_mixed_tile(&task, family_at(family), launch.scratch + (uint64_t)number * launch.room,
                      row_classes[warp_in_block()], buffers[warp_in_block()]);
  }
}

KERNEL(mix_write_notes, 32 * WARPS) {
  EACH_TASK(number, launch) {
    const Task task = task_of(&launch, number);
    write_notes(&task);
  }
}

// A thread block takes a task.
KERNEL(mix_pack, XXH3_THREADS) {
  if (*launch.heap_used > launch.heap_words) return;
  const Task task = task_of(&launch, blockIdx.x);
  double before = 0;  // the words of earlier pieces, which a double counts exactly
  EACH_OF(part, part_number(&task) - 1) before += padded(launch.parts[part].bytes) / 8;
  uint64_t* piece = launch.packed + (uint64_t)cta_sum(before);
  const uint32_t words = pack_piece(&task, piece);
  const uint64_t checksum = xxh3(piece, words);
  if (threadIdx.x == 0)
    launch.index[2 * blockIdx.x] = 8ull * words, launch.index[2 * blockIdx.x + 1] = checksum;
}
