#include "routing.h"

#include <algorithm>
#include <cmath>

namespace cpu {
namespace {

// NaN beats every number, so it is chosen and reaches the output instead of going unnoticed.
bool beats(float a, float b) { return !(a <= b) && b == b; }

// The `wanted` best of the indices that it is offered, best first. They are distinct whatever their
// keys are.
template <class Key>
class Best {
 public:
  Best(int* indices, int wanted, Key key) : indices_(indices), wanted_(wanted), key_(key) {}

  void offer(int begin, int end) {
    for (int index = begin; index < end; ++index) {
      const float own = key_(index);
      if (count_ == wanted_ && !beats(own, worst_)) continue;
      count_ = least(count_ + 1, wanted_);
      int at = count_ - 1;
      for (; at > 0 && beats(own, key_(indices_[at - 1])); --at) indices_[at] = indices_[at - 1];
      indices_[at] = index;
      worst_ = key_(indices_[count_ - 1]);
    }
  }

 private:
  int* const indices_;
  const int wanted_;
  const Key key_;
  int count_ = 0;
  float worst_ = 0;
};

// Leaves in `groups` those that compete, in order of index.
template <class Rank>
void choose_groups(const Route& op, Rank rank, int* groups) {
  const int size = op.out.width / op.groups;
  float totals[kMaxRoutedExperts];
  int top[kMaxRoutedExperts];
  for (int group = 0; group < op.groups; ++group) {
    Best(top, op.group_top, rank).offer(group * size, (group + 1) * size);
    totals[group] = 0;
    for (int i = 0; i < op.group_top; ++i) totals[group] += rank(top[i]);
  }
  Best(groups, op.chosen_groups, [&](int group) { return totals[group]; }).offer(0, op.groups);
  std::sort(groups, groups + op.chosen_groups);
}

}  // namespace

void route(const Kernels& kernels, const Route& op, int row) {
  const int count = op.out.width;
  float scores[kMaxRoutedExperts];
  kernels.score_experts(op, row, scores);
  const auto rank = [&](int i) { return op.bias ? scores[i] + op.bias[i] : scores[i]; };

  int chosen[kMaxRoutedExperts];
  Best best(chosen, op.chosen, rank);
  if (op.chosen_groups < op.groups) {
    int groups[kMaxRoutedExperts];
    choose_groups(op, rank, groups);
    const int size = count / op.groups;
    for (int i = 0; i < op.chosen_groups; ++i) best.offer(groups[i] * size, (groups[i] + 1) * size);
  } else {
    best.offer(0, count);
  }

  float total = 0;
  for (int i = 0; i < op.chosen; ++i) total += scores[chosen[i]];
  const float divisor = op.normalise ? total + 1e-20f : 1;
  float* out = op.out.floats(row);
  std::fill_n(out, round_up(count, kPanel), 0.0f);
  for (int i = 0; i < op.chosen; ++i) out[chosen[i]] = scores[chosen[i]] / divisor * op.scale;
}

void choose(const Experts& op, int row, Choice* choices) {
  const float* scores = op.scores.floats(row);
  const int count = op.scores.width;
  int chosen[kMaxChosen];
  chosen[0] = 0;  // Or gcc warns, since it cannot see that there is always an expert.
  if (op.routing == Routing::kGiven) {
    Best(chosen, op.chosen, [=](int i) { return std::abs(scores[i]); }).offer(0, count);
    for (int i = 0; i < op.chosen; ++i) {
      const float share = scores[chosen[i]];
      choices[i] = {share == 0 ? kNone : chosen[i], 0, share};
    }
    return;
  }
  Best(chosen, op.chosen, [=](int i) { return scores[i]; }).offer(0, count);
  const auto weight = [&](int expert) { return std::exp(scores[expert] - scores[chosen[0]]); };
  const bool of_chosen = op.routing == Routing::kSoftmaxOfChosen;
  float total = 0;
  for (int i = 0; i < (of_chosen ? op.chosen : count); ++i)
    total += weight(of_chosen ? chosen[i] : i);
  for (int i = 0; i < op.chosen; ++i) choices[i] = {chosen[i], 0, weight(chosen[i]) / total};
}

}  // namespace cpu
