// Prefetching weights.
//
// The hardware prefetcher of Intel's servers follows each 4 KiB separately, and not far. So a core
// gets a third more bandwidth if it prefetches several at once, a line of each in turn: a *braid*.
#pragma once

#include "ops.h"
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

// Prefetches the next weights, a few lines for each step of work on the current ones. An even pace
// matters: a burst fills the core's queue of misses, and then stalls the arithmetic.
class Prefetcher {
 public:
  ALWAYS_INLINE Prefetcher(const char* start, int bytes, int steps, Fetch fetch)
      : next_(start),
        count_(most(ceil_div(bytes, steps * kLine), 1)),
        pace_(ceil_div(bytes, steps * count_)),
        fetch_(fetch) {}

  ALWAYS_INLINE Prefetcher from(const char* start) const {
    Prefetcher moved = *this;
    moved.next_ = start;
    return moved;
  }

  ALWAYS_INLINE void step() {
    if (fetch_ == Fetch::kNear) return step<Fetch::kNear>();
    if (fetch_ == Fetch::kBypass) return step<Fetch::kBypass>();
    if (kMayBraid && fetch_ == Fetch::kBraided) return step<Fetch::kBraided>();
    step<Fetch::kInOrder>();
  }

 private:
  // Unrolled, this loop loses a seventh of the bandwidth on Zen 5. Asking for each line again when
  // it is nearer gains up to as much there, as if a full queue dropped some prefetches.
  template <Fetch kFetch>
  ALWAYS_INLINE void step() {
    int left = count_;
    do {
      if constexpr (kFetch == Fetch::kBraided) {
        prefetch_braided(next_ + kBraidBytes);
      } else if constexpr (kFetch == Fetch::kInOrder) {
        __builtin_prefetch(next_, 0, 2);
      } else {
        constexpr int kLocality = kFetch == Fetch::kNear ? 3 : 0;
        __builtin_prefetch(next_, 0, kLocality);
        __builtin_prefetch(next_ - kStreamAhead, 0, kLocality);
      }
      next_ += pace_;
    } while (--left);
  }

  const char* next_;
  int count_, pace_;
  Fetch fetch_;
};

}  // namespace cpu::ISA
