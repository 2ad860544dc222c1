#include "lora.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "require.h"

namespace cpu {
namespace {

constexpr int kTaskRows = 8 * kShrunkRows;
// With more rows than this for each adapter, reading it takes little of the time.
constexpr int kWarmedRows = 32;
constexpr int kExpandedRows = 48;  // Their terms for a strip stay in the first-level cache.

}  // namespace

class LoraTerms::Task final : public Addend {
 public:
  Task(const LoraTerms& terms, Range rows) : terms_(terms), rows_(rows) {}

  // Adapters are small, but many, and each is read for only a few rows. So while a task multiplies,
  // it prefetches what the next strip will expand, and its share of the next product's `down`.
  void plan_warming(const Matrix& matrix, Range strips) {
    const LoraTerms& terms = terms_;
    const Expansion& op = terms.expansion_;
    for (int half = 2 * strips.end; half < 2 * least(strips.end + 1, matrix.strips); ++half) {
      const auto [layer, index] = op.halves[half];
      for (const int slot : terms.used_) {
        const LowRank& adapter = op.adapters[slot * op.layers + layer];
        expect(adapter.up + int64_t{index} * adapter.up_stride, adapter.lines * kHalfStep);
      }
    }
    const int64_t share = round_up(ceil_div(terms.next_bytes_, matrix.strips), kLine);
    int64_t begin = share * strips.begin, end = share * strips.end;
    for (const std::span<const char> down : terms.next_downs_) {
      const int64_t size = down.size(), first = std::clamp<int64_t>(begin, 0, size);
      expect(down.data() + first, least(end, size) - first);
      begin -= size, end -= size;
    }
    pace_ = 1.0f * lines_ / (rows_.end - rows_.begin) / matrix.inputs;
  }

  void add(Range rows, int strip, float* sums) override {
    const Expansion& op = terms_.expansion_;
    const int count = rows.end - rows.begin, place = terms_.places_[rows.begin];
    const int slot = op.slots[rows.begin];
    if (place + count <= terms_.ends_[slot] && op.order[place + count - 1] == rows.end - 1) {
      const SlotRows all{slot, {place, place + count}};  // As a prompt's rows are.
      return terms_.kernels_.low_rank->expand(op, &all, 1, strip, rows.begin, sums, true);
    }
    for (int row = rows.begin, end; row < rows.end; sums += (end - row) * kStrip, row = end) {
      if (strip != strip_ || row < ready_.begin || row >= ready_.end) expand(row, strip);
      end = least(rows.end, ready_.end);
      terms_.kernels_.low_rank->add(op, {row, end}, strip, expanded_[row - ready_.begin], sums);
    }
  }

  void warm(int products) override {
    for (int left = products * pace_ + 1; left > 0 && next_ < count_;) {
      auto& [line, lines] = expected_[next_];
      const int count = least(left, lines);
      for (int i = 0; i < count; ++i) __builtin_prefetch(line + i * kLine, 0, 2);
      line += count * kLine, left -= count;
      next_ += !(lines -= count);
    }
  }

 private:
  struct Lines {
    const char* first;
    int count;
  };

  // Rows that share an adapter are seldom neighbours, so more are expanded than a tile has.
  void expand(int first, int strip) {
    ready_ = {first, least(first + kExpandedRows, rows_.end)}, strip_ = strip;
    const Expansion& op = terms_.expansion_;
    SlotRows groups[kExpandedRows];
    int count = 0;
    for (int row = first; row < ready_.end; ++row) {
      const int slot = op.slots[row], place = terms_.places_[row];
      if (!slot || (place > terms_.ends_[slot - 1] && op.order[place - 1] >= first)) continue;
      int end = place + 1;
      while (end < terms_.ends_[slot] && op.order[end] < ready_.end) ++end;
      groups[count++] = {slot, {place, end}};
    }
    terms_.kernels_.low_rank->expand(op, groups, count, strip, first, *expanded_, false);
  }

  void expect(const char* data, int64_t bytes) {
    if (bytes <= 0 || count_ == std::ssize(expected_)) return;
    expected_[count_++] = {data, static_cast<int>(bytes / kLine)};
    lines_ += bytes / kLine;
  }

