#include "links.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>
#include <optional>
#include <string>

#include "require.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#endif

namespace cpu {
namespace {

// `std::atomic::wait` reaches only the threads of one process, and has no timeout.
#ifdef __linux__
void sleep_while(std::atomic<uint32_t>& word, uint32_t value) {
  const timespec between_looks_at_the_peer{0, 50'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &between_looks_at_the_peer, nullptr, 0);
}
void wake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// While it lives, the thread's name tells core that this rank is not the one that hangs.
class Waiting {
 public:
  Waiting() {
    prctl(PR_GET_NAME, name_);
    prctl(PR_SET_NAME, "core-waiting");
  }
  ~Waiting() { prctl(PR_SET_NAME, name_); }

 private:
  char name_[16] = {};
};
#else
void sleep_while(std::atomic<uint32_t>&, uint32_t) { usleep(100); }
void wake(std::atomic<uint32_t>&) {}
struct Waiting {};
#endif

uint32_t advance(Counter& counter) {
  const uint32_t count = ++counter.value;
  if (counter.sleepers) wake(counter.value);
  return count;
}

bool has_gone(const Peer& peer) {
  pollfd lifeline{peer.lifeline, POLLIN, 0};
  return poll(&lifeline, 1, 0) > 0;
}

View rows_at(float* data, int stride) {
  return {reinterpret_cast<char*>(data), stride * int64_t{sizeof(float)}};
}

// The part of `view` from a tile's corner on.
View from(View view, int row, int column) {
  view.data = reinterpret_cast<char*>(view.floats(row) + column);
  return view;
}

void copy(Pool& pool, const View& source, const View& target, int rows, int columns) {
  pool.for_each_row(rows, columns,
                    [&](int row) { std::copy_n(source.floats(row), columns, target.floats(row)); });
}

}  // namespace

Links::Links(const Peer* peers, int size, int index, int stages, bool spins, Remote remote)
    : peers_(peers, peers + std::max(size, 0)), index_(index), spins_(spins), remote_(remote) {
  require(index >= 0 && index < size && stages > 0 && size % stages == 0, "a rank is out of range");
  count_ = size / stages;
  first_ = index - index % count_;
  for (int rank = 0; rank < size; ++rank) {
    require(mailbox(rank) ? mailbox(index) != nullptr : remote != nullptr, "a rank has no link");
    if (rank - rank % count_ == first_ && !mailbox(rank)) group_is_local_ = false;
  }
  shares_.resize(count_);
}

void Links::check(const Exchange& op) const {
  const int64_t width = op.x.width;
  switch (op.kind) {
    case Collective::kAllReduce: return require(op.out.width == width, "a sum has the wrong width");
    case Collective::kAllGather: return require(op.out.width <= width * count_, "too few columns");
    case Collective::kSend:
      return require(first_ + count_ < std::ssize(peers_), "no stage follows");
    case Collective::kReceive: return require(first_ > 0, "no stage comes before");
    default: require(false, "unknown exchange");
  }
}

void Links::run(Pool& pool, const Exchange& op, int rows) {
  const int width = op.kind == Collective::kReceive ? op.out.width : op.x.width;
  const int columns = std::min(width, Mailbox::kTileFloats);
  const int each = Mailbox::kTileFloats / round_up(columns, kPanel);
  for (int row = 0; row < rows; row += each) {
    for (int column = 0; column < width; column += columns) {
      const Tile tile{row, std::min(each, rows - row), column, std::min(columns, width - column)};
      if (op.kind == Collective::kAllReduce) all_reduce(pool, op, tile);
      if (op.kind == Collective::kAllGather) all_gather(pool, op, tile);
      if (op.kind == Collective::kSend) send(pool, op.x, tile);
      if (op.kind == Collective::kReceive) receive(pool, op.out, tile);
    }
  }
  for (int row = 0; row < rows && op.out.data; ++row) {
    float* out = op.out.floats(row);
    std::fill(out + op.out.width, out + round_up(op.out.width, kPanel), 0.0f);
  }
}

// Each rank adds the same terms in the same order, so the bits depend on neither rank nor batch.
void Links::all_reduce(Pool& pool, const Exchange& op, const Tile& tile) {
  swap(pool, op.x, tile);
  const int columns = tile.columns;
  pool.for_each_row(tile.rows, columns * count_, [&](int row) {
    float* __restrict sum = op.out.floats(tile.row + row) + tile.column;
    std::copy_n(shares_[0].floats(row), columns, sum);
    for (int rank = 1; rank < count_; ++rank) {
      const float* __restrict term = shares_[rank].floats(row);
      for (int i = 0; i < columns; ++i) sum[i] += term[i];
    }
  });
}

void Links::all_gather(Pool& pool, const Exchange& op, const Tile& tile) {
  swap(pool, op.x, tile);
  for (int rank = 0; rank < count_; ++rank) {
    const int64_t column = int64_t{rank} * op.x.width + tile.column;
    if (column >= op.out.width) break;
    copy(pool, shares_[rank], from(op.out, tile.row, column), tile.rows,
         std::min<int>(tile.columns, op.out.width - column));
  }
}

void Links::swap(Pool& pool, const View& x, const Tile& tile) {
  const View own = from(x, tile.row, tile.column);
  if (!group_is_local_) {
    outgoing_.resize(Mailbox::kTileFloats);
    incoming_.resize(size_t{Mailbox::kTileFloats} * count_);
    copy(pool, own, rows_at(outgoing_.data(), tile.columns), tile.rows, tile.columns);
    call_remote(Collective::kAllGather, tile);
    for (int rank = 0; rank < count_; ++rank) {
      shares_[rank] = rows_at(&incoming_[rank * tile.columns], count_ * tile.columns);
    }
    return;
  }
  // Everyone has posted the last tile, and so is done reading the one before, which this replaces.
  Counter& posted = mailbox(index_)->posted;
  for (int rank = 0; rank < count_; ++rank) {
    shares_[rank] = rows_at(mailbox(first_ + rank)->for_group[posted.value % 2], tile.stride());
  }
  copy(pool, own, shares_[index_ - first_], tile.rows, tile.columns);
  const uint32_t count = advance(posted);
  for (int rank = first_; rank < first_ + count_; ++rank) {
    wait(pool, rank, mailbox(rank)->posted, count);
  }
}

void Links::send(Pool& pool, const View& x, const Tile& tile) {
  const View own = from(x, tile.row, tile.column);
  const int next = index_ + count_;
  if (!mailbox(next)) {
    outgoing_.resize(Mailbox::kTileFloats);
    copy(pool, own, rows_at(outgoing_.data(), tile.columns), tile.rows, tile.columns);
    return call_remote(Collective::kSend, tile);
  }
  Mailbox& ours = *mailbox(index_);
  const uint32_t sent = ours.sent.value;
  wait(pool, next, mailbox(next)->received, sent - 1);
  copy(pool, own, rows_at(ours.for_next[sent % 2], tile.stride()), tile.rows, tile.columns);
  advance(ours.sent);
}

void Links::receive(Pool& pool, const View& out, const Tile& tile) {
  const View own = from(out, tile.row, tile.column);
  const int previous = index_ - count_;
  if (!mailbox(previous)) {
    incoming_.resize(size_t{Mailbox::kTileFloats} * count_);
    call_remote(Collective::kReceive, tile);
    return copy(pool, rows_at(incoming_.data(), tile.columns), own, tile.rows, tile.columns);
  }
  Mailbox& theirs = *mailbox(previous);
  Counter& received = mailbox(index_)->received;
  const uint32_t count = received.value;
  wait(pool, previous, theirs.sent, count + 1);
  copy(pool, rows_at(theirs.for_next[count % 2], tile.stride()), own, tile.rows, tile.columns);
  advance(received);
}

void Links::call_remote(Collective kind, const Tile& tile) {
  if (!remote_(kind, outgoing_.data(), incoming_.data(), tile.rows, tile.columns)) {
    throw BrokenLink("an exchange with another host failed");
  }
}

void Links::wait(Pool& pool, int rank, Counter& counter, uint32_t count) const {
  const auto reached = [=](uint32_t value) { return static_cast<int32_t>(value - count) >= 0; };
  const auto ready = [&] { return reached(counter.value); };
  if (ready() || (spins_ && pool.spin_until(ready))) return;
  ++counter.sleepers;
  std::optional<Waiting> waiting;
  for (uint32_t seen; !reached(seen = counter.value);) {
    sleep_while(counter.value, seen);
    if (ready()) break;
    if (!waiting) waiting.emplace();
    if (has_gone(peers_[rank]) && !ready()) {  // It may have done its part just before it went.
      throw BrokenLink("rank " + std::to_string(rank) + " has gone");
    }
  }
  --counter.sleepers;
}

}  // namespace cpu
