// Undoes the mix of 256 tokens by 128 features in shared memory, on the tensor cores.
//
//   along = V x      [MIX_REFLECTORS][128]
//   x    -= Y' along
//
// V and -Y' come as fragments, from mixing/basis.h. A thread block of eight warps does this
// together, and in the end warp w has tokens [32w, 32w + 32). The reference is `decode` in
// tests/support/mixing_reference.py.
#pragma once
#include "mixing/basis.h"

#define TILE_STRIDE (MIX_STRIP + 8)  // so that eight rows of 16 bytes lie in different banks

typedef struct {
  Real x[MIX_BLOCK][TILE_STRIDE], along[MIX_REFLECTORS][TILE_STRIDE];
} SharedTile;

// Starts to copy the warp's 32 rows. `in` is aligned to 16 bytes, and `columns` is a multiple of 8.
INLINE void fetch_tile(SharedTile* tile, const Real* in, int64_t stride, uint32_t columns) {
  const uint32_t first = 32 * warp_in_block() + FIRST_OWN_LANE / 16,
                 column = FIRST_OWN_LANE % 16 * 8;
  if (column >= columns) return;  // Columns do not affect each other, so these may hold anything.
  UNROLL for (uint32_t row = 0; row < 32; row += 2) asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
          shared_address(&tile->x[first + row][column])),
      "l"(in + (first + row) * stride + column));
}

// Adds a [16][16] fragment times a square from `load_square` to two [16][8] fragments.
// Lane 4g + t has rows g and g + 8 of those, and columns 2t and 2t + 1.
INLINE void add_product(float (&sums)[2][4], uint4 a, uint4 b) {
  UNROLL for (int half = 0; half < 2; half++) asm(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};" : "+f"(sums[half][0]),
      "+f"(sums[half][1]), "+f"(sums[half][2]), "+f"(sums[half][3]) : "r"(a.x), "r"(a.y), "r"(a.z),
      "r"(a.w), "r"(half ? b.z : b.x), "r"(half ? b.w : b.y));
}

// Loads the 16 rows by 16 columns from `corner` on, as the right side of `add_product`.
INLINE uint4 load_square(const Real* corner) {
  const Real* row = corner + FIRST_OWN_LANE % 16 * TILE_STRIDE + FIRST_OWN_LANE / 16 * 8;
  uint4 b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
               : "r"(shared_address(row))
               : "memory");
  return b;
}

// Finds the word of a square from `corner` on that holds sums[half][2 * low] and the next.
INLINE uint32_t* word_of(Real* corner, int half, int low) {
  return (uint32_t*)(corner + (FIRST_OWN_LANE / 4 + 8 * low) * TILE_STRIDE + 8 * half) +
         FIRST_OWN_LANE % 4;
}

INLINE void store_square(Real* corner, const float (&sums)[2][4]) {
  UNROLL for (int half = 0; half < 2; half++) UNROLL for (int low = 0; low < 2; low++) *
      word_of(corner, half, low) =
      pack_halves(sums[half][2 * low], sums[half][2 * low + 1], FLOAT16);
}

// Every warp must have called `fetch_tile`.
INLINE void unmix_tile(SharedTile* tile, const Real* fragments) {
  const uint32_t warp = warp_in_block();
  const uint4 *v = (const uint4*)fragments + FIRST_OWN_LANE, *y = v + FRAGMENTS * 32;
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  {  // A warp makes 32 by 32 of `along`.
    const uint32_t square_row = warp / 4 * 2, column = warp % 4 * 32;
    float sums[2][2][2][4] = {};
    _Pragma("unroll 8") for (uint32_t k = 0; k < MIX_BLOCK / 16; k++) {
      uint4 a[2];
      UNROLL for (int m = 0; m < 2; m++) a[m] =
          __ldg(v + 32 * ((square_row + m) * (MIX_BLOCK / 16) + k));
      UNROLL for (int n = 0; n < 2; n++) {
        const uint4 b = load_square(&tile->x[16 * k][column + 16 * n]);
        UNROLL for (int m = 0; m < 2; m++) add_product(sums[m][n], a[m], b);
      }
    }
    UNROLL for (int m = 0; m < 2; m++) UNROLL for (int n = 0; n < 2; n++)
        store_square(&tile->along[16 * (square_row + m)][column + 16 * n], sums[m][n]);
  }
  uint4 a[2][MIX_REFLECTORS / 16];
  UNROLL for (int m = 0; m < 2; m++) UNROLL for (int k = 0; k < MIX_REFLECTORS / 16; k++) a[m][k] =
      __ldg(y + 32 * ((2 * warp + m) * (MIX_REFLECTORS / 16) + k));
  __syncthreads();
  _Pragma("unroll 2") for (uint32_t column = 0; column < MIX_STRIP; column += 16) {
    float sums[2][2][4];
    UNROLL for (int m = 0; m < 2; m++) UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int low = 0; low < 2; low++) {
      const uint32_t word = *word_of(&tile->x[32 * warp + 16 * m][column], half, low);
      sums[m][half][2 * low] = from_f16(word), sums[m][half][2 * low + 1] = from_f16(word >> 16);
    }
    UNROLL for (int k = 0; k < MIX_REFLECTORS / 16; k++) {
      const uint4 b = load_square(&tile->along[16 * k][column]);
      UNROLL for (int m = 0; m < 2; m++) add_product(sums[m], a[m][k], b);
    }
    UNROLL for (int m = 0; m < 2; m++) store_square(&tile->x[32 * warp + 16 * m][column], sums[m]);
  }
  __syncwarp();
}
