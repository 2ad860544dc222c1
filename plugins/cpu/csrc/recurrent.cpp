#include "recurrent.h"

#include "require.h"

namespace cpu {

void Recurrence::allocate(int slots, int64_t slot_floats) {
  require(slots > 0 && slot_floats < (int64_t{1} << 48) / slots,
          "the number of state slots is out of range");
  if (!slot_floats) return;
  states_ = arena_.array<float>(slots * slot_floats).data();
  slots_ = slots, slot_floats_ = slot_floats;
}

States Recurrence::states_of(int sequence, int64_t offset) const {
  const auto [read, write] = batch_.slots[sequence];
  const auto at = [&](int slot) { return states_ + slot * slot_floats_ + offset; };
  return {batch_.sequences[sequence].position ? at(read) : nullptr, at(write)};
}

void Recurrence::run(Pool& pool, const CausalConv& op) {
  const int width = round_up(op.out.width, kPanel), each = ceil_div(width, kConvColumns);
  const int sequences = batch_.sequences.size();
  // Columns come first, so that threads start with equal shares of sequences of any lengths.
  pool.run(each * sequences, [&](int task, int) {
    const int sequence = task % sequences, first = task / sequences * kConvColumns;
    kernels_.convolve(op, batch_.sequences[sequence], states_of(sequence, op.state_offset),
                      {first, least(first + kConvColumns, width)});
  });
}

void Recurrence::run(Pool& pool, const Scan& op) {
  const int sequences = batch_.sequences.size();
  pool.run(op.heads * sequences, [&](int task, int) {
    const int sequence = task % sequences, head = task / sequences;
    kernels_.scan(op, batch_.sequences[sequence],
                  states_of(sequence, op.state_offset + head * op.head_floats()), head);
  });
}

// Each sequence's state is read once and written once.
Work Recurrence::work(const CausalConv& op) const {
  const double weights = 1.0 * op.taps * op.out.width;
  return {4 * (weights + 2.0 * batch_.sequences.size() * op.state_floats()),
          2 * weights * batch_.tokens.size()};
}

// A value of the state decays, and then has a multiply-add each for the update, for the output and,
// with the delta rule, for what the key recalls.
Work Recurrence::work(const Scan& op) const {
  return {8.0 * batch_.sequences.size() * op.state_floats(),
          (op.is_delta() ? 7.0 : 5.0) * batch_.tokens.size() * op.key_size * op.out.width};
}

}  // namespace cpu
