// AVX2 has no instruction that multiplies bytes into 32 bits. `vpmaddubsw` gives 16, and widening
// them takes the same ports again, so each of these widens as seldom as its numbers allow.
#pragma once

#include "sums.h"

namespace cpu::ISA {

ALWAYS_INLINE Words pair_products(Words unsigned_bytes, Words signed_bytes) {
  return bits<Words>(
      _mm256_maddubs_epi16(bits<__m256i>(unsigned_bytes), bits<__m256i>(signed_bytes)));
}
ALWAYS_INLINE Words add_shorts(Words a, Words b) {
  return bits<Words>(_mm256_add_epi16(bits<__m256i>(a), bits<__m256i>(b)));
}
ALWAYS_INLINE Words widen_shorts(Words x, Words multipliers = 0x10001 + Words{}) {
  return bits<Words>(_mm256_madd_epi16(bits<__m256i>(x), bits<__m256i>(multipliers)));
}
// Keeps the sum in its register, as `fma_in_place` does.
ALWAYS_INLINE Words in_place(Words sum) {
#ifndef EMULATE
  asm volatile("" : "+x"(sum));
#endif
  return sum;
}

// For any codes of 8 bits. The inputs take their signs.
struct SignedDot : WholeSums {
  static constexpr int kRows = 4;
  static constexpr bool kSigned = true;
  static ALWAYS_INLINE Words add(Words codes, Words x, Words sum) {
    const auto signs = bits<__m256i>(codes);
    const Words products = pair_products(bits<Words>(_mm256_abs_epi8(signs)),
                                         bits<Words>(_mm256_sign_epi8(bits<__m256i>(x), signs)));
    return in_place(sum + widen_shorts(products));
  }
};

// For codes of 8 bits, two steps at a time. The four inputs that meet in 16 bits are scaled so that
// their positive ones add up to no more than 128, and their negative ones too. Widening multiplies
// anyway, so it undoes the scaling at no cost.
struct WeightedDot : WholeSums {
  static constexpr int kRows = 4, kQuadBytes = kQuad + 8;
  static constexpr bool kWeighted = true;
  // Rounding adds up to a half to each of the four. A rotated outlier makes them all one size, and
  // a multiple of four then loses nothing.
  static constexpr float kReach = 124;
  static constexpr int kLargestMultiplier = 512;  // A slab's sum then ends within 2^30.

  // Two vectors of each of two steps, times a row's two steps and their multipliers. It takes every
  // register, so gcc's own code for it is full of moves.
  static ALWAYS_INLINE void add(const Words (&first)[2], const Words (&second)[2],
                                const char* inputs, Words& left, Words& right) {
#ifdef EMULATE
    const auto input = [=](int i) { return load<uint32_t>(inputs + 4 * i) + Words{}; };
    const auto sum = [&](int v) {
      return add_shorts(pair_products(first[v], input(0)), pair_products(second[v], input(1)));
    };
    left += widen_shorts(sum(0), input(2)), right += widen_shorts(sum(1), input(2));
#else
    using Four = const char[4];
    const auto* input = reinterpret_cast<Four*>(inputs);
    Words a, b, c, x;
    asm volatile(
        "vpbroadcastd %[x0], %[x]\n"
        "vpmaddubsw %[x], %[f0], %[a]\n vpmaddubsw %[x], %[f1], %[b]\n"
        "vpbroadcastd %[x1], %[x]\n"
        "vpmaddubsw %[x], %[s0], %[c]\n vpmaddubsw %[x], %[s1], %[x]\n"
        "vpaddw %[c], %[a], %[a]\n vpaddw %[x], %[b], %[b]\n"
        "vpbroadcastd %[multipliers], %[x]\n"
        "vpmaddwd %[x], %[a], %[a]\n vpmaddwd %[x], %[b], %[b]\n"
        "vpaddd %[a], %[left], %[left]\n vpaddd %[b], %[right], %[right]"
        : [left] "+x"(left), [right] "+x"(right), [a] "=&x"(a), [b] "=&x"(b), [c] "=&x"(c),
          [x] "=&x"(x)
        : [f0] "x"(first[0]), [f1] "x"(first[1]), [s0] "x"(second[0]), [s1] "x"(second[1]),
          [x0] "m"(input[0]), [x1] "m"(input[1]), [multipliers] "m"(input[2]));
#endif
  }
};

// A lane is two sums of 16 bits for a whole stretch. They may wrap on the way, but must end in
// range. Where the codes are too large for that to be certain, the inputs are scaled down.
struct ShortDot : WholeSums {
  static constexpr int kRows = 5, kStretch = 64, kLargestHalf = 32767;
  static ALWAYS_INLINE uint32_t start(int offset, const int (&pairs)[2]) {
    return uint32_t(-offset * pairs[1]) << 16 | uint16_t(-offset * pairs[0]);
  }
  static ALWAYS_INLINE Words add(Words codes, Words x, Words sum) {
    return in_place(add_shorts(sum, pair_products(codes, x)));
  }
  static ALWAYS_INLINE Floats scaled(Words sum, Floats scale) {
    return WholeSums::scaled(widen_shorts(sum), scale);
  }
};

// Rotated inputs have no outliers, so they can be made to fit. Others are rounded as GGUF expects.
template <int kBits, class Use>
ALWAYS_INLINE auto with_dot(const Coding& coding, Use use) {
  if constexpr (kBits == 8) {
    return coding.rotated ? use(WeightedDot{}) : use(SignedDot{});
  } else {
    return use(ShortDot{});
  }
}

// Unrotated inputs are not scaled down, so their stretches must be short enough for any codes.
inline int longest_stretch(const Coding& coding) {
  if (coding.rotated || coding.bits <= 4 || coding.bits == 8) return coding.stretch;
  const int largest = coding.minimums ? (1 << coding.bits) - 1 : 1 << (coding.bits - 1);
  int stretch = coding.stretch;
  while (stretch / 2 * largest * 127 > ShortDot::kLargestHalf) stretch /= 2;
  return stretch;
}

}  // namespace cpu::ISA
