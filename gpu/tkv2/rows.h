// Loads and stores a tile's rows, one token at a time, and applies RoPE to them.
//
// Any strides and any element type work, through a slot map or without one. Tokens are taken in
// groups of 32. A group's addresses are looked up together, a token to a lane. Its first RoPE angle
// is exact, and each of the others comes from rotating the one before, which is good to 2^-18.
// The references are torch's indexing and `Rope.rotate`.
#pragma once
#include "common/rope.h"
#include "tkv2/tile.h"

#define GROUP 32
#define ROWS_AHEAD 8  // A source's row is prefetched so many rows before it is loaded.
#define MAX_WORD_OFFSET ((int64_t)1 << 33)  // the GPU counts the words of a WordPair in 32 bits
#define NO_CHANNEL ((int64_t)((uint64_t)1 << 63))  // no offset, since strides may be negative

// How a loop reaches the rows. Loops take this as a constant, and are compiled once for each case.
//
//   BY_ELEMENTS     each channel on its own, for any layout
//   BY_WORDS        a lane's four 16-bit elements make two aligned 32-bit words, a WordPair
//   BY_BF16_WORDS   likewise, and they are bf16 and not interleaved
enum { BY_ELEMENTS, BY_WORDS, BY_BF16_WORDS };

typedef struct {
  const Place* place;
  char** addresses;          // the group's rows in head 0; null for a row to skip
  int64_t at[4][OWN_LANES];  // each channel's offset from there
  int access;                // BY_ELEMENTS or BY_WORDS
  int interleaved;  // the words are channels (0, 2) and (1, 3) of the lane, not (0, 1), (2, 3)
  WordPair word_pair;
  uint32_t count;  // how many rows a source has in the group
} Rows;

// `addresses` has room for GROUP pointers.
INLINE void open_rows(Rows* rows, const Tkv2Work* work, const Tile* tile, const Place* place,
                      char** addresses) {
  const Tkv2Job* job = tile->job;
  const int interleaved = rows->interleaved = job->interleaved;
  rows->place = place;
  rows->addresses = addresses;
  Uints misfit[VECS];  // whether a lane's elements are not two aligned words
  int64_t first_word[OWN_LANES], second_word[OWN_LANES];
  EACH_LANE(l) {
    const uint32_t lane = tile->first_lane + l;
    const int64_t head = head_address(place, lane / job->quads) - (char*)place->data;
    const Pair* pairs = pairs_of(work, job, lane);
    int64_t at[4];
    EACH_CHANNEL(i) {
      const int32_t channel = l < tile->lanes ? channel_of(pairs, i) : -1;
      rows->at[i][OWNED(l)] = at[i] =
          channel < 0 ? NO_CHANNEL : head + channel * place->channel_stride;
    }
    const int64_t first_high = interleaved ? at[2] : at[1], second = interleaved ? at[1] : at[2];
    first_word[OWNED(l)] = at[0], second_word[OWNED(l)] = second;
    LANE(misfit, l) =
        l < tile->lanes &&
        (first_high != at[0] + 2 || at[3] != second + 2 || (at[0] | second) & 3 ||
         MAX(at[0], second) >= MAX_WORD_OFFSET || MIN(at[0], second) < -MAX_WORD_OFFSET);
  }
  Uints any_misfit = splat(0);
  EACH_VEC(k) any_misfit |= misfit[k];
  const int aligned = !((place->data | place->outer_stride | place->token_stride) & 3);
  const int in_words = !reduce_max(any_misfit) && aligned && element_bits(place->dtype) == 16;
  rows->access = in_words ? BY_WORDS : BY_ELEMENTS;
  open_word_pair(&rows->word_pair, first_word, second_word, tile->lanes);
}

INLINE int has_bf16_words(const Rows* rows) {
  return rows->access == BY_WORDS && !rows->interleaved && rows->place->dtype == BFLOAT16;
}

