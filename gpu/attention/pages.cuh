// The layout of a page of 16 tokens, and its dequantisation into MMA fragments.
// Reference: kvcodec/attention/pages.py.
//
// A page holds one head's keys, or its values: first the codes, then fp16 scales [block][d, m]
// [token]. Its size is a multiple of 16 bytes, as cp.async needs. The codes come in *fragments* of
// 16 tokens by 16 channels, each the B operands of two MMAs. They lie in the order of the lanes, so
// a lane reads its eight codes with one load and nothing is transposed. It makes four half2 pairs
// of them. For lane 4g + t, half h of pair 2j + c is
//   of keys:    token 8j + g,       channel 4t + 2h + c
//   of values:  token 8j + 2t + h,  channel 2g + c
// An operand is the two pairs of one j for keys, and of one c for values. Fragments in f16, which
// are used as they are, keep those two side by side.
//
// No byte is shared between tokens, so writing one token never touches another.
// Defines: DIM, a multiple of 16 up to MAX_HEAD_DIM.
#pragma once
#include "attention/call.h"
#include "attention/ptx.cuh"

#define CONSTANT static __device__ constexpr

// These count a head's fragments and quantisation blocks. The last block may have 16 channels.
constexpr int FRAGMENTS = DIM / 16, BLOCKS = (DIM + BLOCK_CHANNELS - 1) / BLOCK_CHANNELS;

CONSTANT int code_bits(int format) {
  return format == FORMAT_F16 ? 16 : format == FORMAT_Q8 ? 8 : 4;
}
CONSTANT int scale_count(int format) {
  return format == FORMAT_F16 ? 0 : format == FORMAT_Q4 ? 2 : 1;
}
CONSTANT int ceil_div(int a, int b) { return (a + b - 1) / b; }
CONSTANT int code_bytes(int format) { return PAGE_TOKENS * DIM * code_bits(format) / 8; }
CONSTANT int page_bytes(int format) {
  return code_bytes(format) + BLOCKS * scale_count(format) * PAGE_TOKENS * 2;
}

// Returns where the code of a token's channel lies in its page, counted in codes.
INLINE int code_index(int format, int kind, int token, int channel) {
  const int j = token >> 3, c = channel & 1, h = (kind == KEYS ? channel >> 1 : token) & 1;
  const int lane = kind == KEYS ? 4 * (token & 7) + (channel >> 2 & 3)
                                : 4 * (channel >> 1 & 7) + (token >> 1 & 3);
  const int pair = kind == VALUES && format == FORMAT_F16 ? 2 * c + j : 2 * j + c;
  return (channel >> 4) * 256 + lane * 8 + (code_bits(format) == 4 ? pair + 4 * h : 2 * pair + h);
}

// Returns a block's scale `d` for each of the page's tokens. In q4, their minima `m` follow.
INLINE uint16_t* scales_of(const uint8_t* page, int format, int block) {
  return (uint16_t*)(page + code_bytes(format)) + block * scale_count(format) * PAGE_TOKENS;
}

// Here and below, `head` is `sequence * layer.heads + head in the sequence`.
INLINE uint8_t* page_of(const Layer& layer, int kind, int64_t head, int position) {
  const int64_t page = head * ceil_div(layer.capacity, PAGE_TOKENS) + position / PAGE_TOKENS;
  return layer.pages[kind] + page * page_bytes(layer.formats[kind]);
}

// Returns the exact copy of a sink, or of a token in the ring.
INLINE uint16_t* exact_row(const Layer& layer, int kind, int64_t head, int position) {
  const int index = position < layer.sinks ? position : layer.sinks + position % layer.ring;
  return layer.exact + ((2 * head + kind) * (layer.sinks + layer.ring) + index) * DIM;
}

// Returns the exact copy of one of this call's tokens, which enters the ring only in `end_step`.
INLINE uint16_t* staged_row(const Layer& layer, const Step& step, int kind, int64_t head,
                            int token) {
  return step.staged_kv + ((2 * head + kind) * step.tokens + token) * DIM;
}

// Codes become fp16 without a conversion instruction. The last place of fp16 1024 is worth 1, so a
// small integer that is put in its low bits makes 1024 plus that integer, and a subtraction leaves
// the integer. The last place of 64 is worth 1/16, which does the same for a high nibble in place.
constexpr uint32_t HALF2_1024 = 0x64006400, HALF2_64 = 0x54005400;

// Dequantises this lane's share of a fragment: the B operands (x, y) and (z, w) of two MMAs.
template <int FORMAT, int KIND>
INLINE uint4 load_fragment(const uint8_t* page, int frag, int lane) {
  const int at = frag * 32 + lane;
  if constexpr (FORMAT == FORMAT_F16) return ((const uint4*)page)[at];
  uint32_t pairs[4];
  const uint16_t* scales = scales_of(page, FORMAT, frag / 2);
  UNROLL for (int j = 0; j < 2; j++) {
    uint32_t* codes = pairs + 2 * j;
    if constexpr (FORMAT == FORMAT_Q8) {
      const uint2 words = ((const uint2*)page)[at];
      const uint32_t word = (j ? words.y : words.x) ^ 0x80808080;  // adds 128 to each
      // Each code goes below 0x64, the high byte of 1024. Then 1024 + 128 is subtracted.
      codes[0] = sub_half2(__byte_perm(word, 0x64646464, 0x4140), HALF2_1024 + 0x00800080);
      codes[1] = sub_half2(__byte_perm(word, 0x64646464, 0x4342), HALF2_1024 + 0x00800080);
    } else {
      const uint32_t word = ((const uint32_t*)page)[at] >> 8 * j;
      const uint32_t zero = FORMAT == FORMAT_Q4_0 ? 0x00080008 : 0;  // the code that means 0
      codes[0] = sub_half2(and_or(word, 0x000f000f, HALF2_1024), HALF2_1024 + zero);
      codes[1] = sub_half2(and_or(word, 0x00f000f0, HALF2_64), HALF2_64 + 16 * zero);
    }
    const auto scale = [&](int first) {
      return KIND == KEYS ? splat_half2(scales[first + 8 * j + lane / 4])
                          : ((const uint32_t*)(scales + first))[4 * j + lane % 4];
    };
    UNROLL for (int c = 0; c < 2; c++) {
      codes[c] = FORMAT == FORMAT_Q4 ? fma_half2(codes[c], scale(0), scale(PAGE_TOKENS))
                                     : mul_half2(codes[c], scale(0));
    }
  }
  return {pairs[0], pairs[KIND == KEYS ? 1 : 2], pairs[KIND == KEYS ? 2 : 1], pairs[3]};
}
