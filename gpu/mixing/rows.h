// MIX_GATHER and MIX_STORE: from a cache's rows to a matrix of features, and back.
//
//   feature = (un-rotated element * scale - mean) * weight / (step * MIX_UNIT)
//
// The mean is the profile's, or else the coarse one in the notes. A task takes 32 of TKV2's lanes
// of one array over `task_tokens` tokens, and reads or writes the cache through tkv2/rows.h. The
// reference is `decode` in tests/support/mixing_reference.py.
#pragma once
#include "common/small_rows.h"
#include "mixing/columns.h"
#include "mixing/measured.h"
#include "mixing/notes.h"
#include "tkv2/rows.h"

// Features stay under this, so that a sum over 256 weighted tokens cannot leave f16's range.
#define MAX_FEATURE (60000.0f / MIX_UNIT)
// For the Gram matrix: a channel's variance counts as this share of the spread's square larger,
// and a value as this many deviations at most.
#define VARIANCE_FLOOR 0.05f
#define MAX_DEVIATIONS 16.0f
// A profile's errors have no hard bound, so a quarter beyond a type's range counts as overshoot.
#define MAX_OVERSHOOT 0.25f

// A task's share of an array, as tkv2/rows.h needs it.
typedef struct {
  const MixArray* array;  // null if the task has no work
  uint32_t which;         // 0 for the keys, and 1 for the values
  uint32_t first_lane;    // counted within the sequence
  uint32_t first_token;
  Tile tile;
} Share;

// `job` gets the fields that the share's tile needs. It lies apart, or neither would be in
// registers.
INLINE void find_share(Share* share, Tkv2Job* job, const Task* task) {
  const MixBlock* block = task->block;
  const MixArray* array = task->layer->arrays;
  const uint32_t key_strips = (array->heads * array->quads + LANES - 1) / LANES;
  const uint32_t strip = task->unit / (MIX_BLOCK / task->launch->task_tokens);
  share->which = strip >= key_strips, array += share->which;
  share->first_lane = (strip - share->which * key_strips) * LANES;
  share->first_token =
      task->unit % (MIX_BLOCK / task->launch->task_tokens) * task->launch->task_tokens;
  const uint32_t lanes = array->heads * array->quads;
  share->array = share->first_lane < lanes && array->place != MIX_NO_PLACE ? array : 0;
  job->start = block->start, job->row = block->row, job->t0 = block->t0, job->t1 = block->t1;
  job->quads = array->quads, job->pairs = array->pairs, job->interleaved = array->interleaved;
  const Tile tile = {job,
                     0,
                     0,
                     block->tokens,
                     block->sequence * lanes + share->first_lane,
                     MIN(lanes - share->first_lane, LANES)};
  share->tile = tile;
}

INLINE void open_share_columns(Columns* columns, const Task* task, const Share* share,
                               const Real* first, int64_t stride) {
  const MixArray* array = share->array;
  EACH_LANE(l) {
    const uint32_t lane = share->first_lane + l;
    const Pair* pairs = pairs_of(&task->launch->work, share->tile.job, lane);
    EACH_CHANNEL_SELDOM(i) {
      const int32_t channel = l < share->tile.lanes ? channel_of(pairs, i) : -1;
      const int32_t first_column = lane / array->quads * array->dim;
      columns->at[i][OWNED(l)] = channel < 0 ? -1 : first_column + channel;
    }
  }
  columns->spare = share->first_lane / array->quads * array->dim;
  open_columns(columns, array->interleaved, first, stride);
}

INLINE float weight_of(const Task* task, uint32_t token) {
  const float* weights = task->launch->weights;
  return weights ? weights[task->block_number * MIX_BLOCK + token] : 1;
}

