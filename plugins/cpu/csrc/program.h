#pragma once

#include <deque>
#include <map>
#include <variant>
#include <vector>

#include "adapters.h"
#include "arena.h"
#include "links.h"
#include "ops.h"
#include "pool.h"

namespace cpu {

using Op =
    std::variant<Embed, Input, Output, Linear, ScreenedLinear, Lora, HeadLinear, Route, Experts,
                 Norm, HeadNorm, Angles, Rope, Attention, EncoderAttention, CausalConv, Scan,
                 Elementwise, ScaleByPosition, ReplaceRows, Concat, Pick, PickGroups, Exchange>;

// The rows of logits that exist at once. Enough to hide the reading of the output matrix.
constexpr int kPickedRows = 48;

// A model's weights, buffers and instructions. `instructions.h` adds the last of these.
class Program {
 public:
  struct Buffer {
    View view;
    bool picked;
    int depth;
  };

  Program(const Kernels& kernels, int max_tokens) : kernels_(kernels), max_tokens_(max_tokens) {}

  void join(Links* links);
  int add_buffer(int width, Format format, bool picked, int depth);
  int add_vector(const float* values, int count);
  int add_matrix(int outputs, int inputs, const Coding& coding);
  int add_adapters(int slots, int inputs, bool gated, std::span<const AdaptedLayer> layers);
  void fill_vector(int id, std::span<const float> values);
  void pack(Pool& pool, int matrix, int first, std::span<const char> rows, Format format);
  void release_staging() { std::vector<char>().swap(staged_); }
  int64_t restore(Pool& pool, int matrix, uint64_t key, std::span<const char> data);
  void save(int file, std::span<const uint64_t> keys) const;
  // Makes room in every slot of recurrent state, and returns its offset.
  int64_t add_state(int64_t floats);
  void name_input(int index, int width);
  // Widens the rows of named outputs, if need be, to take these columns.
  void name_output(bool picked, int column, int width);
  void append(const Op& op, const View& out, bool picked);

  // These four check the id.
  const Buffer& buffer(int id) const;
  const float* vector(int id, int64_t count) const;
  const Matrix& matrix(int id) const;
  Adapters& adapters(int id);

  int64_t state_floats() const { return state_floats_; }
  std::span<const int> input_widths() const { return input_widths_; }
  int64_t output_width(bool picked) const { return output_widths_[picked]; }
  const Kernels& kernels() const { return kernels_; }
  Links* links() const { return links_; }  // Null for a lone rank.
  int max_tokens() const { return max_tokens_; }
  int64_t bytes() const {
    return arena_.allocated() + weights_.allocated() + slots_.allocated() + restored_;
  }
  // Run on every token, and on each slice of the rows that need logits.
  const std::vector<Op>& body() const { return body_; }
  const std::vector<Op>& head() const { return head_; }
  const View& logits() const { return logits_; }

 private:
  struct Vector {
    float* values;
    int count;
  };

  // Memory for the strips that were packed together. It is kept for their next values.
  char* room_for(int matrix, int first, int strips, int64_t bytes);

  const Kernels& kernels_;
  Links* links_ = nullptr;
  int max_tokens_;
  Arena arena_, weights_;  // Separate, so that matrices are contiguous in the order of use.
  Arena slots_;
  int64_t restored_ = 0;  // Bytes of weights that lie in the caller's memory.
  std::vector<Buffer> buffers_;
  std::vector<Vector> vectors_;
  std::vector<Matrix> matrices_;
  std::vector<std::vector<int64_t>> packed_;  // The sizes of each matrix's strips so far.
  std::map<std::tuple<int, int, int>, std::span<char>> rooms_;
  std::vector<char> staged_;  // Kept for the next `pack`, since new pages cost more than packing.
  std::deque<Adapters> adapters_;  // Instructions point to them.
  std::vector<Op> body_, head_;
  View logits_;
  int64_t state_floats_ = 0;
  std::vector<int> input_widths_;
  int output_widths_[2] = {};
};

}  // namespace cpu
