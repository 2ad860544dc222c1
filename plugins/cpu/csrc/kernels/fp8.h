// Matrices of FP8 numbers, which become floats exactly and meet the activations as they are.
//
// They have the slabs of `coding.h`. Each group is summed on its own, and the groups are then
// scaled and added in order, so a row's bits do not depend on its tile.
#pragma once

#include "linear.h"

namespace cpu::ISA {

using Shorts = int16_t __attribute__((vector_size(sizeof(Words))));

// A code becomes its value over this, which the stored scales make up for.
constexpr float kFp8Factor = 256;

// The bits of an e4m3 number are those of a float16 with a shorter exponent, subnormals included.
// The code is the high byte of each 16 bits.
ALWAYS_INLINE Shorts fp8_to_f16(Shorts codes) { return codes >> 1 & int16_t(0xbf80); }
ALWAYS_INLINE Shorts low_codes(Shorts codes) { return bits<Shorts>(bits<Words>(codes) << 8); }

// A *step* is four inputs of the strip, and a vector of it holds them for kLanes outputs. `decode`
// turns that into kLines vectors for `Dot`, and `place` says which byte is which.
template <Format kOperand>
struct Fp8 {
  using Dot = Widened<Format::kF32>;
  static constexpr int kLines = 4;

  static ALWAYS_INLINE int place(int lane, int k) { return 2 * (k % 2 * kLanes + lane) + k / 2; }
  static ALWAYS_INLINE void decode(Shorts codes, Floats (&lines)[kLines]) {
    struct Pair {
      Halves first, second;
    };
    const auto low = bits<Pair>(fp8_to_f16(low_codes(codes))), high = bits<Pair>(fp8_to_f16(codes));
    lines[0] = from_f16(low.first), lines[1] = from_f16(low.second);
    lines[2] = from_f16(high.first), lines[3] = from_f16(high.second);
  }
};

#ifdef ISA_AVX512_BF16

template <>
struct Fp8<Format::kBf16> {
  using Dot = Bf16;
  static constexpr int kLines = 2;

  static ALWAYS_INLINE int place(int lane, int k) { return 4 * lane + k % 2 * 2 + k / 2; }
  static ALWAYS_INLINE void decode(Shorts codes, Floats (&lines)[kLines]) {
    // A code's bits go to their places in a bfloat16, and a table gives what to add: the exponent's
    // bias for a normal number, and for each of the eight that are not, what normalises it.
    constexpr Shorts kAdded = {0, 0x36f0, 0x3760, 0x3790, 0x37c0, 0x37d0, 0x37e0, 0x37f0, 0x3800};
    using Sizes = uint8_t __attribute__((vector_size(sizeof(Words))));
    const Sizes sizes = bits<Sizes>(codes) & 0x7f;
    const auto entries = bits<Shorts>(sizes < 8 ? sizes : 8 + Sizes{});
    const auto widened = [=](Shorts high, Shorts entry) {
      const auto added = _mm512_permutexvar_epi16(bits<__m512i>(entry), bits<__m512i>(kAdded));
      return bits<Floats>((high >> 4 & int16_t(0x87f0)) + bits<Shorts>(added));
    };
    lines[0] = widened(low_codes(codes), entries), lines[1] = widened(codes, entries >> 8);
  }
};

#elif defined(ISA_NEON_I8MM)

// The high half of each float32 is all of it.
template <>
struct Fp8<Format::kBf16> {
  using Dot = Bf16;
  static constexpr int kLines = 2;

