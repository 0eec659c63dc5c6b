// Decodes lossless TKV2 pieces and compares them, bit for bit, with the arrays that they were coded
// from, for kvcodec/codec/round_trip.py.
#pragma once
#include "tkv2/jobs.h"

// Does the decoder's jobs [first, end), and sets the entry of `changed` to 1 for each job in which
// any bit differs. Each job must cover a whole piece, and `originals` have no slot map. Gives DONE,
// NO_MEMORY, or DAMAGED if the decoder reports a fault.
int tkv2_round_trip(int path, const Tkv2Work* work, const Place* originals, int64_t first,
                    int64_t end, uint8_t* changed);
