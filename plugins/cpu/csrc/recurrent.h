// Owns the recurrent states, and cuts the ops that keep them into tasks.
//
// A *slot* holds one sequence's states for every layer, so memory is committed as slots are used.
// A task takes some columns of one sequence through all of its new tokens.
#pragma once

#include "arena.h"
#include "pool.h"
#include "profile.h"
#include "step.h"

namespace cpu {

class Recurrence {
 public:
  Recurrence(const Kernels& kernels, const Batch& batch) : kernels_(kernels), batch_(batch) {}

  void allocate(int slots, int64_t slot_floats);
  // 0 if the program keeps no state.
  int slots() const { return slots_; }

  void run(Pool& pool, const CausalConv& op);
  void run(Pool& pool, const Scan& op);
  Work work(const CausalConv& op) const;
  Work work(const Scan& op) const;

 private:
  States states_of(int sequence, int64_t offset) const;

  const Kernels& kernels_;
  const Batch& batch_;
  Arena arena_;
  float* states_ = nullptr;
  int slots_ = 0;
  int64_t slot_floats_ = 0;
};

}  // namespace cpu
