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
#define LOADS_AHEAD 4  // V comes from L2, so its fragments are loaded this many products early

typedef struct {
  Real x[MIX_BLOCK][TILE_STRIDE], along[MIX_REFLECTORS][TILE_STRIDE];
} SharedTile;

// Starts to copy the warp's 32 rows. `in` is aligned to 16 bytes, and `columns` is a multiple of 8.
INLINE void fetch_tile(SharedTile* tile, const Real* in, int64_t stride, uint32_t columns) {
  const uint32_t first = 32 * warp_in_block() + FIRST_OWN_LANE / 16,
                 column = FIRST_OWN_LANE % 16 * 8;
  if (column >= columns) return;  // Columns do not affect each other, so these may hold anything.
  const uint32_t target = shared_address(&tile->x[first][column]), row_bytes = sizeof *tile->x;
  const Real* source = in + first * stride + column;
  UNROLL for (uint32_t row = 0; row < 32; row += 2) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target + row * row_bytes),
                 "l"(source));
    source += 2 * stride;
  }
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

// Loads fragment `k` of two consecutive rows of fragments, which are `width` fragments long.
INLINE void load_fragments(uint4 (&pair)[2], const uint4* rows, int width, int k) {
  UNROLL for (int m = 0; m < 2; m++) pair[m] = __ldg(rows + 32 * (m * width + k));
}

// Every warp must have called `fetch_tile`.
INLINE void unmix_tile(SharedTile* tile, const Real* fragments) {
  const int v_width = MIX_BLOCK / 16, y_width = MIX_REFLECTORS / 16;
  const uint32_t warp = warp_in_block();
  const uint4* own = (const uint4*)fragments + FIRST_OWN_LANE;
  uint4 y[y_width][2];
  {  // A warp makes 32 by 32 of `along`.
    const uint32_t square_row = warp / 4 * 2, column = warp % 4 * 32;
    const uint4* v_rows = own + 32 * square_row * v_width;
    uint4 v[v_width][2];
    UNROLL for (int k = 0; k < LOADS_AHEAD; k++) load_fragments(v[k], v_rows, v_width, k);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    float sums[2][2][2][4] = {};
    UNROLL for (int k = 0, next = LOADS_AHEAD; k < v_width; k++, next++) {
      if (next < v_width) load_fragments(v[next], v_rows, v_width, next);
      UNROLL for (int n = 0; n < 2; n++) {
        const uint4 b = load_square(&tile->x[16 * k][column + 16 * n]);
        UNROLL for (int m = 0; m < 2; m++) add_product(sums[m][n], v[k][m], b);
      }
    }
    const uint4* y_rows = own + 32 * (FRAGMENTS + 2 * warp * y_width);
    UNROLL for (int k = 0; k < y_width; k++) load_fragments(y[k], y_rows, y_width, k);
    UNROLL for (int m = 0; m < 2; m++) UNROLL for (int n = 0; n < 2; n++)
        store_square(&tile->along[16 * (square_row + m)][column + 16 * n], sums[m][n]);
  }
  __syncthreads();
  _Pragma("unroll 2") for (uint32_t column = 0; column < MIX_STRIP; column += 16) {
    float sums[2][2][4];
    UNROLL for (int m = 0; m < 2; m++) UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int low = 0; low < 2; low++) {
      const uint32_t word = *word_of(&tile->x[32 * warp + 16 * m][column], half, low);
      sums[m][half][2 * low] = from_f16(word), sums[m][half][2 * low + 1] = from_f16(word >> 16);
    }
    UNROLL for (int k = 0; k < y_width; k++) {
      const uint4 b = load_square(&tile->along[16 * k][column]);
      UNROLL for (int m = 0; m < 2; m++) add_product(sums[m], y[k][m], b);
    }
    UNROLL for (int m = 0; m < 2; m++) store_square(&tile->x[32 * warp + 16 * m][column], sums[m]);
  }
  __syncwarp();
}
