// AMX, or the *unit*: eight tile registers of 16 lines each, and the matmul that uses them.
//
// A register of weights is 16 lines of a panel, just as `layout.h` has them. A row of sums depends
// on no other row, so again its bits do not depend on how many there are.
#pragma once

#include "kernels/vector.h"

namespace cpu::ISA {

constexpr int kUnitRows = 16, kUnitBytes = kUnitRows * kLine;

struct alignas(kLine) Shapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};

}  // namespace cpu::ISA

#ifdef EMULATE
#include "emulate.h"
#else
namespace cpu::ISA::registers {

// Not gcc's intrinsics, which take no template arguments and hide the memory that they touch.
ALWAYS_INLINE void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
ALWAYS_INLINE void release() { asm volatile("tilerelease"); }
template <int kTo>
ALWAYS_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTo));
}
// `kOnce` is a non-temporal load, which evicts little else from the L1 cache.
template <int kTo, bool kOnce = false>
ALWAYS_INLINE void read(const void* from, int64_t stride) {
  if constexpr (kOnce) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTo) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTo) : "memory");
  }
}
template <int kFrom>
ALWAYS_INLINE void write(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(kFrom) : "memory");
}
// Multiplies bfloat16 values or, with kBytes, signed inputs by unsigned codes.
template <bool kBytes, int kSums, int kInputs, int kWeights>
ALWAYS_INLINE void multiply_add() {
  if constexpr (kBytes) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs),
                 "i"(kWeights));
  }
}

}  // namespace cpu::ISA::registers
#endif

namespace cpu::ISA {

// A *block* is up to 32 rows by two panels. Registers 0 to 3 hold its sums, 4 and 5 the inputs of
// its upper and lower rows, and 6 and 7 its weights.
constexpr int kBlockRows = 2 * kUnitRows, kBlockOutputs = 2 * kPanel;

// Holds the unit for one task, so it assumes nothing of other libraries that run on the thread.
template <bool kBytes>
class Unit {
 public:
  ALWAYS_INLINE ~Unit() { registers::release(); }

  // Configures the tiles for blocks of `rows` rows. A change clears the sums.
  ALWAYS_INLINE void shape(int rows) {
    if (rows == rows_) return;
    rows_ = rows;
    const int upper = least(rows, kUnitRows), lower = rows - upper;
    const int heights[] = {upper, upper, lower, lower, upper, lower, kUnitRows, kUnitRows};
    Shapes shapes;
    for (int i = 0; i < 8; ++i)
      shapes.rows[i] = heights[i], shapes.bytes[i] = heights[i] ? kLine : 0;
    registers::configure(shapes);
  }

  ALWAYS_INLINE void clear() const {
    registers::clear<0>(), registers::clear<1>();
    if (tall()) registers::clear<2>(), registers::clear<3>();
  }

  // Rows of sums are `apart` floats apart.
  ALWAYS_INLINE void read(const float* sums, int64_t apart) const {
    registers::read<0, true>(sums, 4 * apart), registers::read<1, true>(sums + kPanel, 4 * apart);
    if (!tall()) return;
    sums += kUnitRows * apart;
    registers::read<2, true>(sums, 4 * apart), registers::read<3, true>(sums + kPanel, 4 * apart);
  }

  ALWAYS_INLINE void write(float* sums, int64_t apart) const {
    registers::write<0>(sums, 4 * apart), registers::write<1>(sums + kPanel, 4 * apart);
    if (!tall()) return;
    sums += kUnitRows * apart;
    registers::write<2>(sums, 4 * apart), registers::write<3>(sums + kPanel, 4 * apart);
  }

  // Either the inputs or the weights pass through, while the others stay in the nearest cache.
  template <bool kInputsPass>
  ALWAYS_INLINE void step(const char* inputs, int64_t stride, const char* left,
                          const char* right) const {
    registers::read<4, kInputsPass>(inputs, stride);
    registers::read<6, !kInputsPass>(left, kLine);
    registers::multiply_add<kBytes, 0, 4, 6>();
    registers::read<7, !kInputsPass>(right, kLine);
    registers::multiply_add<kBytes, 1, 4, 7>();
    if (!tall()) return;
    registers::read<5, kInputsPass>(inputs + kUnitRows * stride, stride);
    registers::multiply_add<kBytes, 2, 5, 6>();
    registers::multiply_add<kBytes, 3, 5, 7>();
  }

 private:
  ALWAYS_INLINE bool tall() const { return rows_ > kUnitRows; }

  int rows_ = 0;
};

}  // namespace cpu::ISA
