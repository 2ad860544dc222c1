// Exchanges among the ranks of a model: through shared memory within a host, and through the
// caller's `Remote` beyond it.
#pragma once

#include <atomic>
#include <stdexcept>
#include <vector>

#include "layout.h"
#include "pool.h"

namespace cpu {

// In float32. Sending has no `out`, and receiving no `x`.
struct Exchange {
  Collective kind;
  View out, x;
};

// Another rank has gone, or cannot be reached.
struct BrokenLink : std::runtime_error {
  using runtime_error::runtime_error;
};

// How many tiles a rank has written or read. It wraps round.
struct alignas(128) Counter {
  std::atomic<uint32_t> value, sleepers;
};

// A rank's part of the shared memory, at first all zeros. Only that rank writes tiles to it, so the
// pages are on its NUMA node. Tiles are double-buffered: one is written while the other is read.
struct Mailbox {
  static constexpr int kTileFloats = 1 << 18;

  Counter posted, sent, received;
  alignas(4096) float for_group[2][kTileFloats];
  float for_next[2][kTileFloats];
};

class Links {
 public:
  Links(const Peer* peers, int size, int index, int stages, bool spins, Remote remote);

  // Whether this rank samples: the first rank of the last pipeline stage.
  bool samples() const { return index_ == std::ssize(peers_) - count_; }
  void check(const Exchange& op) const;
  void run(Pool& pool, const Exchange& op, int rows);

 private:
  // As much of a value as fits in a mailbox.
  struct Tile {
    int row, rows, column, columns;

    int stride() const { return round_up(columns, kPanel); }
  };

  void all_reduce(Pool& pool, const Exchange& op, const Tile& tile);
  void all_gather(Pool& pool, const Exchange& op, const Tile& tile);
  void send(Pool& pool, const View& x, const Tile& tile);
  void receive(Pool& pool, const View& out, const Tile& tile);
  // Leaves in `shares_` this tile of each rank of the group.
  void swap(Pool& pool, const View& x, const Tile& tile);
  void call_remote(Collective kind, const Tile& tile);
  void wait(Pool& pool, int rank, Counter& counter, uint32_t count) const;
  Mailbox* mailbox(int rank) const { return reinterpret_cast<Mailbox*>(peers_[rank].mailbox); }

  const std::vector<Peer> peers_;
  const int index_;
  int count_, first_;  // The tensor-parallel group's size and first rank.
  const bool spins_;
  bool group_is_local_ = true;
  const Remote remote_;
  std::vector<View> shares_;
  std::vector<float> outgoing_, incoming_;  // For `remote_`.
};

}  // namespace cpu
