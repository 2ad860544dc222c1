// The span of a head's cache that attention is working on, and what each row sees of it.
#pragma once

#include "pages.h"

namespace cpu::ISA {

constexpr int kSpanPages = kSpan / kPage;
constexpr int kPageBatch = kStripPanels;  // Pages taken at a time.

template <class Dot>
struct Span {
  Span(const Attention& op, const AttentionMemory& memory, const Tokens& tokens, int kv_head,
       char* expanded)
      : op(op),
        tokens(tokens),
        head(op, memory, tokens, kv_head),
        width(round_up(op.value_size, kPanel)),
        expanded(expanded) {}

  ALWAYS_INLINE void open(int span) {
    start = span * kSpan;
    live_pages = ceil_div(tokens.seen_end() - start, kPage);
    first_page = begin_of(0) / kPage;
    const char* const first = head.page(span * kSpanPages + first_page);
    for (int p = 0; p < kSpanPages + kPageBatch; ++p) {
      pages[p] = p > first_page && p < live_pages ? head.page(span * kSpanPages + p) : first;
    }
    // Scattered pages miss the TLB. This way they all do so at once.
    for (int p = first_page; p < least(live_pages, kSpanPages); ++p)
      __builtin_prefetch(pages[p], 0, 2);
    cold = !op.expands();
    if (op.expands()) expand();
  }

  void expand() {
    const int end = least(live_pages, kSpanPages), live = tokens.seen_end() - start;
    const auto place = [&](int p) { return expanded + p * head.layout.bytes(); };
    for (int p = first_page; p < end; ++p) {
      prefetch(pages[p + 2], head.page_bytes);
      if (op.byte_cache) {
        expand_page<Dot::kWeights>(op, pages[p], live - p * kPage, place(p));
      } else {
        std::memcpy(place(p), pages[p], head.page_bytes);
      }
      if (op.latent()) values_from_keys<Dot::kWeights>(head.layout, live - p * kPage, place(p));
    }
    for (int p = 0; p < kSpanPages + kPageBatch; ++p)
      pages[p] = place(p > first_page && p < end ? p : first_page);
  }

  ALWAYS_INLINE const char* query(int row) const { return head.queries + row * head.query_bytes; }
  // Where the keys that a row sees end, counted from the span's start.
  ALWAYS_INLINE int stop_of(int row) const {
    const int token = row / head.group, stop = tokens.position + token + 1;
    if (!op.ahead.data) return stop - start;
    return stop + at_most(*op.ahead.floats(tokens.row + token), tokens.seen_end() - stop) - start;
  }
  // The least and the most of that, for some rows.
  ALWAYS_INLINE Range stops_of(Range rows) const {
    Range stops{stop_of(rows.begin), stop_of(rows.end - 1)};
    for (int row = rows.begin; op.ahead.data && row < rows.end; ++row)
      stops = {least(stops.begin, stop_of(row)), most(stops.end, stop_of(row))};
    return stops;
  }
  ALWAYS_INLINE int begin_of(int row) const {
    if (!op.window && !op.chunk) return 0;
    return most(op.first_visible(tokens.position + row / head.group) - start, 0);
  }

  ALWAYS_INLINE void prefetch_first_keys() const {
    for (int p = first_page; p < least(first_page + kPageBatch, live_pages); ++p)
      prefetch(pages[p], head.layout.key_bytes());
  }

  const Attention& op;
  const Tokens tokens;
  const Head<Dot> head;
  const int width;
  char* const expanded;

  int start, first_page, live_pages;
  bool cold;
  // The span's pages and the next batch. Before the window and past the sequence's end, the first
  // visible page stands in: its scores there are masked, and its values skipped or zeroed.
  const char* pages[kSpanPages + kPageBatch];
};

}  // namespace cpu::ISA
