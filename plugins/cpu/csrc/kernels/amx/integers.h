// Linear layers with rotated weights, whose groups are whole steps of the unit. Sums of integers
// are exact, and they are scaled as in `kernels/integer/linear.h`, so a row has the same bits from
// either.
#pragma once

#include "kernels/integer/linear.h"
#include "linear.h"

namespace cpu::ISA {

// One group's sums for a block. They are scaled a few rows at a time, as the unit makes the next.
struct Unscaled {
  Range rows = {};
  const float *wholes, *scales;
  const char* stretch;
  const float* before;
  float* sums;
  bool finishes;

  ALWAYS_INLINE void take(int count, int64_t stride, const Epilogue<Format::kF32, true>& epilogue) {
    count = least(count, rows.end - rows.begin);
    if (!count) return;
    const Floats scale[] = {load(scales), load(scales + kPanel)};
    UNROLL_BY(2)
    for (int r = 0; r < count; ++r) {
      const auto own = load<Stretch>(stretch + r * stride);
      UNROLL
      for (int v = 0; v < 2; ++v) {
        const Words whole = load<Words>(wholes + r * kBlockOutputs + v * kPanel) + own.start;
        const int at = r * kStrip + v * kPanel;
        store(sums + at,
              fma(ByteDot::scaled(whole, scale[v]), splat(own.scale), load(before + at)));
      }
    }
    if (finishes) epilogue.run({rows.begin, rows.begin + count}, sums - kBlockOutputs);
    rows.begin += count, wholes += count * kBlockOutputs, stretch += count * stride;
    before += count * kStrip, sums += count * kStrip;
  }
};

alignas(kLine) constexpr float kNoBlockSums[kBlockRows * kStrip] = {};

class IntegerTask {
 public:
  IntegerTask(const Linear& op, Range rows, LinearScratch& scratch)
      : op_(op),
        coding_(op.matrix.coding),
        rows_(rows),
        count_(rows.end - rows.begin),
        total_(padded_inputs(coding_, op.matrix.inputs)),
        scratch_(scratch) {}

  void run(Range strips) {
    const int whole = slab_bytes(coding_, kSlabInputs);
    const int most_inputs = slabs_in_run(ceil_div(total_, kSlabInputs), count_) * kSlabInputs;
    const Fetch fetch = strips.end - strips.begin == 1 ? op_.fetch : Fetch::kInOrder;
    const auto stored = [&](int strip, int input) {
      return op_.matrix.strip[strip] + int64_t{input} / kSlabInputs * whole;
    };
    for (int done = 0; done < total_; done += most_inputs) {
      const int size = least(most_inputs, total_ - done), bytes = whole * size / kSlabInputs;
      for (int strip = strips.begin; strip < strips.end; ++strip) {
        const char* next = strip + 1 < strips.end ? stored(strip + 1, done)
                           : done + size < total_ ? stored(strips.begin, done + size)
                                                  : stored(strip, done) + bytes;
        const int steps = 2 * ceil_div(count_, kBlockRows) * size / kLine;
        const int early = prefetched_early(bytes, count_);
        open(stored(strip, done), size, Prefetcher(next, early, size / kQuad, fetch));
        multiply(strip, {done, done + size},
                 scratch_.sums + (strip - strips.begin) * count_ * kStrip,
                 Prefetcher(next + early, bytes - early, steps, fetch));
      }
    }
  }

 private:
  void open(const char* slab, int size, Prefetcher prefetcher) {
    for (int i = 0; size > 0; ++i, size -= kSlabInputs, slab += slab_bytes(coding_, kSlabInputs)) {
      const Weights& own = slabs_[i] = open_slab(coding_, slab, least(size, kSlabInputs),
                                                 scratch_.scales[i], scratch_.minimums[i]);
      char* to = scratch_.expanded + i * kSlabInputs * kPanel;
      for_coding(coding_, [&]<class, int kBits>() {
        expand_codes<kLine, kPanelBytes>(PlainCodes<kBits>{}, own.codes, own.quads, to, prefetcher);
      });
    }
  }

  ALWAYS_INLINE void multiply(int strip, Range run, float* all_sums, Prefetcher prefetcher) {
    const Epilogue<Format::kF32, true> epilogue(op_, strip);
    const int64_t stride = op_.x.stride;
    Unscaled last{};
    int turn = 0;
    for (int half = 0; half < 2; ++half) {
      for (int row = rows_.begin; row < rows_.end; row += kBlockRows) {
        const Range rows{row, least(row + kBlockRows, rows_.end)};
        const char* weights = scratch_.expanded + 2 * half * kPanelBytes;
        const char* const inputs = op_.x.row(row);
        const char* stretch = inputs + total_ + run.begin / coding_.group * sizeof(Stretch);
        float* const sums = all_sums + (row - rows_.begin) * kStrip + half * kBlockOutputs;
        unit_.shape(rows.end - row);
        if (half == 1 && run.end == total_) epilogue.prepare(rows);
        int done = run.begin;
        for (const Weights* slab = slabs_; done < run.end; ++slab) {
          const int group = slab->group_quads * kQuad, each = kBlockRows * kLine / group;
          for (int at = half * kBlockOutputs, end = done + slab->quads * kQuad; done < end;
               at += kStrip, stretch += sizeof(Stretch)) {
            const float* before = done ? sums : kNoBlockSums;
            unit_.clear();
            for (const int stop = done + group; done < stop; done += kLine) {
              unit_.step<true>(inputs + done, stride, weights, weights + kPanelBytes);
              weights += kUnitBytes;
              prefetcher.step();
              last.take(each, stride, epilogue);
            }
            unit_.write(wholes_[turn ^= 1], kBlockOutputs);
            last = {rows,   wholes_[turn], slab->scales + at,          stretch,
                    before, sums,          half == 1 && done == total_};
          }
        }
      }
    }
    last.take(kBlockRows, stride, epilogue);
  }

  const Linear& op_;
  const Coding coding_;
  const Range rows_;
  const int count_, total_;
  LinearScratch& scratch_;
  Unit<true> unit_;
  Weights slabs_[kRunSlabs];
  alignas(kLine) float wholes_[2][kBlockRows * kBlockOutputs];
};

}  // namespace cpu::ISA
