// A libFuzzer harness for the C decoders of all formats. tests/native/test_fuzz.py builds it, and
// makes seeds from valid streams. Each buffer has exactly the size that Python would give it, so
// ASan sees any access beyond one.
//
// An input is a Case, then TKV1's channels and substreams, or TKV2's table and piece, or a
// mixed block's two pieces.
#include <stdio.h>
#include <stdlib.h>

#include "api.h"
#include "tkv1/lane.h"

enum { TKV1_PLAIN, TKV1_LANES, TKV2, MIXED };

typedef struct {
  uint8_t decoder, heads, quads, flags, dtype, out_dtype, sink, sink_div;
  uint16_t tokens, t0, t1;
  uint16_t table_words;  // or for TKV1, the groups in a head
} Case;

enum { ROTATED = 1, GPU_OR_LOSSLESS = 2, AR_OR_INTERLEAVED = 4, DECODE_ONLY = 8, PAGED = 16 };

static struct {
  uint32_t prior[TKV1_CLASSES * TKV1_CLASS_WORDS];
  uint32_t families[2][(TKV2_TABLES + 1) * TKV2_CELLS];
} constants;

int LLVMFuzzerInitialize(int* count, char*** arguments) {
  FILE* file = fopen(getenv("KVCODEC_FUZZ_CONSTANTS"), "rb");
  if (!file || fread(&constants, sizeof constants, 1, file) != 1) abort();
  return fclose(file);
}

static void* owned[64];
static int owned_count;

static void* allocate(size_t size, const void* content) {
  void* memory = owned[owned_count++] = calloc(size, 1);
  return content ? memcpy(memory, content, size) : memory;
}

// Makes a destination that is dense, or in pages of one token whose slots run backwards.
static Place destination(const Case* c, int dim, SlotMap* slots) {
  const int item = element_bits(c->out_dtype) / 8, count = c->t1 - c->t0;
  int32_t* map = allocate(4 * count, 0);
  for (int t = 0; t < count; t++) map[t] = count - 1 - t;
  *slots = (SlotMap){c->flags & PAGED ? (uint64_t)map : 0, 4};
  const int64_t row = dim * item, token = row * c->heads;
  return (Place){.data = (uint64_t)allocate(token * count, 0),
                 .outer_stride = token,
                 .head_stride = row,
                 .token_stride = token,
                 .channel_stride = item,
                 .heads = c->heads,
                 .page_size = 1,
                 .pages = count,
                 .shift = -c->t0,
                 .gain = 1,
                 .dtype = c->out_dtype};
}

static Pair* make_pairs(int count, int interleaved) {
  Pair* pairs = allocate(count * sizeof(Pair), 0);
  for (int i = 0; i < count; i++) {
    const int p = interleaved ? i / 2 + i % 2 * count / 2 : i;
    pairs[i] = (Pair){UINT64_MAX / 7 >> p % 64, interleaved ? 2 * p : p,
                      interleaved ? 2 * p + 1 : count + p};
  }
  return pairs;
}

