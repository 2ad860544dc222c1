// Paged attention. The rows of a tile are the (token, query head) pairs that share a KV head.
#pragma once

#include "functions.h"
#include "span.h"

namespace cpu::ISA {

// Scores are taken two pages at a time, which is a whole number of vector pairs.
constexpr int kScoreUnit = 2 * kPage;
// The largest score of a partial that has seen no key. Finite, so that differences are never NaN.
constexpr float kNoScore = -3e38f;

inline void squash_scores(float* scores, int count, float squash) {
  for (int i = 0; i < count; i += kLanes) store(scores + i, tanh(load(scores + i) * squash));
}

// Masks a row's scores outside `visible`.
ALWAYS_INLINE void hide_scores(float* scores, int count, Range visible) {
  if (visible.begin <= 0 && visible.end >= count) return;
  for (int i = visible.begin > 0 ? 0 : most(visible.end, 0) / kLanes * kLanes; i < count;
       i += kLanes) {
    const Ints key = lane_numbers() + i;
    store(scores + i,
          key >= visible.begin && key < visible.end ? load(scores + i) : splat(-kInfinity));
  }
}

ALWAYS_INLINE float largest_score(const float* scores, int count) {
  Floats even = splat(-kInfinity), odd = even;
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = max(load(scores + i), even);
    odd = max(load(scores + i + kLanes), odd);
  }
  return most(max_of(max(even, odd)), kNoScore);
}

// Turns a row's scores into unnormalised softmax weights, and returns their sum in each lane.
template <class Dot>
ALWAYS_INLINE Floats weigh_scores(const float* scores, int count, float scale, float largest,
                                  char* weights) {
  constexpr bool kRough = Dot::kOperand == Format::kBf16;
  Floats sum{};
  UNROLL_BY(2)
  for (int i = 0; i < count; i += 2 * kLanes) {
    const Floats even = exp2<kRough>((load(scores + i) - largest) * scale);
    const Floats odd = exp2<kRough>((load(scores + i + kLanes) - largest) * scale);
    sum += even + odd;
    Dot::store_inputs(weights + i * size_of(Dot::kOperand), even, odd);
  }
  return sum;
}

// `width` is the padded head size. Merging a partial that saw no key changes nothing.
ALWAYS_INLINE void merge(float* into, const float* from, int width, float scale) {
  const float ours = into[width + kPanel], theirs = from[width + kPanel];
  const Floats shrink = exp2(splat(-__builtin_fabsf(ours - theirs) * scale));
  const float *major = ours >= theirs ? into : from, *minor = ours >= theirs ? from : into;
  for (int i = 0; i < width + kLanes; i += kLanes)
    store(into + i, fma(load(minor + i), shrink, load(major + i)));
  into[width + kPanel] = most(ours, theirs);
}

// Takes one span at a time, and each tile of rows through it: scores, weights, then values.
template <class Dot>
class SpanAttention {
 public:
  SpanAttention(const Attention& op, const AttentionMemory& memory, const Tokens& tokens,
                int kv_head, char* room)
      : span_(op, memory, tokens, kv_head, room) {}

  // Merges the span into each row's partial.
  void run(int span, bool first_span, float* partials) {
    span_.open(span);
    if (span_.cold) start_prefetching(first_span);
    const Tiles tiles(span_.tokens.count * span_.head.group);
    for (int t = 0; t < tiles.count; ++t) {
      const Range rows = tiles[t];
      const Range keys{span_.begin_of(rows.begin), least(span_.stops_of(rows).end, kSpan)};
      if (keys.begin >= keys.end) continue;
      if (first_span) prefetch(span_.query(rows.end), kTileRows * span_.head.query_bytes);
      // Keys that are left out would have had a weight of zero, so they change no bit.
      const Range scored{keys.begin / kScoreUnit * kScoreUnit, round_up(keys.end, kScoreUnit)};
      score(rows, scored);
      weigh(rows, scored);
      mix(rows, keys);
      for (int row = rows.begin; row < rows.end; ++row) {
        merge(partials + row * partial_floats(span_.op.value_size), fresh_[row - rows.begin],
              span_.width, span_.op.scale * kLog2E);
      }
      span_.cold = false, prefetcher_ = {};
    }
  }

 private:
  static constexpr int kDepth = depth_of(Dot::kWeights);
  static constexpr int kWeightBytes = kSpan * size_of(Dot::kOperand) + kLine;
  using SpanValues = Values<kPage / kDepth>;

  // The first tile to read a span keeps a batch of pages ahead: through the keys, the values, and
  // the first keys of the next span or else of the next head, which is likely the next task.
  ALWAYS_INLINE void start_prefetching(bool first_span) {
    const int first = span_.first_page, end = least(span_.live_pages, kSpanPages);
    const int key_bytes = span_.head.layout.key_bytes();
    if (first_span) span_.prefetch_first_keys();
    const char** half = halves_;
    for (int p = first + kPageBatch; p < end; ++p) *half++ = span_.pages[p];
    for (int p = first; p < end; ++p) *half++ = span_.pages[p] + key_bytes;
    for (int p = 0; p < kPageBatch; ++p) {
      *half++ = end < span_.live_pages ? span_.pages[end + p]
                                       : span_.pages[first + p] + span_.head.to_next_head;
    }
    *half = nullptr;
    prefetcher_ = {halves_, 0, key_bytes};
  }

