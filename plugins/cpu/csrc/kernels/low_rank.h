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
      __builtin_prefetch(from + kRankUnit * apart);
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
void shrink(const View& x, int rows, const char* down, int rank, const View& out) {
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
        store_as(Dot::kOperand, out.row(r), first + k, sum_each(lanes[r] + k));
    }
  }
}

// Up to kRows rows that share an adapter, for half of a strip. Row r goes to row `to[r]` of `out`.
template <class Dot, int kRows = least(kTileRows, (kSums * kLanes / kHalfStrip))>
ALWAYS_INLINE int expand_tile(const char* up, int lines, const char* shrunk, int64_t stride,
                              int rows, const int32_t* to, int first, float* out, bool adds) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return expand_tile<Dot, kRows - 1>(up, lines, shrunk, stride, rows, to, first, out, adds);
  }
  constexpr int kVectors = kHalfStrip / kLanes;
  Floats sums[kRows][kVectors] = {};
  for (const char* end = up + lines * kHalfStep; up < end;
       up += kHalfStep, shrunk += kInputBytes<Dot>)
    step<Dot>(sums, [=](int panel) { return up + panel * kLine; }, shrunk, stride);
  UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* const own = out + (to[r] - first) * kStrip;
    UNROLL
    for (int v = 0; v < kVectors; ++v)
      store(own + v * kLanes, adds ? load(own + v * kLanes) + sums[r][v] : sums[r][v]);
  }
  return kRows;
}

template <class Dot>
void expand_rows(const Expansion& given, const SlotRows* groups, int count, int strip, int first,
                 float* terms, bool adds) {
  const Expansion op = given;
  for (const SlotRows* group = groups; group < groups + count; ++group) {
    const auto [begin, end] = group->places;
    UNROLL_BY(1)
    for (int half = 0; half < 2; ++half) {
      const auto [layer, index] = op.halves[2 * strip + half];
      const LowRank& own = op.adapters[group->slot * op.layers + layer];
      const char* const up = own.up + int64_t{index} * own.up_stride;
      for (int place = begin; place < end && own.lines;) {
        place += expand_tile<Dot>(up, own.lines, op.shrunk.row(place) + layer * op.layer_bytes,
                                  op.shrunk.stride, end - place, op.order + place, first,
                                  terms + half * kHalfStrip, adds);
      }
    }
  }
}

inline void add_terms(const Expansion& op, Range rows, int strip, const float* terms, float* sums) {
  for (int half = 0; half < 2; ++half) {
    const LowRank* const adapters = op.adapters + op.halves[2 * strip + half].layer;
    const int32_t* const slots = op.slots;
    for (int row = rows.begin, layers = op.layers, at = half * kHalfStrip; row < rows.end;
         ++row, at += kStrip) {
      if (!adapters[slots[row] * layers].lines) continue;
      UNROLL
      for (int i = 0; i < kHalfStrip; i += kLanes)
        store(sums + at + i, load(sums + at + i) + load(terms + at + i));
    }
  }
}

inline void convert_row(const char* from, Format source, int count, char* to, Format target) {
  if (source != Format::kF32 || target != Format::kBf16)
    return convert(from, source, count, to, target);
  convert(from, Format::kF32, count, to, Format::kBf16);  // The commonest case does not branch.
}

template <class Dot>
constexpr LowRankKernels kLowRankKernels{convert_row, pack_up<Dot>, shrink<Dot>, expand_rows<Dot>,
                                         add_terms};

}  // namespace cpu::ISA
