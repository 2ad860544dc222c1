#include "program.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "packed.h"
#include "require.h"

namespace cpu {
namespace {

constexpr int kMaxWidth = 1 << 24, kMaxDepth = 1 << 10;

template <class T>
const T& by_id(const std::vector<T>& items, int id) {
  require(id >= 0 && id < std::ssize(items), "unknown id");
  return items[id];
}

void check(const Coding& coding, int inputs) {
  const auto [bits, group, rotated, minimums, factored, shared] = coding;
  require(bits == 4 || bits == 5 || bits == 6 || bits == 8, "a code has 4, 5, 6 or 8 bits");
  require(rotated ? group == kSlabInputs && !minimums && !factored
                  : (group == kSmallestGroup || group == 32) && inputs % 32 == 0,
          "a matrix does not fit its groups");
  require(factored || !shared, "a shared scale needs factors");
  require(bits < 8 || !minimums, "codes of 8 bits have no minimums");
}

}  // namespace

void Program::join(Links* links) {
  require(body_.empty(), "a rank must join before its first instruction");
  links_ = links;
}

int Program::add_buffer(int width, Format format, bool picked, int depth) {
  require(width > 0 && width <= kMaxWidth, "a buffer's width is out of range");
  require(format == Format::kF32 || format == kernels_.operand, "a buffer's format is unusable");
  require(depth > 0 && depth <= kMaxDepth, "a token cannot choose more than 1024 experts");
  // An odd number of lines, so that the rows of a tile fall in different sets of the CPU cache.
  // That also leaves a spare line after each row.
  const int64_t stride = (round_up(width, kStrip) * size_of(format) / kLine | 1) * kLine;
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
  if (matrix.quantized()) {
    check(coding, inputs);
    matrix.input_bytes = kernels_.integers->input_bytes(coding, inputs);
  }
  matrix.strip = reinterpret_cast<const char**>(arena_.allocate(matrix.strips * sizeof(char*)));
  packed_.emplace_back();
  matrices_.push_back(matrix);
  return matrices_.size() - 1;
}

void Program::pack(Pool& pool, int id, const char* rows, int64_t size, Format format) {
  const Matrix& target = by_id(matrices_, id);
  require(format >= Format::kF32 && format <= Format::kF16, "unknown format");
  const bool floats = !target.quantized() || target.coding.rotated;
  const int64_t given =
                    kStrip * (floats ? target.inputs * size_of(format) : given_row_bytes(target)),
                strips = size / given;
  require(size > 0 && size % given == 0 && strips <= target.strips - std::ssize(packed_[id]),
          "the rows do not fit the matrix");

  // A strip's size is known only once it is packed, so it is then copied to its place.
  const int64_t room = strip_bytes(target);
  const auto pack = target.quantized() ? kernels_.integers->pack : kernels_.pack;
  const auto staged = std::make_unique_for_overwrite<char[]>(strips * room);
  std::vector<int64_t> sizes(strips);
  const FloatMode mode;
  pool.run(strips, [&](int s, int) {
    sizes[s] = pack(target, rows + s * given, format, &staged[s * room]);
  });
  for (int s = 0; s < strips; ++s) {
    char* place = weights_.allocate(sizes[s]);
    std::copy_n(&staged[s * room], sizes[s], place);
    target.strip[packed_[id].size()] = place;
    packed_[id].push_back(sizes[s]);
    matrices_[id].bytes += sizes[s];
  }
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
  for (size_t id = 0; id < keys.size(); ++id) writer.add(keys[id], matrix(id), packed_[id]);
  writer.flush();
}

const Matrix& Program::matrix(int id) const {
  require(by_id(matrices_, id).strips == std::ssize(packed_[id]),
          "a matrix lacks some of its rows");
  return matrices_[id];
}

Format Program::operand_of(const Matrix& matrix) const {
  return matrix.quantized() ? Format::kF32 : kernels_.operand;
}

void Program::emit(const Instruction& instruction) {
  const bool picked = by_id(buffers_, instruction.out.buffer).picked;
  for (const Columns& source :
       {instruction.a, instruction.b, instruction.c, instruction.d, instruction.e}) {
    require(source.buffer != instruction.out.buffer, "an instruction overwrites its input");
  }
  require(instruction.activation >= Activation::kIdentity &&
              instruction.activation <= Activation::kSoftCap,
          "unknown activation");
  require(std::isfinite(instruction.amount) && std::isfinite(instruction.scale),
          "a factor or a soft cap is not finite");
  require(instruction.activation != Activation::kSoftCap || std::isnormal(instruction.amount),
          "a soft cap is zero");
  const View out = view(instruction.out, picked);
  (picked ? head_ : body_).push_back(resolve(instruction, out, picked));
  if (picked) logits_ = out;
}

View Program::view(const Columns& columns, bool picked, int depth) const {
  const Buffer& buffer = by_id(buffers_, columns.buffer);
  require(buffer.picked == picked && buffer.depth == depth, "an operand has the wrong rows");
  require(columns.first >= 0 && columns.first % kStrip == 0 && columns.width > 0 &&
              columns.width <= buffer.view.width - columns.first,
          "an operand lies outside its buffer");
  View result = buffer.view;
  result.data += columns.first * size_of(result.format);
  result.width = columns.width;
  return result;
}

View Program::input(const Columns& columns, bool picked, int width, Format format,
                    int depth) const {
  const View result = view(columns, picked, depth);
  require(result.width == width, "an operand has the wrong width");
  require(result.format == format, "an operand has the wrong format");
  return result;
}

View Program::optional_input(const Columns& columns, bool picked, int width) const {
  return columns.buffer == kNone ? View{} : input(columns, picked, width);
}

const float* Program::vector(int id, int count) const {
  require(by_id(vectors_, id).count == count, "a vector has the wrong length");
  return vectors_[id].values;
}

Op Program::resolve(const Instruction& in, const View& out, bool picked) const {
  const int width = out.width;
  const auto like_out = [&](const Columns& columns) { return input(columns, picked, width); };
  switch (in.opcode) {
    case Opcode::kEmbedTokens:
    case Opcode::kEmbedPositions:
      require(!picked && matrix(in.matrix).inputs == width && (in.offset >= 0 || in.partial),
              "a bad embedding");
      require(out.format == Format::kF32 || !matrix(in.matrix).quantized(),
              "a quantised matrix gives float32");
      return Embed{out, matrix(in.matrix), in.opcode == Opcode::kEmbedPositions, in.offset,
                   in.partial != 0};
    case Opcode::kLinear:
    case Opcode::kGatedLinear: return resolve_linear(in, out, picked);
    case Opcode::kExperts: return resolve_experts(in, out, picked);
    case Opcode::kRmsNorm:
    case Opcode::kLayerNorm:
      return Norm{out,
                  like_out(in.a),
                  optional_input(in.b, picked, width),
                  vector(in.weight, width),
                  in.opcode == Opcode::kLayerNorm ? vector(in.bias, width) : nullptr,
                  in.epsilon};
    case Opcode::kHeadRmsNorm:
      require(in.head_size > 0 && width % in.head_size == 0 && out.format == Format::kF32,
              "a norm's heads do not fill the row");
      return HeadNorm{out, like_out(in.a), in.head_size, vector(in.weight, in.head_size),
                      in.epsilon};
    case Opcode::kAngles:
      require(!picked && width % 2 == 0 && out.format == Format::kF32, "bad rotary angles");
      return Angles{out, vector(in.weight, width / 2), in.scale};
    case Opcode::kRope:
      require(in.b.width % 2 == 0 && in.b.width > 0 && in.b.width <= in.head_size &&
                  width % in.head_size == 0 && out.format == Format::kF32,
              "a bad rotary shape");
      return Rope{out, like_out(in.a), input(in.b, picked, in.b.width), in.head_size};
    case Opcode::kAttention:
      require(!picked, "attention needs every token");
      return resolve_attention(in, out);
    case Opcode::kActivate:
      return Elementwise{out, like_out(in.a), {}, in.activation, in.amount, false};
    case Opcode::kAdd:
    case Opcode::kMultiply:
      return Elementwise{out,
                         like_out(in.a),
                         like_out(in.b),
                         Activation::kIdentity,
                         0,
                         in.opcode == Opcode::kMultiply};
    case Opcode::kPick:
      require(picked, "pick writes picked rows");
      return Pick{out, input(in.a, false, width)};
    case Opcode::kAllReduce:
    case Opcode::kAllGather:
    case Opcode::kSend:
    case Opcode::kReceive: return resolve_exchange(in, out, picked);
  }
  throw std::invalid_argument("unknown opcode");
}

Linear Program::resolve_linear(const Instruction& in, const View& out, bool picked) const {
  const Matrix& weights = matrix(in.matrix);
  const bool gated = in.opcode == Opcode::kGatedLinear;
  require(ceil_div(out.width, gated ? kStrip / 2 : kStrip) == weights.strips,
          "a matrix does not match its output");
  require(out.format == Format::kF32 || !weights.quantized(), "a quantised matrix gives float32");
  return {out,
          input(in.a, picked, weights.inputs, operand_of(weights)),
          optional_input(in.b, picked, out.width),
          weights,
          in.bias == kNone ? nullptr : vector(in.bias, weights.outputs),
          in.activation,
          in.amount,
          gated};
}

Experts Program::resolve_experts(const Instruction& in, const View& out, bool picked) const {
  const Matrix &up = matrix(in.matrix), &down = matrix(in.down);
  const View scores = input(in.b, picked, in.b.width);
  const int64_t experts = scores.width;
  require(in.chosen > 0 && in.chosen <= experts && in.activation <= Activation::kRelu,
          "a bad setting of experts");
  require(experts * ceil_div(down.inputs, kStrip / 2) == up.strips &&
              experts * ceil_div(out.width, kStrip) == down.strips,
          "the matrices do not match the experts");
  require(up.quantized() == down.quantized(), "experts are quantised only in part");
  for (const Columns& work : {in.d, in.e}) {
    require(work.buffer != in.a.buffer && work.buffer != in.b.buffer &&
                work.buffer != in.c.buffer && in.d.buffer != in.e.buffer,
            "an instruction overwrites its input");
  }
  return {.out = out,
          .x = input(in.a, picked, up.inputs, operand_of(up)),
          .scores = scores,
          .residual = optional_input(in.c, picked, out.width),
          .inner = input(in.d, picked, down.inputs, operand_of(down), in.chosen),
          .results = input(in.e, picked, out.width, Format::kF32, in.chosen),
          .up = up,
          .down = down,
          .chosen = in.chosen,
          .normalise = in.normalise != 0,
          .activation = in.activation};
}

Attention Program::resolve_attention(const Instruction& in, const View& out) const {
  require(in.head_size > 0 && in.head_size <= kMaxHeadSize && in.kv_heads > 0 &&
              int64_t{in.heads} * in.head_size == out.width && in.heads % in.kv_heads == 0,
          "a bad attention shape");
  require(in.window >= 0 && in.scale > 0 && in.amount >= 0 && in.cache_offset >= 0 &&
              in.cache_offset % kLine == 0,
          "a bad attention setting");
  const bool rotates = in.d.buffer != kNone;
  require(!rotates || (in.d.width % 2 == 0 && in.d.width <= in.head_size), "a bad rotary shape");
  const int kv_width = in.kv_heads * in.head_size;
  return {.out = out,
          .q = input(in.a, false, out.width),
          .k = input(in.b, false, kv_width),
          .v = input(in.c, false, kv_width),
          .angles = rotates ? input(in.d, false, in.d.width) : View{},
          .q_norm = in.q_norm == kNone ? nullptr : vector(in.q_norm, in.head_size),
          .k_norm = in.k_norm == kNone ? nullptr : vector(in.k_norm, in.head_size),
          .epsilon = in.epsilon,
          .heads = in.heads,
          .kv_heads = in.kv_heads,
          .head_size = in.head_size,
          .window = in.window,
          .scale = in.amount ? in.amount : in.scale,
          .squash = in.amount ? in.scale / in.amount : 0,
          .only_picked = in.only_picked != 0,
          .byte_cache = in.byte_cache != 0,
          .cache_offset = in.cache_offset};
}

Exchange Program::resolve_exchange(const Instruction& in, const View& out, bool picked) const {
  require(links_ && out.format == Format::kF32, "an exchange needs other ranks, and float32");
  Exchange op{in.opcode, out, {}};
  if (in.opcode == Opcode::kSend) {
    std::swap(op.out, op.x);
  } else if (in.opcode != Opcode::kReceive) {
    op.x = input(in.a, picked, in.a.width);
  }
  links_->check(op);
  return op;
}

}  // namespace cpu
