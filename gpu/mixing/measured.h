// What TKV2's first two stages measured of an array (tkv2/tabulate.h), for one block of it.
#pragma once
#include "mixing/lanes.h"

typedef struct {
  float spread, peak, step;
  const Tkv2Channel* channels;   // four for each lane, from the block's sequence on
  const float* small_limits;     // one for each head, likewise
  const Tkv2RowSize* row_sizes;  // likewise, and from the block's first token on
} Measured;

INLINE Measured measured(const Task* task, const MixArray* array) {
  const MixLaunch* launch = task->launch;
  const Tkv2Work* work = &launch->work;
  const uint64_t chunk = task->block->chunk, head = (uint64_t)task->block->sequence * array->heads;
  const uint64_t channel = chunk * launch->chunk_channels + array->first_channel;
  const Tkv2Summary summary = work->summaries[chunk * launch->chunk_arrays + array->summary];
  const Measured found = {summary.spread,
                          summary.peak,
                          launch->step ? launch->step : launch->step_per_spread * summary.spread,
                          work->channels + channel + 4 * head * array->quads,
                          work->small_limits + channel / 4 + head,
                          work->row_sizes + chunk * launch->chunk_row_sizes +
                              array->first_row_size +
                              head * array->row_parts * launch->chunk_tokens + task->block->first};
  return found;
}

// Without a profile, a mean that is far from 0 is stored apart, since f16 would lose the precision
// of the values around it. The rest of a mean is coded like any other row of the mix.
INLINE int32_t coarse_mean(const Measured* found, uint32_t channel) {
  const float units = found->channels[channel].mean / (found->step * MIX_MEAN_UNIT);
  return (int32_t)rintf(fminf(fmaxf(units, -127), 127));
}
