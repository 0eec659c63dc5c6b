// Queues several CUDA kernels in one call from Python, whose time would otherwise bound a short
// decoding step. The driver's functions come as addresses, so nothing here links to CUDA.
#pragma once
#include <stdint.h>

typedef struct {
  void* function;
  unsigned blocks, threads, shared;
} KernelLaunch;

// Kernels that take the same parameters.
typedef struct {
  int (*push_context)(void*);  // cuCtxPushCurrent
  int (*pop_context)(void**);  // cuCtxPopCurrent
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                void**, void**);  // cuLaunchKernel
  void* context;
  void** parameters;
  const KernelLaunch* kernels;
  int count;
} LaunchList;

// Returns the driver's first error, or 0.
int launch_kernels(const LaunchList* list, uintptr_t stream);
