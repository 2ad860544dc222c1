// The LoRA slots of one product, whose layers share an input.
#pragma once

#include <span>
#include <vector>

#include "arena.h"
#include "low_rank.h"

namespace cpu {

class Adapters {
 public:
  // The layers have their outputs in the order of a `Linear`'s. All slots start as zeros.
  Adapters(const Kernels& kernels, Arena& arena, int slots, int inputs, bool gated,
           std::span<const AdaptedLayer> layers);

  // `values` is [rank, inputs], or with `is_up` [outputs, rank], where the rank is at most the
  // layer's. The zeros that end it take no time in a step. Slots count from 1.
  void fill(int layer, int slot, bool is_up, std::span<const float> values);

  int slots() const { return slots_; }
  int layers() const { return layers_.size(); }
  int inputs() const { return inputs_; }
  int strips() const { return halves_.size() / 2; }
  int most_rank() const { return most_rank_; }
  const HalfStrip* halves() const { return halves_.data(); }
  // Those of each layer. Slot 0 has only zeros.
  std::span<const LowRank> of(int slot) const { return {&all_[slot * layers()], layers_.size()}; }
  // The part of `down` that a step reads.
  std::span<const char> down_of(const LowRank& adapter) const;

 private:
  int64_t down_bytes(int rank) const;
  int lines_for(int rank) const { return ceil_div(rank, depth_of(kernels_->weights)); }
  void fill_down(LowRank& adapter, const float* values, int rank) const;
  void fill_up(LowRank& adapter, const float* values, int outputs, int rank, int halves) const;

  const Kernels* kernels_;
  int slots_, inputs_, most_rank_ = 0;
  int unit_;  // A layer's outputs are padded to a multiple of this.
  std::vector<AdaptedLayer> layers_;
  std::vector<HalfStrip> halves_;
  std::vector<LowRank> all_;
};

}  // namespace cpu
