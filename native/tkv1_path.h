// A "path" is TKV1's vector coder as compiled for one instruction set. It codes a "bundle" of lanes
// of the GPU layout side by side, each in its own element of the vectors. All paths give the bytes
// and the integers of the scalar coders, which serve other processors, and lanes that make no
// bundle.
#pragma once
#include <stdlib.h>

#include "api.h"
#include "tkv1/lane_output.h"

#define MAX_BUNDLE_BYTES (1 << 30)  // in a substream, so that positions in it fit 32 bits

// One lane of a bundle. Its first `sinks` tokens have the scale 1, and the others `sink_div`.
typedef struct {
  const Tkv1Chan* chans;
  uint32_t tokens, sinks, sink_div;
  uint32_t length;       // of its substream, which the encoder sets
  const uint8_t* bytes;  // the same; the encoder's last until its next call
  // The rest is for the encoder. A token's first channels start at `values`, and their partners
  // half a head later.
  const float* values;
  Tkv1Tally tally;
} Member;

typedef struct {
  uint32_t count, width;  // It has so many lanes, each with so many channels.
  Member members[TKV1_BUNDLE_LANES];
} Bundle;

// Takes token `t` of a member, as the states that tkv1/lane_output.h describes.
typedef void StoreToken(void* destination, uint32_t member, uint32_t t, const uint32_t* states);

// A workspace holds a bundle's models and channels, and serves one bundle after another.
typedef struct Workspace Workspace;

typedef struct {
  uint32_t min_lanes;  // Fewer are faster one after another.
  Workspace* (*open)(const uint32_t* prior, uint32_t max_width);
  void (*close)(Workspace* workspace);
  // Gives DONE or DAMAGED. The substreams have at least 4 bytes, which are not trusted.
  int (*decode)(Workspace* workspace, const Bundle* bundle, StoreToken* store, void* destination);
  StoreToken* store_to_outputs;  // Its destination is a LaneOutput for each member.
  // Gives DONE, TOO_FAR or NO_MEMORY. Tokens are `hd` values apart.
  int (*encode)(Workspace* workspace, Bundle* bundle, int64_t hd, float unit);
  void (*sum_head)(const float* x, int64_t hd, int64_t counted, double* mean, double* c0,
                   double* c1,
                   double* last);  // as in tkv1_sums.h
} Tkv1Path;

extern const Tkv1Path tkv1_avx2, tkv1_avx512;

// Gives null for the portable path.
static inline const Tkv1Path* vector_path(int path) {
#ifdef __x86_64__
  if (path != PATH_PORTABLE) return path == PATH_AVX512 ? &tkv1_avx512 : &tkv1_avx2;
#endif
  return 0;
}

// Gives null also for lanes that are too wide or too few to make a bundle.
static inline const Tkv1Path* bundle_path(int path, int64_t width, int64_t lanes) {
  const Tkv1Path* vectors = vector_path(path);
  return vectors && width <= TKV1_MAX_WIDTH && lanes >= vectors->min_lanes ? vectors : 0;
}

// An array of vectors stays in registers only if every loop over it is unrolled.
#ifdef ONLY_DECODERS  // see common/portable.h
#define UNROLL_VECTORS
#else
#define UNROLL_VECTORS _Pragma("GCC unroll 8")
#endif
