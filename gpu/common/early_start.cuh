// A kernel that was loaded with `starts_early` (kvcodec/runtime/cuda.py) may start before the one
// ahead of it in its stream is complete, which saves about a microsecond between them. CUDA calls
// this programmatic dependent launch, and has it from sm_90 on.
//
// Our kernels do not let the next one in before their own thread blocks have ended. That is no
// faster, and its waiting blocks would take SMs from an engine on another stream.
#pragma once
#include "common/portable.h"

// Every thread of such a kernel makes this call. Before it, a thread may read only constant tables,
// and write only shared memory.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
