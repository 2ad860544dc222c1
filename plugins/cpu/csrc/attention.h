// Owns the KV cache, and cuts attention into tasks.
#pragma once

#include <vector>

#include "arena.h"
#include "pool.h"
#include "profile.h"
#include "step.h"

namespace cpu {

class PagedAttention {
 public:
  PagedAttention(const Kernels& kernels, int block_size);

  void allocate(std::span<const CacheGroup> groups);
  // How many blocks each table may name.
  std::span<const int> table_blocks() const { return table_blocks_; }
  // Checks that the layer lies within a block.
  void check_place(const Attention& op) const;

  void reserve(const Attention& op, int max_tokens, int threads);
  int64_t scratch_bytes() const { return scratch_arena_.allocated(); }

  void begin_step(const Batch& batch);
  void run(Pool& pool, const Attention& op);
  Work work(const Attention& op) const;

 private:
  struct Group {
    char* blocks;
    int64_t block_bytes;
    int table;
  };
  struct Task {
    int piece, kv_head;
  };
  struct Piece {
    Tokens tokens;
    int later;    // How many tokens of its sequence follow it in the step.
    bool picked;  // Whether any of its rows needs logits.
  };
  struct PieceSpan {
    int piece, span;
  };

  void look_ahead(const Attention& op);
  Task task_of(const Attention& op, int index) const;
  void attend_whole(Pool& pool, const Attention& op, const AttentionMemory& memory);
  void attend_by_span(Pool& pool, const Attention& op, const AttentionMemory& memory);

  const Kernels kernels_;
  const int pages_per_block_;
  Arena arena_, scratch_arena_;
  std::vector<Group> groups_;
  std::vector<int> table_blocks_;
  char *queries_ = nullptr, *room_ = nullptr;
  float* scratch_ = nullptr;
  size_t query_bytes_ = 0;
  size_t scratch_floats_ = 0, room_bytes_ = 0;  // For each thread.

  int tokens_ = 0, spans_ = 0;  // Tokens in the step, and spans in its longest sequence.
  std::span<const int64_t> table_offsets_;
  std::vector<Piece> pieces_;
  std::vector<PieceSpan> visible_;  // The spans that each piece sees, in order.
  std::vector<float> partials_;     // For each KV head, those of each of `visible_`.
};

}  // namespace cpu
