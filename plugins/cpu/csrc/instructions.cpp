#include "instructions.h"

#include <cmath>
#include <cstring>
#include <utility>

#include "arguments.h"
#include "require.h"

namespace cpu {
namespace {

using arguments::Columns;
using arguments::Id;

// The query heads of latent attention that one task takes, if they divide evenly.
constexpr int kLatentGroup = 16;
constexpr int kMaxReach = 1 << 23;  // No vector is long enough for more.

void check_activation(Activation activation, float amount) {
  require(activation >= Activation::kIdentity && activation <= Activation::kSigmoid,
          "unknown activation");
  require(std::isfinite(amount), "a factor or a soft cap is not finite");
  require(activation != Activation::kSoftCap || std::isnormal(amount), "a soft cap is zero");
}

// Resolves one instruction, whose operands all have the rows of its output.
class Resolver {
 public:
  Resolver(Program& program, const Columns& out)
      : program_(program), out_buffer_(out.buffer), picked_(program.buffer(out.buffer).picked) {
    out_ = view(out, picked_, 1);
  }

  template <class Arguments>
  void append(const Arguments& in) {
    program_.append(resolve(in), out_, picked_);
  }

 private:
  View view(const Columns& columns, bool picked, int depth) const {
    const Program::Buffer& buffer = program_.buffer(columns.buffer);
    require(buffer.picked == picked && buffer.depth == depth, "an operand has the wrong rows");
    require(columns.first >= 0 && columns.first % kStrip == 0 && columns.width > 0 &&
                columns.width <= buffer.view.width - columns.first,
            "an operand lies outside its buffer");
    View result = buffer.view;
    result.data += columns.first * size_of(result.format);
    result.width = columns.width;
    return result;
  }

  View input(const Columns& columns, int64_t width, Format format = Format::kF32,
             int depth = 1) const {
    require(columns.buffer != out_buffer_, "an instruction overwrites its input");
    const View result = view(columns, picked_, depth);
    require(result.width == width, "an operand has the wrong width");
    require(result.format == format, "an operand has the wrong format");
    return result;
  }
  View any_input(const Columns& columns) const { return input(columns, columns.width); }
  View like_out(const Columns& columns) const { return input(columns, out_.width); }
  View optional_input(const Columns& columns, int64_t width) const {
    return columns.buffer == kNone ? View{} : input(columns, width);
  }
  const float* optional_vector(Id id, int64_t count) const {
    return id == kNone ? nullptr : program_.vector(id, count);
  }
  const Matrix& unpaired(Id id) const {
    require(!program_.matrix(id).coding.paired, "only a linear layer takes a paired matrix");
    return program_.matrix(id);
  }
  const View& float_out() const {
    require(out_.format == Format::kF32, "this instruction gives float32");
    return out_;
  }
  const View& out_of(const Matrix& matrix) const { return matrix.integer() ? float_out() : out_; }
  Format operand_of(const Matrix& matrix) const {
    return matrix.integer() ? Format::kF32 : program_.kernels().operand;
  }
  void require_every_token() const { require(!picked_, "this instruction needs every token"); }
  // The size of each of the output's `heads`.
  int head_size(int heads) const {
    require(heads > 0 && out_.width % heads == 0, "the heads do not fill the row");
    return out_.width / heads;
  }

  Embed resolve(const arguments::Embed& in) const {
    const Matrix& table = unpaired(in.matrix);
    require(!picked_ && table.inputs == out_.width && (in.offset >= 0 || in.partial),
            "a bad embedding");
    return {out_of(table), table, in.by_position != 0, in.offset, in.partial != 0};
  }

  Input resolve(const arguments::Input& in) const {
    require_every_token();
    program_.name_input(in.index, float_out().width);
    return {out_, in.index};
  }

  Output resolve(const arguments::Output& in) const {
    program_.name_output(picked_, in.column, float_out().width);
    return {out_, in.column};
  }

  const Adapters* adapters(Id id, int inputs, int strips) const {
    const Adapters& own = program_.adapters(id);
    require(own.inputs() == inputs && own.strips() == strips, "adapters do not match their layers");
    return &own;
  }

  template <class Arguments>
  Linear adapted(Linear op, const Arguments& in) const {
    if (in.adapters == kNone) return op;
    op.adapters = adapters(in.adapters, op.matrix.inputs, op.matrix.strips);
    op.slots = input(in.slots, 1);
    return op;
  }

