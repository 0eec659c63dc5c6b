// The work that Python gives to the stages of mixing, on the CPU or the GPU.
//
// docs/formats/mixing.md has the terms and the bytes. A launch runs one stage over some blocks and
// some layers, and is cut into tasks: `units` of them for each block and layer. Matrices have a row
// for each token of each block. Their elements are f16 on the GPU, and f32 on the CPU.
// This file holds declarations only, because cffi reads it to give Python the same layouts.
#pragma once
#include "tkv2/jobs.h"

enum {
  MIX_BLOCK = 256,        // the most tokens in a block
  MIX_STRIP = 128,        // columns that a tile codes side by side
  MIX_TILE_STRIPS = 3,    // the most strips in a tile
  MIX_REFLECTORS = 64,    // the most that a basis has
  MIX_LEADING_ROWS = 64,  // the mixed rows that a full basis gathers the most variance in
  MIX_SINKS = 4,          // the first positions, which stay out of the mix
  // Matrices count in units of this many steps. Mixing 256 tokens can make a value so many times
  // larger, and it must still fit f16.
  MIX_UNIT = 16,
  MIX_MEAN_UNIT = 256,  // stored means count in units of this many steps
  MIX_NO_PLACE = -1
};

// The stages, in the order in which they run. The two after MIX_STORE are a GPU's faster way to
// decode the usual shapes. The last two exist only on the CPU, since a GPU's products are torch's.
enum {
  MIX_GATHER,
  MIX_FIND_BASIS,
  MIX_BUILD_BASIS,
  MIX_QUANTISE,
  MIX_ENCODE_TILES,
  MIX_WRITE_NOTES,
  MIX_PACK,
  MIX_DECODE_TILES,
  MIX_STORE,
  MIX_BUILD_FACTORS,
  MIX_UNMIX_AND_STORE,
  MIX_GRAM,
  MIX_REFLECT
};

// Up to 256 consecutive tokens of one sequence.
typedef struct {
  int64_t start;    // the RoPE position of its first token
  int32_t row;      // the row number of that token in the Places
  uint32_t tokens;  // at least 1
  uint32_t t0, t1;  // those that are to be read or stored, counted from its first
  uint32_t sequence;
  // For encoders: which of the measured chunks it belongs to, and its first token there.
  uint32_t chunk, first;
} MixBlock;

// A layer's keys, or its values. The fields that Tkv2Job has too mean the same here.
typedef struct {
  int64_t first_row_size;  // for encoders, like the next three: where chunk 0 was measured
  uint32_t first_channel, row_parts, summary;
  uint32_t heads;  // in one sequence; 0 if the layer lacks this array
  uint32_t dim, quads, pairs;
  int32_t place;     // MIX_NO_PLACE if the array is not selected
  uint32_t column;   // its first feature, among the layer's
  uint32_t feature;  // the same among all layers' features, for the launch's `mean`
  float scale;       // what turns an element into a feature; an fp8 scale, or 1
  uint8_t rotated, interleaved;
} MixArray;

// One piece of each block: a layer, or the basis, which has no arrays.
typedef struct {
  MixArray arrays[2];
  uint32_t width;  // its features, or MIX_BLOCK for the basis
  // How many strips the matrix of coefficients has room for, and how many of them are also to be
  // filled in beyond the leading rows.
  uint32_t strips, deep_strips;
  uint32_t number;  // among all layers of the cache
  // Where its columns start in the matrices of rows, and in those of coefficients.
  uint32_t row_column, coefficient_column;
  uint32_t piece;       // for decoders: its number among a block's `pieces`
  uint32_t first_part;  // for encoders: its number among a block's `parts`
} MixLayer;

typedef struct {
  void* data;                    // column 0 of the first block's first row
  int64_t stride, block_stride;  // between a block's rows, and between blocks, in elements
} MixMatrix;

// What quantising chose for a tile, and the entropy coder needs.
typedef struct {
  uint8_t rows[256], columns[3][128];  // the classes, plus CLASS_BIAS
  uint8_t shrink;                      // the tile's step is the array's, less this many 64ths
  uint8_t depths[3];  // how many of each strip's leading rows are coded, in units of 8
} MixClasses;

// A tile, or a piece's directory and notes, as it waits in the heap to be packed.
typedef struct {
  uint32_t at;     // in units of 8 bytes
  uint32_t bytes;  // without the zeros that precede it, up to a multiple of 8
} MixPart;

typedef struct {
  int64_t at, bytes;  // `at` counts from the work's `bytes`; both are multiples of 8
} MixPiece;

typedef struct {
  Tkv2Work work;  // the pairs, slots and frequency tables, and what TKV2 measured
  const MixBlock* blocks;
  const MixLayer* layers;
  uint32_t block_count, layer_count, units;
  uint32_t height;       // rows that a matrix has for each block; a multiple of 8
  uint32_t task_tokens;  // that a task of MIX_GATHER or MIX_STORE takes; 32 to 256
  uint32_t tile_strips;  // strips in a tile
  uint32_t first_place;  // the number of the launch's first Place (common/places.cuh)
  uint32_t* status;      // the faults, then the digest
  MixMatrix source, target;
  MixMatrix integers;  // what the bases are stored as: [blocks][MIX_REFLECTORS][MIX_BLOCK]
  const float* mean;   // a profile's, for each feature; null without a profile
  float* weights;      // [blocks][MIX_BLOCK]: what each token is multiplied by; null stands for 1
  // Only decoders use these.
  const MixPiece* pieces;  // [blocks][block_pieces]
  uint32_t block_pieces;
  uint32_t inverse;  // whether MIX_REFLECT undoes the mix
  // Only encoders use the rest.
  const Place* places;
  uint32_t chunk_arrays, chunk_channels;  // how far apart the measurements of two chunks are
  int64_t chunk_row_sizes;
  uint32_t chunk_tokens;
  uint32_t normalise;  // whether MIX_GATHER gives each channel a mean of 0 and a deviation of 1
  uint32_t first_row_item;  // bytes for a value of the rows at position 0
  uint32_t reflectors;      // the most that are worth their bits
  uint32_t block_parts;     // the parts of all of a block's pieces
  float step;               // with a profile; or else 0
  float step_per_spread;    // an array's step; with a profile, the one that does as much harm
  float allowed_error;      // the most mean squared error, in steps; 0 for no bound
  float dead_zone;          // how much rounding favours the cheaper integer
  uint32_t* unfit;          // [blocks]: set to 1 for a block whose pieces must not be used
  MixClasses* classes;      // [blocks][block_parts]
  MixPart* parts;           // likewise
  uint8_t* scratch;         // `room` bytes for each task of MIX_ENCODE_TILES
  uint32_t room, heap_words;
  uint64_t* heap;       // has `heap_words`, and so has `packed`
  uint32_t* heap_used;  // counts the words that were asked for, even beyond those
  uint64_t* packed;     // gets the pieces, back to back
  uint64_t* index;      // gets each piece's size, and on a GPU its checksum
} MixLaunch;
