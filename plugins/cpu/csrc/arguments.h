// The arguments of each instruction, as `cpu_emit` takes them.
//
// Python builds its structs from the text of these declarations (`cpu_declarations`), so a field is
// written only here. Its type must be one that `instructions.py` knows. `out` always comes first.
#pragma once

#include <tuple>

#include "api.h"

#define ARGUMENTS(Name, ...)                        \
  struct Name {                                     \
    __VA_ARGS__                                     \
    static constexpr char kName[] = #Name;          \
    static constexpr char kFields[] = #__VA_ARGS__; \
  }

namespace cpu::arguments {

using Id = int32_t;    // Of a vector, a matrix or adapters; or kNone.
using Flag = int32_t;  // 0 or 1.

// Some columns of a buffer; `buffer` is kNone for an operand that is absent.
struct Columns {
  int32_t buffer, first, width;
};

// Where a layer keeps its pages.
struct CachePlace {
  int32_t group;   // An index among the `CacheGroup`s that `cpu_start` is given.
  Flag in_bytes;   // Whether keys and values are kept in 8 bits.
  int64_t offset;  // In bytes, within each block of the group.
};

// `ops.h` says what the fields mean. Here are only those that it lacks.
// clang-format off
ARGUMENTS(Embed,
  Columns out;
  Id matrix;
  Flag by_position, partial;
  int32_t offset;
);

ARGUMENTS(Input,
  Columns out;
  int32_t index;
);
ARGUMENTS(Output,
  Columns out;  // It is only read.
  int32_t column;
);

ARGUMENTS(Linear,
  Columns out, x, residual, slots;
  Id matrix, bias, factors, adapters;
  Flag gated;
  Activation activation;
  float amount;
);
ARGUMENTS(ScreenedLinear,
  Columns out, x, slots;
  Id matrix, bounds, bias, adapters;
);
ARGUMENTS(Lora,
  Columns out, y, x, slots;
  Id adapters;
);
ARGUMENTS(HeadLinear,
  Columns out, x;
  Id matrix;
  int32_t heads;
);

ARGUMENTS(Experts,
  Columns out, x, scores, residual, inner, results;
  Id up, down, places;
  int32_t held, chosen;
  Flag normalise;
  Activation activation;
);
ARGUMENTS(Route,
  Columns out, logits;
  Id bias;
  Flag sigmoid, normalise;
  int32_t chosen, groups, chosen_groups, group_top;
  float scale;
);
ARGUMENTS(RoutedExperts,
  Columns out, x, scores, residual, inner, results;
  Id up, down, up_bias, down_bias, places;
  int32_t held, chosen;
  Flag gated, weighs_input;
  Activation activation;
  float amount, limit;
);

ARGUMENTS(Norm,
  Columns out, x, residual;
  Id weight, bias;
  float epsilon;
);
ARGUMENTS(HeadNorm,
  Columns out, x, gate;
  Id weight;
  int32_t head_size;
  float epsilon;
);

ARGUMENTS(Angles,
  Columns out, coordinates;
  Id frequencies, axial_frequencies;
  float scale;
);
ARGUMENTS(Rope,
  Columns out, x, angles;
  int32_t head_size;
);

ARGUMENTS(Attention,
  Columns out, q, k, v, angles, ahead;
  Id q_norm, k_norm, sinks;
  int32_t heads, kv_heads, head_size, window, chunk;
  Flag only_picked;
  float epsilon, scale;
  float soft_cap;  // 0 for none.
  CachePlace cache;
);
// `q` and `out` have the latent's width for each head.
ARGUMENTS(LatentAttention,
  Columns out, q, q_rope, latent, k_rope;
  int32_t heads;
  Flag only_picked;
  float scale;
  CachePlace cache;
);
ARGUMENTS(EncoderAttention,
  Columns out, q, k, v, angles, ranges;
  Id q_norm, k_norm, bias;
  int32_t heads, kv_heads, head_size, radius, reach;
  Flag only_picked, may_round;
  float epsilon, scale;
);

ARGUMENTS(CausalConv,
  Columns out, x;
  Id weights, bias;
  int32_t taps;
  Flag silu;
);
ARGUMENTS(GatedDelta,
  Columns out, q, k, v, a, b;
  Id rates, dt_bias;
  int32_t heads, key_heads, key_size;
);
ARGUMENTS(SsmScan,
  Columns out, x, dt, b, c;
  Id rates, dt_bias, skip;
  int32_t heads, groups, state_size;
  float least_step, most_step;
);

ARGUMENTS(Elementwise,
  Columns out, a, b;
  Activation activation;
  float amount;
  Flag multiply;
);
ARGUMENTS(ScaleColumns,
  Columns out, x;
  Id weight;
);
ARGUMENTS(ScaleByPosition,
  Columns out, x;
  int32_t period, offset;
  float strength;
);
ARGUMENTS(ReplaceRows,
  Columns out, x, replacement, flags;
);
ARGUMENTS(Concat,
  Columns out, a, b;
);
ARGUMENTS(Pick,
  Columns out, x;
);
ARGUMENTS(PickGroups,
  Columns out, x;
  int32_t count;
  Flag mean;
);
ARGUMENTS(Exchange,
  Columns out, x;  // kSend sends `out`.
  Collective kind;
);
// clang-format on

// An instruction's opcode is its index here.
using All =
    std::tuple<Embed, Input, Output, Linear, ScreenedLinear, Lora, HeadLinear, Experts, Route,
               RoutedExperts, Norm, HeadNorm, Angles, Rope, Attention, LatentAttention,
               EncoderAttention, CausalConv, GatedDelta, SsmScan, Elementwise, ScaleColumns,
               ScaleByPosition, ReplaceRows, Concat, Pick, PickGroups, Exchange>;

}  // namespace cpu::arguments

#undef ARGUMENTS
