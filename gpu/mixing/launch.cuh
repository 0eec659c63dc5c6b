// What the kernels of mixing share. Unless one says otherwise, a warp takes one task after another.
#pragma once
#include "tkv2/launch.cuh"

#include "mixing/lanes.h"

#define WARPS 8  // in a thread block, unless the kernel says otherwise
#define KERNEL(name, ...)                                   \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) \
      name(const __grid_constant__ MixLaunch launch)

// Neighbouring tasks go to different thread blocks, so that a small launch still uses every SM.
#define EACH_TASK(number, launch)                                                                \
  for (uint32_t number = warp_in_block() * gridDim.x + blockIdx.x; number < task_count(&launch); \
       number += gridDim.x * (blockDim.x / 32))
