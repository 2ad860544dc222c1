// What an instruction has to read and multiply, and how fast this machine can do either.
#pragma once

#include "ops.h"
#include "pool.h"

namespace cpu {

struct Work {
  double bytes = 0, operations = 0;  // A multiply-add is two operations.
  int bits = 0;                      // Bits per weight if quantised, or else 0.
};

Work work_of(const Matrix& matrix, int rows);

// Bytes or operations per second on all threads, the best of several tries.
double measure_bandwidth(Pool& pool, const Kernels& kernels);
double measure_multiply_rate(Pool& pool, const Kernels& kernels, int bits);

// In seconds, since some fixed moment.
double now();

}  // namespace cpu
