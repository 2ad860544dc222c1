// Attention in bfloat16, a block of rows at a time. Keys are multiplied where they lie. A register
// of values takes 32 positions, which is two pages, so a span's values are gathered first.
//
// bfloat16 has the range of float32, so scores mostly become weights as they are made, without
// waiting for the largest. Only a row whose weights then sum to an extreme is done again.
#pragma once

#include "kernels/attention.h"
#include "unit.h"

namespace cpu::ISA {

class UnitAttention {
 public:
  static size_t bytes(int head_size) { return sizeof(Room) + 2 * kSpan * head_size; }

  UnitAttention(const Attention& op, const AttentionMemory& memory, const Tokens& tokens,
                int kv_head, char* room)
      : span_(op, memory, tokens, kv_head, room + bytes(op.head_size)),
        room_(*reinterpret_cast<Room*>(room)),
        values_(room + sizeof(Room)),
        floats_(partial_floats(op.value_size)),
        scale_(op.scale * kLog2E) {}

  // Merges the span into each row's partial.
  void run(int span, bool first_span, float* partials) {
    span_.open(span);
    gathered_ = 0;
    for (int half = 0; first_span && half < 2; ++half)
      prefetch_pages(span_.first_page / kPageBatch, half);
    const int count = span_.tokens.count * span_.head.group;
    for (int row = 0; row < count; row += kBlockRows) {
      rows_ = least(kBlockRows, count - row), queries_ = span_.query(row);
      for (int r = 0; r < rows_; ++r)
        visible_[r] = {span_.begin_of(row + r), span_.stop_of(row + r)};
      stops_ = span_.stops_of({row, row + rows_});
      const int begin = visible_[0].begin, end = least(stops_.end, kSpan);
      if (begin >= end) continue;
      // Keys that are left out would have had a weight of zero, so they change no bit.
      keys_ = {begin / kScoreUnit * kScoreUnit, round_up(end, kScoreUnit)};
      unit_.shape(rows_);
      for (int r = 0; r < rows_; ++r) offset(r) = 0;
      weigh<false>();
      if (offset_extremes()) weigh<true>();
      mix();
      for (int r = 0; r < rows_; ++r) {
        store(fresh(r) + span_.width, room_.sums[r]);
        merge(partials + (row + r) * floats_, fresh(r), span_.width, scale_);
      }
    }
  }

 private:
  static constexpr int kPageLines = kPage / 2;
  static constexpr float kExtreme = 0x1p60f;

  struct Room {
    float scores[kBlockRows][kScoreUnit];
    char weights[kSpan / kScoreUnit][kBlockRows][kLine];
    Floats sums[kBlockRows], largest[kBlockRows];
    float fresh[kBlockRows * partial_floats(kMaxHeadSize)];  // This span's partials.
  };

  ALWAYS_INLINE float* fresh(int r) const { return room_.fresh + r * floats_; }
  // The offset subtracted from a row's scores. It takes the largest score's slot in a partial.
  ALWAYS_INLINE float& offset(int r) const { return fresh(r)[span_.width + kPanel]; }

  // Prefetches one half of each page in a batch, a line of each in turn, as `fetch.h` explains.
  ALWAYS_INLINE void prefetch_pages(int batch, int half) const {
    const int first = batch * kPageBatch, end = least(first + kPageBatch, span_.live_pages);
    const int bytes = span_.head.page_bytes / 2;
    for (int at = half * bytes; span_.cold && at < (half + 1) * bytes; at += kLine) {
      for (int p = first; p < end; ++p) __builtin_prefetch(span_.pages[p] + at, 0, 2);
    }
  }

