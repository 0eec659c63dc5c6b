// A tile's rows in memory: where they are, their elements, and their RoPE angles.
//
// Rows are taken in groups of 32 tokens. A group's addresses are looked up together, and its first
// angle is exact; the others come from turning that one a token at a time, which is good to 2^-18.
#pragma once
#include "common/rope.h"
#include "tkv2/tile.h"

#define GROUP 32
#define NO_CHANNEL ((int64_t)((uint64_t)1 << 63))

// In the common case, "coupled", a lane's four 16-bit elements make two aligned words.
typedef struct {
  const Place* place;
  char** addresses;    // of the group's rows in head 0; null for a row to skip
  int64_t at[4][OWN];  // each channel's offset from there
  int coupled;
  int crossed;  // the words are channels (0, 2) and (1, 3) of the lane, not (0, 1) and (2, 3)
  Couples couples;
  uint32_t count;  // of a source's rows in the group
} Rows;

// `addresses` has room for GROUP pointers. A source also needs a `queue` of QUEUE_BYTES.
INLINE void open_rows(Rows* rows, const Tkv2Work* work, const Tile* tile, const Place* place,
                      char** addresses, void* queue) {
  const Tkv2Job* job = tile->job;
  const int crossed = rows->crossed = job->interleaved;
  rows->place = place;
  rows->addresses = addresses;
  Uints apart[VECS];
  int64_t first_word[OWN], second_word[OWN];
  EACH_LANE(l) {
    const uint32_t lane = tile->first_lane + l;
    const int64_t head = head_address(place, lane / job->quads) - (char*)place->data;
    int64_t at[4];
    EACH_CHANNEL(i) {
      const int32_t channel = l < tile->lanes ? channel_of(pairs_of(work, job, lane), i) : -1;
      rows->at[i][OWNED(l)] = at[i] =
          channel < 0 ? NO_CHANNEL : head + channel * place->channel_stride;
    }
    const int64_t first_high = crossed ? at[2] : at[1], second = crossed ? at[1] : at[2];
    first_word[OWNED(l)] = at[0], second_word[OWNED(l)] = second;
    LANE(apart, l) =
        l < tile->lanes && (first_high != at[0] + 2 || at[3] != second + 2 || (at[0] | second) & 3);
  }
  Uints any_apart = splat(0);
  EACH_VEC(k) any_apart |= apart[k];
  const int aligned = !((place->data | place->outer_stride | place->token_stride) & 3);
  rows->coupled = !highest(any_apart) && aligned && code_bits(place->dtype) == 16;
  open_couples(&rows->couples, first_word, second_word, tile->lanes, queue);
}

// Row loops are compiled for each value of `coupled`. The GPU has one more for plain bf16 in a tile
// without zero rows.
#define USUAL 2
#define WITH_COUPLING(rows, coupled, has_zeros, function, ...)     \
  if (VECS == 1 && (coupled) && !(has_zeros) && !(rows).crossed && \
      (rows).place->dtype == BFLOAT16)                             \
    function(USUAL, __VA_ARGS__);                                  \
  else if (coupled)                                                \
    function(1, __VA_ARGS__);                                      \
  else                                                             \
    function(0, __VA_ARGS__)

// Looks up the rows of tokens [t, t + GROUP) of the tile.
INLINE void find_rows(Rows* rows, const Tkv2Work* work, const Tile* tile, uint32_t t,
                      uint32_t* faults) {
  const Tkv2Job* job = tile->job;
  sync_lanes();
  EACH_LANE(l) {
    const uint32_t token = tile->first + t + l;
    const int wanted = token >= job->t0 && token < job->t1 && !work->decode_only;
    rows->addresses[l] = wanted ? row_address(rows->place, work->slots, (char*)rows->place->data,
                                              (int64_t)job->row + token, faults)
                                : 0;
  }
  sync_lanes();
}

// Likewise for a source, whose rows will be read from row `own` of the group on, in `direction`.
INLINE void find_source_rows(Rows* rows, const Tkv2Work* work, const Tile* tile, uint32_t t,
                             uint32_t own, int direction, int coupled, uint32_t* faults) {
  find_rows(rows, work, tile, t, faults);
  EACH_LANE(l)
    if (!rows->addresses[l]) {
      rows->addresses[l] = (char*)rows->place->data;  // any row will do for one that is missing
      if (t + l < tile->tokens) *faults |= FAULT_SLOT;
    }
  sync_lanes();
  rows->count = MIN(tile->tokens - t, GROUP);
  for (int i = 0; coupled && i < ROWS_AHEAD; i++, own += direction)
    queue_couples(&rows->couples, rows->addresses, own, own < rows->count);
}

INLINE void take_couples(const Rows* rows, uint32_t own, int direction, Uints words[2][VECS]) {
  const uint32_t later = own + direction * ROWS_AHEAD;
  queue_couples(&rows->couples, rows->addresses, later, later < rows->count);
  load_couples(&rows->couples, rows->addresses, own, words);
}

// Between the order of the words and that of the lane; it is its own inverse.
#define UNCROSS(Type, rows, values)        \
  if (coupled != USUAL && (rows)->crossed) \
    EACH_VEC(k) {                          \
      const Type kept = values[1][k];      \
      values[1][k] = values[2][k];         \
      values[2][k] = kept;                 \
    }

