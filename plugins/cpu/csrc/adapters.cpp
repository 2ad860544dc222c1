#include "adapters.h"

#include <algorithm>
#include <cstring>

#include "pool.h"
#include "require.h"

namespace cpu {
namespace {

constexpr int kMaxSlots = 1 << 12, kMaxRank = 1 << 12, kMaxLayers = 1 << 10, kMaxWidth = 1 << 24;

// Whether all are zeros, of either sign. It has no early exit, so that it is vectorised.
bool are_zeros(const float* values, int count) {
  uint32_t bits = 0;
  for (int i = 0; i < count; ++i) bits |= __builtin_bit_cast(uint32_t, values[i]);
  return !(bits << 1);
}

}  // namespace

Adapters::Adapters(const Kernels& kernels, Arena& arena, int slots, int inputs, bool gated,
                   std::span<const AdaptedLayer> layers)
    : kernels_(&kernels),
      slots_(slots),
      inputs_(inputs),
      unit_(gated ? kHalfStrip : kStrip),
      layers_(layers.begin(), layers.end()) {
  require(slots > 0 && slots <= kMaxSlots, "lora takes from 1 to 4096 slots");
  require(inputs > 0 && inputs <= kMaxWidth && !layers.empty() && layers.size() <= kMaxLayers &&
              (!gated || (layers.size() == 2 && layers[0].outputs == layers[1].outputs)),
          "the adapted layers do not make a product");
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    const auto [outputs, rank] = layers[layer];
    require(outputs > 0 && outputs <= kMaxWidth, "an adapter's shape is out of range");
    require(rank >= 0 && rank <= kMaxRank, "lora takes a rank of at most 4096");
    most_rank_ = most(most_rank_, rank);
    for (int index = 0; index < round_up(outputs, unit_) / kHalfStrip; ++index)
      halves_.push_back({layer, index});
  }
  if (gated) std::ranges::stable_sort(halves_, {}, &HalfStrip::index);

  all_.resize(layers.size());
  for (int slot = 1; slot <= slots; ++slot) {
    for (const auto [outputs, rank] : layers) {
      const int64_t halves = round_up(outputs, unit_) / kHalfStrip;
      all_.push_back(
          {arena.allocate(down_bytes(rank)), arena.allocate(halves * lines_for(rank) * kHalfStep)});
    }
  }
}

void Adapters::fill(int layer, int slot, bool is_up, std::span<const float> values) {
  require(layer >= 0 && layer < layers() && slot > 0 && slot <= slots_, "there is no such slot");
  const auto [outputs, most_rank] = layers_[layer];
  const int64_t width = is_up ? outputs : inputs_, rank = std::ssize(values) / width;
  require(rank <= most_rank && rank * width == std::ssize(values), "an adapter has another shape");
  LowRank& adapter = all_[slot * layers() + layer];
  const FloatMode mode;
  if (is_up) {
    fill_up(adapter, values.data(), outputs, rank, round_up(outputs, unit_) / kHalfStrip);
  } else {
    fill_down(adapter, values.data(), rank);
  }
  adapter.lines = lines_for(least(adapter.down_rank, adapter.up_rank));
}

std::span<const char> Adapters::down_of(const LowRank& adapter) const {
  return {adapter.down, size_t(down_bytes(least(adapter.down_rank, adapter.up_rank)))};
}

int64_t Adapters::down_bytes(int rank) const {
  return int64_t{round_up(rank, kRankUnit)} * round_up(inputs_, kInputUnit) *
         size_of(kernels_->weights);
}

void Adapters::fill_down(LowRank& adapter, const float* values, int rank) const {
  while (rank && are_zeros(values + int64_t{rank - 1} * inputs_, inputs_)) --rank;
  std::memset(adapter.down, 0, down_bytes(rank));
  const int64_t stride = down_bytes(kRankUnit) / kRankUnit;
  for (int k = 0; k < rank; ++k, values += inputs_) {
    kernels_->low_rank->convert(reinterpret_cast<const char*>(values), Format::kF32, inputs_,
                                adapter.down + k * stride, kernels_->weights);
  }
  adapter.down_rank = rank;
}

void Adapters::fill_up(LowRank& adapter, const float* values, int outputs, int columns,
                       int halves) const {
  int rank = 0;
  for (int64_t output = 0; output < outputs; ++output) {
    while (!are_zeros(values + output * columns + rank, columns - rank)) ++rank;
  }
  adapter.up_rank = rank, adapter.up_stride = lines_for(rank) * kHalfStep;
  for (int64_t half = 0; half < halves; ++half) {
    const int64_t first = least<int64_t>(half * kHalfStrip, outputs);
    kernels_->low_rank->pack_up(values + first * columns, least<int>(outputs - first, kHalfStrip),
                                columns, rank, adapter.up + half * adapter.up_stride);
  }
}

}  // namespace cpu
