// The kernels before and after the attention of tiles.cu. Reference: kvcodec/attention/cpu.py.
//
// A call launches these in order:
//   fit_means     only with smoothing: takes each channel's mean, once a sequence is long enough
//   begin_step    checks the call, quantises the new tokens, and converts the queries to fp16
//   attend_tiles  in tiles.cu: leaves a partial softmax for each row and split of the keys
//   end_step      merges the splits by log-sum-exp, and commits the new tokens
// `dequantise_rows` stands alone. call.h has the layouts.
//
// A thread block has ROW_WARPS warps, and a warp does one *job*, which is mostly one head's vector
// of one token. kvcodec/attention/planning.py counts the jobs; warps beyond the last do nothing.
//
// Lengths are read and advanced here, on the device, so one captured graph serves every step. Until
// `end_step` nothing within a sequence's length is written, so a refused call changes nothing.
// Defines: DIM.
#include "attention/vector.cuh"

// Room for three thread blocks on an SM caps a thread at 80 registers. More blocks would hide more
// latency, but leave fewer registers for the loads that `add_splits` keeps in flight.
constexpr int MIN_RESIDENT_BLOCKS = 3;
#define KERNEL extern "C" __global__ void __launch_bounds__(32 * ROW_WARPS, MIN_RESIDENT_BLOCKS)
#define WARP ((int)threadIdx.x / 32)
#define JOB ((int64_t)blockIdx.x * ROW_WARPS + WARP)

// Returns the fastest-running index of a job's number, and leaves the other indices in `job`.
INLINE int pop_index(int64_t& job, int count) {
  const int coordinate = job % count;
  job /= count;
  return coordinate;
}

INLINE void refuse(const Layer& layer, const Step& step, uint32_t cause) {
  atomicOr(layer.refusals, cause);
  if (step.error_flag) *step.error_flag = 1;
}

// Returns the positions of the call's tokens in a sequence, or refuses the call and returns none.
INLINE TokenSpan span_of(const Layer& layer, const Step& step, int sequence) {
  const SequenceState state = layer.sequences[sequence];
  const int count = step.counts ? step.counts[sequence] : step.tokens;
  uint32_t cause;
  if (count < 0 || count > step.tokens) {
    cause = REFUSED_BAD_COUNT;
  } else if (step.new_kv[KEYS].data) {
    if (count <= layer.capacity - state.length) return {state.length, count};
    cause = REFUSED_FULL;
  } else if (count > state.length) {
    cause = REFUSED_TOO_FEW_KEYS;
  } else {
    const int start = state.length - count, needed = MAX(start - layer.recent + 1, layer.sinks);
    if (!layer.recent || needed >= state.ring_start) return {start, count};
    cause = REFUSED_LEFT_RING;
  }
  refuse(layer, step, cause);
  return {0, 0};
}

// Takes each head's means in the call that completes the warm-up. The first token is left out,
// since it is unlike the rest; the others count as their fp16 copies, wherever the calls were cut.
KERNEL fit_means(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  int64_t job = JOB;
  const int kind = pop_index(job, 2), sequence = job / layer.heads;
  if (sequence >= layer.batch) return;
  const TokenSpan span = span_of(layer, step, sequence);
  if (span.start >= WARMUP_TOKENS || span.start + span.count < WARMUP_TOKENS) return;
  Vector sum = {};
  NO_UNROLL for (int position = 1; position < WARMUP_TOKENS; position++) {
    const int token = position - span.start;
    const Vector v = token < 0 ? load_halves(exact_row(layer, kind, job, position))
                               : load(step.new_kv[kind], sequence, job % layer.heads, token);
    EACH_BLOCK(i) sum.x[i] += from_half(to_half(v.x[i]));
  }
  EACH_HELD(i, c) means_of(layer, kind, job)[c] = sum.x[i] / (WARMUP_TOKENS - 1);
}

// Checks one new key or value, and writes its codes and its exact copy beyond the sequence's
// length.
INLINE void write_token(const Layer& layer, const Step& step, int64_t job) {
  const int token = pop_index(job, step.tokens), kind = pop_index(job, 2);
  const int sequence = job / layer.heads, format = layer.formats[kind];
  Vector v = load(step.new_kv[kind], sequence, job % layer.heads, token);
  const TokenSpan span = span_of(layer, step, sequence);
  if (token >= span.count) return;
  const int position = span.start + token;
  const float limit = format == FORMAT_F16 ? FP16_MAX : MAX_QUANTISED;
  if (!all_within(v, limit)) return refuse(layer, step, REFUSED_BAD_VALUE);
  if (position < layer.sinks) {
    store_halves(v, exact_row(layer, kind, job, position));
  } else if (layer.recent) {
    store_halves(v, staged_row(layer, step, kind, job, token));
  }
  if (layer.means) {
    if (position < WARMUP_TOKENS) return;
    smooth(v, means_of(layer, kind, job));
    if (!all_within(v, limit)) return refuse(layer, step, REFUSED_BAD_VALUE);
  }
  quantise(v, page_of(layer, kind, job, position), format, kind, position % PAGE_TOKENS);
}

