// Reads and writes the four channels of each of TKV2's lanes in a row of a matrix of features.
//
// A lane's channels usually lie two by two, and the next lane's follow. That case has fast code.
// On the GPU, a caller that passes the constant `usual` promises it, and that they are not
// interleaved.
#pragma once
#include "mixing/lanes.h"

typedef struct {
  int32_t at[4][OWN_LANES];  // each channel's column, or -1 if it does not exist
  int32_t spare;             // the first head's first column, which is read in place of those
  int interleaved;           // the neighbours are channels (0, 2) and (1, 3), not (0, 1) and (2, 3)
  uint32_t paired;           // a bit for each vector that can take the fast code
} Columns;

// Weights are powers of the root of two. This gives the inverse of one without a division.
INLINE float inverse_weight(float weight) {
  const uint32_t bits = bits_of(weight), mantissa = bits & 0x7fffff;
  return float_of((254u << 23) - (bits - mantissa) - (mantissa ? (1 << 23) - mantissa : 0));
}

#ifdef __CUDACC__

// One row's channels, as two words of two f16.
typedef struct {
  uint32_t words[2];
} Features;

INLINE int is_interleaved(int usual, const Columns* columns) {
  return !usual && columns->interleaved;
}

INLINE int32_t column_of(int usual, const Columns* columns, int word, int half) {
  const int32_t apart = columns->at[word + 2 * half][0], adjacent = columns->at[2 * word + half][0];
  return is_interleaved(usual, columns) ? apart : adjacent;
}

// The caller has filled in `at`. `first` is column 0 of some row.
INLINE void open_columns(Columns* columns, int interleaved, const Real* first, int64_t stride) {
  columns->interleaved = interleaved;
  bool fits = ((uint64_t)first | 2 * stride) % 4 == 0;
  UNROLL for (int word = 0; word < 2; word++) {
    const int32_t low = column_of(0, columns, word, 0), high = column_of(0, columns, word, 1);
    fits &= low < 0 ? high < 0 && columns->spare % 2 == 0 : low % 2 == 0 && high == low + 1;
  }
  columns->paired = __all_sync(ALL_LANES, fits);
}

INLINE void load_columns(int usual, const Columns* columns, const Real* row, Features* out) {
  UNROLL for (int word = 0; word < 2; word++) {
    const Real* low = row + MAX(column_of(usual, columns, word, 0), columns->spare);
    const Real* high = row + MAX(column_of(usual, columns, word, 1), columns->spare);
    out->words[word] =
        usual || columns->paired ? *(const uint32_t*)low : *low | (uint32_t)*high << 16;
  }
}

INLINE void feature_values(int usual, const Columns* columns, const Features* features,
                           Floats values[4][VECS]) {
  const Floats second = from_f16(features->words[0] >> 16), third = from_f16(features->words[1]);
  values[0][0] = from_f16(features->words[0]), values[3][0] = from_f16(features->words[1] >> 16);
  values[1][0] = is_interleaved(usual, columns) ? third : second;
  values[2][0] = is_interleaved(usual, columns) ? second : third;
}

INLINE void store_columns(int usual, const Columns* columns, Real* row, Floats values[4][VECS]) {
  const Floats second = values[1][0], third = values[2][0];
  const int swapped = is_interleaved(usual, columns);
  const uint32_t words[2] = {to_f16s(values[0][0], swapped ? third : second),
                             to_f16s(swapped ? second : third, values[3][0])};
  UNROLL for (int word = 0; word < 2; word++) {
    const int32_t low = column_of(usual, columns, word, 0),
                  high = column_of(usual, columns, word, 1);
    if (usual || columns->paired) {
      if (low >= 0) *(uint32_t*)(row + low) = words[word];
    } else {
      if (low >= 0) row[low] = words[word];
      if (high >= 0) row[high] = words[word] >> 16;
    }
  }
}

#else

typedef struct {
  Floats values[4][VECS];
} Features;

// Gives the channel that lies in one half of one of a lane's two pairs of neighbours.
INLINE int channel_in(const Columns* columns, int word, int half) {
  return columns->interleaved ? word + 2 * half : 2 * word + half;
}

INLINE void open_columns(Columns* columns, int interleaved, const Real* first, int64_t stride) {
  columns->interleaved = interleaved, columns->paired = (1u << VECS) - 1;
  EACH_LANE(l)
    for (int word = 0; word < 2; word++) {
      const int32_t *low = columns->at[channel_in(columns, word, 0)],
                    *high = columns->at[channel_in(columns, word, 1)];
      if (low[l] < 0 || high[l] != low[l] + 1 || (l % WIDTH && low[l] != low[l - 1] + 2))
        columns->paired &= ~(1u << l / WIDTH);
    }
}

// Picks lanes from two vectors, by numbers that are known when this is compiled.
INLINE Floats pick(Floats a, Floats b, Uints lanes) {
#ifdef __clang__
  Floats result;
  for (int i = 0; i < WIDTH; i++) result[i] = lanes[i] < WIDTH ? a[lanes[i]] : b[lanes[i] - WIDTH];
  return result;
#else
  return __builtin_shuffle(a, b, lanes);
#endif
}

INLINE void load_columns(int usual, const Columns* columns, const Real* row, Features* out) {
  EACH_VEC(k) {
    if (UNLIKELY(!(columns->paired >> k & 1))) {
      for (int i = 0; i < 4; i++)
        for (int l = k * WIDTH; l < (k + 1) * WIDTH; l++)
          LANE(out->values[i], l) = row[MAX(columns->at[i][l], 0)];
      continue;
    }
    UNROLL for (int word = 0; word < 2; word++) {
      const Real* at = row + columns->at[channel_in(columns, word, 0)][k * WIDTH];
      const Floats a = load_floats(at, 0), b = load_floats(at, 1);
      out->values[channel_in(columns, word, 0)][k] = pick(a, b, 2 * lane_numbers(0));
      out->values[channel_in(columns, word, 1)][k] = pick(a, b, 2 * lane_numbers(0) + 1);
    }
  }
}

INLINE void feature_values(int usual, const Columns* columns, const Features* features,
                           Floats values[4][VECS]) {
  EACH_CHANNEL_VEC(i, k) values[i][k] = features->values[i][k];
}

INLINE void store_columns(int usual, const Columns* columns, Real* row, Floats values[4][VECS]) {
  const Uints alternate = (lane_numbers(0) >> 1) + (lane_numbers(0) & 1) * WIDTH;
  EACH_VEC(k) {
    if (UNLIKELY(!(columns->paired >> k & 1))) {
      for (int i = 0; i < 4; i++)
        for (int l = k * WIDTH; l < (k + 1) * WIDTH; l++)
          if (columns->at[i][l] >= 0) row[columns->at[i][l]] = LANE(values[i], l);
      continue;
    }
    UNROLL for (int word = 0; word < 2; word++) {
      Real* at = row + columns->at[channel_in(columns, word, 0)][k * WIDTH];
      const Floats a = values[channel_in(columns, word, 0)][k],
                   b = values[channel_in(columns, word, 1)][k];
      store_floats(at, 0, pick(a, b, alternate));
      store_floats(at, 1, pick(a, b, alternate + WIDTH / 2));
    }
  }
}

#endif
