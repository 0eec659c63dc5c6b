// See round_trip.h. One block of tokens is decoded at a time, so that its rows are still in the
// processor's cache when they are compared.
#include "round_trip.h"

#include "tkv2_path.h"

// Gives `tokens` rows of one head back to back: where they are if they lie so, or else in `copy`.
static const char* dense_rows(const Place* place, const Tkv2Job* job, uint32_t head, char* copy) {
  const int64_t item = element_bits(job->dtype) / 8, row_bytes = item * job->dim;
  const char* row = head_address(place, head) + job->t0 * place->token_stride;
  if (place->channel_stride == item && place->token_stride == row_bytes) return row;
  char* to = copy;
  for (uint32_t t = job->t0; t < job->t1; t++, row += place->token_stride, to += row_bytes) {
    if (place->channel_stride == item) {
      memcpy(to, row, row_bytes);
    } else {
      for (uint32_t c = 0; c < job->dim; c++)
        store_element(to + c * item, job->dtype,
                      load_element(row + c * place->channel_stride, job->dtype));
    }
  }
  return copy;
}

static int compare_piece(int path, const Tkv2Work* work, const Tkv2Job* piece,
                         const Place* original, uint8_t* changed) {
  const int64_t item = element_bits(piece->dtype) / 8, row_bytes = item * piece->dim;
  const int64_t head_bytes = row_bytes * MIN(piece->tokens, TKV2_BLOCK);
  // It holds a block of each head, and then room for `dense_rows`. Rows that straddle cache lines
  // would be slower to store.
  char* decoded = aligned_alloc(64, ((piece->heads + 1) * head_bytes + 63) / 64 * 64);
  if (!decoded) return NO_MEMORY;
  char* copy = decoded + piece->heads * head_bytes;
  Place place = {.data = (uint64_t)decoded,
                 .head_stride = head_bytes,
                 .token_stride = row_bytes,
                 .channel_stride = item,
                 .heads = piece->heads,
                 .page_size = 1,
                 .gain = 1,
                 .dtype = piece->dtype};
  Tkv2Job block = *piece;
  Tkv2Work one_job = *work;
  block.place = 0, one_job.jobs = &block;
  uint32_t status[2] = {0};
  for (; block.t0 < piece->t1; block.t0 = block.t1) {
    block.t1 = MIN(block.t0 + TKV2_BLOCK, piece->t1), place.shift = -(int32_t)block.t0;
    tkv2_decode(path, &one_job, &place, 0, 1, status);
    const int64_t count = (int64_t)(block.t1 - block.t0) * piece->dim;
    for (uint32_t head = 0; head < piece->heads; head++) {
      const char *ours = decoded + head * head_bytes,
                 *theirs = dense_rows(original, &block, head, copy);
      *changed |= memcmp(ours, theirs, count * item) != 0;
    }
  }
  free(decoded);
  return status[0] ? DAMAGED : DONE;
}

int tkv2_round_trip(int path, const Tkv2Work* work, const Place* originals, int64_t first,
                    int64_t end, uint8_t* changed) {
  for (int64_t i = first; i < end; i++) {
    const Tkv2Job* job = work->jobs + i;
    const int status = compare_piece(path, work, job, originals + job->place, changed + i);
    if (status != DONE) return status;
  }
  return DONE;
}
