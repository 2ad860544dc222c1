// The recurrent ops. They go token by token, and a state is stored exactly as it is carried on, so
// no bit depends on where a step ends.
#pragma once

#include "rows.h"

namespace cpu::ISA {

inline void convolve(const CausalConv& given, const Tokens& tokens, States states, Range columns) {
  const CausalConv op = given;  // A copy, or each store would make the compiler reload it.
  alignas(kLine) static constexpr float kZeros[kConvColumns] = {};
  const int count = columns.end - columns.begin, kept = op.taps - 1;
  const int64_t width = round_up(op.out.width, kPanel);
  // The inputs of token t. Before the step's first, they are the state's.
  const auto inputs = [&](int t) -> const float* {
    if (t >= 0) return op.x.floats(tokens.row + t) + columns.begin;
    return states.before ? states.before + (kept + t) * width + columns.begin : kZeros;
  };
  const float* const weights = op.weights + columns.begin;
  const float* const bias = op.bias ? op.bias + columns.begin : kZeros;
  for (int tap = 0; tap <= kept; ++tap) {
    prefetch(reinterpret_cast<const char*>(inputs(tap - kept)), count * sizeof(float));
    prefetch(reinterpret_cast<const char*>(weights + tap * width), count * sizeof(float));
  }

  for (int t = 0; t < tokens.count; ++t) {
    const float* taps[kMaxTaps];
    for (int tap = 0; tap <= kept; ++tap) taps[tap] = inputs(t - kept + tap);
    const float* const upcoming = op.x.floats(tokens.row + t + 1) + columns.begin;
    char* const out = op.out.row(tokens.row + t);
    for (int i = 0; i < count; i += kPanel) {
      __builtin_prefetch(upcoming + i);
      Floats sums[kPanel / kLanes];
      UNROLL
      for (int v = 0; v < kPanel / kLanes; ++v) sums[v] = load(bias + i + v * kLanes);
      for (int tap = 0; tap <= kept; ++tap) {
        UNROLL
        for (int v = 0; v < kPanel / kLanes; ++v) {
          const int at = i + v * kLanes;
          sums[v] = fma(load(weights + tap * width + at), load(taps[tap] + at), sums[v]);
        }
      }
      UNROLL
      for (int v = 0; v < kPanel / kLanes; ++v) {
        store_as(op.out.format, out, columns.begin + i + v * kLanes,
                 op.silu ? times_sigmoid<false>(sums[v], sums[v]) : sums[v]);
      }
    }
  }
  // Oldest first, so that in place no row is overwritten before it has moved.
  for (int i = 0; i < kept; ++i) {
    std::memcpy(states.after + i * width + columns.begin, inputs(tokens.count - kept + i),
                count * sizeof(float));
  }
}

// One head of one sequence. The columns of its state do not depend on each other, so the state lies
// in *strips* of [key_size][kColumns], each of which stays in the first-level cache for a run of
// tokens. A token makes one pass over a strip: it updates it, reads its own output from it and,
// with the delta rule, reads what the next token's key recalls.
template <bool kDelta>
class HeadScan {
 public:
  HeadScan(const Scan& op, int head)
      : op_(op), head_(head), first_key_(head / (op.heads / op.key_heads) * op.key_size) {}

  void run(const Tokens& tokens, States states) {
    if (!states.before) std::memset(states.after, 0, op_.head_floats() * sizeof(float));
    const float* state = states.before ? states.before : states.after;
    for (int done = 0; done < tokens.count; done += kRun, state = states.after) {
      const int row = tokens.row + done, count = least(tokens.count - done, kRun);
      for (int t = 0; t < count; ++t) gates_[t] = gates_of(row + t);
      for (int column = 0; column < op_.value_size; column += kColumns) {
        const int64_t at = int64_t{column} * op_.key_size;
        run_strip({row, row + count}, column, state + at, states.after + at);
      }
    }
    for (int t = 0; head_ == 0 && t < tokens.count; ++t) op_.out.clear_padding(tokens.row + t);
  }

 private:
  static constexpr int kColumns = least(kStateColumns, 4 * kLanes), kVectors = kColumns / kLanes;
  static constexpr int kRun = 64;

  // A token's scalars. Its q and k are used as they lie, and their norms scale the results.
  struct Gates {
    float decay, write;
    float q_scale = 1, k_scale = 1;
  };