  // A weight of zero would not cancel a stale NaN, so values that no row sees become zeros.
  ALWAYS_INLINE void gather(int key) {
    const PageLayout layout = span_.head.layout;
    prefetch_pages(key / kPage / kPageBatch + 1, key / kScoreUnit % 2);
    const int live = ceil_div(span_.tokens.seen_end() - span_.start, 2);
    for (int p = key / kPage; p < key / kPage + 2; ++p) {
      const int lines = p < span_.first_page ? 0 : live - p * kPageLines;
      const char* from = span_.pages[p] + layout.key_bytes();
      char* to = values_ + 2 * key * span_.width + p % 2 * kPageLines * kLine;
      for (int panel = 0; panel < layout.value_panels; ++panel, to += kUnitBytes) {
        UNROLL
        for (int line = 0; line < kPageLines; ++line, from += kLine) {
          store(to + line * kLine, line < lines ? load(from) : Floats{});
        }
      }
    }
    gathered_ = key + kScoreUnit;
  }

  ALWAYS_INLINE void score(int key) {
    if (key >= gathered_) gather(key);
    const char *left = span_.pages[key / kPage], *right = span_.pages[key / kPage + 1];
    const int bytes = span_.head.query_bytes;
    unit_.clear();
    for (int at = 0; at < bytes; at += kLine)
      unit_.step<false>(queries_ + at, bytes, left + at * kUnitRows, right + at * kUnitRows);
  }

  // Visits each row's scores, 32 keys at a time, while the unit makes those of the next.
  template <class Visit>
  ALWAYS_INLINE void for_each_score(Visit visit) {
    const float squash = span_.op.squash;
    const auto scores = room_.scores;
    score(keys_.begin);
    for (int key = keys_.begin; key < keys_.end; key += kScoreUnit) {
      unit_.write(*scores, kScoreUnit);
      const int next = key + kScoreUnit;
      if (next < keys_.end) score(next);
      if (squash) squash_scores(*scores, rows_ * kScoreUnit, squash);
      if (key < visible_[rows_ - 1].begin || next > stops_.begin) {
        for (int r = 0; r < rows_; ++r)
          hide_scores(scores[r], kScoreUnit, {visible_[r].begin - key, visible_[r].end - key});
      }
      UNROLL_BY(2)
      for (int r = 0; r < rows_; ++r) visit(r, key, load(scores[r]), load(scores[r] + kLanes));
    }
  }

  template <bool kOffset>
  void weigh() {
    Room& room = room_;
    const float scale = scale_;
    for (int r = 0; r < rows_; ++r) room.sums[r] = Floats{};
    for_each_score([&](int r, unsigned key, Floats even, Floats odd) {
      if constexpr (kOffset) even -= offset(r), odd -= offset(r);
      even = exp2<true>(even * scale), odd = exp2<true>(odd * scale);
      room.sums[r] += even + odd;
      Bf16::store_inputs(room.weights[key / kScoreUnit][r], even, odd);
    });
  }

  bool offset_extremes() {
    uint32_t extremes = 0;
    for (int r = 0; r < rows_; ++r) {
      const float sum = sum_of(room_.sums[r]);
      extremes |= uint32_t{!(sum > 1 / kExtreme && sum < kExtreme)} << r;
    }
    if (!extremes) return false;
    for (int r = 0; r < rows_; ++r) room_.largest[r] = splat(kNoScore);
    for_each_score([&](int r, int, Floats even, Floats odd) {
      room_.largest[r] = max(even, max(odd, room_.largest[r]));
    });
    for (int r = 0; r < rows_; ++r) offset(r) = extremes >> r & 1 ? max_of(room_.largest[r]) : 0;
    return true;
  }

  void mix() {
    for (int first = 0; first < span_.width; first += kBlockOutputs) {
      unit_.clear();
      for (int key = keys_.begin; key < keys_.end; key += kScoreUnit) {
        const char* left = values_ + 2 * key * span_.width + first / kPanel * kUnitBytes;
        unit_.step<false>(*room_.weights[key / kScoreUnit], kLine, left, left + kUnitBytes);
      }
      unit_.write(room_.fresh + first, floats_);
    }
  }

  Span<Bf16> span_;
  Room& room_;
  char* const values_;  // For each 32 positions, a register of each panel.
  const int floats_;
  const float scale_;
  Unit<false> unit_;
  int gathered_;  // Values have been gathered for the keys before this one.

  // The current block of rows.
  int rows_;
  const char* queries_;
  Range keys_, stops_, visible_[kBlockRows];
};

}  // namespace cpu::ISA
