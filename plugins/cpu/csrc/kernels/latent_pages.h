// The pages of latent attention hold only keys, whose first dimensions are also the values. So
// attention transposes a span's values out of them, and then runs as on ordinary pages.
#pragma once

#include "byte_pages.h"
#include "transpose.h"

namespace cpu::ISA {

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
