// Joins what the lane encoder wrote into streams, as CUDA threads or in C. tkv1/jobs.h gives the
// layout. Each call moves bytes `begin`, `begin + stride` and so on of one substream or header.
#pragma once
#include "tkv1/jobs.h"
#include "tkv1/range_encoder.h"

INLINE void pack_item(const Tkv1PackLaunch* launch, uint32_t item, uint32_t begin,
                      uint32_t stride) {
  if (item >= launch->lanes) {
    const Tkv1HeaderCopy header = launch->headers[item - launch->lanes];
    for (uint64_t i = begin; i < header.size; i += stride)
      launch->packed[header.target + i] = launch->header_bytes[header.source + i];
    return;
  }
  const Tkv1LaneResult result = launch->results[item];
  const Tkv1Job* job = launch->jobs + result.job;
  const uint32_t* __restrict__ words =
      launch->coded + job->coded + (item - job->first_result) * job->room;
  uint8_t* __restrict__ out = launch->packed + launch->targets[item];
  for (uint32_t rest = result.length; rest; rest >>= 7, out++)  // LEB128
    if (!begin) *out = (rest & 127) | (rest >= 128) << 7;
  PARTLY_UNROLL for (uint32_t i = begin; i < result.length; i += stride) out[i] =
      coded_byte(words, i);
}
