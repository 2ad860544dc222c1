#include "profile.h"

#include <chrono>
#include <cstring>

#include "arena.h"

namespace cpu {
namespace {

constexpr int kTries = 4;
// The bytes that are read: far more than a thread's share of any cache.
constexpr int64_t kPiece = 4 << 20;
constexpr int kFewestPieces = 256, kPiecesPerThread = 16;

// `task(index, attempt)` returns how much it did.
template <class Task>
double best_rate(Pool& pool, int tasks, Task task) {
  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    std::atomic<int64_t> done = 0;
    const double began = now();
    pool.run(tasks, [&](int index, int) { done += task(index, attempt); });
    best = most(best, done / (now() - began));
  }
  return best;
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
  return best_rate(pool, pieces, [&](int piece, int attempt) {
    kernels.read_only(data + piece * kPiece, kPiece, 1 << attempt);
    return kPiece;
  });
}

double measure_multiply_rate(Pool& pool, const Kernels& kernels, int bits) {
  constexpr int kTurns = 1 << 16, kTasksPerThread = 64;
  return best_rate(pool, kTasksPerThread * pool.threads(), [&](int, int) {
    return bits ? kernels.integers->multiply_only(bits, kTurns) : kernels.multiply_only(kTurns);
  });
}

}  // namespace cpu
