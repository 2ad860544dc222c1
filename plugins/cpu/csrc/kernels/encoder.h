// Attention that looks both ways, with no cache.
//
// Texts are mostly short, so what each row costs matters as much as the products. Here a lane of
// the scores is a query, and softmax goes down the keys with no sum across lanes. Spans of keys
// start at fixed positions and are taken in order, so a query's bits do not depend on its task.
#pragma once

#include "attention.h"

namespace cpu::ISA {

template <int kStride, int kStep>
struct Panels {
  static constexpr int kSumStride = kStride, kInputStep = kStep;
  const char* start;
  int64_t line_bytes;  // A line of each panel lies side by side.
  int lines;

  template <int, class Visit>
  ALWAYS_INLINE void for_each_line(int first_panel, Visit visit) const {
    const int64_t step = line_bytes;
    const char* line = start + first_panel * kLine;
    for (const char* end = line + lines * step; line < end; line += step)
      visit([=](int panel) { return line + panel * kLine; });
  }
};

// Queries, keys and values are all in the Dot's format. Positions count from the text's start.
template <class Dot>
class TextAttention {
 public:
  TextAttention(const EncoderAttention& op, const Queries& text, int head, char* room)
      : op_(op),
        text_(text),
        head_(head),
        kv_head_(head / (op.heads / op.kv_heads)),
        width_(round_up(op.head_size, kPanel)),
        row_bytes_(round_up(width_ * kSize, kLine)),
        queries_(room),
        keys_(queries_ + kMaxQueries * row_bytes_),
        values_(keys_ + kTextSpan * row_bytes_),
        mixed_(reinterpret_cast<float*>(values_ + kTextSpan * row_bytes_)) {}

  void run() {
    const int count = text_.positions.end - text_.positions.begin;
    lay_out_queries(count);
    const Range all = seen_by({0, count});
    for (int start = all.begin / kTextSpan * kTextSpan; start < all.end; start += kTextSpan) {
      const Range span = within(all, {start, start + kTextSpan});
      lay_out_keys(span);
      for (int first = 0; first < count; first += kStrip) {
        const Range block{first, least(first + kStrip, count)}, seen = seen_by(block);
        const Range keys = within(seen, span);
        if (seen.begin >= span.end || seen.end <= span.begin) continue;
        const char* const rows = keys_ + (keys.begin - span.begin) * row_bytes_;
        const bool tries = start && !op_.bias && !hides_keys();
        if (!tries || !weigh_as_before(block, keys.end - keys.begin, rows)) {
          score(block, keys.end - keys.begin, rows, scores_[0]);
          for (int query = block.begin; query < block.end; query += kLanes)
            weigh(query, keys, tries);
        }
        mix(block, keys, values_ + (keys.begin - span.begin) * width_ * kSize,
            seen.begin >= span.begin, seen.end <= span.end);
      }
    }
  }

 private:
  static constexpr Format kFormat = Dot::kOperand;
  static constexpr int kSize = size_of(kFormat), kDepth = depth_of(kFormat);
  static constexpr int kKeysAtOnce = 4 * kTileRows;
  static constexpr float kMostAdded = 0x1p40f;
  static constexpr int kRowsAhead = 8;

  ALWAYS_INLINE bool hides_keys() const { return op_.radius < text_.length || op_.ranges.data; }
  // The positions that some queries see, by their places in the task.
  ALWAYS_INLINE Range seen_by(Range queries) const {
    Range seen{begins_[queries.begin], ends_[queries.end - 1]};
    for (int query = queries.begin; op_.ranges.data && query < queries.end; ++query)
      seen = {least(seen.begin, begins_[query]), most(seen.end, ends_[query])};
    return seen;
  }
  // From the start of a line. Keys that are left out would have had a weight of zero.
  static ALWAYS_INLINE Range within(Range keys, Range span) {
    return {most(keys.begin, span.begin) / kDepth * kDepth, least(keys.end, span.end)};
  }

  // How far ahead to prefetch, in floats. The next head is likely the next task, but that of a long
  // text would not stay in the cache, so its next rows are taken instead.
  ALWAYS_INLINE int64_t ahead_in(const View& view) const {
    return text_.length > kMaxQueries ? kRowsAhead * view.stride / 4 : op_.head_size;
  }

  // Writes queries or keys as rows.
  ALWAYS_INLINE void read(const View view, int head, const float* norm, Range positions, char* to) {
    const int size = op_.head_size, bytes = row_bytes_;
    const View angles = op_.angles;
    const int64_t ahead = ahead_in(view);
    for (int row = text_.row + positions.begin, end = text_.row + positions.end; row < end;
         ++row, to += bytes) {
      const float* x = view.floats(row) + head * size;
      prefetch(reinterpret_cast<const char*>(x + ahead), 4 * size);
      x = prepare_head(x, size, norm, op_.epsilon, angles, row, changed_);
      convert(reinterpret_cast<const char*>(x), Format::kF32, size, to, kFormat);
    }
  }

