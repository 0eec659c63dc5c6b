// Decodes TKV2 pieces and compares them with the arrays that they were coded from, for
// kvcodec/codec/round_trip.py. The reference is `measure_errors` in kvcodec/codec/quality.py.
#pragma once
#include "tkv2/jobs.h"

// How one piece's decoded values, rounded to the array's own type, differ from the array's.
typedef struct {
  double squares, largest;  // the sum of the squared differences, and the largest magnitude
  uint32_t changed;         // in place of those for lossless work: whether any bit differs
} Difference;

// Does the decoder's jobs [first, end), and fills in their entries of `differences`, which must be
// zeros. Each job must cover a whole piece. `originals` have no slot map, and in lossy work only
// finite values. Gives DONE, NO_MEMORY, or DAMAGED if the decoder reports a fault.
int tkv2_round_trip(int path, const Tkv2Work* work, const Place* originals, int64_t first,
                    int64_t end, Difference* differences);