  Lora resolve(const arguments::Lora& in) const {
    require(in.out.first == 0, "lora writes a buffer of its own");
    return {float_out(), like_out(in.y), any_input(in.x), input(in.slots, 1),
            adapters(in.adapters, in.x.width, ceil_div(out_.width, kStrip))};
  }

  Linear resolve(const arguments::Linear& in) const {
    Matrix matrix = program_.matrix(in.matrix);
    matrix.factors = optional_vector(in.factors, matrix.inputs);
    require(!matrix.factors || (matrix.integer() && matrix.coding.rotated),
            "only a rotated matrix takes factors");
    require(ceil_div(out_.width, in.gated ? kStrip / 2 : kStrip) == matrix.strips,
            "a matrix does not match its output");
    check_activation(in.activation, in.amount);
    require(in.activation < Activation::kClampedSwiglu, "a product cannot take this activation");
    const Linear op{.out = out_of(matrix),
                    .x = input(in.x, matrix.inputs, operand_of(matrix)),
                    .residual = optional_input(in.residual, out_.width),
                    .matrix = matrix,
                    .bias = optional_vector(in.bias, matrix.outputs),
                    .activation = in.activation,
                    .amount = in.amount,
                    .gated = in.gated != 0};
    return adapted(op, in);
  }

  ScreenedLinear resolve(const arguments::ScreenedLinear& in) const {
    const Matrix &matrix = unpaired(in.matrix), &bounds = unpaired(in.bounds);
    require(picked_ && matrix.outputs == out_.width, "only logits can be screened");
    require(!matrix.quantized() && bounds.coding.bounding && bounds.outputs == matrix.outputs &&
                bounds.inputs == matrix.inputs,
            "a matrix does not match its bounds");
    const Linear exact{.out = float_out(),
                       .x = input(in.x, matrix.inputs, operand_of(matrix)),
                       .matrix = matrix,
                       .bias = optional_vector(in.bias, matrix.outputs)};
    return {adapted(exact, in),
            {.out = exact.out, .x = exact.x, .matrix = bounds, .bias = exact.bias}};
  }

  HeadLinear resolve(const arguments::HeadLinear& in) const {
    const Matrix& matrix = unpaired(in.matrix);
    require(ceil_div(head_size(in.heads), kStrip) * in.heads == matrix.strips,
            "a matrix does not match its output");
    return {float_out(), input(in.x, int64_t{in.heads} * matrix.inputs), matrix, in.heads};
  }

  // What both kinds of experts have in common.
  template <class Arguments>
  Experts experts(const Arguments& in, bool gated) const {
    const Matrix &up = unpaired(in.up), &down = unpaired(in.down);
    const View scores = any_input(in.scores);
    const int64_t count = in.places == kNone ? scores.width : in.held;
    require(in.chosen > 0 && in.chosen <= scores.width, "a token cannot choose so many experts");
    require(count * ceil_div(down.inputs, gated ? kStrip / 2 : kStrip) == up.strips &&
                count * ceil_div(out_.width, kStrip) == down.strips,
            "the matrices do not match the experts");
    const float* places = optional_vector(in.places, scores.width);
    for (int expert = 0; places && expert < scores.width; ++expert)
      require(places[expert] >= kNone && places[expert] < count, "an expert has no such place");
    for (const Columns& work : {in.inner, in.results}) {
      require(work.buffer != in.x.buffer && work.buffer != in.scores.buffer &&
                  work.buffer != in.residual.buffer && in.inner.buffer != in.results.buffer,
              "an instruction overwrites its input");
    }
    return {.out = out_,
            .x = input(in.x, up.inputs, operand_of(up)),
            .scores = scores,
            .residual = optional_input(in.residual, out_.width),
            .inner = input(in.inner, down.inputs, down.integer() ? Format::kF32 : operand_of(up),
                           in.chosen),
            .results = input(in.results, out_.width, Format::kF32, in.chosen),
            .up = up,
            .down = down,
            .places = places,
            .held = static_cast<int>(count),
            .chosen = in.chosen,
            .gated = gated,
            .activation = in.activation};
  }

  Experts resolve(const arguments::Experts& in) const {
    require(in.activation >= Activation::kIdentity && in.activation <= Activation::kRelu,
            "experts cannot take this activation");
    Experts op = experts(in, true);
    op.routing = in.normalise ? Routing::kSoftmaxOfChosen : Routing::kSoftmax;
    return op;
  }

