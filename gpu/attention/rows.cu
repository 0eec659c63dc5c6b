// The kernels around attention_tiles.cu, a warp to a vector. Reference: attention/cpu.py.
//
// A call is `fit_means` if there is smoothing, then `begin_step`, the tiles and `end_step`. Lengths
// are read and advanced here, on the device, so one captured graph serves every step. Until
// `end_step` nothing within a sequence's length is written, so a refused call changes nothing.
// Defines: DIM.
#include "attention/vector.cuh"

#define KERNEL extern "C" __global__ void __launch_bounds__(32 * ROW_WARPS, 3)
#define WARP ((int)threadIdx.x / 32)
#define JOB ((int64_t)blockIdx.x * ROW_WARPS + WARP)

// Takes the fastest-running coordinate off a job's number.
INLINE int take(int64_t& job, int count) {
  const int coordinate = job % count;
  job /= count;
  return coordinate;
}

INLINE void refuse(const Layer& layer, const Step& step, uint32_t cause) {
  atomicOr(layer.refusals, cause);
  if (step.error_flag) *step.error_flag = 1;
}

// Empty if the call cannot be served.
INLINE TokenSpan span_of(const Layer& layer, const Step& step, int sequence) {
  const SequenceState at = layer.sequences[sequence];
  const int count = step.counts ? step.counts[sequence] : step.tokens;
  uint32_t cause;
  if (count < 0 || count > step.tokens) {
    cause = REFUSED_BAD_COUNT;
  } else if (step.new_kv[KEYS].data) {
    if (count <= layer.capacity - at.length) return {at.length, count};
    cause = REFUSED_FULL;
  } else if (count > at.length) {
    cause = REFUSED_TOO_FEW_KEYS;
  } else {
    const int start = at.length - count, needed = MAX(start - layer.recent + 1, layer.sinks);
    if (!layer.recent || needed >= at.ring_start) return {start, count};
    cause = REFUSED_LEFT_RING;
  }
  refuse(layer, step, cause);
  return {0, 0};
}

