// The C interface. `native.py` mirrors these structs field for field, but not `arguments.h`.
//
// A function that fails returns -1, kBrokenLink or null, and `cpu_error` then says why. Every size
// and index is checked on the way in, so the kernels check nothing.
#pragma once

#include <cstdint>

namespace cpu {

constexpr int32_t kAbiVersion = 10;
constexpr int32_t kNone = -1;
constexpr int32_t kBrokenLink = -2;

enum class Format : int32_t { kF32, kBf16, kF16 };

// An enumeration whose members Python learns from `cpu_declarations`.
#define DECLARED_ENUM(Name, ...)             \
  enum class Name : int32_t { __VA_ARGS__ }; \
  constexpr char k##Name##Declaration[] = "enum " #Name ": " #__VA_ARGS__

// kScale, kSoftCap and kClampedSwiglu take an `amount`. All before kClampedSwiglu give 0 for 0, and
// so keep a row's padding.
DECLARED_ENUM(Activation, kIdentity, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kScale, kSoftCap,
              kClampedSwiglu, kSigmoid);
DECLARED_ENUM(Collective, kAllReduce, kAllGather, kSend, kReceive);

// How a matrix is quantised: a weight is an integer, less its group's zero, times the scales of its
// group and its row, plus its group's minimum.
struct Coding {
  int32_t bits;      // 2 to 6, or 8. With 0, the matrix is in the engine's format.
  int32_t group;     // Inputs per scale: a power of two from 16 to 256, and 256 if rotated.
  int32_t stretch;   // The same for the activations. It is no larger than `group`.
  int32_t split;     // Whether an activation takes two bytes: the second is what the first left.
  int32_t rotated;   // Whether the rows come as floats, to be rotated and rounded.
  int32_t bounding;  // Whether a rotated matrix gives upper bounds of the unrounded products.
  int32_t minimums;  // Whether groups have minimums. The integers are then unsigned.
  int32_t factored;  // Whether a scale, and a minimum, is a float16 times a signed byte.
  int32_t shared;    // Whether that float16 is the same for each 256 inputs.
  int32_t zeros;     // Whether groups have zeros.
  int32_t row_scales;
  int32_t fp8;     // Whether the codes are e4m3 numbers, which the float kernels multiply.
  int32_t paired;  // Whether float32 weights are multiplied by Winograd's way. Then `bits` is 0.
  Format scale_format;
  int32_t index_bits;  // 3 or 4 if every integer is one of `levels`, and is stored as its index.
  int8_t levels[16];
};

// One of the linear layers of a product that has LoRA slots.
struct AdaptedLayer {
  int32_t outputs;
  int32_t rank;  // The most that a slot holds; 0 if this layer has none.
};

// The layers that share a window, or that have none. A block holds a share for each of them.
struct CacheGroup {
  int32_t blocks;
  int32_t table;  // 0 for `block_table`, or else which of `window_tables`, counting from 1.
  int64_t block_bytes;
};

// `core.plugin.DRAW`, which may have more fields after these.
struct Draw {
  uint64_t seed;
  int32_t position, token, logprobs;
  float temperature, top_p, min_p;
  int32_t top_k;
  float repetition_penalty, frequency_penalty, presence_penalty;
  int32_t history_start, output_start, history_stop, bias_start, bias_stop, mask;
};

struct Bias {
  int32_t token;
  float value;
};

// The sizes in bytes of a `StepPlan`'s arrays, and then of a `StepResult`'s. Each set lies end to
// end in one buffer, because taking an array's address costs microseconds in Python.
struct Sizes {
  int64_t tokens, starts, cached, block_table, rows, draws, history, biases, masks;
  int64_t noise;          // A row for each draw that samples; or nothing, for Philox.
  int64_t window_tables;  // End to end, each of the shape of `block_table`.
  int64_t state_slots;
  int64_t given_inputs;  // The indices of the named inputs that are not zeros.
  int64_t inputs;        // Those, one after another, each with a row for every token.
  int64_t chosen, logprobs, ranks, top_tokens, top_logprobs, logits;
  int64_t outputs;  // The named outputs side by side: a row for each token, then each picked.
};

// `core.plugin.Usage`.
struct Usage {
  double seconds, bytes, operations, multiply_rate;
};

// How this rank reaches another.
struct Peer {
  char* mailbox;     // In shared memory; null if it is on another host.
  int32_t lifeline;  // A descriptor that becomes readable once the peer has exited.
};

// Gathers from, sends to or receives from ranks on other hosts. Returns false on failure.
using Remote = bool (*)(Collective kind, float* outgoing, float* incoming, int32_t rows,
                        int32_t columns);

class Engine;
class Links;

}  // namespace cpu