  ALWAYS_INLINE float inverse_norm(const View& view, int row) const {
    const float* x = view.floats(row) + first_key_;
    const int size = op_.key_size;
    const auto own = [=](int i) { return lane_numbers() < size - i ? load(x + i) : Floats{}; };
    return 1 / __builtin_sqrtf(sum_row(size, [=](int i) { return own(i) * own(i); }) + 1e-6f);
  }

  Gates gates_of(int row) const {
    const float dt = op_.dt.floats(row)[head_] + op_.dt_bias[head_];
    float step = dt > 20 ? dt : __builtin_log1pf(__builtin_expf(dt));
    if constexpr (kDelta) {
      return {__builtin_expf(op_.rates[head_] * step),
              1 / (1 + __builtin_expf(-op_.beta.floats(row)[head_])),
              inverse_norm(op_.q, row) / __builtin_sqrtf(op_.key_size), inverse_norm(op_.k, row)};
    }
    step = least(most(step, op_.least_step), op_.most_step);  // NaN passes both.
    return {__builtin_expf(op_.rates[head_] * step), step};
  }

  void run_strip(Range rows, int column, const float* from, float* const to) const {
    const int size = op_.key_size, first = head_ * op_.value_size + column;
    // The columns beyond the head's are another's, and perhaps another thread's.
    const int bytes = least(op_.value_size - column, kColumns) * sizeof(float);
    const auto copy = [=](void* target, const void* source) {
      bytes == sizeof(Floats[kVectors]) ? std::memcpy(target, source, sizeof(Floats[kVectors]))
                                        : std::memcpy(target, source, bytes);
    };
    const auto keys = [&](int row) { return op_.k.floats(row) + first_key_; };

    Floats recalled[kVectors] = {};  // k S, for the coming token.
    if constexpr (kDelta) {
      const float* const k = keys(rows.begin);
      for (int64_t i = 0; i < size; ++i) {
        UNROLL
        for (int v = 0; v < kVectors; ++v)
          recalled[v] = fma(load(from + i * kColumns + v * kLanes), splat(k[i]), recalled[v]);
      }
    }

    for (int row = rows.begin; row < rows.end; ++row, from = to) {
      const Gates gates = gates_[row - rows.begin];
      float values[kColumns] = {};
      copy(values, op_.v.floats(row) + first);
      prefetch(reinterpret_cast<const char*>(op_.v.floats(row + 1) + first), bytes);
      Floats written[kVectors], read[kVectors];
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats value = load(values + v * kLanes);
        if constexpr (kDelta) value -= recalled[v] * (gates.decay * gates.k_scale);
        written[v] = value * (gates.write * gates.k_scale);
        read[v] = recalled[v] = Floats{};
      }

      const float *const q = op_.q.floats(row) + first_key_, *const k = keys(row);
      const float* const next_k = keys(least(row + 1, rows.end - 1));
      const Floats decay = splat(gates.decay);
      // The next strip follows this one, and is asked for just once.
      const float* const upcoming = row == rows.begin ? from + size * kColumns : from;
      for (int64_t i = 0; i < size; ++i) {
        prefetch(reinterpret_cast<const char*>(upcoming + i * kColumns), sizeof(Floats[kVectors]));
        const Floats own_k = splat(k[i]), own_q = splat(q[i]), next = splat(next_k[i]);
        UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int64_t at = i * kColumns + v * kLanes;
          const Floats state = fma(own_k, written[v], load(from + at) * decay);
          store(to + at, state);
          read[v] = fma_in_place(state, own_q, read[v]);
          if constexpr (kDelta) recalled[v] = fma_in_place(state, next, recalled[v]);
        }
      }

      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const own = values + v * kLanes;
        store(own,
              kDelta ? read[v] * gates.q_scale : fma(load(own), splat(op_.skip[head_]), read[v]));
      }
      copy(op_.out.floats(row) + first, values);
    }
  }

  const Scan& op_;
  const int head_, first_key_;
  Gates gates_[kRun];
};

inline void scan(const Scan& op, const Tokens& tokens, States states, int head) {
  if (op.is_delta()) return HeadScan<true>(op, head).run(tokens, states);
  HeadScan<false>(op, head).run(tokens, states);
}

}  // namespace cpu::ISA
