// One line of AVX2's full tile in 16 bits, in assembly. It needs nearly every register, and gcc
// spills sums in the C++ version, which costs a fifth of the speed.
#pragma once

#if defined(ISA_AVX2) && !defined(EMULATE)
#define HAS_AVX2_STEP

#include "vector.h"

// clang-format off
// Weights are in ymm14 and ymm15, and the input in ymm13.
#define ROW(address, a, b)                      \
  "vbroadcastss " address ", %%ymm13\n"         \
  "vfmadd231ps %%ymm14, %%ymm13, %" #a "\n"     \
  "vfmadd231ps %%ymm15, %%ymm13, %" #b "\n"
#define ROWS(at)                                                                         \
  ROW(at "(%[x0])", 0, 1) ROW(at "(%[x0],%[dx])", 2, 3) ROW(at "(%[x0],%[dx],2)", 4, 5)  \
  ROW(at "(%[x3])", 6, 7) ROW(at "(%[x3],%[dx])", 8, 9) ROW(at "(%[x3],%[dx],2)", 10, 11)
#define STEP(first_weights, second_weights)                                                     \
  asm volatile(first_weights ROWS("0") second_weights ROWS("4")                                 \
               : "+x"(s[0][0]), "+x"(s[0][1]), "+x"(s[1][0]), "+x"(s[1][1]), "+x"(s[2][0]),     \
                 "+x"(s[2][1]), "+x"(s[3][0]), "+x"(s[3][1]), "+x"(s[4][0]), "+x"(s[4][1]),     \
                 "+x"(s[5][0]), "+x"(s[5][1])                                                   \
               : [w] "r"(line), [x0] "r"(inputs), [x3] "r"(inputs + 3 * stride), [dx] "r"(stride), \
                 [mask] "m"(kHighHalf)                                                          \
               : "xmm13", "xmm14", "xmm15", "memory")
// clang-format on

namespace cpu::ISA {

template <Format kFormat>
ALWAYS_INLINE void avx2_step(Floats (&s)[6][2], const char* line, const char* inputs,
                             int64_t stride) {
  static constexpr uint32_t kHighHalf = 0xffff0000;
  if constexpr (kFormat == Format::kBf16) {
    STEP(
        "vmovdqu (%[w]), %%ymm14\n vpslld $16, %%ymm14, %%ymm14\n"
        "vmovdqu 32(%[w]), %%ymm15\n vpslld $16, %%ymm15, %%ymm15\n",
        "vbroadcastss %[mask], %%ymm15\n"
        "vpand (%[w]), %%ymm15, %%ymm14\n vpand 32(%[w]), %%ymm15, %%ymm15\n");
  } else {
    STEP("vcvtph2ps (%[w]), %%ymm14\n vcvtph2ps 16(%[w]), %%ymm15\n",
         "vcvtph2ps 32(%[w]), %%ymm14\n vcvtph2ps 48(%[w]), %%ymm15\n");
  }
}

}  // namespace cpu::ISA

#undef ROW
#undef ROWS
#undef STEP
#endif
