// Intel's matrix extensions. They replace only the products of `avx512_bf16` and `avx512_vnni`.
#include "attention.h"
#include "integers.h"

namespace cpu {
namespace avx512_bf16 {
const Kernels& kernels(Format);
}
namespace avx512_vnni {
extern const IntegerKernels kIntegers;
}
}  // namespace cpu

namespace cpu::ISA {
namespace {

const Kernels& vectors() { return avx512_bf16::kernels(Format::kBf16); }

// AMX rounds differently, so whether it is used may depend on the layer but never on the batch.
void float_product(const Linear& op, Range rows, Range strips, LinearScratch& scratch) {
  if (op.matrix.lines % kUnitRows) return vectors().floats.linear(op, rows, strips, scratch);
  FloatTask(op, rows, scratch).run(strips);
}

void attend_heads(const Attention& op, const AttentionMemory& memory, const Tokens& tokens,
                  int kv_head, Range spans, float* partials, char* room) {
  const bool fits = op.head_size % kBlockOutputs == 0 && op.value_size % kBlockOutputs == 0;
  const auto own = fits ? attend<UnitAttention> : vectors().attend;
  own(op, memory, tokens, kv_head, spans, partials, room);
}

// With few rows, or with the small groups of a GGUF file, the unit is no faster.
void integer_product(const Linear& op, Range rows, Range strips, LinearScratch& scratch) {
  if (rows.end - rows.begin <= kUnitRows || !op.matrix.coding.rotated)
    return avx512_vnni::kIntegers.matrix.linear(op, rows, strips, scratch);
  IntegerTask(op, rows, scratch).run(strips);
}

template <bool kBytes>
double multiply_only(int64_t turns) {
  Unit<kBytes> unit;
  unit.shape(kBlockRows);
  for (int64_t turn = 0; turn < turns; turn += 4) {
    registers::multiply_add<kBytes, 0, 4, 6>(), registers::multiply_add<kBytes, 1, 4, 7>();
    registers::multiply_add<kBytes, 2, 5, 6>(), registers::multiply_add<kBytes, 3, 5, 7>();
  }
  return 2.0 * turns * kUnitRows * kPanel * (kBytes ? kLine : kLine / 2);
}

}  // namespace

const Kernels& kernels(Format weights) {
  static const Kernels table = [] {
    Kernels own = vectors();
    own.floats.linear = float_product;
    own.attend = attend_heads;
    own.multiply_only = multiply_only<false>;
    own.takes_bands = true;
    own.attention_bytes = UnitAttention::bytes;
    return own;
  }();
  return weights == Format::kBf16 ? table : avx512_bf16::kernels(weights);
}

const IntegerKernels& integers() {
  static const IntegerKernels table = [] {
    IntegerKernels own = avx512_vnni::kIntegers;
    own.matrix.linear = integer_product;
    own.multiply_only = [](int, int64_t turns) { return multiply_only<true>(turns); };
    own.takes_bands = true;
    return own;
  }();
  return table;
}

}  // namespace cpu::ISA
