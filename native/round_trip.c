// See round_trip.h. One block of tokens is decoded at a time, so that its rows are still in the
// processor's cache when they are compared.
#include "round_trip.h"

#include "tkv2_path.h"

// A row is compared in groups of this many channels, each with a sum and a maximum of its own. The
// compiler can then use vectors without reordering a sum, so every path gives the same result.
#define COLUMNS 32

typedef struct {
  double squares[COLUMNS], largest[COLUMNS];
} Columns;

// Does what `widen` does (common/rows.h), but without a branch, which would keep the loop scalar.
INLINE float widen_by_mask(uint32_t element, int exponent_bits, int mantissa_bits) {
  const uint32_t bias = (1u << (exponent_bits - 1)) - 1, width = exponent_bits + mantissa_bits;
  const int32_t magnitude = element & ((1u << width) - 1);
  const uint32_t normal = (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23);
  const uint32_t subnormal = bits_of(magnitude * float_of((128 - bias - mantissa_bits) << 23));
  const uint32_t is_normal = -(uint32_t)(magnitude >= 1 << mantissa_bits);
  return float_of((normal & is_normal) | (subnormal & ~is_normal) | element >> width << 31);
}

INLINE double finite_value(const char* row, int64_t channel, uint32_t dtype) {
  const uint32_t element = load_element(row + channel * (element_bits(dtype) / 8), dtype);
  return dtype == FLOAT16         ? widen_by_mask(element, 5, 10)
         : dtype == FLOAT8_E5M2   ? widen_by_mask(element, 5, 2)
         : dtype == FLOAT8_E4M3FN ? widen_by_mask(element, 4, 3)
                                  : element_to_value(element, dtype);
}

INLINE void add_difference(Columns* columns, int column, const char* a, const char* b,
                           int64_t channel, uint32_t dtype) {
  const double gap = fabs(finite_value(a, channel, dtype) - finite_value(b, channel, dtype));
  columns->squares[column] += gap * gap;
  columns->largest[column] = MAX(gap, columns->largest[column]);
}

INLINE void add_run_of(Columns* restrict totals, const char* a, const char* b, int64_t count,
                       uint32_t dtype) {
  int64_t at = 0;
  for (; at + COLUMNS <= count; at += COLUMNS)
    for (int i = 0; i < COLUMNS; i++) add_difference(totals, i, a, b, at + i, dtype);
  for (int i = 0; at + i < count; i++) add_difference(totals, i, a, b, at + i, dtype);
}

// Compares `count` adjacent elements. Each type gets a loop of its own.
INLINE void add_run(Columns* restrict totals, const char* a, const char* b, int64_t count,
                    uint32_t dtype) {
  if (dtype == FLOAT32) add_run_of(totals, a, b, count, FLOAT32);
  if (dtype == FLOAT16) add_run_of(totals, a, b, count, FLOAT16);
  if (dtype == BFLOAT16) add_run_of(totals, a, b, count, BFLOAT16);
  if (dtype == FLOAT8_E4M3FN) add_run_of(totals, a, b, count, FLOAT8_E4M3FN);
  if (dtype == FLOAT8_E5M2) add_run_of(totals, a, b, count, FLOAT8_E5M2);
}

#define ADD_RUN_AS(name)                                                                  \
  static void name(Columns* restrict totals, const char* a, const char* b, int64_t count, \
                   uint32_t dtype) {                                                      \
    add_run(totals, a, b, count, dtype);                                                  \
  }

ADD_RUN_AS(add_run_portable)
#ifdef __x86_64__
BEGIN_TARGET("avx2")
ADD_RUN_AS(add_run_avx2)
END_TARGET
BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq")
ADD_RUN_AS(add_run_avx512)
END_TARGET
static __typeof__(add_run_portable)* const add_runs[] = {add_run_portable, add_run_avx2,
                                                         add_run_avx512};
#else
static __typeof__(add_run_portable)* const add_runs[] = {add_run_portable};
#endif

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
                         const Place* original, Difference* difference) {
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
  Columns columns = {0};
  uint32_t status[2] = {0};
  for (; block.t0 < piece->t1; block.t0 = block.t1) {
    block.t1 = MIN(block.t0 + TKV2_BLOCK, piece->t1), place.shift = -(int32_t)block.t0;
    tkv2_decode(path, &one_job, &place, 0, 1, status);
    const int64_t count = (int64_t)(block.t1 - block.t0) * piece->dim;
    for (uint32_t head = 0; head < piece->heads; head++) {
      const char *ours = decoded + head * head_bytes,
                 *theirs = dense_rows(original, &block, head, copy);
      if (work->setting.lossless)
        difference->changed |= memcmp(ours, theirs, count * item) != 0;
      else
        add_runs[path](&columns, ours, theirs, count, piece->dtype);
    }
  }
  for (int i = 0; i < COLUMNS; i++) {
    difference->squares += columns.squares[i];
    difference->largest = MAX(difference->largest, columns.largest[i]);
  }
  free(decoded);
  return status[0] ? DAMAGED : DONE;
}

int tkv2_round_trip(int path, const Tkv2Work* work, const Place* originals, int64_t first,
                    int64_t end, Difference* differences) {
  for (int64_t i = first; i < end; i++) {
    const Tkv2Job* job = work->jobs + i;
    const int status = compare_piece(path, work, job, originals + job->place, differences + i);
    if (status != DONE) return status;
  }
  return DONE;
}
