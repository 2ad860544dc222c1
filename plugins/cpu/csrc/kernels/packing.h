// From a checkpoint's rows to strips, and back for embeddings.
#pragma once

#include "compression.h"
#include "dot.h"
#include "ops.h"
#include "transpose.h"

namespace cpu::ISA {

template <Format kFormat>
int64_t pack(const Matrix& matrix, const char* rows, Format format, char* strip) {
  constexpr int kSlabInputs = kSlabLines * depth_of(kFormat);
  alignas(kLine) uint16_t slab[kSlabLines * kStepWeights];
  alignas(kLine) char converted[kLanes][kSlabInputs * size_of(kFormat)] = {};
  char* end = strip;
  // The rows are read in short pieces, so those of the next strip are prefetched in order.
  const char* next = rows + int64_t{kStrip} * matrix.inputs * size_of(format);
  for (int first = 0; first < matrix.inputs; first += kSlabInputs) {
    const int count = least(matrix.inputs - first, kSlabInputs),
              lines = ceil_div(count, depth_of(kFormat));
    char* plain = kFormat == Format::kBf16 ? reinterpret_cast<char*>(slab) : end;
    for (int output = 0; output < kStrip; output += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const char* from =
            rows + (int64_t{output + lane} * matrix.inputs + first) * size_of(format);
        for (const char* stop = next + count * size_of(format); next < stop; next += kLine)
          __builtin_prefetch(next, 0, 2);
        if (format == kFormat && count == kSlabInputs) {
          std::memcpy(converted[lane], from, sizeof(converted[lane]));
        } else {
          convert(from, format, count, converted[lane], kFormat);
        }
        if constexpr (kFormat == Format::kF16) {
          scatter<kFormat>(converted[lane], lines, plain + output / kPanel * kLine,
                           output % kPanel + lane, Matrix::kStep);
        }
      }
      // In the other formats, a lane of a line is four bytes that follow one another in its row.
      for (int line = 0; kFormat != Format::kF16 && line < lines; line += kLanes) {
        Floats square[kLanes];
        UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(converted[i] + 4 * line);
        transpose(square);
        for (int i = 0; i < least(lines - line, kLanes); ++i)
          store(plain + (line + i) * Matrix::kStep + 4 * output, square[i]);
      }
    }
    end = kFormat == Format::kBf16 ? compress(slab, lines, end) : end + lines * Matrix::kStep;
  }
  return end - strip;
}

// Reads a row back out of a packed matrix, so that a tied embedding is stored only once.
template <Format kFormat>
void embed(const Embed& op, int row, int index) {
  constexpr int kSize = size_of(kFormat), kSlabInputs = kSlabLines * depth_of(kFormat);
  alignas(kLine) char values[kSlabInputs * kSize];
  const char* from = op.table.strip[index / kStrip];
  const int output = index % kStrip;
  for (int first = 0; first < op.table.inputs; first += kSlabInputs) {
    const int count = least(op.table.inputs - first, kSlabInputs),
              lines = ceil_div(count, depth_of(kFormat));
    if constexpr (kFormat == Format::kBf16) {
      const Slab& slab = *reinterpret_cast<const Slab*>(from);
      expand_output(slab, lines, output, values);
      from = slab.end(lines);
    } else {
      const char* panel = from + output / kPanel * kLine;
      for (int k = 0; k < count; ++k) {
        std::memcpy(values + k * kSize, panel + place<kFormat>(output % kPanel, k, Matrix::kStep),
                    kSize);
      }
      from += lines * Matrix::kStep;
    }
    convert(values, kFormat, count, op.out.row(row) + first * size_of(op.out.format),
            op.out.format);
  }
}

}  // namespace cpu::ISA