#pragma GCC visibility push(default)
extern "C" {

int32_t cpu_abi_version();
const char* cpu_error();
// The instruction sets that this processor can run, best first, separated by spaces.
const char* cpu_instruction_sets();
// The enumerations above, and the structs of `arguments.h`. `instructions.h` has the format.
const char* cpu_declarations();

cpu::Engine* cpu_create(const char* isa, cpu::Format format, cpu::Format cache_format,
                        int32_t threads, int32_t max_tokens, int32_t block_size);
void cpu_destroy(cpu::Engine* engine);
// The format in which a linear instruction takes its input.
int32_t cpu_operand_format(cpu::Engine* engine);
// 1 if matrices may be `paired`, and this processor then multiplies them faster; or else 0.
int32_t cpu_prefers_pairs(cpu::Engine* engine);
int64_t cpu_allocated_bytes(cpu::Engine* engine);

// These three return an id. A buffer has `depth` rows for each token, or for each that is picked.
int32_t cpu_buffer(cpu::Engine* engine, int32_t width, cpu::Format format, int32_t picked,
                   int32_t depth);
int32_t cpu_vector(cpu::Engine* engine, const float* values, int32_t count);
int32_t cpu_matrix(cpu::Engine* engine, int32_t outputs, int32_t inputs, const cpu::Coding* coding);
// The LoRA slots of the layers of one product, which also get an id.
int32_t cpu_adapters(cpu::Engine* engine, int32_t slots, int32_t inputs, int32_t gated,
                     const cpu::AdaptedLayer* layers, int32_t count);

// These three may also come between steps, to change the weights.
int32_t cpu_fill_vector(cpu::Engine* engine, int32_t vector, const float* values, int32_t count);
int32_t cpu_fill_adapter(cpu::Engine* engine, int32_t adapters, int32_t layer, int32_t slot,
                         int32_t is_up, const float* values, int64_t count);
// Writes whole strips of a matrix, from strip `first` on, leaving no gap before them. `coding.h`
// has the layout of rows that are quantised already.
int32_t cpu_pack(cpu::Engine* engine, int32_t matrix, int32_t first, const char* rows, int64_t size,
                 cpu::Format format);

// Writes a record (`packed.h`) for each matrix whose key is not 0.
int32_t cpu_save(cpu::Engine* engine, int32_t file, const uint64_t* keys, int32_t count);
// In place of `cpu_pack`: takes the record at `data`, which must outlive the engine, and returns
// its size. If it is stale or damaged, returns 0 and leaves the matrix empty.
int64_t cpu_restore(cpu::Engine* engine, int32_t matrix, uint64_t key, const char* data,
                    int64_t size);
// Appends to the program. The last instruction gives the logits.
int32_t cpu_emit(cpu::Engine* engine, int32_t opcode, const char* arguments, int64_t size);

// The first group is the full layers', even if there are none. Any other on table 0 has as many
// blocks, and the rest take the other tables in order.
int32_t cpu_start(cpu::Engine* engine, const cpu::CacheGroup* groups, int32_t count,
                  int32_t state_slots);
int32_t cpu_step(cpu::Engine* engine, const cpu::Sizes* sizes, const char* plan, char* result);
// Usage since the last call; the first call starts the counting. One entry per instruction on every
// token, one per instruction on the picked rows, and one for sampling. Returns memory bandwidth.
int64_t cpu_profile(cpu::Engine* engine, cpu::Usage* usage, int32_t count);

int64_t cpu_mailbox_bytes();
cpu::Links* cpu_connect(const cpu::Peer* peers, int32_t size, int32_t index, int32_t stages,
                        int32_t spins, cpu::Remote remote);
void cpu_disconnect(cpu::Links* links);
// Makes the engine one of these ranks, before any instruction. The links must outlive its steps.
int32_t cpu_join(cpu::Engine* engine, cpu::Links* links);
// An exchange outside a step. The rows of `out` are padded to a multiple of 16.
int32_t cpu_exchange(cpu::Links* links, cpu::Collective kind, int32_t rows, float* x, int32_t width,
                     float* out, int32_t out_width);
}
#pragma GCC visibility pop
