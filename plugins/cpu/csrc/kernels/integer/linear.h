// Linear layers with quantised weights. Each group's products are summed as integers, and the
// groups are then scaled and added in order, so a row's bits do not depend on its tile.
#pragma once

#include "codes.h"
#include "kernels/linear.h"

namespace cpu::ISA {

// A slab, ready for tiles.
struct Weights {
  const char* codes;
  const float *scales, *minimums;  // kStrip for each group. There may be no minimums.
  int quads, group_quads, stretch_quads;
};

// A few rows, from the start of some slabs.
struct IntegerProduct {
  const char *inputs, *stretches;
  int64_t stride;
  const float* before;  // The sums so far. Rows are kStrip floats apart.
  float* sums;
  const Weights *begin, *end;
  bool bypass;
};

alignas(kLine) constexpr float kNoSums[kMaxTileRows * kStrip] = {};

// `codes` are those of the tile's first panel, from the start of the slab.
template <class Dot, class Codes, int kRows, int kVectors>
ALWAYS_INLINE void add_quad(Words (&sums)[kRows][kVectors], Codes reader, const char* codes,
                            int quad, const char* inputs, int64_t stride) {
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
    if constexpr (kRows > 1) asm volatile("" ::: "memory");
  }
}

template <class Dot, class Codes, int kRows, int kVectors>
  requires(Dot::kWeighted)
ALWAYS_INLINE void add_quad(Words (&sums)[kRows][kVectors], Codes, const char* codes, int quad,
                            const char* inputs, int64_t stride) {
  static_assert(Codes::kStoredBits == 8);
  codes += int64_t{quad} * 4 * Matrix::kStep;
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

template <class Dot, int kRows, class Codes>
__attribute__((noinline)) void integer_tile(Codes reader, const IntegerProduct& product,
                                            Prefetcher& prefetcher, int first_panel) {
  constexpr int kVectors = panels_for(kRows) * kPanelVectors;
  const int64_t stride = product.stride;
  const bool bypass = kRows <= 2 && product.bypass;
  const char *inputs = product.inputs, *stretch = product.stretches;
  const float* before = product.before + first_panel * kPanel;
  float* const out = product.sums + first_panel * kPanel;
  Prefetcher ahead = prefetcher;
  for (const Weights* slab = product.begin; slab < product.end; ++slab) {
    const char* const codes = slab->codes + first_panel * kLine;
    const int quads = slab->quads, group_quads = slab->group_quads;
    const int stretch_quads = least(slab->stretch_quads, Dot::kStretch / kQuad);
    for (int quad = 0, own = first_panel * kPanel; quad < quads; stretch += sizeof(Stretch)) {
      Words sums[kRows][kVectors];
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto start = load<uint32_t>(stretch + r * stride + offsetof(Stretch, start));
        UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = start + Words{};
      }

      const int end = quad + stretch_quads;
      do {
        ahead.step(bypass);
        add_quad<Dot>(sums, reader, codes, quad, inputs, stride);
        inputs += Dot::kQuadBytes;
      } while (++quad < end);

      // The float sums go through memory, since the integer sums fill the registers.
      const auto add_to_sums = [&](const float* factors, int field,
                                   auto term) __attribute__((always_inline)) {
        UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats factor = load(factors + own + v * kLanes);
          UNROLL
          for (int r = 0; r < kRows; ++r) {
            const int at = r * kStrip + v * kLanes;
            const Floats x = splat(load<float>(stretch + r * stride + field));
            store(out + at, fma(term(sums[r][v], factor), x, load(before + at)));
          }
        }
        before = out;
      };
      add_to_sums(slab->scales, offsetof(Stretch, scale),
                  [](Words sum, Floats scale) { return Dot::scaled(sum, scale); });
      if (quad & (group_quads - 1)) continue;
      if (slab->minimums) {
        add_to_sums(slab->minimums, offsetof(Stretch, total),
                    [](Words, Floats minimum) { return minimum; });
      }
      own += kStrip;
    }
  }
  prefetcher = ahead;
}

template <class Dot, int kRows = Dot::kRows, class Codes>
ALWAYS_INLINE void multiply_integers(Codes reader, int rows, const IntegerProduct& product,
                                     Prefetcher& prefetcher) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_integers<Dot, kRows - 1>(reader, rows, product, prefetcher);
  }
  for (int panel = 0; panel < kStripPanels; panel += panels_for(kRows))
    integer_tile<Dot, kRows>(reader, product, prefetcher, panel);
}

// Gives each code a byte of its own. A panel's lines go kLines bytes apart, and the panels kPanels.
template <int kLines = Matrix::kStep, int kPanels = kLine, class Codes>
ALWAYS_INLINE void expand_codes(Codes reader, const char* codes, int quads, char* to,
                                Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  for (int quad = 0; quad < quads; ++quad, to += 4 * kLines) {
    ahead.step();
    UNROLL_BY(4)
    for (int at = 0; at < Matrix::kStep; at += sizeof(Words)) {
      Words four[4];
      UNROLL
      for (int step = 0; step < 4; ++step) four[step] = reader.read(codes + at, quad, step);
      char* const place = to + at / kLine * kPanels + at % kLine;
      UNROLL
      for (int step = 0; step < 4; ++step) store(place + step * kLines, four[step]);
    }
  }
  prefetcher = ahead;
}

ALWAYS_INLINE void expand_scales(const Coding coding, const char* from, int groups, float* to) {
  for (int group = 0; group < groups; ++group) {
    UNROLL_BY(4)
    for (int output = 0; output < kStrip; output += kLanes)
      store(to + group * kStrip + output, read_scales(coding, from, group, output));
  }
}

