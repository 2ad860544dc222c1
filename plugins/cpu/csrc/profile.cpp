#include "profile.h"

#include <chrono>
#include <cstring>

#include "arena.h"

namespace cpu {
namespace {

constexpr int kTries = 3;
// The bytes that are read: far more than a thread's share of any cache. A piece is no power of two,
// or its streams would all fall in the same sets of the caches.
constexpr int64_t kPiece = 8 * 2011 * 256;
constexpr int kFewestPieces = 256, kPiecesPerThread = 16;

// `task(index)` returns how much it did.
template <class Task>
double median_rate(Pool& pool, int tasks, Task task) {
  double rates[kTries];
  for (double& rate : rates) {
    std::atomic<int64_t> done = 0;
    const double began = now();
    pool.run(tasks, [&](int index, int) { done += task(index); });
    rate = done / (now() - began);
  }
  std::ranges::sort(rates);
  return rates[kTries / 2];
}

}  // namespace

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Work work_of(const Matrix& matrix, int rows) {
  return {1.0 * matrix.bytes, 2.0 * rows * matrix.outputs * matrix.inputs,
          matrix.integer() ? matrix.coding.bits : 0};
}

double measure_bandwidth(Pool& pool, const Kernels& kernels) {
  const int pieces = most(kFewestPieces, kPiecesPerThread * pool.threads());
  Arena arena;
  char* const data = arena.allocate(pieces * kPiece);
  pool.run(pieces, [&](int piece, int) { std::memset(data + piece * kPiece, 1, kPiece); });
  const auto rate_of = [&](int streams) {
    return median_rate(pool, pieces, [&](int piece) {
      kernels.read_only(data + piece * kPiece, kPiece, streams);
      return kPiece;
    });
  };
  return std::max({rate_of(1), rate_of(4), rate_of(8)});
}

double measure_multiply_rate(Pool& pool, const Kernels& kernels, int bits) {
  constexpr int kTurns = 1 << 16, kTasksPerThread = 64;
  return median_rate(pool, kTasksPerThread * pool.threads(), [&](int) {
    return bits ? kernels.integers->multiply_only(bits, kTurns) : kernels.multiply_only(kTurns);
  });
}

}  // namespace cpu
