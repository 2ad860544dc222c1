// Turns an instruction's arguments into an op that is safe to run.
#pragma once

#include <span>
#include <string>

#include "program.h"

namespace cpu {

// Checks the instruction, and appends it to the program. Returns whether it is on the picked rows.
bool emit(Program& program, int opcode, std::span<const char> arguments);

// A line for each enumeration, "enum Name: its members", and then one for each opcode in order,
// "size Name: its fields".
std::string declarations();

}  // namespace cpu
