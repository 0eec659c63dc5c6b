// MIX_GATHER and MIX_STORE: from a cache's rows to a matrix of features, and back.
//
//   feature = (un-rotated element * scale - mean) * weight / (step * MIX_UNIT)
//
// The mean is the profile's, or else the coarse one in the notes. A task takes 32 of TKV2's lanes
// of one array over TASK_TOKENS tokens, and reads or writes the cache through tkv2/rows.h. The
// reference is `decode` in tests/support/mixing_reference.py.
#pragma once
#include "common/small_rows.h"
#include "mixing/columns.h"
#include "mixing/measured.h"
#include "mixing/notes.h"
#include "tkv2/rows.h"

#ifdef __CUDACC__
#define TASK_TOKENS 64
#else
#define TASK_TOKENS MIX_BLOCK
#endif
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
  Tkv2Job job;
  Tile tile;
} Share;

INLINE void find_share(Share* share, const Task* task) {
  const MixBlock* block = task->block;
  const MixArray* array = task->layer->arrays;
  const uint32_t key_strips = (array->heads * array->quads + LANES - 1) / LANES;
  const uint32_t strip = task->unit / (MIX_BLOCK / TASK_TOKENS);
  share->which = strip >= key_strips, array += share->which;
  share->first_lane = (strip - share->which * key_strips) * LANES;
  share->first_token = task->unit % (MIX_BLOCK / TASK_TOKENS) * TASK_TOKENS;
  const uint32_t lanes = array->heads * array->quads;
  share->array = share->first_lane < lanes && array->place != MIX_NO_PLACE ? array : 0;
  Tkv2Job* job = &share->job;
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
    const Pair* pairs = pairs_of(&task->launch->work, &share->job, lane);
    EACH_CHANNEL_SELDOM(i) {
      const int32_t channel = l < share->tile.lanes ? channel_of(pairs, i) : -1;
      const int32_t first_column = lane / array->quads * array->dim;
      columns->at[i][OWNED(l)] = channel < 0 ? -1 : first_column + channel;
    }
  }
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
  const uint32_t end = MIN(share->first_token + TASK_TOKENS, task->block->tokens);
  uint32_t faults = 0;  // the slots were checked when the rows were measured
  Floats peak = splat_float(0);
  Angles angles;
  if (rotated) set_angles(angles.step_cos, angles.step_sin, work, &share->tile, -(uint64_t)1);
  for (uint32_t group = share->first_token; group < end; group += GROUP) {
    find_source_rows(rows, work, &share->tile, group, 0, 1, access, &faults);
    if (rotated)
      set_angles(angles.cos, angles.sin, work, &share->tile, -(task->block->start + group));
    PARTLY_UNROLL for (uint32_t index = 0; index < rows->count; index++) {
      const uint32_t token = group + index;
      const float weight = task->block->start + token ? weight_of(task, token) : 0;
      Floats values[4][VECS];
      load_values(rows, index, 1, access, values);
      if (rotated) rotate_row(&angles, values);
      EACH_CHANNEL_VEC(i, k) {
        values[i][k] = fmadd(values[i][k], gain[i][k], offset[i][k]) * weight;
        if (launch->normalise) values[i][k] = clamp(values[i][k], MAX_DEVIATIONS);
        peak = max_magnitude(peak, values[i][k]);
      }
      store_columns(columns, out + token * launch->target.stride, values);
    }
  }
  if (!(float_of(reduce_max(as_uints(peak))) < MAX_FEATURE)) mark_unfit(task);
}

// `addresses` and `queue` are as for `open_rows`. Rows beyond the block's tokens become zeros.
INLINE void gather_features(const Task* task, char** addresses, void* queue) {
  Share share;
  find_share(&share, task);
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
  open_rows(&rows, &launch->work, &share.tile, launch->places + array->place, addresses, queue);
  DISPATCH_ACCESS(rows, rows.access != BY_ELEMENTS, 0, gather_tokens, task, &share, &rows, &columns,
                  out, gain, offset);
  const uint32_t end = MIN(share.first_token + TASK_TOKENS, launch->height);
  for (uint32_t token = MAX(share.first_token, task->block->tokens); token < end; token++)
    store_columns(&columns, out + token * launch->target.stride, zeros);
}

// Stores the lanes' part of the rows that the notes hold for tokens [group, group + GROUP), whose
// addresses have been found. Sets a bit of `replaced` for each of a lane's.
INLINE void store_rows_apart(const Task* task, const Share* share, const Notes* notes,
                             const Rows* rows, const Columns* columns, uint32_t group,
                             Uints replaced[VECS], Outcome* outcome) {
  const MixArray* array = share->array;
  NO_UNROLL for (uint32_t number = 0; number < notes->first_count + notes->small_count; number++) {
    const RowHeader* header = row_apart(notes, array, number);
    const uint32_t head = header->where / MIX_BLOCK, token = header->where % MIX_BLOCK;
    if (token - group >= GROUP || token < task->block->t0 || token >= task->block->t1) continue;
    char* row = rows->addresses[token - group];
    EACH_LANE(l) {
      if (l >= share->tile.lanes || (share->first_lane + l) / array->quads != head) continue;
      LANE(replaced, l) |= 1u << (token - group);
      EACH_CHANNEL_SELDOM(i) {
        if (columns->at[i][OWNED(l)] < 0 || (!row && !task->launch->work.decode_only)) continue;
        const uint32_t channel = columns->at[i][OWNED(l)] - head * array->dim;
        const float n = number < notes->first_count ? ((const int16_t*)(header + 1))[channel]
                                                    : ((const int8_t*)(header + 1))[channel];
        const uint32_t element =
            convert_element(bits_of(n * header->unit), FLOAT32, rows->place, &outcome->faults);
        if (row)
          store_element(row + rows->at[i][OWNED(l)], rows->place->dtype, element);
        else
          outcome->digest += element;
      }
    }
  }
}

