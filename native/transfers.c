#include "transfers.h"

#include <pthread.h>
#include <stdatomic.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "api.h"
#include "common/xxh3.h"

#define MAX_THREADS 64

// Calls `work` in so many threads, of which the caller's is one. If some cannot be started, the
// others do their share.
static void in_threads(void* (*work)(void*), void* shared, int threads) {
  pthread_t helpers[MAX_THREADS];
  int started = 0;
  while (started < MIN(threads, MAX_THREADS) - 1 &&
         !pthread_create(helpers + started, 0, work, shared))
    started++;
  work(shared);
  while (started) pthread_join(helpers[--started], 0);
}

typedef struct {
  const Staging* staging;
  const Transfer* parts;
  int64_t count;
  _Atomic int64_t next_part, next_buffer;
  _Atomic int error;
} Copying;

static int copy_part(const Staging* staging, Transfer part, uint8_t* buffer) {
  if (staging->to_gpu) memcpy(buffer, (const void*)part.source, part.size);
  int error = staging->to_gpu
                  ? staging->copy(part.target, (uint64_t)buffer, part.size, staging->stream)
                  : staging->copy((uint64_t)buffer, part.source, part.size, staging->stream);
  if (!error) error = staging->synchronize(staging->stream);
  if (!error && !staging->to_gpu) memcpy((void*)part.target, buffer, part.size);
  return error;
}

static void* copy_parts(void* shared) {
  Copying* copying = shared;
  const Staging* staging = copying->staging;
  uint8_t* buffer = staging->buffers + copying->next_buffer++ * staging->buffer_bytes;
  int error = staging->push_context(staging->context);
  if (!error) {
    for (int64_t part; !error && (part = copying->next_part++) < copying->count;)
      error = copy_part(staging, copying->parts[part], buffer);
    void* popped;
    staging->pop_context(&popped);
  }
  if (error) copying->error = error;
  return 0;
}

int copy_staged(const Staging* staging, const Transfer* parts, int64_t count) {
  Copying copying = {staging, parts, count, 0, 0, 0};
  in_threads(copy_parts, &copying, MIN(staging->threads, count));
  return copying.error;
}

// Two words, as every processor's vectors hold them. A stripe has four of these.
typedef uint64_t Words __attribute__((vector_size(16), aligned(1)));
#define PREFETCH_BYTES 2048  // The processor's own prefetching stops at every page's end.

// This is `keyed_product` for two words. Compilers do not see that SSE2 has an instruction for it.
INLINE Words keyed_products(Words words, Words keys) {
  const Words keyed = words ^ keys;
#ifdef __x86_64__
  return (Words)_mm_mul_epu32((__m128i)keyed, (__m128i)(keyed >> 32));
#else
  return (keyed & 0xffffffff) * (keyed >> 32);
#endif
}

// Gives the accumulators after all stripes but the last (common/xxh3.h).
static void accumulate(const Words* data, uint64_t stripes, uint64_t* accumulators) {
  for (int i = 0; i < 8; i++) accumulators[i] = XXH3_STARTS[i];
  for (uint64_t first = 0; first < stripes; first += XXH3_BLOCK_STRIPES) {
    const uint64_t count = MIN(stripes - first, XXH3_BLOCK_STRIPES);
    Words products[4] = {{0}}, plain[4] = {{0}};
    for (uint64_t s = 0; s < count; s++, data += 4) {
      const Words* keys = (const Words*)(XXH3_SECRET + s);
      __builtin_prefetch((const void*)((uintptr_t)data + PREFETCH_BYTES));
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++)
        products[i] += keyed_products(data[i], keys[i]), plain[i] += data[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      accumulators[i] += products[i / 2][i % 2] + plain[i / 2][1 - i % 2];
      if (count == XXH3_BLOCK_STRIPES) accumulators[i] = scrambled(accumulators[i], i);
    }
  }
}

static uint64_t checksum_of(const uint8_t* piece, uint64_t words) {
  uint64_t aligned[XXH3_SHORT_WORDS], accumulators[8];
  if (words <= XXH3_SHORT_WORDS) return xxh3_short(memcpy(aligned, piece, 8 * words), words);
  accumulate((const Words*)piece, (words - 1) / 8, accumulators);
  memcpy(aligned, piece + 8 * (words - 8), 64);
  for (int i = 0; i < 8; i++) accumulators[i] += last_stripe_term(aligned, i);
  return merge_accumulators(accumulators, 8 * words);
}

typedef struct {
  const int64_t *addresses, *sizes;
  int64_t count;
  uint64_t* checksums;
  _Atomic int64_t next;
} Checking;

static void* check_pieces(void* shared) {
  Checking* checking = shared;
  for (int64_t i; (i = checking->next++) < checking->count;)
    checking->checksums[i] =
        checksum_of((const uint8_t*)checking->addresses[i], checking->sizes[i] / 8);
  return 0;
}

void checksum_pieces(const int64_t* addresses, const int64_t* sizes, int64_t count, int threads,
                     uint64_t* checksums) {
  Checking checking = {addresses, sizes, count, checksums, 0};
  in_threads(check_pieces, &checking, MIN(threads, count));
}
