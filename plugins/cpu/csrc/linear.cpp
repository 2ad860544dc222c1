#include "linear.h"

namespace cpu {
namespace {

// Rows enough that reading and expanding the weights once more costs little.
constexpr int kWorthABlock = 120;

constexpr int kTasksPerThread = 4;
constexpr int kQuantizedRows = 16;  // The most that a kernel rounds side by side.

// Every strip rereads a block's quantised inputs, so they must fit in the L2 cache.
constexpr int kBlockBytes = 640 << 10, kFewestBlockRows = 48;

int64_t quantized_stride(const Matrix& matrix) {
  return odd_lines(matrix.input_bytes) * (matrix.coding.split ? 2 : 1);
}

// A block's inputs stay in the second-level cache of a processor with AMX up to about this size.
// Strips then go singly, so that weights are read in the order in which they lie.
constexpr int kBandlessBytes = 1100 << 10;

// A task is a block of rows times a band of strips.
struct TaskGrid {
  int blocks, bands;
};

TaskGrid task_grid(const Pool& pool, const Kernels& kernels, const Linear& op, int rows) {
  const Matrix& matrix = op.matrix;
  const bool banded = matrix.integer() ? kernels.integers->takes_bands && matrix.coding.rotated
                                       : kernels.takes_bands && !matrix.quantized();
  // Threads that split the rows keep their activations to themselves, and always split evenly.
  const int splits = std::clamp(rows / kWorthABlock, 1, pool.threads());
  const int blocks = round_up(ceil_div(rows, banded ? kBandRows : block_rows(matrix)), splits);
  if (!banded || ceil_div(rows, blocks) * stride_for(matrix, op.x) <= kBandlessBytes)
    return {blocks, matrix.strips};
  const int enough = ceil_div(kTasksPerThread * pool.threads(), blocks);
  return {blocks, std::clamp(enough, ceil_div(matrix.strips, kBandStrips), matrix.strips)};
}

// The `index`th of `parts` near-equal parts of `total`.
Range part(int64_t total, int index, int parts) {
  return {static_cast<int>(total * index / parts), static_cast<int>(total * (index + 1) / parts)};
}

}  // namespace

void Quantizer::reserve(const Matrix& matrix, const View& x, int64_t rows) {
  if (is_ready(matrix, x) || rows * stride_for(matrix, x) <= bytes_) return;
  bytes_ = rows * stride_for(matrix, x);
  data_ = arena_.allocate(bytes_);
}

View Quantizer::inputs_for(Pool& pool, const Matrix& matrix, const View& x, int rows) {
  if (is_ready(matrix, x)) return x;
  const View out{data_, stride_for(matrix, x), x.width, kernels_.operand};
  if (matrix.integer()) {
    const int tasks =
        most(ceil_div(rows, kQuantizedRows), least(pool.tasks_for(rows, x.width), pool.threads()));
    pool.run(tasks, [&](int task, int) {
      kernels_.integers->quantize({out, x, matrix.coding, matrix.factors}, part(rows, task, tasks));
    });
    return out;
  }
  pool.for_each_row(rows, x.width, [&](int row) {
    if (matrix.coding.paired) {
      kernels_.balance(x.floats(row), x.width, out.row(row));
    } else {
      kernels_.elementwise({out, x, {}, Activation::kIdentity, 0, false}, row, row);
    }
  });
  return out;
}

int64_t used_bytes(const Matrix& matrix, const View& x) {
  return matrix.integer() ? quantized_stride(matrix)
                          : round_up(x.width, kPanel) * size_of(x.format);
}

int64_t stride_for(const Matrix& matrix, const View& x) {
  return matrix.prepares() ? quantized_stride(matrix) : x.stride;
}

int block_rows(const Matrix& matrix) {
  if (!matrix.integer()) return kLinearRows;
  return std::clamp<int>(kBlockBytes / quantized_stride(matrix), kFewestBlockRows, kLinearRows);
}

void run_linear(Pool& pool, const Kernels& kernels, const Linear& op, int rows,
                LinearScratch* scratch, const LoraTerms* terms) {
  const TaskGrid tasks = task_grid(pool, kernels, op, rows);
  pool.run(tasks.blocks * tasks.bands, [&](int task, int thread) {
    const Range block = part(rows, task / tasks.bands, tasks.blocks);
    const Range band = part(op.matrix.strips, task % tasks.bands, tasks.bands);
    if (terms) return terms->multiply(op, block, band, scratch[thread]);
    kernels.multiply(op, block, band, scratch[thread]);
  });
}

void expect_linear(Pool& pool, const Kernels& kernels, const Linear& op, int rows) {
  const TaskGrid tasks = task_grid(pool, kernels, op, rows);
  expect_strips(pool, op.matrix, tasks.blocks * tasks.bands, [&](int task) {
    return part(op.matrix.strips, task % tasks.bands, tasks.bands).begin;
  });
}

}  // namespace cpu