INLINE void load_codes(const Rows* rows, uint32_t own, int direction, int coupled,
                       Uints codes[4][VECS]) {
  if (coupled) {
    Uints words[2][VECS];
    take_couples(rows, own, direction, words);
    EACH_CHANNEL(i)
      EACH_VEC(k) codes[i][k] = i & 1 ? words[i / 2][k] >> 16 : words[i / 2][k] & 0xffff;
    UNCROSS(Uints, rows, codes)
    return;
  }
  EACH_CHANNEL_SELDOM(i)
    EACH_LANE(l) {
      const int64_t at = rows->at[i][OWNED(l)];
      LANE(codes[i], l) =
          at == NO_CHANNEL ? 0 : load_code(rows->addresses[own] + at, rows->place->dtype);
    }
}

INLINE void store_codes(const Rows* rows, char* row, int coupled, Uints codes[4][VECS]) {
  if (coupled) {
    Uints words[2][VECS];
    UNCROSS(Uints, rows, codes)
    EACH_VEC(k)
      words[0][k] = codes[0][k] | codes[1][k] << 16, words[1][k] = codes[2][k] | codes[3][k] << 16;
    store_couples(&rows->couples, row, words);
    return;
  }
  EACH_CHANNEL_SELDOM(i)
    EACH_LANE(l) {
      const int64_t at = rows->at[i][OWNED(l)];
      if (at != NO_CHANNEL) store_code(row + at, rows->place->dtype, LANE(codes[i], l));
    }
}

INLINE void load_values(const Rows* rows, uint32_t own, int direction, int coupled,
                        Reals values[4][VECS]) {
  const uint32_t dtype = rows->place->dtype;
  if (coupled) {
    Uints words[2][VECS];
    take_couples(rows, own, direction, words);
    if (coupled == USUAL || dtype == BFLOAT16) {
      EACH_CHANNEL(i)
        EACH_VEC(k)
          values[i][k] = as_reals(i & 1 ? words[i / 2][k] & 0xffff0000 : words[i / 2][k] << 16);
    } else {
      EACH_CHANNEL(i)
        EACH_VEC(k)
          values[i][k] = from_f16(i & 1 ? words[i / 2][k] >> 16 : words[i / 2][k] & 0xffff);
    }
    UNCROSS(Reals, rows, values)
    return;
  }
  Uints codes[4][VECS];
  load_codes(rows, own, direction, 0, codes);
  if (dtype == FLOAT32) {
    EACH_CHANNEL(i)
      EACH_VEC(k) values[i][k] = as_reals(codes[i][k]);
  } else {
    EACH_CHANNEL_SELDOM(i)
      EACH_LANE(l) LANE(values[i], l) = value_of(LANE(codes[i], l), dtype);
  }
}

// Values beyond the type's range become its largest.
INLINE void store_values(const Rows* rows, char* row, int coupled, Reals values[4][VECS]) {
  const uint32_t dtype = rows->place->dtype;
  if (coupled) {
    Uints words[2][VECS];
    UNCROSS(Reals, rows, values)
    if (coupled == USUAL || dtype == BFLOAT16) {
      EACH_VEC(k)
        words[0][k] = to_bf16s(values[0][k], values[1][k]),
        words[1][k] = to_bf16s(values[2][k], values[3][k]);
    } else {
      EACH_VEC(k)
        words[0][k] = to_f16s(values[0][k], values[1][k]),
        words[1][k] = to_f16s(values[2][k], values[3][k]);
    }
    store_couples(&rows->couples, row, words);
    return;
  }
  Uints codes[4][VECS];
  EACH_CHANNEL(i)
    EACH_VEC(k) values[i][k] = within(values[i][k], largest_finite(dtype));
  if (dtype == FLOAT32) {
    EACH_CHANNEL(i)
      EACH_VEC(k) codes[i][k] = as_uints(values[i][k]);
  } else {
    EACH_CHANNEL_SELDOM(i)
      EACH_LANE(l) LANE(codes[i], l) = code_of(LANE(values[i], l), dtype);
  }
  store_codes(rows, row, 0, codes);
}

// The angles of a lane's two pairs: where they are, and how far they move for each token.
typedef struct {
  Reals cos[2][VECS], sin[2][VECS], step_cos[2][VECS], step_sin[2][VECS];
} Turns;

// The cosines and sines of `multiple` times each pair's frequency. It may have wrapped below 0.
INLINE void find_angles(Reals cos[2][VECS], Reals sin[2][VECS], const Tkv2Work* work,
                        const Tile* tile, uint64_t multiple) {
  uint32_t quad = (tile->first_lane + FIRST_OWN_LANE) % tile->job->quads;
  EACH_LANE(l) {
    UNROLL for (int p = 0; p < 2; p++) {
      const Turn turn = turn_at(work->pairs[tile->job->pairs + 2 * quad + p].frequency, multiple);
      LANE(cos[p], l) = turn.cos, LANE(sin[p], l) = turn.sin;
    }
    quad = quad + 1 < tile->job->quads ? quad + 1 : 0;
  }
}

// Applies the present angles to a row, then moves them on.
INLINE void turn_row(Turns* turns, Reals values[4][VECS]) {
  UNROLL for (int p = 0; p < 2; p++) EACH_VEC(k) {
    const Reals a = values[p][k], b = values[p + 2][k], cos = turns->cos[p][k],
                sin = turns->sin[p][k];
    values[p][k] = fused(a, cos, -(b * sin));
    values[p + 2][k] = fused(b, cos, a * sin);
    turns->cos[p][k] = fused(cos, turns->step_cos[p][k], -(sin * turns->step_sin[p][k]));
    turns->sin[p][k] = fused(sin, turns->step_cos[p][k], cos * turns->step_sin[p][k]);
  }
}
