// Where a slab keeps its codes and its scales.
//
// A *step* is four inputs of the strip, and a *quad* four steps. Under 8 bits, steps share a stored
// step: two of them, or all four if a code has no more than three bits. What does not fit is a
// code's lowest bits, its *rest*. The rests follow: of one quad for 6 bits, and of two for 3 and 5.
// A code that is looked up is stored as its index.
#pragma once

#include "dot.h"

namespace cpu::ISA {

constexpr int kStripVectors = kStrip / kLanes;
constexpr uint32_t kEachByte = 0x01010101;

// In bytes from the first code, and in bits within each byte. With 5 or 6 bits, the first of two
// steps is whole, and so takes one instruction to read.
struct Place {
  int64_t top, rest;
  int top_bits, top_shift, rest_bits, rest_shift;

  ALWAYS_INLINE Place(int bits, uint64_t quad, int step) {
    const int own = bits == 8 ? 4 : bits < 4 ? 1 : 2;  // A quad's stored steps, without rests.
    const int second = bits % 2 ? quad % 2 : 0;        // Of two quads whose rests share a step.
    const int64_t first = bits % 2 ? quad / 2 * bits : quad * (bits / 2);
    top = (first + second * own + step * own / 4) * Matrix::kStep;
    rest = (first + (bits % 2 ? 2 : 1) * own) * Matrix::kStep;
    top_bits = own == 1 ? 2 : own == 2 && step % 2 ? 8 - bits : bits;
    top_shift = own == 1 ? 2 * step : own == 2 && step % 2 ? bits : 0;
    rest_bits = bits - top_bits;
    rest_shift = 4 * second + (own == 1 ? step : step / 2) * rest_bits;
  }
};

ALWAYS_INLINE constexpr uint32_t low_mask(int bits) { return ((1 << bits) - 1) * kEachByte; }

ALWAYS_INLINE Words shifted_down(Words x, int count) {
  return count >= 0 ? x >> count : x << -count;
}

// `codes` points at the lanes' part of the first step.
ALWAYS_INLINE Words read_codes(int bits, const char* codes, int64_t quad, int step) {
  const Place place(bits, quad, step);
  const Words top =
      shifted_down(load<Words>(codes + place.top), place.top_shift - place.rest_bits) &
      low_mask(place.top_bits) << place.rest_bits;
  if (!place.rest_bits) return top;
  return top | (load<Words>(codes + place.rest) >> place.rest_shift & low_mask(place.rest_bits));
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
  put(place.top, (values >> place.rest_bits & low_mask(place.top_bits)) << place.top_shift);
  if (place.rest_bits) put(place.rest, (values & low_mask(place.rest_bits)) << place.rest_shift);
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
