// Joins what the lane encoder wrote into pieces, as CUDA threads or in C. tkv1/jobs.h gives the
// layout.
#pragma once
#include "tkv1/jobs.h"
#include "tkv1/range_encoder.h"

INLINE uint32_t groups_of(const Tkv1Array* array, const Tkv1Job* job) {
  return array->heads * (2 * array->pair_count / job->width);
}

// Gives the bytes of a substream with its length before it, in LEB128. A lane has under 2^21.
INLINE uint32_t framed_size(uint32_t length) {
  return length + 1 + (length >= 1 << 7) + (length >= 1 << 14);
}

// Moves bytes `begin`, `begin + stride` and so on of one substream, and of any header before it.
INLINE void pack_substream(const Tkv1EncodeLaunch* launch, uint32_t index, uint32_t begin,
                           uint32_t stride) {
  const uint32_t length = launch->substreams[index].length;
  const Tkv1Job* job = launch->jobs + launch->substreams[index].job;
  const uint64_t in_job = index - job->first_substream;
  const uint64_t end = launch->sizes[index], start = end - framed_size(length);
  const uint32_t* __restrict__ words = launch->coded + job->coded + in_job * job->room;
  uint8_t* __restrict__ out = launch->packed;
  PARTLY_UNROLL for (uint32_t i = begin; i < length; i += stride) out[end - length + i] =
      coded_byte(words, i);
  const uint64_t header_start = start - job->header_size;
  for (uint32_t i = begin; !in_job && i < job->header_size; i += stride)
    out[header_start + i] = launch->headers[job->header + i];
  if (begin) return;

  for (uint32_t i = 0; start + i < end - length; i++)
    out[start + i] = (length >> 7 * i & 127) | (length >> 7 * i >= 128) << 7;
  Tkv1Piece* pieces = launch->pieces + job->first_piece;
  const uint32_t in_piece = TKV1_PIECE_BLOCKS * groups_of(launch->sources.arrays + job->array, job);
  if (!in_job && job->header_size) pieces->start = header_start;
  if (in_job % in_piece == 0) pieces[(job->header_size != 0) + in_job / in_piece].start = start;
  if (index == launch->substream_count - 1) launch->pieces[launch->piece_count].start = end;
}
