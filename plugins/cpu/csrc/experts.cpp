#include "experts.h"

#include <cstring>
#include <utility>

#include "routing.h"

namespace cpu {
namespace {

View from_row(View view, int row) {
  view.data = view.row(row);
  return view;
}

const float* bias_of(const float* all, int expert, int strips) {
  return all ? all + int64_t{expert} * strips * kStrip : nullptr;
}

// Drops a row's choices of experts that the matrices lack, and numbers the others by their places.
void keep_held(const Experts& op, Choice* choices) {
  Choice* kept = choices;
  for (const Choice* own = choices; own < choices + op.chosen && own->expert != kNone; ++own) {
    const int place = op.places[own->expert];
    if (place != kNone) *kept++ = {place, 0, own->share};
  }
  for (; kept < choices + op.chosen; ++kept) kept->expert = kNone;
}

}  // namespace

void Mixture::reserve(const Experts& op, int max_rows, int threads) {
  choices_.resize(most<size_t>(choices_.size(), max_rows * op.chosen));
  rows_.resize(choices_.size());
  shares_.resize(choices_.size());
  quantizer_.reserve(op.up, op.x, max_rows);
  quantizer_.reserve(op.down, op.inner, max_rows * op.chosen);
  const int64_t bytes = least(max_rows, kLinearRows) * stride_for(op.up, op.x);
  if (bytes > gathered_bytes_) {
    gathered_bytes_ = bytes;
    gathered_.resize(threads);
    for (Gathered& own : gathered_) own.data = arena_.allocate(bytes);
  }
}

void Mixture::run(Pool& pool, const Experts& op, int rows, const Linear* next,
                  LinearScratch* scratch) {
  pool.for_each_row(rows, 8 * op.scores.width, [&](int row) {
    choose(op, row, &choices_[row * op.chosen]);
    if (op.places) keep_held(op, &choices_[row * op.chosen]);
  });
  const int choices = group(op, rows);
  const View x = quantizer_.inputs_for(pool, op.up, op.x, rows);

  const int experts = op.held, strips = op.down.strips / experts;
  if (choices) {
    expect_strips(pool, op.down, blocks_.size() * strips,
                  [&](int task) { return blocks_[task / strips].expert * strips + task % strips; });
  }
  run_up(pool, op, x, scratch);
  const View inner = quantizer_.inputs_for(pool, op.down, op.inner, choices);
  if (next) expect_linear(pool, kernels_, *next, rows);
  run_down(pool, op, inner, scratch);

  pool.for_each_row(rows, op.out.width,
                    [&](int row) { kernels_.mix(op, row, &choices_[row * op.chosen]); });
}

Work Mixture::work(const Experts& op) const {
  Work total{.bits = work_of(op.up, 0).bits};
  for (const auto& [expert, choices] : blocks_) {
    for (const Matrix& matrix : {op.up, op.down}) {
      const Work own = work_of(matrix.part(expert, op.held), choices.end - choices.begin);
      total.bytes += own.bytes, total.operations += own.operations;
    }
  }
  return total;
}

// A counting sort, which keeps each expert's rows in order. Returns the number of choices.
int Mixture::group(const Experts& op, int rows) {
  const int count = rows * op.chosen, most_rows = least(block_rows(op.up), block_rows(op.down));
  places_.assign(op.held, 0);
  for (int i = 0; i < count; ++i) {
    if (choices_[i].expert != kNone) ++places_[choices_[i].expert];
  }
  blocks_.clear();
  for (int expert = 0, first = 0; expert < op.held; ++expert) {
    const int64_t own = std::exchange(places_[expert], first), blocks = ceil_div(own, most_rows);
    const auto start = [&](int block) { return first + static_cast<int>(own * block / blocks); };
    for (int block = 0; block < blocks; ++block)
      blocks_.push_back({expert, {start(block), start(block + 1)}});
    first += own;
  }
  for (int i = 0; i < count; ++i) {
    auto& [expert, place, share] = choices_[i];
    if (expert == kNone) continue;
    place = places_[expert]++;
    rows_[place] = i / op.chosen;
    if (op.weighs_input) shares_[place] = std::exchange(share, 1);
  }
  for (Gathered& own : gathered_) own.block = nullptr;
  return places_.back();
}

// Each thread copies for itself, once for all the strips that it takes, so none waits for another.
View Mixture::inputs_of(const Block& block, const Matrix& matrix, const View& x, int thread) {
  const auto [begin, end] = block.choices;
  if (rows_[end - 1] - rows_[begin] == end - 1 - begin) return from_row(x, rows_[begin]);
  View copy = x;
  copy.data = gathered_[thread].data;
  if (std::exchange(gathered_[thread].block, &block) != &block) {
    const int64_t bytes = used_bytes(matrix, x);
    for (int i = begin; i < end; ++i) std::memcpy(copy.row(i - begin), x.row(rows_[i]), bytes);
  }
  return copy;
}

void Mixture::run_up(Pool& pool, const Experts& op, const View& x, LinearScratch* scratch) {
  const int experts = op.held, strips = op.up.strips / experts;
  pool.run(blocks_.size() * strips, [&](int task, int thread) {
    const Block& block = blocks_[task / strips];
    const auto [begin, end] = block.choices;
    const Linear product{.out = from_row(op.inner, begin),
                         .x = inputs_of(block, op.up, x, thread),
                         .matrix = op.up.part(block.expert, experts),
                         .bias = bias_of(op.up_bias, block.expert, strips),
                         .activation = op.activation,
                         .amount = op.amount,
                         .limit = op.limit,
                         .row_scales = op.weighs_input ? &shares_[begin] : nullptr,
                         .gated = op.gated,
                         .fetch = kept(kernels_.fetch)};
    const int strip = task % strips;
    kernels_.multiply(product, {0, end - begin}, {strip, strip + 1}, scratch[thread]);
  });
}

void Mixture::run_down(Pool& pool, const Experts& op, const View& inner, LinearScratch* scratch) {
  const int experts = op.held, strips = op.down.strips / experts;
  pool.run(blocks_.size() * strips, [&](int task, int thread) {
    const Block& block = blocks_[task / strips];
    const Linear product{.out = op.results,
                         .x = inner,
                         .matrix = op.down.part(block.expert, experts),
                         .bias = bias_of(op.down_bias, block.expert, strips),
                         .fetch = kept(kernels_.fetch)};
    const int strip = task % strips;
    kernels_.multiply(product, block.choices, {strip, strip + 1}, scratch[thread]);
  });
}

}  // namespace cpu
