// The trailer of a TKV2 tile (docs/formats/tkv2.md), as both the encoder and the decoder see it.
// It lists the rows that the array's model does not suit, and says how the tile departs from its
// table. A tile that needs none of this has no trailer.
//
// A row is one head at one token. Zero rows take no bits in the rANS stream. Small rows
// (common/small_rows.h) are coded like any other and replaced afterwards, which keeps them out of
// the inner loops.
//
//   [small rows] [0 or 4 bytes of padding] [mask of zero rows] [mask of small rows] [Footer]
//
// A trailer starts and ends on a multiple of 8 bytes. A mask has `mask_words` words for each head
// in the tile, with a bit for each token. The reference is `Trailer` in
// tests/support/tkv2_reference.py.
#pragma once
#include "common/small_rows.h"
#include "tkv2/tile.h"

#define HAS_TRAILER 1  // added to the tile's offset in the directory, which is otherwise even
// At 8 sixteenths of the step, even the worst rounding errors are within the bound.
#define MAX_SHRINK 8

typedef struct {
  uint32_t bytes;  // the size of the whole trailer; a multiple of 8
  uint8_t has_zeros, has_small;
  uint8_t shrink;  // the tile's step is the table's, less this many sixteenths
  uint8_t signs;   // 1 if elements of zero rows keep their sign bits
} Footer;

typedef struct {
  Footer footer;
  uint32_t *zeros, *small;  // the masks; null if there is none
  uint32_t* rows;           // each is its f32 unit, then a word for each of its lanes in the tile
  uint32_t row_words;       // how many words `rows` has room for
} Trailer;

INLINE Trailer no_trailer(void) {
  const Trailer none = {{0, 0, 0, 0, 0}, 0, 0, 0, 0};
  return none;
}

INLINE uint32_t mask_words(const Tile* tile) { return (tile->tokens + 31) / 32; }
INLINE uint32_t mask_bytes(const Tile* tile) { return 4 * mask_words(tile) * heads_in(tile); }

// Counts the words that the small rows of the tile's first `heads` heads take.
INLINE uint32_t small_row_words(const Tile* tile, const uint32_t* small, uint32_t heads) {
  uint32_t words = 0;
  for (uint32_t head = 0; head < heads; head++) {
    uint32_t rows = 0;
    for (uint32_t w = 0; w < mask_words(tile); w++) rows += count_ones(*small++);
    words += rows * (1 + part_of(tile, head).lanes);
  }
  return words;
}

// One lane's iterator over the small rows of its head.
typedef struct {
  const uint32_t* mask;
  uint32_t mask_words;
  uint32_t word, bits;  // the mask's word that has been reached, and its bits still to come
  uint32_t row_words;
  uint32_t token;    // the current row's token, within the tile
  uint32_t unit_at;  // where its unit is in `rows`
  uint32_t offset;   // how far the lane's word is behind the unit
} SmallRowCursor;

INLINE SmallRowCursor start_small_rows(const Tile* tile, const Trailer* trailer, uint32_t lane) {
  const uint32_t head = head_of(tile, lane);
  const HeadPart part = part_of(tile, head);
  SmallRowCursor cursor;
  cursor.mask_words = mask_words(tile), cursor.mask = trailer->small + head * cursor.mask_words;
  cursor.word = 0, cursor.bits = cursor.mask[0];
  cursor.row_words = 1 + part.lanes, cursor.offset = 1 + lane - part.first_lane, cursor.token = 0;
  cursor.unit_at = small_row_words(tile, trailer->small, head) - cursor.row_words;
  return cursor;
}

// Moves on to the next row. Gives 0 if there is none.
INLINE int next_small_row(SmallRowCursor* cursor) {
  while (!cursor->bits) {
    if (++cursor->word == cursor->mask_words) return 0;
    cursor->bits = cursor->mask[cursor->word];
  }
  cursor->token =
      32 * cursor->word + count_ones(~cursor->bits & (cursor->bits - 1));  // lowest set bit
  cursor->bits &= cursor->bits - 1;
  cursor->unit_at += cursor->row_words;
  return 1;
}

// On the GPU, even a branch that is never taken costs time, so the loop is compiled twice.
#define DISPATCH_ZEROS(mask, function, ...) \
  if (VECS == 1 && !(mask))                 \
    function(0, __VA_ARGS__);               \
  else                                      \
    function((mask) != 0, __VA_ARGS__)

// Loads each lane's word of a mask, for the 32 tokens from `first` on.
INLINE void load_mask(Uints words[VECS], const uint32_t* mask, const Tile* tile, uint32_t first) {
  EACH_LANE(l) LANE(words, l) = mask[head_of(tile, l) * mask_words(tile) + first / 32];
}

INLINE Mask is_marked(Uints word, uint32_t t) { return less_than(splat(0), word & (1u << t % 32)); }

INLINE Floats zero_where(Mask mask, Floats x) {
  return as_floats(where(mask, splat(0), as_uints(x)));
}

// Sets the model up for token `t`. The lanes of a zero row get the table that takes no bits, as if
// their channels did not exist, and `signs` raw bits a channel. The others get their own back.
INLINE void skip_zero_rows(Model* model, const Uints zeros[VECS], uint32_t t, uint32_t signs) {
  EACH_VEC(k) {
    const Mask zero = is_marked(zeros[k], t);
    EACH_CHANNEL(i) {
      const Uints table = model->base_tables[k] >> 8 * i & 255,
                  shift = model->base_shifts[k] >> 8 * i & 255;
      model->table[i][k] = where(zero, splat(TKV2_TABLES), table) * model->table_size;
      model->shift[i][k] =
          where(zero, where(equal(table, splat(TKV2_TABLES)), splat(0), splat(signs)), shift);
    }
  }
}

// Takes `shrink` sixteenths off the step. The means keep their values, so they become more steps.
INLINE void shrink_step(Model* model, uint32_t shrink) {
  const float share = (float)(16 - shrink) / 16;
  EACH_VEC(k) {
    model->step[k] *= share;
    EACH_CHANNEL(i) model->mean[i][k] = as_uints(as_floats(model->mean[i][k]) / share);
  }
}
