// Reads a thread's few runs of eight elements from a tensor of any layout, into its registers or
// into the scratch.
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
    const Element* rows[kRows];
    locate(rows, operand, place);
    TW_UNROLL
    for (int i = 0; i < kRows * kAcross * kChunksOfARun; ++i) {
      const int r = i / kChunksOfARun / kAcross;
      const int column = column_of(r, i / kChunksOfARun % kAcross) + i % kChunksOfARun * kInAChunk;
      runs[i / kChunksOfARun].chunks[i % kChunksOfARun] =
          Unit::load_global(rows[r] + column, is_live(operand, place(r)) && column < columns.end);
    }
  }

  // Sends the same bytes to the scratch instead, as chunks of a row that lie `stride` apart, so
  // that neighbouring threads read neighbouring chunks. The nth of row r goes to target(r, n), and
  // has arrived after Unit::wait_for_copies.
  template <class Place, class Target>
  TW_INLINE static void copy(const Operand& operand, Interval columns, int stride, Place place,
                             Target target) {
    constexpr int kOfRow = kAcross * kChunksOfARun;
    const auto column_of = [&](int i) TW_LAMBDA {
      return columns.begin + (place(i / kOfRow).chunk + i % kOfRow * stride) * kInAChunk;
    };
    if (TW_RARELY(!is_aligned(operand, columns.end))) {
      TW_NO_UNROLL
      for (int i = 0; i < kRows * kOfRow; ++i) {
        const int row = operand.first + place(i / kOfRow).row;
        Unit::store(target(i / kOfRow, i % kOfRow),
                    gather(operand, row, {column_of(i), columns.end}).chunks[0]);
      }
      return;
    }
    const Element* rows[kRows];
    locate(rows, operand, place);
    TW_UNROLL
    for (int i = 0; i < kRows * kOfRow; ++i) {
      Unit::copy_async(target(i / kOfRow, i % kOfRow), rows[i / kOfRow] + column_of(i),
                       is_live(operand, place(i / kOfRow)) && column_of(i) < columns.end);
    }
  }

  TW_INLINE static bool is_aligned(const Operand& operand, int size) {
    const View& view = operand.tensor;
    const auto steps =
        static_cast<unsigned>(view.batch_stride | view.head_stride | view.row_stride);
    return !operand.is_float8 && view.column_stride == 1 && (steps | size) % kInAChunk == 0 &&
           reinterpret_cast<std::uintptr_t>(view.data) % sizeof(Chunk) == 0;
  }

 private:
  static constexpr int kChunksOfARun = sizeof(Element) / 2;
  static constexpr int kInAChunk = sizeof(Chunk) / sizeof(Element);

  TW_INLINE static bool is_live(const Operand& operand, ChunkPlace at) {
    return operand.block.is_live(operand.first + at.row);
  }

  template <class Place>
  TW_INLINE static void locate(const Element** rows, const Operand& operand, Place place) {
    const Block& block = operand.block;
    const View& view = operand.tensor;
    if (TW_RARELY(!block.is_strided())) {
      TW_UNROLL
      for (int r = 0; r < kRows; ++r) {
        rows[r] = is_live(operand, place(r))
                      ? block.row<const Element>(view, operand.first + place(r).row)
                      : nullptr;
      }
    } else {
      const auto* first = view.at<const Element>(block.batch, block.head,
                                                 block.origin + operand.first + place(0).row);
      TW_UNROLL
      for (int r = 0; r < kRows; ++r)
        rows[r] = first + (place(r).row - place(0).row) * view.row_stride;
    }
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
