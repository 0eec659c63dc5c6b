// How a page of 16 tokens is laid out, and how a warp expands it. Reference: attention/pages.py.
//
// A page is its codes, then fp16 scales [block][d, m][token]. The codes come in cells of 16
// channels, each in the order of the tensor cores' B operand, so a lane reads its eight codes with
// one load and nothing is transposed. It makes four pairs of them; pair 2j + c has, in half h,
//   of keys:    token 8j + g,       channel 4t + 2h + c     for lane 4g + t
//   of values:  token 8j + 2t + h,  channel 2g + c
// An operand is the two pairs of one j for keys, and of one c for values; f16 cells, which are used
// as they are, keep those side by side. No byte is shared between tokens, so writing one never
// touches another.
#pragma once
#include "attention/call.h"
#include "attention/halves.cuh"

#define CONSTANT static __device__ constexpr

// DIM is a define: any multiple of 16 up to MAX_HEAD_DIM.
constexpr int CELLS = DIM / 16, BLOCKS = (DIM + BLOCK_CHANNELS - 1) / BLOCK_CHANNELS;

CONSTANT int code_bits(int format) {
  return format == FORMAT_F16 ? 16 : format == FORMAT_Q8 ? 8 : 4;
}
CONSTANT int scale_count(int format) {
  return format == FORMAT_F16 ? 0 : format == FORMAT_Q4 ? 2 : 1;
}
CONSTANT int divide_up(int a, int b) { return (a + b - 1) / b; }
CONSTANT int code_bytes(int format) { return PAGE_TOKENS * DIM * code_bits(format) / 8; }
CONSTANT int page_bytes(int format) {
  return code_bytes(format) + BLOCKS * scale_count(format) * PAGE_TOKENS * 2;
}

// Which of a page's codes this is.
INLINE int code_index(int format, int kind, int token, int channel) {
  const int j = token >> 3, c = channel & 1, h = (kind == KEYS ? channel >> 1 : token) & 1;
  const int lane = kind == KEYS ? 4 * (token & 7) + (channel >> 2 & 3)
                                : 4 * (channel >> 1 & 7) + (token >> 1 & 3);
  const int pair = kind == VALUES && format == FORMAT_F16 ? 2 * c + j : 2 * j + c;
  return (channel >> 4) * 256 + lane * 8 + (code_bits(format) == 4 ? pair + 4 * h : 2 * pair + h);
}

// A block's `d` for each token. Its `m`, if any, follow.
INLINE uint16_t* scales_of(const uint8_t* page, int format, int block) {
  return (uint16_t*)(page + code_bytes(format)) + block * scale_count(format) * PAGE_TOKENS;
}

INLINE uint8_t* page_of(const Layer& layer, int kind, int64_t head, int position) {
  const int64_t page = head * divide_up(layer.capacity, PAGE_TOKENS) + position / PAGE_TOKENS;
  return layer.pages[kind] + page * page_bytes(layer.formats[kind]);
}

// Where the fp16 copy of a sink or a recent token is kept. `head` counts through the batch.
INLINE uint16_t* exact_row(const Layer& layer, int kind, int64_t head, int position) {
  const int slot = position < layer.sinks ? position : layer.sinks + position % layer.ring;
  return layer.exact + ((2 * head + kind) * (layer.sinks + layer.ring) + slot) * DIM;
}

INLINE uint16_t* copy_row(const Layer& layer, const Step& step, int kind, int64_t head, int token) {
  return step.staged_kv + ((2 * head + kind) * step.tokens + token) * DIM;
}

// The lane's two operands of a cell. fp16 0x6400 is 1024 with a last place of 1, so a small integer
// that is put in its low bits becomes 1024 plus that integer, with no conversion.
template <int FORMAT, int KIND>
INLINE uint4 expand(const uint8_t* page, int cell, int lane) {
  const int at = cell * 32 + lane;
  if constexpr (FORMAT == FORMAT_F16) return ((const uint4*)page)[at];
  uint32_t pairs[4];
  const uint16_t* scales = scales_of(page, FORMAT, cell / 2);
  UNROLL for (int j = 0; j < 2; j++) {
    uint32_t* codes = pairs + 2 * j;
    if constexpr (FORMAT == FORMAT_Q8) {
      const uint2 words = ((const uint2*)page)[at];
      const uint32_t word = (j ? words.y : words.x) ^ 0x80808080;  // adds 128 to each
      codes[0] = pair_subtract(__byte_perm(word, 0x64646464, 0x4140), 0x64806480);
      codes[1] = pair_subtract(__byte_perm(word, 0x64646464, 0x4342), 0x64806480);
    } else {
      const uint32_t word = ((const uint32_t*)page)[at] >> 8 * j;
      const uint32_t zero = FORMAT == FORMAT_Q4_0 ? 0x00080008 : 0;
      codes[0] = pair_subtract(mask_and_fill(word, 0x000f000f, 0x64006400), 0x64006400 + zero);
      // 0x5400 is 64 with a last place of 1/16, which suits the high nibbles.
      codes[1] = pair_subtract(mask_and_fill(word, 0x00f000f0, 0x54005400), 0x54005400 + 16 * zero);
    }
    const auto scale = [&](int first) {
      return KIND == KEYS ? twice(scales[first + 8 * j + lane / 4])
                          : ((const uint32_t*)(scales + first))[4 * j + lane % 4];
    };
    UNROLL for (int c = 0; c < 2; c++) {
      codes[c] = FORMAT == FORMAT_Q4 ? pair_fma(codes[c], scale(0), scale(PAGE_TOKENS))
                                     : pair_multiply(codes[c], scale(0));
    }
  }
  return {pairs[0], pairs[KIND == KEYS ? 1 : 2], pairs[KIND == KEYS ? 2 : 1], pairs[3]};
}
