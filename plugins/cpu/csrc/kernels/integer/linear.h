// Linear layers with quantised weights. They go a slab at a time, which stays in the first-level
// cache for all of a task's rows.
#pragma once

#include "kernels/linear.h"
#include "tile.h"

namespace cpu::ISA {

alignas(kLine) constexpr float kNoSums[kMaxTileRows * kStrip] = {};

// Adds up the two parts of each split row. Such inputs are too fine for rough activations.
__attribute__((noinline)) inline void finish_split(const Linear& op, int strip, Range rows,
                                                   float* sums) {
  for (int r = 0; r < rows.end - rows.begin; ++r) {
    const float* const parts = sums + 2 * r * kStrip;
    for (int i = 0; i < kStrip; i += kLanes)
      store(sums + r * kStrip + i, load(parts + i) + load(parts + kStrip + i));
  }
  Epilogue<Format::kF32, false>(op, strip).run(rows, sums);
}

// Up to this many rows unpack the codes in registers. More share the work of expanding them.
constexpr int kDirectRows = kLanes == 16 ? 16 : kLanes == 8 ? 4 : 1;
// Codes of two parts take more registers than a larger tile of long stretches has to spare.
constexpr int kTwoPartRows = least(kDirectRows, 3);

// To a tile, a split row is two rows.
template <class Dot, class Codes>
void integer_strip(Codes reader, const Linear& op, Range rows, int strip, LinearScratch& scratch) {
  constexpr int kBits = Codes::kStoredBits;
  const Coding coding = op.matrix.coding;
  const int count = rows.end - rows.begin, total = padded_inputs(coding, op.matrix.inputs);
  const int parts = coding.split ? 2 : 1;
  const bool is_short = coding.stretch <= 2 * kQuad, has_two_parts = kBits & (kBits - 1);
  const bool expands =
      kBits < 8 && count * parts > (has_two_parts && !is_short ? kTwoPartRows : kDirectRows);
  const Tiles tiles(count, Dot::kRows / parts);
  const auto passes_for = [&](int tall) {
    return kStripPanels / integer_panels(tall * parts, is_short);
  };
  const int passes = tiles.thick * passes_for(tiles.thin + 1) +
                     (tiles.count - tiles.thick) * passes_for(tiles.thin) + expands;
  const int whole = slab_bytes(coding, kSlabInputs);
  const Fetch fetch = count > 1 ? kept(op.fetch) : op.fetch;
  const int opening = kBits < 8 ? 3 : 1;  // Steps that keep memory busy while a slab is opened.
  const Prefetcher paced(nullptr, whole, passes * kSlabInputs / kQuad + opening, fetch);
  // The first of several passes needs all of the slab.
  const int distance = most(passes > 1 ? whole : 0, 2 * kStreamAhead);
  const Epilogue<Format::kF32, true> epilogue(op, strip);
  const int64_t stride = op.x.stride;
  const char *stored = op.matrix.strip[strip], *inputs = op.x.row(rows.begin);
  const char* stretches = inputs + total / kQuad * Dot::kQuadBytes;
  for (int done = 0; done < total; done += kSlabInputs, stored += whole) {
    const bool last = done + kSlabInputs >= total;
    Prefetcher prefetcher = paced.from(stored + distance);
    for (int i = 0; i < opening; ++i) prefetcher.step();
    Weights slab = open_slab(coding, stored, least(total - done, kSlabInputs), scratch.scales[0],
                             scratch.minimums[0]);
    if (expands) {
      expand_codes(reader, slab.codes, slab.quads, scratch.expanded, prefetcher);
      slab.codes = scratch.expanded;
    }
    for (int t = 0; t < tiles.count; ++t) {
      const auto [begin, end] = tiles[t];
      float* sums = scratch.sums + begin * parts * kStrip;
      const IntegerProduct product{inputs + begin * stride, stretches + begin * stride,
                                   stride / parts, done ? sums : kNoSums, sums};
      const Range own{rows.begin + begin, rows.begin + end};
      if (last) epilogue.prepare(own);
      epilogue.warm(end - begin, least(total - done, kSlabInputs));
      const int tall = (end - begin) * parts;
      expands || kBits == 8
          ? multiply_integers<Dot, Dot::kRows>(PlainCodes<8>{}, tall, slab, product, prefetcher)
          : multiply_integers<Dot, least(kDirectRows, Dot::kRows)>(reader, tall, slab, product,
                                                                   prefetcher);
      if (last) coding.split ? finish_split(op, strip, own, sums) : epilogue.run(own, sums);
    }
    inputs += kSlabInputs / kQuad * Dot::kQuadBytes;
    stretches += slab.quads / least(slab.stretch_quads, Dot::kStretch / kQuad) * sizeof(Stretch);
  }
}

}  // namespace cpu::ISA