  static ALWAYS_INLINE int place(int lane, int k) { return Fp8<Format::kF32>::place(lane, k); }
  static ALWAYS_INLINE void decode(Shorts codes, Floats (&lines)[kLines]) {
    Floats four[4];
    Fp8<Format::kF32>::decode(codes, four);
    UNROLL
    for (int i = 0; i < kLines; ++i)
      lines[i] = bits<Floats>(
          vtrn2q_u16(bits<uint16x8_t>(four[2 * i]), bits<uint16x8_t>(four[2 * i + 1])));
  }
};

#endif

// From the first code of a slab.
template <class Codes>
ALWAYS_INLINE int fp8_place(int output, int k) {
  return k / 4 * Matrix::kStep + output / kLanes * sizeof(Words) +
         Codes::place(output % kLanes, k % 4);
}

// `decode` takes NaN for a number, so the scale of its group carries it instead.
template <class Codes>
int64_t pack_fp8(const Matrix& matrix, const char* rows, Format, char* slab) {
  const Coding& coding = matrix.coding;
  const GivenRow given(matrix);
  const int total = padded_inputs(coding, matrix.inputs);
  for (int done = 0; done < total; done += kSlabInputs) {
    const int inputs = least(total - done, kSlabInputs), group = group_of(coding, inputs);
    for (int output = 0; output < kStrip; ++output) {
      const char* const row = rows + output * given.bytes;
      char* const codes = slab + header_bytes(coding, inputs) + fp8_place<Codes>(output, 0);
      for (int first = 0; first < inputs; first += group) {
        uint32_t carries = 0;
        for (int k = first; k < first + group; k += 4) {
          const auto four = load<uint32_t>(row + done + k);
          carries |= (four & 0x7f7f7f7f) + 0x01010101;
          UNROLL
          for (int i = 0; i < 4; ++i) codes[k * kStrip + Codes::place(0, i)] = four >> 8 * i;
        }
        const auto scale = load<float>(row + given.scales + (done + first) / coding.group * 4);
        store(slab + 4 * (first / group * kStrip + output),
              carries & 0x80808080 ? __builtin_nanf("") : scale * kFp8Factor);
      }
    }
    slab += slab_bytes(coding, inputs);
  }
  return strip_bytes(matrix);
}

template <class Codes>
void embed_fp8(const Embed& op, int row, int index) {
  const Coding& coding = op.table.coding;
  const int total = padded_inputs(coding, op.table.inputs), output = index % kStrip;
  const char* slab = op.table.strip[index / kStrip];
  for (int done = 0; done < total; done += kSlabInputs) {
    const int inputs = least(total - done, kSlabInputs), group = group_of(coding, inputs);
    const char* const codes = slab + header_bytes(coding, inputs);
    for (int k = 0; k < inputs; k += kLanes) {
      Shorts own{};
      for (int i = 0; i < kLanes; ++i)
        own[i] = load<int8_t>(codes + fp8_place<Codes>(output, k + i)) * 256;
      own = fp8_to_f16(own);
      const auto scale = load<float>(slab + 4 * (k / group * kStrip + output));
      store_as(op.out.format, op.out.row(row), done + k, from_f16(load<Halves>(&own)) * scale);
    }
    slab += slab_bytes(coding, inputs);
  }
}

// As much of a group as is summed at once. Expanded, it fits the first-level cache.
struct Fp8Piece {
  static constexpr int kMostInputs = 128;
  const char *codes, *scales;
  int inputs;
};

class Fp8Pieces {
 public:
  ALWAYS_INLINE Fp8Pieces(const Matrix& matrix, int strip)
      : coding_(matrix.coding),
        end_(matrix.strip[strip]),
        left_(padded_inputs(coding_, matrix.inputs)) {}

  ALWAYS_INLINE bool empty() const { return !left_; }
  ALWAYS_INLINE Fp8Piece take() {
    if (next_.codes == end_ || !next_.codes) {
      const int inputs = least(left_, kSlabInputs);
      group_ = group_of(coding_, inputs);
      next_ = {end_ + header_bytes(coding_, inputs), end_, least(group_, Fp8Piece::kMostInputs)};
      end_ += slab_bytes(coding_, inputs);
    }
    const Fp8Piece piece = next_;
    left_ -= piece.inputs, next_.codes += piece.inputs * kStrip;
    if (piece.inputs == group_) next_.scales += 4 * kStrip;  // Or else the slab is one group.
    return piece;
  }

 private:
  const Coding coding_;
  const char* end_;  // Of the slab.
  int left_, group_ = 0;
  Fp8Piece next_{};
};

// A lone row decodes the weights in registers.
template <class Codes, bool kBypass>
void fp8_row(const Linear& op, const char* inputs, int strip, float* out) {
  using Dot = typename Codes::Dot;
  constexpr int kVectors = kStrip / kLanes;
  const bool braided = kMayBraid && op.fetch == Fetch::kBraided;
  const auto fetch = [=](const char* line) {
    if (braided) return prefetch_braided(line + kStreamAhead + kBraidBytes);
    __builtin_prefetch(line + kStreamAhead, 0, kBypass ? 0 : 2);
  };
  for (int i = 0; i < kStrip; i += kLanes) store(out + i, Floats{});
  for (Fp8Pieces pieces(op.matrix, strip); !pieces.empty();) {
    const Fp8Piece piece = pieces.take();
    for (int at = 0; at < 4 * kStrip; at += kLine) fetch(piece.scales + at);
    Floats sums[kVectors] = {};
    for (const char *step = piece.codes, *end = step + piece.inputs * kStrip; step < end;
         step += Matrix::kStep, inputs += 4 * size_of(Dot::kOperand)) {
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v % kPanelVectors == 0) fetch(step + v * sizeof(Words));
        Floats lines[Codes::kLines];
        Codes::decode(load<Shorts>(step + v * sizeof(Words)), lines);
        UNROLL
        for (int i = 0; i < Codes::kLines; ++i)
          sums[v] = Dot::multiply_add(lines[i], Dot::input(inputs + 4 * i, 0), sums[v]);
      }
    }
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* const own = out + v * kLanes;
      store(own, fma(sums[v], load(piece.scales + v * sizeof(Floats)), load(own)));
    }
  }
}

