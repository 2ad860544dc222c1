// Cuts a linear instruction into tasks: a block of rows times a strip of weights, or several.
#pragma once

#include "arena.h"
#include "lora.h"
#include "ops.h"
#include "pool.h"

namespace cpu {

// Quantises the activations for a quantised matrix, or balances them for a paired one, for one
// matmul at a time.
class Quantizer {
 public:
  explicit Quantizer(const Kernels& kernels) : kernels_(kernels) {}

  void reserve(const Matrix& matrix, const View& x, int64_t rows);
  int64_t scratch_bytes() const { return bytes_; }
  // `x` in the format that `matrix` multiplies. It is that already, or else float32.
  View inputs_for(Pool& pool, const Matrix& matrix, const View& x, int rows);

 private:
  bool is_ready(const Matrix& matrix, const View& x) const {
    return !matrix.prepares() && x.format == kernels_.operand;
  }

  const Kernels& kernels_;
  Arena arena_;
  char* data_ = nullptr;
  int64_t bytes_ = 0;
};

// For the rows that `inputs_for` returns: the bytes used in each, and the stride in bytes.
int64_t used_bytes(const Matrix& matrix, const View& x);
int64_t stride_for(const Matrix& matrix, const View& x);
// The most rows for a task to take.
int block_rows(const Matrix& matrix);

// There is a `scratch` for each thread. Any `terms` have shrunk the rows already.
void run_linear(Pool& pool, const Kernels& kernels, const Linear& op, int rows,
                LinearScratch* scratch, const LoraTerms* terms = nullptr);

// Tells each thread which weights to prefetch, for a job whose task reads `strip_of(task)`.
template <class StripOf>
void expect_strips(Pool& pool, const Matrix& matrix, int tasks, StripOf strip_of) {
  constexpr int64_t kExpectedBytes = 256 << 10;  // Well within a core's second-level cache.
  for (int thread = 0; thread < pool.threads(); ++thread) {
    const int first = pool.first_task(tasks, thread),
              count = pool.first_task(tasks, thread + 1) - first;
    pool.expect(thread, matrix.strip[strip_of(first)],
                least(count * strip_bytes(matrix), kExpectedBytes));
  }
}

void expect_linear(Pool& pool, const Kernels& kernels, const Linear& op, int rows);

}  // namespace cpu