// `access` is a constant (tkv2/rows.h). Position 0 is stored apart, so its features are zeros.
INLINE void gather_tokens(int access, const Task* task, const Share* share, Rows* rows,
                          const Columns* columns, Real* out, Floats gain[4][VECS],
                          Floats offset[4][VECS]) {
  const MixLaunch* launch = task->launch;
  const Tkv2Work* work = &launch->work;
  const int rotated = share->array->rotated;
  const uint32_t end = MIN(share->first_token + task->launch->task_tokens, task->block->tokens);
  uint32_t faults = 0;  // the slots were checked when the rows were measured
  Floats peak = splat_float(0);
  Angles angles = {};
  if (rotated) set_angles(angles.step_cos, angles.step_sin, work, &share->tile, -(uint64_t)1);
  for (uint32_t group = share->first_token; group < end; group += GROUP) {
    find_source_rows(rows, work, &share->tile, group, &faults);
    if (rotated)
      set_angles(angles.cos, angles.sin, work, &share->tile, -(task->block->start + group));
    NO_UNROLL for (uint32_t first = 0; first < rows->count; first += ROWS_IN_FLIGHT) {
      PendingRow pending[ROWS_IN_FLIGHT];
      EACH_IN_FLIGHT(r) request_row(rows, first + r, 1, access, pending + r);
      EACH_IN_FLIGHT(r) {
        if (first + r >= rows->count) break;
        const uint32_t token = group + first + r;
        const float weight = task->block->start + token ? weight_of(task, token) : 0;
        Floats values[4][VECS];
        load_values(rows, first + r, access, pending + r, values);
        if (rotated) rotate_row(&angles, values);
        EACH_CHANNEL_VEC(i, k) {
          values[i][k] = fmadd(values[i][k], gain[i][k], offset[i][k]) * weight;
          if (launch->normalise) values[i][k] = clamp(values[i][k], MAX_DEVIATIONS);
          peak = max_magnitude(peak, values[i][k]);
        }
        store_columns(access == BY_BF16_WORDS, columns, out + token * launch->target.stride,
                      values);
      }
    }
  }
  if (!(float_of(reduce_max(as_uints(peak))) < MAX_FEATURE)) mark_unfit(task);
}

// `addresses` is as for `open_rows`. Rows beyond the block's tokens become zeros.
INLINE void gather_features(const Task* task, char** addresses) {
  Share share;
  Tkv2Job job;
  find_share(&share, &job, task);
  const MixLaunch* launch = task->launch;
  const MixArray* array = share.array;
  if (!array) return;
  Real* out = first_row(task, launch->target, task->layer->row_column + array->column);
  Columns columns;
  open_share_columns(&columns, task, &share, out, launch->target.stride);
  const Measured found = measured(task, array);
  Floats gain[4][VECS], offset[4][VECS], zeros[4][VECS];
  EACH_CHANNEL_LANE(i, l) {
    const int32_t column = columns.at[i][OWNED(l)], channel = 4 * (share.first_lane + l) + i;
    float mean = 0, factor = 0, scale = 1;
    if (column >= 0 && launch->normalise) {
      const Tkv2Channel own = found.channels[channel];
      const float relative = own.deviation / found.spread;
      mean = own.mean;
      if (found.spread > 1e-30f)
        factor = 1 / (found.spread * sqrtf(relative * relative + VARIANCE_FLOOR));
    } else if (column >= 0) {
      mean = launch->mean ? launch->mean[array->feature + column]
                          : (float)coarse_mean(&found, channel) * (found.step * MIX_MEAN_UNIT);
      factor = 1 / (found.step * MIX_UNIT), scale = array->scale;
    }
    LANE(gain[i], l) = scale * factor, LANE(offset[i], l) = -mean * factor, LANE(zeros[i], l) = 0;
  }
  Rows rows;
  open_rows(&rows, &launch->work, &share.tile, launch->places + array->place, addresses);
  DISPATCH_ACCESS(rows, rows.access != BY_ELEMENTS, !columns.paired, gather_tokens, task, &share,
                  &rows, &columns, out, gain, offset);
  const uint32_t end = MIN(share.first_token + task->launch->task_tokens, launch->height);
  for (uint32_t token = MAX(share.first_token, task->block->tokens); token < end; token++)
    store_columns(0, &columns, out + token * launch->target.stride, zeros);
}

// Stores the lanes' part of the rows that the notes hold, over what the mix gave. Each lane stores
// the same elements as it did then, so nothing needs to wait for anything.
INLINE void store_rows_apart(const Task* task, const Share* share, const Place* place,
                             uint32_t first, uint32_t end, Outcome* outcome) {
  const Tkv2Work* work = &task->launch->work;
  const MixArray* array = share->array;
  const Notes notes = open_notes(task, share->which);
  NO_UNROLL for (uint32_t number = 0; number < notes.first_count + notes.small_count; number++) {
    const RowHeader* header = row_apart(&notes, array, number);
    const uint32_t head = header->where / MIX_BLOCK, token = header->where % MIX_BLOCK;
    if (token < first || token >= end) continue;
    EACH_LANE(l) {
      if (l >= share->tile.lanes || (share->first_lane + l) / array->quads != head) continue;
      char* row = 0;
      if (!work->decode_only) {
        char* own = head_address(place, task->block->sequence * array->heads + head);
        row = row_address(place, work->slots, own, (int64_t)task->block->row + token,
                          &outcome->faults);
        if (!row) continue;
      }
      const Pair* pairs = pairs_of(work, share->tile.job, share->first_lane + l);
      NO_UNROLL for (int i = 0; i < 4; i++) {
        const int32_t channel = channel_of(pairs, i);
        if (channel < 0) continue;
        const float n = number < notes.first_count ? ((const int16_t*)(header + 1))[channel]
                                                   : ((const int8_t*)(header + 1))[channel];
        const uint32_t element =
            convert_element(bits_of(n * header->unit), FLOAT32, place, &outcome->faults);
        if (row)
          store_element(row + channel * place->channel_stride, place->dtype, element);
        else
          outcome->digest += element;
      }
    }
  }
}

