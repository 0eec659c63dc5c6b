// A PagedCache's kernels before and after the attention of paged_tiles.cu.
// Reference: kvcodec/attention/paged_cpu.py.
//
// A step launches these in order:
//   begin_ragged  plans the work, quantises the new tokens, and converts the queries to fp16
//   attend_pages  in paged_tiles.cu, once for each phase: leaves the splits' partial results
//   end_ragged    merges the splits by log-sum-exp
// `dequantise_pages` stands alone. call.h has the layouts, and kvcodec/attention/paged_cuda.py
// counts the jobs.
//
// The batch is read only here, on the device, so one captured graph serves any mix of sequences.
// Nothing in it is trusted: a sequence that it describes wrongly gets NaN, and no access leaves the
// pool.
// Defines: DIM, KEY_FORMAT and VALUE_FORMAT.
#include "attention/paged.cuh"
#include "attention/rows.cuh"

// A split has at least this many keys. Shorter ones would cost more to merge than they save.
constexpr int MIN_SPLIT_KEYS = 64;

// Returns a sequence's plan, but for its splits: those are 0, or -1 if it is described wrongly.
INLINE SequencePlan read_sequence(const RaggedStep& step, int sequence) {
  const int first = step.query_starts[sequence], end = step.query_starts[sequence + 1];
  const int length = step.lengths[sequence];
  if (length == 0) return {};  // padding
  const bool right = 0 <= first && first <= end && end <= step.tokens &&
                     end - first <= MIN(length, step.max_query_tokens) &&
                     (length - 1) / PAGE_TOKENS < step.table_width;
  if (!right) return {{}, 0, -1};
  return {{length - (end - first), end - first}, first};
}

// What attention over one sequence takes.
struct Work {
  int phase, rows, row_tiles, keys;

  __device__ Work(const RaggedStep& step, TokenSpan span) {
    rows = span.count * step.group, phase = rows > step.max_decode_rows ? PREFILL : DECODE;
    row_tiles = ceil_div(rows, step.tilings[phase].block_rows);
    keys = MIN(span.start, step.window - 1) + span.count;
  }
  __device__ float cost(int of_phase) const {
    return phase == of_phase ? (float)row_tiles * keys : 0;
  }
};

// Returns `total` plus the `x` of the lower lanes, and then adds all lanes' `x` to `total`.
INLINE int running_sum(int& total, int x) {
  int sum = x;
  UNROLL for (int d = 1; d < 32; d *= 2) {
    const int lower = __shfl_sync(ALL_LANES, sum, MAX(LANE - d, 0));
    sum += LANE >= d ? lower : 0;
  }
  const int before = total + sum - x;
  total += __shfl_sync(ALL_LANES, sum, 31);
  return before;
}

// One warp gives each sequence splits in proportion to its keys, so that work items are about
// equally long however uneven the batch is. Rounding adds at most one split to a sequence's share,
// which bounds the grids and the workspace.
INLINE void plan_batch(const RaggedStep& step) {
  float decode_cost = 0, prefill_cost = 0;
  bool ordered = true;  // Otherwise sequences could overlap, and need more than that bound.
  PARTLY_UNROLL for (int sequence = LANE; sequence < step.sequences; sequence += 32) {
    const Work work(step, read_sequence(step, sequence).span);
    decode_cost += work.cost(DECODE), prefill_cost += work.cost(PREFILL);
    ordered &= step.query_starts[sequence] <= step.query_starts[sequence + 1];
  }
  decode_cost = warp_sum(decode_cost), prefill_cost = warp_sum(prefill_cost);
  ordered = __ballot_sync(ALL_LANES, !ordered) == 0;

  int items[2] = {}, partials = 0;
  NO_UNROLL for (int first = 0; first <= step.sequences; first += 32) {
    const int sequence = first + LANE;
    SequencePlan plan = {{}, 0, -1};
    if (ordered && sequence < step.sequences) plan = read_sequence(step, sequence);
    const Work work(step, plan.span);
    if (work.rows) {
      const float share = work.keys / (work.phase == DECODE ? decode_cost : prefill_cost);
      const int wanted = rintf(share * step.tilings[work.phase].busy_items);
      plan.splits = MAX(MIN(MIN(wanted, work.keys / MIN_SPLIT_KEYS), step.max_splits), 1);
    }
    plan.first_partial = running_sum(partials, work.rows * plan.splits);
    UNROLL for (int phase = DECODE; phase <= PREFILL; phase++) {
      const int own = phase == work.phase ? work.row_tiles * plan.splits : 0;
      const int before = running_sum(items[phase], own);
      if (sequence > step.sequences) continue;
      step.first_items[phase * (step.sequences + 1) + sequence] = before;
    }
    if (sequence < step.sequences) step.plans[sequence] = plan;
  }
}

INLINE bool is_written(const RaggedStep& step, int token) {
  return !step.slots || step.slots[token] >= 0;
}

template <class Format>
INLINE void write_nan(uint8_t* slab, int kind, int token) {
  for (int i = LANE; i < Format::FACTORS; i += 32) Format::factor(slab, kind, token, i) = FP16_NAN;
}

