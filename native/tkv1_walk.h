// The state that TKV1's encoder and plain decoder both keep while they walk through a substream.
#pragma once
#include <stdlib.h>

#include "api.h"

#define TKV1_LIMIT (1 << TKV1_LEVELS)

typedef struct {
  uint32_t* contexts;  // its class's three
  int64_t channel;     // head * hd + channel
  int64_t offset;      // of its token 0 in an array [heads][tokens][hd]
  int64_t mu, rho, act;
  int64_t last;      // the last reconstruction in the GPU layout,
  double last_real;  // and in the CPU layout
  int64_t residual;  // the encoder's next
} Slot;

typedef struct {
  int64_t count, first, end;  // slots, and tokens
  Slot* slots;
  uint32_t* models;
  double* row;       // one token's values in the CPU layout
  double* divisors;  // of the position, for each RoPE pair
} Walk;

static inline void close_walk(Walk* walk) {
  free(walk->slots), free(walk->models), free(walk->row), free(walk->divisors);
}

static inline int open_walk(Walk* walk, const Tkv1Format* format) {
  walk->count = format->gpu ? format->width : format->heads * format->hd;
  const int64_t classes = MIN(walk->count, TKV1_CLASSES * (format->gpu ? 1 : format->heads));
  walk->slots = malloc(walk->count * sizeof(Slot));
  walk->models = malloc(classes * TKV1_CLASS_WORDS * sizeof(uint32_t));
  walk->row = malloc(format->heads * format->hd * sizeof(double));
  walk->divisors = malloc(format->hd / 2 * sizeof(double));
  if (!walk->slots || !walk->models || !walk->row || !walk->divisors)
    return close_walk(walk), NO_MEMORY;
  for (int64_t i = 0; format->rotated && i < format->hd / 2; i++)
    walk->divisors[i] = pow(format->theta, (double)(2 * i) / format->hd);
  return DONE;
}

// Starts substream `index` of `tokens` tokens, with offsets into an array of `array_tokens`.
static inline void start_substream(Walk* walk, const Tkv1Format* format, int64_t index,
                                   int64_t tokens, int64_t array_tokens) {
  const int64_t hd = format->hd, half = format->width / 2, groups = hd / format->width;
  const int64_t per_block = format->gpu ? format->heads * groups : 1, lane = index % per_block;
  walk->first = index / per_block * format->block;
  walk->end = walk->first + MIN(format->block, tokens - walk->first);
  uint32_t *of_class[TKV1_CLASSES], *unused = walk->models;
  for (int64_t i = 0; i < walk->count; i++) {
    if (i % hd == 0) memset(of_class, 0, sizeof of_class);  // each head has its own contexts
    const int64_t j = !format->gpu ? i
                                   : lane / groups * hd + lane % groups * half +
                                         (i < half ? i : hd / 2 + i - half);
    const int cls = format->cls[j];
    if (!of_class[cls]) {
      of_class[cls] = memcpy(unused, format->prior + cls * TKV1_CLASS_WORDS, 4 * TKV1_CLASS_WORDS);
      unused += TKV1_CLASS_WORDS;
    }
    // With the base as its last value, a channel's first prediction is the base.
    walk->slots[i] = (Slot){of_class[cls],
                            j,
                            j / hd * array_tokens * hd + j % hd,
                            format->mu[j],
                            format->rho[j],
                            0,
                            format->mu[j],
                            format->mu[j] * format->step,
                            0};
  }
}

// Turns heads [h0, h1) of `walk->row` by the angles of `position`; `sign` -1 undoes RoPE.
static inline void turn_row(Walk* walk, const Tkv1Format* format, int64_t position, double sign,
                            int64_t h0, int64_t h1) {
  const int64_t half = format->hd / 2;
  for (int64_t i = 0; format->rotated && i < half; i++) {
    const double angle = position / walk->divisors[i], c = cos(angle), s = sign * sin(angle);
    for (int64_t head = h0; head < h1; head++) {
      double* pair = walk->row + head * format->hd + i;
      const double a = pair[0], b = pair[half];
      pair[0] = a * c - b * s;
      pair[half] = b * c + a * s;
    }
  }
}

// Fills heads [h0, h1) of `walk->row` with token `t` of `x`, in the coded domain.
static inline void load_row(Walk* walk, const Tkv1Format* format, const float* x, int64_t tokens,
                            int64_t t, int64_t position, int64_t h0, int64_t h1) {
  const int64_t hd = format->hd;
  for (int64_t head = h0; head < h1; head++)
    for (int64_t c = 0; c < hd; c++) walk->row[head * hd + c] = x[(head * tokens + t) * hd + c];
  turn_row(walk, format, position, -1, h0, h1);
}

static inline float unit_of(const Tkv1Format* format) {
  return (float)(format->step / format->sink_div);
}

static inline int64_t integer_scale(const Tkv1Format* format, int64_t position) {
  return position < format->sink ? 1 : format->sink_div;
}

static inline double real_scale(const Tkv1Format* format, int64_t position) {
  return position < format->sink ? format->step * (1.0 / format->sink_div) : format->step;
}

static inline int64_t integer_prediction(const Slot* slot) {
  return slot->mu + (slot->rho * (slot->last - slot->mu) >> 4);
}

static inline double real_prediction(const Slot* slot, double step) {
  const double base = slot->mu * step;
  return base + slot->rho / 16.0 * (slot->last_real - base);
}

// The models for the slot's next residual.
static inline uint32_t* context_of(const Slot* slot) {
  return slot->contexts + slot->act * TKV1_CONTEXT_WORDS;
}
