// Stores the small rows that a container carries. The GPU twin is gpu/common/small_rows.cu.
#include "common/small_rows.h"

#include "api.h"

void restore_small_rows(const SmallRowsLaunch* launch, const Place* places) {
  for (uint64_t index = 0; index < launch->small.count; index++) {
    const SmallRow* small = launch->small.rows + index;
    const Outcome outcome = restore_small_row(launch, small, places + small->place, 0, 1);
    launch->status[0] |= outcome.faults;
    launch->status[1] += outcome.digest;
  }
}
