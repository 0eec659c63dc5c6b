// A launch's sources or destinations travel in its parameters, so that starting it needs no
// allocation and no copy, and a CUDA graph captures them.
//
// The launcher defines PLACES. A run with more arrays than that is launched several times. Each
// launch has the places from its `first_place` on, and skips the work that belongs to the others.
#pragma once
#include "common/place.h"

struct Places {
  Place at[PLACES];
};
