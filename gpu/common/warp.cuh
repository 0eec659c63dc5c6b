// The vector layer of tkv2_tile.h for the GPU, where each thread of a warp is one lane.
// native/vectors.h says what each operation does.
#pragma once
#include "common/portable.h"

#define ALL_LANES 0xffffffffu
#define VECS 1
#define OWN 1
#define OWNED(l) 0
#define FIRST_OWN_LANE (threadIdx.x % 32)
#define EACH_LANE(l) for ([[maybe_unused]] uint32_t l = FIRST_OWN_LANE, once = 1; once; once = 0)
#define ONE_LANE if (FIRST_OWN_LANE == 0)
#define LANE(vectors, l) (vectors)[0]

typedef uint32_t Uints;
typedef int32_t Ints;
typedef float Reals;
typedef bool Mask;

INLINE void sync_lanes() { __syncwarp(); }
INLINE Uints splat(uint32_t x) { return x; }
INLINE Reals splat_real(float x) { return x; }
INLINE Reals as_reals(Uints x) { return __uint_as_float(x); }
INLINE Uints as_uints(Reals x) { return __float_as_uint(x); }
INLINE Reals to_reals(Uints x) { return (float)(int32_t)x; }
INLINE Uints nearest(Reals x) { return __float2int_rn(x); }
INLINE Reals fused(Reals a, Reals b, Reals c) { return __fmaf_rn(a, b, c); }
INLINE Reals within(Reals x, float limit) { return fminf(fmaxf(x, -limit), limit); }
INLINE Mask below(Uints a, Uints b) { return a < b; }
INLINE Mask equal(Uints a, Uints b) { return a == b; }
INLINE Uints pick(Mask mask, Uints a, Uints b) { return mask ? a : b; }
INLINE Uints least(Uints a, Uints b) { return min(a, b); }
INLINE Uints most(Uints a, Uints b) { return max(a, b); }
INLINE Uints least_signed(Uints a, Uints b) { return min((int32_t)a, (int32_t)b); }
INLINE Uints bit_length(Uints x) { return 32 - __clz(x); }
INLINE int any_lane(Mask mask) { return __any_sync(ALL_LANES, mask); }
INLINE uint32_t highest(Uints x) { return __reduce_max_sync(ALL_LANES, x); }
INLINE uint32_t total(Uints x) { return __reduce_add_sync(ALL_LANES, x); }
INLINE uint32_t union_of(Uints x) { return __reduce_or_sync(ALL_LANES, x); }

INLINE Uints in_register(Uints x) { return __shfl_sync(ALL_LANES, x, FIRST_OWN_LANE); }

INLINE Reals magnitude(Reals x) { return fabsf(x); }

INLINE Reals farthest(Reals peak, Reals x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(x)));
  return peak;
}

INLINE Reals from_f16(Uints code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)code));
  return value;
}

