// The formats, each one struct. docs/formats/attention.md defines them.
// Reference: kvcodec/attention/formats.py, whose bits these match, and whose classes share the
// names.
//
// The kernels know a format only by these members:
//   SLAB_BYTES, LIMIT   a slab's size, and the largest magnitude that it holds
//   write, read         quantise and dequantise one token's Vector; all 32 lanes call them together
//   fragment            dequantises a lane's share of a fragment: the B operands (x, y) and (z, w)
//   FACTORS, factor     the fp16 numbers which, set to 0 or NaN, make a whole token that
//
// Defines: KEY_FORMAT and VALUE_FORMAT, the names of two of the structs.
#pragma once
#include "attention/slabs.cuh"

#define MEMBER static __device__ __forceinline__

struct F16 {
  static constexpr int SLAB_BYTES = SLAB_TOKENS * DIM * 2, LIMIT = FP16_MAX, FACTORS = DIM;

  MEMBER uint16_t& factor(uint8_t* slab, int kind, int token, int channel) {
    return ((uint16_t*)slab)[code_index(16, kind, token, channel)];
  }
  MEMBER void write(const Vector& v, uint8_t* slab, int kind, int token) {
    EACH_HELD(i, c) factor(slab, kind, token, c) = to_half(v.x[i]);
  }
  MEMBER Vector read(uint8_t* slab, int kind, int token) {
    Vector v = {};
    EACH_HELD(i, c) v.x[i] = from_half(factor(slab, kind, token, c));
    return v;
  }
  template <int KIND>
  MEMBER uint4 fragment(const uint8_t* slab, int frag, int lane) {
    return ((const uint4*)slab)[frag * 32 + lane];
  }
};

// Codes become fp16 without a conversion instruction. The last place of fp16 1024 is worth 1, so a
// small integer that is put in its low bits makes 1024 plus that integer, and a subtraction leaves
// the integer. The last place of 64 is worth 1/16, which does the same for a high nibble in place.
constexpr uint32_t HALF2_1024 = 0x64006400, HALF2_64 = 0x54005400;

// What a quantiser makes of a Vector. With one scale to a head, only the first `d` counts.
struct Quantised {
  int codes[BLOCKS];
  uint16_t d[BLOCKS], m[BLOCKS];
};

enum ScaleSpan { PER_BLOCK, PER_HEAD };

// Stores codes of BITS bits that mean `(code - ZERO)·d`, plus `m` if there are two SCALES. `Format`
// adds `quantise`. Codes of 8 bits are signed. Those of 5 or 6 keep their low four bits as 4-bit
// codes do. Their high bits follow as further fragments, in which one nibble has those of SHARING
// consecutive fragments' codes at its place.
template <class Format, int BITS, int ZERO, int SCALES, ScaleSpan SPAN>
struct Integers {
  static constexpr int WIDTH = BITS == 8 ? 8 : 4, HIGH_BITS = BITS - WIDTH;
  static constexpr int SHARING = HIGH_BITS ? 4 / HIGH_BITS : 1;
  static constexpr int HIGH_FRAGMENTS = HIGH_BITS ? ceil_div(FRAGMENTS, SHARING) : 0;
  static constexpr int CODE_BYTES = (FRAGMENTS + HIGH_FRAGMENTS) * 256 * WIDTH / 8;
  static constexpr int FACTORS = (SPAN == PER_HEAD ? 1 : BLOCKS) * SCALES;
  static constexpr int SLAB_BYTES = CODE_BYTES + FACTORS * SLAB_TOKENS * 2, LIMIT = MAX_QUANTISED;

  // Returns a block's scale `d` for each of the slab's tokens. Their minima `m`, if any, follow.
  MEMBER uint16_t* scales_of(const uint8_t* slab, int block) {
    return (uint16_t*)(slab + CODE_BYTES) + (SPAN == PER_HEAD ? 0 : block) * SCALES * SLAB_TOKENS;
  }
  MEMBER uint16_t& factor(uint8_t* slab, int kind, int token, int index) {
    return scales_of(slab, 0)[index * SLAB_TOKENS + token];
  }

  // Even lanes store their own nibble and the next lane's, where `held`.
  MEMBER void write_nibble(int nibble, uint8_t* slab, int kind, int token, int channel, bool held) {
    const int next = __shfl_xor_sync(ALL_LANES, nibble, 1);
    if (held && LANE % 2 == 0) slab[code_index(4, kind, token, channel) / 2] = nibble | next << 4;
  }
  MEMBER int read_nibble(const uint8_t* slab, int kind, int token, int channel) {
    const int at = code_index(4, kind, token, channel);
    return slab[at / 2] >> 4 * (at & 1) & 15;
  }

