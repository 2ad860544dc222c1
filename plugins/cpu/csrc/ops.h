// Checked instructions, and the table of kernels that each instruction set provides for them.
// A kernel does one task on one thread; how work is cut into tasks never changes a result.
#pragma once

#include "coding.h"

namespace cpu {

class Adapters;
struct LowRankKernels;

struct Range {
  int begin, end;
};

struct Embed {
  View out;
  Matrix table;
  bool by_position;
  int offset;
  bool partial;  // Whether a row outside the table is zeros, rather than an error.
};

// Copies one of the step's named inputs, or writes zeros if the step lacks it.
struct Input {
  View out;
  int index;
};
// Copies to the step's named outputs, in whose rows this one starts at `column`.
struct Output {
  View x;
  int column;
};

// How weights are prefetched when there are few rows, so that the matmul is memory-bound.
enum class Fetch : uint8_t {
  kInOrder,  // Into the second-level cache.
  kNear,     // Into the first.
  kBypass,   // The same, but a lone row's quantised weights then leave the caches.
  kBraided,  // See `kernels/fetch.h`.
};

// For weights that may be read again soon.
ALWAYS_INLINE constexpr Fetch kept(Fetch fetch) {
  return fetch == Fetch::kBypass ? Fetch::kNear : fetch;
}

// Terms that join the sums of one task of a product (`lora.h`).
class Addend {
 public:
  // `sums` has a strip for each of the rows.
  virtual void add(Range rows, int strip, float* sums) = 0;
  // A chance to prefetch, before each output takes so many more products over all rows.
  virtual void warm(int products) = 0;
};

// out = activation(x W + bias) + residual. When gated, the first half of each strip is activated
// and multiplied by the second, giving 32 outputs a strip.
struct Linear {
  View out, x, residual = {};
  Matrix matrix;
  const float* bias = nullptr;
  Activation activation = Activation::kIdentity;
  float amount = 0;
  float limit = 0;                    // For kClampedSwiglu, whose `amount` is its alpha.
  const float* row_scales = nullptr;  // If present, they multiply each row's x W.
  bool gated = false;
  Fetch fetch = Fetch::kInOrder;
  // If present, x W also gets the term of the adapter in each row's slot, by way of `addend`.
  const Adapters* adapters = nullptr;
  View slots = {};
  Addend* addend = nullptr;
};

// `core.plugin.Lora`, where `y` is not the product of a linear layer that could take it in.
struct Lora {
  View out, y, x, slots;
  const Adapters* adapters;
};

// The logits, of which a draw may need only a few to be exact (`screen.h`).
struct ScreenedLinear {
  Linear exact, bounds;
};

// Each head of `x` times its own part of the matrix, which has them end to end in whole strips.
struct HeadLinear {
  View out, x;
  Matrix matrix;
  int heads;
};

constexpr int kMaxChosen = 1024, kMaxRoutedExperts = 4096;

// `core.plugin.Route`.
struct Route {
  View out, logits;
  const float* bias;
  bool sigmoid, normalise;
  int chosen, groups, chosen_groups, group_top;
  float scale;
};

// How a row's scores become its experts' shares. kGiven means that they are the shares already.
enum class Routing : uint8_t { kGiven, kSoftmax, kSoftmaxOfChosen };

// out = residual + the sum, over the experts that a row chooses, of its share of their results.
struct Experts {
  View out, x, scores, residual;
  View inner, results;  // Each has a row for every choice.
  Matrix up, down;      // The experts end to end, each in whole strips.
  // If present, each expert's place among the `held` that the matrices have, or kNone if another
  // instruction has it.
  const float* places;
  int held;
  const float *up_bias = nullptr, *down_bias = nullptr;
  int chosen;
  Routing routing = Routing::kGiven;
  bool gated;                 // As for `Linear`, and so are the activation and its parameters.
  bool weighs_input = false;  // Whether a share multiplies an expert's input instead.
  Activation activation;
  float amount = 0, limit = 0;
};

// A row's use of an expert.
struct Choice {
  int expert;  // Or kNone, as are all that follow in its row.
  int place;   // Its row of `inner` and of `results`.
  float share;
};

// RMS norm, or layer norm if there is a bias; then plus the residual.
struct Norm {
  View out, x, residual;
  const float *weight, *bias;
  float epsilon;
};

// RMS norm of each head; then times the gate.
struct HeadNorm {
  View out, x, gate;
  int head_size;
  const float* weight;
  float epsilon;
};

// The cosines, then the sines, of each token's angles, all times `scale`. An angle is the position
// times a frequency, plus each coordinate times that axis's frequency. Either part may be absent.
struct Angles {
  View out, coordinates;
  const float *frequencies, *axial_frequencies;
  float scale;
};

struct Rope {
  View out, x, angles;
  int head_size;
};

// Latent attention is attention on one KV head, whose key is `k` and then `k_rope`, and whose value
// is `k`. Its `kv_heads` only divide the queries among tasks, and all read the same pages.
struct Attention {
  View out, q;
  View k = {}, v = {};  // Absent if an earlier layer has stored them.
  View q_rope = {}, k_rope = {};
  View ahead = {};   // If present, how many later positions of the step each row also sees.
  View angles = {};  // If present, q and k are rotated first.
  // If present, the weights of an RMS norm of each head before that.
  const float *q_norm = nullptr, *k_norm = nullptr;
  float epsilon = 0;
  const float* sinks = nullptr;  // If present, each head's extra score, which has no value.
  int heads, kv_heads = 1, head_size, value_size;
  int window = 0, chunk = 0;  // 0 for none.
  // A score is scale * q.k or, under a soft cap, scale * tanh(squash * q.k).
  float scale, squash = 0;
  bool only_picked;  // Whether nothing reads the other rows.
  bool byte_cache;
  int cache_group;
  int64_t cache_offset;

