// The entropy coder of TKV2: interleaved rANS with static frequency tables.
//
// As in ryg_rans (rans_word_sse41.h) and DietGPU, a state has 32 bits and is renormalised 16 bits
// at a time. A tile has 32 states, one to a lane, which share one stream of words. A table has
// M = 2^SCALE_BITS cells, and a symbol with frequency f and cumulative frequency c owns cells
// [c, c + f). With x as the state, one step is:
//
//   decode:  cell = x % M;  x = f * (x / M) + cell - c;  if (x < RANS_L) x = x << 16 | next word
//   encode:  if (x >= f * 2^32 / M) write x & 0xffff, x >>= 16;  x = x / f * M + x % f + c
//
// n raw bits, for n <= 16, go through the same states as a symbol with f = 1 and M = 2^n. All lanes
// take a step together, and those that renormalise use consecutive words in the order of the
// lanes. rANS is last in, first out, so the encoder runs backwards. docs/formats/tkv2.md specifies
// the steps, and the class `States` in tests/support/tkv2_reference.py is the plain decoder.
#pragma once

#define SCALE_BITS 10
#define RANS_L 65536u  // a state lies in [RANS_L, 2^32), and starts and ends at RANS_L
// Readers and writers check their bounds once in four steps, which move at most this many words.
#define RANS_BURST_WORDS (4 * 32)
