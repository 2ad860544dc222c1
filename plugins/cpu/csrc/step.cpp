#include "step.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace cpu {
namespace {

constexpr int64_t kMaxPosition = 1 << 30;
constexpr int32_t kSpareSlot = 0;

template <class Byte>
std::span<Byte> take(Byte*& buffer, int64_t size) {
  require(size >= 0 && (buffer || !size), "an array is missing");
  buffer += size;
  return {buffer - size, buffer};
}

template <class T, class Byte>
std::span<T> as(std::span<Byte> bytes) {
  require(
      bytes.size() % sizeof(T) == 0 && reinterpret_cast<uintptr_t>(bytes.data()) % alignof(T) == 0,
      "an array has the wrong type");
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

bool all_below(std::span<const int32_t> values, int64_t stop) {
  return std::ranges::all_of(values, [=](int32_t value) { return value >= 0 && value < stop; });
}

}  // namespace

Step::Step(const Sizes& sizes, const char* plan, char* result)
    : tokens(take(plan, sizes.tokens)),
      starts(take(plan, sizes.starts)),
      cached(take(plan, sizes.cached)),
      block_table(take(plan, sizes.block_table)),
      rows(take(plan, sizes.rows)),
      draws(take(plan, sizes.draws)),
      history(take(plan, sizes.history)),
      biases(take(plan, sizes.biases)),
      masks(take(plan, sizes.masks)),
      noise(take(plan, sizes.noise)),
      window_tables(take(plan, sizes.window_tables)),
      state_slots(take(plan, sizes.state_slots)),
      given_inputs(take(plan, sizes.given_inputs)),
      inputs(take(plan, sizes.inputs)),
      chosen(take(result, sizes.chosen)),
      logprobs(take(result, sizes.logprobs)),
      ranks(take(result, sizes.ranks)),
      top_tokens(take(result, sizes.top_tokens)),
      top_logprobs(take(result, sizes.top_logprobs)),
      logits(take(result, sizes.logits)),
      outputs(take(result, sizes.outputs)) {}

void Batch::read(const Step& step, const BatchLimits& limits) {
  tokens = as<const int32_t>(step.tokens);
  rows = as<const int32_t>(step.rows);
  const auto starts = as<const int32_t>(step.starts), cached = as<const int32_t>(step.cached);
  const auto table = as<const int32_t>(step.block_table);
  require(!tokens.empty() && std::ssize(tokens) <= limits.tokens, "too many tokens, or none");
  require(!cached.empty() && starts.size() == cached.size() + 1 && starts.front() == 0 &&
              starts.back() == std::ssize(tokens) && std::ranges::is_sorted(starts),
          "the sequences do not cover the tokens");
  require(table.size() % cached.size() == 0 && all_below(table, limits.blocks[0]),
          "the block table is out of range");
  require(all_below(rows, tokens.size()), "a row is out of range");

  const int64_t width = table.size() / cached.size();
  positions.clear();
  sequences.clear();
  for (size_t s = 0; s < cached.size(); ++s) {
    const int count = starts[s + 1] - starts[s];
    require(cached[s] >= 0 &&
                int64_t{cached[s]} + count <= std::min(width * limits.block_size, kMaxPosition),
            "a sequence is longer than its blocks");
    for (int i = 0; i < count; ++i) positions.push_back(cached[s] + i);
    if (count) sequences.push_back({table.data() + s * width, starts[s], cached[s], count});
  }
  read_window_tables(step, limits);
  if (limits.state_slots) read_slots(step, limits);
  read_named(step, limits);
}

void Batch::read_window_tables(const Step& step, const BatchLimits& limits) {
  const auto first = as<const int32_t>(step.block_table);
  const auto others = as<const int32_t>(step.window_tables);
  require(others.size() == first.size() * (limits.blocks.size() - 1),
          "a window's table does not have the shape of the block table");
  table_offsets.assign(1, 0);
  for (size_t i = 1; i < limits.blocks.size(); ++i) {
    const auto own = others.subspan((i - 1) * first.size(), first.size());
    require(all_below(own, limits.blocks[i]), "a window's table is out of range");
    table_offsets.push_back(own.data() - first.data());
  }
}

void Batch::read_slots(const Step& step, const BatchLimits& limits) {
  const auto given = as<const int32_t>(step.state_slots), starts = as<const int32_t>(step.starts);
  if (given.empty()) {  // A warm-up, which has only the spare block.
    require(all_below(as<const int32_t>(step.block_table), 1),
            "a recurrent model's batch has no state slots");
    return slots.assign(sequences.size(), {kSpareSlot, kSpareSlot});
  }
  require(given.size() == 2 * (starts.size() - 1) && all_below(given, limits.state_slots),
          "a state slot is out of range");
  slots.clear();
  written_.clear();
  for (size_t s = 0; s + 1 < starts.size(); ++s) {
    if (starts[s] == starts[s + 1]) continue;
    slots.push_back({given[2 * s], given[2 * s + 1]});
    if (slots.back().write != kSpareSlot) written_.push_back(slots.back().write);
  }
  // Sequences run at the same time, so the result would depend on the threads.
  std::ranges::sort(written_);
  bool shared = std::ranges::adjacent_find(written_) != written_.end();
  for (size_t s = 0; s < slots.size(); ++s) {
    const auto [read, write] = slots[s];
    shared |= sequences[s].position && read != write && std::ranges::binary_search(written_, read);
  }
  require(!shared, "a sequence writes a state slot that another uses in the same step");
}

void Batch::read_named(const Step& step, const BatchLimits& limits) {
  const auto given = as<const int32_t>(step.given_inputs);
  require(all_below(given, limits.input_widths.size()), "there is no such input");
  auto values = as<const float>(step.inputs);
  inputs.assign(limits.input_widths.size(), nullptr);
  for (const int index : given) {
    const size_t count = tokens.size() * limits.input_widths[index];
    require(count <= values.size(), "an input has the wrong size");
    inputs[index] = values.data();
    values = values.subspan(count);
  }
  require(values.empty(), "an input has the wrong size");
  const auto all = as<float>(step.outputs);
  const size_t unpicked = tokens.size() * limits.output_width;
  require(all.size() == unpicked + rows.size() * limits.picked_output_width,
          "a result has the wrong size");
  outputs = all.first(unpicked), picked_outputs = all.subspan(unpicked);
}

void Sampling::read(const Step& step, int rows, int vocabulary_size) {
  vocabulary = vocabulary_size;
  history = as<const int32_t>(step.history);
  biases = as<const Bias>(step.biases);
  masks = as<const uint32_t>(step.masks);
  chosen = as<int32_t>(step.chosen);
  ranks = as<int32_t>(step.ranks);
  top_tokens = as<int32_t>(step.top_tokens);
  logprobs = as<float>(step.logprobs);
  top_logprobs = as<float>(step.top_logprobs);
  logits = as<float>(step.logits);
  require(std::ssize(chosen) == rows && ranks.size() == logprobs.size() &&
              (ranks.empty() || std::ssize(ranks) == rows) &&
              top_tokens.size() == top_logprobs.size() &&
              (logits.empty() || std::ssize(logits) == int64_t{rows} * vocabulary),
          "a result has the wrong size");
  require(all_below(history, vocabulary), "a token of the history is out of range");
  for (const Bias& bias : biases) {
    require(bias.token >= 0 && bias.token < vocabulary, "a biased token is out of range");
  }

  draws.resize(rows);
  noise.assign(rows, nullptr);
  if (!rows) return;
  top = top_tokens.size() / rows;
  const int64_t stride = step.draws.size() / rows;
  require(stride >= int64_t{sizeof(Draw)} && stride * rows == std::ssize(step.draws),
          "there must be a draw for each row");
  auto unused = as<const float>(step.noise);
  const size_t needed = ceil_div(vocabulary, kChunk) + kChunk;
  for (int row = 0; row < rows; ++row) {
    Draw& draw = draws[row];
    std::memcpy(&draw, step.draws.data() + row * stride, sizeof(Draw));
    check(draw);
    if (draw.temperature == 0 || step.noise.empty()) continue;
    require(unused.size() >= needed, "too little noise");
    noise[row] = unused.data();
    unused = unused.subspan(needed);
  }
}

void Sampling::check(const Draw& draw) const {
  require(draw.token >= kNone && draw.token < vocabulary, "a token to score is out of range");
  require(draw.logprobs < 0 || (!ranks.empty() && draw.logprobs <= std::min(top, vocabulary)),
          "there is no room for the logprobs");
  require(draw.temperature >= 0 && draw.top_k >= 0 && draw.top_p > 0 && draw.min_p <= 1 &&
              draw.repetition_penalty > 0,
          "a sampling setting is out of range");
  require(0 <= draw.history_start && draw.history_start <= draw.output_start &&
              draw.output_start <= draw.history_stop && draw.history_stop <= std::ssize(history),
          "a draw's history is out of range");
  require(0 <= draw.bias_start && draw.bias_start <= draw.bias_stop &&
              draw.bias_stop <= std::ssize(biases),
          "a draw's biases are out of range");
  require(draw.mask < std::ssize(masks) / mask_words(), "a draw's mask is out of range");
}

}  // namespace cpu
