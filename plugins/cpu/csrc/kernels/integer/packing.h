// From a checkpoint's rows to quantised strips, and back for embeddings.
#pragma once

#include "codes.h"
#include "inputs.h"
#include "kernels/transpose.h"

namespace cpu::ISA {

ALWAYS_INLINE Floats nearest(Floats x, float top) {
  return min(splat(top - 1), max(splat(-top), x)) + kRounder - kRounder;
}

// Each lane's weight of the largest size, or NaN if it has one.
ALWAYS_INLINE Floats extremes(const Floats* weights, int count) {
  Floats highest{}, lowest{}, poison{};
  for (int k = 0; k < count; ++k) {
    highest = max(weights[k], highest), lowest = min(weights[k], lowest);
    poison = weights[k] != weights[k] ? weights[k] : poison;
  }
  return (highest >= -lowest ? highest : lowest) + poison;
}

// Tries several scales that put the largest weight near the end of the range, and returns those
// with the least error. A smaller scale clips that weight, but rounds the others more finely. The
// tries go side by side, so that none waits for its own sums.
template <int kTries>
__attribute__((noinline)) Floats search_scales(const Floats* weights, int count, int bits_each,
                                               float stride) {
  const float top = 1 << (bits_each - 1);
  const Floats extreme = extremes(weights, count);
  constexpr int kAtOnce = kTries % 2 ? kTries : kRegisters == 32 ? kTries / 2 : 2;
  Floats best = extreme / -top, best_gain{};
  for (int first = 0; first < kTries; first += kAtOnce) {
    Floats inverse[kAtOnce], along[kAtOnce] = {}, squares[kAtOnce] = {};
    UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      inverse[i] = (-top - (first + i - kTries / 3) * stride) / extreme;
    for (int k = 0; k < count; ++k) {
      UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Floats whole = nearest(weights[k] * inverse[i], top);
        along[i] = fma(whole, weights[k], along[i]), squares[i] = fma(whole, whole, squares[i]);
      }
    }
    UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const Floats scale = along[i] / squares[i], gain = along[i] * scale;  // Least squares.
      best = gain > best_gain ? scale : best;
      best_gain = max(gain, best_gain);
    }
  }
  return best;
}

// Writes the codes of a group's inputs from `first` on in a slab, where `whole(k)` gives each.
template <class Whole>
ALWAYS_INLINE void write_group(const Coding& coding, char* codes, int first, int count,
                               Whole whole) {
  const int offset = offset_of(coding);
  for (int k = 0; k < count; k += 4) {
    Words four{};
    UNROLL
    for (int i = 0; i < 4; ++i)
      four |= (bits<Words>(whole(k + i) + offset) & ((1 << coding.bits) - 1)) << 8 * i;
    write_codes(coding.bits, codes, (first + k) / kQuad, k / 4 % 4, four);
  }
}

// Each lane's margin (`coding.h`), from the sums of the squares of its rounded weights and of their
// errors. It also covers the rounding of float sums over all of the matrix's `inputs`, and its own.
ALWAYS_INLINE Halves margins(Floats rounded, Floats errors, int inputs) {
  const float sums = (inputs + 1024) * 0x1p-23f;
  Floats margins;
  for (int lane = 0; lane < kLanes; ++lane) {
    margins[lane] = (1 + sums) * __builtin_sqrtf(errors[lane] + kLostSquares) +
                    (kInputError + sums) * __builtin_sqrtf(rounded[lane] + kLostSquares);
  }
  return to_bf16(margins * (1 + 0x1p-7f));
}

// Reads `present` inputs of kLanes rows, each row into a lane, and pads them with zeros to `count`.
__attribute__((noinline)) inline void read_across(const char* rows, int64_t stride, Format format,
                                                  int present, Floats* to, int count) {
  alignas(kLine) float floats[kLanes][kSlabInputs];
  for (int lane = 0; lane < kLanes; ++lane) {
    prefetch(rows + (kLanes + lane) * stride, present * size_of(format));  // The next to be read.
    convert(rows + lane * stride, format, present, reinterpret_cast<char*>(floats[lane]),
            Format::kF32);
    for (int k = round_up(present, kPanel); k < count; ++k) floats[lane][k] = 0;
  }
  for (int k = 0; k < count; k += kLanes) {
    Floats square[kLanes];
    UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load(floats[i] + k);
    transpose(square);
    UNROLL
    for (int i = 0; i < kLanes; ++i) to[k + i] = square[i];
  }
}