// Takes each head's means in the call that completes the warm-up. The first token is left out,
// since it is unlike the rest; the others count as their fp16 copies, wherever the calls were cut.
KERNEL fit_means(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  int64_t job = JOB;
  const int kind = take(job, 2), sequence = job / layer.heads;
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

INLINE void write_token(const Layer& layer, const Step& step, int64_t job) {
  const int token = take(job, step.tokens), kind = take(job, 2);
  const int sequence = job / layer.heads, format = layer.formats[kind];
  Vector v = load(step.new_kv[kind], sequence, job % layer.heads, token);
  const TokenSpan span = span_of(layer, step, sequence);
  if (token >= span.count) return;
  const int position = span.start + token;
  const float limit = format == FORMAT_F16 ? 65504 : MAX_QUANTISED;
  if (!within(v, limit)) return refuse(layer, step, REFUSED_BAD_VALUE);
  if (position < layer.sinks) {
    store_halves(v, exact_row(layer, kind, job, position));
  } else if (layer.recent) {
    store_halves(v, copy_row(layer, step, kind, job, token));
  }
  if (layer.means) {
    if (position < WARMUP_TOKENS) return;
    smooth(v, means_of(layer, kind, job));
    if (!within(v, limit)) return refuse(layer, step, REFUSED_BAD_VALUE);
  }
  quantise(v, page_of(layer, kind, job, position), format, kind, position % PAGE_TOKENS);
}

// Scales by a power of two, so that a query of any size keeps its precision in fp16.
INLINE void keep_query(Vector v, float offset, const Step& step, int64_t at) {
  float peak = 0;
  EACH_BLOCK(i) peak = fmaxf(peak, fabsf(v.x[i]));
  const float unit = float_of(bits_of(fmaxf(lanes_max(peak), 1e-20f)) & 0x7f800000) / 256;
  EACH_BLOCK(i) v.x[i] /= unit;
  store_halves(v, step.fp16_queries + at * DIM);
  if (LANE < 2) step.logit_factors[2 * at + LANE] = (LANE ? offset : unit) * step.scale;
}

INLINE void prepare_query(const Layer& layer, const Step& step, int64_t at) {
  int64_t head = at;
  const int row = take(head, step.rows);
  Vector v =
      load(step.queries, head / layer.heads, head % layer.heads * step.group + row % step.group,
           step.first_token + row / step.group);
  float offset = 0;
  if (layer.means) {
    keep_query(v, 0, step, at + (int64_t)layer.batch * layer.heads * step.rows);
    EACH_HELD(i, c) offset += v.x[i] * means_of(layer, KEYS, head)[c];
    offset = lanes_sum(offset);
    rotate(v);
  }
  keep_query(v, offset, step, at);
}

// Jobs: each new key and value if the step writes, then each row, then each sequence.
KERNEL begin_step(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  const int64_t heads = (int64_t)layer.batch * layer.heads;
  const int64_t vectors = step.writes ? 2 * heads * step.tokens : 0, rows = heads * step.rows;
  if (JOB < vectors) return write_token(layer, step, JOB);
  if (JOB < vectors + rows) return prepare_query(layer, step, JOB - vectors);
  const int64_t sequence = JOB - vectors - rows;
  if (sequence >= layer.batch || LANE) return;
  step.spans[sequence] = span_of(layer, step, sequence);
  if (*layer.refusals) refuse(layer, step, 0);  // a graph may have left one
}

// Adds every `stride`th part of a row, weighted against the top logit. Decoding is short enough
// for latency to count, so `AT_ONCE` parts are loaded before any is used.
template <int AT_ONCE>
INLINE void add_parts(Vector& sum, const float2* weights, const float* partials, int first, int end,
                      int stride, float top) {
  NO_UNROLL for (; first < end; first += AT_ONCE * stride) {
    Vector loaded[AT_ONCE] = {};
    float tops[AT_ONCE];
    UNROLL for (int n = 0; n < AT_ONCE; n++) {
      const int part = MIN(first + n * stride, end - 1);
      tops[n] = weights[part].x;
      EACH_HELD(i, c) loaded[n].x[i] = partials[part * DIM + c];
    }
    UNROLL for (int n = 0; n < AT_ONCE; n++) {
      const float weight = first + n * stride < end ? power_of_two(tops[n] - top) : 0;
      EACH_BLOCK(i) sum.x[i] = fmaf(weight, loaded[n].x[i], sum.x[i]);
    }
  }
}

// Merges a row's parts in a fixed order. All of a block's warps come here.
INLINE void merge_row(const Layer& layer, const Step& step, int64_t at, bool refused) {
  __shared__ float sums[ROW_WARPS][DIM];
  int64_t head = at;
  const int parts = step.splits + step.exact_splits, member = WARP % step.merge_warps;
  const int row = take(head, step.rows), sequence = (int)head / layer.heads;
  const int token = step.first_token + row / step.group;
  const bool real = (token < step.spans[MIN(sequence, layer.batch - 1)].count) &
                    (sequence < layer.batch) & !refused;
  const float2* weights = (const float2*)step.split_stats + at * parts;
  const float* partials = step.split_outputs + at * parts * DIM;
  float top = MINUS_INFINITY;
  Vector sum = {};
  if (real) {
    NO_UNROLL for (int first = LANE; first < parts; first += 8 * 32) {
      UNROLL for (int n = 0; n < 8; n++) top =
          fmaxf(top, weights[MIN(first + 32 * n, parts - 1)].x);
    }
    top = lanes_max(top);
    if (step.merge_warps > 1) {
      add_parts<32 / BLOCKS>(sum, weights, partials, member, step.splits, step.merge_warps, top);
    } else {
      add_parts<2>(sum, weights, partials, 0, step.splits, 1, top);
    }
  }
  EACH_HELD(i, c) sums[WARP][c] = sum.x[i];
  __syncthreads();
  if (member || sequence >= layer.batch) return;
  if (real) {
    for (int other = 1; other < step.merge_warps; other++)
      EACH_HELD(i, c) sum.x[i] += sums[WARP + other][c];
    float coded = 0, exact = 0;
    NO_UNROLL for (int part = LANE; part < parts; part += 32) {
      const float weight = power_of_two(weights[part].x - top) * weights[part].y;
      coded += part < step.splits ? weight : 0, exact += part < step.splits ? 0 : weight;
    }
    coded = lanes_sum(coded), exact = lanes_sum(exact);
    if (layer.means && coded > 0) unsmooth(sum, coded, means_of(layer, VALUES, head));
    add_parts<4>(sum, weights, partials, step.splits, parts, 1, top);
    EACH_BLOCK(i) sum.x[i] /= coded + exact;
  }
  EACH_BLOCK(i) sum.x[i] = refused ? float_of(0x7fc00000) : sum.x[i];
  store(sum, step.out[0], sequence, (int)head % layer.heads * step.group + row % step.group, token);
}

// Blocks: those that merge, then those that commit. Their jobs: each key and value that enters the
// ring, then each sequence.
KERNEL end_step(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  const bool refused = *layer.refusals;
  const int64_t heads = (int64_t)layer.batch * layer.heads;
  const int64_t merging = (heads * step.rows * step.merge_warps + ROW_WARPS - 1) / ROW_WARPS;
  if (blockIdx.x < merging) return merge_row(layer, step, JOB / step.merge_warps, refused);
  if (refused || !step.commits) return;
  const int entering = MIN(step.tokens, layer.ring);
  int64_t job = JOB - merging * ROW_WARPS;
  if (job < 2 * heads * entering) {
    const int age = take(job, entering), kind = take(job, 2);
    const TokenSpan span = step.spans[job / layer.heads];
    const int token = span.count - 1 - age, position = span.start + token;
    if (token < 0 || position < layer.sinks) return;
    const Vector v = load_halves(copy_row(layer, step, kind, job, token));
    store_halves(v, exact_row(layer, kind, job, position));
  } else if ((job -= 2 * heads * entering) < layer.batch && !LANE) {
    SequenceState& at = layer.sequences[job];
    at.length += step.spans[job].count;
    at.ring_start = MAX(at.ring_start, at.length - layer.ring);
  }
}

// Writes `tokens` keys and values from `first_token` on, as a query at the last position reads
// them. Beyond a length lie zeros.
KERNEL dequantise_rows(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  int64_t job = JOB;
  const int token = take(job, step.tokens), kind = take(job, 2);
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
