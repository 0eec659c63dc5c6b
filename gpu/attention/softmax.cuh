// FlashAttention's online softmax, for the 16·STRIPS rows of one warp.
// Reference: kvcodec/attention/reference.py.
//
// For each tile of keys the warp computes S = Q·Kᵀ, P = 2^(S - max) and O += P·V. The operands of
// both products are fp16, and the sums are f32. S, P and O stay in registers as MMA fragments, and
// K and V are dequantised from slabs in shared memory on their way there. A *strip* is the 16 rows
// of one MMA. Logits are in base 2. All 32 lanes must call each function together.
//
// A row's result depends on where the tiles are cut, and on nothing else about the launch.
// Defines: DIM and STRIPS.
#pragma once
#include "attention/formats.cuh"

// A warp's queries as A operands. They stay in shared memory, since the output fills the registers.
struct QueryFragments {
  uint4 operands[STRIPS][FRAGMENTS][32];
  float2 factors[STRIPS * 16];

  // Loads `count` rows of fp16 queries with their logit factors. The other rows become zero.
  __device__ void load(const uint16_t* queries, const float2* row_factors, int count, int lane) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      UNROLL for (int frag = 0; frag < FRAGMENTS; frag++) {
        uint2 quad[2] = {};  // four channels of each of the lane's two rows
        UNROLL for (int half = 0; half < 2; half++) {
          const int row = 16 * strip + 8 * half + lane / 4;
          if (row < count) quad[half] = ((const uint2*)(queries + row * DIM))[4 * frag + lane % 4];
        }
        // The even channels come first, as in a fragment of keys.
        operands[strip][frag][lane] = {
            __byte_perm(quad[0].x, quad[0].y, 0x5410), __byte_perm(quad[1].x, quad[1].y, 0x5410),
            __byte_perm(quad[0].x, quad[0].y, 0x7632), __byte_perm(quad[1].x, quad[1].y, 0x7632)};
      }
    }
    if (lane < STRIPS * 16) factors[lane] = lane < count ? row_factors[lane] : float2{0, 0};
  }
};

// The lane's rows are `16·strip + 8·half + lane / 4`.
#define EACH_ROW(strip, half) \
  UNROLL for (int strip = 0; strip < STRIPS; strip++) UNROLL for (int half = 0; half < 2; half++)
// A row's logits in `logits[strip][n][2·half + e]` are for the keys `8n + 2·(lane % 4) + e`.
#define EACH_KEY(n, e) UNROLL for (int n = 0; n < 2 * SLABS; n++) UNROLL for (int e = 0; e < 2; e++)

// The anchor that a tile's keys share, and the gains from its first key on.
struct TileAnchor {
  const uint8_t *vector, *gains;
};

struct OnlineSoftmax {
  float output[STRIPS][2 * FRAGMENTS][4];
  float row_max[STRIPS][2], row_sum[STRIPS][2];  // Each lane sums only its own keys until `store`.

  __device__ __forceinline__ OnlineSoftmax() : output{}, row_sum{} {
    EACH_ROW(strip, half) row_max[strip][half] = MINUS_INFINITY;
  }

