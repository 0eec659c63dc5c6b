// Reads and writes the 16-bit words of interleaved rANS (common/rans.h) with a warp. It is part of
// common/warp.cuh, and native/words.h is its CPU twin.
//
// As in DietGPU, a ballot finds the lanes that renormalise, and each counts those before it to find
// its word. But no position is kept for the warp as a whole, which would take a second count at
// every step. Each lane keeps the place where its word was, or would have been, at the last step.
// Between that and its next word lie the words that it and the later lanes took then, and those
// that the earlier lanes take now. These are different lanes, so one count covers both:
//
//   place += 2 * popcount(this ballot's earlier lanes | the last ballot's other lanes)
#pragma once
#include "tkv2/jobs.h"

// Gives the bits of `lower` for the lanes before this one, and those of `upper` for the rest.
INLINE uint32_t join_ballots(uint32_t lower, uint32_t upper, uint32_t lanes_before) {
  uint32_t joined;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(joined) : "r"(lower), "r"(upper), "r"(lanes_before));
  return joined;
}

INLINE uint32_t lanes_before() { return keep_in_register((1u << FIRST_OWN_LANE) - 1); }

// A reader has two windows of the stream in shared memory. While it reads one, cp.async fills the
// other. They overlap by the most that is read between two checks, so no address needs to wrap.
#ifndef WINDOW_BYTES
#define WINDOW_BYTES 512
#endif
#define WINDOW_STRIDE (WINDOW_BYTES - 2 * RANS_BURST_WORDS)
#define READER_BYTES (2 * WINDOW_BYTES)

typedef struct {
  // The 16 bytes that this lane copies first into the next window, and how far the stream's end is
  // from there. Once a damaged stream has overrun, that is negative.
  const char* source;
  int32_t left;
  uint32_t buffer;  // the address of the two windows in shared memory
  uint32_t limit;   // the address in the current window from which the other takes over
  uint32_t place;   // this lane's, as an address in the current window
  uint32_t ballot;  // the lanes that took a word at the last step
  uint32_t lanes_before;
} WordReader;

// Starts to copy the next window. Only the aligned 16 bytes that hold any of the stream are read,
// and they lie within its allocation. So a stream that overruns gets stale words.
INLINE void fetch_window(WordReader* reader, uint32_t window) {
  UNROLL for (int32_t part = 0; part < WINDOW_BYTES; part += 16 * 32) {
    asm volatile(
        "{ .reg .pred inside; setp.gt.s32 inside, %2, %3;"
        "  @inside cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(window + 16 * FIRST_OWN_LANE +
                                                                      part),
        "l"(reader->source + part), "r"(reader->left), "r"(part)
        : "memory");
  }
  reader->source += WINDOW_STRIDE, reader->left -= WINDOW_STRIDE;
}

INLINE void await_window() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
}

// `buffer` must be aligned to 16 bytes.
INLINE void open_reader(WordReader* reader, const uint16_t* words, const uint16_t* end,
                        uint8_t* buffer) {
  const uint32_t skipped = (uint64_t)words % 16, window = shared_address(buffer);
  reader->source = (const char*)words - skipped + 16 * FIRST_OWN_LANE;
  // No tile's steps take nearly this much, so a longer stream is refused all the same.
  reader->left = MIN((const char*)end - reader->source, 1 << 30);
  reader->buffer = window, reader->limit = window + WINDOW_STRIDE;
  reader->place = window + skipped, reader->ballot = 0, reader->lanes_before = lanes_before();
  fetch_window(reader, window);
  await_window();
  fetch_window(reader, window + WINDOW_BYTES);
}

INLINE Mask lacks_words(const WordReader* reader) { return reader->place >= reader->limit; }

INLINE void ensure_words(WordReader* reader) {
  if (!UNLIKELY(any_lane(lacks_words(reader)))) return;
  await_window();
  const uint32_t spent = reader->limit - WINDOW_STRIDE;
  const uint32_t next = 2 * reader->buffer + WINDOW_BYTES - spent;
  reader->place += next - reader->limit;
  reader->limit = next + WINDOW_STRIDE;
  fetch_window(reader, spent);
}

INLINE Uints renormalise(WordReader* reader, Uints state) {
  const bool low = state < RANS_L;
  const uint32_t ballot = __ballot_sync(ALL_LANES, low);
  reader->place += 2 * __popc(join_ballots(ballot, reader->ballot, reader->lanes_before));
  reader->ballot = ballot;
  uint32_t word;  // every lane loads one, which is cheaper than a branch
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(reader->place));
  return low ? state * (1 << 16) + word : state;
}