  Experts resolve(const arguments::RoutedExperts& in) const {
    check_activation(in.activation, in.amount);
    require(in.activation == Activation::kClampedSwiglu ? in.gated && in.limit >= 0
                                                        : in.activation <= Activation::kRelu2,
            "experts cannot take this activation");
    Experts op = experts(in, in.gated);
    op.up_bias = optional_vector(in.up_bias, int64_t{op.up.strips} * kStrip);
    op.down_bias = optional_vector(in.down_bias, int64_t{op.down.strips} * kStrip);
    op.amount = in.amount, op.limit = in.limit, op.weighs_input = in.weighs_input;
    return op;
  }

  Route resolve(const arguments::Route& in) const {
    const int count = out_.width;
    require(count <= kMaxRoutedExperts, "route takes at most 4096 experts");
    require(in.groups > 0 && count % in.groups == 0 && in.chosen_groups > 0 &&
                in.chosen_groups <= in.groups && in.group_top > 0 &&
                in.group_top <= count / in.groups,
            "the experts do not fit their groups");
    require(in.chosen > 0 && in.chosen <= count / in.groups * in.chosen_groups,
            "a token cannot choose so many experts");
    require(std::isfinite(in.scale), "a factor is not finite");
    return {.out = float_out(),
            .logits = like_out(in.logits),
            .bias = optional_vector(in.bias, count),
            .sigmoid = in.sigmoid != 0,
            .normalise = in.normalise != 0,
            .chosen = in.chosen,
            .groups = in.groups,
            .chosen_groups = in.chosen_groups,
            .group_top = in.group_top,
            .scale = in.scale};
  }

  Norm resolve(const arguments::Norm& in) const {
    return {out_,
            like_out(in.x),
            optional_input(in.residual, out_.width),
            program_.vector(in.weight, out_.width),
            optional_vector(in.bias, out_.width),
            in.epsilon};
  }

  HeadNorm resolve(const arguments::HeadNorm& in) const {
    require(in.head_size > 0 && out_.width % in.head_size == 0, "the heads do not fill the row");
    return {float_out(),
            like_out(in.x),
            optional_input(in.gate, out_.width),
            in.head_size,
            program_.vector(in.weight, in.head_size),
            in.epsilon};
  }

  Angles resolve(const arguments::Angles& in) const {
    require(!picked_ && out_.width % 2 == 0 && std::isfinite(in.scale), "bad rotary angles");
    Angles op{float_out(), {}, optional_vector(in.frequencies, out_.width / 2), nullptr, in.scale};
    if (in.coordinates.buffer != kNone) {
      op.coordinates = any_input(in.coordinates);
      op.axial_frequencies =
          program_.vector(in.axial_frequencies, int64_t{in.coordinates.width} * (out_.width / 2));
    }
    return op;
  }

  View angles(const Columns& columns, int head_size) const {
    require(columns.width % 2 == 0 && columns.width <= head_size, "a bad rotary shape");
    return any_input(columns);
  }

  Rope resolve(const arguments::Rope& in) const {
    require(in.head_size > 0 && out_.width % in.head_size == 0, "a bad rotary shape");
    return {float_out(), like_out(in.x), angles(in.angles, in.head_size), in.head_size};
  }

  void check_attention(int key_size, float scale) const {
    require_every_token();
    require(key_size > 0 && key_size <= kMaxHeadSize, "a head has more than 1024 dimensions");
    require(scale > 0 && std::isfinite(scale), "attention's scale is out of range");
  }

  // What both kinds of paged attention have in common.
  template <class Arguments>
  Attention attention(const Arguments& in, int key_size) const {
    check_attention(key_size, in.scale);
    require(in.cache.group >= 0 && in.cache.offset >= 0 && in.cache.offset % kLine == 0,
            "a layer's place in the cache is out of range");
    return {.out = out_,
            .q = like_out(in.q),
            .heads = in.heads,
            .head_size = key_size,
            .value_size = head_size(in.heads),
            .scale = in.scale,
            .only_picked = in.only_picked != 0,
            .byte_cache = in.cache.in_bytes != 0,
            .cache_group = in.cache.group,
            .cache_offset = in.cache.offset};
  }

