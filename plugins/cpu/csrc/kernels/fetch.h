// Prefetching weights.
//
// The hardware prefetcher of Intel's servers follows each 4 KiB separately, and not far. So a core
// gets a third more bandwidth if it prefetches several at once, a line of each in turn: a *braid*.
#pragma once

#include "vector.h"

namespace cpu::ISA {

// The prefetch distance in bytes for weights that are used only once.
constexpr int kStreamAhead = 4096;

// All of a braid must be prefetched before any of it is used.
constexpr int kStrands = 8, kStrandBytes = 4096, kBraidBytes = kStrands * kStrandBytes;
constexpr bool kMayBraid = kLanes == 16;  // Other kernels are spared the test.

// Called for each line of a braid in address order, this prefetches them all in interleaved order.
ALWAYS_INLINE void prefetch_braided(const char* next) {
  const auto address = reinterpret_cast<uintptr_t>(next);
  const uintptr_t braid = address / kBraidBytes * kBraidBytes, turn = address % kBraidBytes / kLine;
  const uintptr_t line = braid + turn % kStrands * kStrandBytes + turn / kStrands * kLine;
  __builtin_prefetch(reinterpret_cast<const char*>(line), 0, 2);
}

// Prefetches the next weights, a few lines for each step of work on the current ones.
struct Prefetcher {
  const char* next;
  int prefetches, pace;
  bool braided;

  ALWAYS_INLINE Prefetcher(const char* from, int bytes, int steps, bool braided)
      : next(from + braided * kBraidBytes),
        prefetches(ceil_div(bytes, steps * kLine)),
        pace(ceil_div(bytes, steps * prefetches)),
        braided(braided) {}
  ALWAYS_INLINE void step(bool bypass = false) {
    if (kMayBraid && braided) {
      for (int i = 0; i < prefetches; ++i, next += pace) prefetch_braided(next);
      return;
    }
    for (int i = 0; !bypass && i < prefetches; ++i, next += pace) __builtin_prefetch(next, 0, 2);
    for (int i = 0; bypass && i < prefetches; ++i, next += pace) __builtin_prefetch(next, 0, 0);
  }
};

}  // namespace cpu::ISA
