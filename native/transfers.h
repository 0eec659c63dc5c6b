// The host's share of moving bytes to and from a GPU. Each function starts threads of its own:
// Python's would spend most of their time passing the GIL around, since a task is so short.
// The driver's functions come as addresses, so nothing here links to CUDA.
#pragma once
#include <stdint.h>

typedef struct {
  uint64_t target, source, size;  // two addresses, and bytes
} Transfer;

// Copies between a GPU and pageable memory, by way of a pinned buffer for each thread.
typedef struct {
  int (*push_context)(void*);                        // cuCtxPushCurrent
  int (*pop_context)(void**);                        // cuCtxPopCurrent
  int (*copy)(uint64_t, uint64_t, uint64_t, void*);  // cuMemcpyAsync
  int (*synchronize)(void*);                         // cuStreamSynchronize
  void *context, *stream;
  uint8_t* buffers;  // one after another
  uint64_t buffer_bytes;
  int threads, to_gpu;
} Staging;

// No part may be larger than a buffer. Returns an error of the driver's, or 0 once all have
// arrived.
int copy_staged(const Staging* staging, const Transfer* parts, int64_t count);

// Computes the XXH3 checksums of pieces, as gpu/common/checksums.cu does. Each size is a multiple
// of 8, and at least 16. The pieces need not be aligned.
void checksum_pieces(const int64_t* addresses, const int64_t* sizes, int64_t count, int threads,
                     uint64_t* checksums);
