// Dot products of the four codes in each lane with four inputs. Exact on every instruction set.
#pragma once

#include "sums.h"

#ifdef ISA_AVX2
#include "avx2_dots.h"
#endif

namespace cpu::ISA {

#ifndef ISA_AVX2
#ifdef ISA_AVX512_VNNI

// A sum starts from the bits of kBias, in whose last place it then counts. So it is a float
// already, and taking the bias off is part of scaling it. That is exact, for scales have bits to
// spare, and a slab's sum ends within 256 * 128 * 127, which is under 2^22.
struct ByteDot : WholeSums {
  static constexpr int kRows = 6;
  static constexpr float kBias = 0x1.8p23f;

  static ALWAYS_INLINE uint32_t start(int offset, const int (&pairs)[2]) {
    return bits<uint32_t>(kBias) + WholeSums::start(offset, pairs);
  }
  static ALWAYS_INLINE Words add(Words codes, Words x, Words sum) {
#ifdef EMULATE
    return bits<Words>(
        _mm512_dpbusd_epi32(bits<__m512i>(sum), bits<__m512i>(codes), bits<__m512i>(x)));
#else
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));  // As `fma_in_place`.
    return sum;
#endif
  }
  static ALWAYS_INLINE Floats scaled(Words sum, Floats scale) {
    return fma(bits<Floats>(sum), scale, scale * -kBias);
  }
};

#else

struct ByteDot : WholeSums {
  static constexpr int kRows = kTileRows;
  static constexpr bool kSigned = true;
  static ALWAYS_INLINE Words add(Words codes, Words x, Words sum) {
#ifdef ISA_NEON_DOT
    return bits<Words>(vdotq_s32(bits<int32x4_t>(sum), bits<int8x16_t>(codes), bits<int8x16_t>(x)));
#else
    using Shorts = int16_t __attribute__((vector_size(sizeof(Words))));
    const auto a = bits<Shorts>(codes), b = bits<Shorts>(x);
    const auto pairs = bits<Ints>((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
    return sum + bits<Words>((pairs << 16 >> 16) + (pairs >> 16));
#endif
  }
};

#endif

template <int kBits, class Use>
ALWAYS_INLINE auto with_dot(const Coding&, Use use) {
  return use(ByteDot{});
}

inline int longest_stretch(const Coding& coding) { return coding.stretch; }
#endif

// Calls `use.operator()<Dot, kBits>()` with the Dot and the bit width for this coding.
template <class Use>
ALWAYS_INLINE auto for_coding(const Coding& coding, Use use) {
  const auto with = [&]<int kBits>() {
    return with_dot<kBits>(coding,
                           [&]<class Dot>(Dot) { return use.template operator()<Dot, kBits>(); });
  };
  switch (coding.bits) {
    case 2: return with.template operator()<2>();
    case 3: return with.template operator()<3>();
    case 4: return with.template operator()<4>();
    case 5: return with.template operator()<5>();
    case 6: return with.template operator()<6>();
    default: return with.template operator()<8>();
  }
}

// The offset added to a quantised integer to make its stored code.
ALWAYS_INLINE int offset_of(const Coding& coding) {
  return for_coding(coding, [&]<class Dot, int kBits>() {
    return coding.minimums || (kBits == 8 && Dot::kSigned) ? 0 : 1 << (kBits - 1);
  });
}

}  // namespace cpu::ISA