  // Attends to SLABS slabs of keys and values. If ANCHOR, the keys share the `anchor`. If
  // `masked`, then `row_mask(row)(n)` tells whether that row sees the tile's nth key.
  template <class Keys, class Values, int SLABS, bool ANCHOR, class RowMask>
  __device__ __forceinline__ void add_tile(const QueryFragments& queries, const uint8_t* keys,
                                           const uint8_t* values, TileAnchor anchor, float softcap,
                                           bool masked, RowMask row_mask, int lane) {
    // S = Q·Kᵀ
    float logits[STRIPS][2 * SLABS][4] = {}, anchor_logits[STRIPS][4] = {};
    UNROLL for (int frag = 0; frag < FRAGMENTS; frag++) {
      uint4 a[STRIPS];
      UNROLL for (int strip = 0; strip < STRIPS; strip++) {
        a[strip] = queries.operands[strip][frag][lane];
      }
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        const uint4 b = Keys::template fragment<KEYS>(keys + slab * Keys::SLAB_BYTES, frag, lane);
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
          mma_m16n8k16(logits[strip][2 * slab], a[strip], b.x, b.y);
          mma_m16n8k16(logits[strip][2 * slab + 1], a[strip], b.z, b.w);
        }
      }
      if (ANCHOR) {  // It stands in all eight columns, so that each lane gets its rows' products.
        const uint2 quad = ((const uint2*)anchor.vector)[4 * frag + lane % 4];
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
          mma_m16n8k16(anchor_logits[strip], a[strip], __byte_perm(quad.x, quad.y, 0x5410),
                       __byte_perm(quad.x, quad.y, 0x7632));
        }
      }
    }
    float2 factors[STRIPS][2];
    EACH_ROW(strip, half) {
      factors[strip][half] = queries.factors[16 * strip + 8 * half + lane / 4];
      anchor_logits[strip][2 * half] *= factors[strip][half].x / UNIT_GAIN;
    }
    EACH_KEY(n, e) {
      const float gain =
          ANCHOR ? ((const uint16_t*)anchor.gains)[4 * n + lane % 4] >> 8 * e & 255 : 0;
      EACH_ROW(strip, half) {
        float &logit = logits[strip][n][2 * half + e], offset = factors[strip][half].y;
        if (ANCHOR) offset = fmaf(gain, anchor_logits[strip][2 * half], offset);
        logit = fmaf(logit, factors[strip][half].x, offset);
      }
    }
    if (softcap > 0) {
      // tanh(x) = 1 - 2 / (e^2x + 1). That loses the digits of a small x, which takes the series.
      // Both forms are computed, or the choice would compile to a branch for each logit.
      const float inverse = 1 / softcap;
      EACH_ROW(strip, half)
        EACH_KEY(n, e) {
          float& logit = logits[strip][n][2 * half + e];
          const float x = logit * inverse;
          const float series = logit * fmaf(x * x, -1.0f / 3, 1);
          const float closed = softcap - __fdividef(2 * softcap, fast_exp2(2 * LOG2_E * x) + 1);
          logit = fabsf(x) < 1.0f / 32 ? series : closed;
        }
    }
    if (masked) {
      EACH_ROW(strip, half) {
        const auto sees = row_mask(16 * strip + 8 * half + lane / 4);
        EACH_KEY(n, e) {
          if (!sees(8 * n + 2 * (lane % 4) + e)) logits[strip][n][2 * half + e] = MINUS_INFINITY;
        }
      }
    }
    exponentiate<SLABS>(logits);
    // O += P·V. The accumulators of S are laid out as A operands are, so P needs no shuffle.
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      uint4 a[STRIPS];
      UNROLL for (int strip = 0; strip < STRIPS; strip++) {
        const float *low = logits[strip][2 * slab], *high = logits[strip][2 * slab + 1];
        a[strip] = {to_half2(low[0], low[1]), to_half2(low[2], low[3]), to_half2(high[0], high[1]),
                    to_half2(high[2], high[3])};
      }
      UNROLL for (int frag = 0; frag < FRAGMENTS; frag++) {
        const uint4 b =
            Values::template fragment<VALUES>(values + slab * Values::SLAB_BYTES, frag, lane);
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
          mma_m16n8k16(output[strip][2 * frag], a[strip], b.x, b.y);
          mma_m16n8k16(output[strip][2 * frag + 1], a[strip], b.z, b.w);
        }
      }
    }
  }

  // Turns logits into weights, in place. Rescaling is conditional, as in FlashAttention-4:
  // `row_max` rises only for a logit more than RESCALE_THRESHOLD above it. That soon stops
  // happening, so most tiles leave the output alone. In return, weights reach 2^RESCALE_THRESHOLD,
  // which fp16 must hold.
  template <int SLABS>
  __device__ __forceinline__ void exponentiate(float (&logits)[STRIPS][2 * SLABS][4]) {
    constexpr float RESCALE_THRESHOLD = 6;
    float peaks[STRIPS][2];
    bool raised = false;
    EACH_ROW(strip, half) {
      float& peak = peaks[strip][half] = MINUS_INFINITY;
      EACH_KEY(n, e) peak = fmaxf(peak, logits[strip][n][2 * half + e]);
      raised |= peak - row_max[strip][half] > RESCALE_THRESHOLD;
    }
    if (__ballot_sync(ALL_LANES, raised)) {
      EACH_ROW(strip, half) {
        const float peak = warp_max<4>(peaks[strip][half]), old = row_max[strip][half];
        const bool rises = peak - old > RESCALE_THRESHOLD;
        const float rescale = rises ? fast_exp2(old - peak) : 1;
        row_max[strip][half] = rises ? peak : old;
        row_sum[strip][half] *= rescale;
        UNROLL for (int n = 0; n < 2 * FRAGMENTS; n++) {
          output[strip][n][2 * half] *= rescale, output[strip][n][2 * half + 1] *= rescale;
        }
      }
    }
    EACH_ROW(strip, half) {
      // A row that has seen no key yet must not compute -inf - -inf, which is NaN.
      const float base = row_max[strip][half] == MINUS_INFINITY ? 0 : row_max[strip][half];
      EACH_KEY(n, e) {
        float& logit = logits[strip][n][2 * half + e];
        row_sum[strip][half] += logit = fast_exp2(logit - base);
      }
    }
  }

  // Writes this split's max, sum and unnormalised output for the first `count` rows. Consecutive
  // rows lie `splits` entries apart.
  __device__ __forceinline__ void store(float2* stats, float* outputs, int splits, int count,
                                        int lane) const {
    EACH_ROW(strip, half) {
      const int row = 16 * strip + 8 * half + lane / 4;
      const float sum = warp_sum<4>(row_sum[strip][half]);
      if (row >= count) continue;
      if (lane % 4 == 0) stats[row * splits] = {row_max[strip][half], sum};
      UNROLL for (int frag = 0; frag < FRAGMENTS; frag++) {
        const float *even = output[strip][2 * frag] + 2 * half,
                    *odd = output[strip][2 * frag + 1] + 2 * half;
        ((float4*)(outputs + row * splits * DIM))[4 * frag + lane % 4] = {even[0], odd[0], even[1],
                                                                          odd[1]};
      }
    }
  }
};