  Attention resolve(const arguments::Attention& in) const {
    Attention op = attention(in, in.head_size);
    require(op.value_size == in.head_size && in.kv_heads > 0 && in.heads % in.kv_heads == 0,
            "a bad attention shape");
    require(in.window >= 0 && in.chunk >= 0 && !(in.window && in.chunk) && in.soft_cap >= 0 &&
                std::isfinite(in.soft_cap),
            "a bad attention setting");
    op.kv_heads = in.kv_heads, op.window = in.window, op.chunk = in.chunk;
    if (in.k.buffer != kNone || in.v.buffer != kNone) {
      op.k = input(in.k, in.kv_heads * in.head_size);
      op.v = input(in.v, op.k.width);
    }
    if (in.angles.buffer != kNone) op.angles = angles(in.angles, in.head_size);
    op.ahead = optional_input(in.ahead, 1);
    op.q_norm = optional_vector(in.q_norm, in.head_size);
    op.k_norm = optional_vector(in.k_norm, in.head_size);
    op.epsilon = in.epsilon;
    op.sinks = optional_vector(in.sinks, in.heads);
    if (in.soft_cap) op.squash = in.scale / in.soft_cap, op.scale = in.soft_cap;
    return op;
  }

  Attention resolve(const arguments::LatentAttention& in) const {
    const View latent = input(in.latent, head_size(in.heads)), k_rope = any_input(in.k_rope);
    Attention op = attention(in, latent.width + k_rope.width);
    op.k = latent, op.k_rope = k_rope;
    op.q_rope = input(in.q_rope, int64_t{in.heads} * k_rope.width);
    op.kv_heads = in.heads % kLatentGroup ? 1 : in.heads / kLatentGroup;
    return op;
  }

  EncoderAttention resolve(const arguments::EncoderAttention& in) const {
    check_attention(in.head_size, in.scale);
    require(head_size(in.heads) == in.head_size && in.kv_heads > 0 && in.heads % in.kv_heads == 0,
            "a bad attention shape");
    require(in.radius >= 0 && in.reach >= 0 && in.reach <= kMaxReach, "a bad attention setting");
    const int64_t biases = int64_t{in.heads} * EncoderAttention::bias_columns(in.reach);
    return {.out = out_,
            .q = like_out(in.q),
            .k = input(in.k, in.kv_heads * in.head_size),
            .v = input(in.v, in.kv_heads * in.head_size),
            .angles = in.angles.buffer == kNone ? View{} : angles(in.angles, in.head_size),
            .ranges = optional_input(in.ranges, 2),
            .q_norm = optional_vector(in.q_norm, in.head_size),
            .k_norm = optional_vector(in.k_norm, in.head_size),
            .epsilon = in.epsilon,
            .bias = optional_vector(in.bias, biases),
            .reach = in.reach,
            .heads = in.heads,
            .kv_heads = in.kv_heads,
            .head_size = in.head_size,
            .radius = least(in.radius, program_.max_tokens()),
            .scale = in.scale,
            .only_picked = in.only_picked != 0,
            .may_round = in.may_round != 0};
  }

  CausalConv resolve(const arguments::CausalConv& in) const {
    require_every_token();
    require(in.taps >= 2 && in.taps <= kMaxTaps, "causal_conv takes from 2 to 256 taps");
    CausalConv op{
        .out = out_,
        .x = like_out(in.x),
        .weights = program_.vector(in.weights, int64_t{in.taps} * round_up(out_.width, kPanel)),
        .bias = optional_vector(in.bias, out_.width),
        .taps = in.taps,
        .silu = in.silu != 0};
    op.state_offset = program_.add_state(op.state_floats());
    return op;
  }

  // What both scans have in common.
  Scan scan(const Columns& q, const Columns& k, const Columns& v, const Columns& dt, Id rates,
            Id dt_bias, int heads, int key_heads, int key_size) const {
    require_every_token();
    const int value_size = head_size(heads);
    require(key_heads > 0 && heads % key_heads == 0, "the heads cannot share their keys evenly");
    return {.out = float_out(),
            .q = input(q, int64_t{key_heads} * key_size),
            .k = input(k, int64_t{key_heads} * key_size),
            .v = like_out(v),
            .dt = input(dt, heads),
            .rates = program_.vector(rates, heads),
            .dt_bias = program_.vector(dt_bias, heads),
            .heads = heads,
            .key_heads = key_heads,
            .key_size = key_size,
            .value_size = value_size};
  }

