// Ops on one row that take so little of a step that they need no kernel for each instruction set.
#pragma once

#include "ops.h"

namespace cpu {

void write_angles(const Angles& op, int row, int position);
void concat(const Concat& op, int row);
// The group starts at row `first`. Any member beyond the step's `tokens` repeats the last.
void pick_group(const PickGroups& op, int row, int first, int tokens);

}  // namespace cpu