  ALWAYS_INLINE bool latent() const { return k_rope.data; }
  ALWAYS_INLINE int stored_heads() const { return latent() ? 1 : kv_heads; }
  ALWAYS_INLINE int first_visible(int position) const {
    if (chunk) return position - position % chunk;
    return window ? most(position + 1 - window, 0) : 0;
  }
  // Whether its pages must be expanded to `layout` before use.
  ALWAYS_INLINE bool expands() const { return byte_cache || latent(); }
  ALWAYS_INLINE PageLayout layout(Format weights) const { return {head_size, value_size, weights}; }
  ALWAYS_INLINE BytePage byte_page() const { return {head_size, !latent()}; }
  // The size of a page in the cache.
  ALWAYS_INLINE int page_bytes(Format weights) const {
    if (byte_cache) return byte_page().bytes();
    return latent() ? layout(weights).key_bytes() : layout(weights).bytes();
  }
};

constexpr int kMaxTaps = 256;
constexpr int kConvColumns = 512;  // The most that a task takes.

// `core.plugin.CausalConv`. The weights have a padded row for each tap, and the state for each tap
// but the last.
struct CausalConv {
  View out, x;
  const float *weights, *bias;
  int taps;
  bool silu;
  int64_t state_offset = 0;  // In floats, within a slot.

  ALWAYS_INLINE int64_t state_floats() const {
    return int64_t{taps - 1} * round_up(out.width, kPanel);
  }
};

constexpr int kStateColumns = 32;  // A head's state is padded to a multiple of this.

// `core.plugin.GatedDelta` if there is a `beta`, or else `SsmScan` with c, b and x as q, k and v.
struct Scan {
  View out, q, k, v, dt, beta = {};
  const float* rates;  // -exp(a_log).
  const float *dt_bias, *skip = nullptr;
  int heads, key_heads, key_size, value_size;
  float least_step = 0, most_step = 0;
  int64_t state_offset = 0;

  ALWAYS_INLINE bool is_delta() const { return beta.data; }
  ALWAYS_INLINE int64_t head_floats() const {
    return int64_t{key_size} * round_up(value_size, kStateColumns);
  }
  ALWAYS_INLINE int64_t state_floats() const { return heads * head_floats(); }
};

// A sequence's state before a step, null for zeros, and after it. They may be the same memory.
struct States {
  const float* before;
  float* after;
};

// out = activation(a), then plus or times b if there is one. Also converts formats.
struct Elementwise {
  View out, a, b;
  Activation activation;
  float amount;
  bool multiply;
};

// `core.plugin.ScaleByPosition`.
struct ScaleByPosition {
  View out, x;
  int period, offset;
  float strength;
};

// `core.plugin.ReplaceRows`.
struct ReplaceRows {
  View out, x, replacement, flags;
};

struct Concat {
  View out, a, b;
};

struct Pick {
  View out, x;
};

// `core.plugin.PickGroups`.
struct PickGroups {
  View out, x;
  int count;
  bool mean;
};

// A linear task takes up to this many rows and one strip, or fewer and a *band* of strips. It goes
// through them a slab, or a *run* of slabs, at a time.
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
ALWAYS_INLINE constexpr int partial_floats(int value_size) {
  return round_up(value_size, kPanel) + 2 * kPanel;
}

// Where one layer's pages are, and its queries as [KV head][token][head of the group].
struct AttentionMemory {
  char* cache;
  int64_t block_bytes;
  int64_t table_offset;  // From a sequence's `blocks` to its row of this layer's table.
  int pages_per_block;
  char* queries;
  int tokens;
};

// Consecutive tokens of one sequence.
struct Tokens {
  const int32_t* blocks;
  int row, position, count;
  int beyond = 0;  // How many later positions some of them see.

