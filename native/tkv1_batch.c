// Runs the GPU's lane decoder (gpu/tkv1/lane.h) on the CPU, from the same tables, a lane at a time.
#include <stdlib.h>

#include "api.h"
#include "tkv1/lane.h"

int tkv1_decode_lanes(const Tkv1Tables* tables, int64_t first, int64_t end, const Place* places,
                      SlotMap slots, int decode_only, uint32_t* status) {
  uint32_t hot_words = 0;
  for (int64_t index = first; index < end; index++)
    hot_words = MAX(hot_words, tables->sides[index].hot_words);
  // Lanes take turns here, so one lane's scratch serves them all.
  uint32_t* scratch = malloc((TKV1_CLASSES * TKV1_CLASS_WORDS + hot_words) * sizeof(uint32_t));
  if (!scratch) return NO_MEMORY;
  uint32_t* hot = scratch + TKV1_CLASSES * TKV1_CLASS_WORDS;
  for (int64_t index = first; index < end; index++) {
    const Place* place = places + tables->entries[tables->sides[index].entry].place;
    const Outcome outcome = decode_lane(tables, index, place, slots, decode_only, hot, scratch);
    status[0] |= outcome.faults;
    status[1] += outcome.digest;
  }
  free(scratch);
  return DONE;
}
