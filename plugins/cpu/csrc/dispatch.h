// Chooses the kernels for this processor at run time.
#pragma once

#include <string>

#include "ops.h"

namespace cpu {

std::string usable_instruction_sets();
Kernels kernels_for(const std::string& isa, Format weights);

}  // namespace cpu
