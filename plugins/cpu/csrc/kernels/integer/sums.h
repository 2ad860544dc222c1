// The traits of a *Dot*, an integer dot product, with their defaults.
#pragma once

#include "coding.h"
#include "kernels/tile.h"

namespace cpu::ISA {

constexpr int kQuad = 16;  // Inputs.

// Sums that are plain 32-bit integers.
struct WholeSums {
  static constexpr int kStretch = kSlabInputs;
  static constexpr bool kSigned = false;    // Whether codes of 8 bits are stored without an offset.
  static constexpr bool kWeighted = false;  // Whether each two steps of inputs have multipliers.
  static constexpr int kQuadBytes = kQuad;  // Bytes per quad in a row of inputs.
  static constexpr int kLargestHalf = 0;    // The limit of each half, if a lane holds two sums.

  // `pairs` has the sums of the inputs that come first or second of their four, and of the others.
  static ALWAYS_INLINE uint32_t start(int offset, const int (&pairs)[2]) {
    return -uint32_t(offset) * (pairs[0] + pairs[1]);
  }
  static ALWAYS_INLINE Floats scaled(Words sum, Floats scale) {
    return __builtin_convertvector(bits<Ints>(sum), Floats) * scale;
  }
};

}  // namespace cpu::ISA