// Calls `function` with the fastest access that applies. Only the GPU has VECS == 1.
#define DISPATCH_ACCESS(rows, in_words, is_unusual, function, ...) \
  if (VECS == 1 && !(is_unusual) && has_bf16_words(&(rows)))       \
    function(BY_BF16_WORDS, __VA_ARGS__);                          \
  else if (in_words)                                               \
    function(BY_WORDS, __VA_ARGS__);                               \
  else                                                             \
    function(BY_ELEMENTS, __VA_ARGS__)

// Looks up the rows of tokens [t, t + GROUP) of the tile.
INLINE void find_rows(Rows* rows, const Tkv2Work* work, const Tile* tile, uint32_t t,
                      uint32_t* faults) {
  const Tkv2Job* job = tile->job;
  const uint32_t t0 = job->t0, t1 = job->t1;  // all at once, so that the loads overlap
  const int64_t row = job->row;
  sync_lanes();
  EACH_LANE(l) {
    const uint32_t token = tile->first + t + l;
    const int wanted = (token >= t0) & (token < t1) & !work->decode_only;
    rows->addresses[l] = wanted ? row_address(rows->place, work->slots, (char*)rows->place->data,
                                              row + token, faults)
                                : 0;
  }
  sync_lanes();
}

// Does the same for a source, all of whose rows can then be loaded.
INLINE void find_source_rows(Rows* rows, const Tkv2Work* work, const Tile* tile, uint32_t t,
                             uint32_t* faults) {
  find_rows(rows, work, tile, t, faults);
  EACH_LANE(l)
    if (!rows->addresses[l]) {
      rows->addresses[l] = (char*)rows->place->data;  // any row will do for one that is missing
      if (t + l < tile->tokens) *faults |= FAULT_SLOT;
    }
  sync_lanes();
  rows->count = MIN(tile->tokens - t, GROUP);
}

// Gives the address of the group's row `at / sizeof(char*)`. A hot loop that counts in bytes takes
// an instruction less.
INLINE char* address_at(const Rows* rows, uint32_t at) {
  return *(char* const*)((const char*)rows->addresses + at);
}

// Tells whether all of the group's rows are wanted, or none of them.
INLINE int has_all_or_none(const Rows* rows) {
  Uints kinds[VECS];
  EACH_LANE(l) LANE(kinds, l) = rows->addresses[l] ? 1 : 2;
  EACH_VEC(k) kinds[0] |= kinds[k];
  return reduce_or(kinds[0]) != 3;
}

// A row that is on its way from memory. Work that comes between `request_row` and the row's use
// hides the latency. BY_ELEMENTS has no such head start.
typedef struct {
  Uints words[2][VECS];
} PendingRow;

#define EACH_IN_FLIGHT(r) UNROLL for (int r = 0; r < ROWS_IN_FLIGHT; r++)

// Any row of the group may be requested, also one beyond its `count`. Those after it are to follow
// in `direction`, which is 1 or -1.
INLINE void request_row(const Rows* rows, int32_t index, int direction, int access,
                        PendingRow* pending) {
  if (access == BY_ELEMENTS) return;
  const uint32_t later = index + direction * ROWS_AHEAD;
  // Beyond the group, the address is a guess, which is right unless the rows are in pages.
  const uint64_t guess =
      (uint64_t)rows->addresses[index] + direction * ROWS_AHEAD * rows->place->token_stride;
  prefetch_word_pair(&rows->word_pair, later < GROUP ? rows->addresses[later] : (const char*)guess);
  load_word_pair(&rows->word_pair, rows->addresses[index], pending->words);
}

// A GPU's way to prefetch: ROWS_IN_FLIGHT rows of the group from `first` on, or else its last ones.
INLINE void prefetch_in_group(const Rows* rows, int32_t first, int access) {
  if (access == BY_ELEMENTS) return;
  prefetch_word_pairs(&rows->word_pair, rows->addresses + MIN(first, GROUP - ROWS_IN_FLIGHT));
}

// Changes the order of the channels in the words to that in the lane, or back.
#define DEINTERLEAVE(Type, rows, values)              \
  if (access != BY_BF16_WORDS && (rows)->interleaved) \
    EACH_VEC(k) {                                     \
      const Type kept = values[1][k];                 \
      values[1][k] = values[2][k];                    \
      values[2][k] = kept;                            \
    }