INLINE Uints to_bf16s(Reals low, Reals high) {
  uint32_t word;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

INLINE Uints to_f16s(Reals low, Reals high) {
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

// In shared memory. An encoder's is followed by ceil(2^42 / f) for each frequency f.
typedef struct {
  const uint32_t* entries;
  const uint2* reciprocals;
} Family;

// A table is given by its offset in bytes, which saves an instruction for each symbol.
#define OFFSETS_PER_ENTRY 4

INLINE Uints look_up(Family family, Uints table, Uints index) {
  return *(const uint32_t*)((const char*)family.entries + (table + 4 * index));
}

// Exact: the reciprocal is under 1 too large, which adds under x / 2^42 <= 1 / divisor.
INLINE Uints quotient(Family family, Uints x, Uints divisor) {
  const uint2 reciprocal = family.reciprocals[divisor];
  return (x * reciprocal.y + __umulhi(x, reciprocal.x)) >> 10;
}

// A source's rows wait in shared memory, so that several loads are under way without registers.
#define ROWS_AHEAD 3
#define QUEUE_BYTES (4 * 32 * 8)

typedef struct {
  int64_t first, second;
  uint32_t queue;  // this lane's two words in the first of four rows
  bool present;
} Couples;

INLINE void open_couples(Couples* couples, const int64_t* first, const int64_t* second,
                         uint32_t lanes, void* queue) {
  *couples = {*first, *second, queue ? shared_address(queue) + 8 * FIRST_OWN_LANE : 0,
              FIRST_OWN_LANE < lanes};
  if (queue)
    UNROLL for (int row = 0; row < 4; row++)((uint64_t*)queue)[32 * row + FIRST_OWN_LANE] = 0;
}

INLINE void queue_couples(const Couples* couples, char* const* addresses, uint32_t row,
                          int wanted) {
  if (wanted && couples->present)
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 4; cp.async.ca.shared.global [%0 + 4], [%2], 4;" ::
            "r"(couples->queue + row % 4 * 256),
        "l"(addresses[row] + couples->first), "l"(addresses[row] + couples->second));
  asm volatile("cp.async.commit_group;");
}

INLINE void load_couples(const Couples* couples, char* const*, uint32_t row, Uints words[2][VECS]) {
  asm volatile("cp.async.wait_group %3; ld.shared.v2.u32 {%0, %1}, [%2];"
               : "=r"(words[0][0]), "=r"(words[1][0])
               : "r"(couples->queue + row % 4 * 256), "n"(ROWS_AHEAD));
}

INLINE void store_couples(const Couples* couples, char* row, Uints words[2][VECS]) {
  if (!couples->present) return;
  asm volatile("st.global.u32 [%0], %1;" ::"l"(row + couples->first), "r"(words[0][0]));
  asm volatile("st.global.u32 [%0], %1;" ::"l"(row + couples->second), "r"(words[1][0]));
}

// Words reach a ring in shared memory a chunk at a time, well before they are needed. Four steps
// take at most one chunk. Beyond the tile's end the ring fills with zeros, and nothing is read.
#define CHUNK_BYTES 256
#define READER_BYTES (4 * CHUNK_BYTES)

typedef struct {
  const char* source;   // the word stream, from a multiple of 8 bytes before it
  uint32_t ring;        // its address in shared memory
  uint32_t at, end;     // in bytes from `source`
  uint32_t next_chunk;  // when `at` gets here, its last chunk can be replaced
} WordReader;

INLINE void fetch_chunk(const WordReader* reader, uint32_t offset) {
  offset += 8 * FIRST_OWN_LANE;
  const bool inside = offset < reader->end;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2; cp.async.commit_group;" ::"r"(
                   reader->ring + offset % READER_BYTES),
               "l"(reader->source + (inside ? offset : 0) - 8 * (reader->end == 0)),
               "r"(inside ? 8 : 0)
               : "memory");
}

INLINE void await_chunks() {  // all but the two newest
  asm volatile("cp.async.wait_group 2;" ::: "memory");
  __syncwarp();
}

// `end` is on a multiple of 8 bytes.
INLINE void open_reader(WordReader* reader, const uint16_t* words, const uint16_t* end,
                        uint8_t* buffer) {
  const char* source = (const char*)((uint64_t)words & ~(uint64_t)7);
  *reader = {source, shared_address(buffer), (uint32_t)((const char*)words - source),
             (uint32_t)((const char*)end - source), CHUNK_BYTES};
  UNROLL for (int chunk = 0; chunk < 4; chunk++) fetch_chunk(reader, chunk * CHUNK_BYTES);
  await_chunks();
}

INLINE void top_up(WordReader* reader) {
  if (UNLIKELY(reader->at >= reader->next_chunk)) {
    __syncwarp();
    fetch_chunk(reader, reader->next_chunk + READER_BYTES - CHUNK_BYTES);
    reader->next_chunk += CHUNK_BYTES;
    await_chunks();
  }
}

INLINE Uints refill(WordReader* reader, Uints state) {
  const bool low = state < 65536;
  const uint32_t takers = __ballot_sync(ALL_LANES, low);
  const uint32_t own = (reader->at + 2 * __popc(takers & lanes_before())) % READER_BYTES;
  reader->at += 2 * __popc(takers);
  uint32_t word;  // every lane loads one, which is cheaper than a branch
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(reader->ring + own));
  return low ? state * 65536 + word : state;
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

INLINE void make_room(WordWriter* writer) {
  if (UNLIKELY(writer->at < 256)) writer->at = 256, writer->overflowed = 1;
}

INLINE Uints spill(WordWriter* writer, Uints state, Mask full) {
  const uint32_t givers = __ballot_sync(ALL_LANES, full);
  writer->at -= 2 * __popc(givers);
  uint8_t* own = writer->out + (writer->at + 2 * __popc(givers & lanes_before()));
  asm volatile(
      "{ .reg .pred full; setp.ne.u32 full, %2, 0; @full st.global.u16 [%1], %0; @full shr.u32 %0, "
      "%0, 16; }"
      : "+r"(state)
      : "l"(own), "r"((uint32_t)full));
  return state;
}
