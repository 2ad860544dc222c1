// Turning a square of vectors about its diagonal.
#pragma once

#include <utility>

#include "vector.h"

namespace cpu::ISA {

// Swaps the blocks of kApart lanes that lie off the diagonal of two rows.
template <int kApart, int... kLane>
ALWAYS_INLINE void swap_blocks(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
  const Floats upper =
      __builtin_shufflevector(a, b, (kLane & kApart ? kLanes + kLane - kApart : kLane)...);
  b = __builtin_shufflevector(a, b, (kLane & kApart ? kLanes + kLane : kLane + kApart)...);
  a = upper;
}

template <int kApart = 1>
ALWAYS_INLINE void transpose(Floats (&rows)[kLanes]) {
  if constexpr (kApart < kLanes) {
    UNROLL
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      const int i = pair + pair / kApart * kApart;
      swap_blocks<kApart>(rows[i], rows[i + kApart], std::make_integer_sequence<int, kLanes>{});
    }
    transpose<2 * kApart>(rows);
  }
}

// Lane i gets the sum of the lanes of `rows[i]`. Every row's are added in the same order.
template <int kCount = kLanes>
ALWAYS_INLINE Floats sum_each(const Floats* rows) {
  if constexpr (kCount == 1) {
    return *rows;
  } else {
    Floats a = sum_each<kCount / 2>(rows), b = sum_each<kCount / 2>(rows + kCount / 2);
    swap_blocks<kCount / 2>(a, b, std::make_integer_sequence<int, kLanes>{});
    return a + b;
  }
}

}  // namespace cpu::ISA
