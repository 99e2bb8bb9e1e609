// Reads a few runs of eight elements into a thread's registers, from a tensor of any layout.
#pragma once

#include "kokkos/gpu/matrix_unit.hpp"
#include "kokkos/gpu/operand.hpp"

namespace tw::kokkos {

// The runs of kRows rows, in kAcross places of each.
template <MatrixUnit Unit, class Element, int kRows, int kAcross>
class RunReader {
 public:
  Run<Element> runs[kRows * kAcross];

  [[nodiscard]] TW_INLINE const Run<Element>& at(int r, int a) const {
    return runs[r * kAcross + a];
  }

  // place(r) is in the operand's tile, and the runs of a row lie `stride` chunks apart. Columns
  // count from columns.begin, and read as zeros from columns.end on.
  template <class Place>
  TW_INLINE void read(const Operand& operand, Interval columns, int stride, Place place) {
    const auto column_of = [&](int r, int a) TW_LAMBDA {
      return columns.begin + (place(r).chunk + a * stride) * kChunkColumns;
    };
    if (TW_RARELY(!is_aligned(operand, columns.end))) {
      // One copy of this code serves every run, since the registers rotate under it.
      TW_NO_UNROLL
      for (int i = 0; i < kRows * kAcross; ++i) {
        TW_UNROLL
        for (int j = 1; j < kRows * kAcross; ++j) runs[j - 1] = runs[j];
        runs[kRows * kAcross - 1] = gather(operand, operand.first + place(i / kAcross).row,
                                           {column_of(i / kAcross, i % kAcross), columns.end});
      }
      return;
    }
    const Block& block = operand.block;
    const View& view = operand.tensor;
    const auto is_live = [&](int r)
                             TW_LAMBDA { return block.is_live(operand.first + place(r).row); };
    const Element* rows[kRows];
    if (TW_RARELY(!block.is_strided())) {
      TW_UNROLL
      for (int r = 0; r < kRows; ++r)
        rows[r] =
            is_live(r) ? block.row<const Element>(view, operand.first + place(r).row) : nullptr;
    } else {
      const auto* first = view.at<const Element>(block.batch, block.head,
                                                 block.origin + operand.first + place(0).row);
      TW_UNROLL
      for (int r = 0; r < kRows; ++r)
        rows[r] = first + (place(r).row - place(0).row) * view.row_stride;
    }
    TW_UNROLL
    for (int i = 0; i < kRows * kAcross * kChunksOfARun; ++i) {
      const int r = i / kChunksOfARun / kAcross;
      const int column = column_of(r, i / kChunksOfARun % kAcross) + i % kChunksOfARun * kInAChunk;
      runs[i / kChunksOfARun].chunks[i % kChunksOfARun] =
          Unit::load_global(rows[r] + column, is_live(r) && column < columns.end);
    }
  }

 private:
  static constexpr int kChunksOfARun = sizeof(Element) / 2;
  static constexpr int kInAChunk = sizeof(Chunk) / sizeof(Element);

  TW_INLINE static bool is_aligned(const Operand& operand, int size) {
    const View& view = operand.tensor;
    const auto steps =
        static_cast<unsigned>(view.batch_stride | view.head_stride | view.row_stride);
    return !operand.is_float8 && view.column_stride == 1 && (steps | size) % kInAChunk == 0 &&
           reinterpret_cast<std::uintptr_t>(view.data) % sizeof(Chunk) == 0;
  }

  // Element by element. An fp8 value is exact in either 16-bit type.
  TW_INLINE static Run<Element> gather(const Operand& operand, int row, Interval columns) {
    if (!operand.block.is_live(row)) return {};
    const auto read = [&](auto zero) TW_LAMBDA {
      struct {
        decltype(zero) at[kChunkColumns];
      } elements{};
      const std::int64_t stride = operand.tensor.column_stride;
      const auto* first =
          operand.block.row<const decltype(zero)>(operand.tensor, row) + columns.begin * stride;
      TW_UNROLL
      for (int i = 0; i < kChunkColumns; ++i) {
        if (i < columns.size()) elements.at[i] = first[i * stride];
      }
      return elements;
    };
    if constexpr (kTakesFloat8Cache<Element>) {
      if (operand.is_float8) {
        const auto stored = read(Float8{});
        float widened[kChunkColumns];
        TW_UNROLL
        for (int i = 0; i < kChunkColumns; ++i) widened[i] = widen(stored.at[i]);
        return {Splitting<Unit, Element>::of(widened).at[0]};
      }
    }
    return bit_cast<Run<Element>>(read(Element{}));
  }
};

}  // namespace tw::kokkos
