// Combining the lanes of vectors.
#pragma once

#include <utility>

#include "kernels/vector.h"

namespace cpu::ISA {

template <int kApart, class Vector, int... kLane>
ALWAYS_INLINE Vector partners(Vector x, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(x, x, (kLane ^ kApart)...);
}
// Each lane takes the value of the one whose number differs by this bit.
template <int kApart, class Vector>
ALWAYS_INLINE Vector partners(Vector x) {
  return partners<kApart>(x, std::make_integer_sequence<int, kLanes>{});
}

// Gives each lane the combination of all those that agree with it in the bits below kApart.
template <int kApart, class Vector, class Combine>
ALWAYS_INLINE Vector spread(Vector x, Combine combine) {
  if constexpr (kApart >= kLanes) {
    return x;
  } else {
    return spread<2 * kApart>(combine(x, partners<kApart>(x)), combine);
  }
}

// Gives the first two lanes of every four the sum of all such, and the other two likewise.
template <class Vector>
ALWAYS_INLINE Vector sum_pairs(Vector x) {
  return spread<4>(x + partners<1>(x), [](Vector a, Vector b) { return a + b; });
}

template <int kOdd, int... kLane>
ALWAYS_INLINE Ints every_other(Ints a, Ints b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (2 * kLane + kOdd)...);
}

// Lane i of the result combines all the lanes of `vector(i)`, for kCount vectors. Each shuffle
// serves two of them.
template <int kCount, int kLeft = kLanes, class Vectors, class Combine>
ALWAYS_INLINE Ints combine_each(Vectors vector, Combine combine, int first = 0) {
  if constexpr (kLeft == 1) {
    return vector(first);
  } else {
    const Ints a = combine_each<kCount, kLeft / 2>(vector, combine, first);
    Ints b = a;
    if constexpr (kLeft <= kCount)
      b = combine_each<kCount, kLeft / 2>(vector, combine, first + kLeft / 2);
    constexpr auto kEvery = std::make_integer_sequence<int, kLanes>{};
    return combine(every_other<0>(a, b, kEvery), every_other<1>(a, b, kEvery));
  }
}

}  // namespace cpu::ISA
