// The arithmetic of a rANS step (common/rans.h), with the frequency tables in shared memory. It is
// part of common/warp.cuh, and native/words.h has its plainer twin for the CPU.
#pragma once
#include "tkv2/jobs.h"

// These are variables, for the reason given at BYTES_PER_WORD.
__constant__ int32_t SYMBOL_WEIGHTS = 1 << 24, OFFSET_WEIGHTS = 9 << 16 | 1 << 8;
__constant__ int32_t CUMULATIVE_WEIGHTS = 1 << 16 | 16 << 8;
__constant__ uint32_t DOWN_FROM_TOP = -(1u << 22);

typedef struct {
  uint32_t address;  // of the frequency tables, in shared memory
  uint32_t addend;   // for encoders: what `push_symbol` adds to its product
} Family;

INLINE Family family_at(const void* tables, uint32_t lossless = 0) {
  return {same_in_all_lanes(shared_address(tables)),
          (uint32_t)(lossless ? TKV2_LOSSLESS_ADDEND : TKV2_LOSSY_ADDEND)};
}

// A table is given by its offset in bytes, which saves an instruction for each symbol.
#define OFFSETS_PER_CELL 4
#define OFFSETS_PER_ENTRY 8

// A decoding table's offset is a multiple of its size, so one operation masks and adds.
INLINE Uints look_up_cell(Family family, Uints table, Uints state) {
  uint32_t cell;
  asm("ld.shared.u32 %0, [%1];"
      : "=r"(cell)
      : "r"(family.address + (table | (4 * state & (4 << SCALE_BITS) - 1))));
  return cell;
}

// A cell has its symbol in the top byte, and its frequency in the lowest 11 bits. The bits between
// are chosen so that 9 times byte 2, plus byte 1, is its offset. A dot product then picks the
// offset and adds it, in one instruction. `cuda_decoding_table` in kvcodec/tkv2/family.py makes
// these.
INLINE Uints symbol_of(Uints cell) { return __dp4a((Ints)cell, SYMBOL_WEIGHTS, 0); }

INLINE Uints pop_symbol(Uints state, Uints cell) {
  return __dp4a((Ints)cell, OFFSET_WEIGHTS, (Ints)((cell & 0x7ff) * (state >> SCALE_BITS)));
}

// What an encoding step needs of a symbol with frequency f and cumulative frequency c. Its size is
// a compromise: every word more costs three cycles of bank conflicts, and every word less
// instructions. `cuda_encoding_table` in kvcodec/tkv2/family.py makes these.
typedef struct {
  uint32_t reciprocal;  // 2^(32 + shift) / f, rounded up or down
  // The top 10 bits are 2^SCALE_BITS - f, bit 7 marks the escape, and the lowest 5 are the shift.
  // The bits between are chosen so that 16 times byte 1, plus byte 2, is c.
  uint32_t fields;
  uint32_t addend;  // the family's, which is not in the table
} Entry;

#define FAMILY_ENTRY_WORDS ((TKV2_TABLES + 1) * TKV2_ENTRIES * OFFSETS_PER_ENTRY / 4)

INLINE Entry look_up_entry(Family family, Uints table, Uints index) {
  // In C++, the compiler would add the address to `table` first, in an instruction more.
  Entry entry = {0, 0, family.addend};
  asm volatile(
      "{ .reg .u32 at; mad.lo.u32 at, %4, 8, %3; add.u32 at, at, %2;"
      "  ld.shared.v2.u32 {%0, %1}, [at]; }"
      : "=r"(entry.reciprocal), "=r"(entry.fields)
      : "r"(family.address), "r"(table), "r"(index));
  return entry;
}

INLINE Uints escape_mark(Entry entry) { return entry.fields & 1 << 7; }

// This is f * 2^22 - 1, modulo 2^32.
INLINE Uints highest_state(Entry entry) { return (entry.fields >> 22) * DOWN_FROM_TOP - 1; }

// Takes the step x / f * M + x % f + c, as x + c + x / f * (M - f). It divides by multiplying with
// the reciprocal. In general that takes one of 33 bits. But a family has few frequencies, and with
// the right addend, 32 bits are exact for all of them. tests/tkv2/test_family.py proves it.
INLINE Uints push_symbol(Uints state, Entry entry) {
  const uint32_t scaled = ((uint64_t)state * entry.reciprocal + entry.addend) >> 32;
  const uint32_t quotient = __funnelshift_r(scaled, 0, entry.fields);
  return quotient * (entry.fields >> 22) +
         __dp4a((Ints)entry.fields, CUMULATIVE_WEIGHTS, (Ints)state);
}
