// A warp's running softmax for 16·STRIPS rows, advanced one tile of keys at a time.
// The result for a row depends on where the tiles are cut, and on nothing else about the launch.
#pragma once
#include "attention/pages.cuh"

// Kept in shared memory, for want of registers.
struct Queries {
  uint4 operands[STRIPS][CELLS][32];
  float2 factors[STRIPS * 16];

  // Rows from `count` on are zero.
  __device__ void load(const uint16_t* halves, const float2* given, int count, int lane) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      UNROLL for (int cell = 0; cell < CELLS; cell++) {
        uint2 four[2] = {};
        UNROLL for (int half = 0; half < 2; half++) {
          const int row = 16 * strip + 8 * half + lane / 4;
          if (row < count) four[half] = ((const uint2*)(halves + row * DIM))[4 * cell + lane % 4];
        }
        // Even channels first, as in a cell of keys.
        operands[strip][cell][lane] = {
            __byte_perm(four[0].x, four[0].y, 0x5410), __byte_perm(four[1].x, four[1].y, 0x5410),
            __byte_perm(four[0].x, four[0].y, 0x7632), __byte_perm(four[1].x, four[1].y, 0x7632)};
      }
    }
    if (lane < STRIPS * 16) factors[lane] = lane < count ? given[lane] : float2{0, 0};
  }
};

// The lane's rows are `16·strip + 8·half + lane / 4`. Logits are in base 2.
#define EACH_ROW(strip, half) \
  UNROLL for (int strip = 0; strip < STRIPS; strip++) UNROLL for (int half = 0; half < 2; half++)
// A row's logits in `logits[strip][n][2·half + e]` are for the keys `8n + 2·(lane % 4) + e`.
#define EACH_KEY(n, e) UNROLL for (int n = 0; n < 2 * PAGES; n++) UNROLL for (int e = 0; e < 2; e++)

struct Softmax {
  float values[STRIPS][2 * CELLS][4];
  float top[STRIPS][2], total[STRIPS][2];  // each lane totals its own keys

  __device__ __forceinline__ Softmax() : values{}, total{} {
    EACH_ROW(strip, half) top[strip][half] = MINUS_INFINITY;
  }

  // If `masked`, then `sight(row)` gives a test of whether that row sees the tile's nth key.
  template <int KEY_FORM, int VALUE_FORM, int PAGES, class Sight>
  __device__ __forceinline__ void advance(const Queries& queries, const uint8_t* keys,
                                          const uint8_t* value_pages, float softcap, bool masked,
                                          Sight sight, int lane) {
    float logits[STRIPS][2 * PAGES][4] = {};
    UNROLL for (int cell = 0; cell < CELLS; cell++) {
      uint4 a[STRIPS];
      UNROLL for (int strip = 0; strip < STRIPS; strip++) {
        a[strip] = queries.operands[strip][cell][lane];
      }
      UNROLL for (int page = 0; page < PAGES; page++) {
        const uint4 b = expand<KEY_FORM, KEYS>(keys + page * page_bytes(KEY_FORM), cell, lane);
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
          multiply_add(logits[strip][2 * page], a[strip], b.x, b.y);
          multiply_add(logits[strip][2 * page + 1], a[strip], b.z, b.w);
        }
      }
    }
    EACH_ROW(strip, half) {
      const float2 factors = queries.factors[16 * strip + 8 * half + lane / 4];
      EACH_KEY(n, e) {
        float& logit = logits[strip][n][2 * half + e];
        logit = fmaf(logit, factors.x, factors.y);
      }
    }
    if (softcap > 0) {
      const float rate = 2 * 1.44269504f / softcap;  // tanh(x) = 1 - 2 / (e^2x + 1)
      EACH_ROW(strip, half)
        EACH_KEY(n, e) {
          float& logit = logits[strip][n][2 * half + e];
          logit = softcap - __fdividef(2 * softcap, power_of_two(logit * rate) + 1);
        }
    }
    if (masked) {
      EACH_ROW(strip, half) {
        const auto sees = sight(16 * strip + 8 * half + lane / 4);
        EACH_KEY(n, e) {
          if (!sees(8 * n + 2 * (lane % 4) + e)) logits[strip][n][2 * half + e] = MINUS_INFINITY;
        }
      }
    }
    weigh<PAGES>(logits);
    UNROLL for (int page = 0; page < PAGES; page++) {
      uint4 a[STRIPS];
      UNROLL for (int strip = 0; strip < STRIPS; strip++) {
        const float *low = logits[strip][2 * page], *high = logits[strip][2 * page + 1];
        a[strip] = {to_pair(low[0], low[1]), to_pair(low[2], low[3]), to_pair(high[0], high[1]),
                    to_pair(high[2], high[3])};
      }
      UNROLL for (int cell = 0; cell < CELLS; cell++) {
        const uint4 b =
            expand<VALUE_FORM, VALUES>(value_pages + page * page_bytes(VALUE_FORM), cell, lane);
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
          multiply_add(values[strip][2 * cell], a[strip], b.x, b.y);
          multiply_add(values[strip][2 * cell + 1], a[strip], b.z, b.w);
        }
      }
    }
  }

  // Turns logits into weights. A row's `top` is raised only by a logit well above it, which soon
  // stops happening, so most tiles skip rescaling the values. Weights stay below 2^SLACK.
  template <int PAGES>
  __device__ __forceinline__ void weigh(float (&logits)[STRIPS][2 * PAGES][4]) {
    constexpr float SLACK = 6;
    float peaks[STRIPS][2];
    bool raised = false;
    EACH_ROW(strip, half) {
      float& peak = peaks[strip][half] = MINUS_INFINITY;
      EACH_KEY(n, e) peak = fmaxf(peak, logits[strip][n][2 * half + e]);
      raised |= peak - top[strip][half] > SLACK;
    }
    if (__ballot_sync(ALL_LANES, raised)) {
      EACH_ROW(strip, half) {
        const float peak = lanes_max<4>(peaks[strip][half]), old = top[strip][half];
        const bool rises = peak - old > SLACK;
        const float decay = rises ? power_of_two(old - peak) : 1;
        top[strip][half] = rises ? peak : old;
        total[strip][half] *= decay;
        UNROLL for (int n = 0; n < 2 * CELLS; n++) {
          values[strip][n][2 * half] *= decay, values[strip][n][2 * half + 1] *= decay;
        }
      }
    }
    EACH_ROW(strip, half) {
      const float base = top[strip][half] == MINUS_INFINITY ? 0 : top[strip][half];
      EACH_KEY(n, e) {
        float& logit = logits[strip][n][2 * half + e];
        total[strip][half] += logit = power_of_two(logit - base);
      }
    }
  }

  // The first `count` rows, each `parts` entries after the one before.
  __device__ __forceinline__ void store(float2* weights, float* partials, int parts, int count,
                                        int lane) const {
    EACH_ROW(strip, half) {
      const int row = 16 * strip + 8 * half + lane / 4;
      const float sum = lanes_sum<4>(total[strip][half]);
      if (row >= count) continue;
      if (lane % 4 == 0) weights[row * parts] = {top[strip][half], sum};
      UNROLL for (int cell = 0; cell < CELLS; cell++) {
        const float *even = values[strip][2 * cell] + 2 * half,
                    *odd = values[strip][2 * cell + 1] + 2 * half;
        ((float4*)(partials + row * parts * DIM))[4 * cell + lane % 4] = {even[0], odd[0], even[1],
                                                                          odd[1]};
      }
    }
  }
};
