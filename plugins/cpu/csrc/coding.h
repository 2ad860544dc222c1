// How a quantised matrix lies in memory, and the inputs that it is multiplied by.
//
// It has the strips of `layout.h`. A line holds a *code* for each of four inputs of 16 outputs, so
// again a lane is an output. A strip is cut into *slabs* of kSlabInputs inputs: first the slab's
// scales, then its minimums, then its codes. Codes of under 8 bits share bytes (`codes.h`).
#pragma once

#include "layout.h"

namespace cpu {

constexpr int kSlabInputs = 256;
constexpr int kSmallestGroup = 16;
// A rotated slab is one group. A last one that is not whole has groups of this many.
constexpr int kTailGroup = 64;

ALWAYS_INLINE constexpr int stored_bits(const Coding& coding) {
  return coding.looked_up ? 4 : coding.bits;
}

// The inputs of a matrix, with the zeros that fill its last group.
ALWAYS_INLINE constexpr int padded_inputs(const Coding& coding, int inputs) {
  return round_up(inputs, coding.rotated ? kTailGroup : 32);
}

// The group size in a slab of `inputs` inputs.
ALWAYS_INLINE constexpr int group_of(const Coding& coding, int inputs) {
  return coding.rotated && inputs < kSlabInputs ? kTailGroup : coding.group;
}

// The size of a slab's scales, or of its minimums: 16 bits per group or per slab, and any factors.
ALWAYS_INLINE constexpr int scale_bytes(const Coding& coding, int inputs) {
  const int groups = inputs / group_of(coding, inputs);
  return kStrip * (coding.shared ? 2 + groups : (coding.factored ? 3 : 2) * groups);
}

ALWAYS_INLINE constexpr int header_bytes(const Coding& coding, int inputs) {
  return scale_bytes(coding, inputs) * (coding.minimums ? 2 : 1);
}

ALWAYS_INLINE constexpr int slab_bytes(const Coding& coding, int inputs) {
  return header_bytes(coding, inputs) + inputs * stored_bits(coding) * (kStrip / 8);
}

ALWAYS_INLINE int64_t strip_bytes(const Matrix& matrix) {
  if (!matrix.quantized()) return matrix.largest_strip();
  const int inputs = padded_inputs(matrix.coding, matrix.inputs), rest = inputs % kSlabInputs;
  return int64_t{inputs / kSlabInputs} * slab_bytes(matrix.coding, kSlabInputs) +
         (rest ? slab_bytes(matrix.coding, rest) : 0);
}

// The size of a row that arrives quantised: a signed byte for each input; then for each group a
// float16 scale, and then a factor if there are any; then minimums in the same way.
ALWAYS_INLINE int64_t given_row_bytes(const Matrix& matrix) {
  const Coding& coding = matrix.coding;
  return matrix.inputs +
         matrix.inputs / coding.group * (coding.factored ? 3 : 2) * (coding.minimums ? 2 : 1);
}

// A quantised row of inputs is a signed byte for each, with any multipliers among them, and then
// this for each *stretch*: as much of a group as the instruction set can sum in integers.
struct Stretch {
  float scale;
  float total;     // The sum of the inputs, which a minimum multiplies.
  uint32_t start;  // What the sum of products starts from, to cancel the codes' offset.
};

}  // namespace cpu
