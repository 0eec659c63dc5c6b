// A launch's sources or destinations travel in its parameters, so that starting it needs no
// allocation and no copy, and a CUDA graph captures them. PLACES is set by the launcher.
#pragma once
#include "common/place.h"

struct Places {
  Place at[PLACES];
};