// Makes the tables of a batch that has all of a stream's lanes, but not yet its bytes.
static Tkv1Tables lane_tables(const Case* c, const Tkv1Format* format, int count,
                              const int64_t* offsets, const int64_t* lengths) {
  const int width = format->width, head_groups = format->hd / width,
            groups = c->heads * head_groups;
  Tkv1Chan* chans = allocate(groups * width * sizeof(Tkv1Chan), 0);
  Tkv1Hot* hot = allocate((groups * width + TKV1_SPARE_HOT) * sizeof(Tkv1Hot), 0);
  int64_t *classes = allocate(8 * groups, 0), *words = allocate(8 * groups, 0);
  uint8_t depths[TKV1_CLASSES];
  for (int cls = 0; cls < TKV1_CLASSES; cls++) depths[cls] = 1 + cls / 6;
  tkv1_lay_out(format, depths, TKV1_DECODER_STATE_WORDS, chans, hot, classes, words);
  Tkv1Lane* lanes = allocate(count * sizeof(Tkv1Lane), 0);
  Tkv1LaneSide* sides = allocate(count * sizeof(Tkv1LaneSide), 0);
  for (int i = 0; i < count; i++) {
    const int group = i % groups, first = i / groups * format->block;
    lanes[i] = (Tkv1Lane){.offset = offsets[i],
                          .length = lengths[i],
                          .first = first,
                          .tokens = MIN(c->tokens - first, format->block),
                          .chan = group * width,
                          .row = first,
                          .row_step = 1,
                          .scratch = classes[group] * TKV1_CLASS_WORDS,  // here, its size
                          .unit = 0.01f,
                          .sink = c->sink,
                          .sink_div = format->sink_div,
                          .width = width,
                          .flags = c->flags & ROTATED,
                          .first_pair = group % head_groups * width / 2,
                          .hd = format->hd};
    sides[i] = (Tkv1LaneSide){.head = group / head_groups, .hot_words = words[group]};
  }
  const Tkv1Entry entry = {.listed_rows = -1, .t0 = c->t0, .t1 = c->t1, .runs = width % 16 == 0};
  return (Tkv1Tables){.lanes = lanes,
                      .chans = chans,
                      .prior = constants.prior,
                      .sides = sides,
                      .hot = hot,
                      .entries = allocate(sizeof entry, &entry),
                      .pairs = make_pairs(format->hd / 2, 0)};
}

// Runs the GPU's lane decoder, which reads whole words. It is not inlined, so that the report of
// coverage names it.
static __attribute__((noinline)) void decode_as_gpu(Tkv1Tables tables, int count, size_t size,
                                                    const Place* place, SlotMap slots,
                                                    int decode_only, uint32_t* status) {
  tables.stream = memcpy(allocate((size + 3) / 4 * 4, 0), tables.stream, size);
  for (int i = 0; i < count; i++) {
    uint32_t *state = malloc(4 * tables.sides[i].hot_words),
             *scratch = malloc(4 * tables.lanes[i].scratch);
    const Outcome outcome = decode_lane(&tables, i, place, slots, decode_only, state, scratch);
    status[0] |= outcome.faults, status[1] += outcome.digest;
    free(state), free(scratch);
  }
}

// Every path must give the same answer as the GPU's decoder.
static void decode_lanes(const Case* c, const Tkv1Format* format, const uint8_t* data, size_t size,
                         int count, const int64_t* offsets, const int64_t* lengths) {
  Tkv1Tables tables = lane_tables(c, format, count, offsets, lengths);
  tables.stream = allocate(size, data);
  const int decode_only = c->flags & DECODE_ONLY;
  SlotMap slots;
  const Place expected = destination(c, format->hd, &slots);
  uint32_t expected_status[2] = {0};
  decode_as_gpu(tables, count, size, &expected, slots, decode_only, expected_status);
  for (int path = 0; path <= best_path(); path++) {
    const Place place = destination(c, format->hd, &slots);
    uint32_t status[2] = {0};
    tkv1_decode_lanes(path, &tables, 0, count, &place, slots, decode_only, status);
    if (status[0] & expected_status[0] & FAULT_STREAM) continue;
    if (memcmp(status, expected_status, sizeof status)) abort();
    if (memcmp((void*)place.data, (void*)expected.data, place.token_stride * (c->t1 - c->t0)))
      abort();
  }
}