INLINE int close_reader(WordReader* reader) {
  await_window();
  const uint32_t next_word = reader->place + 2 * __popc(reader->ballot & ~reader->lanes_before);
  // The current window starts one stride before `limit`, and two before the next to be copied.
  const uint32_t end = reader->limit + WINDOW_STRIDE + 16 * FIRST_OWN_LANE + reader->left;
  return !any_lane(next_word != end);
}

// A writer goes backwards, so the roles of the two ballots are swapped. Its words gather in shared
// memory. Once they fill the buffer's upper part, that goes to global memory, and the words below
// it move up.
#define SPILL_BYTES (2 * RANS_BURST_WORDS)
#define FLUSH_BYTES (4 * SPILL_BYTES)
#define WRITER_BYTES (SPILL_BYTES + FLUSH_BYTES)
static_assert(WRITER_BYTES == TKV2_WRITER_BYTES);

typedef struct {
  uint8_t* out;
  int32_t end;     // where the buffer's end belongs in `out`; negative once the room has run out
  uint32_t upper;  // the address of the buffer's upper part
  uint32_t place, ballot, lanes_before;  // as in a reader
} WordWriter;

// `out`, `room` and `buffer` must be multiples of 8, and `room` under 2^31.
INLINE void open_writer(WordWriter* writer, uint8_t* out, uint32_t room, uint8_t* buffer) {
  const uint32_t upper = shared_address(buffer) + SPILL_BYTES;
  *writer = {out, (int32_t)room, upper, upper + FLUSH_BYTES, 0, lanes_before()};
}

INLINE uint64_t load_shared_pair(uint32_t address) {
  uint64_t pair;
  asm volatile("ld.shared.u64 %0, [%1];" : "=l"(pair) : "r"(address));
  return pair;
}

// Copies the buffer's upper part out, except for what would lie before `out`.
INLINE void flush_words(const WordWriter* writer) {
  __syncwarp();
  const int32_t own = 8 * FIRST_OWN_LANE, first = writer->end - FLUSH_BYTES + own;
  const uint8_t* target = writer->out + first;
  UNROLL for (int32_t part = 0; part < FLUSH_BYTES; part += 8 * 32) {
    asm volatile(
        "{ .reg .pred inside; setp.ge.s32 inside, %2, %3; @inside st.global.u64 [%0], %1; }" ::"l"(
            target + part),
        "l"(load_shared_pair(writer->upper + own + part)), "r"(first), "r"(-part));
  }
}

INLINE Uints room_mark(const WordWriter* writer) {
  return (writer->place - writer->upper) & 0x80000000;
}

INLINE void ensure_room(WordWriter* writer) {
  if (!UNLIKELY(any_lane(writer->place < writer->upper))) return;
  flush_words(writer);
  // Each lane overwrites only what it has just copied out itself.
  const uint32_t own = writer->upper - SPILL_BYTES + 8 * FIRST_OWN_LANE;
  asm volatile("st.shared.u64 [%0], %1;" ::"r"(own + FLUSH_BYTES), "l"(load_shared_pair(own)));
  __syncwarp();
  writer->end -= FLUSH_BYTES, writer->place += FLUSH_BYTES;
}

// The store is predicated, so that the warp does not branch.
INLINE Uints renormalise_out(WordWriter* writer, Uints state, Mask full) {
  const uint32_t ballot = __ballot_sync(ALL_LANES, full);
  writer->place -= 2 * __popc(join_ballots(writer->ballot, ballot, writer->lanes_before));
  writer->ballot = ballot;
  asm volatile(
      "{ .reg .pred full; setp.ne.u32 full, %2, 0; @full st.shared.u16 [%1], %0; }" ::"r"(state),
      "r"(writer->place), "r"((uint32_t)full));
  return full ? state >> 16 : state;
}

INLINE uint32_t close_writer(WordWriter* writer) {
  ensure_room(writer);
  flush_words(writer);
  __syncwarp();  // The caller goes on to write over the stale words in front of the first.
  // The first lane's place is that of the first word.
  const uint32_t held = writer->upper + FLUSH_BYTES - __shfl_sync(ALL_LANES, writer->place, 0);
  const int32_t first = writer->end - (int32_t)held;
  return first < SPILL_BYTES ? 0 : first;
}
