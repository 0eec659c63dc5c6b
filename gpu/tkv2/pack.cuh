// The encoder's last stage on a GPU: a thread block puts one piece together from the tiles in
// `scratch`, and hashes each word on its way. `pack_piece`, at the end, is the entry.
//
// The CPU's twin is `encode` in native/tkv2_paths.h.
#pragma once
#include "common/cta.cuh"
#include "common/xxh3.cuh"
#include "tkv2/tile.h"

// Gives the size of what precedes a piece's tiles: their directory, or all of a table piece.
INLINE uint32_t front_bytes(const Tkv2Work& work, const Tkv2Job* job) {
  return job->tokens ? padded(4 * tiles_of(job)) : work.summaries[job->summary].table_bytes;
}

// An input of common/xxh3.cuh that copies what it reads. It walks through a piece's parts, which
// are its front and then its tiles. Sizes and indices are in words. Its loads and stores are
// streaming ones, so that L2 keeps the tiles that are yet to be read.
struct PieceParts {
  uint64_t* piece;
  uint32_t words, room;        // of the piece, and of each tile's room in `scratch`
  const uint64_t* source;      // the current part has the piece's word i at source[i]
  uint32_t end;                // where that part ends in the piece
  const uint32_t* next_bytes;  // the next tile's entry of `tile_bytes`
  const uint64_t* next_room;

  __device__ uint64_t load(uint32_t index) {
    NO_UNROLL while (UNLIKELY(index >= end)) {
      end += padded(*next_bytes++) / 8, next_room += room;
      source = next_room - end;  // A tile lies at the end of its room.
    }
    return __ldcs(source + index);
  }
  __device__ void keep(uint32_t index, uint64_t word) const { __stcs(piece + index, word); }
  __device__ uint64_t copy(uint32_t index) { return piece[index] = load(index); }
  __device__ uint64_t last_stripe(uint32_t i) { return copy(words - 8 + i); }
};

// A warp writes where each tile starts. `size` is that of the directory.
INLINE void write_directory(uint32_t* directory, uint32_t size, const uint32_t* tile_bytes,
                            uint32_t tiles) {
  if (tiles % 2) ONE_LANE directory[tiles] = 0;  // the padding
  for (uint32_t first = 0; first < tiles; first += 32) {
    const uint32_t tile = first + FIRST_OWN_LANE, bytes = tile < tiles ? tile_bytes[tile] : 0;
    uint32_t end = padded(bytes);  // becomes the sum over this lane and all before it
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(ALL_LANES, end, distance);
      if (FIRST_OWN_LANE >= distance) end += earlier;
    }
    // A tile's size is HAS_TRAILER too small if it has a trailer, which sets that bit here.
    if (tile < tiles) directory[tile] = size + end - bytes;
    size += __shfl_sync(ALL_LANES, end, 31);
  }
}

// Writes the piece of the launch's job `number` into `packed`, and fills in its entry of `index`.
// The size is left at 0 if a tile did not fit its room. A piece of 4 GB or more gets only its size,
// for which the host refuses it.
INLINE void pack_piece(const Tkv2Launch& launch, uint32_t number) {
  const Tkv2Job *jobs = launch.work.jobs + launch.first_job, *job = jobs + number;
  const uint32_t first_tile = job->first_tile - launch.first_tile, tiles = tiles_of(job);
  const uint32_t *tile_bytes = launch.tile_bytes + first_tile,
                 front = front_bytes(launch.work, job);
  // A double counts bytes exactly up to 2^53. A tile that did not fit makes `own` negative.
  double before = 0, own = 0;
  EACH_OF(earlier, number) before += front_bytes(launch.work, jobs + earlier);
  EACH_OF(tile, first_tile) before += padded(launch.tile_bytes[tile]);
  EACH_OF(tile, tiles) own += tile_bytes[tile] ? padded(tile_bytes[tile]) : -0x1p53;
  uint64_t* piece = (uint64_t*)(launch.packed + (uint64_t)cta_sum(before));
  const uint64_t size = (uint64_t)fmax(front + cta_sum(own), 0.0);

  uint64_t checksum = 0;
  if (size && size < 1ull << 32) {
    if (threadIdx.x < 32) write_directory((uint32_t*)piece, front, tile_bytes, tiles);
    __syncthreads();
    const uint32_t words = size / 8, room = launch.room / 8;
    const uint64_t* front_words = tiles ? piece : (const uint64_t*)(launch.work.bytes + job->table);
    const uint64_t* rooms = (const uint64_t*)launch.scratch + (uint64_t)first_tile * room;
    PieceParts parts = {piece, words, room, front_words, front / 8, tile_bytes, rooms};
    if (words > XXH3_SHORT_WORDS) {
      checksum = xxh3_long(parts, size);
    } else {
      EACH_OF(word, words) parts.copy(word);
      __syncthreads();
      checksum = xxh3_short(piece, words);
    }
  }
  if (threadIdx.x) return;
  if (!number) launch.index[0] = launch.status[0] | (uint64_t)launch.status[1] << 32;
  launch.index[1 + 2 * number] = size, launch.index[2 + 2 * number] = checksum;
}