// Writes the piece as lines of floats, and returns their end.
template <class Codes>
ALWAYS_INLINE char* expand_fp8(const Fp8Piece& piece, char* to, int64_t ahead) {
  for (const char *step = piece.codes, *end = step + piece.inputs * kStrip; step < end;
       step += Matrix::kStep, to += Codes::kLines * Matrix::kStep) {
    UNROLL_BY(4)
    for (int at = 0; at < Matrix::kStep; at += sizeof(Words)) {
      if (ahead && at % kLine == 0) __builtin_prefetch(step + at + ahead, 0, 2);
      Floats lines[Codes::kLines];
      Codes::decode(load<Shorts>(step + at), lines);
      UNROLL
      for (int i = 0; i < Codes::kLines; ++i) store(to + i * Matrix::kStep + at, lines[i]);
    }
  }
  return to;
}

// Several rows share the work of expanding a run of pieces, and take the tiles of `linear.h`.
template <class Codes>
void fp8_rows(const Linear& op, Range rows, int strip, LinearScratch& scratch) {
  using Dot = typename Codes::Dot;
  constexpr int kRoom = kRunLines / Codes::kLines * 4, kMostPieces = kRoom / kSmallestGroup;
  const Tiles tiles(rows.end - rows.begin);
  const int passes = tiles.count * kStripPanels / panels_for(tiles.thin);
  // With few passes the weights stay in the first-level cache, and otherwise the sums do.
  const bool streams = tiles.count < kTilesToWiden;
  const int enough = streams || Codes::kLines == 4 ? Fp8Piece::kMostInputs : kRoom / 2;
  const Epilogue<Dot::kOperand> epilogue(op, strip);
  int done = 0;
  for (Fp8Pieces pieces(op.matrix, strip); !pieces.empty();) {
    Fp8Piece run[kMostPieces];
    int count = 0, size = 0;
    for (char* to = scratch.expanded; size < enough && !pieces.empty(); size += run[count++].inputs)
      to = expand_fp8<Codes>(run[count] = pieces.take(), to, streams * 2 * kStreamAhead);

    // A tile takes a step of prefetching for each line of bfloat16, and each four of float32.
    constexpr bool kByFours = kLanes == 16 && Codes::kLines == 4;
    constexpr int kStepBytes = Matrix::kStep / (kByFours ? 1 : Codes::kLines);
    const char* const next = run[count - 1].codes + run[count - 1].inputs * kStrip;
    Run<Ahead<1, false>, kByFours> lines{nullptr, 0, {next, kStepBytes / passes + 1, false}};
    for (int t = 0; t < tiles.count; ++t) {
      const Range own{rows.begin + tiles[t].begin, rows.begin + tiles[t].end};
      const int tall = own.end - own.begin;
      float* const sums = scratch.sums + tiles[t].begin * kStrip;
      if (pieces.empty()) epilogue.prepare(own);
      for (int p = 0, first = 0; p < count; first += run[p++].inputs) {
        alignas(kLine) float part[kMaxTileRows * kStrip];
        lines.start = scratch.expanded + first / 4 * Codes::kLines * Matrix::kStep;
        lines.lines = run[p].inputs / 4 * Codes::kLines;
        const char* const inputs = op.x.row(own.begin) + (done + first) * size_of(Dot::kOperand);
        multiply<Dot, kStripPanels>(tall, kStripPanels, {inputs, op.x.stride, part, false}, lines);
        for (int at = 0; at < tall * kStrip; at += kStrip) {
          UNROLL_BY(8)
          for (int i = 0; i < kStrip; i += kLanes) {
            const Floats before = done + first ? load(sums + at + i) : Floats{};
            store(sums + at + i, fma(load(part + at + i), load(run[p].scales + 4 * i), before));
          }
        }
      }
      if (pieces.empty()) epilogue.run(own, sums);
    }
    done += size;
  }
}

template <class Codes>
void fp8_linear(const Linear& op, Range rows, int strip, LinearScratch& scratch) {
  if (rows.end - rows.begin > 1) return fp8_rows<Codes>(op, rows, strip, scratch);
  const Epilogue<Codes::Dot::kOperand> epilogue(op, strip);
  epilogue.prepare(rows);
  const auto row = op.fetch == Fetch::kBypass ? fp8_row<Codes, true> : fp8_row<Codes, false>;
  row(op, op.x.row(rows.begin), strip, scratch.sums);
  epilogue.run(rows, scratch.sums);
}

template <Format kOperand>
constexpr MatrixKernels kFp8Kernels{pack_fp8<Fp8<kOperand>>, embed_fp8<Fp8<kOperand>>,
                                    each_strip<fp8_linear<Fp8<kOperand>>>};

}  // namespace cpu::ISA
