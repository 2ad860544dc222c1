// How LoRA adapters lie in memory, and the kernels that apply them.
//
// A row is first *shrunk* by its adapter's `down`, and then *expanded* by its `up` into the sums of
// the layer's own product. Few rows share an adapter, so neither step takes the tiles of
// `layout.h`.
#pragma once

#include "ops.h"

namespace cpu {

// The two layers of a gated product each have half of every strip.
constexpr int kHalfStrip = kStrip / 2;
constexpr int kHalfStep = Matrix::kStep / 2;
// `down` is padded with zeros to a multiple of so many rows, and its rows to so many inputs.
constexpr int kRankUnit = 4, kInputUnit = 32;
constexpr int kShrunkRows = 4;  // The most that are shrunk at once.

// One slot's adapter of one layer. `down` is row by row. `up` has, for each half strip of outputs,
// a line of both panels for its first columns, then for the next, and so on.
struct LowRank {
  char *down = nullptr, *up = nullptr;
  int down_rank = 0, up_rank = 0;  // Without the zeros that pad them.
  int lines = 0;                   // Of a half strip, for the lesser of those ranks.
  int up_stride = 0;               // From one half strip to the next.
};

// Which of a product's layers has half of a strip, and which of that layer's half strips it is.
struct HalfStrip {
  int layer, index;
};

// What expanding a product's rows needs.
struct Expansion {
  const LowRank* adapters;  // For each slot, from 0 on, those of each layer.
  int layers;
  const HalfStrip* halves;
  const int32_t* slots;  // For each row.
  const int32_t* order;  // The rows by slot. An index here is a row's *place*.
  View shrunk;           // By place. The layers' values start `layer_bytes` apart.
  int layer_bytes;
};

struct SlotRows {
  int slot;
  Range places;
};

struct LowRankKernels {
  // Pads the values with zeros to a multiple of 16.
  void (*convert)(const char* from, Format source, int count, char* to, Format target);
  // Packs the first `rank` columns of a half strip's `outputs` rows, which are `stride` apart.
  void (*pack_up)(const float* rows, int outputs, int stride, int rank, char* to);
  // `x` has room for kShrunkRows rows, and the width of `down`.
  void (*shrink)(const View& x, int rows, const char* down, int rank, const View& out);
  // `terms` has a strip for each row from `first` on. With `adds`, it has sums already.
  // Both skip the rows whose rank is 0.
  void (*expand)(const Expansion&, const SlotRows*, int count, int strip, int first, float* terms,
                 bool adds);
  void (*add)(const Expansion&, Range rows, int strip, const float* terms, float* sums);
};

}  // namespace cpu