  MEMBER void write(const Vector& v, uint8_t* slab, int kind, int token) {
    const Quantised q = Format::quantise(v);
    int high[BLOCKS] = {};
    EACH_BLOCK(i) {
      const int channel = BLOCK_CHANNELS * i + LANE, frag = 2 * i + LANE / 16;
      if (WIDTH == 4) write_nibble(q.codes[i] & 15, slab, kind, token, channel, channel < DIM);
      if (WIDTH == 8 && channel < DIM) slab[code_index(8, kind, token, channel)] = q.codes[i];
      if (channel < DIM) high[2 * i / SHARING] |= q.codes[i] >> 4 << HIGH_BITS * (frag % SHARING);
      if (LANE < SCALES && (SPAN == PER_BLOCK || i == 0)) {
        scales_of(slab, i)[LANE * SLAB_TOKENS + token] = LANE ? q.m[i] : q.d[i];
      }
    }
    UNROLL for (int n = 0; n < HIGH_FRAGMENTS; n++) {
      const int nibble = high[n] | __shfl_xor_sync(ALL_LANES, high[n], 16);
      write_nibble(nibble, slab, kind, token, DIM + 16 * n + LANE, LANE < 16);
    }
  }

  MEMBER Vector read(const uint8_t* slab, int kind, int token) {
    Vector v = {};
    EACH_HELD(i, c) {
      int code = WIDTH == 8 ? (int8_t)slab[code_index(8, kind, token, c)]
                            : read_nibble(slab, kind, token, c);
      if (HIGH_BITS) {
        const int nibble = read_nibble(slab, kind, token, DIM + c / 16 / SHARING * 16 + c % 16);
        code |= (nibble >> HIGH_BITS * (c / 16 % SHARING) & (1 << HIGH_BITS) - 1) << 4;
      }
      v.x[i] = (code - ZERO) * from_half(scales_of(slab, i)[token]);
      if (SCALES == 2) v.x[i] += from_half(scales_of(slab, i)[SLAB_TOKENS + token]);
    }
    return v;
  }

  // Sets `pair[c]` to `code - ZERO` for this lane's pairs 2j + c of a fragment.
  MEMBER void code_pairs(uint32_t* pair, const uint8_t* slab, int frag, int j, int lane) {
    if constexpr (WIDTH == 8) {
      const uint2 words = ((const uint2*)slab)[frag * 32 + lane];
      const uint32_t word = (j ? words.y : words.x) ^ 0x80808080;  // adds 128 to each
      // Each code goes below 0x64, the high byte of 1024. Then 1024 + 128 is subtracted.
      pair[0] = sub_half2(__byte_perm(word, 0x64646464, 0x4140), HALF2_1024 + 0x00800080);
      pair[1] = sub_half2(__byte_perm(word, 0x64646464, 0x4342), HALF2_1024 + 0x00800080);
    } else {
      const uint32_t* words = (const uint32_t*)slab + lane;
      const uint32_t word = words[frag * 32] >> 8 * j;
      pair[0] = and_or(word, 0x000f000f, HALF2_1024), pair[1] = and_or(word, 0x00f000f0, HALF2_64);
      if (HIGH_BITS) {  // One shift brings the high bits of both pairs to just above their nibbles.
        constexpr uint32_t MASK = ((1 << HIGH_BITS) - 1) * 0x00100010;
        const int shift = 8 * j + HIGH_BITS * (frag % SHARING) - 4;
        const uint32_t stored = words[(FRAGMENTS + frag / SHARING) * 32];
        const uint32_t high = shift < 0 ? stored << -shift : stored >> shift;
        pair[0] = and_or(high, MASK, pair[0]), pair[1] = and_or(high, MASK << 4, pair[1]);
      }
      pair[0] = sub_half2(pair[0], HALF2_1024 + ZERO * 0x00010001);
      pair[1] = sub_half2(pair[1], HALF2_64 + ZERO * 0x00100010);
    }
  }

  template <int KIND>
  MEMBER uint4 fragment(const uint8_t* slab, int frag, int lane) {
    uint32_t pairs[4];
    const uint16_t* scales = scales_of(slab, frag / 2);
    UNROLL for (int j = 0; j < 2; j++) {
      uint32_t* pair = pairs + 2 * j;
      code_pairs(pair, slab, frag, j, lane);
      const auto scale = [&](int first) {
        return KIND == KEYS ? splat_half2(scales[first + 8 * j + lane / 4])
                            : ((const uint32_t*)(scales + first))[4 * j + lane % 4];
      };
      UNROLL for (int c = 0; c < 2; c++) {
        pair[c] = SCALES == 2 ? fma_half2(pair[c], scale(0), scale(SLAB_TOKENS))
                              : mul_half2(pair[c], scale(0));
      }
    }
    return {pairs[0], pairs[KIND == KEYS ? 1 : 2], pairs[KIND == KEYS ? 2 : 1], pairs[3]};
  }
};

