// A few rows times a slab. Each stretch's products are summed as integers, and the stretches are
// then scaled and added in order, so a row's bits do not depend on its tile.
#pragma once

#include "slab.h"

#ifdef ISA_NEON_I8MM
#include "i8mm.h"
#endif

namespace cpu::ISA {

// A few rows, from the start of a slab.
struct IntegerProduct {
  const char *inputs, *stretches;
  int64_t stride;
  const float* before;  // The sums so far. Rows are kStrip floats apart.
  float* sums;
};

// With 32 registers, half as many sums still keep the multipliers busy. That leaves room for the
// float sums, which short stretches add to all the time.
constexpr int integer_panels(int rows, bool is_short) {
  int panels = panels_for(rows);
  while (is_short && kRegisters == 32 && panels > 1 && 2 * rows * panels * kPanelVectors > kSums)
    panels /= 2;
  return panels;
}

template <int kRows, int kVectors>
ALWAYS_INLINE void load_sums(Floats (&sums)[kRows][kVectors], const float* from) {
  UNROLL_BY(24)
  for (int i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = load(from + i / kVectors * kStrip + i % kVectors * kLanes);
}

template <int kRows, int kVectors>
ALWAYS_INLINE void store_sums(float* to, const Floats (&sums)[kRows][kVectors]) {
  UNROLL_BY(24)
  for (int i = 0; i < kRows * kVectors; ++i)
    store(to + i / kVectors * kStrip + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
}

// Adds each group's minimums times the total of its inputs, which its last stretch has.
template <int kRows, int kVectors>
ALWAYS_INLINE void add_minimums(Floats (&sums)[kRows][kVectors], const Weights& slab, int first,
                                int stretch_quads, const char* stretches, int64_t stride) {
  const int64_t each = (slab.group_quads >> __builtin_ctz(stretch_quads)) * sizeof(Stretch);
  const char* totals = stretches + each - sizeof(Stretch) + offsetof(Stretch, total);
  const float* minimums = slab.minimums + first;
  for (int left = slab.quads; left > 0; left -= slab.group_quads) {
    Floats own[kVectors];
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats total = splat(load<float>(totals + r * stride));
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (r == 0) own[v] = load(minimums + v * kLanes);
        sums[r][v] = fma_in_place(own[v], total, sums[r][v]);
      }
    }
    totals += each, minimums += kStrip;
  }
}

// `codes` are those of the tile's first panel, from the start of the slab.
template <class Dot, class Codes, int kRows, int kVectors>
ALWAYS_INLINE void add_quad(Words (&sums)[kRows][kVectors], Codes reader, const char* codes,
                            int64_t quad, const char* inputs, int64_t stride) {
  UNROLL
  for (int step = 0; step < 4; ++step) {
    Words four[kVectors];
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words x = load<uint32_t>(inputs + r * stride + 4 * step) + Words{};
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (r == 0) four[v] = reader.read(codes + v * sizeof(Words), quad, step);
        sums[r][v] = Dot::add(four[v], x, sums[r][v]);
      }
    }
    // Keeps the compiler from loading the next step early, which would spill the sums.
    asm volatile("" ::: "memory");
  }
}

template <class Dot, class Codes, int kRows, int kVectors>
  requires(Dot::kWeighted)
ALWAYS_INLINE void add_quad(Words (&sums)[kRows][kVectors], Codes, const char* codes, int64_t quad,
                            const char* inputs, int64_t stride) {
  static_assert(Codes::kStoredBits == 8);
  codes += quad * 4 * Matrix::kStep;
  UNROLL
  for (int half = 0; half < 2; ++half, codes += 2 * Matrix::kStep, inputs += Dot::kQuadBytes / 2) {
    UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const auto read = [=](int step, int vector) {
        return load<Words>(codes + step * Matrix::kStep + (v + vector) * sizeof(Words));
      };
      const Words first[] = {read(0, 0), read(0, 1)}, second[] = {read(1, 0), read(1, 1)};
      UNROLL
      for (int r = 0; r < kRows; ++r)
        Dot::add(first, second, inputs + r * stride, sums[r][v], sums[r][v + 1]);
    }
  }
}