// Tells whether the notes hold a row of tokens [first, end). The lanes share the search, since a
// GPU would wait for each record in turn.
INLINE int any_row_apart(const Notes* notes, const MixArray* array, uint32_t first, uint32_t end) {
  Uints found[VECS];
  EACH_VEC(k) found[k] = splat(0);
  EACH_LANE(l)
    for (uint32_t number = l; number < notes->first_count + notes->small_count; number += LANES) {
      const uint32_t token = row_apart(notes, array, number)->where % MIX_BLOCK;
      LANE(found, l) |= token >= first && token < end;
    }
  EACH_VEC(k) found[0] |= found[k];
  return reduce_or(found[0]);
}

// Gives each lane a bit for every token of [group, group + GROUP) whose row the notes replace.
INLINE void find_rows_apart(const Task* task, const Share* share, uint32_t group,
                            Uints replaced[VECS]) {
  const Notes notes = open_notes(task, share->which);
  EACH_VEC(k) replaced[k] = splat(0);
  NO_UNROLL for (uint32_t number = 0; number < notes.first_count + notes.small_count; number++) {
    const uint32_t where = row_apart(&notes, share->array, number)->where;
    EACH_LANE(l)
      if ((share->first_lane + l) / share->array->quads == where / MIX_BLOCK &&
          where % MIX_BLOCK - group < GROUP)
        LANE(replaced, l) |= 1u << (where % MIX_BLOCK - group);
  }
}

// A task of MIX_STORE, once its notes and its destination have been read.
typedef struct {
  Columns columns;
  Rows rows;
  const Real* in;  // the array's first feature, in the block's first row
  int64_t stride;
  uint32_t first, end;  // the tokens to be stored; `first` starts a group
  // A value is its feature times `unit`, over its token's weight, plus `mean`.
  Floats mean[4][VECS];
  float unit, overshoot;
  int has_rows_apart;
  Outcome outcome;
} Storer;

// Stores the tokens, or adds those that the notes do not replace to the digest. `access` and
// `is_near`, which says that the features need no prefetching, are constants.
INLINE void store_tokens(int access, int is_near, const Task* task, const Share* share,
                         Storer* storer, Floats peaks[4][VECS]) {
  const Tkv2Work* work = &task->launch->work;
  const float* weights = task->launch->weights + task->block_number * MIX_BLOCK;
  const Columns* columns = &storer->columns;
  Rows* rows = &storer->rows;
  Outcome* outcome = &storer->outcome;
  const Real* in = storer->in;
  const int64_t stride = storer->stride;
  const uint32_t first = storer->first, end = storer->end;
  const int rotated = share->array->rotated, usual = access == BY_BF16_WORDS;
  const int decode_only = !usual && work->decode_only;
  // The other layouts need more registers for each row.
  const int count = MAX(ROWS_AT_ONCE / (usual ? 1 : access == BY_WORDS ? 2 : 8), 1);
  Angles angles = {};
  Uints replaced[VECS] = {};
  if (rotated) set_angles(angles.step_cos, angles.step_sin, work, &share->tile, 1);
  NO_UNROLL for (uint32_t group = first; group < end; group += GROUP) {
    const uint32_t next = MIN(group + GROUP, end);
    if (!is_near) prefetch_rows(in + 4 * share->first_lane + next * stride, stride, end - next);
    find_rows(rows, work, &share->tile, group, &outcome->faults);
    if (rotated)
      set_angles(angles.cos, angles.sin, work, &share->tile, share->tile.job->start + group);
    if (decode_only) find_rows_apart(task, share, group, replaced);
    Floats steps[VECS];  // a token's for each lane
    EACH_LANE(l)
      LANE(steps, l) = group + l < next ? storer->unit * inverse_weight(weights[group + l]) : 0;
    NO_UNROLL for (uint32_t at = group; at < next; at += count) {
      Features loaded[ROWS_AT_ONCE];
      const Real* top = in + at * stride;  // `at + r` could wrap, so would take an add for each row
      UNROLL for (int r = 0; r < count; r++)
          load_columns(usual, columns, top + r * stride, loaded + r);
      UNROLL for (int r = 0; r < count; r++) {
        const uint32_t token = at + r;
        const Floats step = splat_float(of_lane(steps, token - group));
        Floats values[4][VECS];
        feature_values(usual, columns, loaded + r, values);
        EACH_CHANNEL_VEC(i, k) values[i][k] = fmadd(values[i][k], step, storer->mean[i][k]);
        if (rotated) rotate_row(&angles, values);
        char* row = rows->addresses[token - group];
        if (row) {
          EACH_CHANNEL_VEC(i, k) peaks[i][k] = max_magnitude(peaks[i][k], values[i][k]);
          store_values(rows, row, access, values);
        } else if (decode_only && token >= share->tile.job->t0 && token < end) {
          EACH_CHANNEL_LANE(i, l)
            if (columns->at[i][OWNED(l)] >= 0 && !(LANE(replaced, l) >> (token - group) & 1))
              outcome->digest += bits_of(LANE(values[i], l));
        }
      }
    }
  }
}

