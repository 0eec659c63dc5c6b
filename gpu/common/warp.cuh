// The vector layer of tkv2/tile.h for the GPU, where each thread of a warp is one lane.
//
// All 32 threads must make every call together. native/vectors.h and native/words.h are the CPU
// twin, and say what each operation does. `min` and `max` are CUDA's own. Unlike the CPU, the GPU
// hides the latency of its loads by copying rows and rANS words to shared memory with cp.async.
#pragma once
#include "common/portable.h"
#include "common/rans.h"

#define ALL_LANES 0xffffffffu
#define VECS 1
#define OWN_LANES 1
#define OWNED(l) 0
#define FIRST_OWN_LANE (threadIdx.x % 32)
#define EACH_LANE(l) for ([[maybe_unused]] uint32_t l = FIRST_OWN_LANE, once = 1; once; once = 0)
#define ONE_LANE if (FIRST_OWN_LANE == 0)
#define LANE(vectors, l) (vectors)[0]

typedef uint32_t Uints;
typedef int32_t Ints;
typedef float Floats;
typedef bool Mask;

INLINE void sync_lanes() { __syncwarp(); }
INLINE Uints splat(uint32_t x) { return x; }
INLINE Floats splat_float(float x) { return x; }
INLINE Floats as_floats(Uints x) { return __uint_as_float(x); }
INLINE Uints as_uints(Floats x) { return __float_as_uint(x); }
INLINE Floats to_floats(Uints x) { return (float)(int32_t)x; }
INLINE Uints round_even(Floats x) { return __float2int_rn(x); }
INLINE Floats fmadd(Floats a, Floats b, Floats c) { return __fmaf_rn(a, b, c); }
INLINE Floats clamp(Floats x, float limit) { return fminf(fmaxf(x, -limit), limit); }
INLINE Mask less_than(Uints a, Uints b) { return a < b; }
INLINE Mask equal(Uints a, Uints b) { return a == b; }
INLINE Uints where(Mask mask, Uints a, Uints b) { return mask ? a : b; }
INLINE Uints min_signed(Uints a, Uints b) { return min((int32_t)a, (int32_t)b); }
INLINE Uints bit_length(Uints x) { return 32 - __clz(x); }
INLINE int any_lane(Mask mask) { return __any_sync(ALL_LANES, mask); }
INLINE uint32_t reduce_max(Uints x) { return __reduce_max_sync(ALL_LANES, x); }
INLINE uint32_t reduce_add(Uints x) { return __reduce_add_sync(ALL_LANES, x); }
INLINE uint32_t reduce_or(Uints x) { return __reduce_or_sync(ALL_LANES, x); }

// The compiler takes a shuffle's result for a new value, and so keeps it in a register for the loop
// that follows. It would otherwise compute `x` anew there, or load it from where it was spilled.
INLINE Uints keep_in_register(Uints x) { return __shfl_sync(ALL_LANES, x, FIRST_OWN_LANE); }

INLINE Floats magnitude(Floats x) { return fabsf(x); }

INLINE Floats max_magnitude(Floats peak, Floats x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(x)));
  return peak;
}

INLINE Floats from_f16(Uints element) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)element));
  return value;
}

INLINE Uints to_bf16s(Floats low, Floats high) {
  uint32_t word;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

INLINE Uints to_f16s(Floats low, Floats high) {
  uint32_t word;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

INLINE uint32_t shared_address(const void* pointer) {
  return (uint32_t)__cvta_generic_to_shared(pointer);
}

INLINE uint32_t lanes_before() {
  uint32_t mask;
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(mask));
  return mask;
}

// The frequency tables, in shared memory. An encoder also has ceil(2^42 / f) for each frequency f.
typedef struct {
  const uint32_t* entries;
  const uint2* reciprocals;
} Family;

// A table is given by its offset in bytes, which saves an instruction for each symbol.
#define OFFSETS_PER_ENTRY 4

INLINE Uints look_up(Family family, Uints table, Uints index) {
  return *(const uint32_t*)((const char*)family.entries + (table + 4 * index));
}

// Divides by multiplying with the reciprocal: (x * reciprocal) >> 42, in 32-bit halves. That is
// exact, since the reciprocal is under 1 too large, which adds under x / 2^42 <= 1 / divisor.
INLINE Uints quotient(Family family, Uints x, Uints divisor) {
  const uint2 reciprocal = family.reciprocals[divisor];
  return (x * reciprocal.y + __umulhi(x, reciprocal.x)) >> 10;
}

// A source's rows wait in a queue in shared memory, so that several loads are under way without
// taking registers. The queue has room for the row being read and for those ahead of it.
#define ROWS_AHEAD 3
#define QUEUE_ROWS (ROWS_AHEAD + 1)
#define QUEUE_ROW_BYTES (32 * 8)
#define QUEUE_BYTES (QUEUE_ROWS * QUEUE_ROW_BYTES)

typedef struct {
  int64_t first, second;  // the words' offsets from a row's address
  uint32_t queue;         // the address of this lane's two words in the queue's first row
  bool present;           // whether the tile has this lane
} WordPair;

INLINE void open_word_pair(WordPair* word_pair, const int64_t* first, const int64_t* second,
                           uint32_t lanes, void* queue) {
  *word_pair = {*first, *second, queue ? shared_address(queue) + 8 * FIRST_OWN_LANE : 0,
                FIRST_OWN_LANE < lanes};
  if (!queue) return;
  uint64_t* own = (uint64_t*)queue + FIRST_OWN_LANE;
  UNROLL for (int row = 0; row < QUEUE_ROWS; row++) own[32 * row] = 0;
}

INLINE void prefetch_word_pair(const WordPair* word_pair, char* const* addresses, uint32_t row,
                               int wanted) {
  if (wanted && word_pair->present)
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 4; cp.async.ca.shared.global [%0 + 4], [%2], 4;" ::
            "r"(word_pair->queue + row % QUEUE_ROWS * QUEUE_ROW_BYTES),
        "l"(addresses[row] + word_pair->first), "l"(addresses[row] + word_pair->second));
  asm volatile("cp.async.commit_group;");
}

