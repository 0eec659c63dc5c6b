// The trailer of a TKV2 tile (docs/formats/tkv2.md). It lists the rows that the array's model does
// not suit, and says how the tile departs from its table. A tile that needs none of this has no
// trailer.
//
// A row is one head at one token. Zero rows take no bits in the stream. Small rows (small_rows.h)
// are in the stream like any other, and are replaced after it, which keeps them out of its loops.
// In the order of their addresses, a trailer holds: the small rows, a word of padding if need be,
// the mask of the zero rows, the mask of the small rows, and the footer. A mask has `mask_words`
// for each head in the tile, with a bit for each token.
#pragma once
#include "common/small_rows.h"
#include "tkv2/tile.h"

#define HAS_TRAILER 1  // added to the tile's offset in the directory, which is otherwise even
// At 8 sixteenths of the step, even the worst rounding errors are within the bound.
#define MOST_SHRINK 8

typedef struct {
  uint32_t bytes;  // of the whole trailer; a multiple of 8
  uint8_t has_zeros, has_small;
  uint8_t shrink;  // the tile's step is the table's, less this many sixteenths
  uint8_t signs;   // 1 if elements of zero rows keep their sign bits
} Footer;

typedef struct {
  Footer footer;
  uint32_t *zeros, *small;  // the masks; null if there is none
  uint32_t* rows;           // each is its f32 unit, then a word for each of its lanes in the tile
  uint32_t row_words;       // how many there is room for
} Trailer;

INLINE Trailer no_trailer(void) {
  const Trailer none = {{0, 0, 0, 0, 0}, 0, 0, 0, 0};
  return none;
}

INLINE uint32_t mask_words(const Tile* tile) { return (tile->tokens + 31) / 32; }
INLINE uint32_t mask_bytes(const Tile* tile) { return 4 * mask_words(tile) * heads_in(tile); }

// How many words the small rows of the tile's first `heads` heads take.
INLINE uint32_t small_row_words(const Tile* tile, const uint32_t* small, uint32_t heads) {
  uint32_t words = 0;
  for (uint32_t head = 0; head < heads; head++) {
    uint32_t rows = 0;
    for (uint32_t w = 0; w < mask_words(tile); w++) rows += count_ones(*small++);
    words += rows * (1 + part_of(tile, head).lanes);
  }
  return words;
}

// One lane's way through its head's small rows.
typedef struct {
  const uint32_t* mask;
  uint32_t mask_words;
  uint32_t word, bits;  // the mask's word that has been reached, and its bits still to come
  uint32_t row_words;
  uint32_t token;    // of the present row, within the tile
  uint32_t unit_at;  // where its unit is in `rows`
  uint32_t offset;   // of the lane's word from there
} SmallRowWalk;

INLINE SmallRowWalk start_small_rows(const Tile* tile, const Trailer* trailer, uint32_t lane) {
  const uint32_t head = head_of(tile, lane);
  const HeadPart part = part_of(tile, head);
  SmallRowWalk walk;
  walk.mask_words = mask_words(tile), walk.mask = trailer->small + head * walk.mask_words;
  walk.word = 0, walk.bits = walk.mask[0];
  walk.row_words = 1 + part.lanes, walk.offset = 1 + lane - part.first_lane, walk.token = 0;
  walk.unit_at = small_row_words(tile, trailer->small, head) - walk.row_words;
  return walk;
}

// Moves on to the next row. Gives 0 if there is none.
INLINE int next_small_row(SmallRowWalk* walk) {
  while (!walk->bits) {
    if (++walk->word == walk->mask_words) return 0;
    walk->bits = walk->mask[walk->word];
  }
  walk->token = 32 * walk->word + count_ones(~walk->bits & (walk->bits - 1));
  walk->bits &= walk->bits - 1;
  walk->unit_at += walk->row_words;
  return 1;
}

// On the GPU, even a branch that is never taken costs time, so the loop is compiled twice.
#define WITH_ZEROS(mask, function, ...) \
  if (VECS == 1 && !(mask))             \
    function(0, __VA_ARGS__);           \
  else                                  \
    function((mask) != 0, __VA_ARGS__)

// Each lane's word of a mask, for the 32 tokens from `first` on.
INLINE void load_mask(Uints words[VECS], const uint32_t* mask, const Tile* tile, uint32_t first) {
  EACH_LANE(l) LANE(words, l) = mask[head_of(tile, l) * mask_words(tile) + first / 32];
}

INLINE Mask is_marked(Uints word, uint32_t t) { return below(splat(0), word & (1u << t % 32)); }

INLINE Reals zero_where(Mask mask, Reals x) { return as_reals(pick(mask, splat(0), as_uints(x))); }

// For token `t`, makes the lanes of zero rows like absent ones, but for `signs` raw bits a channel.
INLINE void mute_zero_rows(Model* model, const Uints zeros[VECS], uint32_t t, uint32_t signs) {
  EACH_VEC(k) {
    const Mask zero = is_marked(zeros[k], t);
    EACH_CHANNEL(i) {
      const Uints table = model->usual_tables[k] >> 8 * i & 255,
                  shift = model->usual_shifts[k] >> 8 * i & 255;
      model->table[i][k] = pick(zero, splat(TKV2_TABLES), table) * model->table_size;
      model->shift[i][k] =
          pick(zero, pick(equal(table, splat(TKV2_TABLES)), splat(0), splat(signs)), shift);
    }
  }
}

// The means keep their values, so they are more steps than before.
INLINE void shrink_step(Model* model, uint32_t shrink) {
  const float share = (float)(16 - shrink) / 16;
  EACH_VEC(k) {
    model->step[k] *= share;
    EACH_CHANNEL(i) model->mean[i][k] = as_uints(as_reals(model->mean[i][k]) / share);
  }
}
