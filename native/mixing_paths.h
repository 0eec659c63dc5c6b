// The stages of mixing on the CPU: the twins of the kernels in gpu/mixing/, which call the same
// headers. tkv2_paths.h includes this file, so it is compiled once for each instruction set.
#pragma once
#include "mixing/decode_tile.h"
#include "mixing/rows.h"
#include "mixing_products.h"

// Each stage is a function of its own, or the compiler would take long over one that has them all.
#define STAGE static __attribute__((noinline)) void

#ifndef ONLY_DECODERS
#include "mixing/encode_tile.h"
#include "mixing/find_basis.h"
#include "mixing/quantise.h"
#include "mixing/write_notes.h"

STAGE run_gather(const Task* task) {
  char* addresses[GROUP];
  gather_features(task, addresses);
}

STAGE run_find_basis(const Task* task, void* room) { find_basis(task, room); }

STAGE run_quantise(const Task* task) {
  QuantiseScratch scratch;
  quantise_tile(task, &scratch);
}

STAGE run_encode_tile(const Task* task, void* room) {
  uint8_t row_classes[MIX_BLOCK];
  encode_mixed_tile(task, task->launch->work.family, room, row_classes, 0);
}

STAGE run_write_notes(const Task* task) { write_notes(task); }
STAGE run_gram(const Task* task) { add_to_gram(task); }

static int encode_mixed(int stage, const MixLaunch* launch, uint32_t first, uint32_t end) {
  void* room = malloc(MAX(sizeof(BasisScratch), launch->room));
  if (!room) return NO_MEMORY;
  uint64_t* piece = launch->packed;
  for (uint32_t number = first; number < end; number++) {
    const Task task = task_of(launch, number);
    if (stage == MIX_GATHER) run_gather(&task);
    if (stage == MIX_GRAM) run_gram(&task);
    if (stage == MIX_FIND_BASIS) run_find_basis(&task, room);
    if (stage == MIX_QUANTISE) run_quantise(&task);
    if (stage == MIX_ENCODE_TILES) run_encode_tile(&task, room);
    if (stage == MIX_WRITE_NOTES) run_write_notes(&task);
    if (stage == MIX_PACK && *launch->heap_used <= launch->heap_words) {
      if (number == first) piece += words_in(launch->parts, part_number(&task) - 1);
      const uint64_t words = pack_piece(&task, piece);
      launch->index[2 * number] = 8 * words, piece += words;
    }
  }
  free(room);
  return DONE;
}
#else
#define encode_mixed(...) DONE
#endif

#if defined(ONLY_DECODERS) && defined(__x86_64__) && WIDTH != 8  // The fuzzer takes one path.
#define mix 0
#else
STAGE run_decode_tile(const Task* task, uint32_t* status) {
  uint8_t row_classes[MIX_BLOCK];
  uint16_t buffer[READER_BYTES / 2];
  status[0] |= decode_mixed_tile(task, task->launch->work.family, row_classes, (uint8_t*)buffer);
}

STAGE run_store(const Task* task, const Place* places, uint32_t* status) {
  char* addresses[GROUP];
  Share share;
  Tkv2Job job;
  find_share(&share, &job, task);
  if (!share.array) return;
  Storer storer;
  open_storer(&storer, task, &share, features_of(task, &share), task->launch->source.stride,
              places + share.array->place, addresses);
  report(status, store_features(1, task, &share, &storer));
}

STAGE run_build_basis(const Task* task) { build_basis(task); }
STAGE run_reflect(const Task* task) { reflect_columns(task); }

static int mix(int stage, const MixLaunch* launch, const Place* places, uint32_t first,
               uint32_t end, uint32_t* status) {
  for (uint32_t number = first; number < end; number++) {
    const Task task = task_of(launch, number);
    if (stage == MIX_DECODE_TILES)
      run_decode_tile(&task, status);
    else if (stage == MIX_BUILD_BASIS)
      run_build_basis(&task);
    else if (stage == MIX_REFLECT)
      run_reflect(&task);
    else if (stage == MIX_STORE)
      run_store(&task, places, status);
    else
      return encode_mixed(stage, launch, first, end);
  }
  return DONE;
}
#endif