  ALWAYS_INLINE void score(Range rows, Range keys) {
    const int pages = keys.end / kPage;
    for (int p = keys.begin / kPage; p < pages; p += kPageBatch) {
      Keys source{span_.pages + p, span_.head.layout.key_lines, prefetcher_};
      const Product product{span_.query(rows.begin), span_.head.query_bytes, scores_[0] + p * kPage,
                            false};
      multiply<Dot, 2>(rows.end - rows.begin, least(pages - p, kPageBatch), product, source);
    }
  }

  // In two passes, so that one row's maximum is not waited for while there are others to take.
  ALWAYS_INLINE void weigh(Range rows, Range keys) {
    const float scale = span_.op.scale * kLog2E;
    const int count = rows.end - rows.begin, width = span_.width;
    const int first = keys.begin, scored = keys.end - first;
    for (int r = 0; r < count; ++r) {
      const Range visible{span_.begin_of(rows.begin + r) - first,
                          span_.stop_of(rows.begin + r) - first};
      if (span_.op.squash) squash_scores(scores_[r] + first, scored, span_.op.squash);
      hide_scores(scores_[r] + first, scored, visible);
      fresh_[r][width + kPanel] = largest_score(scores_[r] + first, scored);
    }
    for (int r = 0; r < count; ++r) {
      const float largest = fresh_[r][width + kPanel];
      char* weights = weights_[r] + first * size_of(Dot::kOperand);
      store(fresh_[r] + width,
            weigh_scores<Dot>(scores_[r] + first, scored, scale, largest, weights));
    }
  }

  ALWAYS_INLINE void mix(Range rows, Range keys) {
    const int first = keys.begin / kPage * kPage, step = span_.cold ? kPageBatch * kPage : kSpan;
    for (int key = first; key < keys.end; key += step) {
      const int lines = ceil_div(least(keys.end - key, step), kDepth);
      SpanValues source{span_.pages + key / kPage, span_.head.layout.key_bytes(), lines,
                        prefetcher_};
      const Product product{weights_[0] + key * size_of(Dot::kOperand), kWeightBytes, fresh_[0],
                            key > first};
      multiply<Dot, 1>(rows.end - rows.begin, span_.head.layout.value_panels, product, source);
    }
  }

  Span<Dot> span_;
  const char* halves_[2 * kSpanPages + kPageBatch + 1];
  PagePrefetcher prefetcher_;
  // For each row of the tile.
  alignas(kLine) float scores_[kTileRows][Keys::kSumStride];
  alignas(kLine) char weights_[kTileRows][kWeightBytes];
  alignas(kLine) float fresh_[kTileRows][SpanValues::kSumStride];  // This span's partial.
};

template <class BySpan>
void attend(const Attention& op, const AttentionMemory& memory, const Tokens& tokens, int kv_head,
            Range spans, float* partials, char* room) {
  const int floats = partial_floats(op.value_size), rows = tokens.count * (op.heads / op.kv_heads);
  for (float* partial = partials; partial < partials + rows * floats; partial += floats) {
    for (int i = 0; i < floats; i += kLanes) store(partial + i, Floats{});
    partial[floats - kPanel] = kNoScore;
  }
  BySpan attention(op, memory, tokens, kv_head, room);
  for (int span = spans.begin; span < spans.end; ++span)
    attention.run(span, span == spans.begin, partials);
}

// Writes a head's values times `scale`. The first head also writes the row's padding.
ALWAYS_INLINE void write_head(const View& out, int row, int head, int size, const float* values,
                              float scale) {
  const int bytes = size_of(out.format);
  char* const to = out.row(row) + head * size * bytes;
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) store_as(out.format, to, i, load(values + i) * scale);
  if (i < size) {  // The next columns are another head's, perhaps another thread's.
    char tail[sizeof(Floats)];
    store_as(out.format, tail, 0, load(values + i) * scale);
    std::memcpy(to + i * bytes, tail, (size - i) * bytes);
  }
  if (head == 0 && out.width % kPanel)
    std::memset(to + out.width * bytes, 0, (kPanel - out.width % kPanel) * bytes);
}

inline void finish_tokens(const Attention& op, const Tokens& tokens, int kv_head, float* partials,
                          int count, int64_t stride) {
  const int size = op.value_size, width = round_up(size, kPanel), group = op.heads / op.kv_heads;
  const View out = op.out;
  for (int t = 0; t < tokens.count; ++t) {
    for (int h = kv_head * group; h < (kv_head + 1) * group;
         ++h, partials += partial_floats(size)) {
      for (int other = 1; other < count; ++other)
        merge(partials, partials + other * stride, width, op.scale * kLog2E);
      float total = sum_of(load(partials + width));
      if (op.sinks) {
        const float above = op.sinks[h] - partials[width + kPanel] * op.scale;
        total += exp2(min(splat(126), splat(above * kLog2E)))[0];
      }
      write_head(out, tokens.row + t, h, size, partials, 1 / total);
    }
  }
}

}  // namespace cpu::ISA
