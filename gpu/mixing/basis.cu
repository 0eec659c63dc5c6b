// Builds the matrices that mix tokens (mixing/basis.h). The CPU twin is in native/mixing_paths.h.
//
// The launcher gives dynamic shared memory for MIX_REFLECTORS rows of MIX_BLOCK f32.
#include "mixing/launch.cuh"

#include "mixing/basis.h"

KERNEL(mix_build_basis, 1024) {
  extern __shared__ __align__(16) uint32_t shared[];
  const Task task = task_of(&launch, blockIdx.x);
  build_basis(&task, (float*)shared);
}

KERNEL(mix_build_factors, 1024) {
  extern __shared__ __align__(16) uint32_t shared[];
  const Task task = task_of(&launch, blockIdx.x);
  build_factors(&task, (float*)shared);
}
