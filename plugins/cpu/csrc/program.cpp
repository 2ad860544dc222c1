#include "program.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <numeric>
#include <utility>

#include "packed.h"
#include "require.h"

namespace cpu {
namespace {

constexpr int kMaxWidth = 1 << 24, kMaxInputs = 1 << 16;
constexpr int64_t kMaxStateFloats = int64_t{1} << 40;

template <class T>
const T& by_id(const std::vector<T>& items, int id) {
  require(id >= 0 && id < std::ssize(items), "unknown id");
  return items[id];
}

void check(const Coding& coding) {
  const auto [bits, group, stretch, split, rotated, bounding, minimums, factored, shared, zeros,
              row_scales, fp8, paired, scale_format, index_bits, levels] = coding;
  const auto is_size = [](int size, int largest) {
    return size >= kSmallestGroup && size <= largest && std::has_single_bit(unsigned(size));
  };
  require((bits >= 2 && bits <= 6) || bits == 8, "a code has 2 to 6 bits, or 8");
  require(is_size(group, kSlabInputs) && is_size(stretch, group), "a group has a bad size");
  require(scale_format >= Format::kF32 && scale_format <= Format::kF16, "unknown format");
  const bool plain = !minimums && !factored && !zeros && !row_scales && !split;
  require(!rotated || (plain && stretch == kSlabInputs && scale_format == Format::kBf16),
          "a rotated matrix has only a bfloat16 scale for each slab");
  require(!bounding || (rotated && bits < 8), "bounds come from a rotated matrix of under 8 bits");
  require(!fp8 || (plain && bits == 8 && !rotated && !index_bits && scale_format == Format::kF32),
          "an FP8 matrix has only float32 scales");
  require(!(minimums || factored) || (scale_format == Format::kF16 && stretch <= 32 && !zeros),
          "minimums and factors need float16 scales of small groups");
  require(factored || !shared, "a shared scale needs factors");
  require(bits < 6 || !minimums, "codes of over 5 bits have no minimums");
  if (!index_bits) return;
  require(index_bits == 3 || index_bits == 4, "an index has 3 or 4 bits");
  require((bits == 5 || bits == 8) && !rotated && !minimums, "these codes cannot be looked up");
  for (const int level : levels)
    require(level >= -(1 << (bits - 1)) && level < 1 << (bits - 1), "a level has too many bits");
}

}  // namespace

void Program::join(Links* links) {
  require(body_.empty(), "a rank must join before its first instruction");
  links_ = links;
}

int Program::add_buffer(int width, Format format, bool picked, int depth) {
  require(width > 0 && width <= kMaxWidth, "a buffer's width is out of range");
  require(format == Format::kF32 || format == kernels_.operand, "a buffer's format is unusable");
  require(depth > 0 && depth <= kMaxChosen, "a token cannot choose more than 1024 experts");
  const int64_t stride = row_stride(width, format);
  char* data = arena_.allocate(stride * depth * (picked ? kPickedRows : max_tokens_));
  buffers_.push_back({{data, stride, width, format}, picked, depth});
  return buffers_.size() - 1;
}

int Program::add_vector(const float* values, int count) {
  require(count > 0 && count <= kMaxWidth, "a vector's length is out of range");
  auto* copy = reinterpret_cast<float*>(arena_.allocate(round_up(count, kStrip) * sizeof(float)));
  std::copy_n(values, count, copy);
  vectors_.push_back({copy, count});
  return vectors_.size() - 1;
}

int Program::add_matrix(int outputs, int inputs, const Coding& coding) {
  require(outputs > 0 && outputs <= kMaxWidth && inputs > 0 && inputs <= kMaxWidth,
          "a matrix's shape is out of range");
  Matrix matrix{nullptr,
                outputs,
                inputs,
                ceil_div(outputs, kStrip),
                ceil_div(inputs, depth_of(kernels_.weights)),
                coding};
  if (matrix.quantized()) check(coding);
  if (matrix.integer()) {
    matrix.coding.stretch = kernels_.integers->longest_stretch(coding);
    matrix.input_bytes = kernels_.integers->input_bytes(matrix.coding, inputs);
  }
  if (coding.paired) {
    require(!coding.bits && kernels_.balance && kernels_.weights == Format::kF32,
            "only float32 weights can be paired, and only with AVX-512");
    matrix.lines = 2 + round_up(inputs, 3);
    matrix.input_bytes = round_up(inputs, 3 * kPanel) * sizeof(float) + sizeof(Balance);
  }
  matrix.strip = reinterpret_cast<const char**>(arena_.allocate(matrix.strips * sizeof(char*)));
  packed_.emplace_back();
  matrices_.push_back(matrix);
  return matrices_.size() - 1;
}

int Program::add_adapters(int slots, int inputs, bool gated, std::span<const AdaptedLayer> layers) {
  adapters_.emplace_back(kernels_, slots_, slots, inputs, gated, layers);
  return adapters_.size() - 1;
}

void Program::fill_vector(int id, std::span<const float> values) {
  require(by_id(vectors_, id).count == std::ssize(values), "a vector has the wrong length");
  std::ranges::copy(values, vectors_[id].values);
}

void Program::pack(Pool& pool, int id, int first, std::span<const char> rows, Format format) {
  const Matrix& target = by_id(matrices_, id);
  std::vector<int64_t>& packed = packed_[id];
  require(format >= Format::kF32 && format <= Format::kF16, "unknown format");
  const bool floats = !target.quantized() || target.coding.rotated;
  const int64_t count = int64_t{kStrip} * target.inputs;
  const int64_t given = floats ? count * size_of(format) : kStrip * GivenRow(target).bytes;
  const int64_t strips = rows.size() / given;
  require(strips && rows.size() % given == 0 && first >= 0 && first <= std::ssize(packed) &&
              strips <= target.strips - first,
          "the rows do not fit the matrix");

  // Bounds must hold for the weights as the exact matrix has them.
  const Format held = kernels_.weights;
  const bool rounds = target.coding.bounding && format != held && held != Format::kF32;
  const auto rounded = std::make_unique_for_overwrite<char[]>(rounds * pool.threads() * 2 * count);
  // A compressed strip's size is known only once it is packed, so it is then copied to its place.
  const bool compresses = !target.quantized() && held == Format::kBf16;
  const int64_t room = compresses || target.quantized() ? strip_bytes(target)
                                                        : int64_t{target.lines} * Matrix::kStep;
  const auto pack = kernels_.for_matrix(target).pack;
  if (compresses && std::ssize(staged_) < strips * room) staged_.resize(strips * room);
  char* const written = compresses ? staged_.data() : room_for(id, first, strips, strips * room);
  std::vector<int64_t> sizes(strips);
  const FloatMode mode;
  pool.run(strips, [&](int s, int thread) {
    const char* from = &rows[s * given];
    if (rounds) {
      char* const to = &rounded[thread * 2 * count];
      kernels_.low_rank->convert(from, format, count, to, held);
      from = to;
    }
    sizes[s] = pack(target, from, rounds ? held : format, written + s * room);
  });
  require(!std::ranges::count(sizes, 0), "a weight is not one of its format's levels");

  char* place =
      compresses ? room_for(id, first, strips, std::reduce(sizes.begin(), sizes.end())) : written;
  packed.resize(most<size_t>(packed.size(), first + strips));
  for (int s = 0; s < strips; ++s) {
    target.strip[first + s] = std::exchange(place, place + sizes[s]);
    matrices_[id].bytes += sizes[s] - std::exchange(packed[first + s], sizes[s]);
  }
  pool.run(compresses * strips, [&](int s, int) {
    std::copy_n(&staged_[s * room], sizes[s], const_cast<char*>(target.strip[first + s]));
  });
}

char* Program::room_for(int id, int first, int strips, int64_t bytes) {
  std::span<char>& room = rooms_[{id, first, strips}];
  if (bytes <= std::ssize(room)) return room.data();
  // Compressed strips change their size a little with their values. If they outgrow their room,
  // the next holds any values, so that memory does not grow with the number of updates.
  const int64_t largest = strips * strip_bytes(matrices_[id]);
  room = weights_.array<char>(room.empty() ? least(bytes + strips * kLine, largest) : largest);
  return room.data();
}

int64_t Program::restore(Pool& pool, int id, uint64_t key, std::span<const char> data) {
  require(by_id(packed_, id).empty(), "a matrix has rows already");
  const auto [bytes, sizes] = open_record(pool, key, data, matrices_[id]);
  packed_[id] = sizes;
  restored_ += matrices_[id].bytes = std::reduce(sizes.begin(), sizes.end());
  return bytes;
}

void Program::save(int file, std::span<const uint64_t> keys) const {
  require(keys.size() == matrices_.size(), "each matrix needs a key");
  RecordWriter writer(file);
  for (size_t id = 0; id < keys.size(); ++id) {
    if (keys[id]) writer.add(keys[id], matrix(id), packed_[id]);
  }
  writer.flush();
}

const Matrix& Program::matrix(int id) const {
  require(by_id(matrices_, id).strips == std::ssize(packed_[id]),
          "a matrix lacks some of its rows");
  return matrices_[id];
}

Adapters& Program::adapters(int id) {
  require(id >= 0 && id < std::ssize(adapters_), "unknown id");
  return adapters_[id];
}

const Program::Buffer& Program::buffer(int id) const { return by_id(buffers_, id); }

const float* Program::vector(int id, int64_t count) const {
  require(by_id(vectors_, id).count == count, "a vector has the wrong length");
  return vectors_[id].values;
}

int64_t Program::add_state(int64_t floats) {
  require(floats <= kMaxStateFloats - state_floats_, "the recurrent states are too large");
  return std::exchange(state_floats_, state_floats_ + floats);
}

void Program::name_input(int index, int width) {
  require(index >= 0 && index < kMaxInputs, "there are too many named inputs");
  input_widths_.resize(most<size_t>(input_widths_.size(), index + 1));
  require(!input_widths_[index] || input_widths_[index] == width, "an input has two widths");
  input_widths_[index] = width;
}

void Program::name_output(bool picked, int column, int width) {
  require(column >= 0 && column <= kMaxWidth, "a named value's column is out of range");
  output_widths_[picked] = most(output_widths_[picked], column + width);
}

void Program::append(const Op& op, const View& out, bool picked) {
  (picked ? head_ : body_).push_back(op);
  if (picked) logits_ = out;
}

}  // namespace cpu