INLINE void load_word_pair(const WordPair* word_pair, char* const*, uint32_t row,
                           Uints words[2][VECS]) {
  asm volatile("cp.async.wait_group %3; ld.shared.v2.u32 {%0, %1}, [%2];"
               : "=r"(words[0][0]), "=r"(words[1][0])
               : "r"(word_pair->queue + row % QUEUE_ROWS * QUEUE_ROW_BYTES), "n"(ROWS_AHEAD));
}

INLINE void store_word_pair(const WordPair* word_pair, char* row, Uints words[2][VECS]) {
  if (!word_pair->present) return;
  asm volatile("st.global.u32 [%0], %1;" ::"l"(row + word_pair->first), "r"(words[0][0]));
  asm volatile("st.global.u32 [%0], %1;" ::"l"(row + word_pair->second), "r"(words[1][0]));
}

// rANS words reach a ring of four segments in shared memory, well before they are needed. Beyond
// the tile's end the ring fills with zeros, and nothing is read from global memory.
#define SEGMENT_BYTES (2 * RANS_BURST_WORDS)
#define READER_BYTES (4 * SEGMENT_BYTES)

typedef struct {
  const char* source;     // the word stream, from a multiple of 8 bytes before it
  uint32_t ring;          // the ring's address in shared memory
  uint32_t at, end;       // in bytes from `source`
  uint32_t next_segment;  // when `at` gets here, the segment behind it can be replaced
} WordReader;

// Starts the copy of the segment at `offset`, 8 bytes a lane. A copy of 0 bytes writes zeros, but
// still needs an address within the tile; if the tile has no words, that is in its states.
INLINE void fetch_segment(const WordReader* reader, uint32_t offset) {
  offset += 8 * FIRST_OWN_LANE;
  const bool inside = offset < reader->end;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2; cp.async.commit_group;" ::"r"(
                   reader->ring + offset % READER_BYTES),
               "l"(reader->source + (inside ? offset : 0) - 8 * (reader->end == 0)),
               "r"(inside ? 8 : 0)
               : "memory");
}

INLINE void await_segments() {  // all but the two newest
  asm volatile("cp.async.wait_group 2;" ::: "memory");
  __syncwarp();
}

// `end` must be aligned to 8 bytes.
INLINE void open_reader(WordReader* reader, const uint16_t* words, const uint16_t* end,
                        uint8_t* buffer) {
  const char* source = (const char*)((uint64_t)words & ~(uint64_t)7);
  *reader = {source, shared_address(buffer), (uint32_t)((const char*)words - source),
             (uint32_t)((const char*)end - source), SEGMENT_BYTES};
  UNROLL for (int segment = 0; segment < 4; segment++)
      fetch_segment(reader, segment * SEGMENT_BYTES);
  await_segments();
}

INLINE void ensure_words(WordReader* reader) {
  if (UNLIKELY(reader->at >= reader->next_segment)) {
    __syncwarp();
    fetch_segment(reader, reader->next_segment + READER_BYTES - SEGMENT_BYTES);
    reader->next_segment += SEGMENT_BYTES;
    await_segments();
  }
}

// As in DietGPU, a ballot finds the lanes that need a word, and each counts those before it.
INLINE Uints renormalise(WordReader* reader, Uints state) {
  const bool low = state < RANS_L;
  const uint32_t readers = __ballot_sync(ALL_LANES, low);
  const uint32_t mine = (reader->at + 2 * __popc(readers & lanes_before())) % READER_BYTES;
  reader->at += 2 * __popc(readers);
  uint32_t word;  // every lane loads one, which is cheaper than a branch
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(reader->ring + mine));
  return low ? state * (1 << 16) + word : state;
}

INLINE int close_reader(WordReader* reader) {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
  return reader->at == reader->end;
}

typedef struct {
  uint8_t* out;
  uint32_t at, overflowed;  // `at` in bytes
} WordWriter;

INLINE void open_writer(WordWriter* writer, uint8_t* out, uint32_t room) {
  // The shuffle keeps the compiler from working the address out anew for every word.
  *writer = {(uint8_t*)__shfl_sync(ALL_LANES, (uint64_t)out, 0), room, 0};
}

INLINE void ensure_room(WordWriter* writer) {
  if (UNLIKELY(writer->at < SEGMENT_BYTES)) writer->at = SEGMENT_BYTES, writer->overflowed = 1;
}

// The store and the shift are predicated, so that the warp does not branch.
INLINE Uints renormalise_out(WordWriter* writer, Uints state, Mask full) {
  const uint32_t writers = __ballot_sync(ALL_LANES, full);
  writer->at -= 2 * __popc(writers);
  uint8_t* mine = writer->out + (writer->at + 2 * __popc(writers & lanes_before()));
  asm volatile(
      "{ .reg .pred full; setp.ne.u32 full, %2, 0; @full st.global.u16 [%1], %0; @full shr.u32 %0, "
      "%0, 16; }"
      : "+r"(state)
      : "l"(mine), "r"((uint32_t)full));
  return state;
}