// A stretch has kQuads quads, or any number if that is 0.
template <class Dot, int kRows, int kQuads, class Codes>
__attribute__((noinline)) void integer_tile(Codes reader, const Weights& slab,
                                            const IntegerProduct& product, Prefetcher& prefetcher,
                                            int first_panel) {
  constexpr int kVectors = integer_panels(kRows, kQuads) * kPanelVectors;
  // Whether the float sums fit in registers beside the integer sums.
  constexpr bool kHeld = 2 * kRows * kVectors <= kSums;
  const int64_t stride = product.stride, quads = slab.quads, group_quads = slab.group_quads;
  const int stretch_quads = kQuads ? kQuads : least(slab.stretch_quads, Dot::kStretch / kQuad);
  const int first = first_panel * kPanel;
  const float* before = product.before + first;
  float* const out = product.sums + first;
  Floats totals[kRows][kVectors];
  if (kHeld || slab.minimums) load_sums(totals, before);
  if (slab.minimums) {
    add_minimums(totals, slab, first, stretch_quads, product.stretches, stride);
    if constexpr (!kHeld) store_sums(out, totals), before = out;
  }

  const char *inputs = product.inputs, *stretch = product.stretches;
  const char* const codes = slab.codes + first_panel * kLine;
  const float* scales = slab.scales + first;
  Prefetcher ahead = prefetcher;
  for (int64_t done = 0, quad = 0; quad < quads; ++done, stretch += sizeof(Stretch)) {
    Words sums[kRows][kVectors];
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto start = load<uint32_t>(stretch + r * stride + offsetof(Stretch, start));
      UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = start + Words{};
    }
    const auto take = [&](int64_t own) __attribute__((always_inline)) {
      ahead.step();
      add_quad<Dot>(sums, reader, codes, own, inputs, stride);
      inputs += Dot::kQuadBytes, ++quad;
    };
    if constexpr (kQuads) {
      UNROLL
      for (int i = 0; i < kQuads; ++i) take(done * kQuads + i);
#ifdef ISA_NEON_I8MM
    } else if constexpr (kRows > 1) {  // A short stretch would not repay the swaps.
      swap_blocks(sums);
      for (const int64_t end = quad + stretch_quads; quad < end; ++quad, inputs += kQuad) {
        ahead.step();
        add_blocks(sums, reader, codes, quad, inputs, stride);
      }
      swap_blocks(sums);
#endif
    } else {
      const int64_t end = quad + stretch_quads;
      do take(quad);
      while (quad < end);
    }

    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats own = load(scales + v * kLanes);
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats term = Dot::scaled(sums[r][v], own);
        const Floats scale = splat(load<float>(stretch + r * stride + offsetof(Stretch, scale)));
        if constexpr (kHeld) {
          totals[r][v] = fma_in_place(term, scale, totals[r][v]);
        } else {
          const int at = r * kStrip + v * kLanes;
          store(out + at, fma(term, scale, load(before + at)));
        }
      }
    }
    before = out;
    scales += quad & (group_quads - 1) ? 0 : kStrip;
  }
  if constexpr (kHeld) store_sums(out, totals);
  prefetcher = ahead;
}

// Multiplies up to kRows rows.
template <class Dot, int kRows, class Codes>
ALWAYS_INLINE void multiply_integers(Codes reader, int rows, const Weights& slab,
                                     const IntegerProduct& product, Prefetcher& prefetcher) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return multiply_integers<Dot, kRows - 1>(reader, rows, slab, product, prefetcher);
  }
  auto tile = integer_tile<Dot, kRows, 0, Codes>;
  if constexpr (!Dot::kWeighted) {
    if (slab.stretch_quads == 1) tile = integer_tile<Dot, kRows, 1, Codes>;
    if (slab.stretch_quads == 2) tile = integer_tile<Dot, kRows, 2, Codes>;
  }
  const int panels = integer_panels(kRows, slab.stretch_quads <= 2);
  for (int panel = 0; panel < kStripPanels; panel += panels)
    tile(reader, slab, product, prefetcher, panel);
}

}  // namespace cpu::ISA
