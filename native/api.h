// The C functions that Python calls, through cffi, which reads this file.
//
// No function keeps state or touches Python, so all run without the GIL. Most take a range of work,
// which is how Python shares it among threads. The caller has checked all shapes and sizes, but not
// the coded bytes. `status` is always two words, the faults and the digest (common/place.h).
#pragma once
#include "attention/call.h"
#include "tkv1/jobs.h"
#include "mixing/work.h"
#include "tkv2/jobs.h"

// What a function returns. TOO_FAR means that a value does not fit TKV1's 24-bit integers at this
// step, and NO_ROOM that the output buffer is too small.
enum { DONE = 0, NO_MEMORY = -1, DAMAGED = -2, TOO_FAR = -3, NO_ROOM = -4 };

// The coders' inner loops exist for several instruction sets, which all give the same bytes.
enum { PATH_PORTABLE, PATH_AVX2, PATH_AVX512 };
// Gives the fastest path that this processor can run. It can run all those before it too.
int best_path(void);

// Copies rows into f32 [heads][tokens][2 * pair_count], each as its pairs' first channels and then
// their second ones, with RoPE undone. Token 0 is at position `start`. Gives DAMAGED if the slot
// map has no row for a token.
int gather_rows(const Place* place, SlotMap slots, const Pair* pairs, int64_t pair_count,
                int64_t start, int64_t heads, int64_t tokens, float* out);

// A row that is not zero, but whose size is below its head's limit.
typedef struct {
  uint32_t head, token;
  float share;    // its size, as a share of that limit
  uint32_t peak;  // the bits of a bf16
} SmallCandidate;

// Lists those rows of a survey, which has the bits of bf16 for row t of head h at index
// h * head_stride + t * stride. Gives how many there are, and sets how many rows are not zero.
int64_t list_small_rows(const uint16_t* peaks, const uint16_t* sizes, const float* limits,
                        int64_t heads, int64_t tokens, int64_t head_stride, int64_t stride,
                        SmallCandidate* found, int64_t* nonzero);
// Rounds small rows of one place to their units, into `multiples`.
void read_small_rows(const SmallRow* rows, int64_t count, const Place* place, SlotMap slots,
                     int8_t* multiples);

// Stores the small rows that a container carries (common/small_rows.h).
void restore_small_rows(const SmallRowsLaunch* launch, const Place* places);

// A TKV1 stream's settings and channel tables.
typedef struct {
  // A head has `hd` channels, and a substream of the GPU layout has `width` of them. A block has
  // `block` tokens. The first `sink` tokens have a step that is `sink_div` times finer.
  int64_t heads, hd, width, block, sink, sink_div;
  double step, theta;     // `theta` is RoPE's base
  int gpu, rotated;       // whether this is the GPU layout, and whether the coder undoes RoPE
  const int64_t* mu;      // each channel's mean, in steps, or in units in the GPU layout
  const uint8_t* rho;     // each channel's AR(1) coefficient, in sixteenths
  const uint8_t* cls;     // each channel's class, which says how wide its residuals are
  const uint32_t* prior;  // the models that every substream starts from (kvcodec/tkv1/prior.py)
} Tkv1Format;

typedef struct {
  int64_t reach;  // the largest integer that had to stay below 2^24
  // In the GPU layout, the sum of the squared errors, in 2^-16ths of the squared step. As an
  // integer it does not depend on how the substreams are shared among threads.
  int64_t squared_error;
} Tkv1Tally;

// A vector path codes up to so many lanes side by side, so a range of work should be a multiple.
enum { TKV1_BUNDLE_LANES = 32 };

// In the functions below, `x` is f32 [heads][tokens][hd].

// Computes, for heads [h0, h1) over the first `counted` tokens, each channel's mean, its sum of
// squared deviations `c0`, and its sum of products of neighbouring deviations `c1`.
int tkv1_sums(int path, const Tkv1Format* format, const float* x, int64_t tokens, int64_t counted,
              int64_t h0, int64_t h1, double* mean, double* c0, double* c1);

typedef struct {
  const double *c0, *c1;
  int64_t counted;
} Tkv1Sums;

// Gives each channel its AR(1) coefficient, and the variance of what that leaves.
void tkv1_fit(const Tkv1Sums* sums, int64_t heads, int64_t hd, int ar, int is_keys,
              double* variance, uint8_t* rho);
// Gives each of `count` channels its class at this step, and its mean in units of `unit`.
void tkv1_channels(const double* mean, const double* variance, int64_t count, double step,
                   double unit, int64_t* mu, uint8_t* cls);
// Sums in order, as the crate does.
double tkv1_sum_of_squares(const float* x, int64_t count);

// Writes substreams [s0, s1) of `x`, whose token 0 is at `position`, each behind its length. Sets
// where each ends in `out`, and adds to `tally`.
int tkv1_encode(int path, const Tkv1Format* format, const float* x, int64_t tokens,
                int64_t position, int64_t s0, int64_t s1, uint8_t* out, int64_t room, int64_t* ends,
                Tkv1Tally* tally);

