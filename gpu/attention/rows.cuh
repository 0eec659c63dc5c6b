// What rows.cu and paged_rows.cu share: they convert queries before attention, and merge its
// splits.
//
// A thread block has ROW_WARPS warps, and a warp does one *job*, which is mostly one head's vector
// of one token. The launcher counts the jobs; warps beyond the last do nothing.
#pragma once
#include "attention/smoothing.cuh"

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

// A query is divided by a power of two that brings its peak to between QUERY_PEAK and twice that.
// So a query of any size keeps its precision: fp16 has room above, and 22 normal binades below.
constexpr float QUERY_PEAK = 256;
constexpr float MIN_QUERY_PEAK = 1e-20f;  // This keeps the divisor of an all-zero query above 0.
constexpr uint32_t EXPONENT_BITS = 0x7f800000;

// Stores a query in fp16, with the factors that turn its q·k into scale·(q·k + offset).
template <class AnyStep>
INLINE void store_query(Vector v, float offset, const AnyStep& step, int64_t at) {
  float peak = 0;
  EACH_BLOCK(i) peak = fmaxf(peak, fabsf(v.x[i]));
  const float unit =
      float_of(bits_of(fmaxf(warp_max(peak), MIN_QUERY_PEAK)) & EXPONENT_BITS) / QUERY_PEAK;
  EACH_BLOCK(i) v.x[i] /= unit;
  store_halves(v, step.fp16_queries + at * DIM);
  if (LANE < 2) step.logit_factors[2 * at + LANE] = (LANE ? offset : unit) * step.scale;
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

// Returns a query head's learned sink as a logit in base 2, or -inf if there is none. A learned
// sink takes a share of the softmax and has no value.
INLINE float sink_logit(const StridedTensor& logits, int query_head) {
  if (!logits.data) return MINUS_INFINITY;
  const int64_t at = query_head * logits.strides[1];
  if (logits.dtype == FLOAT32) return ((const float*)logits.data)[at] * LOG2_E;
  const uint16_t bits = ((const uint16_t*)logits.data)[at];
  return (logits.dtype == FLOAT16 ? from_half(bits) : from_bfloat(bits)) * LOG2_E;
}

// The log-sum-exp merge of split-KV: a row's output is the sum of its splits' rescaled outputs,
// over the sum of their rescaled denominators. The order is fixed, so every run gives the same
// bits.
struct RowMerge {
  const float2* stats;
  const float* outputs;
  float row_max;  // It starts as the learned sink.
  Vector sum;

  // Finds the maximum of `all_splits` splits, and sums the outputs of the first `splits`. `warps`
  // warps share the row, and the first of them gets the sum. All of a thread block's warps must
  // come here, for the barrier; one without a row passes 0 splits.
  __device__ __forceinline__ void add_outputs(int splits, int all_splits, int warps) {
    __shared__ float sums[ROW_WARPS][DIM];
    const int rank = WARP % warps;
    NO_UNROLL for (int first = LANE; first < all_splits; first += 8 * 32) {
      UNROLL for (int n = 0; n < 8; n++) {  // These eight loads are in flight together.
        row_max = fmaxf(row_max, stats[MIN(first + 32 * n, all_splits - 1)].x);
      }
    }
    row_max = warp_max(row_max);
    if (splits > 4 * warps) {
      add_splits<32 / BLOCKS>(sum, stats, outputs, rank, splits, warps, row_max);
    } else if (splits > 1) {
      add_splits<4>(sum, stats, outputs, rank, splits, warps, row_max);
    } else {
      add_splits<1>(sum, stats, outputs, rank, splits, warps, row_max);
    }
    if (warps == 1) return;
    EACH_HELD(i, c) sums[WARP][c] = sum.x[i];
    __syncthreads();
    if (rank) return;
    for (int other = 1; other < warps; other++)
      EACH_HELD(i, c) sum.x[i] += sums[WARP + other][c];
  }

  // Returns the rescaled denominators of the splits [first, end), summed.
  __device__ __forceinline__ float weight(int first, int end) const {
    float total = 0;
    NO_UNROLL for (int split = first + LANE; split < end; split += 32) {
      total += fast_exp2(stats[split].x - row_max) * stats[split].y;
    }
    return warp_sum(total);
  }
};
