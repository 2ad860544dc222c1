// LoRA. Each row is summed by itself, in a fixed order, so its bits do not depend on the others.
#pragma once

#include "../low_rank.h"
#include "tile.h"
#include "transpose.h"

namespace cpu::ISA {

template <class Dot>
void pack_up(const float* rows, int outputs, int stride, int rank, char* to) {
  constexpr Format kFormat = Dot::kWeights;
  constexpr int kDepth = depth_of(kFormat);
  std::memset(to, 0, ceil_div(rank, kDepth) * kHalfStep);
  for (int output = 0; output < outputs; ++output, rows += stride) {
    for (int first = 0; first < rank; first += kPanel) {
      alignas(kLine) char converted[kPanel * size_of(kFormat)];
      const int count = least(rank - first, kPanel);
      convert(reinterpret_cast<const char*>(rows + first), Format::kF32, count, converted, kFormat);
      scatter<kFormat>(converted, ceil_div(count, kDepth),
                       to + first / kDepth * kHalfStep + output / kPanel * kLine, output % kPanel,
                       kHalfStep);
    }
  }
}

// The lanes run along the inputs, so that the work follows the rank. They are summed afterwards.
template <class Dot, int kRows>
__attribute__((noinline)) void shrink_tile(const char* x, int64_t stride, int inputs,
                                           const char* down, Floats (*lanes)[kPanel], int first) {
  constexpr int kSize = size_of(Dot::kWeights), kEach = sizeof(Floats) / size_of(Dot::kOperand);
  Floats sums[kRows][kRankUnit] = {};
  const int64_t apart = inputs * kSize;
  for (const char* end = down + apart; down < end; down += kEach * kSize, x += sizeof(Floats)) {
    Floats weights[kRankUnit];
    UNROLL
    for (int k = 0; k < kRankUnit; ++k) {
      const char* const from = down + k * apart;
      weights[k] = Dot::kOperand == Format::kBf16 ? load(from) : load_as(Dot::kWeights, from, 0);
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats own = load(x + r * stride);
      UNROLL
      for (int k = 0; k < kRankUnit; ++k)
        sums[r][k] = Dot::multiply_add(weights[k], own, sums[r][k]);
    }
  }
  UNROLL
  for (int i = 0; i < kRows * kRankUnit; ++i)
    lanes[i / kRankUnit][first + i % kRankUnit] = sums[i / kRankUnit][i % kRankUnit];
}

template <class Dot>
void shrink(const View& x, int rows, const char* down, int rank, char* const* to) {
  constexpr int kRows = kRegisters == 32 ? kShrunkRows : kShrunkRows / 2;
  const int64_t row_bytes = x.width * size_of(Dot::kWeights);
  for (int first = 0; first < rank; first += kPanel) {
    Floats lanes[kShrunkRows][kPanel];
    for (int k = 0; k < kPanel; k += kRankUnit) {
      if (first + k >= rank) {
        for (int i = 0; i < rows * kRankUnit; ++i)
          lanes[i / kRankUnit][k + i % kRankUnit] = Floats{};
        continue;
      }
      for (int r = 0; r < rows; r += kRows) {
        const auto tile = rows - r == 1   ? shrink_tile<Dot, 1>
                          : rows - r == 2 ? shrink_tile<Dot, 2>
                                          : shrink_tile<Dot, kRows>;
        tile(x.row(r), x.stride, x.width, down + (first + k) * row_bytes, lanes + r, k);
      }
    }
    for (int r = 0; r < rows; ++r) {
      for (int k = 0; k < kPanel; k += kLanes)
        store_as(Dot::kOperand, to[r], first + k, sum_each(lanes[r] + k));
    }
  }
}

template <class Dot>
void expand_rows(const Expansion& given, Range rows, int strip, float* sums) {
  constexpr int kVectors = kHalfStrip / kLanes;
  const Expansion op = given;
  for (int half = 0; half < 2; ++half) {
    const auto [layer, index] = op.halves[2 * strip + half];
    const char* shrunk = op.shrunk.row(rows.begin) + layer * op.layer_bytes;
    float* out = sums + half * kHalfStrip;
    for (int row = rows.begin; row < rows.end; ++row, shrunk += op.shrunk.stride, out += kStrip) {
      const LowRank& adapter = op.adapters[op.slots[row] * op.layers + layer];
      if (!adapter.lines) continue;
      const char *line = adapter.up + int64_t{index} * adapter.up_stride, *x = shrunk;
      Floats terms[1][kVectors] = {};
      UNROLL_BY(4)
      for (int left = adapter.lines; left; --left, line += kHalfStep, x += kInputBytes<Dot>)
        step<Dot>(terms, [=](int panel) { return line + panel * kLine; }, x, 0);
      UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(out + v * kLanes, load(out + v * kLanes) + terms[0][v]);
    }
  }
}

inline void convert_row(const char* from, Format source, int count, char* to, Format target) {
  if (source != Format::kF32 || target != Format::kBf16)
    return convert(from, source, count, to, target);
  convert(from, Format::kF32, count, to, Format::kBf16);  // The commonest case does not branch.
}

template <class Dot>
constexpr LowRankKernels kLowRankKernels{convert_row, pack_up<Dot>, shrink<Dot>, expand_rows<Dot>};

}  // namespace cpu::ISA