// Decodes substreams [s0, s1) of a stream of `tokens` tokens into f32 [heads][t1 - t0][hd].
int tkv1_decode(int path, const Tkv1Format* format, const uint8_t* data, const int64_t* offsets,
                const int64_t* lengths, int64_t s0, int64_t s1, int64_t tokens, int64_t t0,
                int64_t t1, float* out);

// These write and read the header's list of channels, which has `rho` only if `ar` is set, and find
// `count` substreams by their lengths. Reading starts at offset `at` of the `size` bytes of `data`.
// Each gives the offset after what it wrote or read, or DAMAGED.
int64_t tkv1_write_channels(const Tkv1Format* format, int ar, uint8_t* out);
int64_t tkv1_read_channels(const uint8_t* data, int64_t size, int64_t at, int64_t count, int ar,
                           int64_t* mu, uint8_t* rho, uint8_t* cls);
int64_t tkv1_find_substreams(const uint8_t* data, int64_t size, int64_t at, int64_t count,
                             int64_t* offsets, int64_t* lengths);

// Fills in `chans` and `hot` for each group of a stream in the GPU layout. It counts the group's
// classes, and its hot words, with `state_words` for each channel. A class has `depths[class]` hot
// levels, or at least the eager ones, but a group that would take more than TKV1_MAX_HOT_WORDS
// gives up levels, beginning with its deepest classes.
void tkv1_lay_out(const Tkv1Format* format, const uint8_t* depths, int64_t state_words,
                  Tkv1Chan* chans, Tkv1Hot* hot, int64_t* classes, int64_t* words);

// A warp's thread block, its number there, and its first word of the block's shared memory.
typedef struct {
  int64_t block, member, shared;
} Tkv1Seat;

// Seats warps that need so many words, largest first, in thread blocks of `room` words. A block
// takes the largest warps that fit, and then the smallest.
void tkv1_seat_warps(const int64_t* needs, int64_t count, int64_t room, int64_t max_warps,
                     Tkv1Seat* seats);

// Does `tkv1_fit` for arrays that a GPU has measured.
void tkv1_fit_arrays(const Tkv1Array* arrays, int64_t count, const Tkv1Moments* moments,
                     double* variance, uint8_t* rho);

// A batch of jobs for a GPU's encoder.
typedef struct {
  const Tkv1Array* arrays;
  const double *mean, *variance;  // these three are for the channels of all arrays
  const uint8_t* rho;
  const uint8_t* depths;  // as for `tkv1_lay_out`
  // Each header up to its channels. A job's `header` and `header_size` first tell of this.
  const uint8_t* settings;
  Tkv1Job* jobs;
  // The rest is filled in. The counts start at 0.
  Tkv1Chan* chans;
  Tkv1Hot* hot;
  Tkv1EncodingWarp* warps;
  int64_t* hot_words;  // for each warp, the most that one of its lanes needs
  uint8_t* headers;
  int64_t chan_count, warp_count, header_bytes, substream_count, piece_count;
  int64_t coded_words, scratch_words;
} Tkv1Plan;

int tkv1_plan_batch(Tkv1Plan* plan, int64_t job_count);

// Decodes lanes [first, end) of a batch.
int tkv1_decode_lanes(int path, const Tkv1Tables* tables, int64_t first, int64_t end,
                      const Place* places, SlotMap slots, int decode_only, uint32_t* status);

// How a piece's decoded values, in the array's own type and without its scale, differ from the
// array's.
typedef struct {
  double squares, largest;  // the sum of the squared differences, and the largest magnitude
} Tkv2Errors;

// In TKV2's functions, [first, end) is a range of the work's jobs.

// Fills in the moments and the row sizes of the jobs' tiles.
void tkv2_measure(int path, const Tkv2Work* work, const Place* places, int64_t first, int64_t end);
// Writes the jobs' pieces one after another, and sets `sizes`. It also sets `errors`, unless that
// is null. Both have an entry for each job from `first` on.
int tkv2_encode(int path, const Tkv2Work* work, const Place* places, int64_t first, int64_t end,
                uint8_t* out, int64_t room, int64_t* sizes, Tkv2Errors* errors);
// Decodes the jobs into their places.
void tkv2_decode(int path, const Tkv2Work* work, const Place* places, int64_t first, int64_t end,
                 uint32_t* status);
// Writes the table and the summary of the array whose first job is `job`.
void tkv2_tabulate(const Tkv2Work* work, const Place* places, int64_t job);
// Stores the rows of a profile's products.
void profile_rows(int path, const Tkv2Work* work, const ProfileRows* from, const Place* places,
                  int64_t first, int64_t end, uint32_t* status);

// Runs tasks [first, end) of one stage of mixing. Only MIX_STORE needs `places`.
int mix_stage(int path, int stage, const MixLaunch* launch, const Place* places, uint32_t first,
              uint32_t end, uint32_t* status);
