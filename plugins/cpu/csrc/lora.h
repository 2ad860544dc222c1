// Applies LoRA adapters. One job shrinks the rows, grouped by slot. Each task of the layer's own
// product then expands them into its sums, before any bias, activation or residual.
#pragma once

#include <vector>

#include "adapters.h"
#include "pool.h"

namespace cpu {

class LoraTerms {
 public:
  explicit LoraTerms(const Kernels& kernels) : kernels_(kernels) {}

  void reserve(const Adapters& adapters, int max_rows, int threads);
  int64_t scratch_bytes() const { return arena_.allocated(); }

  // Returns false if no row has an adapter of these layers. The `next` adapters, if any, are
  // prefetched during the product.
  bool shrink(Pool& pool, const Adapters& adapters, const View& x, const View& slots, int rows,
              const Adapters* next = nullptr);
  // After `shrink`: one task of the product, with its terms.
  void multiply(Linear op, Range rows, Range strips, LinearScratch& scratch) const;

  void run(Pool& pool, const Lora& op, int rows);

 private:
  class Task;
  // Some layers of some rows, by their places in `order_`.
  struct Shrinking {
    int slot;
    Range rows, layers;
  };

  void group_rows(const View& slots, int rows, int count);
  void plan_shrinking(const Adapters& adapters, int threads);
  void run_task(const Adapters& adapters, const View& x, const Shrinking& task, char* room) const;
  View room_for(const Adapters& adapters, char* room) const;
  int layer_bytes(const Adapters& adapters) const;

  const Kernels& kernels_;
  Arena arena_;
  char *shrunk_ = nullptr, *rooms_ = nullptr;
  int64_t shrunk_bytes_ = 0, room_bytes_ = 0;  // The latter is for each thread.

  std::vector<int32_t> slots_, order_;  // As in `Expansion`.
  std::vector<int32_t> places_;         // For each row.
  std::vector<int32_t> ends_;           // Where each slot's rows end in `order_`.
  std::vector<int> used_;               // The slots that have rows.
  std::vector<Shrinking> tasks_;
  Expansion expansion_;
  bool warms_ = false;
  std::vector<std::span<const char>> next_downs_;
  int64_t next_bytes_ = 0;
};

}  // namespace cpu