// Gives `ByteDot` the two bits to spare that it needs, which a float32 scale may lack.
ALWAYS_INLINE Floats shortened(Floats scales) { return bits<Floats>(bits<Words>(scales) & ~3u); }

// The `index`th slab of a run, which has `size` inputs. Its codes are still as they are stored.
ALWAYS_INLINE Weights open_slab(const Coding& coding, const char* slab, int size, int index,
                                LinearScratch& scratch) {
  const int group = group_of(coding, size), groups = size / group;
  const char* const second = slab + scale_bytes(coding, size);
  float *const scales = scratch.scales[index], *const minimums = scratch.minimums[index];
  expand_scales(coding, slab, groups, scales);
  if (coding.row_scales || coding.scale_format == Format::kF32) {
    const char* const of_rows = slab + row_scales_at(coding, size);
    for (int i = 0; i < groups * kStrip; i += kLanes) {
      const Floats own = load(scales + i);
      store(scales + i, shortened(coding.row_scales ? own * load(of_rows + i % kStrip * 4) : own));
    }
  }
  if (adds_minimums(coding)) expand_scales(coding, second, groups, minimums);
  for (int i = 0; coding.zeros && i < groups * kStrip; i += kLanes)
    store(minimums + i, -load(scales + i) * from_bytes(second + i));
  return {slab + header_bytes(coding, size),
          scales,
          adds_minimums(coding) || coding.zeros ? minimums : nullptr,
          size / kQuad,
          group / kQuad,
          stretch_of(coding, size) / kQuad};
}

// Adds up the two parts of each split row. Such inputs are too fine for rough activations.
__attribute__((noinline)) inline void finish_split(const Linear& op, int strip, Range rows,
                                                   float* sums) {
  for (int r = 0; r < rows.end - rows.begin; ++r) {
    const float* const parts = sums + 2 * r * kStrip;
    for (int i = 0; i < kStrip; i += kLanes)
      store(sums + r * kStrip + i, load(parts + i) + load(parts + kStrip + i));
  }
  Epilogue<Format::kF32, false>(op, strip).run(rows, sums);
}

// A single row reads the packed codes directly. Several rows share the work of expanding them.
// To a tile, a split row is two rows.
template <class Dot, class Codes>
void integer_strip(Codes reader, const Linear& op, Range rows, int strip, LinearScratch& scratch) {
  const Coding coding = op.matrix.coding;
  const int count = rows.end - rows.begin, total = padded_inputs(coding, op.matrix.inputs);
  const int parts = coding.split ? 2 : 1;
  const bool is_lone = count * parts == 1, expands = Codes::kStoredBits < 8 && !is_lone;
  const Tiles tiles(count, Dot::kRows / parts);
  const int passes = tiles.count * kStripPanels / panels_for(tiles.thin * parts) + expands;
  const bool streams = passes < kStripPanels;
  const int whole = slab_bytes(coding, kSlabInputs), slabs = ceil_div(total, kSlabInputs);
  const int run = streams ? 1 : ceil_div(slabs, ceil_div(slabs, kRunSlabs));
  const Epilogue<Format::kF32, true> epilogue(op, strip);
  const char *slab = op.matrix.strip[strip], *inputs = op.x.row(rows.begin);
  const char* stretches = inputs + total / kQuad * Dot::kQuadBytes;
  for (int done = 0; done < total;) {
    Weights weights[kRunSlabs];
    const int first = done, size = least(total - done, run * kSlabInputs);
    const int distance = count == 1 ? kStreamAhead : streams ? whole : whole * size / kSlabInputs;
    Prefetcher prefetcher(slab + distance, whole, passes * kSlabInputs / kQuad,
                          op.fetch == Fetch::kBraided);
    int opened = 0, stretch_count = 0;
    for (; done < first + size; done += kSlabInputs, slab += whole, ++opened) {
      Weights& own = weights[opened] =
          open_slab(coding, slab, least(total - done, kSlabInputs), opened, scratch);
      stretch_count += own.quads / least(own.stretch_quads, Dot::kStretch / kQuad);
      if (!expands) continue;
      char* expanded = scratch.expanded + opened * kSlabInputs * kStrip;
      expand_codes(reader, own.codes, own.quads, expanded, prefetcher);
      own.codes = expanded;
    }
    for (int t = 0; t < tiles.count; ++t) {
      const auto [begin, end] = tiles[t];
      const int64_t row = begin * op.x.stride;
      // The sums are kept only if another run follows.
      float* sums = scratch.sums + (size == total ? 0 : begin * parts * kStrip);
      const IntegerProduct product{inputs + row + first / kQuad * Dot::kQuadBytes,
                                   stretches + row,
                                   op.x.stride / parts,
                                   first ? sums : kNoSums,
                                   sums,
                                   weights,
                                   weights + opened,
                                   op.fetch == Fetch::kBypass && count == 1};
      const Range own{rows.begin + begin, rows.begin + end};
      if (done >= total) epilogue.prepare(own);
      const int tall = (end - begin) * parts;
      is_lone ? multiply_integers<Dot, 1>(reader, 1, product, prefetcher)
              : multiply_integers<Dot>(PlainCodes<8>{}, tall, product, prefetcher);
      if (done < total) continue;
      coding.split ? finish_split(op, strip, own, sums) : epilogue.run(own, sums);
    }
    stretches += stretch_count * sizeof(Stretch);
  }
}

}  // namespace cpu::ISA
