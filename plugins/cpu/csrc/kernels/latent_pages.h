// The pages of latent attention hold only keys, whose first dimensions are also the values. So
// attention transposes a span's values out of them, and then runs as on ordinary pages.
#pragma once

#include <utility>

#include "byte_pages.h"

namespace cpu::ISA {

// Swaps the blocks of kApart lanes that lie off the diagonal of two rows.
template <int kApart, int... kLane>
ALWAYS_INLINE void swap_blocks(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
  const Floats upper =
      __builtin_shufflevector(a, b, (kLane & kApart ? kLanes + kLane - kApart : kLane)...);
  b = __builtin_shufflevector(a, b, (kLane & kApart ? kLanes + kLane : kLane + kApart)...);
  a = upper;
}

template <int kApart = 1>
ALWAYS_INLINE void transpose(Floats (&rows)[kLanes]) {
  if constexpr (kApart < kLanes) {
    UNROLL
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      const int i = pair + pair / kApart * kApart;
      swap_blocks<kApart>(rows[i], rows[i + kApart], std::make_integer_sequence<int, kLanes>{});
    }
    transpose<2 * kApart>(rows);
  }
}

// Only the first `live` positions have been written. The values of the others become zeros.
template <Format kFormat>
void values_from_keys(const PageLayout layout, int live, char* page) {
  constexpr int kDepth = depth_of(kFormat);
  char* to = page + layout.key_bytes();
  for (int panel = 0; panel < layout.value_panels; ++panel) {
    alignas(kLine) float values[kPage][kPanel];
    UNROLL_BY(1)
    for (int square = 0; square < kPage / kLanes * (kPanel / kLanes); ++square) {
      const int slot = square % (kPage / kLanes) * kLanes,
                lane = square / (kPage / kLanes) * kLanes;
      Floats rows[kLanes];
      UNROLL
      for (int i = 0; i < kLanes; ++i) {
        // Past the last dimension any will do, since no output comes from there.
        const int line = least((panel * kPanel + lane) / kDepth + i / kDepth, layout.key_lines - 1);
        const Floats keys =
            Widened<kFormat>::weights(page + line * kLine, slot / kLanes, i % kDepth);
        rows[i] = lane_numbers() < live - slot ? keys : Floats{};
      }
      transpose(rows);
      UNROLL
      for (int i = 0; i < kLanes; ++i) store(values[slot + i] + lane, rows[i]);
    }
    UNROLL_BY(1)
    for (int line = 0; line < kPage / kDepth; ++line, to += kLine) {
      write_line<kFormat>(to, line * kDepth,
                          [&](int slot, int lane) { return load(values[slot] + lane); });
    }
  }
}

}  // namespace cpu::ISA
