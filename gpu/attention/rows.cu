// A QuantizedCache's kernels before and after the attention of tiles.cu.
// Reference: kvcodec/attention/cpu.py.
//
// A call launches these in order:
//   fit_means     only with smoothing: takes the keys' means, once a sequence is long enough.
//                 A single token needs them only in later calls, so `end_step` does that for it.
//   begin_step    checks the call, quantises the new tokens, and converts the queries to fp16
//   attend_tiles  in tiles.cu: leaves a partial softmax for each row and split of the keys
//   end_step      merges the splits by log-sum-exp, and commits the new tokens
// `dequantise_rows` stands alone. call.h has the layouts, and kvcodec/attention/planning.py counts
// the jobs.
//
// Lengths are read and advanced here, on the device, so one captured graph serves every step. Until
// `end_step` nothing within a sequence's length is written, so a refused call changes nothing.
// Defines: DIM, KEY_FORMAT and VALUE_FORMAT.
#include "attention/layer.cuh"
#include "attention/rows.cuh"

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

// Takes the means of each head's keys in the call that completes the warm-up. The first token is
// left out, since it is unlike the rest; the others count as their fp16 copies, wherever the calls
// were cut. Values have means only in a cache that was imported with them.
INLINE void fit_head(const Layer& layer, const Step& step, int64_t head, TokenSpan span) {
  const int sequence = head / layer.heads;
  if (span.start >= WARMUP_TOKENS || span.start + span.count < WARMUP_TOKENS) return;
  Vector sum = {};
  NO_UNROLL for (int position = 1; position < WARMUP_TOKENS; position++) {
    const int token = position - span.start;
    const Vector v = token < 0 ? load_halves(exact_row(layer, KEYS, head, position))
                               : load(step.new_kv[KEYS], sequence, head % layer.heads, token);
    EACH_BLOCK(i) sum.x[i] += from_half(to_half(v.x[i]));
  }
  EACH_HELD(i, c) {
    means_of(layer, KEYS, head)[c] = sum.x[i] / (WARMUP_TOKENS - 1);
    means_of(layer, VALUES, head)[c] = 0;
  }
}

KERNEL fit_means(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  const int sequence = JOB / layer.heads;
  if (sequence < layer.batch) fit_head(layer, step, JOB, span_of(layer, step, sequence));
}

// Returns the anchor of a new key's page. The page's first quantised key sets it, and stores it.
INLINE Vector page_anchor(const Layer& layer, const Step& step, int64_t head, int start,
                          int position) {
  const int first = MAX(position - position % PAGE_TOKENS, WARMUP_TOKENS);
  uint16_t* const stored = (uint16_t*)header_of(layer, head, position);
  if (first < start) return load_halves(stored);
  Vector key = load(step.new_kv[KEYS], head / layer.heads, head % layer.heads, first - start);
  EACH_HELD(i, c) key.x[i] -= means_of(layer, KEYS, head)[c];
  keep_large_channels(key);
  const Vector anchor = anchor_of(key);
  if (position == first) store_halves(anchor, stored);
  return anchor;
}

// Undoes the rotation and the means for a sum of vectors whose weights add up to `weight`.
INLINE void unsmooth(Vector& v, float weight, const float* means) {
  hadamard(v);
  EACH_HELD(i, c) v.x[i] += weight * means[c];
}

// Checks one new key or value, and writes its codes and its exact copy beyond the sequence's
// length.
INLINE void write_token(const Layer& layer, const Step& step, int64_t job) {
  const int token = pop_index(job, step.tokens), kind = pop_index(job, 2);
  const int sequence = job / layer.heads;
  Vector v = load(step.new_kv[kind], sequence, job % layer.heads, token);
  const TokenSpan span = span_of(layer, step, sequence);
  if (token >= span.count) return;
  const int position = span.start + token;
  const float limit = limit_of(kind);
  if (!all_within(v, limit)) return refuse(layer, step, REFUSED_BAD_VALUE);
  if (position < layer.sinks) {
    store_halves(v, exact_row(layer, kind, job, position));
  } else if (layer.recent) {
    store_halves(v, staged_row(layer, step, kind, job, token));
  }
  if (layer.means) {
    if (position < WARMUP_TOKENS) return;
    EACH_HELD(i, c) v.x[i] -= means_of(layer, kind, job)[c];
    hadamard(v);
    if (kind == KEYS) {
      const Vector anchor = page_anchor(layer, step, job, span.start, position);
      subtract_anchor(v, anchor, header_of(layer, job, position), position);
    }
    if (!all_within(v, limit)) return refuse(layer, step, REFUSED_BAD_VALUE);
  }
  quantise(v, slab_of(layer, kind, job, position), kind, position % SLAB_TOKENS);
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

// Merges one row's splits, and stores its output. `merge_warps` warps share a row.
INLINE void merge_row(const Layer& layer, const Step& step, int64_t at, bool refused) {
  int64_t head = at;
  const int all_splits = step.splits + step.exact_splits;
  const int row = pop_index(head, step.rows), sequence = (int)head / layer.heads;
  const int token = step.first_token + row / step.group;
  const int query_head = (int)head % layer.heads * step.group + row % step.group;
  const bool real = (token < step.spans[MIN(sequence, layer.batch - 1)].count) &
                    (sequence < layer.batch) & !refused;
  const float sink = sink_logit(step.sink_logits, query_head);
  RowMerge merge = {(const float2*)step.split_stats + at * all_splits,
                    step.split_outputs + at * all_splits * DIM, sink};
  merge.add_outputs(real ? step.splits : 0, real ? all_splits : 0, step.merge_warps);
  if (WARP % step.merge_warps || sequence >= layer.batch) return;
  Vector& sum = merge.sum;
  if (real) {
    const float quantised = merge.weight(0, step.splits);
    const float total =
        quantised + merge.weight(step.splits, all_splits) + fast_exp2(sink - merge.row_max);
    // Only the quantised values are smoothed, so that is undone before the exact ones are added.
    if (layer.means && quantised > 0) unsmooth(sum, quantised, means_of(layer, VALUES, head));
    add_splits<4>(sum, merge.stats, merge.outputs, step.splits, all_splits, 1, merge.row_max);
    EACH_BLOCK(i) sum.x[i] /= total;
  }
  EACH_BLOCK(i) sum.x[i] = refused ? QUIET_NAN : sum.x[i];
  store(sum, step.out[0], sequence, query_head, token);
}

// The first thread blocks merge the rows, and the rest commit. Their jobs are each key and value
// that enters the ring, then each sequence's length, and then each head's means.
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
  } else if ((job -= 2 * heads * entering) < layer.batch) {
    if (LANE) return;
    SequenceState& state = layer.sequences[job];
    state.length += step.spans[job].count;
    state.ring_start = MAX(state.ring_start, state.length - layer.ring);
  } else if ((job -= layer.batch) < heads && layer.means && step.tokens == 1) {
    fit_head(layer, step, job, step.spans[job / layer.heads]);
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
    v = dequantise(slab_of(layer, kind, job, position), kind, position % SLAB_TOKENS);
    if (layer.means && kind == KEYS) add_anchor(v, header_of(layer, job, position), position);
    if (layer.means) unsmooth(v, 1, means_of(layer, kind, job));
  }
  store(v, step.out[kind], sequence, job % layer.heads, token);
}
