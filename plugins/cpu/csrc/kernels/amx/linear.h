// Linear layers in bfloat16.
//
// AMX multiplies faster than the L2 cache can feed it. So a run of weights is laid out panel by
// panel, and two panels stay in L1 while every block of rows passes them.
#pragma once

#include "kernels/linear.h"
#include "unit.h"

namespace cpu::ISA {

// The distance between the panels of an expanded run.
constexpr int kPanelBytes = kRunLines * kLine;

// Prefetches some columns of some rows of inputs, a few lines at each step.
struct InputPrefetcher {
  const char* row;
  int64_t stride;
  int bytes, rows, prefetches, at = 0;

  ALWAYS_INLINE InputPrefetcher(const View& x, Range some, Range columns, int steps)
      : row(x.row(some.begin) + columns.begin),
        stride(x.stride),
        bytes(columns.end - columns.begin),
        rows(some.end - some.begin),
        prefetches(ceil_div(rows * bytes, steps * kLine)) {}
  ALWAYS_INLINE void step() {
    for (int i = 0; i < prefetches && rows; ++i) {
      __builtin_prefetch(row + at, 0, 2);
      if ((at += kLine) >= bytes) at = 0, row += stride, --rows;
    }
  }
};

// Up to this many rows, memory sets the pace, and about half of the time goes on expanding.
constexpr int kFewRows = 64;

// Cuts a strip's slabs into runs that are as even as can be. Two panels of four slabs are 32 KiB.
ALWAYS_INLINE int slabs_in_run(int slabs, int rows) {
  return rows <= kFewRows ? 1 : ceil_div(slabs, ceil_div(slabs, 4));
}

// How many of the next run's `bytes` are prefetched while this run is expanded.
ALWAYS_INLINE int prefetched_early(int bytes, int rows) {
  return bytes / (rows <= kFewRows ? 2 : 8);
}

// Rows whose sums are complete. Their epilogue runs a few rows at a time, overlapped with AMX.
template <class Finisher>
struct Backlog {
  const Finisher& epilogue;
  Range rows = {};
  float* sums = nullptr;

  ALWAYS_INLINE void take(int count) {
    count = least(count, rows.end - rows.begin);
    if (!count) return;
    epilogue.run({rows.begin, rows.begin + count}, sums);
    rows.begin += count, sums += count * kStrip;
  }
};

class FloatTask {
 public:
  FloatTask(const Linear& op, Range rows, LinearScratch& scratch)
      : op_(op), rows_(rows), count_(rows.end - rows.begin), scratch_(scratch) {}

  // Each run of inputs meets all the strips while it is in the cache.
  void run(Range strips) {
    const int total = op_.matrix.lines, count = strips.end - strips.begin;
    const int most_lines = slabs_in_run(ceil_div(total, kSlabLines), count_) * kSlabLines;
    const Fetch fetch = count == 1 ? op_.fetch : Fetch::kInOrder;
    const char* stored[kBandStrips];
    for (int s = 0; s < count; ++s) stored[s] = op_.matrix.strip[strips.begin + s];
    for (int done = 0; done < total; done += most_lines) {
      const int lines = least(most_lines, total - done), bytes = lines * kCompressedStep;
      const int steps = 2 * ceil_div(count_, kBlockRows) * lines / kUnitRows;
      const int early = prefetched_early(bytes, count_), ahead = (done + lines) % total;
      const Range columns{4 * ahead, 4 * (count > 1 ? least(ahead + most_lines, total) : ahead)};
      for (int s = 0; s < count; ++s) {
        const bool last = !ahead && s == count - 1;
        const char* next = count == 1 || last ? stored[s] + bytes : stored[(s + 1) % count];
        const Range share{rows_.begin + count_ * s / count, rows_.begin + count_ * (s + 1) / count};
        stored[s] = expand_run(stored[s], lines, Prefetcher(next, early, lines, fetch));
        multiply(strips.begin + s, {done, done + lines}, scratch_.sums + s * count_ * kStrip,
                 Prefetcher(next + early, bytes - early + kHeaderBytes, steps, fetch),
                 InputPrefetcher(op_.x, share, columns, steps));
      }
    }
  }

 private:
  static constexpr int kHeaderBytes = 4 * kLine;  // About what slabs add for their outliers.

  ALWAYS_INLINE const char* expand_run(const char* stored, int lines, Prefetcher prefetcher) {
    for (int line = 0; line < lines; line += kSlabLines) {
      const Slab& slab = *reinterpret_cast<const Slab*>(stored);
      const int count = least(lines - line, kSlabLines);
      expand<kLine, kPanelBytes>(slab, count, scratch_.expanded + line * kLine,
                                 [&] { prefetcher.step(); });
      stored = slab.end(count);
    }
    return stored;
  }

  ALWAYS_INLINE void multiply(int strip, Range lines, float* all_sums, Prefetcher prefetcher,
                              InputPrefetcher input_prefetcher) {
    const Epilogue<Format::kBf16> epilogue(op_, strip);
    Backlog<Epilogue<Format::kBf16>> backlog{epilogue};
    const int steps = (lines.end - lines.begin) / kUnitRows, each = ceil_div(kBlockRows, steps);
    const int64_t stride = op_.x.stride;
    for (int half = 0; half < 2; ++half) {
      const char* const weights = scratch_.expanded + 2 * half * kPanelBytes;
      const bool finishes = half == 1 && lines.end == op_.matrix.lines;
      for (int row = rows_.begin; row < rows_.end; row += kBlockRows) {
        const int end = least(row + kBlockRows, rows_.end);
        const char* const inputs = op_.x.row(row) + 4 * lines.begin;
        float* const sums = all_sums + (row - rows_.begin) * kStrip;
        unit_.shape(end - row);
        lines.begin ? unit_.read(sums + half * kBlockOutputs, kStrip) : unit_.clear();
        for (int i = 0; i < steps; ++i) {
          const char* left = weights + i * kUnitBytes;
          unit_.step<true>(inputs + i * kLine, stride, left, left + kPanelBytes);
          prefetcher.step(), input_prefetcher.step();
          if (!finishes) continue;
          epilogue.prepare({row + i * each, least(row + (i + 1) * each, end)});
          backlog.take(each);
        }
        unit_.write(sums + half * kBlockOutputs, kStrip);
        if (finishes) backlog.rows = {row, end}, backlog.sums = sums;
      }
    }
    backlog.take(kBlockRows);
  }

  const Linear& op_;
  const Range rows_;
  const int count_;
  LinearScratch& scratch_;
  Unit<false> unit_;
};

}  // namespace cpu::ISA
