// Opens a stored slab for tiles: its scales become floats and, for several rows, its codes bytes.
#pragma once

#include "codes.h"
#include "kernels/fetch.h"

namespace cpu::ISA {

struct Weights {
  const char* codes;
  const float *scales, *minimums;  // kStrip for each group. There may be no minimums.
  int quads, group_quads, stretch_quads;
};

// Gives each code a byte of its own. A panel's lines go kLines bytes apart, and the panels kPanels.
template <int kLines = Matrix::kStep, int kPanels = kLine, class Codes>
ALWAYS_INLINE void expand_codes(Codes reader, const char* codes, int quads, char* to,
                                Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  for (int64_t pair = 0; pair < quads / 2; ++pair) {
    UNROLL
    for (int odd = 0; odd < 2; ++odd, to += 4 * kLines) {
      ahead.step();
      UNROLL_BY(4)
      for (int at = 0; at < Matrix::kStep; at += sizeof(Words)) {
        Words four[4];
        UNROLL
        for (int step = 0; step < 4; ++step)
          four[step] = reader.read(codes + at, 2 * pair + odd, step);
        char* const place = to + at / kLine * kPanels + at % kLine;
        UNROLL
        for (int step = 0; step < 4; ++step) store(place + step * kLines, four[step]);
      }
    }
  }
  prefetcher = ahead;
}

ALWAYS_INLINE void expand_scales(const Coding coding, const char* from, int groups, float* to) {
  if (coding.shared) {
    UNROLL_BY(4)
    for (int output = 0; output < kStrip; output += kLanes) {
      const Floats scales = from_f16(load<Halves>(from + 2 * output));
      for (int group = 0; group < groups; ++group) {
        store(to + group * kStrip + output,
              scales * from_bytes(from + factors_at(coding, group) + output));
      }
    }
    return;
  }
  for (int group = 0; group < groups; ++group) {
    UNROLL_BY(4)
    for (int output = 0; output < kStrip; output += kLanes)
      store(to + group * kStrip + output, read_scales(coding, from, group, output));
  }
}

// Gives `ByteDot` the two bits to spare that it needs, which a float32 scale may lack.
ALWAYS_INLINE Floats shortened(Floats scales) { return bits<Floats>(bits<Words>(scales) & ~3u); }

// The slab has `size` inputs. Its codes are still as they are stored.
inline Weights open_slab(const Coding& coding, const char* slab, int size, float* scales,
                         float* minimums) {
  const int group = group_of(coding, size), groups = size / group;
  const char* const second = slab + scale_bytes(coding, size);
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

}  // namespace cpu::ISA