  const LoraTerms& terms_;
  const Range rows_;
  Range ready_ = {};
  int strip_ = kNone;
  alignas(kLine) float expanded_[kExpandedRows][kStrip];
  Lines expected_[96];
  int count_ = 0, next_ = 0;
  int64_t lines_ = 0;
  float pace_ = 0;
};

int LoraTerms::layer_bytes(const Adapters& adapters) const {
  return round_up(adapters.most_rank(), kPanel) * size_of(kernels_.operand);
}

View LoraTerms::room_for(const Adapters& adapters, char* room) const {
  const int width = round_up(adapters.inputs(), kInputUnit);
  return {room, row_stride(width, kernels_.operand), width, kernels_.operand};
}

void LoraTerms::reserve(const Adapters& adapters, int max_rows, int threads) {
  const int64_t shrunk = max_rows * odd_lines(adapters.layers() * layer_bytes(adapters));
  if (shrunk > shrunk_bytes_) shrunk_ = arena_.allocate(shrunk_bytes_ = shrunk);
  const int64_t room = kShrunkRows * room_for(adapters, nullptr).stride;
  if (room > room_bytes_) rooms_ = arena_.allocate(threads * (room_bytes_ = room));
}

void LoraTerms::group_rows(const View& slots, int rows, int count) {
  slots_.resize(rows), order_.resize(rows), places_.resize(rows);
  ends_.assign(count + 1, 0), used_.clear();
  for (int row = 0; row < rows; ++row) {
    const float slot = *slots.floats(row);
    require(slot >= 0 && slot <= count, "an adapter's slot is out of range");
    ++ends_[slots_[row] = slot];
  }
  for (int slot = 0, first = 0; slot <= count; ++slot) {
    if (slot && ends_[slot]) used_.push_back(slot);
    first += std::exchange(ends_[slot], first);
  }
  for (int row = 0; row < rows; ++row) order_[places_[row] = ends_[slots_[row]]++] = row;
}

void LoraTerms::plan_shrinking(const Adapters& adapters, int threads) {
  tasks_.clear();
  const int layers = adapters.layers();
  const bool few = std::ssize(used_) < threads;
  for (const int slot : used_) {
    for (int layer = 0, each = few ? 1 : layers; layer < layers; layer += each) {
      if (std::ranges::none_of(adapters.of(slot).subspan(layer, each), &LowRank::lines)) continue;
      for (int first = ends_[slot - 1]; first < ends_[slot]; first += kTaskRows)
        tasks_.push_back(
            {slot, {first, least(first + kTaskRows, ends_[slot])}, {layer, layer + each}});
    }
  }
}

bool LoraTerms::shrink(Pool& pool, const Adapters& adapters, const View& x, const View& slots,
                       int rows, const Adapters* next) {
  group_rows(slots, rows, adapters.slots());
  plan_shrinking(adapters, pool.threads());
  if (tasks_.empty()) return false;

  const int bytes = layer_bytes(adapters);
  const View shrunk{shrunk_, odd_lines(adapters.layers() * bytes)};
  expansion_ = {adapters.of(0).data(),
                adapters.layers(),
                adapters.halves(),
                slots_.data(),
                order_.data(),
                shrunk,
                bytes};
  warms_ = rows <= least<int>(kWarmedRows * used_.size(), kBandRows);
  next_downs_.clear(), next_bytes_ = 0;
  for (const int slot : used_) {
    if (!warms_ || !next || slot > next->slots()) break;
    for (const LowRank& adapter : next->of(slot))
      next_bytes_ += next_downs_.emplace_back(next->down_of(adapter)).size();
  }
  pool.run(tasks_.size(), [&](int task, int thread) {
    run_task(adapters, x, tasks_[task], rooms_ + thread * room_bytes_);
  });
  return true;
}

void LoraTerms::run_task(const Adapters& adapters, const View& x, const Shrinking& task,
                         char* room) const {
  const View own = room_for(adapters, room);
  const int size = size_of(own.format), written = round_up(x.width, kPanel);
  for (int first = task.rows.begin; first < task.rows.end; first += kShrunkRows) {
    const int count = least(task.rows.end - first, kShrunkRows);
    for (int r = 0; r < count; ++r) {
      const char* const from = x.row(order_[first + r]);
      if (x.format == own.format) {
        std::memcpy(own.row(r), from, written * size);
      } else {
        kernels_.low_rank->convert(from, x.format, x.width, own.row(r), own.format);
      }
      std::memset(own.row(r) + written * size, 0, (own.width - written) * size);
    }
    for (int next = first + count; next < least(first + 2 * count, task.rows.end); ++next) {
      for (int at = 0; at < x.width * size_of(x.format); at += kLine)
        __builtin_prefetch(x.row(order_[next]) + at, 0, 2);
    }
    for (int layer = task.layers.begin; layer < task.layers.end; ++layer) {
      const LowRank& adapter = adapters.of(task.slot)[layer];
      const View out{expansion_.shrunk.row(first) + layer * expansion_.layer_bytes,
                     expansion_.shrunk.stride};
      kernels_.low_rank->shrink(own, count, adapter.down, least(adapter.down_rank, adapter.up_rank),
                                out);
    }
  }
}

void LoraTerms::multiply(Linear op, Range rows, Range strips, LinearScratch& scratch) const {
  Task task(*this, rows);
  if (warms_) task.plan_warming(op.matrix, strips);
  op.addend = &task;
  kernels_.multiply(op, rows, strips, scratch);
}

void LoraTerms::run(Pool& pool, const Lora& op, int rows) {
  const bool has_terms = shrink(pool, *op.adapters, op.x, op.slots, rows);
  pool.for_each_row(rows, op.out.width, [&](int row) {
    float* const out = op.out.floats(row);
    std::copy_n(op.y.floats(row), round_up(op.out.width, kPanel), out);
    if (!has_terms) return;
    Task task(*this, {row, row + 1});
    for (int strip = 0; strip < op.adapters->strips(); ++strip)
      task.add({row, row + 1}, strip, out + strip * kStrip);
  });
}

}  // namespace cpu
