// The host's share of encoding on a GPU, for many arrays in one call: in Python it would take
// longer than the kernels do. api.h has the contracts, and gpu/tkv1/jobs.h the tables.
#include <stdlib.h>

#include "api.h"
#include "tkv1/pack.h"

// A first guess at a substream's size; a batch with one that outgrows it is coded again. A value of
// class 8 takes about two bits, and four classes add one. The margin is for blocks that spread more
// than their array, and the bytes are for a channel's sinks.
#define BITS_AT_CLASS_8 2
#define MARGIN_BITS 1
#define SINK_BYTES 8

void tkv1_fit_arrays(const Tkv1Array* arrays, int64_t count, const Tkv1Moments* moments,
                     double* variance, uint8_t* rho) {
  for (const Tkv1Array* array = arrays; array < arrays + count; array++) {
    const uint64_t first = array->first_channel;
    const Tkv1Sums sums = {moments->c0 + first, moments->c1 + first, array->tokens};
    tkv1_fit(&sums, array->heads, 2 * array->pair_count, 1, array->is_keys, variance + first,
             rho + first);
  }
}

static uint32_t likely_length(const Tkv1Chan* chans, uint32_t width, uint32_t tokens) {
  uint32_t quarter_bits = 4 * (BITS_AT_CLASS_8 + MARGIN_BITS) * width;
  for (uint32_t c = 0; c < width; c++) quarter_bits += MAX(chans[c].cls, 8) - 8;
  return quarter_bits * MIN(tokens, TKV1_BLOCK) / 32 + SINK_BYTES * width;
}

static void list_warps(Tkv1Plan* plan, uint32_t number, uint32_t groups, const int64_t* hot_words) {
  const uint32_t blocks = plan->jobs[number].blocks, lanes = groups * blocks;
  for (uint32_t first = 0; first < lanes; first += 32, plan->warp_count++) {
    const uint32_t count = MIN(lanes - first, 32);
    int64_t needed = 0;
    for (uint32_t group = first / blocks; group <= (first + count - 1) / blocks; group++)
      needed = MAX(needed, hot_words[group]);
    plan->warps[plan->warp_count] = (Tkv1EncodingWarp){number, first, count, 0};
    plan->hot_words[plan->warp_count] = needed;
  }
}

static int plan_job(Tkv1Plan* plan, uint32_t number) {
  Tkv1Job* job = plan->jobs + number;
  const Tkv1Array* array = plan->arrays + job->array;
  const int64_t hd = 2 * array->pair_count, count = array->heads * hd, first = array->first_channel;
  const uint32_t groups = groups_of(array, job);
  int64_t* mu = malloc((count + 2 * groups) * sizeof(int64_t) + count);
  if (!mu) return NO_MEMORY;
  int64_t *classes = mu + count, *hot_words = classes + groups;
  uint8_t* cls = (uint8_t*)(hot_words + groups);
  tkv1_channels(plan->mean + first, plan->variance + first, count, job->step, job->unit, mu, cls);
  const Tkv1Format format = {.heads = array->heads,
                             .hd = hd,
                             .width = job->width,
                             .mu = mu,
                             .rho = plan->rho + first,
                             .cls = cls};
  Tkv1Chan* chans = plan->chans + plan->chan_count;
  tkv1_lay_out(&format, plan->depths, TKV1_ENCODER_STATE_WORDS, chans, plan->hot + plan->chan_count,
               classes, hot_words);
  list_warps(plan, number, groups, hot_words);
  for (uint32_t group = 0; group < groups; group++, chans += job->width) {
    const uint32_t length = likely_length(chans, job->width, array->tokens);
    job->max_length = MAX(job->max_length, length);
    job->scratch_words = MAX(job->scratch_words, classes[group] * TKV1_CLASS_WORDS);
  }
  if (job->header_size) {
    uint8_t* header = plan->headers + plan->header_bytes;
    memcpy(header, plan->settings + job->header, job->header_size);
    job->header_size += tkv1_write_channels(&format, 1, header + job->header_size);
    job->header = plan->header_bytes, plan->header_bytes += job->header_size;
  }
  free(mu);

  const uint64_t lanes = (uint64_t)groups * job->blocks;
  job->room = room_for(job->max_length);
  job->chan = plan->chan_count, plan->chan_count += count;
  job->first_substream = plan->substream_count, plan->substream_count += lanes;
  job->coded = plan->coded_words, plan->coded_words += lanes * job->room;
  job->scratch = plan->scratch_words, plan->scratch_words += lanes * job->scratch_words;
  job->first_piece = plan->piece_count;
  plan->piece_count += (job->header_size != 0) + (job->blocks - 1) / TKV1_PIECE_BLOCKS + 1;
  return DONE;
}

int tkv1_plan_batch(Tkv1Plan* plan, int64_t job_count) {
  for (uint32_t number = 0; number < job_count; number++)
    if (plan_job(plan, number)) return NO_MEMORY;
  return DONE;
}
