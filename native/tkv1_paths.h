// Defines the Tkv1Path named PATH, with MIN_LANES, from the vector layer that the includer has
// defined.
#include "tkv1_bundle_decoder.h"
#include "tkv1_rows.h"
#include "tkv1_sums.h"
#ifdef ONLY_DECODERS
#define encode_bundle 0
#else
#include "tkv1_bundle_encoder.h"
#endif

const Tkv1Path PATH = {MIN_LANES,        open_workspace, close_workspace, decode_bundle,
                       store_to_outputs, encode_bundle,  sum_head};
