// Products in which each head has a matrix of its own. A task is one head of a block of rows.
//
// A head's columns may start anywhere, so the task copies them to and from rows of its own.
#pragma once

#include <vector>

#include "arena.h"
#include "ops.h"
#include "pool.h"

namespace cpu {

class HeadProducts {
 public:
  explicit HeadProducts(const Kernels& kernels) : kernels_(kernels) {}

  void reserve(const HeadLinear& op, int threads);
  int64_t scratch_bytes() const { return arena_.allocated(); }
  // There is a `scratch` for each thread.
  void run(Pool& pool, const HeadLinear& op, int rows, LinearScratch* scratch);

 private:
  // A task's rows: one of float32 inputs, then the block's operands, then its outputs.
  struct Room {
    View floats, x, out;
    int64_t bytes;
  };

  Room lay_out(const HeadLinear& op) const;
  void run_task(const HeadLinear& op, int head, Range rows, char* memory, LinearScratch& scratch);

  const Kernels& kernels_;
  Arena arena_;
  char* rooms_ = nullptr;
  int64_t room_bytes_ = 0;  // For each thread.
};

}  // namespace cpu
