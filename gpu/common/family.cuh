// The arithmetic of a rANS step (common/rans.h), with the frequency tables in shared memory. It is
// part of common/warp.cuh, and native/words.h has its plainer twin for the CPU.
#pragma once

// These are variables, for the reason given at BYTES_PER_WORD.
__constant__ int32_t SYMBOL_WEIGHTS = 1 << 24, OFFSET_WEIGHTS = 9 << 16 | 1 << 8;
__constant__ uint32_t UP_TO_CUMULATIVE = 1 << 11;

// The frequency tables, by their address in shared memory.
typedef uint32_t Family;

INLINE Family family_at(const void* tables) { return same_in_all_lanes(shared_address(tables)); }

// A table is given by its offset in bytes, which saves an instruction for each symbol.
#define OFFSETS_PER_CELL 4
#define OFFSETS_PER_ENTRY 8

// A decoding table's offset is a multiple of its size, so one operation masks and adds.
INLINE Uints look_up_cell(Family family, Uints table, Uints state) {
  uint32_t cell;
  asm("ld.shared.u32 %0, [%1];"
      : "=r"(cell)
      : "r"(family + (table | (4 * state & (4 << SCALE_BITS) - 1))));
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
  uint32_t reciprocal;  // the low 32 bits of ceil(2^42 / f)
  // From the top: 2^SCALE_BITS - f in 10 bits, 1 for the escape, c in 10, and the reciprocal's
  // rest.
  uint32_t fields;
} Entry;

INLINE Entry look_up_entry(Family family, Uints table, Uints index) {
  Entry entry;  // In C++, the compiler would add `family` to `table` first, in an instruction more.
  asm volatile(
      "{ .reg .u32 at; mad.lo.u32 at, %4, 8, %3; add.u32 at, at, %2;"
      "  ld.shared.v2.u32 {%0, %1}, [at]; }"
      : "=r"(entry.reciprocal), "=r"(entry.fields)
      : "r"(family), "r"(table), "r"(index));
  return entry;
}

INLINE Uints escape_mark(Entry entry) { return entry.fields & 1 << 21; }
INLINE Uints highest_state(Entry entry) { return ~(entry.fields & 0xffc00000); }

// Takes the step x / f * M + x % f + c, as x + c + x / f * (M - f). It divides by multiplying with
// the reciprocal, in 32-bit halves. That is exact, since the reciprocal is under 1 too large, which
// adds under x / 2^42 <= 1 / f.
INLINE Uints push_symbol(Uints state, Entry entry) {
  const uint32_t quotient =
      (state * (entry.fields & 0x7ff) + __umulhi(state, entry.reciprocal)) >> 10;
  return quotient * (entry.fields >> 22) + (state + (entry.fields * UP_TO_CUMULATIVE >> 22));
}