// Smooths one new key or value, and quantises it into its page. One that is NaN or too large is
// stored as NaN.
INLINE void write_token(const PagePool& pool, const RaggedStep& step, int64_t job) {
  const int token = pop_index(job, step.tokens), kind = pop_index(job, 2), head = job;
  Vector v = load(step.new_kv[kind], 0, head, token);
  const bool written = is_written(step, token);
  const int sequence = range_of(step.query_starts, step.sequences, token);
  if (!written || sequence < 0 || sequence == step.sequences) return;
  const SequencePlan plan = read_sequence(step, sequence);
  const int own_token = token - plan.first_token, position = plan.span.start + own_token;
  if (own_token < 0 || own_token >= plan.span.count) return;
  const int number = step.block_table[sequence * step.table_stride + position / PAGE_TOKENS];
  if (!in_pool(pool, number)) return;
  uint8_t* const page = page_at(pool, number, head);

  hadamard(v);
  if (kind == KEYS) {
    // If this step brings the page's first key too, its anchor may not be stored yet.
    const int offset = position % PAGE_TOKENS;
    const Vector anchor = offset <= own_token && is_written(step, token - offset)
                              ? anchor_of(load(step.new_kv[KEYS], 0, head, token - offset))
                              : load_halves((const uint16_t*)page);
    if (offset == 0) store_halves(anchor, (uint16_t*)page);
    subtract_anchor(v, anchor, page, position);
  }
  uint8_t* const slab = slab_in(page, kind, position);
  if (all_within(v, limit_of(kind))) return quantise(v, slab, kind, position % SLAB_TOKENS);
  if (kind == KEYS) return write_nan<KeyFormat>(slab, KEYS, position % SLAB_TOKENS);
  write_nan<ValueFormat>(slab, VALUES, position % SLAB_TOKENS);
}

// The rotation H is orthonormal, so q·k = Hq·Hk.
INLINE void prepare_query(const RaggedStep& step, int64_t at) {
  int64_t head = at;
  const int member = pop_index(head, step.group), token = pop_index(head, step.tokens);
  Vector v = load(step.queries, 0, head * step.group + member, token);
  hadamard(v);
  store_query(v, 0, step, at);
}

// The jobs are the plan, then each new key and value if there are any, and then each row.
KERNEL begin_ragged(const __grid_constant__ PagePool pool,
                    const __grid_constant__ RaggedStep step) {
  const int64_t per_kind = (int64_t)pool.heads * step.tokens, job = JOB - 1;
  const int64_t vectors = step.new_kv[KEYS].data ? 2 * per_kind : 0;
  if (job < 0) {
    if (step.group) plan_batch(step);
  } else if (job < vectors) {
    write_token(pool, step, job);
  } else if (job - vectors < per_kind * step.group) {
    prepare_query(step, job - vectors);
  }
}

// `merge_warps` warps share each row. A token that belongs to no sequence gets zeros.
KERNEL end_ragged(const __grid_constant__ PagePool pool, const __grid_constant__ RaggedStep step) {
  int64_t job = JOB / step.merge_warps;
  const int query_head = pop_index(job, pool.heads * step.group), token = job;
  const int sequence = range_of(step.query_starts, step.sequences, token);
  SequencePlan plan = {};
  if (token < step.tokens && sequence >= 0 && sequence < step.sequences)
    plan = step.plans[sequence];
  const int row = (token - plan.first_token) * step.group + query_head % step.group;
  const int splits = MAX(plan.splits, 0);
  const int64_t partial =
      (int64_t)(query_head / step.group) * step.partials + plan.first_partial + row * splits;
  const float sink = sink_logit(step.sink_logits, query_head);
  RowMerge merge = {(const float2*)step.split_stats + partial, step.split_outputs + partial * DIM,
                    sink};
  merge.add_outputs(splits, splits, step.merge_warps);
  if (WARP % step.merge_warps || token >= step.tokens) return;
  const float total = merge.weight(0, splits) + fast_exp2(sink - merge.row_max);
  hadamard(merge.sum);
  EACH_BLOCK(i) merge.sum.x[i] = splits ? merge.sum.x[i] / total : plan.splits ? QUIET_NAN : 0;
  store(merge.sum, step.out[0], 0, query_head, token);
}

// Writes whole pages' keys and values as [sequences, heads, PAGE_TOKENS, dim]. Each sequence is one
// page here, and its tokens beyond `lengths` get zeros.
KERNEL dequantise_pages(const __grid_constant__ PagePool pool,
                        const __grid_constant__ RaggedStep step) {
  int64_t job = JOB;
  const int token = pop_index(job, PAGE_TOKENS), kind = pop_index(job, 2);
  const int head = pop_index(job, pool.heads);
  if (job >= step.sequences) return;
  const int number = step.block_table[job];
  Vector v = {};
  if (token < step.lengths[job] && in_pool(pool, number)) {
    uint8_t* const page = page_at(pool, number, head);
    v = dequantise(slab_in(page, kind, token), kind, token % SLAB_TOKENS);
    if (kind == KEYS) add_anchor(v, page, token);
    hadamard(v);
  } else if (token < step.lengths[job]) {
    EACH_BLOCK(i) v.x[i] = QUIET_NAN;
  }
  store(v, step.out[kind], job, head, token);
}
