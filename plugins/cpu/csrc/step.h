// A step's arrays, checked against each other and against the engine's limits.
#pragma once

#include <span>
#include <vector>

#include "ops.h"

namespace cpu {

struct Step {
  std::span<const char> tokens, starts, cached, block_table, rows, draws, history, biases, masks,
      noise, window_tables, state_slots, given_inputs, inputs;
  std::span<char> chosen, logprobs, ranks, top_tokens, top_logprobs, logits, outputs;

  Step(const Sizes& sizes, const char* plan, char* result);
};

struct BatchLimits {
  int tokens, block_size;
  std::span<const int> blocks;  // For each table.
  int state_slots;              // 0 if the program keeps no state.
  std::span<const int> input_widths;
  int64_t output_width, picked_output_width;
};

struct Batch {
  struct Slots {
    int32_t read, write;
  };

  std::span<const int32_t> tokens, rows;
  std::vector<int32_t> positions;
  std::vector<Tokens> sequences;       // Those that have tokens.
  std::vector<Slots> slots;            // For each of them, if the program keeps state.
  std::vector<int64_t> table_offsets;  // From the first table to each.
  std::vector<const float*> inputs;    // Null for one that the step lacks.
  std::span<float> outputs, picked_outputs;

  void read(const Step& step, const BatchLimits& limits);

 private:
  void read_window_tables(const Step& step, const BatchLimits& limits);
  void read_slots(const Step& step, const BatchLimits& limits);
  void read_named(const Step& step, const BatchLimits& limits);

  std::vector<int32_t> written_;  // The slots that the step writes, in order.
};

struct Sampling {
  int vocabulary = 0, top = 0;
  std::vector<Draw> draws;
  std::vector<const float*> noise;  // For each draw; null unless the plan brings its own.
  std::span<const int32_t> history;
  std::span<const Bias> biases;
  std::span<const uint32_t> masks;
  std::span<int32_t> chosen, ranks, top_tokens;
  std::span<float> logprobs, top_logprobs, logits;

  int mask_words() const { return ceil_div(vocabulary, 32); }
  void read(const Step& step, int rows, int vocabulary);

 private:
  void check(const Draw& draw) const;
};

}  // namespace cpu