INLINE void load_elements(const Rows* rows, uint32_t index, int access, const PendingRow* pending,
                          Uints elements[4][VECS]) {
  if (access != BY_ELEMENTS) {
    const Uints(*words)[VECS] = pending->words;
    EACH_CHANNEL_VEC(i, k)
      elements[i][k] = i & 1 ? words[i / 2][k] >> 16 : words[i / 2][k] & 0xffff;
    DEINTERLEAVE(Uints, rows, elements)
    return;
  }
  EACH_CHANNEL_LANE(i, l) {
    const int64_t at = rows->at[i][OWNED(l)];
    LANE(elements[i], l) =
        at == NO_CHANNEL ? 0 : load_element(rows->addresses[index] + at, rows->place->dtype);
  }
}

INLINE void store_elements(const Rows* rows, char* row, int access, Uints elements[4][VECS]) {
  if (access != BY_ELEMENTS) {
    Uints words[2][VECS];
    DEINTERLEAVE(Uints, rows, elements)
    EACH_VEC(k)
      words[0][k] = elements[0][k] | elements[1][k] << 16,
      words[1][k] = elements[2][k] | elements[3][k] << 16;
    store_word_pair(&rows->word_pair, row, words);
    return;
  }
  EACH_CHANNEL_LANE(i, l) {
    const int64_t at = rows->at[i][OWNED(l)];
    if (at != NO_CHANNEL) store_element(row + at, rows->place->dtype, LANE(elements[i], l));
  }
}

INLINE void load_values(const Rows* rows, uint32_t index, int access, const PendingRow* pending,
                        Floats values[4][VECS]) {
  const uint32_t dtype = rows->place->dtype;
  if (access != BY_ELEMENTS) {
    const Uints(*words)[VECS] = pending->words;
    if (access == BY_BF16_WORDS || dtype == BFLOAT16) {
      EACH_CHANNEL_VEC(i, k)
        values[i][k] = as_floats(i & 1 ? words[i / 2][k] & 0xffff0000 : words[i / 2][k] << 16);
    } else {
      EACH_CHANNEL_VEC(i, k)
        values[i][k] = from_f16(i & 1 ? words[i / 2][k] >> 16 : words[i / 2][k] & 0xffff);
    }
    DEINTERLEAVE(Floats, rows, values)
    return;
  }
  Uints elements[4][VECS];
  load_elements(rows, index, BY_ELEMENTS, pending, elements);
  if (dtype == FLOAT32)
    EACH_CHANNEL_VEC(i, k) values[i][k] = as_floats(elements[i][k]);
  else
    EACH_CHANNEL_LANE(i, l) LANE(values[i], l) = element_to_value(LANE(elements[i], l), dtype);
}

// Values beyond the type's range become its largest.
INLINE void store_values(const Rows* rows, char* row, int access, Floats values[4][VECS]) {
  const uint32_t dtype = rows->place->dtype;
  if (access != BY_ELEMENTS) {
    Uints words[2][VECS];
    DEINTERLEAVE(Floats, rows, values)
    if (access == BY_BF16_WORDS || dtype == BFLOAT16) {
      EACH_VEC(k)
        words[0][k] = to_bf16s(values[0][k], values[1][k]),
        words[1][k] = to_bf16s(values[2][k], values[3][k]);
    } else {
      EACH_VEC(k)
        words[0][k] = to_f16s(values[0][k], values[1][k]),
        words[1][k] = to_f16s(values[2][k], values[3][k]);
    }
    store_word_pair(&rows->word_pair, row, words);
    return;
  }
  Uints elements[4][VECS];
  EACH_CHANNEL_VEC(i, k) values[i][k] = clamp(values[i][k], largest_finite(dtype));
  if (dtype == FLOAT32)
    EACH_CHANNEL_VEC(i, k) elements[i][k] = as_uints(values[i][k]);
  else
    EACH_CHANNEL_LANE(i, l) LANE(elements[i], l) = value_to_element(LANE(values[i], l), dtype);
  store_elements(rows, row, BY_ELEMENTS, elements);
}

