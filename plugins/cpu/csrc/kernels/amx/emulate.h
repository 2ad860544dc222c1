// For tests: the AMX instructions on any processor. Where they would fault, these trap.
#pragma once

namespace cpu::ISA::registers {

inline thread_local Shapes shapes;
inline thread_local char contents[8][kUnitRows][kLine];

inline void insist(bool condition) {
  if (!condition) __builtin_trap();
}

inline void configure(const Shapes& given) {
  for (int i = 0; i < 8; ++i) {
    insist(given.rows[i] <= kUnitRows && given.bytes[i] <= kLine &&
           !given.rows[i] == !given.bytes[i]);
  }
  shapes = given;
  std::memset(contents, 0, sizeof(contents));
}

inline void release() { shapes = {}; }

template <int kTo>
void clear() {
  insist(shapes.rows[kTo]);
  std::memset(contents[kTo], 0, kUnitBytes);
}

template <int kTo, bool = false>
void read(const void* from, int64_t stride) {
  clear<kTo>();
  for (int row = 0; row < shapes.rows[kTo]; ++row)
    std::memcpy(contents[kTo][row], static_cast<const char*>(from) + row * stride,
                shapes.bytes[kTo]);
}

template <int kFrom>
void write(void* to, int64_t stride) {
  insist(shapes.rows[kFrom]);
  for (int row = 0; row < shapes.rows[kFrom]; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, contents[kFrom][row], shapes.bytes[kFrom]);
}

template <bool kBytes, int kSums, int kInputs, int kWeights>
void multiply_add() {
  insist(shapes.rows[kSums] && shapes.rows[kSums] == shapes.rows[kInputs] &&
         shapes.bytes[kInputs] == 4 * shapes.rows[kWeights]);
  for (int row = 0; row < shapes.rows[kSums]; ++row) {
    Ints whole{};
    Floats even{}, odd{};
    for (int line = 0; line < shapes.rows[kWeights]; ++line) {
      const auto weights = load<Words>(contents[kWeights][line]);
      const char* inputs = contents[kInputs][row] + 4 * line;
      if constexpr (kBytes) {
        for (int i = 0; i < 4; ++i) whole += bits<Ints>(weights >> 8 * i & 255) * int8_t(inputs[i]);
      } else {
        const auto pair = load<uint32_t>(inputs);
        even += bits<Floats>(weights << 16) * bits<float>(pair << 16);
        odd += bits<Floats>(weights & 0xffff0000) * bits<float>(pair & 0xffff0000);
      }
    }
    char* sums = contents[kSums][row];
    kBytes ? store(sums, load<Ints>(sums) + whole) : store(sums, load(sums) + (even + odd));
  }
}

}  // namespace cpu::ISA::registers
