// Encodes a cache as TKV1 streams in the GPU layout. tkv1/jobs.h gives the tables.
//
// `tkv1_measure` runs once. From its moments the host makes each array's header, with the code that
// it uses on the CPU. Then, for each batch, `tkv1_encode` codes a lane in each thread, torch adds
// up their sizes, `tkv1_pack` joins the substreams, and `tkv1_checksums` hashes the pieces.
// `tkv1_small_rows` comes last. tests/tkv1/kernels.c has the C twins of all but the checksums.
#include "common/places.cuh"
#include "tkv1/checksum.cuh"
#include "tkv1/lane_encoder.h"
#include "tkv1/measure.h"
#include "tkv1/pack.h"
#include "tkv1/shared.cuh"

extern "C" __global__ void __launch_bounds__(64)
    tkv1_measure(const __grid_constant__ Tkv1MeasureLaunch launch,
                 const __grid_constant__ Places places) {
  const uint32_t index = blockIdx.x / launch.blocks_per_array, place = index - launch.first_place;
  if (place >= PLACES) return;  // another launch has this source
  const Tkv1Array array = launch.sources.arrays[index];
  const uint32_t first = blockIdx.x % launch.blocks_per_array * blockDim.x;
  if (first < array.heads * array.pair_count)
    measure_pair(&launch, &array, places.at + place, first + threadIdx.x);
}

// As in tkv1/decode.cu, each warp gets just as much shared memory as its lanes need.
extern "C" __global__ void __launch_bounds__(64, 6)
    tkv1_encode(const __grid_constant__ Tkv1EncodeLaunch launch,
                const __grid_constant__ Places places) {
  const Tkv1EncodingWarp warp = launch.warps[(blockIdx.x * blockDim.x + threadIdx.x) / 32];
  uint32_t* state = own_shared_words(warp.shared);
  const uint32_t member = threadIdx.x % 32;
  if (member >= warp.count) return;
  const uint32_t place = launch.jobs[warp.job].array - launch.first_place;
  if (place >= PLACES) return;
  const Tkv1JobTally own =
      encode_lane(&launch, warp.job, warp.first + member, places.at + place, state);
  atomicAdd((unsigned long long*)&launch.tallies[warp.job].squared_error, own.squared_error);
  atomicMax((unsigned long long*)&launch.tallies[warp.job].max_length, own.max_length);
}

// A warp moves one substream.
extern "C" __global__ void __launch_bounds__(256)
    tkv1_pack(const __grid_constant__ Tkv1EncodeLaunch launch) {
  const uint32_t index = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (index < launch.substream_count) pack_substream(&launch, index, threadIdx.x % 32, 32);
}

// A thread block hashes one piece.
extern "C" __global__ void __launch_bounds__(XXH3_THREADS)
    tkv1_checksums(const __grid_constant__ Tkv1EncodeLaunch launch) {
  Tkv1Piece* piece = launch.pieces + blockIdx.x;
  const uint64_t size = piece[1].start - piece->start;
  if (size <= TKV1_SHORT_PIECE_BYTES) return;
  const uint8_t* data = launch.packed + piece->start;
  const uint64_t checksum = xxh3_long(UnalignedBytes{data, data + size}, size);
  if (threadIdx.x == 0) piece->checksum = checksum;
}

extern "C" __global__ void __launch_bounds__(256)
    tkv1_small_rows(const __grid_constant__ Tkv1SmallRowsLaunch launch,
                    const __grid_constant__ Places places) {
  const uint64_t index = ((uint64_t)blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (index >= launch.small.count) return;
  const SmallRow small = launch.small.rows[index];
  const uint32_t place = small.place - launch.first_place;
  if (place < PLACES)
    read_small_row(&small, places.at + place, launch.slots, launch.multiples, threadIdx.x % 32, 32);
}
