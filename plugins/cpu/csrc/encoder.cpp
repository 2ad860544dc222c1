#include "encoder.h"

#include <algorithm>

#include "require.h"

namespace cpu {

void Texts::reserve(const EncoderAttention& op, int threads) {
  if (op.room_bytes() > room_bytes_)
    room_ = arena_.allocate(threads * (room_bytes_ = op.room_bytes()));
}

void Texts::begin_step(const Batch& batch) {
  if (!room_) return;
  all_.clear(), picked_.clear();
  rows_.assign(batch.rows.begin(), batch.rows.end());
  std::ranges::sort(rows_);
  for (const Tokens& text : batch.sequences) {
    const int row = text.row, length = text.count;
    require(!text.position, "an encoder's text must come whole in one step");
    const int each = ceil_div(length, ceil_div(length, kMaxQueries));
    for (int begin = 0; begin < length; begin += each) {
      const int end = least(begin + each, length);
      all_.push_back({row, length, {begin, end}});
      const auto first = std::ranges::lower_bound(rows_, row + begin),
                 stop = std::ranges::lower_bound(rows_, row + end);
      if (first != stop) picked_.push_back({row, length, {*first - row, stop[-1] + 1 - row}});
    }
  }
}

void Texts::run(Pool& pool, const EncoderAttention& op) {
  const std::vector<Queries>& own = pieces(op);
  pool.run(own.size() * op.heads, [&](int task, int thread) {
    kernels_.attend_text(op, own[task / op.heads], task % op.heads, room_ + thread * room_bytes_);
  });
}

Work Texts::work(const EncoderAttention& op) const {
  double pairs = 0;
  for (const auto [row, length, positions] : pieces(op)) {
    for (int position = positions.begin; position < positions.end; ++position) {
      const auto [begin, end] = op.seen_by(row, position, length);
      pairs += end - begin;
    }
  }
  return {0, 4 * pairs * op.heads * op.head_size};
}

}  // namespace cpu