  Scan resolve(const arguments::GatedDelta& in) const {
    Scan op =
        scan(in.q, in.k, in.v, in.a, in.rates, in.dt_bias, in.heads, in.key_heads, in.key_size);
    op.beta = input(in.b, in.heads);
    op.state_offset = program_.add_state(op.state_floats());
    return op;
  }

  Scan resolve(const arguments::SsmScan& in) const {
    Scan op =
        scan(in.c, in.b, in.x, in.dt, in.rates, in.dt_bias, in.heads, in.groups, in.state_size);
    require(in.least_step <= in.most_step, "ssm_scan's step has no range");
    op.skip = program_.vector(in.skip, in.heads);
    op.least_step = in.least_step, op.most_step = in.most_step;
    op.state_offset = program_.add_state(op.state_floats());
    return op;
  }

  Elementwise resolve(const arguments::Elementwise& in) const {
    check_activation(in.activation, in.amount);
    require(in.activation != Activation::kClampedSwiglu, "this activation needs a gated product");
    return {out_,          like_out(in.a), optional_input(in.b, out_.width),
            in.activation, in.amount,      in.multiply != 0};
  }

  Elementwise resolve(const arguments::ScaleColumns& in) const {
    const auto weight = const_cast<float*>(program_.vector(in.weight, out_.width));
    const View every_row{reinterpret_cast<char*>(weight), 0, out_.width};
    return {out_, like_out(in.x), every_row, Activation::kIdentity, 0, true};
  }

  ScaleByPosition resolve(const arguments::ScaleByPosition& in) const {
    require_every_token();
    require(in.period > 0 && in.offset >= 0 && std::isfinite(in.strength),
            "a setting of scale_by_position is out of range");
    return {out_, like_out(in.x), in.period, in.offset, in.strength};
  }

  ReplaceRows resolve(const arguments::ReplaceRows& in) const {
    return {out_, like_out(in.x), like_out(in.replacement), input(in.flags, 1)};
  }

  Concat resolve(const arguments::Concat& in) const {
    const View a = any_input(in.a);
    return {float_out(), a, input(in.b, out_.width - a.width)};
  }

  PickGroups resolve(const arguments::PickGroups& in) const {
    require(picked_, "pick writes picked rows");
    const View x = view(in.x, false, 1);
    require(in.count > 0 && int64_t{x.width} * (in.mean ? 1 : in.count) == out_.width &&
                x.format == Format::kF32,
            "the groups of rows do not fill the output");
    return {float_out(), x, in.count, in.mean != 0};
  }

  Pick resolve(const arguments::Pick& in) const {
    require(picked_, "pick writes picked rows");
    const View x = view(in.x, false, 1);
    require(x.width == out_.width && x.format == Format::kF32, "pick takes float32 of its width");
    return {out_, x};
  }

  Exchange resolve(const arguments::Exchange& in) const {
    require(program_.links(), "an exchange needs other ranks");
    Exchange op{in.kind, float_out(), {}};
    if (in.kind == Collective::kSend) {
      std::swap(op.out, op.x);
    } else if (in.kind != Collective::kReceive) {
      op.x = any_input(in.x);
    }
    program_.links()->check(op);
    return op;
  }

  Program& program_;
  const int out_buffer_;
  const bool picked_;
  View out_;
};

// Calls `visit(opcode, empty arguments)` for each kind of instruction.
template <class Visit>
void for_each_opcode(Visit visit) {
  int opcode = 0;
  std::apply([&](auto... each) { (visit(opcode++, each), ...); }, arguments::All{});
}

}  // namespace

bool emit(Program& program, int opcode, std::span<const char> given) {
  require(opcode >= 0 && opcode < int{std::tuple_size_v<arguments::All>}, "unknown opcode");
  bool picked = false;
  for_each_opcode([&](int own, auto in) {
    if (own != opcode) return;
    require(given.size() == sizeof(in), "an instruction's arguments have the wrong size");
    std::memcpy(&in, given.data(), sizeof(in));
    Resolver(program, in.out).append(in);
    picked = program.buffer(in.out.buffer).picked;
  });
  return picked;
}

std::string declarations() {
  std::string text;
  for (const char* line : {kActivationDeclaration, kCollectiveDeclaration})
    text.append(line).append("\n");
  for_each_opcode([&](int, auto in) {
    text.append(std::to_string(sizeof(in))).append(" ").append(in.kName).append(": ");
    text.append(in.kFields).append("\n");
  });
  return text;
}

}  // namespace cpu