  // As strips. Lanes past the last query hold whatever was there, and give no output.
  void lay_out_queries(int count) {
    const int bytes = row_bytes_;
    for (int query = 0; query < count; query += kLanes) {
      const int first = text_.positions.begin + query;
      read(op_.q, head_, op_.q_norm, {first, least(first + kLanes, text_.positions.end)}, keys_);
      char* to = queries_ + query / kStrip * kStrip * bytes + 4 * (query % kStrip);
      for (const char *from = keys_, *end = from + bytes; from < end; from += sizeof(Floats)) {
        Floats square[kLanes];
        UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * bytes);
        transpose(square);
        UNROLL
        for (int i = 0; i < kLanes; ++i, to += Matrix::kStep) store(to, square[i]);
      }
      store(offsets_ + query, splat(kNoScore));
      store(totals_ + query, Floats{});
    }
    for (int query = 0; query < round_up(count, kLanes); ++query) {
      const int position = text_.positions.begin + least(query, count - 1);
      const Range seen = op_.seen_by(text_.row, position, text_.length);
      begins_[query] = seen.begin, ends_[query] = seen.end;
    }
  }

  // Lanes past a head's end give no output. A row of a buffer has a line to spare for them.
  void lay_out_keys(Range span) {
    read(op_.k, kv_head_, op_.k_norm, span, keys_);
    const View v = op_.v;
    const int size = op_.head_size, column = kv_head_ * size, end = text_.row + span.end;
    const int64_t ahead = ahead_in(v);
    char* to = values_;
    for (int row = text_.row + span.begin; row < end; row += kDepth) {
      const float* const from[] = {v.floats(row) + column,
                                   v.floats(least(row + 1, end - 1)) + column};
      for (int i = 0; i < size; i += kPanel, to += kLine) {
        write_line<kFormat>(to, 0, [&](int slot, int lane) {
          __builtin_prefetch(from[slot] + ahead + i);
          return load(from[slot] + i + lane);
        });
      }
    }
  }

  void score(Range block, int count, const char* rows, float* to) {
    Panels<kStrip, 4> queries{queries_ + block.begin * row_bytes_, Matrix::kStep,
                              ceil_div(op_.head_size, kDepth)};
    const int panels = ceil_div(block.end - block.begin, kPanel);
    for (int key = 0; key < count; key += kTileRows) {
      multiply<Dot, 1>(least(count - key, kTileRows), panels,
                       {rows + key * row_bytes_, row_bytes_, to + key * kStrip, false}, queries);
    }
  }

  // Turns the scores of a vector of queries into lines of unnormalised weights, in place, and adds
  // those to `total`.
  ALWAYS_INLINE Floats exponentiate(float* scores, int count, Floats offset, Floats total) const {
    const Floats scale = splat(op_.scale * kLog2E);
    store(scores + count * kStrip, splat(-kInfinity));
    float* to = scores;
    UNROLL_BY(2)
    for (int key = 0; key < count; key += kDepth, to += kStrip) {
      Floats weights[kDepth];
      for (int i = 0; i < kDepth; ++i) {
        const Floats power = (load(scores + (key + i) * kStrip) - offset) * scale;
        weights[i] = exp2<kDepth == 2>(kLanes == 16 ? power : min(splat(127), power));
      }
      total += kDepth == 2 ? weights[0] + weights[kDepth - 1] : weights[0];
      store(to, kDepth == 2 ? bf16_pairs(weights[0], weights[kDepth - 1]) : weights[0]);
    }
    return total;
  }

  ALWAYS_INLINE void settle(int query, Floats shrink, Floats added) {
    const Floats total = fma(load(totals_ + query), shrink, added);
    store(totals_ + query, total);
    store(shrinks_ + query % kStrip, shrink), store(inverses_ + query % kStrip, 1 / total);
  }

  // An earlier span's largest score serves nearly always. Then weights can be made a few keys at a
  // time, within the first-level cache. Returns false if some query's are too large.
  ALWAYS_INLINE bool weigh_as_before(Range block, int count, const char* rows) {
    const int queries = block.end - block.begin;
    for (int i = 0; i < kStrip; i += kLanes) store(added_ + i, Floats{});
    for (int key = 0; key < count; key += kKeysAtOnce) {
      const int some = least(count - key, kKeysAtOnce);
      float* const scores = scores_[key / kDepth];
      score(block, some, rows + key * row_bytes_, scores);
      for (int i = 0; i < queries; i += kLanes)
        store(added_ + i,
              exponentiate(scores + i, some, load(offsets_ + block.begin + i), load(added_ + i)));
    }
    for (int i = 0; i < queries; i += kLanes) {
      if (lanes_at_least(splat(kMostAdded), load(added_ + i)) != (1u << kLanes) - 1) return false;
    }
    for (int i = 0; i < queries; i += kLanes) settle(block.begin + i, splat(1), load(added_ + i));
    return true;
  }

