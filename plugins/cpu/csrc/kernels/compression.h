// bfloat16 weights in 12 bits, without loss.
//
// Decoding is bound by the bytes that it reads, and a trained matrix uses few of bfloat16's 256
// exponents. So each *slab* of a strip stores an exponent as four bits above a base, and lists the
// rare weights that lie outside that window. Expanding gives back the very same bits.
//
// A weight keeps its sign and its low 11 bits where they are. That frees bits 11 to 14 in three of
// a step's four lines, and those hold the fourth.
#pragma once

#include "vector.h"

namespace cpu::ISA {

constexpr int kLineWeights = kLine / 2, kStepWeights = kStripPanels * kLineWeights;
constexpr int kCompressedStep = 3 * kLine;

struct Outlier {
  uint16_t index, bits;
};

// Followed by its outliers and then, from the next line on, by its weights.
struct Slab {
  static constexpr uint16_t kPlain = 0xffff;  // So many outliers that nothing is compressed.
  uint16_t base, outliers;

  ALWAYS_INLINE bool plain() const { return outliers == kPlain; }
  ALWAYS_INLINE const Outlier* outlier(int i) const {
    return reinterpret_cast<const Outlier*>(this + 1) + i;
  }
  ALWAYS_INLINE int header_bytes() const {
    return plain() ? kLine : round_up(4 + 4 * outliers, kLine);
  }
  ALWAYS_INLINE const char* weights() const {
    return reinterpret_cast<const char*>(this) + header_bytes();
  }
  ALWAYS_INLINE const char* end(int lines) const {
    return weights() + lines * (plain() ? Matrix::kStep : kCompressedStep);
  }
};

// T holds pairs of weights, or one.
template <class T>
ALWAYS_INLINE T own_weight(T stored) {
  return stored & 0x87ff87ff;
}

template <class T>
ALWAYS_INLINE T fourth_weight(T a, T b, T c) {
  return (a >> 11 & 0x000f000f) | (b >> 7 & 0x00f000f0) | (c >> 3 & 0x07000700) |
         (c << 1 & 0x80008000);
}

// Writes a slab of `lines` steps at `to`, and returns its end. It takes at most a line more.
inline char* compress(const uint16_t* weights, int lines, char* to) {
  const int count = lines * kStepWeights;
  uint16_t largest = 0;
  for (int i = 0; i < count; ++i) largest = most<uint16_t>(largest, weights[i] & 0x7f80);
  const uint16_t base = most(largest - (15 << 7), 0);
  const auto fits = [=](uint16_t w) { return (w & 0x7fff) >= base; };
  uint16_t outliers = 0;
  for (int i = 0; i < count; ++i) outliers += !fits(weights[i]);

  const Slab slab{base, outliers > count / 16 ? Slab::kPlain : outliers};
  std::memset(to, 0, slab.header_bytes());
  store(to, slab);
  char *list = to + sizeof(Slab), *out = to + slab.header_bytes();
  if (slab.plain()) return static_cast<char*>(std::memcpy(out, weights, 2 * count)) + 2 * count;

  for (int at = 0; at < count; at += kStepWeights, out += kCompressedStep) {
    alignas(kLine) uint16_t t[kStepWeights];
    uint16_t misfits = 0;
    for (int i = 0; i < kStepWeights; ++i) {
      t[i] = fits(weights[at + i]) ? weights[at + i] - base : 0;
      misfits += !fits(weights[at + i]);
    }
    for (int i = 0; misfits; ++i) {
      if (fits(weights[at + i])) continue;
      store(list, Outlier{static_cast<uint16_t>(at + i), weights[at + i]});
      list += sizeof(Outlier), --misfits;
    }
    UNROLL
    for (int i = 0; i < kLine; i += sizeof(Words)) {
      const auto line = [&](int index) { return load<Words>(t + index * kLineWeights + i / 2); };
      const Words d = line(3);
      store(out + i, line(0) | (d & 0x000f000f) << 11);
      store(out + kLine + i, line(1) | (d & 0x00f000f0) << 7);
      store(out + 2 * kLine + i, line(2) | (d & 0x07000700) << 3 | (d & 0x80008000) >> 1);
    }
  }
  return out;
}

// Calls `each_step` once a step. A panel's lines go kLines bytes apart, and the panels kPanels.
template <int kLines = Matrix::kStep, int kPanels = kLine, class EachStep>
ALWAYS_INLINE void expand(const Slab& slab, int lines, char* to, EachStep each_step) {
  const char* from = slab.weights();
  const auto place = [=](unsigned weight) {
    return to + weight / kStepWeights * kLines + weight / kLineWeights % kStripPanels * kPanels +
           weight % kLineWeights * 2;
  };
  if (slab.plain()) {
    for (int i = 0; i < lines * kStepWeights; i += kLineWeights)
      std::memcpy(place(i), from + 2 * i, kLine);
    return;
  }
  const Words base = slab.base * 0x10001u + Words{};
  for (char *out = to, *end = to + lines * kLines; out < end;
       out += kLines, from += kCompressedStep) {
    each_step();
    UNROLL
    for (int at = 0; at < kLine; at += sizeof(Words)) {
      const auto a = load<Words>(from + at), b = load<Words>(from + kLine + at),
                 c = load<Words>(from + 2 * kLine + at);
      store(out + at, own_weight(a) + base);
      store(out + kPanels + at, own_weight(b) + base);
      store(out + 2 * kPanels + at, own_weight(c) + base);
      store(out + 3 * kPanels + at, fourth_weight(a, b, c) + base);
    }
  }
  for (int i = 0, count = slab.outliers; i < count; ++i)
    store(place(slab.outlier(i)->index), slab.outlier(i)->bits);
}

// Expands only the pairs of one of the strip's 64 outputs.
inline void expand_output(const Slab& slab, int lines, int output, char* to) {
  const int panel = output / kPanel;
  for (int line = 0; line < lines; ++line) {
    const char* step = slab.weights() + line * (slab.plain() ? Matrix::kStep : kCompressedStep) +
                       4 * (output % kPanel);
    const auto pair = [=](int p) { return load<uint32_t>(step + p * kLine); };
    const uint32_t base = slab.base * 0x10001u;
    store(to + 4 * line, slab.plain()
                             ? pair(panel)
                             : base + (panel < 3 ? own_weight(pair(panel))
                                                 : fourth_weight(pair(0), pair(1), pair(2))));
  }
  for (int i = 0; !slab.plain() && i < slab.outliers; ++i) {
    const auto [index, bits] = *slab.outlier(i);
    if (index % kStepWeights / 2 == output)
      store(to + 4 * (index / kStepWeights) + 2 * (index % 2), bits);
  }
}

}  // namespace cpu::ISA
