// Arm's `smmla` multiplies eight inputs of two rows by those of two outputs: twice what `sdot`
// does. Its sums are the very same integers, but lie in 2 x 2 blocks while a stretch lasts.
#pragma once

#include "codes.h"

namespace cpu::ISA {

// Between the sums of pairs of rows and their blocks, either way. A last odd row stays as it is.
template <int kRows, int kVectors>
ALWAYS_INLINE void swap_blocks(Words (&sums)[kRows][kVectors]) {
  UNROLL
  for (int r = 0; r + 1 < kRows; r += 2) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words a = sums[r][v], b = sums[r + 1][v];
      sums[r][v] = __builtin_shufflevector(a, b, 0, 1, 4, 5);
      sums[r + 1][v] = __builtin_shufflevector(a, b, 2, 3, 6, 7);
    }
  }
}

ALWAYS_INLINE Words add_block(Words rows, Words outputs, Words sums) {
  return bits<Words>(
      vmmlaq_s32(bits<int32x4_t>(sums), bits<int8x16_t>(rows), bits<int8x16_t>(outputs)));
}

// As `add_quad`, for sums that are in blocks.
template <int kRows, int kVectors, class Codes>
ALWAYS_INLINE void add_blocks(Words (&sums)[kRows][kVectors], Codes reader, const char* codes,
                              int64_t quad, const char* inputs, int64_t stride) {
  UNROLL
  for (int step = 0; step < 4; step += 2, inputs += 8) {
    Words pairs[kRows / 2];
    UNROLL
    for (int r = 0; r + 1 < kRows; r += 2) {
      const uint64x2_t both{load<uint64_t>(inputs + r * stride),
                            load<uint64_t>(inputs + (r + 1) * stride)};
      pairs[r / 2] = bits<Words>(both);
    }
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words first = reader.read(codes + v * sizeof(Words), quad, step),
                  second = reader.read(codes + v * sizeof(Words), quad, step + 1);
      const Words low = __builtin_shufflevector(first, second, 0, 4, 1, 5),
                  high = __builtin_shufflevector(first, second, 2, 6, 3, 7);
      UNROLL
      for (int r = 0; r + 1 < kRows; r += 2) {
        sums[r][v] = add_block(pairs[r / 2], low, sums[r][v]);
        sums[r + 1][v] = add_block(pairs[r / 2], high, sums[r + 1][v]);
      }
      if constexpr (kRows % 2) {
        const char* const odd = inputs + (kRows - 1) * stride;
        Words& own = sums[kRows - 1][v];
        own = ByteDot::add(first, load<uint32_t>(odd) + Words{}, own);
        own = ByteDot::add(second, load<uint32_t>(odd + 4) + Words{}, own);
      }
    }
    asm volatile("" ::: "memory");
  }
}

}  // namespace cpu::ISA
