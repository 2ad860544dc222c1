// Compiled once for each instruction set, with ISA defined as its name.
#include "attention.h"
#include "encoder.h"
#include "fp8.h"
#include "linear.h"
#include "logits.h"
#include "low_rank.h"
#include "packing.h"
#include "pairs.h"
#include "peaks.h"
#include "recurrent.h"
#include "rows.h"

namespace cpu::ISA {

template <class Dot>
constexpr Kernels kTable{
    .weights = Dot::kWeights,
    .operand = Dot::kOperand,
    .floats = {pack<Dot::kWeights>, embed<Dot::kWeights>, each_strip<linear<Dot>>},
    .fp8 = kFp8Kernels<Dot::kOperand>,
#ifdef ISA_AVX512
    .pairs = {pack_pairs, nullptr, each_strip<paired_linear>},
    .balance = balance,
#endif
    .low_rank = &kLowRankKernels<Dot>,
    .score_experts = score_experts,
    .mix = mix_experts,
    .norm = norm,
    .head_norm = head_norm,
    .rope = rope,
    .elementwise = elementwise,
    .convolve = convolve,
    .scan = scan,
    .store = store_tokens<Dot>,
    .attend = attend<SpanAttention<Dot>>,
    .finish = finish_tokens,
    .attend_text = attend_text,
    .load_logits = load_logits,
    .weigh = weigh,
    .sum_chunks = sum_chunks,
    .find = find,
    .find_between = find_between,
    .count_above = count_above,
    .read_only = read_only,
    .multiply_only = multiply_floats_only<Dot>,
    .attention_bytes = [](int) -> size_t { return 0; },
};

const Kernels& kernels(Format weights) {
  if (weights == Format::kBf16) return kTable<Bf16>;
  return weights == Format::kF16 ? kTable<Widened<Format::kF16>> : kTable<Widened<Format::kF32>>;
}

}  // namespace cpu::ISA
