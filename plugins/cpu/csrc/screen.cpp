#include "screen.h"

#include <bit>
#include <limits>
#include <utility>

namespace cpu {
namespace {

constexpr int kLongestPause = 255;  // Steps.

float value_at(const View& x, int row, int column) {
  if (x.format == Format::kF32) return x.floats(row)[column];
  const uint32_t bits = reinterpret_cast<const uint16_t*>(x.row(row))[column];
  return std::bit_cast<float>(bits << 16);
}

}  // namespace

void Screen::reserve(const ScreenedLinear& op) {
  inputs_.resize(kMostRows * round_up(op.exact.x.width, kStrip));
  quantizer_.reserve(op.bounds.matrix, op.bounds.x, kMostRows);
}

void Screen::run(Pool& pool, const ScreenedLinear& op, const Sampling& sampling, int first,
                 int rows, std::span<Sampler> samplers, LinearScratch* scratch) {
  const Matrix& matrix = op.exact.matrix;
  work_ = {};
  bool screens = rows <= kMostRows && !samplers.empty() && sampling.vocabulary == matrix.outputs;
  for (int row = 0; screens && row < rows; ++row) screens = Sampler::leaders(sampling, first + row);
  if (screens && pause_left_) --pause_left_, screens = false;
  if (!screens || !write_bounds(pool, op, rows, scratch)) {
    count(matrix, rows);
    return run_linear(pool, kernels_, op.exact, rows, scratch);
  }

  // The highest bounds are settled first. Their logits then tell which others could still matter.
  exact_.assign(matrix.strips, false);
  for (const bool settled : {false, true}) {
    pool.run(rows, [&](int row, int thread) {
      samplers[thread].find_contenders(sampling, first + row, op.exact.out.floats(row),
                                       settled ? std::span(exact_) : std::span<char>(),
                                       contenders_[row]);
    });
    strips_.clear();
    for (int row = 0; row < rows; ++row) {
      for (const int strip : contenders_[row]) {
        if (!std::exchange(exact_[strip], true)) strips_.push_back(strip);
      }
    }
    if (strips_.empty()) continue;
    pool.run(strips_.size(), [&](int task, int thread) {
      kernels_.multiply(op.exact, {0, rows}, {strips_[task], strips_[task] + 1}, scratch[thread]);
    });
    count(matrix, rows, 1.0 * strips_.size() / matrix.strips);
  }
  pause_left_ = pause_ = work_.bytes < matrix.bytes ? 0 : least(2 * pause_ + 1, kLongestPause);
}

bool Screen::write_bounds(Pool& pool, const ScreenedLinear& op, int rows, LinearScratch* scratch) {
  // They are bounds for the very inputs that the exact product takes, which may be bfloat16.
  const View& given = op.exact.x;
  const View x{reinterpret_cast<char*>(inputs_.data()), 4 * round_up(given.width, kStrip),
               given.width, Format::kF32};
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < x.width; ++i) x.floats(row)[i] = value_at(given, row, i);
  }
  Linear bounds = op.bounds;
  bounds.x = quantizer_.inputs_for(pool, bounds.matrix, x, rows);
  run_linear(pool, kernels_, bounds, rows, scratch);
  count(bounds.matrix, rows);

  const int padded = bounds.matrix.strips * kStrip;
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  for (int row = 0; row < rows; ++row) {
    if (kernels_.count_above(bounds.out.floats(row), padded, kLowest) < padded) return false;
  }
  return true;
}

void Screen::count(const Matrix& matrix, int rows, double share) {
  const Work own = work_of(matrix, rows);
  work_.bytes += share * own.bytes, work_.operations += share * own.operations;
}

}  // namespace cpu
