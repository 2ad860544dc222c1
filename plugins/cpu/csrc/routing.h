// Chooses each row's experts. The lower index wins a tie.
#pragma once

#include "ops.h"

namespace cpu {

// Writes a row of routing weights.
void route(const Kernels& kernels, const Route& op, int row);

// Fills in a row's `op.chosen` choices, best first, but for their places.
void choose(const Experts& op, int row, Choice* choices);

}  // namespace cpu
