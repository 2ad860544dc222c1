// Keeps exceptions from crossing the C interface.
#include "api.h"

#include <exception>
#include <string>

#include "dispatch.h"
#include "engine.h"
#include "instructions.h"

using namespace cpu;

namespace {

thread_local std::string last_error;

template <class Result, class Action>
Result guarded(Result failure, Action action) {
  try {
    return action();
  } catch (const std::exception& error) {
    last_error = error.what();
    if constexpr (std::is_integral_v<Result>) {
      if (dynamic_cast<const BrokenLink*>(&error)) return kBrokenLink;
    }
    return failure;
  }
}

template <class Action>
int64_t status(const void* handle, Action action) {
  return guarded<int64_t>(-1, [&]() -> int64_t {
    require(handle != nullptr, "the handle is closed");
    if constexpr (std::is_void_v<decltype(action())>) {
      action();
      return 0;
    } else {
      return static_cast<int64_t>(action());
    }
  });
}

template <class T>
std::span<T> span_of(T* data, int64_t count) {
  require(count >= 0 && (data || !count), "an array is missing");
  return {data, static_cast<size_t>(count)};
}

}  // namespace

int32_t cpu_abi_version() { return kAbiVersion; }

const char* cpu_error() { return last_error.c_str(); }

const char* cpu_instruction_sets() {
  static const std::string names = usable_instruction_sets();
  return names.c_str();
}

const char* cpu_declarations() {
  static const std::string text = declarations();
  return text.c_str();
}

Engine* cpu_create(const char* isa, Format format, Format cache_format, int32_t threads,
                   int32_t max_tokens, int32_t block_size) {
  return guarded<Engine*>(nullptr, [&] {
    return new Engine(kernels_for(isa, format), kernels_for(isa, cache_format), threads, max_tokens,
                      block_size);
  });
}

void cpu_destroy(Engine* engine) {
  delete engine;
  trim_heap();
}

int32_t cpu_operand_format(Engine* engine) {
  return status(engine, [&] { return engine->program().kernels().operand; });
}

int32_t cpu_prefers_pairs(Engine* engine) {
  return status(engine, [&] { return engine->program().kernels().prefers_pairs; });
}

int64_t cpu_allocated_bytes(Engine* engine) { return engine ? engine->bytes() : -1; }

int32_t cpu_buffer(Engine* engine, int32_t width, Format format, int32_t picked, int32_t depth) {
  return status(engine, [&] { return engine->program().add_buffer(width, format, picked, depth); });
}

int32_t cpu_vector(Engine* engine, const float* values, int32_t count) {
  return status(engine, [&] { return engine->program().add_vector(values, count); });
}

int32_t cpu_matrix(Engine* engine, int32_t outputs, int32_t inputs, const Coding* coding) {
  return status(engine, [&] { return engine->program().add_matrix(outputs, inputs, *coding); });
}

int32_t cpu_adapters(Engine* engine, int32_t slots, int32_t inputs, int32_t gated,
                     const AdaptedLayer* layers, int32_t count) {
  return status(engine, [&] {
    return engine->program().add_adapters(slots, inputs, gated, span_of(layers, count));
  });
}

int32_t cpu_fill_vector(Engine* engine, int32_t vector, const float* values, int32_t count) {
  return status(engine, [&] { engine->weights().fill_vector(vector, span_of(values, count)); });
}

int32_t cpu_fill_adapter(Engine* engine, int32_t adapters, int32_t layer, int32_t slot,
                         int32_t is_up, const float* values, int64_t count) {
  return status(engine, [&] {
    engine->weights().adapters(adapters).fill(layer, slot, is_up, span_of(values, count));
  });
}

int32_t cpu_pack(Engine* engine, int32_t matrix, int32_t first, const char* rows, int64_t size,
                 Format format) {
  return status(engine, [&] {
    engine->weights().pack(engine->pool(), matrix, first, span_of(rows, size), format);
  });
}

int32_t cpu_save(Engine* engine, int32_t file, const uint64_t* keys, int32_t count) {
  return status(engine, [&] { engine->program().save(file, span_of(keys, count)); });
}

int64_t cpu_restore(Engine* engine, int32_t matrix, uint64_t key, const char* data, int64_t size) {
  return status(engine, [&] {
    return engine->program().restore(engine->pool(), matrix, key, span_of(data, size));
  });
}

int32_t cpu_emit(Engine* engine, int32_t opcode, const char* arguments, int64_t size) {
  return status(engine, [&] { engine->emit(opcode, span_of(arguments, size)); });
}

int32_t cpu_start(Engine* engine, const CacheGroup* groups, int32_t count, int32_t state_slots) {
  return status(engine, [&] { engine->start(span_of(groups, count), state_slots); });
}

int32_t cpu_step(Engine* engine, const Sizes* sizes, const char* plan, char* result) {
  return status(engine, [&] { engine->step(Step(*sizes, plan, result)); });
}

int64_t cpu_profile(Engine* engine, Usage* usage, int32_t count) {
  return status(engine, [&] { return engine->profile(span_of(usage, count)); });
}

int64_t cpu_mailbox_bytes() { return sizeof(Mailbox); }

Links* cpu_connect(const Peer* peers, int32_t size, int32_t index, int32_t stages, int32_t spins,
                   Remote remote) {
  return guarded<Links*>(nullptr,
                         [&] { return new Links(peers, size, index, stages, spins, remote); });
}

void cpu_disconnect(Links* links) { delete links; }

int32_t cpu_join(Engine* engine, Links* links) {
  return status(engine, [&] { engine->program().join(links); });
}

int32_t cpu_exchange(Links* links, Collective kind, int32_t rows, float* x, int32_t width,
                     float* out, int32_t out_width) {
  return status(links, [&] {
    require(width > 0 && (out_width > 0) == (kind != Collective::kSend), "a width is out of range");
    const auto view = [](float* data, int64_t stride, int width) {
      return width ? View{reinterpret_cast<char*>(data), stride * 4, width} : View{};
    };
    const Exchange op{kind, view(out, round_up(out_width, kPanel), out_width),
                      view(x, width, width)};
    links->check(op);
    Pool alone(1);
    links->run(alone, op, rows);
  });
}
