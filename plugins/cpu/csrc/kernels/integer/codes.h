// Where a slab keeps its codes and its scales.
//
// A *step* is four inputs of the strip, and a *quad* four steps. With under 8 bits, two steps share
// a stored step for their low four bits. The other bits follow: of one quad for 6 bits, and of two
// for 5. A code that is looked up is stored as the four bits of its index.
#pragma once

#include "dot.h"

namespace cpu::ISA {

constexpr int kStripVectors = kStrip / kLanes;
constexpr uint32_t kEachByte = 0x01010101;

// In bytes from the first code, and in bits within each byte.
struct Place {
  int low, low_shift, high, high_shift;

  ALWAYS_INLINE Place(int bits, unsigned quad, int step) {
    const int first = bits == 5 ? quad / 2 * 5 + quad % 2 * 2 : quad * (bits / 2);
    low = (first + (bits == 8 ? step : step / 2)) * Matrix::kStep;
    low_shift = bits == 8 ? 0 : step % 2 * 4;
    high = (bits == 5 ? quad / 2 * 5 + 4 : first + 2) * Matrix::kStep;
    high_shift = bits == 5 ? quad % 2 * 4 + step : 2 * step;
  }
};

// `codes` points at the lanes' part of the first step.
ALWAYS_INLINE Words read_codes(int bits, const char* codes, int quad, int step) {
  const Place place(bits, quad, step);
  const auto stored = load<Words>(codes + place.low);
  if (bits == 8) return stored;
  const Words low = stored >> place.low_shift & 15 * kEachByte;
  if (bits == 4) return low;
  const Words high = load<Words>(codes + place.high) >> place.high_shift << 4;
  return low | (high & (bits == 5 ? 0x10 : 0x30) * kEachByte);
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
  ALWAYS_INLINE Words read(const char* codes, int quad, int step) const {
    return read_codes(kBits, codes, quad, step);
  }
};

struct IndexedCodes {
  static constexpr int kStoredBits = 4;
  Words table;
  ALWAYS_INLINE Words read(const char* codes, int quad, int step) const {
    return look_up(table, read_codes(4, codes, quad, step));
  }
};

// The destination must start as zeros.
ALWAYS_INLINE void write_codes(int bits, char* codes, int quad, int step, Words values) {
  const Place place(bits, quad, step);
  const auto put = [=](int at, Words part) { store(codes + at, load<Words>(codes + at) | part); };
  if (bits == 8) return put(place.low, values);
  put(place.low, (values & 15 * kEachByte) << place.low_shift);
  if (bits > 4) put(place.high, (values >> 4 & 3 * kEachByte) << place.high_shift);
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
