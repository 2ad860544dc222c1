#include "rows.h"

#include <algorithm>
#include <cmath>

namespace cpu {

void write_angles(const Angles& op, int row, int position) {
  const int count = op.out.width / 2;
  float* const out = op.out.floats(row);
  for (int i = 0; i < count; ++i) {
    const float angle = op.frequencies ? position * op.frequencies[i] : 0;
    float turn = 0;
    for (int axis = 0; axis < op.coordinates.width; ++axis)
      turn += op.coordinates.floats(row)[axis] * op.axial_frequencies[axis * count + i];
    const auto write = [&](auto sum) {
      out[i] = std::cos(sum) * op.scale, out[count + i] = std::sin(sum) * op.scale;
    };
    // The sum of two large angles would lose bits in float32.
    angle&& turn ? write(double{angle} + turn) : write(angle + turn);
  }
}

void concat(const Concat& op, int row) {
  std::copy_n(op.a.floats(row), op.a.width, op.out.floats(row));
  std::copy_n(op.b.floats(row), op.b.width, op.out.floats(row) + op.a.width);
  op.out.clear_padding(row);
}

void pick_group(const PickGroups& op, int row, int first, int tokens) {
  const int width = op.x.width;
  float* const out = op.out.floats(row);
  for (int member = 0; member < op.count; ++member) {
    const float* const x = op.x.floats(least<int64_t>(int64_t{first} + member, tokens - 1));
    if (op.mean && member) {
      for (int i = 0; i < width; ++i) out[i] += x[i];
    } else {
      std::copy_n(x, width, out + member * width);
    }
  }
  for (int i = 0; op.mean && i < width; ++i) out[i] /= op.count;
  op.out.clear_padding(row);
}

}  // namespace cpu