// Rotates and rounds a slab of kLanes rows, of which `present` inputs are not padding.
template <int kGroup>
void round_slab(const Matrix& matrix, const char* rows, int64_t stride, Format format, int present,
                char* scales, char* codes) {
  const Coding& coding = matrix.coding;
  for (int first = 0; first < present; first += kGroup) {
    Floats weights[kGroup];  // Each output in a lane.
    read_across(rows + first * size_of(format), stride, format, least(present - first, kGroup),
                weights, kGroup);
    for (int k = 0; k < kGroup; ++k) weights[k] *= kSigns.of[k] / kGroup;
    hadamard_across(weights);

    const Halves scale =
        to_bf16(coding.bits == 8 ? search_scales<3>(weights, kGroup, 8, 0.8f)
                                 : search_scales<10>(weights, kGroup, coding.bits, 0.4f));
    store(scales + scales_at(coding, first / kGroup), scale);
    const Floats inverse = 1 / from_bf16(scale);
    Floats squares{}, errors{};
    write_group(coding, codes, first, kGroup, [&](int k) {
      Floats whole = nearest(weights[k] * inverse, 1 << (coding.bits - 1));
      whole = whole == whole ? whole : Floats{};
      const Floats rounded = whole * from_bf16(scale), error = weights[k] - rounded;
      squares = fma(rounded, rounded, squares), errors = fma(error, error, errors);
      return __builtin_convertvector(whole, Ints);
    });
    if (!coding.bounding) continue;
    char* const place = scales + scale_bytes(coding, round_up(present, kGroup));
    store(place + scales_at(coding, first / kGroup), margins(squares, errors, matrix.inputs));
  }
}

// For each integer, its index among a coding's levels; or kMissing.
struct LevelIndices {
  static constexpr uint8_t kMissing = 16;
  uint8_t of[256];

  explicit LevelIndices(const Coding& coding) {
    std::memset(of, kMissing, sizeof(of));
    of[0] = 0;  // Padding, whose scale is zero, need not be a level.
    for (int i = 0; i < 1 << coding.index_bits; ++i) of[uint8_t(coding.levels[i])] = i;
  }
  ALWAYS_INLINE uint32_t of_four(uint32_t x) const {
    return of[x & 255] | of[x >> 8 & 255] << 8 | of[x >> 16 & 255] << 16 | of[x >> 24] << 24;
  }
};

// Copies a given row's scales, minimums and zeros for the slab that starts at input `done`.
inline void copy_header(const Matrix& matrix, const char* row, int output, int done, int inputs,
                        char* slab) {
  const Coding& coding = matrix.coding;
  const GivenRow given(matrix);
  const int size = group_of(coding, inputs), bytes = size_of(coding.scale_format);
  char* const second = slab + scale_bytes(coding, inputs);
  for (int group = 0, source = done / coding.group; group * size < inputs; ++group) {
    const auto copy = [&](const char* from, char* to) {
      char* const place = to + scales_at(coding, group) + bytes * output;
      bytes == 2 ? std::memcpy(place, from + 2 * source, 2)
                 : std::memcpy(place, from + 4 * source, 4);
      if (coding.factored) to[factors_at(coding, group) + output] = from[2 * given.groups + source];
    };
    copy(row + given.scales, slab);
    if (coding.minimums) copy(row + given.minimums, second);
    if (coding.zeros) second[group * kStrip + output] = row[given.minimums + source];
    source += ((group + 1) * size & (coding.group - 1)) == 0;
  }
  if (coding.row_scales)
    std::memcpy(slab + row_scales_at(coding, inputs) + 4 * output, row + given.row_scale, 4);
}

