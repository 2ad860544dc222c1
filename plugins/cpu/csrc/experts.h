// A mixture of experts: routes the rows, groups them by expert, and cuts the products into tasks.
//
// A *choice* is one row's use of one expert. Sorted by expert, the choices are the rows of two
// linear layers, each of which is one job and reads only the experts chosen. A row then adds up
// its own results, best expert first, so its bits do not depend on where the others went.
#pragma once

#include <vector>

#include "arena.h"
#include "linear.h"
#include "ops.h"
#include "pool.h"
#include "profile.h"

namespace cpu {

class Mixture {
 public:
  Mixture(const Kernels& kernels, Quantizer& quantizer)
      : kernels_(kernels), quantizer_(quantizer) {}

  void reserve(const Experts& op, int max_rows, int threads);
  int64_t scratch_bytes() const { return gathered_bytes_ * std::ssize(gathered_); }
  // `next` is the linear layer that follows, if one does. There is a `scratch` for each thread.
  void run(Pool& pool, const Experts& op, int rows, const Linear* next, LinearScratch* scratch);
  // The work done by the last `run`.
  Work work(const Experts& op) const;

 private:
  // Sorted choices of one expert: the rows of a task.
  struct Block {
    int expert;
    Range choices;
  };
  // The inputs of a block, side by side as a tile needs them.
  struct alignas(128) Gathered {
    char* data;
    const Block* block;
  };

  int group(const Experts& op, int rows);
  View inputs_of(const Block& block, const Matrix& matrix, const View& x, int thread);
  void run_up(Pool& pool, const Experts& op, const View& x, LinearScratch* scratch);
  void run_down(Pool& pool, const Experts& op, const View& inner, LinearScratch* scratch);

  const Kernels& kernels_;
  Quantizer& quantizer_;
  Arena arena_;
  std::vector<Choice> choices_;  // Row by row.
  std::vector<int> rows_;        // The input row of each sorted choice.
  std::vector<float> shares_;    // And its share, if that weighs the input.
  std::vector<int> places_;      // For each expert, where its next choice goes.
  std::vector<Block> blocks_;
  std::vector<Gathered> gathered_;  // For each thread.
  int64_t gathered_bytes_ = 0;
};

}  // namespace cpu
