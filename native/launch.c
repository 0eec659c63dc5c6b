#include "launch.h"

int launch_kernels(const LaunchList* list, uintptr_t stream) {
  int status = list->push_context(list->context);
  if (status) return status;
  for (int i = 0; i < list->count && !status; i++) {
    const KernelLaunch* kernel = &list->kernels[i];
    status = list->launch(kernel->function, kernel->blocks, 1, 1, kernel->threads, 1, 1,
                          kernel->shared, (void*)stream, list->parameters, 0);
  }
  void* popped;
  const int pop_status = list->pop_context(&popped);
  return status ? status : pop_status;
}