static void decode_tkv1(const Case* c, const uint8_t* data, size_t size) {
  const int hd = 4 * c->quads, count = c->heads * hd,
            gpu = c->flags & GPU_OR_LOSSLESS || c->decoder == TKV1_LANES;
  const int groups = gpu && c->table_words && hd % (2 * c->table_words) == 0 ? c->table_words : 1;
  const int substreams = (c->tokens + 127) / 128 * (gpu ? c->heads * groups : 1);
  int64_t *mu = allocate(8 * count, 0), *offsets = allocate(8 * substreams, 0),
          *lengths = allocate(8 * substreams, 0);
  uint8_t *rho = allocate(count, 0), *cls = allocate(count, 0);
  const int64_t at =
      tkv1_read_channels(data, size, 0, count, !!(c->flags & AR_OR_INTERLEAVED), mu, rho, cls);
  if (at < 0 || tkv1_find_substreams(data, size, at, substreams, offsets, lengths) < 0) return;
  // kvcodec/tkv1/stream.py refuses these before any decoder sees them.
  for (int j = 0; j < count; j++)
    if (cls[j] >= TKV1_CLASSES || rho[j] > 15 || (gpu && (mu[j] <= -(1 << 24) || mu[j] >= 1 << 24)))
      return;
  for (int i = 0; i < substreams; i++)
    if (lengths[i] < 4) return;
  const int64_t sink_div = c->sink_div == 255 ? INT32_MAX : 1 + c->sink_div;
  Tkv1Format format = {
      .heads = c->heads, .hd = hd, .width = hd / groups, .block = 128, .sink = c->sink};
  format.sink_div = sink_div, format.step = 0.1, format.theta = 1e4;
  format.gpu = gpu, format.rotated = !gpu && c->flags & ROTATED;
  format.mu = mu, format.rho = rho, format.cls = cls, format.prior = constants.prior;
  if (c->decoder == TKV1_LANES)
    return decode_lanes(c, &format, data, size, substreams, offsets, lengths);
  // Every path must also give the same answer.
  const size_t written = 4 * count * (c->t1 - c->t0);
  float* out[3];
  int status[3];
  for (int path = 0; path <= (gpu ? best_path() : 0); path++) {
    out[path] = allocate(written, 0);
    status[path] = tkv1_decode(path, &format, data, offsets, lengths, 0, substreams, c->tokens,
                               c->t0, c->t1, out[path]);
    if (status[path] != status[0] || (!status[0] && memcmp(out[path], out[0], written))) abort();
  }
}

// Every path must also give the same answer.
static void decode_tkv2(const Case* c, const uint8_t* data, size_t size) {
  const uint32_t table_bytes = 8 * c->table_words;
  if (table_bytes < 16 || size < table_bytes + 16) return;  // the Python side refuses these
  const uint32_t piece_bytes = size / 8 * 8 - table_bytes,
                 lossless = !!(c->flags & GPU_OR_LOSSLESS);
  const uint8_t interleaved = !!(c->flags & AR_OR_INTERLEAVED);
  uint8_t *table = allocate(table_bytes, data), *piece = allocate(piece_bytes, data + table_bytes);
  const Tkv2Job job = {.piece = (intptr_t)piece - (intptr_t)MIN(table, piece),
                       .table = (intptr_t)table - (intptr_t)MIN(table, piece),
                       .piece_bytes = piece_bytes,
                       .table_bytes = table_bytes,
                       .tokens = c->tokens,
                       .t0 = c->t0,
                       .t1 = c->t1,
                       .heads = c->heads,
                       .quads = c->quads,
                       .dim = 4 * c->quads,
                       .dtype = c->dtype,
                       .rotated = c->flags & ROTATED,
                       .interleaved = interleaved};
  Tkv2Work work = {.bytes = MIN(table, piece),
                   .jobs = &job,
                   .pairs = make_pairs(2 * c->quads, interleaved),
                   .family = constants.families[lossless],
                   .decode_only = !!(c->flags & DECODE_ONLY),
                   .setting.lossless = lossless};
  Place places[3];
  uint32_t status[3][2] = {0};
  for (int path = 0; path <= best_path(); path++) {
    places[path] = destination(c, 4 * c->quads, &work.slots);
    tkv2_decode(path, &work, places + path, 0, 1, status[path]);
    const size_t written = places[path].token_stride * (c->t1 - c->t0);
    if (!status[path][0] != !status[0][0]) abort();
    if (!status[0][0] && memcmp((void*)places[0].data, (void*)places[path].data, written)) abort();
  }
}

