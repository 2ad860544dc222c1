// Checked instructions, and the table of kernels that each instruction set provides for them.
// A kernel does one task on one thread; how work is cut into tasks never changes a result.
#pragma once

#include "coding.h"

namespace cpu {

struct Embed {
  View out;
  Matrix table;
  bool by_position;
  int offset;
  bool partial;  // Whether a row outside the table is zeros, rather than an error.
};

// How weights are prefetched when there are few rows, so that the matmul is memory-bound.
enum class Fetch : uint8_t {
  kInOrder,
  kBypass,   // A lone row's quantised weights stay out of the caches.
  kBraided,  // See `kernels/fetch.h`.
};

// out = activation(x W + bias) + residual. When gated, the first half of each strip is activated
// and multiplied by the second, giving 32 outputs a strip.
struct Linear {
  View out, x, residual = {};
  Matrix matrix;
  const float* bias = nullptr;
  Activation activation = Activation::kIdentity;
  float amount = 0;
  bool gated = false;
  Fetch fetch = Fetch::kInOrder;
};

// out = residual + the sum, over the experts that a row chooses, of its share of their results.
struct Experts {
  View out, x, scores, residual;
  View inner, results;  // Each has a row for every choice.
  Matrix up, down;      // The experts end to end, each in whole strips. `up` is gated.
  int chosen;
  bool normalise;
  Activation activation;
};

// A row's use of an expert.
struct Choice {
  int expert;
  int place;  // Its row of `inner` and of `results`.
  float share;
};

// RMS norm, or layer norm if there is a bias; then plus the residual.
struct Norm {
  View out, x, residual;
  const float *weight, *bias;
  float epsilon;
};

// RMS norm of each head.
struct HeadNorm {
  View out, x;
  int head_size;
  const float* weight;
  float epsilon;
};

// The cosines, then the sines, of each token's position times each frequency, all times `scale`.
struct Angles {
  View out;
  const float* frequencies;
  float scale;
};

struct Rope {
  View out, x, angles;
  int head_size;
};

struct Attention {
  View out, q, k, v;
  View angles;                   // If present, q and k are rotated first.
  const float *q_norm, *k_norm;  // If present, the weights of an RMS norm of each head before that.
  float epsilon;
  int heads, kv_heads, head_size;
  int window;  // 0 for none.
  // A score is scale * q.k or, under a soft cap, scale * tanh(squash * q.k).
  float scale, squash;
  bool only_picked;  // Whether nothing reads the other rows.
  bool byte_cache;
  int64_t cache_offset;

  ALWAYS_INLINE int page_bytes(Format weights) const {
    return byte_cache ? BytePage(head_size).bytes() : PageLayout(head_size, weights).bytes();
  }
};

// out = activation(a), then plus or times b if there is one. Also converts formats.
struct Elementwise {
  View out, a, b;
  Activation activation;
  float amount;
  bool multiply;
};

struct Pick {
  View out, x;
};

struct Range {
  int begin, end;
};

// A linear task takes up to this many rows and one strip, or fewer and a *band* of strips. It goes
// through them a *run* of lines at a time.
constexpr int kLinearRows = 528, kBandRows = 256, kBandStrips = 8;
constexpr int kTaskSums = most(kLinearRows, (kBandRows * kBandStrips)) * kStrip;
constexpr int kRunSlabs = 6, kRunLines = kRunSlabs * kSlabLines;

struct LinearScratch {
  char expanded[kRunLines * Matrix::kStep];
  char widened[2 * kSlabLines * Matrix::kStep];  // Fits the first-level cache.
  float scales[kRunSlabs][kSlabInputs / kSmallestGroup * kStrip];
  float minimums[kRunSlabs][kSlabInputs / kSmallestGroup * kStrip];
  float sums[kTaskSums];
};

// Attention runs over *spans* of positions that start at multiples of kSpan. Each span gives a
// partial result that depends on nothing else, and partials merge in order, so threads can share
// a long context without changing a bit.
constexpr int kSpan = 512;
constexpr int kMaxTileRows = 6;
constexpr int kMaxHeadSize = 1024;

// A partial: the weighted sum of values, 16 lanes of the weights' sum, and the largest score.
ALWAYS_INLINE constexpr int partial_floats(int head_size) {
  return round_up(head_size, kPanel) + 2 * kPanel;
}

// Where one layer's pages are, and its queries as [KV head][token][head of the group].
struct AttentionMemory {
  char* cache;
  int64_t block_bytes;
  int pages_per_block;
  char* queries;
  int tokens;
};

// Consecutive tokens of one sequence.
struct Tokens {
  const int32_t* blocks;
  int row, position, count;
};

// Sampling works on rows padded with -inf to a multiple of kChunk: `core.plugin.DRAW_CHUNK`.
constexpr int kChunk = 256;

// For quantised matrices. `linear` takes rows from `quantize`, and all outputs are float32.
struct IntegerKernels {
  int64_t (*pack)(const Matrix&, const char* rows, Format, char* strip);
  void (*embed)(const Embed&, int row, int index);
  int (*input_bytes)(const Coding&, int width);
  void (*quantize)(const Coding&, const float* x, int width, char* out);
  void (*linear)(const Linear&, Range rows, Range strips, LinearScratch&);
  double (*multiply_only)(int bits, int64_t turns);
  bool takes_bands = false;  // As in `Kernels`, for rotated weights.
};

struct Kernels {
  Format weights;  // Also the KV cache's format.
  Format operand;

