#include "pool.h"

#include <chrono>

#include "layout.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace cpu {
namespace {

// Longer than Python takes between two steps, and far shorter than a time slice.
constexpr std::chrono::microseconds kSpin{500};
// The task queues that a helper steals from, its own included. The caller looks at all of them.
constexpr int kReach = 8;
constexpr int kWarmedAtOnce = 8 * kLine;

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes the first or the last unclaimed task; -1 if there is none.
int claim(std::atomic<uint64_t>& tasks, bool first) {
  uint64_t seen = tasks.load(std::memory_order_relaxed);
  while (true) {
    const uint32_t next = seen, end = seen >> 32;
    if (next >= end) return -1;
    const uint64_t rest = first ? seen + 1 : seen - (uint64_t{1} << 32);
    if (tasks.compare_exchange_weak(seen, rest, std::memory_order_acquire,
                                    std::memory_order_relaxed)) {
      return first ? next : end - 1;
    }
  }
}

}  // namespace

#ifdef __x86_64__
// Round to nearest and flush subnormals, which are very slow. The caller may have set otherwise.
FloatMode::FloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x9fc0); }
FloatMode::~FloatMode() { _mm_setcsr(saved_); }
#else
FloatMode::FloatMode() = default;
FloatMode::~FloatMode() = default;
#endif

Pool::Pool(int threads) : slots_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      helpers_.emplace_back(&Pool::help, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  ++job_;
  job_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Pool::expect(int thread, const char* data, size_t bytes) {
  slots_[thread].expected_end.store(data + bytes, std::memory_order_relaxed);
  slots_[thread].expected.store(data, std::memory_order_relaxed);
}

void Pool::share(int tasks, const void* context, Function function) {
  function_ = function;
  context_ = context;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const uint64_t next = first_task(tasks, thread), end = first_task(tasks, thread + 1);
    slots_[thread].tasks.store(end << 32 | next, std::memory_order_release);
  }
  ++job_;
  job_.notify_all();  // No system call unless a helper sleeps.
  work(0);
  if (spin_until(0, [&] { return unfinished_.load(std::memory_order_acquire) == 0; })) return;
  while (const int left = unfinished_.load()) unfinished_.wait(left);
}

void Pool::work(int thread) {
  int done = 0;
  const int reach = thread ? least(threads(), kReach) : threads();
  for (int offset = 0; offset < reach; ++offset) {
    Slot& slot = slots_[(thread + offset) % threads()];
    for (int task; (task = claim(slot.tasks, offset == 0)) >= 0; ++done) {
      function_(context_, task, thread);
    }
  }
  if (done && unfinished_.fetch_sub(done) == done && thread) unfinished_.notify_one();
}

void Pool::help(int thread) {
  const FloatMode mode;
  for (int seen = 0; !stopping_;) {
    if (!spin_until(thread, [&] { return job_.load(std::memory_order_relaxed) != seen; })) {
      job_.wait(seen);
    }
    seen = job_.load();
    work(thread);
  }
}

// The two ends are loaded separately, so they may not match. A prefetch is safe at any address.
bool Pool::warm(Slot& slot) {
  const char* start = slot.expected.load(std::memory_order_relaxed);
  if (start != slot.warming) slot.warming = slot.warmed = start;
  if (!start || slot.warmed >= slot.expected_end.load(std::memory_order_relaxed)) return false;
  for (int at = 0; at < kWarmedAtOnce; at += kLine) __builtin_prefetch(slot.warmed + at, 0, 2);
  slot.warmed += kWarmedAtOnce;
  return true;
}

template <class Ready>
bool Pool::spin_until(int thread, Ready ready) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point deadline{};
  for (unsigned turn = 1; !ready(); ++turn) {
    if (!warm(slots_[thread])) relax();
    if (turn % 256) continue;
    if (deadline == Clock::time_point{}) deadline = Clock::now() + kSpin;
    if (Clock::now() > deadline) return false;
  }
  return true;
}

bool Pool::spin_until(const std::function<bool()>& ready) {
  return spin_until(0, std::cref(ready));
}

}  // namespace cpu
