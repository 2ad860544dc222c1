// Loops that only read, or only multiply, to measure the machine's peak rates.
#pragma once

#include "linear.h"

namespace cpu::ISA {

// Reads `streams` ranges side by side. Some processors keep more reads in flight that way.
inline uint32_t read_only(const char* data, int64_t bytes, int streams) {
  const int64_t each = bytes / streams;
  Words seen{};
  for (const char* end = data + each; data < end; data += Matrix::kStep) {
    for (const char* step = data; step < data + bytes; step += each) {
      UNROLL
      for (int at = 0; at < Matrix::kStep; at += kLine) {
        __builtin_prefetch(step + at + 2 * kStreamAhead / streams, 0, 2);
        seen |= load<Words>(step + at);
      }
    }
  }
  return seen[0];
}

// Each sum is its own operand, or the compiler would take the products out of the loop.
template <class Vector, class MultiplyAdd>
ALWAYS_INLINE void multiply_only(int64_t turns, MultiplyAdd multiply_add) {
  volatile uint32_t opaque = 0x3c003c00;
  const auto weights = bits<Vector>(opaque + Words{});
  Vector sums[kSums];
  UNROLL_BY(24)
  for (Vector& sum : sums) sum = bits<Vector>(opaque + Words{});
  for (; turns > 0; --turns) {
    UNROLL_BY(24)
    for (Vector& sum : sums) sum = multiply_add(weights, sum, sum);
  }
  UNROLL_BY(24)
  for (const Vector& sum : sums) opaque = bits<Words>(sum)[0];
}

template <class Dot>
double multiply_floats_only(int64_t turns) {
  multiply_only<Floats>(turns, Dot::multiply_add);
  return 2.0 * turns * kSums * kLanes * depth_of(Dot::kOperand);
}

}  // namespace cpu::ISA