// `in` and `stride` are as in a Storer. `addresses` has room for GROUP pointers.
INLINE void open_storer(Storer* storer, const Task* task, const Share* share, const Real* in,
                        int64_t stride, const Place* place, char** addresses) {
  const MixLaunch* launch = task->launch;
  const MixArray* array = share->array;
  const Notes notes = open_notes(task, share->which);
  const Outcome outcome = {notes.step ? 0u : FAULT_STREAM, 0};
  storer->in = in, storer->stride = stride, storer->outcome = outcome;
  storer->first = MAX(share->first_token, share->tile.job->t0 / GROUP * GROUP);
  storer->end = notes.step ? MIN(share->first_token + launch->task_tokens, share->tile.job->t1) : 0;
  open_share_columns(&storer->columns, task, share, in, stride);
  open_rows(&storer->rows, &launch->work, &share->tile, place, addresses);
  const float gain = launch->work.decode_only ? 1 : place->gain / array->scale;
  EACH_CHANNEL_LANE(i, l) {
    const int32_t column = storer->columns.at[i][OWNED(l)];
    LANE(storer->mean[i], l) = column < 0     ? 0
                               : launch->mean ? launch->mean[array->feature + column] * gain
                               : notes.means
                                   ? notes.means[column] * (notes.step * MIX_MEAN_UNIT) * gain
                                   : 0;
  }
  storer->unit = notes.step * MIX_UNIT * gain;
  // A mixed value's error is a sum of many, and stays within a few steps.
  storer->overshoot =
      launch->mean ? largest_finite(place->dtype) * MAX_OVERSHOOT : 4 * notes.step * gain;
  storer->has_rows_apart = any_row_apart(&notes, array, storer->first, storer->end);
}

INLINE Outcome store_features(int is_near, const Task* task, const Share* share, Storer* storer) {
  if (storer->first >= storer->end) return storer->outcome;
  const Place* place = storer->rows.place;
  Floats peaks[4][VECS], peak = splat_float(0);
  EACH_CHANNEL_VEC(i, k) peaks[i][k] = splat_float(0);
  DISPATCH_ACCESS(storer->rows, storer->rows.access != BY_ELEMENTS,
                  task->launch->work.decode_only || !storer->columns.paired, store_tokens, is_near,
                  task, share, storer, peaks);
  // Channels that do not exist were made from another's features, and never stored.
  EACH_CHANNEL_LANE(i, l)
    if (storer->columns.at[i][OWNED(l)] < 0) LANE(peaks[i], l) = 0;
  EACH_CHANNEL_VEC(i, k) peak = max_magnitude(peak, peaks[i][k]);
  const float largest = float_of(reduce_max(as_uints(peak)));
  if (bits_of(largest) >= F32_INFINITY ||
      overflows(largest, largest_finite(place->dtype), storer->overshoot))
    storer->outcome.faults |= FAULT_OVERFLOW;
  if (storer->has_rows_apart)
    store_rows_apart(task, share, place, MAX(storer->first, share->tile.job->t0), storer->end,
                     &storer->outcome);
  return storer->outcome;
}

// Finds the array's first feature in the first row of the task's block of `source`.
INLINE const Real* features_of(const Task* task, const Share* share) {
  return first_row(task, task->launch->source, task->layer->row_column + share->array->column);
}