// Copies a slab of kLanes rows that are quantised already, from `output` and input `done` on.
// Returns false if an integer is not one of the coding's levels.
inline bool copy_slab(const Matrix& matrix, const LevelIndices& indices, const char* rows,
                      int output, int done, int inputs, char* slab) {
  const Coding& coding = matrix.coding;
  const int64_t stride = GivenRow(matrix).bytes;
  char* codes = slab + header_bytes(coding, inputs) + 4 * output;
  const Words mask = low_mask(stored_bits(coding)) + Words{};
  const uint32_t offsets = coding.index_bits ? 0 : offset_of(coding) * kEachByte;
  uint32_t seen = 0;
  for (int k = 0; k < inputs; k += 4) {
    Words four;
    for (int lane = 0; lane < kLanes; ++lane) {
      uint32_t own = load<uint32_t>(rows + lane * stride + done + k);
      if (coding.index_bits) seen |= own = indices.of_four(own);
      four[lane] = own;
    }
    // The offset is the top bit, so flipping that adds it.
    write_codes(stored_bits(coding), codes, k / kQuad, k / 4 % 4, (four ^ offsets) & mask);
  }
  for (int lane = 0; lane < kLanes; ++lane)
    copy_header(matrix, rows + lane * stride, output + lane, done, inputs, slab);
  return !(seen & LevelIndices::kMissing * kEachByte);
}

inline int64_t pack_integers(const Matrix& matrix, const char* rows, Format format, char* strip) {
  const Coding& coding = matrix.coding;
  const int padded = padded_inputs(coding, matrix.inputs);
  const int64_t stride = coding.rotated ? matrix.inputs * size_of(format) : GivenRow(matrix).bytes;
  const LevelIndices indices(coding);
  std::memset(strip, 0, strip_bytes(matrix));
  for (int done = 0; done < padded; done += kSlabInputs) {
    const int inputs = least(padded - done, kSlabInputs);
    for (int output = 0; output < kStrip; output += kLanes) {
      const char* own = rows + output * stride;
      if (coding.rotated) {
        for_group(group_of(coding, inputs), [&]<int kGroup>() {
          round_slab<kGroup>(matrix, own + done * size_of(format), stride, format,
                             least(matrix.inputs - done, inputs), strip + 2 * output,
                             strip + header_bytes(coding, inputs) + 4 * output);
        });
      } else if (!copy_slab(matrix, indices, own, output, done, inputs, strip)) {
        return 0;
      }
    }
    strip += slab_bytes(coding, inputs);
  }
  return strip_bytes(matrix);
}

inline void embed_integers(const Embed& op, int row, int index) {
  const Coding& coding = op.table.coding;
  const int width = op.table.inputs, padded = padded_inputs(coding, width);
  const int lane = index % kLanes, output = index % kStrip - lane, offset = offset_of(coding);
  const char* slab = op.table.strip[index / kStrip];
  for (int done = 0; done < padded; done += kSlabInputs) {
    const int inputs = least(padded - done, kSlabInputs), group = group_of(coding, inputs);
    const char* codes = slab + header_bytes(coding, inputs) + 4 * output;
    for (int first = 0; first < inputs && done + first < width; first += group) {
      const auto scale_in = [&](const char* from) {
        return read_scales(coding, from, first / group, output)[lane];
      };
      const char* const second = slab + scale_bytes(coding, inputs);
      float scale = scale_in(slab);
      if (coding.row_scales)
        scale *= load<float>(slab + row_scales_at(coding, inputs) + 4 * (output + lane));
      const float minimum = coding.minimums ? scale_in(second) : 0;
      const int zero =
          coding.zeros ? load<int8_t>(second + first / group * kStrip + output + lane) : 0;
      // Each four codes are in a line of their own, so they are gathered first, to miss at once.
      char own[kSlabInputs];
      for (int k = 0; k < group; k += 4) {
        const int at = first + k, bits = stored_bits(coding);
        store(own + k, bits == 8 ? load<uint32_t>(codes + at * kStrip + 4 * lane)
                                 : read_codes(bits, codes, at / kQuad, k / 4 % 4)[lane]);
      }
      for (int k = 0; coding.index_bits && k < group; ++k)
        own[k] = coding.levels[int{own[k]}] + offset;
      for (int k = 0; k < group; ++k) own[k] -= offset;
      float values[kSlabInputs];
      for (int k = 0; k < group; k += kLanes)
        store(values + k, scale * (from_bytes(own + k) - float(zero)) + minimum);
      if (coding.rotated) for_group(group, [&]<int kGroup>() { rotate_back<kGroup>(values); });
      convert(reinterpret_cast<char*>(values), Format::kF32, least(width - done - first, group),
              op.out.row(row) + 4 * (done + first), Format::kF32);
    }
    slab += slab_bytes(coding, inputs);
  }
}

}  // namespace cpu::ISA
