// Linear layers.
#pragma once

#include <type_traits>

#include "compression.h"
#include "fetch.h"
#include "functions.h"
#include "tile.h"

namespace cpu::ISA {

// Prefetches the next weights, a little at each step of the work on these. Weights that are used
// once are needed soon, and go to the L1 cache; otherwise the next run waits in L2.
template <int kCount, bool kSoon>
struct Ahead {
  static constexpr int kPrefetches = kCount;
  static constexpr bool kStreaming = kSoon;
  const char* next;
  int64_t pace;
  bool braided;

  ALWAYS_INLINE void step() {
    UNROLL_BY(1)  // As in `Prefetcher`.
    for (int i = 0; i < kPrefetches; ++i, next += pace) {
      if (kStreaming && kMayBraid && braided) {
        prefetch_braided(next);
      } else {
        __builtin_prefetch(next, 0, kStreaming ? 3 : 2);
      }
    }
  }
};

constexpr int kSlabAhead = 14 << 10;  // Bytes: a compressed slab, and a little more.

// With AVX-512 the two ports that multiply also widen 16-bit weights and count loops. From this
// many tiles on, it pays to widen a slab once for all of them, and to take four lines in each turn.
constexpr int kTilesToWiden = 4;
constexpr int kMostWarmingTiles = 12;

template <class Lookahead, bool kByFours>
struct Run {
  static constexpr int kSumStride = kStrip;
  const char* start;
  int lines;
  Lookahead ahead;

  template <int, class Visit>
  ALWAYS_INLINE void for_each_line(int first_panel, Visit visit) {
    Lookahead own = ahead;
    const char* line = start + first_panel * kLine;
    const auto take = [&]() __attribute__((always_inline)) {
      visit([=](int panel) { return line + panel * kLine; });
      line += Matrix::kStep;
      // Keeps the compiler from loading the next line early, which would spill the sums.
      if constexpr (kByFours) asm volatile("" ::: "memory");
    };
    for (const char* end = line + lines * Matrix::kStep; line < end;) {
      own.step();
      take();
      if constexpr (kByFours) take(), take(), take();
    }
    ahead = own;
  }
};

// Writes `lines` steps of 16-bit weights as twice as many in float32, which give the same sums.
template <class Dot>
ALWAYS_INLINE void widen(const char* from, int lines, char* to) {
  for (const char* end = from + lines * Matrix::kStep; from < end; from += Matrix::kStep) {
    UNROLL
    for (int phase = 0; phase < Dot::kPhases; ++phase) {
      UNROLL
      for (int v = 0; v < kStripPanels * kPanelVectors; ++v, to += sizeof(Floats))
        store(to, Dot::weights(from + v / kPanelVectors * kLine, v % kPanelVectors, phase));
    }
  }
}

// Bias, activation and residual, applied to a tile's sums while they are in L1. Writes float32 or
// kOperand. Activations are `kRough` if the next matmul will round them anyway.
template <Format kOperand, bool kRough = kOperand == Format::kBf16>
class Epilogue {
 public:
  Epilogue(const Linear& op, int strip)
      : op_(op),
        strip_(strip),
        first_(strip * (op.gated ? kStrip / 2 : kStrip)),
        bias_(op.bias ? op.bias + strip * kStrip : nullptr) {}

  // Prefetches the output and residual rows, which then arrive while the matmul runs.
  ALWAYS_INLINE void prepare(Range rows) const {
    const int size = size_of(op_.out.format), count = op_.gated ? kStrip / 2 : kStrip;
    for (int row = rows.begin; row < rows.end; ++row) {
      prefetch(op_.out.row(row) + first_ * size, count * size);
      if (op_.residual.data) prefetch(op_.residual.row(row) + 4 * first_, 4 * count);
    }
  }

  // Comes before a tile of rows takes so many more inputs.
  ALWAYS_INLINE void warm(int rows, int inputs) const {
    if (op_.addend) op_.addend->warm(rows * inputs);
  }

  ALWAYS_INLINE void run(Range rows, float* sums) const {
    if (op_.addend) op_.addend->add(rows, strip_, sums);
    // The commonest cases are specialised, so their loops do not branch on the activation.
    if (op_.gated && op_.activation == Activation::kSilu && !op_.row_scales)
      return run<true, false>(rows, sums, Activation::kSilu);
    if (!op_.gated && op_.activation == Activation::kIdentity && !op_.row_scales)
      return run<false, false>(rows, sums, Activation::kIdentity);
    if (op_.activation == Activation::kGelu && !op_.row_scales) return run_gelu(rows, sums);
    if (op_.activation == Activation::kGeluTanh && !op_.row_scales)
      return run_gelu_tanh(rows, sums);
    run_any(rows, sums);
  }

 private:
  __attribute__((noinline)) void run_gelu(Range rows, const float* sums) const {
    op_.gated ? run<true, false>(rows, sums, Activation::kGelu)
              : run<false, false>(rows, sums, Activation::kGelu);
  }

  __attribute__((noinline)) void run_gelu_tanh(Range rows, const float* sums) const {
    op_.gated ? run<true, false>(rows, sums, Activation::kGeluTanh)
              : run<false, false>(rows, sums, Activation::kGeluTanh);
  }

  // Not inlined: it contains every activation, so one copy serves all callers.
  __attribute__((noinline)) void run_any(Range rows, const float* sums) const {
    op_.gated ? run<true, true>(rows, sums, op_.activation)
              : run<false, true>(rows, sums, op_.activation);
  }

