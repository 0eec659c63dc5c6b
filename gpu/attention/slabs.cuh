// The layout of a slab of 16 tokens, and how a warp holds one token's vector.
// Reference: kvcodec/attention/slabs.py.
//
// A slab holds one head's keys, or its values: first the codes, then any fp16 scales [block][d, m]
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

CONSTANT int ceil_div(int a, int b) { return (a + b - 1) / b; }

// These count a head's fragments and quantisation blocks. The last block may have 16 channels.
constexpr int FRAGMENTS = DIM / 16, BLOCKS = ceil_div(DIM, BLOCK_CHANNELS);

// With smoothing, each page has a *header*: its keys' anchor in fp16, and then each key's gain.
constexpr int GAINS_AT = 2 * DIM, HEADER_BYTES = GAINS_AT + PAGE_TOKENS;

// Returns where the code of a token's channel lies in its slab, counted in codes of 4, 8 or 16
// bits.
INLINE int code_index(int bits, int kind, int token, int channel) {
  const int j = token >> 3, c = channel & 1, h = (kind == KEYS ? channel >> 1 : token) & 1;
  const int lane = kind == KEYS ? 4 * (token & 7) + (channel >> 2 & 3)
                                : 4 * (channel >> 1 & 7) + (token >> 1 & 3);
  const int pair = kind == VALUES && bits == 16 ? 2 * c + j : 2 * j + c;
  return (channel >> 4) * 256 + lane * 8 + (bits == 4 ? pair + 4 * h : 2 * pair + h);
}

// One head's vector of one token, spread over a warp. Lane l holds channel l of each block.
// Channels beyond the head's dimension are 0.
struct Vector {
  float x[BLOCKS];
};
#define LANE ((int)threadIdx.x % 32)
#define EACH_BLOCK(i) UNROLL for (int i = 0; i < BLOCKS; i++)
// This loops over the lane's channels that lie within the head.
#define EACH_HELD(i, channel) \
  EACH_BLOCK(i)               \
    if (const int channel = BLOCK_CHANNELS * i + LANE; channel < DIM)
