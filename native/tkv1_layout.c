// Lays out the models of TKV1's lanes, and a GPU's warps. api.h has the contracts.
#include "tkv1_substream.h"

#define WORDS_PER_LEVEL 6  // two models in each of a class's three contexts

// Gives the hot words of a group whose classes have at most `max_depth` levels.
static uint32_t lay_out_group(const Tkv1Chan* chans, uint32_t width, const uint8_t* depths,
                              uint32_t max_depth, Tkv1Hot* hot) {
  uint32_t offsets[TKV1_CLASSES], words = 0;
  for (uint32_t c = 0, classes = 0; c < width; c++) {
    const uint32_t depth = MIN(MAX(depths[chans[c].cls], TKV1_EAGER_LEVELS), max_depth);
    if (chans[c].dense == classes) offsets[classes++] = words, words += WORDS_PER_LEVEL * depth;
    hot[c] = (Tkv1Hot){chans[c].mu, chans[c].rho, offsets[chans[c].dense], depth};
  }
  return words;
}

void tkv1_lay_out(const Tkv1Format* format, const uint8_t* depths, int64_t state_words,
                  Tkv1Chan* chans, Tkv1Hot* hot, int64_t* classes, int64_t* words) {
  const int64_t width = format->width;
  for (int64_t group = 0; group < format->heads * format->hd / width; group++) {
    classes[group] = list_group(format, group, chans);
    uint32_t max_depth = TKV1_LEVELS;
    do words[group] = state_words * width + lay_out_group(chans, width, depths, --max_depth, hot);
    while (words[group] > TKV1_MAX_HOT_WORDS && max_depth > 1);
    chans += width, hot += width;
  }
}

void tkv1_seat_warps(const int64_t* needs, int64_t count, int64_t room, int64_t max_warps,
                     Tkv1Seat* seats) {
  for (int64_t block = 0, large = 0, small = count - 1; large <= small; block++) {
    int64_t member = 0, used = 0;
    while (large <= small && member < max_warps && used + needs[small] <= room) {
      const int64_t warp = used + needs[large] <= room ? large++ : small--;
      seats[warp] = (Tkv1Seat){block, member++, used};
      used += needs[warp];
    }
  }
}
