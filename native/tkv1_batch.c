// Decodes a batch's lanes on the CPU, from the tables that a GPU takes: in bundles (tkv1_path.h),
// or else one at a time.
#include "tkv1_path.h"
#include "tkv1_range_decoder.h"

typedef struct {
  const Tkv1Tables* tables;
  const Place* places;
  SlotMap slots;
  int decode_only;
  uint32_t* status;
} LaneRun;

INLINE const Place* place_of_lane(const LaneRun* run, int64_t index) {
  return run->places + run->tables->entries[run->tables->sides[index].entry].place;
}

INLINE void report(const LaneRun* run, Outcome outcome) {
  run->status[0] |= outcome.faults, run->status[1] += outcome.digest;
}

// Decodes one token, and tells whether it is valid. A channel's `state` is its last integer << 2 |
// its activity.
INLINE int decode_token(RangeDecoder* decoder, uint32_t* models, const Tkv1Chan* chans,
                        uint32_t* states, uint32_t width, int64_t scale) {
  for (uint32_t c = 0; c < width; c++) {
    const Tkv1Chan chan = chans[c];
    const int64_t last = (int32_t)states[c] >> 2;
    uint32_t* context = models + (3 * chan.dense + (states[c] & 3)) * TKV1_CONTEXT_WORDS;
    const int64_t residual = decode_residual(decoder, context);
    const int64_t integer = chan.mu + (chan.rho * (last - chan.mu) >> 4) + residual * scale;
    if (UNLIKELY(residual == TKV1_LIMIT || llabs(integer) >= TKV1_LIMIT)) return 0;
    states[c] = (uint32_t)integer << 2 | MIN(llabs(residual), 2);
  }
  return 1;
}

static void decode_alone(const LaneRun* run, int64_t index) {
  const Tkv1Tables* tables = run->tables;
  LaneOutput out =
      open_output(tables, index, place_of_lane(run, index), run->slots, run->decode_only);
  const Tkv1Lane* lane = tables->lanes + index;
  const Tkv1Chan* chans = tables->chans + lane->chan;
  uint32_t models[TKV1_CLASSES * TKV1_CLASS_WORDS], states[TKV1_MAX_WIDTH];
  for (uint32_t c = 0, classes = 0; c < lane->width; c++) {
    states[c] = (uint32_t)chans[c].mu << 2;  // which predicts mu itself
    if (chans[c].dense == classes)
      memcpy(models + classes++ * TKV1_CLASS_WORDS, tables->prior + chans[c].cls * TKV1_CLASS_WORDS,
             TKV1_CLASS_WORDS * sizeof(uint32_t));
  }
  const uint64_t offset = join_words(out.side.offset, lane->offset);
  RangeDecoder decoder = open_decoder((const uint8_t*)tables->stream + offset, lane->length);
  int is_valid = 1;
  // Tokens outside the range are decoded too: only its end shows that a lane is valid.
  for (uint32_t t = 0; is_valid && t < lane->tokens; t++) {
    const int64_t scale = lane->first + t < lane->sink ? 1 : lane->sink_div;
    is_valid = decode_token(&decoder, models, chans, states, lane->width, scale);
    char* row;
    if (is_valid && find_row(&out, t, &row)) store_token(&out, t, row, states, 1);
  }
  if (!is_valid || !ended_exactly(&decoder)) out.outcome.faults |= FAULT_STREAM;
  report(run, out.outcome);
}

// Counts the lanes from `first` on that can share a bundle.
static uint32_t bundle_size(const Tkv1Lane* first, int64_t max_count) {
  uint32_t count = 0;
  while (count < max_count && first[count].width == first->width &&
         first[count].length < MAX_BUNDLE_BYTES)
    count++;
  return count;
}

static void decode_together(const LaneRun* run, const Tkv1Path* path, Workspace* workspace,
                            int64_t first, uint32_t count) {
  const Tkv1Tables* tables = run->tables;
  LaneOutput outputs[TKV1_BUNDLE_LANES];
  Bundle bundle = {count, tables->lanes[first].width};
  for (uint32_t l = 0; l < count; l++) {
    const Tkv1Lane* lane = tables->lanes + first + l;
    const uint64_t offset = join_words(tables->sides[first + l].offset, lane->offset);
    bundle.members[l] = (Member){.chans = tables->chans + lane->chan,
                                 .tokens = lane->tokens,
                                 .sinks = MAX(lane->sink, lane->first) - lane->first,
                                 .sink_div = lane->sink_div,
                                 .length = lane->length,
                                 .bytes = (const uint8_t*)tables->stream + offset};
    const Place* place = place_of_lane(run, first + l);
    outputs[l] = open_output(tables, first + l, place, run->slots, run->decode_only);
  }
  if (path->decode(workspace, &bundle, path->store_to_outputs, outputs))
    run->status[0] |= FAULT_STREAM;
  for (uint32_t l = 0; l < count; l++) report(run, outputs[l].outcome);
}

int tkv1_decode_lanes(int path, const Tkv1Tables* tables, int64_t first, int64_t end,
                      const Place* places, SlotMap slots, int decode_only, uint32_t* status) {
  const LaneRun run = {tables, places, slots, decode_only, status};
  uint32_t width = 0;
  for (int64_t index = first; index < end; index++) width = MAX(width, tables->lanes[index].width);
  const Tkv1Path* vectors = bundle_path(path, width, end - first);
  Workspace* workspace = vectors ? vectors->open(tables->prior, width) : 0;
  if (vectors && !workspace) return NO_MEMORY;
  while (first < end) {
    const uint32_t count =
        vectors ? bundle_size(tables->lanes + first, MIN(end - first, TKV1_BUNDLE_LANES)) : 0;
    if (!vectors || count < vectors->min_lanes) {
      decode_alone(&run, first++);
    } else {
      decode_together(&run, vectors, workspace, first, count);
      first += count;
    }
  }
  if (vectors) vectors->close(workspace);
  return DONE;
}
