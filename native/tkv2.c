// TKV2's entry points on the CPU (api.h). Each loops over jobs, and calls one instruction set's
// code for them (tkv2_path.h). Tabulating is scalar, so it is compiled only here.
#include "tkv2_path.h"
#include "vectors_portable.h"

// One thread does what a thread block does in gpu/common/cta.cuh.
#define EACH_OF(i, count) for (uint32_t i = 0; i < (count); i++)
INLINE double cta_sum(double x) { return x; }
INLINE uint32_t cta_max(uint32_t x) { return x; }
#include "tkv2/tabulate.h"

#ifdef __x86_64__
static const Tkv2Path* const paths[] = {&tkv2_portable, &tkv2_avx2, &tkv2_avx512};

int best_path(void) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return PATH_PORTABLE;
  const int wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                   __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return wide ? PATH_AVX512 : PATH_AVX2;
}
#else
static const Tkv2Path* const paths[] = {&tkv2_portable};

int best_path(void) { return PATH_PORTABLE; }
#endif

void tkv2_measure(int path, const Tkv2Work* work, const Place* places, int64_t first, int64_t end) {
  for (const Tkv2Job* job = work->jobs + first; job < work->jobs + end; job++)
    paths[path]->measure(work, job, places + job->place);
}

void tkv2_tabulate(const Tkv2Work* work, const Place* places, int64_t job) {
  tabulate(work, work->jobs + job, places[work->jobs[job].place].gain);
}

int tkv2_encode(int path, const Tkv2Work* work, const Place* places, int64_t first, int64_t end,
                uint8_t* out, int64_t room, int64_t* sizes, Tkv2Errors* errors) {
  for (const Tkv2Job* job = work->jobs + first; job < work->jobs + end; job++) {
    const int64_t size = paths[path]->encode(work, job, places + job->place, out, room, errors);
    if (size < 0) return size;
    *sizes++ = size, out += size, room -= size;
    if (errors) errors++;
  }
  return DONE;
}

void tkv2_decode(int path, const Tkv2Work* work, const Place* places, int64_t first, int64_t end,
                 uint32_t* status) {
  for (const Tkv2Job* job = work->jobs + first; job < work->jobs + end; job++)
    paths[path]->decode(work, job, places + job->place, status);
}

void profile_rows(int path, const Tkv2Work* work, const ProfileRows* from, const Place* places,
                  int64_t first, int64_t end, uint32_t* status) {
  for (const Tkv2Job* job = work->jobs + first; job < work->jobs + end; job++)
    paths[path]->rebuild(work, from, job, places + job->place, status);
}

int mix_stage(int path, int stage, const MixLaunch* launch, const Place* places, uint32_t first,
              uint32_t end, uint32_t* status) {
  return paths[path]->mix(stage, launch, places, first, end, status);
}
