#include "engine.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "instructions.h"
#include "routing.h"
#include "rows.h"

namespace cpu {
namespace {

constexpr int kMaxThreads = 1024, kMaxTokens = 1 << 20;
// Weights beyond this many bytes a thread leave the CPU caches before they are read again, and
// evict data that would have been reused: the KV cache, and Python's.
constexpr int64_t kCachedBytes = 32 << 20;

// The next linear layer, for prefetching. Null if experts come first, as none is chosen yet.
const Linear* first_linear(const std::vector<Op>& ops, size_t from, const Linear* after = nullptr) {
  for (size_t i = from; i < ops.size(); ++i) {
    if (const Linear* linear = std::get_if<Linear>(&ops[i])) return linear;
    if (auto* screened = std::get_if<ScreenedLinear>(&ops[i])) return &screened->bounds;
    if (std::holds_alternative<Experts>(ops[i])) return nullptr;
  }
  return after;
}

const Adapters* adapters_of(const Op& op) {
  if (auto* layer = std::get_if<Linear>(&op)) return layer->adapters;
  if (auto* layer = std::get_if<ScreenedLinear>(&op)) return layer->exact.adapters;
  if (auto* layer = std::get_if<Lora>(&op)) return layer->adapters;
  return nullptr;
}

}  // namespace

Engine::Engine(const Kernels& kernels, const Kernels& cache_kernels, int threads, int max_tokens,
               int block_size)
    : kernels_(kernels),
      threads_(threads),
      block_size_(block_size),
      program_(kernels_, max_tokens),
      attention_(cache_kernels, block_size),
      texts_(kernels_),
      recurrence_(kernels_, batch_),
      head_products_(kernels_),
      quantizer_(kernels_),
      lora_(kernels_),
      mixture_(kernels_, quantizer_),
      screen_(kernels_, quantizer_) {
  require(threads > 0 && threads <= kMaxThreads, "the number of threads is out of range");
  require(max_tokens > 0 && max_tokens <= kMaxTokens, "max_num_batched_tokens is above 1048576");
  trim_heap();
  linear_scratch_ =
      reinterpret_cast<LinearScratch*>(arena_.allocate(sizeof(LinearScratch) * threads));
}

Engine::~Engine() {
  if (pool_owner_ != getpid()) static_cast<void>(pool_.release());
}

Pool& Engine::pool() {
  // A forked child has none of its parent's threads, so it can neither use nor join them.
  if (const pid_t self = getpid(); pool_owner_ != self) {
    static_cast<void>(pool_.release());
    pool_ = std::make_unique<Pool>(threads_);
    pool_owner_ = self;
  }
  return *pool_;
}

Program& Engine::program() {
  require(!started_, "the program cannot change once it has started");
  return program_;
}

void Engine::emit(int opcode, std::span<const char> arguments) {
  if (cpu::emit(program(), opcode, arguments)) return reserve(program_.head().back(), kPickedRows);
  reserve(program_.body().back(), program_.max_tokens());
}

int64_t Engine::bytes() const {
  return program_.bytes() + attention_.scratch_bytes() + texts_.scratch_bytes() +
         mixture_.scratch_bytes() + quantizer_.scratch_bytes() + head_products_.scratch_bytes() +
         lora_.scratch_bytes();
}

void Engine::start(std::span<const CacheGroup> groups, int state_slots) {
  const View& logits = program().logits();
  const bool samples = !program_.links() || program_.links()->samples();
  require(!samples || (logits.data && logits.format == Format::kF32),
          "the program gives no float32 logits");
  program_.release_staging();
  trim_heap();
  attention_.allocate(groups);
  recurrence_.allocate(state_slots, program_.state_floats());
  for (const Op& op : program_.body()) {
    if (auto* layer = std::get_if<Attention>(&op)) attention_.check_place(*layer);
  }
  std::vector<Sampler> samplers;
  for (int thread = 0; samples && thread < threads_; ++thread)
    samplers.emplace_back(kernels_, logits.width, sampler_arena_);
  samplers_ = std::move(samplers);
  started_ = true;
}

void Engine::reserve(const Op& op, int max_rows) {
  if (auto* layer = std::get_if<Attention>(&op)) attention_.reserve(*layer, max_rows, threads_);
  if (auto* layer = std::get_if<EncoderAttention>(&op)) texts_.reserve(*layer, threads_);
  if (auto* layer = std::get_if<Experts>(&op)) mixture_.reserve(*layer, max_rows, threads_);
  if (auto* layer = std::get_if<Linear>(&op)) quantizer_.reserve(layer->matrix, layer->x, max_rows);
  if (auto* layer = std::get_if<ScreenedLinear>(&op)) screen_.reserve(*layer);
  if (auto* layer = std::get_if<HeadLinear>(&op)) head_products_.reserve(*layer, threads_);
  if (const Adapters* adapters = adapters_of(op)) lora_.reserve(*adapters, max_rows, threads_);
}

void Engine::step(const Step& step) {
  require(started_, "the engine has not started");
  batch_.read(step,
              {program_.max_tokens(), block_size_, attention_.table_blocks(), recurrence_.slots(),
               program_.input_widths(), program_.output_width(false), program_.output_width(true)});
  const int picked = batch_.rows.size();
  if (!samplers_.empty()) sampling_.read(step, picked, program_.logits().width);

  const FloatMode mode;
  pool();
  attention_.begin_step(batch_);
  texts_.begin_step(batch_);
  if (!tallies_.empty()) tallied_ = now();
  run_all(program_.body(), {static_cast<int>(batch_.tokens.size()), nullptr},
          first_linear(program_.head(), 0), 0);
  const int slices = ceil_div(picked, kPickedRows);
  for (int64_t slice = 0; slice < slices; ++slice) {
    const int first = picked * slice / slices, count = picked * (slice + 1) / slices - first;
    run_all(program_.head(), {count, &batch_.rows[first]}, first_linear(program_.body(), 0),
            program_.body().size());
    if (samplers_.empty()) continue;
    pool_->run(count, [&](int row, int thread) {
      samplers_[thread].run(sampling_, first + row, program_.logits().floats(row));
    });
    if (!tallies_.empty()) tally(tallies_.size() - 1);
  }
}

void Engine::run_all(const std::vector<Op>& ops, Rows rows, const Linear* after, size_t first) {
  for (size_t i = 0; i < ops.size(); ++i) {
    if (std::holds_alternative<Linear>(ops[i]) || std::holds_alternative<ScreenedLinear>(ops[i]) ||
        std::holds_alternative<Experts>(ops[i]))
      upcoming_ = first_linear(ops, i + 1, after);
    std::visit([&](const auto& op) { run(op, rows); }, ops[i]);
    if (!tallies_.empty()) tally(first + i, work(ops[i], rows.count));
  }
}

Work Engine::work(const Op& op, int rows) const {
  if (auto* layer = std::get_if<Attention>(&op)) return attention_.work(*layer);
  if (auto* layer = std::get_if<EncoderAttention>(&op)) return texts_.work(*layer);
  if (auto* layer = std::get_if<Experts>(&op)) return mixture_.work(*layer);
  if (auto* layer = std::get_if<Linear>(&op)) return work_of(layer->matrix, rows);
  if (std::holds_alternative<ScreenedLinear>(op)) return screen_.work();
  if (auto* layer = std::get_if<HeadLinear>(&op)) return work_of(layer->matrix, rows);
  if (auto* layer = std::get_if<CausalConv>(&op)) return recurrence_.work(*layer);
  if (auto* layer = std::get_if<Scan>(&op)) return recurrence_.work(*layer);
  return {};
}

void Engine::tally(size_t number, const Work& work) {
  auto& [seconds, total] = tallies_[number];
  const double before = std::exchange(tallied_, now());
  seconds += tallied_ - before;
  total = {total.bytes + work.bytes, total.operations + work.operations, work.bits};
}

double Engine::profile(std::span<Usage> usage) {
  require(started_ && usage.size() == program_.body().size() + program_.head().size() + 1,
          "a profile does not match the program");
  const FloatMode mode;
  tallies_.resize(usage.size());
  std::map<int, double> rates;
  for (size_t i = 0; i < usage.size(); ++i) {
    const auto [seconds, work] = std::exchange(tallies_[i], {});
    if (work.operations && !rates[work.bits])
      rates[work.bits] = measure_multiply_rate(pool(), kernels_, work.bits);
    usage[i] = {seconds, work.bytes, work.operations, work.operations ? rates[work.bits] : 0};
  }
  return measure_bandwidth(pool(), kernels_);
}

void Engine::run(const Embed& op, Rows rows) {
  const int32_t* indices = op.by_position ? batch_.positions.data() : batch_.tokens.data();
  const auto inside = [&](int row) {
    const int64_t index = int64_t{indices[row]} + op.offset;
    return indices[row] >= 0 && index >= 0 && index < op.table.outputs;
  };
  for (int row = 0; row < rows.count; ++row) {
    require(op.partial || inside(row), "a token or position is beyond its embedding table");
  }
  const auto embed = kernels_.for_matrix(op.table).embed;
  pool_->for_each_row(rows.count, 8 * op.out.width, [&](int row) {
    if (inside(row)) return embed(op, row, indices[row] + op.offset);
    std::fill_n(op.out.row(row), round_up(op.out.width, kPanel) * size_of(op.out.format), 0);
  });
}

void Engine::run(const Input& op, Rows rows) {
  const float* const given = batch_.inputs[op.index];
  const int64_t width = op.out.width;
  pool_->for_each_row(rows.count, width, [&](int row) {
    float* const out = op.out.floats(row);
    given ? std::copy_n(given + row * width, width, out) : std::fill_n(out, width, 0.0f);
    op.out.clear_padding(row);
  });
}

void Engine::run(const Output& op, Rows rows) {
  const int64_t width = program_.output_width(rows.picked);
  float* const first = rows.picked
                           ? &batch_.picked_outputs[(rows.picked - batch_.rows.data()) * width]
                           : batch_.outputs.data();
  pool_->for_each_row(rows.count, op.x.width, [&](int row) {
    std::copy_n(op.x.floats(row), op.x.width, first + row * width + op.column);
  });
}

Fetch Engine::fetch() const {
  const bool stays_cached = program_.bytes() <= threads_ * kCachedBytes;
  return stays_cached ? kept(kernels_.fetch) : kernels_.fetch;
}

bool Engine::shrink(const Linear& op, int rows) {
  const Adapters* const next = upcoming_ ? upcoming_->adapters : nullptr;
  return op.adapters && lora_.shrink(*pool_, *op.adapters, op.x, op.slots, rows, next);
}

void Engine::multiply(const Linear& op, int rows, bool adapted) {
  Linear product = op;
  product.fetch = fetch();
  product.x = quantizer_.inputs_for(*pool_, op.matrix, op.x, rows);
  if (upcoming_) expect_linear(*pool_, kernels_, *upcoming_, rows);
  run_linear(*pool_, kernels_, product, rows, linear_scratch_, adapted ? &lora_ : nullptr);
}

void Engine::run(const Linear& op, Rows rows) { multiply(op, rows.count, shrink(op, rows.count)); }

void Engine::run(const Lora& op, Rows rows) { lora_.run(*pool_, op, rows.count); }

void Engine::run(const ScreenedLinear& op, Rows rows) {
  // The bounds know nothing of adapters.
  if (shrink(op.exact, rows.count)) return multiply(op.exact, rows.count, true);
  ScreenedLinear products = op;
  products.exact.fetch = products.bounds.fetch = fetch();
  if (upcoming_) expect_linear(*pool_, kernels_, *upcoming_, rows.count);
  screen_.run(*pool_, products, sampling_, rows.picked - batch_.rows.data(), rows.count, samplers_,
              linear_scratch_);
}

void Engine::run(const HeadLinear& op, Rows rows) {
  head_products_.run(*pool_, op, rows.count, linear_scratch_);
}

void Engine::run(const Route& op, Rows rows) {
  pool_->for_each_row(rows.count, 8 * op.out.width, [&](int row) { route(kernels_, op, row); });
}

void Engine::run(const Experts& op, Rows rows) {
  mixture_.run(*pool_, op, rows.count, upcoming_, linear_scratch_);
}

void Engine::run(const Norm& op, Rows rows) {
  pool_->for_each_row(rows.count, op.out.width, [&](int row) { kernels_.norm(op, row); });
}

void Engine::run(const HeadNorm& op, Rows rows) {
  pool_->for_each_row(rows.count, op.out.width, [&](int row) { kernels_.head_norm(op, row); });
}

void Engine::run(const Angles& op, Rows rows) {
  pool_->for_each_row(rows.count, 16 * op.out.width,
                      [&](int row) { write_angles(op, row, batch_.positions[row]); });
}

void Engine::run(const Rope& op, Rows rows) {
  pool_->for_each_row(rows.count, op.out.width, [&](int row) { kernels_.rope(op, row); });
}

void Engine::run(const Attention& op, Rows) { attention_.run(*pool_, op); }

void Engine::run(const EncoderAttention& op, Rows) { texts_.run(*pool_, op); }

void Engine::run(const CausalConv& op, Rows) { recurrence_.run(*pool_, op); }

void Engine::run(const Scan& op, Rows) { recurrence_.run(*pool_, op); }

void Engine::run(const Elementwise& op, Rows rows) {
  pool_->for_each_row(rows.count, op.out.width,
                      [&](int row) { kernels_.elementwise(op, row, row); });
}

void Engine::run(const ScaleByPosition& op, Rows rows) {
  pool_->for_each_row(rows.count, op.out.width, [&](int row) {
    const int64_t periods = (int64_t{batch_.positions[row]} + op.offset) / op.period;
    const float factor = 1 + op.strength * std::log1p(static_cast<float>(periods));
    kernels_.elementwise({op.out, op.x, {}, Activation::kScale, factor, false}, row, row);
  });
}

void Engine::run(const ReplaceRows& op, Rows rows) {
  pool_->for_each_row(rows.count, op.out.width, [&](int row) {
    const View& source = *op.flags.floats(row) != 0 ? op.replacement : op.x;
    kernels_.elementwise({op.out, source, {}, Activation::kIdentity, 0, false}, row, row);
  });
}

void Engine::run(const Concat& op, Rows rows) {
  pool_->for_each_row(rows.count, op.out.width, [&](int row) { concat(op, row); });
}

void Engine::run(const PickGroups& op, Rows rows) {
  pool_->for_each_row(rows.count, op.out.width, [&](int row) {
    pick_group(op, row, rows.picked[row], batch_.tokens.size());
  });
}

void Engine::run(const Pick& op, Rows rows) {
  const Elementwise copy{op.out, op.x, {}, Activation::kIdentity, 0, false};
  pool_->for_each_row(rows.count, op.out.width,
                      [&](int row) { kernels_.elementwise(copy, row, rows.picked[row]); });
}

void Engine::run(const Exchange& op, Rows rows) { program_.links()->run(*pool_, op, rows.count); }

}  // namespace cpu
