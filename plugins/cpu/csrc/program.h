#pragma once

#include <variant>
#include <vector>

#include "arena.h"
#include "links.h"
#include "ops.h"
#include "pool.h"

namespace cpu {

using Op = std::variant<Embed, Linear, Experts, Norm, HeadNorm, Angles, Rope, Attention,
                        Elementwise, Pick, Exchange>;

// The rows of logits that exist at once. Enough to hide the reading of the output matrix.
constexpr int kPickedRows = 48;

// A model's weights, buffers and instructions. Whatever it accepts is safe to run.
class Program {
 public:
  Program(const Kernels& kernels, int max_tokens) : kernels_(kernels), max_tokens_(max_tokens) {}

  void join(Links* links);
  int add_buffer(int width, Format format, bool picked, int depth);
  int add_vector(const float* values, int count);
  int add_matrix(int outputs, int inputs, const Coding& coding);
  void pack(Pool& pool, int matrix, const char* rows, int64_t size, Format format);
  int64_t restore(Pool& pool, int matrix, uint64_t key, std::span<const char> data);
  void save(int file, std::span<const uint64_t> keys) const;
  void emit(const Instruction& instruction);

  const Kernels& kernels() const { return kernels_; }
  Links* links() const { return links_; }  // Null for a lone rank.
  int max_tokens() const { return max_tokens_; }
  int64_t bytes() const { return arena_.allocated() + weights_.allocated() + restored_; }
  // Run on every token, and on each slice of the rows that need logits.
  const std::vector<Op>& body() const { return body_; }
  const std::vector<Op>& head() const { return head_; }
  const View& logits() const { return logits_; }

 private:
  struct Buffer {
    View view;
    bool picked;
    int depth;
  };
  struct Vector {
    const float* values;
    int count;
  };

  const Matrix& matrix(int id) const;
  Format operand_of(const Matrix& matrix) const;
  View view(const Columns& columns, bool picked, int depth = 1) const;
  View input(const Columns& columns, bool picked, int width, Format format = Format::kF32,
             int depth = 1) const;
  View optional_input(const Columns& columns, bool picked, int width) const;
  const float* vector(int id, int count) const;
  Op resolve(const Instruction& instruction, const View& out, bool picked) const;
  Linear resolve_linear(const Instruction& instruction, const View& out, bool picked) const;
  Experts resolve_experts(const Instruction& instruction, const View& out, bool picked) const;
  Attention resolve_attention(const Instruction& instruction, const View& out) const;
  Exchange resolve_exchange(const Instruction& instruction, const View& out, bool picked) const;

  const Kernels& kernels_;
  Links* links_ = nullptr;
  int max_tokens_;
  Arena arena_, weights_;  // Separate, so that matrices are contiguous in the order of use.
  int64_t restored_ = 0;   // Bytes of weights that lie in the caller's memory.
  std::vector<Buffer> buffers_;
  std::vector<Vector> vectors_;
  std::vector<Matrix> matrices_;
  std::vector<std::vector<int64_t>> packed_;  // The sizes of each matrix's strips so far.
  std::vector<Op> body_, head_;
  View logits_;
};

}  // namespace cpu
