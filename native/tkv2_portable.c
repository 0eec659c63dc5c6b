// TKV2 for any processor, with the vector layer of vectors_portable.h.
#include "tkv2_path.h"

#define PATH tkv2_portable
#include "vectors_portable.h"

#include "tkv2_paths.h"