// A query is divided by a power of two that brings its peak to between QUERY_PEAK and twice that.
// So a query of any size keeps its precision: fp16 has room above, and 22 normal binades below.
constexpr float QUERY_PEAK = 256;
constexpr float MIN_QUERY_PEAK = 1e-20f;  // This keeps the divisor of an all-zero query above 0.
constexpr uint32_t EXPONENT_BITS = 0x7f800000;

// Stores a query in fp16, with the factors that turn its q·k into scale·(q·k + offset).
INLINE void store_query(Vector v, float offset, const Step& step, int64_t at) {
  float peak = 0;
  EACH_BLOCK(i) peak = fmaxf(peak, fabsf(v.x[i]));
  const float unit =
      float_of(bits_of(fmaxf(warp_max(peak), MIN_QUERY_PEAK)) & EXPONENT_BITS) / QUERY_PEAK;
  EACH_BLOCK(i) v.x[i] /= unit;
  store_halves(v, step.fp16_queries + at * DIM);
  if (LANE < 2) step.logit_factors[2 * at + LANE] = (LANE ? offset : unit) * step.scale;
}

// Smoothing folds into the query: for the rotation H, q·k = Hq·H(k - mean) + q·mean.
INLINE void prepare_query(const Layer& layer, const Step& step, int64_t at) {
  int64_t head = at;
  const int row = pop_index(head, step.rows);
  Vector v =
      load(step.queries, head / layer.heads, head % layer.heads * step.group + row % step.group,
           step.first_token + row / step.group);
  float offset = 0;
  if (layer.means) {
    store_query(v, 0, step, at + (int64_t)layer.batch * layer.heads * step.rows);
    EACH_HELD(i, c) offset += v.x[i] * means_of(layer, KEYS, head)[c];
    offset = warp_sum(offset);
    hadamard(v);
  }
  store_query(v, offset, step, at);
}

// The jobs are each new key and value if the step writes, then each row, then each sequence.
KERNEL begin_step(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  const int64_t heads = (int64_t)layer.batch * layer.heads;
  const int64_t vectors = step.writes ? 2 * heads * step.tokens : 0, rows = heads * step.rows;
  if (JOB < vectors) return write_token(layer, step, JOB);
  if (JOB < vectors + rows) return prepare_query(layer, step, JOB - vectors);
  const int64_t sequence = JOB - vectors - rows;
  if (sequence >= layer.batch || LANE) return;
  step.spans[sequence] = span_of(layer, step, sequence);
  if (*layer.refusals) refuse(layer, step, 0);  // A graph may have left a refusal unreported.
}

// Adds the outputs of every `stride`th split of a row, each rescaled from its own max to the row's.
// Decoding is short enough for latency to count, so BATCHED splits are loaded before any is used.
// The callers' values of BATCHED trade registers for loads in flight, and do not change the result.
template <int BATCHED>
INLINE void add_splits(Vector& sum, const float2* stats, const float* outputs, int first, int end,
                       int stride, float row_max) {
  NO_UNROLL for (; first < end; first += BATCHED * stride) {
    Vector loaded[BATCHED] = {};
    float maxima[BATCHED];
    UNROLL for (int n = 0; n < BATCHED; n++) {
      const int split = MIN(first + n * stride, end - 1);
      maxima[n] = stats[split].x;
      EACH_HELD(i, c) loaded[n].x[i] = outputs[split * DIM + c];
    }
    UNROLL for (int n = 0; n < BATCHED; n++) {
      const float weight = first + n * stride < end ? fast_exp2(maxima[n] - row_max) : 0;
      EACH_BLOCK(i) sum.x[i] = fmaf(weight, loaded[n].x[i], sum.x[i]);
    }
  }
}

