// A "path" is TKV2's code as compiled for one instruction set. All paths give the same bytes.
// Each function does one job, as its namesake in api.h describes. tkv2_paths.h defines them.
#pragma once
#include <stddef.h>
#include <stdlib.h>

#include "api.h"
#include "common/rope.h"
#include "common/rows.h"

typedef struct {
  void (*measure)(const Tkv2Work* work, const Tkv2Job* job, const Place* place);
  int64_t (*encode)(const Tkv2Work* work, const Tkv2Job* job, const Place* place, uint8_t* out,
                    int64_t room, Tkv2Errors* errors);
  void (*decode)(const Tkv2Work* work, const Tkv2Job* job, const Place* place, uint32_t* status);
  void (*rebuild)(const Tkv2Work* work, const ProfileRows* from, const Tkv2Job* job,
                  const Place* place, uint32_t* status);
  int (*mix)(int stage, const MixLaunch* launch, const Place* places, uint32_t first, uint32_t end,
             uint32_t* status);
} Tkv2Path;

extern const Tkv2Path tkv2_portable, tkv2_avx2, tkv2_avx512;

// Functions between these may use the instructions, whatever the rest is compiled for.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