// The first piece is the basis's. The layer has keys alone, in tiles of three strips.
static void decode_mixed(const Case* c, const uint8_t* data, size_t size) {
  const uint32_t dim = 4 * c->quads, width = c->heads * dim, strips = (width + 127) / 128;
  const uint32_t basis_bytes = 8 * c->table_words, tiles = (strips + 2) / 3;
  const uint32_t height = (c->tokens + 7) / 8 * 8;
  if (c->tokens > MIX_BLOCK || basis_bytes < 16 || size < basis_bytes + 24) return;
  const uint32_t layer_bytes = size / 8 * 8 - basis_bytes;
  uint8_t *basis = allocate(basis_bytes, data), *piece = allocate(layer_bytes, data + basis_bytes);
  const intptr_t base = (intptr_t)MIN(basis, piece);
  const MixPiece pieces[2] = {{(intptr_t)basis - base, basis_bytes},
                              {(intptr_t)piece - base, layer_bytes}};
  const MixBlock block = {.tokens = c->tokens, .t0 = c->t0, .t1 = c->t1};
  MixLayer layers[2] = {{.width = MIX_BLOCK, .strips = 2, .deep_strips = 2},
                        {.width = width, .strips = strips, .deep_strips = strips, .piece = 1}};
  layers[1].arrays[0] = (MixArray){
      .heads = c->heads, .dim = dim, .quads = c->quads, .scale = 1, .rotated = c->flags & ROTATED};
  const MixMatrix rows = {allocate(4 * height * MIX_STRIP * strips, 0), MIX_STRIP * strips};
  MixLaunch launch = {.work = {.bytes = (uint8_t*)base,
                               .pairs = make_pairs(2 * c->quads, 0),
                               .family = constants.families[0],
                               .decode_only = !!(c->flags & DECODE_ONLY)},
                      .blocks = &block,
                      .layers = layers,
                      .block_count = 1,
                      .layer_count = 2,
                      .units = tiles,
                      .height = height,
                      .task_tokens = MIX_BLOCK,
                      .tile_strips = 3,
                      .source = rows,
                      .target = rows,
                      .integers = {allocate(4 * MIX_REFLECTORS * MIX_BLOCK, 0), MIX_BLOCK},
                      .weights = allocate(4 * MIX_BLOCK, 0),
                      .pieces = pieces,
                      .block_pieces = 2,
                      .inverse = 1,
                      .scratch = allocate(4 * 2 * MIX_REFLECTORS * MIX_BLOCK, 0)};
  const Place place = destination(c, dim, &launch.work.slots);
  uint32_t status[2] = {0};
  // The paths share their source, so one will do.
  const int path = MIN(best_path(), PATH_AVX2);
  mix_stage(path, MIX_DECODE_TILES, &launch, 0, 0, 2 * tiles, status);
  launch.layer_count = launch.units = 1, launch.target.data = launch.scratch;
  mix_stage(path, MIX_BUILD_BASIS, &launch, 0, 0, 1, status);
  launch.layers++, launch.target = rows;
  mix_stage(path, MIX_REFLECT, &launch, 0, 0, 1, status);
  launch.units = (c->heads * c->quads + 31) / 32;
  mix_stage(path, MIX_STORE, &launch, &place, 0, launch.units, status);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Case c;
  if (size <= sizeof c) return 0;
  memcpy(&c, data, sizeof c);
  if (c.decoder > MIXED || !c.heads || c.heads > 4 || !c.quads || c.quads > 32 ||
      c.dtype > FLOAT8_E5M2 || c.out_dtype > FLOAT8_E5M2 || c.t0 >= c.t1 || c.t1 > c.tokens ||
      c.tokens > 520)
    return 0;
  void (*const decoders[])(const Case*, const uint8_t*, size_t) = {decode_tkv1, decode_tkv1,
                                                                   decode_tkv2, decode_mixed};
  decoders[c.decoder](&c, data + sizeof c, size - sizeof c);
  while (owned_count) free(owned[--owned_count]);
  return 0;
}