// Stores tokens [group, group + GROUP), or adds those that are not `replaced` to the digest.
INLINE void store_group(int access, const Task* task, const Share* share, const Rows* rows,
                        const Columns* columns, const Real* in, int64_t stride, uint32_t group,
                        float unit, Floats mean[4][VECS], Angles* angles, const Uints* replaced,
                        Floats* peak, Uints* digest) {
  const MixBlock* block = task->block;
  const int rotated = share->array->rotated;
  const int decode_only = access != BY_BF16_WORDS && task->launch->work.decode_only;
  const uint32_t end = MIN(group + GROUP, block->t1);
  NO_UNROLL for (uint32_t first = group; first < end; first += ROWS_AT_ONCE) {
    Features loaded[ROWS_AT_ONCE];
    UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++)
        load_columns(columns, in + (first + r) * stride, loaded + r);
    UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
      const uint32_t token = first + r;
      const Floats step = splat_float(unit * inverse_weight(weight_of(task, token)));
      Floats values[4][VECS];
      feature_values(columns, loaded + r, values);
      EACH_CHANNEL_VEC(i, k) values[i][k] = fmadd(values[i][k], step, mean[i][k]);
      if (rotated) rotate_row(angles, values);
      char* row = rows->addresses[token - group];
      if (row) {
        EACH_CHANNEL_VEC(i, k) *peak = max_magnitude(*peak, values[i][k]);
        store_values(rows, row, access, values);
      } else if (decode_only && token >= block->t0 && token < block->t1) {
        EACH_CHANNEL_LANE(i, l)
          if (columns->at[i][OWNED(l)] >= 0 && !(LANE(replaced, l) >> (token - group) & 1))
            LANE(digest, l) += bits_of(LANE(values[i], l));
      }
    }
  }
}

// Stores the task's share of `in`, which points to the array's first feature in the block's first
// row. `addresses` has room for GROUP pointers.
INLINE Outcome store_features(const Task* task, const Share* share, const Real* in, int64_t stride,
                              const Place* place, char** addresses) {
  const MixLaunch* launch = task->launch;
  const Tkv2Work* work = &launch->work;
  const MixArray* array = share->array;
  const MixBlock* block = task->block;
  const Notes notes = open_notes(task, share->which);
  Outcome outcome = {notes.step ? 0u : FAULT_STREAM, 0};
  const uint32_t first = MAX(share->first_token, block->t0 / GROUP * GROUP);
  const uint32_t end = MIN(share->first_token + TASK_TOKENS, block->t1);
  if (!notes.step || first >= end) return outcome;
  Columns columns;
  Rows rows;
  open_share_columns(&columns, task, share, in, stride);
  open_rows(&rows, work, &share->tile, place, addresses, 0);
  const float gain = work->decode_only ? 1 : place->gain / array->scale;
  Floats mean[4][VECS], peak = splat_float(0);
  EACH_CHANNEL_LANE(i, l) {
    const int32_t column = columns.at[i][OWNED(l)];
    LANE(mean[i], l) = column < 0     ? 0
                       : launch->mean ? launch->mean[array->feature + column] * gain
                       : notes.means  ? notes.means[column] * (notes.step * MIX_MEAN_UNIT) * gain
                                      : 0;
  }
  Angles angles;
  Uints replaced[VECS], digest[VECS];
  EACH_VEC(k) digest[k] = splat(0);
  if (array->rotated) set_angles(angles.step_cos, angles.step_sin, work, &share->tile, 1);
  NO_UNROLL for (uint32_t group = first; group < end; group += GROUP) {
    find_rows(&rows, work, &share->tile, group, &outcome.faults);
    if (array->rotated) set_angles(angles.cos, angles.sin, work, &share->tile, block->start + group);
    // A digest must know beforehand what is replaced. Stores are simply made again.
    EACH_VEC(k) replaced[k] = splat(0);
    NO_UNROLL for (uint32_t pass = 0; pass < 2; pass++) {
      if (pass != work->decode_only) {
        store_rows_apart(task, share, &notes, &rows, &columns, group, replaced, &outcome);
      } else {
        DISPATCH_ACCESS(rows, rows.access != BY_ELEMENTS, work->decode_only, store_group, task, share,
                        &rows, &columns, in, stride, group, notes.step * MIX_UNIT * gain, mean,
                        &angles, replaced, &peak, digest);
      }
    }
  }
  EACH_LANE(l) outcome.digest += LANE(digest, l);
  // A mixed value's error is a sum of many, and stays within a few steps.
  const float limit = largest_finite(place->dtype), largest = float_of(reduce_max(as_uints(peak)));
  const float overshoot = launch->mean ? limit * MAX_OVERSHOOT : 4 * notes.step * gain;
  if (bits_of(largest) >= F32_INFINITY || overflows(largest, limit, overshoot))
    outcome.faults |= FAULT_OVERFLOW;
  return outcome;
}
