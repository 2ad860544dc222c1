// Where a slab keeps its codes and its scales.
//
// A *step* is four inputs of the strip, and a *quad* four steps. Under 8 bits, the steps of a quad
// share stored steps for their *low* bits: four, or two if a code has no more than three. Any other
// bits follow: of one quad for 6 bits, and of two for 3 and 5. A code that is looked up is stored
// as its index.
#pragma once

#include "dot.h"

namespace cpu::ISA {

constexpr int kStripVectors = kStrip / kLanes;
constexpr uint32_t kEachByte = 0x01010101;

// In bytes from the first code, and in bits within each byte.
struct Place {
  int low_bits, high_bits, low_shift, high_shift;
  int64_t low, high;

  ALWAYS_INLINE Place(int bits, uint64_t quad, int step)
      : low_bits(bits == 8  ? 8
                 : bits < 4 ? 2
                            : 4),
        high_bits(bits - low_bits),
        low_shift(step * low_bits % 8),
        high_shift(high_bits == 1 ? quad % 2 * 4 + step : 2 * step) {
    const int64_t first = high_bits == 1 ? quad / 2 * bits : quad * (bits / 2);
    low = (first + (high_bits == 1 ? quad % 2 * (low_bits / 2) : 0) + step * low_bits / 8) *
          Matrix::kStep;
    high = (first + (high_bits == 1 ? low_bits : 2)) * Matrix::kStep;
  }
};

ALWAYS_INLINE constexpr uint32_t low_mask(int bits) { return ((1 << bits) - 1) * kEachByte; }

// `codes` points at the lanes' part of the first step.
ALWAYS_INLINE Words read_codes(int bits, const char* codes, int64_t quad, int step) {
  const Place place(bits, quad, step);
  const auto stored = load<Words>(codes + place.low);
  if (bits == 8) return stored;
  const Words low = stored >> place.low_shift & low_mask(place.low_bits);
  if (!place.high_bits) return low;
  const auto high = load<Words>(codes + place.high);
  const int up = place.low_bits - place.high_shift;
  return low | ((up >= 0 ? high << up : high >> -up) & low_mask(place.high_bits) << place.low_bits);
}

// The 16 codes that an index may stand for, repeated to fill a vector.
ALWAYS_INLINE Words code_table(const Coding& coding, int offset) {
  uint8_t codes[sizeof(Words)];
  for (size_t i = 0; i < sizeof(Words); ++i) codes[i] = coding.levels[i % 16] + offset;
  return load<Words>(codes);
}

// Replaces each byte, which is under 16, by that entry of a `code_table`.
ALWAYS_INLINE Words look_up(Words table, Words indices) {
#if defined(ISA_AVX512)
  return bits<Words>(_mm512_shuffle_epi8(bits<__m512i>(table), bits<__m512i>(indices)));
#elif defined(ISA_AVX2)
  return bits<Words>(_mm256_shuffle_epi8(bits<__m256i>(table), bits<__m256i>(indices)));
#elif defined(__aarch64__)
  return bits<Words>(vqtbl1q_u8(bits<uint8x16_t>(table), bits<uint8x16_t>(indices)));
#else
  uint8_t entries[16], codes[16];
  store(entries, table), store(codes, indices);
  UNROLL_BY(1)
  for (uint8_t& code : codes) code = entries[code];
  return load<Words>(codes);
#endif
}

// How a kernel reads codes, a vector at a time.
template <int kBits>
struct PlainCodes {
  static constexpr int kStoredBits = kBits;
  ALWAYS_INLINE Words read(const char* codes, int64_t quad, int step) const {
    return read_codes(kBits, codes, quad, step);
  }
};

template <int kBits>
struct IndexedCodes {
  static constexpr int kStoredBits = kBits;
  Words table;
  ALWAYS_INLINE Words read(const char* codes, int64_t quad, int step) const {
    return look_up(table, read_codes(kBits, codes, quad, step));
  }
};

// The destination must start as zeros.
ALWAYS_INLINE void write_codes(int bits, char* codes, int quad, int step, Words values) {
  const Place place(bits, quad, step);
  const auto put = [=](int at, Words part) { store(codes + at, load<Words>(codes + at) | part); };
  put(place.low, (values & low_mask(place.low_bits)) << place.low_shift);
  if (place.high_bits)
    put(place.high, (values >> place.low_bits & low_mask(place.high_bits)) << place.high_shift);
}

// Where a group's scales, and its factors, are among a slab's scales or minimums.
ALWAYS_INLINE int scales_at(const Coding& coding, int group) {
  return coding.shared ? 0 : scale_size(coding) * kStrip * group;
}
ALWAYS_INLINE int factors_at(const Coding& coding, int group) {
  return kStrip * (2 + (coding.shared ? 1 : 3) * group);
}

ALWAYS_INLINE Floats read_scales(const Coding& coding, const char* from, int group, int output) {
  const Floats scales = load_as(coding.scale_format, from + scales_at(coding, group), output);
  if (!coding.factored) return scales;
  return scales * from_bytes(from + factors_at(coding, group) + output);
}

}  // namespace cpu::ISA
