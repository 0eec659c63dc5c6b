// Encodes and decodes the substreams of one stream in bundles (tkv1_path.h) where it can, and
// otherwise with the plain coders. api.h has the contracts.
#include "tkv1_bytes.h"
#include "tkv1_path.h"
#include "tkv1_substream.h"
#include "varint.h"

typedef struct {
  const Tkv1Path* path;
  Workspace* workspace;
  Bundle bundle;
  Tkv1Chan chans[TKV1_BUNDLE_LANES][TKV1_MAX_WIDTH];
  // For each member: its first token, its head, and its first channel there.
  int64_t first_tokens[TKV1_BUNDLE_LANES], heads[TKV1_BUNDLE_LANES], channels[TKV1_BUNDLE_LANES];
} Bundler;

// Gives null if substreams [s0, s1) make no bundles. The plain coders then report a lack of memory.
static Bundler* open_bundler(int path, const Tkv1Format* format, int64_t tokens, int64_t s0,
                             int64_t s1) {
  const Tkv1Path* vectors = format->gpu ? bundle_path(path, format->width, s1 - s0) : 0;
  if (!vectors || MIN(format->block, tokens) * room_for_token(format->width) >= MAX_BUNDLE_BYTES)
    return 0;
  Bundler* bundler = malloc(sizeof(Bundler));
  if (bundler && (bundler->workspace = vectors->open(format->prior, format->width))) {
    bundler->path = vectors;
    return bundler;
  }
  return free(bundler), NULL;
}

static void close_bundler(Bundler* bundler) {
  bundler->path->close(bundler->workspace);
  free(bundler);
}

// Takes the substreams from `s0` on, of a stream of `tokens` tokens that starts at `position`.
static Bundle* next_bundle(Bundler* bundler, const Tkv1Format* format, int64_t tokens,
                           int64_t position, int64_t s0, int64_t s1) {
  const int64_t groups = format->heads * format->hd / format->width;
  Bundle* bundle = &bundler->bundle;
  bundle->count = MIN(s1 - s0, TKV1_BUNDLE_LANES), bundle->width = format->width;
  for (uint32_t l = 0; l < bundle->count; l++) {
    const int64_t group = (s0 + l) % groups, first = (s0 + l) / groups * format->block;
    const int64_t j = group_channel(format, group, 0);
    list_group(format, group, bundler->chans[l]);
    bundler->first_tokens[l] = first;
    bundler->heads[l] = j / format->hd, bundler->channels[l] = j % format->hd;
    bundle->members[l] = (Member){.chans = bundler->chans[l],
                                  .tokens = MIN(format->block, tokens - first),
                                  .sinks = MAX(format->sink - position - first, 0),
                                  .sink_div = format->sink_div};
  }
  return bundle;
}

// Gives the offset of a member's first channel at a token, in an array of `tokens` tokens.
INLINE int64_t offset_of(const Bundler* bundler, uint32_t member, int64_t hd, int64_t tokens,
                         int64_t token) {
  return (bundler->heads[member] * tokens + token) * hd + bundler->channels[member];
}

int tkv1_encode(int path, const Tkv1Format* format, const float* x, int64_t tokens,
                int64_t position, int64_t s0, int64_t s1, uint8_t* out, int64_t room, int64_t* ends,
                Tkv1Tally* tally) {
  Bundler* bundler = open_bundler(path, format, tokens, s0, s1);
  if (!bundler) return encode_plainly(format, x, tokens, position, s0, s1, out, room, ends, tally);
  int status = DONE;
  for (int64_t at = 0; s0 < s1 && status == DONE; s0 += bundler->bundle.count) {
    Bundle* bundle = next_bundle(bundler, format, tokens, position, s0, s1);
    for (uint32_t l = 0; l < bundle->count; l++)
      bundle->members[l].values =
          x + offset_of(bundler, l, format->hd, tokens, bundler->first_tokens[l]);
    status = bundler->path->encode(bundler->workspace, bundle, format->hd, unit_of(format));
    for (uint32_t l = 0; l < bundle->count && status == DONE; l++) {
      const Member* member = bundle->members + l;
      if (room - at < LENGTH_ROOM + member->length) return close_bundler(bundler), NO_ROOM;
      at += write_varint(out + at, member->length);
      memcpy(out + at, member->bytes, member->length);
      *ends++ = at += member->length;
      tally->reach = MAX(tally->reach, member->tally.reach);
      tally->squared_error += member->tally.squared_error;
    }
  }
  close_bundler(bundler);
  return status;
}

// Tokens [t0, t1), as f32 [heads][t1 - t0][hd].
typedef struct {
  const Bundler* bundler;
  float* values;
  int64_t hd, t0, t1;
  float unit;
} ValueArray;

static void store_values(void* destination, uint32_t member, uint32_t t, const uint32_t* states) {
  const ValueArray array = *(const ValueArray*)destination;
  const int64_t token = array.bundler->first_tokens[member] + t;
  const int64_t half = array.bundler->bundle.width / 2;
  if (token < array.t0 || token >= array.t1) return;
  float* row = array.values +
               offset_of(array.bundler, member, array.hd, array.t1 - array.t0, token - array.t0);
  for (int side = 0; side < 2; side++, states += half)
    for (int64_t i = 0; i < half; i++)
      row[side * array.hd / 2 + i] = (float)((int32_t)states[i] >> 2) * array.unit;
}

int tkv1_decode(int path, const Tkv1Format* format, const uint8_t* data, const int64_t* offsets,
                const int64_t* lengths, int64_t s0, int64_t s1, int64_t tokens, int64_t t0,
                int64_t t1, float* out) {
  Bundler* bundler = open_bundler(path, format, tokens, s0, s1);
  if (!bundler) return decode_plainly(format, data, offsets, lengths, s0, s1, tokens, t0, t1, out);
  ValueArray array = {bundler, out, format->hd, t0, t1, unit_of(format)};
  int status = DONE;
  for (; s0 < s1 && status == DONE; s0 += bundler->bundle.count) {
    Bundle* bundle = next_bundle(bundler, format, tokens, 0, s0, s1);
    for (uint32_t l = 0; l < bundle->count; l++) {
      // Its values could not use up so many bytes.
      if (lengths[s0 + l] >= MAX_BUNDLE_BYTES) return close_bundler(bundler), DAMAGED;
      bundle->members[l].bytes = data + offsets[s0 + l],
      bundle->members[l].length = lengths[s0 + l];
    }
    status = bundler->path->decode(bundler->workspace, bundle, store_values, &array);
  }
  close_bundler(bundler);
  return status;
}
