// Writes a thread's part of one row of an accumulator to a tensor of any layout.
#pragma once

#include "core/scores.hpp"
#include "kokkos/algorithm/block.hpp"
#include "kokkos/gpu/matrix_unit.hpp"

namespace tw::kokkos {

// values[c] goes to column columns.begin + Fragment::column_offset(c), if that is before
// columns.end. Each even c is in an even column, and has the next for its neighbour.
template <MatrixUnit Unit, class Element, class Fragment>
TW_INLINE void write_row(const Destination& to, int row, Interval columns, const float* values) {
  const View& view = to.tensor;
  with_type<Element>(to.type, [&](auto zero) TW_LAMBDA {
    using T = decltype(zero);
    using Pair = EntryRun<T, 2>;
    const auto rounded = [](float low, float high) TW_LAMBDA {
      if constexpr (std::is_same_v<T, float>) {
        return Pair{{low, high}};
      } else {
        return bit_cast<Pair>(Unit::template pack<T>(low, high));
      }
    };
    using Bits = std::conditional_t<sizeof(Pair) == 4, std::uint32_t, HalfChunk>;

    T* first = to.rows.row<T>(view, row) + columns.begin * view.column_stride;
    if (TW_RARELY(view.column_stride != 1 || columns.end % 2 != 0 ||
                  reinterpret_cast<std::uintptr_t>(first) % sizeof(Pair) != 0)) {
      // A loop over a copy in local memory, which is far less code than the unrolled one.
      float copy[Fragment::columns()];
      TW_UNROLL
      for (int c = 0; c < Fragment::columns(); ++c) copy[c] = values[c];
      TW_NO_UNROLL
      for (int c = 0; c < Fragment::columns() && Fragment::column_offset(c) < columns.size(); ++c)
        first[Fragment::column_offset(c) * view.column_stride] = rounded(copy[c], 0).entries[0];
      return;
    }
    TW_UNROLL
    for (int c = 0; c < Fragment::columns(); c += 2) {
      if (Fragment::column_offset(c) < columns.size()) {
        *reinterpret_cast<Bits*>(first + Fragment::column_offset(c)) =
            bit_cast<Bits>(rounded(values[c], values[c + 1]));
      }
    }
  });
}

}  // namespace tw::kokkos
