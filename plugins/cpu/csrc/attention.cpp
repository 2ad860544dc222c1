#include "attention.h"

#include <algorithm>

#include "require.h"

namespace cpu {
namespace {

// A task's tokens share each span while it is in the CPU cache. Pieces end at page boundaries.
constexpr int kPieceTokens = 2 * kPage;
// With fewer tasks than this for each thread, a decode step is split by span instead.
constexpr int kTasksPerThread = 8;

Range visible_spans(const Attention& op, const Tokens& tokens) {
  return {op.first_visible(tokens.position) / kSpan, ceil_div(tokens.seen_end(), kSpan)};
}

}  // namespace

PagedAttention::PagedAttention(const Kernels& kernels, int block_size)
    : kernels_(kernels), pages_per_block_(block_size / kPage) {
  require(block_size > 0 && block_size % kPage == 0, "the block size must be a multiple of 16");
}

void PagedAttention::allocate(std::span<const CacheGroup> groups) {
  require(groups_.empty(), "the cache is already allocated");
  require(!groups.empty() && groups[0].table == 0, "the full layers' group must come first");
  table_blocks_.assign(1, groups[0].blocks);
  for (const auto [blocks, table, bytes] : groups) {
    require(blocks > 0 && bytes >= 0 && bytes % kLine == 0 && bytes < (int64_t{1} << 50) / blocks,
            "the cache's size is out of range");
    require(table ? table == std::ssize(table_blocks_) : blocks == table_blocks_[0],
            "a cache group does not match its table");
    if (table) table_blocks_.push_back(blocks);
    // An odd number of 4 KiB, or a head's pages would crowd into a few sets of the CPU cache.
    const int64_t stride = bytes > (64 << 10) ? (ceil_div(bytes, 4096) | 1) * 4096 : bytes;
    groups_.push_back({arena_.allocate(std::max<int64_t>(blocks * stride, 1)), stride, table});
  }
}

void PagedAttention::check_place(const Attention& op) const {
  const int64_t page = op.page_bytes(kernels_.weights);
  require(op.cache_group < std::ssize(groups_) &&
              op.cache_offset <=
                  groups_[op.cache_group].block_bytes - page * pages_per_block_ * op.stored_heads(),
          "a layer does not fit in a block");
}

void PagedAttention::reserve(const Attention& op, int max_tokens, int threads) {
  const size_t query = round_up(op.head_size, kPanel) * size_of(kernels_.operand);
  if (const size_t bytes = query * op.heads * max_tokens; bytes > query_bytes_) {
    queries_ = scratch_arena_.allocate(query_bytes_ = bytes);
  }
  const size_t rows = size_t{kPieceTokens} * (op.heads / op.kv_heads);
  if (const size_t floats = rows * partial_floats(op.value_size); floats > scratch_floats_) {
    scratch_floats_ = floats;
    scratch_ = scratch_arena_.array<float>(threads * floats).data();
  }
  const size_t span = kSpan / kPage * op.layout(kernels_.weights).bytes();
  const size_t room = op.expands() * span + kernels_.attention_bytes(op.head_size);
  if (room > room_bytes_) room_ = scratch_arena_.allocate(threads * (room_bytes_ = room));
}

void PagedAttention::begin_step(const Batch& batch) {
  tokens_ = batch.tokens.size();
  table_offsets_ = batch.table_offsets;
  spans_ = 0;
  pieces_.clear();
  for (const Tokens& all : batch.sequences) {
    spans_ = std::max(spans_, ceil_div(all.position + all.count, kSpan));
    for (int done = 0, count; done < all.count; done += count) {
      count = std::min(all.count - done, kPieceTokens - (all.position + done) % kPieceTokens);
      pieces_.push_back({{all.blocks, all.row + done, all.position + done, count},
                         all.count - done - count,
                         false});
    }
  }
  for (const int row : batch.rows) {
    const auto first_row = [](const Piece& piece) { return piece.tokens.row; };
    std::prev(std::ranges::upper_bound(pieces_, row, {}, first_row))->picked = true;
  }
}

void PagedAttention::run(Pool& pool, const Attention& op) {
  const auto [blocks, block_bytes, table] = groups_[op.cache_group];
  const AttentionMemory memory{blocks + op.cache_offset, block_bytes, table_offsets_[table],
                               pages_per_block_,         queries_,    tokens_};
  const int pieces = pieces_.size();
  look_ahead(op);
  // In the order of attention's tasks, so that a thread mostly reads the pages that it wrote.
  pool.run(op.kv_heads * pieces, [&](int task, int) {
    const auto [piece, kv_head] = task_of(op, task);
    kernels_.store(op, memory, pieces_[piece].tokens, kv_head);
  });
  const bool few = pieces * op.kv_heads < kTasksPerThread * pool.threads() && pool.threads() > 1;
  if (few && pieces == tokens_ && spans_ > 1) {
    attend_by_span(pool, op, memory);
  } else {
    attend_whole(pool, op, memory);
  }
}

void PagedAttention::look_ahead(const Attention& op) {
  for (auto& [tokens, later, picked] : pieces_) {
    tokens.beyond = 0;
    for (int t = 0; op.ahead.data && later && t < tokens.count; ++t) {
      const int own = tokens.count - 1 - t;
      tokens.beyond =
          most(tokens.beyond, at_most(*op.ahead.floats(tokens.row + t), own + later) - own);
    }
  }
}

Work PagedAttention::work(const Attention& op) const {
  const auto seen = [&](int position) { return position + 1 - op.first_visible(position); };
  double pairs = 0, positions = 0;
  for (size_t i = 0; i < pieces_.size(); ++i) {
    const auto& [tokens, later, picked] = pieces_[i];
    if (op.only_picked && !picked) continue;
    for (int t = 0; t < tokens.count; ++t) pairs += seen(tokens.position + t);
    if (i + 1 == pieces_.size() || pieces_[i + 1].tokens.blocks != tokens.blocks)
      positions += seen(tokens.position + tokens.count - 1);
  }
  return {positions * op.stored_heads() * op.page_bytes(kernels_.weights) / kPage,
          2 * pairs * op.heads * (op.head_size + op.value_size)};
}

// A prompt's pieces share a head's pages. In decoding, a sequence's heads lie side by side.
PagedAttention::Task PagedAttention::task_of(const Attention& op, int index) const {
  const int pieces = pieces_.size();
  if (pieces == tokens_) return {index / op.kv_heads, index % op.kv_heads};
  return {index % pieces, index / pieces};
}

void PagedAttention::attend_whole(Pool& pool, const Attention& op, const AttentionMemory& memory) {
  pool.run(op.kv_heads * pieces_.size(), [&](int task, int thread) {
    const auto [piece, kv_head] = task_of(op, task);
    const auto& [tokens, later, picked] = pieces_[piece];
    if (op.only_picked && !picked) return;
    float* partials = scratch_ + thread * scratch_floats_;
    kernels_.attend(op, memory, tokens, kv_head, visible_spans(op, tokens), partials,
                    room_ + thread * room_bytes_);
    kernels_.finish(op, tokens, kv_head, partials, 1, 0);
  });
}

void PagedAttention::attend_by_span(Pool& pool, const Attention& op,
                                    const AttentionMemory& memory) {
  visible_.clear();
  for (int piece = 0; piece < std::ssize(pieces_); ++piece) {
    const auto [begin, end] = visible_spans(op, pieces_[piece].tokens);
    for (int span = begin; span < end; ++span) visible_.push_back({piece, span});
  }
  const int each = visible_.size(), tasks = op.kv_heads * each;
  const int64_t floats = op.heads / op.kv_heads * partial_floats(op.value_size);
  partials_.resize(std::max<size_t>(partials_.size(), floats * tasks));
  pool.run(tasks, [&](int task, int thread) {
    const auto [piece, span] = visible_[task % each];
    kernels_.attend(op, memory, pieces_[piece].tokens, task / each, {span, span + 1},
                    &partials_[task * floats], room_ + thread * room_bytes_);
  });
  for (int task = 0; task < tasks;) {  // Too little work to share.
    const Tokens& tokens = pieces_[visible_[task % each].piece].tokens;
    const auto [begin, end] = visible_spans(op, tokens);
    kernels_.finish(op, tokens, task / each, &partials_[task * floats], end - begin, floats);
    task += end - begin;
  }
}

}  // namespace cpu