  // A whole strip is written, since buffers are padded to strips.
  template <bool kGated, bool kMayScale>
  ALWAYS_INLINE void run(Range rows, const float* sums, Activation activation) const {
    constexpr int kCount = kGated ? kStrip / 2 : kStrip;
    const View out = op_.out, residual = op_.residual;
    const float amount = op_.amount, limit = op_.limit;
    for (int row = rows.begin; row < rows.end; ++row, sums += kStrip) {
      const float scale = kMayScale && op_.row_scales ? op_.row_scales[row] : 1;
      const auto biased = [&](int i) {
        const Floats sum = kMayScale ? load(sums + i) * scale : load(sums + i);
        return bias_ ? sum + load(bias_ + i) : sum;
      };
      UNROLL_BY(4)
      for (int i = 0; i < kCount; i += kLanes) {
        Floats y;
        if (kGated && activation == Activation::kClampedSwiglu) {
          y = clamped_swiglu<kRough>(biased(i), biased(i + kCount), amount, limit);
        } else {
          y = activate<kRough>(activation, amount, biased(i));
          if constexpr (kGated) y *= biased(i + kCount);
        }
        if (residual.data) y += load(residual.floats(row) + first_ + i);
        store_as(out.format == Format::kF32 ? Format::kF32 : kOperand, out.row(row), first_ + i, y);
      }
    }
  }

  const Linear& op_;
  const int strip_, first_;
  const float* const bias_;
};

// `passes` is the number of passes over each run, including the one that expands it.
template <class Dot, class Lookahead, bool kWidenFirst = false>
void linear_passes(const Linear& op, Range rows, int strip, LinearScratch& scratch,
                   const Tiles& tiles, int passes) {
  constexpr bool kCompressed = Dot::kWeights == Format::kBf16;
  constexpr int kStoredStep = kCompressed ? kCompressedStep : Matrix::kStep;
  const int total = op.matrix.lines;
  // An addend prefetches between tiles, and more of it would be dropped if those were longer.
  const bool is_warming = op.addend && tiles.count <= kMostWarmingTiles;
  const int most_lines = Lookahead::kStreaming || kWidenFirst || is_warming
                             ? kSlabLines
                             : round_up(ceil_div(total, ceil_div(total, kRunLines)), kSlabLines);
  const Epilogue<Dot::kOperand> epilogue(op, strip);
  const char* stored = op.matrix.strip[strip];
  for (int done = 0; done < total; done += most_lines) {
    const int lines = least(most_lines, total - done);
    const int distance = Lookahead::kStreaming ? kSlabAhead : lines * kStoredStep;
    const bool braided = Lookahead::kStreaming && op.fetch == Fetch::kBraided;
    Lookahead ahead{stored + distance + braided * kBraidBytes,
                    ceil_div(kStoredStep, passes * Lookahead::kPrefetches), braided};
    const char* weights = kCompressed ? scratch.expanded : stored;
    if constexpr (kCompressed) {
      for (int line = 0; line < lines; line += kSlabLines) {
        const Slab& slab = *reinterpret_cast<const Slab*>(stored);
        const int count = least(lines - line, kSlabLines);
        expand(slab, count, scratch.expanded + line * Matrix::kStep, [&] { ahead.step(); });
        stored = slab.end(count);
      }
    } else {
      stored += lines * kStoredStep;
    }

    if constexpr (kWidenFirst) widen<Dot>(weights, lines, scratch.widened);
    using Inner = std::conditional_t<kWidenFirst, Widened<Format::kF32>, Dot>;
    Run<Lookahead, kWidenFirst> run{kWidenFirst ? scratch.widened : weights,
                                    kWidenFirst ? 2 * lines : lines, ahead};
    for (int t = 0; t < tiles.count; ++t) {
      const auto [begin, end] = tiles[t];
      const Product product{op.x.row(rows.begin + begin) + done * kInputBytes<Dot>, op.x.stride,
                            scratch.sums + begin * kStrip, done > 0};
      const Range own{rows.begin + begin, rows.begin + end};
      if (done + lines == total) epilogue.prepare(own);
      epilogue.warm(end - begin, lines * depth_of(Dot::kWeights));
      multiply<Inner, kStripPanels>(end - begin, kStripPanels, product, run);
      if (done + lines == total) epilogue.run(own, product.sums);
    }
  }
}

template <class Dot>
void linear(const Linear& op, Range rows, int strip, LinearScratch& scratch) {
  constexpr bool kCompressed = Dot::kWeights == Format::kBf16;
  constexpr int kPrefetches = kCompressed ? 3 : 4;
  const Tiles tiles(rows.end - rows.begin);
  const int passes = tiles.count * kStripPanels / panels_for(tiles.thin) + kCompressed;
  if constexpr (kLanes == 16 && Dot::kPhases == 2) {
    if (tiles.count >= kTilesToWiden && op.matrix.lines % 2 == 0)
      return linear_passes<Dot, Ahead<1, false>, true>(op, rows, strip, scratch, tiles, passes / 2);
  }
  // Either way, each line is prefetched at least once. bfloat16 arithmetic waits for memory longer.
  if (passes >= (Dot::kOperand == Format::kBf16 && kLanes == 16 ? 10 : kStripPanels))
    return linear_passes<Dot, Ahead<1, false>>(op, rows, strip, scratch, tiles, passes);
  linear_passes<Dot, Ahead<kPrefetches, true>>(op, rows, strip, scratch, tiles, passes);
}

template <auto kLinear>
void each_strip(const Linear& op, Range rows, Range strips, LinearScratch& scratch) {
  for (int strip = strips.begin; strip < strips.end; ++strip) kLinear(op, rows, strip, scratch);
}

}  // namespace cpu::ISA
