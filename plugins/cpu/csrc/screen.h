// Draws the same tokens from fewer bytes of the output matrix.
//
// A rounded copy of the matrix gives an upper bound of every logit. A greedy draw, or one with
// top-k, depends only on the largest logits, so only the strips whose bounds reach those are
// computed exactly. The others keep their bounds, which the draw then discards as it would the
// logits.
#pragma once

#include <vector>

#include "linear.h"
#include "profile.h"
#include "sampler.h"

namespace cpu {

class Screen {
 public:
  Screen(const Kernels& kernels, Quantizer& quantizer) : kernels_(kernels), quantizer_(quantizer) {}

  void reserve(const ScreenedLinear& op);
  // The draws are the `rows` from `first` on. There is a sampler and a `scratch` for each thread.
  void run(Pool& pool, const ScreenedLinear& op, const Sampling& sampling, int first, int rows,
           std::span<Sampler> samplers, LinearScratch* scratch);
  const Work& work() const { return work_; }  // Of the last run.

 private:
  // More rows would have contenders in most strips, and share the reading of the matrix anyway.
  static constexpr int kMostRows = 8;

  // Returns false if a bound is NaN or minus infinity, and so says nothing.
  bool write_bounds(Pool& pool, const ScreenedLinear& op, int rows, LinearScratch* scratch);
  void count(const Matrix& matrix, int rows, double share = 1);

  const Kernels& kernels_;
  Quantizer& quantizer_;
  std::vector<float> inputs_;
  std::vector<char> exact_;  // For each strip, whether its logits are.
  std::vector<int> contenders_[kMostRows], strips_;
  // Where logits are flat it does not pay, and is then tried ever more seldom.
  int pause_ = 0, pause_left_ = 0;
  Work work_;
};

}  // namespace cpu
