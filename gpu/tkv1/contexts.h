// Where the lane decoder and the lane encoder keep a lane's models.
//
// A lane has up to 7,056 models, but small residuals use only the first few of each context. Those
// are "hot": they live in shared memory on the GPU, with HOT_STRIDE words between neighbours so
// that each thread of a warp keeps to its own bank. Tkv1Hot gives their layout. The others are
// "cold": they live in the lane's scratch, and a context gets its priors there when it first needs
// them.
#pragma once
#include "tkv1/tables.h"

#ifdef __CUDACC__
#define HOT_STRIDE 32
#else
#define HOT_STRIDE 1
#endif

#define STARTED_WORDS ((3 * TKV1_CLASSES + 31) / 32)

typedef struct {
  uint32_t* models;
  const uint32_t* prior;
  uint32_t* started;  // STARTED_WORDS, with a bit for each context
} ColdModels;

// Finds a context's cold models, and copies its priors there if this is their first use.
INLINE uint32_t* cold_context(ColdModels cold, const Tkv1Chan* chan, uint32_t activity) {
  const uint32_t context = 3 * chan->dense + activity;
  uint32_t* models = cold.models + context * TKV1_CONTEXT_WORDS;
  if (!(cold.started[context / 32] >> context % 32 & 1)) {
    cold.started[context / 32] |= 1u << context % 32;
    const uint32_t* prior = cold.prior + (3 * chan->cls + activity) * TKV1_CONTEXT_WORDS;
    for (int group = 0; group < TKV1_CONTEXT_WORDS; group += 7) {
      uint32_t words[7];  // a seventh of a context, loaded at once so that the loads overlap
      UNROLL for (int i = 0; i < 7; i++) words[i] = prior[group + i];
      UNROLL for (int i = 0; i < 7; i++) models[group + i] = words[i];
    }
  }
  return models;
}

INLINE void start_hot_models(uint32_t* hot, const uint32_t* prior, const Tkv1Chan* chans,
                             const Tkv1Hot* layout, uint32_t width) {
  for (uint32_t c = 0, classes = 0; c < width; c++) {
    if (chans[c].dense != classes) continue;  // not this class's first channel
    classes++;
    uint32_t* model = hot + layout[c].offset * HOT_STRIDE;
    for (uint32_t activity = 0; activity < 3; activity++) {
      const uint32_t* context = prior + (3 * chans[c].cls + activity) * TKV1_CONTEXT_WORDS;
      for (uint32_t level = 0; level < layout[c].depth; level++, model += 2 * HOT_STRIDE) {
        model[0] = context[level ? 1 + TKV1_LEVELS + level : 0];
        model[HOT_STRIDE] = context[1 + level];
      }
    }
  }
}

INLINE uint32_t* hot_context(uint32_t* hot, Tkv1Hot layout, uint32_t activity) {
  return hot + (layout.offset + 2 * layout.depth * activity) * HOT_STRIDE;
}

INLINE uint32_t* hot_unary(uint32_t* context, uint32_t level) {
  return context + (2 * level + 1) * HOT_STRIDE;
}

INLINE uint32_t* hot_mant(uint32_t* context, uint32_t level) {
  return context + 2 * level * HOT_STRIDE;
}

// Loads both fields at once, which a compiler would not, since it takes them for less aligned.
INLINE Tkv1Hot load_layout(const Tkv1Hot* layout) {
  const uint32_t word = *(const uint32_t*)layout;
  const Tkv1Hot loaded = {(uint16_t)word, (uint16_t)(word >> 16)};
  return loaded;
}
