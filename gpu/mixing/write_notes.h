// MIX_WRITE_NOTES: writes the notes of a piece (mixing/notes.h) into the heap.
//
// It runs when all tiles have been quantised, since the basis's notes say how many strips each
// layer needs. The launch must have all layers, with the basis first. Small rows are chosen by the
// rules of tkv2/marking.h.
#pragma once
#include "mixing/heap.h"
#include "mixing/measured.h"
#include "mixing/notes.h"

// Steps stay between these, so that they, their inverses and the means are normal f32s.
#define MIN_MIXED_STEP 0x1p-100f
#define MAX_MIXED_STEP 0x1p100f

typedef struct {
  float peak, sum;  // the largest of its lanes' peaks, and their sum
} RowSize;

// Joins the parts that different tiles of TKV2 have of a row.
INLINE RowSize size_of_row(const Task* task, const MixArray* array, const Measured* found,
                           uint32_t head, uint32_t token) {
  const uint32_t lane = (task->block->sequence * array->heads + head) * array->quads;
  const uint32_t parts = (lane + array->quads - 1) / LANES - lane / LANES + 1;
  RowSize row = {0, 0};
  for (uint32_t part = 0; part < parts; part++) {
    const uint64_t line = head * array->row_parts + part;
    const Tkv2RowSize size = found->row_sizes[line * task->launch->chunk_tokens + token];
    row.peak = MAX(row.peak, peak_of(size)), row.sum += sum_of_peaks(size);
  }
  return row;
}

// Gives a bit for each small row among 32 of a head's tokens, from `first` on.
INLINE uint32_t find_small_rows(const Task* task, const MixArray* array, const Measured* found,
                                uint32_t head, uint32_t first) {
  const MixLaunch* launch = task->launch;
  const float step = launch->step_per_spread * found->spread;
  const float limit = found->small_limits[head] * (float)array->quads *
                      MIN(TKV2_COARSE_STEP / launch->step_per_spread, 1);
  Uints small[VECS], zero[VECS];
  EACH_LANE(l) {
    const uint32_t token = first + l;
    LANE(small, l) = LANE(zero, l) = 0;
    if (token >= task->block->tokens) continue;
    if (task->block->start + token == 0) {
      LANE(small, l) = launch->first_row_item == 1;
      continue;
    }
    const RowSize row = size_of_row(task, array, found, head, token);
    const float largest_unit = token < sinks_of(task->block) ? step / 8 : step / 2;
    LANE(zero, l) = !row.peak;
    LANE(small, l) =
        (uint32_t)(row.peak && row.sum < limit && row.peak < SMALL_ROW_UNITS * largest_unit) << l;
  }
  EACH_VEC(k) small[0] |= small[k], zero[0] |= zero[k];
  // TKV2 alone gives zero rows back as zeros, and takes no bits for them.
  if (reduce_or(zero[0]) && !launch->step) mark_unfit(task);
  return reduce_or(small[0]);
}

// Gives the `contents` of an array's NoteHeader.
INLINE uint32_t survey_array(const Task* task, const MixArray* array, const Measured* found) {
  if (!(found->step > MIN_MIXED_STEP && found->step < MAX_MIXED_STEP) ||
      bits_of(found->peak) >= F32_INFINITY)
    mark_unfit(task);
  uint32_t small = 0;
  NO_UNROLL for (uint32_t head = 0; head < array->heads; head++) {
    for (uint32_t first = 0; first < task->block->tokens; first += LANES)
      small += count_ones(find_small_rows(task, array, found, head, first));
  }
  Uints means[VECS];
  EACH_LANE(l) {
    LANE(means, l) = 0;
    for (uint32_t c = l; !task->launch->step && c < 4 * array->heads * array->quads; c += LANES)
      LANE(means, l) |= coarse_mean(found, c);
  }
  EACH_VEC(k) means[0] |= means[k];
  const int has_first_rows = !task->block->start && task->launch->first_row_item == 2;
  // Without a profile the error has a bound, which 16 bits cannot keep for a huge first row.
  const int is_bounded = has_first_rows && !task->launch->step;
  NO_UNROLL for (uint32_t head = 0; is_bounded && head < array->heads; head++) {
    if (size_of_row(task, array, found, head, 0).peak > FIRST_ROW_UNITS * found->step / 2)
      mark_unfit(task);
  }
  return ONE_SMALL_ROW * small + HAS_FIRST_ROWS * has_first_rows +
         HAS_MEANS * (reduce_or(means[0]) != 0);
}

