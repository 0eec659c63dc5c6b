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
  const Tkv1Chan* chans;
} ColdModels;

// Finds the cold models of channel `c`, and copies their priors there if this is their first use.
INLINE uint32_t* cold_context(ColdModels cold, uint32_t c, uint32_t activity) {
  const uint32_t context = 3 * cold.chans[c].dense + activity;
  uint32_t* models = cold.models + context * TKV1_CONTEXT_WORDS;
  if (!(cold.started[context / 32] >> context % 32 & 1)) {
    cold.started[context / 32] |= 1u << context % 32;
    const uint32_t* prior = cold.prior + (3 * cold.chans[c].cls + activity) * TKV1_CONTEXT_WORDS;
    uint32_t words[TKV1_CONTEXT_WORDS];  // loaded at once, so that the loads overlap
    UNROLL for (int i = 0; i < TKV1_CONTEXT_WORDS; i++) words[i] = prior[i];
    UNROLL for (int i = 0; i < TKV1_CONTEXT_WORDS; i++) models[i] = words[i];
  }
  return models;
}

INLINE void start_hot_models(uint32_t* hot, ColdModels cold, const Tkv1Hot* layout,
                             uint32_t width) {
  for (uint32_t c = 0, classes = 0; c < width; c++) {
    if (cold.chans[c].dense != classes) continue;  // not this class's first channel
    classes++;
    uint32_t* model = hot + layout[c].offset * HOT_STRIDE;
    for (uint32_t activity = 0; activity < 3; activity++) {
      const uint32_t* context =
          cold.prior + (3 * cold.chans[c].cls + activity) * TKV1_CONTEXT_WORDS;
      for (uint32_t level = 0; level < layout[c].depth; level++, model += 2 * HOT_STRIDE) {
        model[0] = context[level ? 1 + TKV1_LEVELS + level : 0];
        model[HOT_STRIDE] = context[1 + level];
      }
    }
  }
}

// The table is aligned, so a GPU takes a record in one load.
INLINE Tkv1Hot load_layout(const Tkv1Hot* layout) {
#ifdef __CUDA_ARCH__
  const uint4 words = __ldg((const uint4*)layout);
  return {(int32_t)words.x, words.y, words.z, words.w};
#else
  return *layout;
#endif
}

// Tells whether a lane has so many classes that they are all too shallow for the eager levels.
INLINE int is_shallow(const Tkv1Hot* layout) { return layout->depth < TKV1_EAGER_LEVELS; }

INLINE uint32_t* hot_context(uint32_t* hot, Tkv1Hot layout, uint32_t activity) {
  return hot + (layout.offset + 2 * activity * layout.depth) * HOT_STRIDE;
}

INLINE uint32_t* hot_unary(uint32_t* context, uint32_t level) {
  return context + (2 * level + 1) * HOT_STRIDE;
}

INLINE uint32_t* hot_mant(uint32_t* context, uint32_t level) {
  return context + 2 * level * HOT_STRIDE;
}

// Gives the AR(1) prediction from a channel's last integer. That of a damaged stream may wrap.
INLINE int32_t predict(Tkv1Hot channel, int32_t last) {
  return channel.mu + ((int32_t)(channel.rho * (last - channel.mu)) >> 4);
}
