// The state that TKV1's encoder and plain decoder both keep for a substream, and the AR(1)
// prediction that they must make alike (docs/formats/tkv1.md, "Coding").
//
// A substream is one block of tokens. In the CPU layout it has all channels of all heads, and its
// arithmetic is f64. In the GPU layout it has `width` channels of one head, and works in integers.
#pragma once
#include <stdlib.h>

#include "api.h"

typedef struct {
  uint32_t* contexts;  // the three contexts of its class
  int64_t index;       // head * hd + its channel in the head
  int64_t offset;      // where its token 0 is in an array [heads][tokens][hd]
  int64_t mu, rho, activity;
  int64_t last;      // the last reconstruction, in the GPU layout
  double last_real;  // the same in the CPU layout
  int64_t residual;  // what the encoder will write next
} Channel;

typedef struct {
  int64_t count, first, end;  // it has `count` channels, and tokens [first, end)
  Channel* channels;          // in the order in which they are coded
  uint32_t* models;
  double* row;       // one token's values in the CPU layout
  double* divisors;  // a RoPE pair's angle is the position divided by its entry here
} Substream;

static inline void close_substream(Substream* sub) {
  free(sub->channels), free(sub->models), free(sub->row), free(sub->divisors);
}

static inline int open_substream(Substream* sub, const Tkv1Format* format) {
  sub->count = format->gpu ? format->width : format->heads * format->hd;
  const int64_t classes = MIN(sub->count, TKV1_CLASSES * (format->gpu ? 1 : format->heads));
  sub->channels = malloc(sub->count * sizeof(Channel));
  sub->models = malloc(classes * TKV1_CLASS_WORDS * sizeof(uint32_t));
  sub->row = malloc(format->heads * format->hd * sizeof(double));
  sub->divisors = malloc(format->hd / 2 * sizeof(double));
  if (!sub->channels || !sub->models || !sub->row || !sub->divisors)
    return close_substream(sub), NO_MEMORY;
  for (int64_t i = 0; format->rotated && i < format->hd / 2; i++)
    sub->divisors[i] = pow(format->theta, (double)(2 * i) / format->hd);
  return DONE;
}

// Gives head * hd + channel for channel `i` of a group of the GPU layout, which are numbered
// through all heads.
static inline int64_t group_channel(const Tkv1Format* format, int64_t group, int64_t i) {
  const int64_t hd = format->hd, half = format->width / 2, groups = hd / format->width;
  return group / groups * hd + group % groups * half + (i < half ? i : hd / 2 + i - half);
}

// Lists a group's channels, and counts their classes.
static inline uint32_t list_group(const Tkv1Format* format, int64_t group, Tkv1Chan* chans) {
  const int64_t half = format->width / 2, first = group_channel(format, group, 0);
  uint8_t numbers[TKV1_CLASSES] = {0}, classes = 0;  // a class's dense number, plus one
  for (int64_t i = 0; i < format->width; i++) {
    const int64_t j = first + (i < half ? i : format->hd / 2 + i - half);
    const uint8_t cls = format->cls[j];
    if (!numbers[cls]) numbers[cls] = ++classes;
    chans[i] = (Tkv1Chan){format->mu[j], format->rho[j], cls, numbers[cls] - 1};
  }
  return classes;
}

// Starts substream `index` of `tokens` tokens, with offsets into an array of `array_tokens`.
static inline void start_substream(Substream* sub, const Tkv1Format* format, int64_t index,
                                   int64_t tokens, int64_t array_tokens) {
  const int64_t hd = format->hd, groups = hd / format->width;
  const int64_t per_block = format->gpu ? format->heads * groups : 1, lane = index % per_block;
  sub->first = index / per_block * format->block;
  sub->end = sub->first + MIN(format->block, tokens - sub->first);
  uint32_t *of_class[TKV1_CLASSES], *unused = sub->models;
  for (int64_t i = 0; i < sub->count; i++) {
    if (i % hd == 0) memset(of_class, 0, sizeof of_class);  // each head has its own contexts
    const int64_t j = format->gpu ? group_channel(format, lane, i) : i;
    const int cls = format->cls[j];
    if (!of_class[cls]) {
      of_class[cls] = memcpy(unused, format->prior + cls * TKV1_CLASS_WORDS, 4 * TKV1_CLASS_WORDS);
      unused += TKV1_CLASS_WORDS;
    }
    // With its mean as its last value, a channel's first prediction is the mean.
    sub->channels[i] = (Channel){.contexts = of_class[cls],
                                 .index = j,
                                 .offset = j / hd * array_tokens * hd + j % hd,
                                 .mu = format->mu[j],
                                 .rho = format->rho[j],
                                 .activity = 0,
                                 .last = format->mu[j],
                                 .last_real = format->mu[j] * format->step,
                                 .residual = 0};
  }
}

// Rotates heads [h0, h1) of `sub->row` by the angles of `position`; `sign` -1 undoes RoPE.
static inline void rotate_row(Substream* sub, const Tkv1Format* format, int64_t position,
                              double sign, int64_t h0, int64_t h1) {
  const int64_t half = format->hd / 2;
  for (int64_t i = 0; format->rotated && i < half; i++) {
    const double angle = position / sub->divisors[i], c = cos(angle), s = sign * sin(angle);
    for (int64_t head = h0; head < h1; head++) {
      double* pair = sub->row + head * format->hd + i;
      const double a = pair[0], b = pair[half];
      pair[0] = a * c - b * s;
      pair[half] = b * c + a * s;
    }
  }
}

// Fills heads [h0, h1) of `sub->row` with token `t` of `x`, with RoPE undone if the format asks for
// that.
static inline void load_row(Substream* sub, const Tkv1Format* format, const float* x,
                            int64_t tokens, int64_t t, int64_t position, int64_t h0, int64_t h1) {
  const int64_t hd = format->hd;
  for (int64_t head = h0; head < h1; head++)
    for (int64_t c = 0; c < hd; c++) sub->row[head * hd + c] = x[(head * tokens + t) * hd + c];
  rotate_row(sub, format, position, -1, h0, h1);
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

static inline int64_t integer_prediction(const Channel* channel) {
  return channel->mu + (channel->rho * (channel->last - channel->mu) >> 4);
}

static inline double real_prediction(const Channel* channel, double step) {
  const double base = channel->mu * step;
  return base + channel->rho / 16.0 * (channel->last_real - base);
}

// Finds the models for the channel's next residual.
static inline uint32_t* context_of(const Channel* channel) {
  return channel->contexts + channel->activity * TKV1_CONTEXT_WORDS;
}

// The plain coders, which work like `tkv1_encode` and `tkv1_decode` on the portable path.
int encode_plainly(const Tkv1Format* format, const float* x, int64_t tokens, int64_t position,
                   int64_t s0, int64_t s1, uint8_t* out, int64_t room, int64_t* ends,
                   Tkv1Tally* tally);
int decode_plainly(const Tkv1Format* format, const uint8_t* data, const int64_t* offsets,
                   const int64_t* lengths, int64_t s0, int64_t s1, int64_t tokens, int64_t t0,
                   int64_t t1, float* out);