  // Packs kStrip rows into a strip, and returns its size.
  int64_t (*pack)(const Matrix&, const char* rows, Format, char* strip);
  void (*embed)(const Embed&, int row, int index);
  void (*linear)(const Linear&, Range rows, Range strips, LinearScratch&);
  void (*mix)(const Experts&, int row, const Choice*);
  void (*norm)(const Norm&, int row);
  void (*head_norm)(const HeadNorm&, int row);
  void (*rope)(const Rope&, int row);
  void (*elementwise)(const Elementwise&, int row, int source_row);

  // Two positions that share a line must not be stored by different threads.
  void (*store)(const Attention&, const AttentionMemory&, const Tokens&);
  // Merges `spans` into a partial for each token and head of the group. `room` is scratch: first
  // `attention_bytes` for the kernel, then space to dequantise an int8 KV cache.
  void (*attend)(const Attention&, const AttentionMemory&, const Tokens&, int kv_head, Range spans,
                 float* partials, char* room);
  // Merges `count` sets of partials, `stride` floats apart, and writes the output.
  void (*finish)(const Attention&, const Tokens&, int kv_head, float* partials, int count,
                 int64_t stride);

  // Copies and pads a row, turning NaN into -inf. Returns its maximum.
  float (*load_logits)(const float* logits, int count, float* padded);
  // weights = exp((logits - maximum) * scale).
  void (*weigh)(const float* logits, int padded, float maximum, float scale, float* weights);
  // For each chunk, the sum of the weights that are at least `floor`.
  void (*sum_chunks)(const float* weights, int padded, float floor, float* sums);
  // The first index from `begin` on whose value is at least `floor`; `padded` if there is none.
  int (*find)(const float* values, int begin, int padded, float floor);
  // Like `find`, among the values under `ceiling`.
  int (*find_between)(const float* values, int begin, int padded, float floor, float ceiling);
  int (*count_above)(const float* values, int padded, float floor);

  // For measuring peak rates. `multiply_only` returns the number of operations that it did.
  uint32_t (*read_only)(const char* data, int64_t bytes, int streams);
  double (*multiply_only)(int64_t turns);

  bool takes_bands = false;  // Whether `linear` reads its inputs once for a whole band.
  size_t (*attention_bytes)(int head_size);

  // Filled in by `kernels_for`.
  const IntegerKernels* integers = nullptr;
  Fetch fetch = Fetch::kInOrder;  // The best that is known for the processor.

  ALWAYS_INLINE void multiply(const Linear& op, Range rows, Range strips,
                              LinearScratch& own) const {
    (op.matrix.quantized() ? integers->linear : linear)(op, rows, strips, own);
  }
};

}  // namespace cpu