INLINE int nearest_code(float x, uint16_t scale, float low, float high) {
  const float d = from_half(scale);
  return d == 0 ? 0 : (int)fminf(fmaxf(rintf(x / d), low), high);
}

struct Q8 : Integers<Q8, 8, 0, 1, PER_BLOCK> {
  MEMBER Quantised quantise(const Vector& v) {
    Quantised q = {};
    EACH_BLOCK(i) {
      q.d[i] = to_half(warp_max(fabsf(v.x[i])) / 127);
      q.codes[i] = nearest_code(v.x[i], q.d[i], -127, 127);
    }
    return q;
  }
};

struct Q4 : Integers<Q4, 4, 0, 2, PER_BLOCK> {
  MEMBER Quantised quantise(const Vector& v) {
    Quantised q = {};
    EACH_BLOCK(i) {
      // In a block of 16 channels, the upper lanes repeat the values of the lower ones.
      const bool held = BLOCK_CHANNELS * i + LANE < DIM;
      const float x = __shfl_sync(ALL_LANES, v.x[i], held ? LANE : LANE - 16);
      const float low = 0.0f - warp_max(-x);  // adding to 0 turns -0 into 0
      q.d[i] = to_half((warp_max(x) + 0.0f - low) / 15), q.m[i] = to_half(low);
      q.codes[i] = nearest_code(x - from_half(q.m[i]), q.d[i], 0, 15);
    }
    return q;
  }
};

struct Q4_0 : Integers<Q4_0, 4, 8, 1, PER_BLOCK> {
  MEMBER Quantised quantise(const Vector& v) {
    Quantised q = {};
    EACH_BLOCK(i) {
      // ggml takes the first peak's sign, and multiplies by the scale's inverse before rounding.
      const float x = v.x[i], peak = warp_max(fabsf(x));
      const int first = __ffs(__ballot_sync(ALL_LANES, fabsf(x) == peak)) - 1;
      const float scale = __shfl_sync(ALL_LANES, x, first) / -8;
      const float code = x * (scale == 0 ? 0 : 1 / scale) + 8.5f;
      q.d[i] = to_half(scale);
      // A subnormal scale has no finite inverse, so `code` may be infinite or NaN. That becomes 0.
      q.codes[i] = fabsf(code) < 256 ? MIN((int)code, 15) : 0;
    }
    return q;
  }
};

// One scale to a head. Its sign gives the lowest code, which is the farthest from ZERO, to the
// peak.
template <int BITS, int ZERO = 1 << (BITS - 1)>
struct HeadScaled : Integers<HeadScaled<BITS, ZERO>, BITS, ZERO, 1, PER_HEAD> {
  MEMBER Quantised quantise(const Vector& v) {
    float above = 0, below = 0;
    EACH_BLOCK(i) above = fmaxf(above, v.x[i]), below = fmaxf(below, -v.x[i]);
    above = warp_max(above), below = warp_max(below);
    Quantised q = {};
    q.d[0] = to_half((above > below ? -above : below) / ZERO + 0.0f);  // 0 turns -0 into 0
    EACH_BLOCK(i) q.codes[i] = nearest_code(v.x[i], q.d[0], -ZERO, ZERO - 1) + ZERO;
    return q;
  }
};
using Q5_H = HeadScaled<5>;
using Q6_H = HeadScaled<6>;

using KeyFormat = KEY_FORMAT;
using ValueFormat = VALUE_FORMAT;

INLINE int slab_bytes(int kind) {
  return kind == KEYS ? KeyFormat::SLAB_BYTES : ValueFormat::SLAB_BYTES;
}
INLINE float limit_of(int kind) { return kind == KEYS ? KeyFormat::LIMIT : ValueFormat::LIMIT; }
INLINE void quantise(const Vector& v, uint8_t* slab, int kind, int token) {
  if (kind == KEYS) return KeyFormat::write(v, slab, KEYS, token);
  ValueFormat::write(v, slab, VALUES, token);
}
INLINE Vector dequantise(uint8_t* slab, int kind, int token) {
  return kind == KEYS ? KeyFormat::read(slab, KEYS, token) : ValueFormat::read(slab, VALUES, token);
}