  ALWAYS_INLINE int seen_end() const { return position + count + beyond; }
};

// A whole number from an input, cut to the range from 0 to `limit`.
ALWAYS_INLINE int at_most(float value, int limit) {
  return value >= limit ? limit : value > 0 ? static_cast<int>(value) : 0;
}

// A task of an encoder's attention takes up to so many queries, and its keys a span at a time.
constexpr int kMaxQueries = 512, kTextSpan = 128;

// `core.plugin.EncoderAttention`. The fields that `Attention` has too mean the same.
struct EncoderAttention {
  View out, q, k, v, angles;
  View ranges;  // If present, how many rows before and after it each row sees.
  const float *q_norm, *k_norm;
  float epsilon;
  // If present, a row for each head, for keys from `reach` after the query to as many before it. A
  // panel of copies extends each end, so that any run of distances is one load.
  const float* bias;
  int reach;
  int heads, kv_heads, head_size, radius;
  float scale;
  bool only_picked;
  bool may_round;  // Whether to multiply in bfloat16, where that is faster.

  static ALWAYS_INLINE int bias_columns(int reach) { return 2 * (reach + kPanel) + 1; }
  // The positions that one sees, in a text of `length` rows from `row` on.
  ALWAYS_INLINE Range seen_by(int row, int position, int length) const {
    if (!ranges.data) return {most(position - radius, 0), least(position + radius + 1, length)};
    const float* const own = ranges.floats(row + position);
    return {position - at_most(own[0], position),
            position + 1 + at_most(own[1], length - 1 - position)};
  }
  // For the queries and their results, and for a span's keys and values.
  ALWAYS_INLINE int64_t room_bytes() const {
    return 2 * (kMaxQueries + kTextSpan) * round_up(head_size, kPanel) * sizeof(float);
  }
};

// Up to kMaxQueries positions of a text, which starts at `row`.
struct Queries {
  int row, length;
  Range positions;
};

// Sampling works on rows padded with -inf to a multiple of kChunk: `core.plugin.DRAW_CHUNK`.
constexpr int kChunk = 256;

// What each kind of matrix needs.
struct MatrixKernels {
  // Packs kStrip rows into a strip, and returns its size; 0 if an integer is not one of its levels.
  int64_t (*pack)(const Matrix&, const char* rows, Format, char* strip);
  void (*embed)(const Embed&, int row, int index);
  void (*linear)(const Linear&, Range rows, Range strips, LinearScratch&);
};

// Rounds float32 rows for a matrix of integers.
struct Quantize {
  View out, x;
  const Coding& coding;
  const float* factors;  // As in `Matrix`.
};

// For matrices of integers. `linear` takes rows from `quantize`, and all outputs are float32.
struct IntegerKernels {
  MatrixKernels matrix;
  int (*longest_stretch)(const Coding&);  // No longer than the coding's own.
  int (*input_bytes)(const Coding&, int width);
  void (*quantize)(const Quantize&, Range rows);
  double (*multiply_only)(int bits, int64_t turns);
  bool takes_bands = false;  // As in `Kernels`, for rotated weights.
};

struct Kernels {
  Format weights;  // For attention, the KV cache's format.
  Format operand;

  MatrixKernels floats, fp8;
  // Only some instruction sets have these. `pairs` takes rows from `balance`, and has no `embed`.
  MatrixKernels pairs = {};
  void (*balance)(const float* x, int width, char* out) = nullptr;
  const LowRankKernels* low_rank;
  // Writes a row's softmax or sigmoid, padded to a whole vector.
  void (*score_experts)(const Route&, int row, float* scores);
  void (*mix)(const Experts&, int row, const Choice*);
  void (*norm)(const Norm&, int row);
  void (*head_norm)(const HeadNorm&, int row);
  void (*rope)(const Rope&, int row);
  void (*elementwise)(const Elementwise&, int row, int source_row);
  void (*convolve)(const CausalConv&, const Tokens&, States, Range columns);
  void (*scan)(const Scan&, const Tokens&, States, int head);  // The states are the head's.

  // Two positions that share a line must not be stored by different threads.
  void (*store)(const Attention&, const AttentionMemory&, const Tokens&, int kv_head);
  // Merges `spans` into a partial for each token and head of the group. `room` is scratch: first
  // `attention_bytes` for the kernel, then space for a span of expanded pages.
  void (*attend)(const Attention&, const AttentionMemory&, const Tokens&, int kv_head, Range spans,
                 float* partials, char* room);
  // Merges `count` sets of partials, `stride` floats apart, and writes the output.
  void (*finish)(const Attention&, const Tokens&, int kv_head, float* partials, int count,
                 int64_t stride);
  void (*attend_text)(const EncoderAttention&, const Queries&, int head, char* room);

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
  bool prefers_pairs = false;     // Whether `pairs` are faster on it than `floats`.

  ALWAYS_INLINE const MatrixKernels& for_matrix(const Matrix& matrix) const {
    if (matrix.coding.paired) return pairs;
    return matrix.integer() ? integers->matrix : matrix.quantized() ? fp8 : floats;
  }
  ALWAYS_INLINE void multiply(const Linear& op, Range rows, Range strips,
                              LinearScratch& own) const {
    for_matrix(op.matrix).linear(op, rows, strips, own);
  }
};

}  // namespace cpu
