#include "experts.h"

#include <cmath>
#include <cstring>
#include <utility>

namespace cpu {
namespace {

// NaN beats every number, so it is chosen and reaches the output instead of going unnoticed.
bool beats(float a, float b) { return !(a <= b) && b == b; }

// Fills in a row's top-k experts, best first. They are distinct whatever the scores are.
void route(const Experts& op, const float* scores, Choice* choices) {
  const int count = op.scores.width, last = op.chosen - 1;
  for (int expert = 0; expert < count; ++expert) {
    if (expert > last && !beats(scores[expert], scores[choices[last].expert])) continue;
    int at = least(expert, last);
    for (; at > 0 && beats(scores[expert], scores[choices[at - 1].expert]); --at)
      choices[at] = choices[at - 1];
    choices[at].expert = expert;
  }
  const auto weight = [&](int expert) {
    return std::exp(scores[expert] - scores[choices[0].expert]);
  };
  float total = 0;
  for (int i = 0; i < (op.normalise ? op.chosen : count); ++i)
    total += weight(op.normalise ? choices[i].expert : i);
  for (int i = 0; i < op.chosen; ++i) choices[i].share = weight(choices[i].expert) / total;
}

// One expert's part of a matrix that holds them all.
Matrix part(Matrix all, int expert, int experts) {
  all.strips /= experts;
  all.outputs /= experts;
  all.bytes /= experts;
  all.strip += expert * all.strips;
  return all;
}

View from_row(View view, int row) {
  view.data = view.row(row);
  return view;
}

}  // namespace

void Mixture::reserve(const Experts& op, int max_rows, int threads) {
  choices_.resize(most<size_t>(choices_.size(), max_rows * op.chosen));
  rows_.resize(choices_.size());
  quantizer_.reserve(op.up, max_rows);
  quantizer_.reserve(op.down, max_rows * op.chosen);
  const int64_t bytes = least(max_rows, kLinearRows) * stride_for(op.up, op.x);
  if (bytes > gathered_bytes_) {
    gathered_bytes_ = bytes;
    gathered_.resize(threads);
    for (Gathered& own : gathered_) own.data = arena_.allocate(bytes);
  }
}

void Mixture::run(Pool& pool, const Experts& op, int rows, const Linear* next,
                  LinearScratch* scratch) {
  pool.for_each_row(rows, 8 * op.scores.width,
                    [&](int row) { route(op, op.scores.floats(row), &choices_[row * op.chosen]); });
  group(op, rows);
  const View x = quantizer_.inputs_for(pool, op.up, op.x, rows);

  const int experts = op.scores.width, strips = op.down.strips / experts;
  expect_strips(pool, op.down, blocks_.size() * strips,
                [&](int task) { return blocks_[task / strips].expert * strips + task % strips; });
  run_up(pool, op, x, scratch);
  const View inner = quantizer_.inputs_for(pool, op.down, op.inner, rows * op.chosen);
  if (next) expect_linear(pool, kernels_, *next, rows);
  run_down(pool, op, inner, scratch);

  pool.for_each_row(rows, op.out.width,
                    [&](int row) { kernels_.mix(op, row, &choices_[row * op.chosen]); });
}

Work Mixture::work(const Experts& op) const {
  Work total{.bits = op.up.coding.bits};
  for (const auto& [expert, choices] : blocks_) {
    for (const Matrix& matrix : {op.up, op.down}) {
      const Work own = work_of(part(matrix, expert, op.scores.width), choices.end - choices.begin);
      total.bytes += own.bytes, total.operations += own.operations;
    }
  }
  return total;
}

// A counting sort, which keeps each expert's rows in order.
void Mixture::group(const Experts& op, int rows) {
  const int count = rows * op.chosen, most_rows = least(block_rows(op.up), block_rows(op.down));
  places_.assign(op.scores.width, 0);
  for (int i = 0; i < count; ++i) ++places_[choices_[i].expert];
  blocks_.clear();
  for (int expert = 0, first = 0; expert < op.scores.width; ++expert) {
    const int64_t own = std::exchange(places_[expert], first), blocks = ceil_div(own, most_rows);
    const auto start = [&](int block) { return first + static_cast<int>(own * block / blocks); };
    for (int block = 0; block < blocks; ++block)
      blocks_.push_back({expert, {start(block), start(block + 1)}});
    first += own;
  }
  for (int i = 0; i < count; ++i) {
    choices_[i].place = places_[choices_[i].expert]++;
    rows_[choices_[i].place] = i / op.chosen;
  }
  for (Gathered& own : gathered_) own.block = nullptr;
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
  const int experts = op.scores.width, strips = op.up.strips / experts;
  pool.run(blocks_.size() * strips, [&](int task, int thread) {
    const Block& block = blocks_[task / strips];
    const auto [begin, end] = block.choices;
    const Linear product{.out = from_row(op.inner, begin),
                         .x = inputs_of(block, op.up, x, thread),
                         .matrix = part(op.up, block.expert, experts),
                         .activation = op.activation,
                         .gated = true,
                         .fetch = fetch()};
    const int strip = task % strips;
    kernels_.multiply(product, {0, end - begin}, {strip, strip + 1}, scratch[thread]);
  });
}

void Mixture::run_down(Pool& pool, const Experts& op, const View& inner, LinearScratch* scratch) {
  const int experts = op.scores.width, strips = op.down.strips / experts;
  pool.run(blocks_.size() * strips, [&](int task, int thread) {
    const Block& block = blocks_[task / strips];
    const Linear product{.out = op.results,
                         .x = inner,
                         .matrix = part(op.down, block.expert, experts),
                         .fetch = fetch()};
    const int strip = task % strips;
    kernels_.multiply(product, block.choices, {strip, strip + 1}, scratch[thread]);
  });
}

}  // namespace cpu