  // After `weigh_as_before`, the queries that it served keep their offsets, and so their bits.
  ALWAYS_INLINE void weigh(int query, Range keys, bool has_tried) {
    const int count = keys.end - keys.begin;
    float* const scores = scores_[0] + query % kStrip;
    const int behind = text_.positions.begin + query - keys.begin;  // The first key, from lane 0.
    if (op_.bias) add_bias(scores, count, behind);
    if (hides_keys()) hide_distant(scores, query, keys);
    store(scores + count * kStrip, splat(-kInfinity));

    const Floats before = load(offsets_ + query);
    Floats even = before, odd = before;
    for (int key = 0; key < count; key += 2) {
      even = max(load(scores + key * kStrip), even);
      odd = max(load(scores + (key + 1) * kStrip), odd);
    }
    Floats offset = max(even, odd);
    if (has_tried) offset = load(added_ + query % kStrip) <= kMostAdded ? before : offset;
    store(offsets_ + query, offset);
    settle(query, exp2((before - offset) * (op_.scale * kLog2E)),
           exponentiate(scores, count, offset, Floats{}));
  }

  ALWAYS_INLINE void add_bias(float* scores, int count, int behind) const {
    const int columns = EncoderAttention::bias_columns(op_.reach);
    const float* const bias = op_.bias + int64_t{head_} * columns;
    const Floats unscale = splat(1 / op_.scale);
    for (int key = 0; key < count; ++key, scores += kStrip) {
      const int column = least(most(columns / 2 + behind - key, 0), columns - kLanes);
      store(scores, fma(load(bias + column), unscale, load(scores)));
    }
  }

  ALWAYS_INLINE void hide_distant(float* scores, int query, Range keys) const {
    const auto begins = load<Ints>(begins_ + query), ends = load<Ints>(ends_ + query);
    Range shared = keys;  // Those that every lane sees.
    for (int i = query; i < query + kLanes; ++i)
      shared = {most(shared.begin, begins_[i]), least(shared.end, ends_[i])};
    for (int key = keys.begin; key < keys.end; ++key, scores += kStrip) {
      if (key >= shared.begin && key < shared.end) continue;
      store(scores, key >= begins && key < ends ? load(scores) : splat(-kInfinity));
    }
  }

  // Adds the span's values to each query's, and after its last span writes the output.
  ALWAYS_INLINE void mix(Range block, Range keys, const char* from, bool is_first, bool is_last) {
    Panels<kMaxHeadSize + kPanel, Matrix::kStep> values{from, 4 * width_,
                                                        ceil_div(keys.end - keys.begin, kDepth)};
    const View out = op_.out;
    const int width = width_, size = op_.head_size, head = head_;
    const int first_row = text_.row + text_.positions.begin + block.begin;
    const Tiles tiles(block.end - block.begin);
    for (int t = 0; t < tiles.count; ++t) {
      const auto [begin, end] = tiles[t];
      const Product product{reinterpret_cast<char*>(scores_[0] + begin), 4, fresh_[0], false};
      // Heads of 72 and 80 have five panels, and a tile of the fifth alone would wait for its sums.
      constexpr bool kIsWide = panels_for(kTileRows) == kStripPanels;
      if (kIsWide && width == 5 * kPanel && end - begin == kTileRows) {
        tile<Dot, kTileRows, kIsWide ? 3 : 1>(product, values, 0);
        tile<Dot, kTileRows, kIsWide ? 2 : 1>(product, values, 3);
      } else {
        multiply<Dot, 1>(end - begin, width / kPanel, product, values);
      }
      for (int query = begin; query < end; ++query) {
        float *const own = fresh_[query - begin], *const kept =
                                                      mixed_ + (block.begin + query) * width;
        float* const to = is_last ? own : kept;
        const Floats shrink = splat(shrinks_[query]);
        for (int i = 0; !is_first && i < width; i += kLanes)
          store(to + i, fma(load(kept + i), shrink, load(own + i)));
        for (int i = 0; is_first && !is_last && i < width; i += kLanes)
          store(kept + i, load(own + i));
        if (is_last) write_head(out, first_row + query, head, size, own, inverses_[query]);
      }
    }
  }

  const EncoderAttention& op_;
  const Queries text_;
  const int head_, kv_head_, width_, row_bytes_;
  char *const queries_, *const keys_, *const values_;
  float* const mixed_;  // Each query's weighted sum of values, over the spans so far.
  alignas(kLine) float changed_[kMaxHeadSize];
  alignas(kLine) float offsets_[kMaxQueries], totals_[kMaxQueries];
  alignas(kLine) int32_t begins_[kMaxQueries], ends_[kMaxQueries];  // Of what each query sees.
  // For the block of queries, and then for a tile of them.
  alignas(kLine) float scores_[kTextSpan + 1][kStrip], shrinks_[kStrip], inverses_[kStrip],
      added_[kStrip];
  alignas(kLine) float fresh_[kTileRows][kMaxHeadSize + kPanel];
};

inline void attend_text(const EncoderAttention& op, const Queries& text, int head, char* room) {
  if constexpr (Bf16::kOperand == Format::kBf16) {
    if (op.may_round) return TextAttention<Bf16>(op, text, head, room).run();
  }
  TextAttention<Widened<Format::kF32>>(op, text, head, room).run();
}

}  // namespace cpu::ISA