// Writes a row with `item` bytes a value, and gives where the next one goes.
INLINE uint8_t* write_row(const Task* task, const MixArray* array, const Measured* found,
                          uint32_t head, uint32_t token, uint32_t item, uint8_t* out) {
  const MixLaunch* launch = task->launch;
  const Place* place = launch->places + array->place;
  uint32_t faults = 0;  // the slots were checked when the rows were measured
  const char* row = row_address(place, launch->work.slots,
                                head_address(place, task->block->sequence * array->heads + head),
                                (int64_t)task->block->row + token, &faults);
  const float most = item == 1 ? SMALL_ROW_UNITS : FIRST_ROW_UNITS;
  const RowHeader header = {head * MIX_BLOCK + token,
                            size_of_row(task, array, found, head, token).peak / most};
  ONE_LANE*(RowHeader*)out = header;
  EACH_LANE(l)
    for (uint32_t channel = l; row && header.unit && channel < array->dim; channel += LANES) {
      const float x = load_value(row + channel * place->channel_stride, place->dtype) / header.unit;
      const int32_t n = (int32_t)rintf(fminf(fmaxf(x, -most), most));
      if (item == 1)
        ((int8_t*)(out + sizeof header))[channel] = n;
      else
        ((int16_t*)(out + sizeof header))[channel] = n;
    }
  return out + row_bytes(array, item);
}

INLINE void write_array(const Task* task, const MixArray* array, uint32_t contents, uint8_t* out) {
  const Measured found = measured(task, array);
  const Pair* pairs = task->launch->work.pairs + array->pairs;
  EACH_LANE(l)
    for (uint32_t lane = l; contents & HAS_MEANS && lane < array->heads * array->quads;
         lane += LANES)
      EACH_CHANNEL_SELDOM(i) {
        const int32_t channel = channel_of(pairs + 2 * (lane % array->quads), i);
        if (channel >= 0)
          out[lane / array->quads * array->dim + channel] = coarse_mean(&found, 4 * lane + i);
      }
  out += sections_of(array, contents).first_rows;
  NO_UNROLL for (uint32_t head = 0; contents & HAS_FIRST_ROWS && head < array->heads; head++) out =
      write_row(task, array, &found, head, 0, 2, out);
  NO_UNROLL for (uint32_t head = 0; contents >= ONE_SMALL_ROW && head < array->heads; head++) {
    for (uint32_t first = 0; first < task->block->tokens; first += LANES)
      for (uint32_t small = find_small_rows(task, array, &found, head, first); small;
           small &= small - 1)
        out =
            write_row(task, array, &found, head, first + count_ones(~small & (small - 1)), 1, out);
  }
}

// Claims the piece's first part, with `bytes` of notes, and gives those as zeros; or null.
INLINE uint8_t* claim_notes(const Task* task, uint32_t bytes) {
  const uint32_t directory = directory_bytes(task->launch, task->layer);
  uint64_t* part = claim_part(task->launch, part_number(task) - 1, directory + padded(bytes));
  if (!part) return 0;
  EACH_LANE(l)
    for (uint32_t word = l; word < padded(bytes) / 8; word += LANES) part[directory / 8 + word] = 0;
  sync_lanes();
  return (uint8_t*)part + directory;
}

INLINE void write_strip_counts(const Task* task) {
  const MixLaunch* launch = task->launch;
  StripCounts* counts =
      (StripCounts*)claim_notes(task, sizeof(StripCounts) * (launch->layer_count - 1));
  const MixClasses* classes = launch->classes + (uint64_t)task->block_number * launch->block_parts;
  EACH_LANE(l)
    for (uint32_t number = l; counts && number + 1 < launch->layer_count; number += LANES) {
      const MixLayer* layer = launch->layers + 1 + number;
      for (uint32_t strip = 0; strip < strips_in(layer); strip++) {
        const MixClasses* tile = classes + layer->first_part + 1 + strip / launch->tile_strips;
        const uint32_t rows = tile->depths[strip % launch->tile_strips] * DEPTH_UNIT;
        if (rows) counts[number].strips = strip + 1;
        if (rows > MIX_LEADING_ROWS) counts[number].deep_strips = strip + 1;
      }
    }
}

INLINE void write_notes(const Task* task) {
  if (is_basis(task->layer)) {
    write_strip_counts(task);
    return;
  }
  const uint32_t arrays = arrays_in(task->layer);
  NoteHeader headers[2];
  uint32_t bounds[3] = {arrays * (uint32_t)sizeof(NoteHeader), 0, 0};
  NO_UNROLL for (uint32_t which = 0; which < arrays; which++) {
    const MixArray* array = task->layer->arrays + which;
    const Measured found = measured(task, array);
    headers[which].step = found.step, headers[which].contents = survey_array(task, array, &found);
    bounds[which + 1] = bounds[which] + sections_of(array, headers[which].contents).end;
  }
  uint8_t* notes = claim_notes(task, bounds[arrays]);
  NO_UNROLL for (uint32_t which = 0; notes && which < arrays; which++) {
    ONE_LANE((NoteHeader*)notes)[which] = headers[which];
    write_array(task, task->layer->arrays + which, headers[which].contents, notes + bounds[which]);
  }
}
