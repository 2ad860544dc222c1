// The multiply-add for each format of weights. A line takes `kPhases` multiply-adds.
#pragma once

#include "vector.h"

namespace cpu::ISA {

// Activations in float32, weights widened as they are loaded.
template <Format kFormat>
struct Widened {
  static constexpr Format kWeights = kFormat, kOperand = Format::kF32;
  static constexpr int kPhases = depth_of(kFormat);

  static ALWAYS_INLINE Floats weights(const char* line, int vector, int phase) {
    if constexpr (kFormat == Format::kF16) {
      return from_f16(load<Halves>(line + 2 * (phase * kPanel + vector * kLanes)));
    }
    const auto word = load<Words>(line + 4 * vector * kLanes);
    return bits<Floats>(kFormat == Format::kF32 ? word : phase ? word & 0xffff0000 : word << 16);
  }
  static ALWAYS_INLINE Floats input(const char* at, int phase) {
    return splat(load<float>(at + 4 * phase));
  }
  static ALWAYS_INLINE Floats multiply_add(Floats w, Floats x, Floats sum) {
    return fma_in_place(w, x, sum);
  }
  static ALWAYS_INLINE void store_inputs(char* to, Floats first, Floats second) {
    store(to, first);
    store(to + sizeof(Floats), second);
  }
};

#if defined(ISA_AVX512_BF16) || defined(ISA_NEON_I8MM)

// Pairs of bfloat16 on both sides, at twice the rate. Sums stay in float32.
struct Bf16 {
  static constexpr Format kWeights = Format::kBf16, kOperand = Format::kBf16;
  static constexpr int kPhases = 1;

  static ALWAYS_INLINE Floats weights(const char* line, int vector, int) {
    return load(line + vector * sizeof(Floats));
  }
  static ALWAYS_INLINE Floats input(const char* at, int) {
    return bits<Floats>(load<uint32_t>(at) + Words{});
  }
#ifdef ISA_NEON_I8MM
  static ALWAYS_INLINE Floats multiply_add(Floats w, Floats x, Floats sum) {
    return vbfdotq_f32(sum, bits<bfloat16x8_t>(w), bits<bfloat16x8_t>(x));
  }
  static ALWAYS_INLINE void store_inputs(char* to, Floats first, Floats second) {
    store(to, vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
  }
#else
  static ALWAYS_INLINE Floats multiply_add(Floats w, Floats x, Floats sum) {
    return _mm512_dpbf16_ps(sum, bits<__m512bh>(w), bits<__m512bh>(x));
  }
  static ALWAYS_INLINE void store_inputs(char* to, Floats first, Floats second) {
    store(to, _mm512_cvtne2ps_pbh(second, first));
  }
#endif
};

#else
using Bf16 = Widened<Format::kBf16>;
#endif

// The bytes of one row's activations that meet a line.
template <class Dot>
constexpr int kInputBytes = depth_of(Dot::kWeights) * size_of(Dot::kOperand);

// Where a panel keeps (output `lane`, input `k`), when its lines are `step` bytes apart.
// bfloat16 pairs its two inputs in each lane; float16 gives each half a line.
template <Format kFormat>
ALWAYS_INLINE int64_t place(int lane, int k, int step) {
  if constexpr (kFormat == Format::kF32) return int64_t{k} * step + 4 * lane;
  const int within = kFormat == Format::kBf16 ? 4 * lane + 2 * (k & 1) : 2 * lane + 32 * (k & 1);
  return int64_t{k >> 1} * step + within;
}

// Writes one output's weights, whose count is padded to a whole line.
template <Format kFormat>
ALWAYS_INLINE void scatter(const char* values, int lines, char* panel, int lane, int step) {
  constexpr int kUnit = kFormat == Format::kF16 ? 2 : 4, kInputs = kUnit / size_of(kFormat);
  for (int i = 0; i < lines * 4 / kUnit; ++i) {
    std::memcpy(panel + place<kFormat>(lane, i * kInputs, step), values + i * kUnit, kUnit);
  }
}

}  // namespace cpu::ISA
