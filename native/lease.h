// Watches the lease on a mapped input (kvcodec/runtime/inputs.py). This is C so that it runs
// without the GIL, which a writer in our own process, such as torch.save, holds while it
// waits for us.
#pragma once
#include <stdint.h>

// Returns once a writer waits for `file`, or `stop` can be read. By then `held` is 0, zeros are
// mapped over the `size` bytes at `mapping`, and the lease has ended, in this order.
void hold_lease(int file, int stop, void* mapping, int64_t size, int* held);