// The log-sum-exp merge of split-KV: a row's output is the sum of its splits' rescaled outputs,
// over the sum of their rescaled denominators. The order is fixed, so every run gives the same
// bits. `merge_warps` warps share a row. All of a thread block's warps must come here, for the
// barrier.
INLINE void merge_row(const Layer& layer, const Step& step, int64_t at, bool refused) {
  __shared__ float sums[ROW_WARPS][DIM];
  int64_t head = at;
  const int all_splits = step.splits + step.exact_splits, rank = WARP % step.merge_warps;
  const int row = pop_index(head, step.rows), sequence = (int)head / layer.heads;
  const int token = step.first_token + row / step.group;
  const bool real = (token < step.spans[MIN(sequence, layer.batch - 1)].count) &
                    (sequence < layer.batch) & !refused;
  const float2* stats = (const float2*)step.split_stats + at * all_splits;
  const float* outputs = step.split_outputs + at * all_splits * DIM;
  float row_max = MINUS_INFINITY;
  Vector sum = {};
  if (real) {
    NO_UNROLL for (int first = LANE; first < all_splits; first += 8 * 32) {
      UNROLL for (int n = 0; n < 8; n++) {  // These eight loads are in flight together.
        row_max = fmaxf(row_max, stats[MIN(first + 32 * n, all_splits - 1)].x);
      }
    }
    row_max = warp_max(row_max);
    if (step.merge_warps > 1) {
      add_splits<32 / BLOCKS>(sum, stats, outputs, rank, step.splits, step.merge_warps, row_max);
    } else {
      add_splits<2>(sum, stats, outputs, 0, step.splits, 1, row_max);
    }
  }
  EACH_HELD(i, c) sums[WARP][c] = sum.x[i];
  __syncthreads();
  if (rank || sequence >= layer.batch) return;
  if (real) {
    for (int other = 1; other < step.merge_warps; other++)
      EACH_HELD(i, c) sum.x[i] += sums[WARP + other][c];
    float quantised = 0, exact = 0;
    NO_UNROLL for (int split = LANE; split < all_splits; split += 32) {
      const float weight = fast_exp2(stats[split].x - row_max) * stats[split].y;
      quantised += split < step.splits ? weight : 0, exact += split < step.splits ? 0 : weight;
    }
    quantised = warp_sum(quantised), exact = warp_sum(exact);
    // Only the quantised values are smoothed, so that is undone before the exact ones are added.
    if (layer.means && quantised > 0) unsmooth(sum, quantised, means_of(layer, VALUES, head));
    add_splits<4>(sum, stats, outputs, step.splits, all_splits, 1, row_max);
    EACH_BLOCK(i) sum.x[i] /= quantised + exact;
  }
  EACH_BLOCK(i) sum.x[i] = refused ? QUIET_NAN : sum.x[i];
  store(sum, step.out[0], sequence, (int)head % layer.heads * step.group + row % step.group, token);
}

// The first thread blocks merge the rows, and the rest commit. Their jobs are each key and value
// that enters the ring, and then each sequence's length.
KERNEL end_step(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  const bool refused = *layer.refusals;
  const int64_t heads = (int64_t)layer.batch * layer.heads;
  const int64_t merging = (heads * step.rows * step.merge_warps + ROW_WARPS - 1) / ROW_WARPS;
  if (blockIdx.x < merging) return merge_row(layer, step, JOB / step.merge_warps, refused);
  if (refused || !step.commits) return;
  const int entering = MIN(step.tokens, layer.ring);
  int64_t job = JOB - merging * ROW_WARPS;
  if (job < 2 * heads * entering) {
    const int age = pop_index(job, entering), kind = pop_index(job, 2);
    const TokenSpan span = step.spans[job / layer.heads];
    const int token = span.count - 1 - age, position = span.start + token;
    if (token < 0 || position < layer.sinks) return;
    const Vector v = load_halves(staged_row(layer, step, kind, job, token));
    store_halves(v, exact_row(layer, kind, job, position));
  } else if ((job -= 2 * heads * entering) < layer.batch && !LANE) {
    SequenceState& state = layer.sequences[job];
    state.length += step.spans[job].count;
    state.ring_start = MAX(state.ring_start, state.length - layer.ring);
  }
}

// Writes `tokens` keys and values from `first_token` on, as a query at the last position reads
// them. Positions beyond a sequence's length get zeros.
KERNEL dequantise_rows(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  int64_t job = JOB;
  const int token = pop_index(job, step.tokens), kind = pop_index(job, 2);
  const int sequence = job / layer.heads, position = step.first_token + token;
  if (sequence >= layer.batch) return;
  const int length = layer.sequences[sequence].length;
  Vector v = {};
  if (position < length && (position < layer.sinks || position >= length - layer.recent)) {
    v = load_halves(exact_row(layer, kind, job, position));
  } else if (position < length) {
    const uint8_t* page = page_of(layer, kind, job, position);
    v = dequantise(page, layer.formats[kind], kind, position % PAGE_TOKENS);
    if (layer.means) unsmooth(v, 1, means_of(layer, kind, job));
  }
  store(v, step.out[kind], sequence, job % layer.heads, token);
}
