#pragma once

#include <span>
#include <vector>

#include "arena.h"
#include "step.h"

namespace cpu {

// Samples tokens as `core.reference.sample` does. There is one sampler for each thread.
class Sampler {
 public:
  // Its memory comes from `arena`, and so costs nothing until a draw needs it.
  Sampler(const Kernels& kernels, int vocabulary, Arena& arena);
  void run(const Sampling& sampling, int row, const float* logits);

  // How many of its largest logits decide a draw; or 0 if that is too many, or it reports logits.
  static int leaders(const Sampling& sampling, int row);
  // Lists the strips that could hold those, where `logits` are upper bounds but for the strips that
  // are `exact`. Without any such, it lists the strips that most likely do.
  void find_contenders(const Sampling& sampling, int row, const float* logits,
                       std::span<const char> exact, std::vector<int>& strips);

 private:
  struct Candidate {
    float value;
    int32_t token;
  };

  bool edit(const Sampling& sampling, const Draw& draw);
  int draw_token(const Draw& draw, float maximum, const float* noise);
  float top_p_floor(float top_p, float floor);
  double mass(float floor);
  int select_largest(const float* values, int count);
  void score(const Sampling& sampling, int row, int token, float maximum);

  const Kernels& kernels_;
  int vocabulary_, padded_;
  std::span<float> logits_, weights_, sums_, noise_;
  std::span<int32_t> counts_;  // All zero between draws.
  std::span<Candidate> candidates_;
};

}  // namespace cpu
