// Defines the Tkv1Path named PATH, from the vector layer that the includer has defined.
#include "tkv1_bundle_decoder.h"
#ifdef ONLY_DECODERS
#define encode_bundle 0
#else
#include "tkv1_bundle_encoder.h"
#endif

static void store_to_outputs(void* outputs, uint32_t member, uint32_t t, const uint32_t* states) {
  LaneOutput* out = (LaneOutput*)outputs + member;
  char* row;
  if (find_row(out, t, &row)) store_token(out, t, row, states, 1);
}

const Tkv1Path PATH = {LANES,         open_workspace,   close_workspace,
                       decode_bundle, store_to_outputs, encode_bundle};