// Does the same for BY_BF16_WORDS, if the values are known to be within the range.
INLINE void store_bf16_words(const Rows* rows, char* row, Floats values[4][VECS]) {
  Uints words[2][VECS];
  EACH_VEC(k)
    words[0][k] = pack_bf16s(values[0][k], values[1][k]),
    words[1][k] = pack_bf16s(values[2][k], values[3][k]);
  store_word_pair(&rows->word_pair, row, words);
}

// The RoPE angles of a lane's two pairs at the current token, and how far they move for each token.
// Initialise them even where there is no RoPE. The GPU's compiler keeps a variable that may be
// unset in a register from the kernel's start, through all other loops.
typedef struct {
  Floats cos[2][VECS], sin[2][VECS], step_cos[2][VECS], step_sin[2][VECS];
} Angles;

// Computes the cosine and sine of `multiple` times each pair's frequency. A negative multiple,
// which undoes RoPE, is passed modulo 2^64.
INLINE void set_angles(Floats cos[2][VECS], Floats sin[2][VECS], const Tkv2Work* work,
                       const Tile* tile, uint64_t multiple) {
  const uint32_t quads = tile->job->quads;
  const Pair* pairs = work->pairs + tile->job->pairs;
  uint32_t quad = (tile->first_lane + FIRST_OWN_LANE) % quads;
  Uints phases[2][VECS];
  EACH_LANE(l) {
    UNROLL for (int p = 0; p < 2; p++) LANE(phases[p], l) =
        phase_at(pairs[2 * quad + p].frequency, multiple);
    quad = quad + 1 < quads ? quad + 1 : 0;
  }
  // On its own, this loop is one that a C compiler makes vectors of.
  UNROLL for (int p = 0; p < 2; p++) EACH_LANE(l) {
    const Rotation rotation = rotation_by(LANE(phases[p], l));
    LANE(cos[p], l) = rotation.cos, LANE(sin[p], l) = rotation.sin;
  }
}

// Moves the angles on by one token.
INLINE void advance_angles(Angles* angles, int p, int k) {
  const Floats cos = angles->cos[p][k], sin = angles->sin[p][k];
  angles->cos[p][k] = fmadd(cos, angles->step_cos[p][k], -(sin * angles->step_sin[p][k]));
  angles->sin[p][k] = fmadd(sin, angles->step_cos[p][k], cos * angles->step_sin[p][k]);
}

// Rotates a row by the current angles, and then advances those.
INLINE void rotate_row(Angles* angles, Floats values[4][VECS]) {
  UNROLL for (int p = 0; p < 2; p++) EACH_VEC(k) {
    const Floats a = values[p][k], b = values[p + 2][k], cos = angles->cos[p][k],
                 sin = angles->sin[p][k];
    values[p][k] = fmadd(a, cos, -(b * sin));
    values[p + 2][k] = fmadd(b, cos, a * sin);
    advance_angles(angles, p, k);
  }
}

// Makes the current angles, and all that follow from them, scale a row as they rotate it.
INLINE void scale_angles(Angles* angles, const Floats* scale) {
  UNROLL for (int p = 0; p < 2; p++) EACH_VEC(k) {
    angles->cos[p][k] *= scale[k], angles->sin[p][k] *= scale[k];
  }
}

// Turns a row into its values times `scale`, less `centre`. If it is `rotated`, it is also rotated
// as by `rotate_row`, and the angles must have that scale in them.
INLINE void centre_row(int rotated, Angles* angles, const Floats* scale, Floats centre[4][VECS],
                       Floats values[4][VECS]) {
  if (!rotated) {
    EACH_CHANNEL_VEC(i, k) values[i][k] = fmadd(values[i][k], scale[k], -centre[i][k]);
    return;
  }
  UNROLL for (int p = 0; p < 2; p++) EACH_VEC(k) {
    const Floats a = values[p][k], b = values[p + 2][k], cos = angles->cos[p][k],
                 sin = angles->sin[p][k];
    values[p][k] = fmadd(a, cos, fmadd(-b, sin, -centre[p][k]));
    values[p + 2][k] = fmadd(b, cos, fmadd(a, sin, -centre[p + 2][k]));
    advance_angles(angles, p, k);
  }
}
