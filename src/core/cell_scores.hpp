// Applies a block mask to a fragment of scores. A thread fetches one word for each of its rows,
// shifts it to its own first key, and selects on constant bits. A transposed fragment does the same
// with a word for each of its keys.
#pragma once

#include "core/cell_map.hpp"
#include "core/fragment.hpp"
#include "core/numbers.hpp"

namespace tw {

// kept(line, 0) and kept(line, 1) give 128 bits for the fragment's row or key at `line`, from its
// first score on. The second is dropped where a fragment is at most 64 wide.
template <class Scores, class Kept>
TW_INLINE void keep_by_bits(Scores& scores, TileCoord at, bool lost, Kept kept) {
  using Real = typename Scores::Real;
  const Real hidden = lost ? kNotANumber<Real> : -kInfinity<Real>;
  const auto select = [&](Real& score, std::uint64_t bits, int offset) TW_LAMBDA {
    score = (bits >> offset % kCellSide & 1) != 0 ? score : hidden;
  };
  if constexpr (requires { Scores::kTransposed; }) {
    TW_UNROLL
    for (int c = 0; c < scores.columns(); ++c) {
      const int key = at.key + Scores::column_offset(c);
      const std::uint64_t bits[]{kept(key, 0), kept(key, 1)};
      for_each_row<Scores>([&](int r) TW_LAMBDA {
        select(scores(r, c), bits[Scores::row_offset(r) / kCellSide], Scores::row_offset(r));
      });
    }
  } else {
    PerRow<Scores, std::uint64_t> bits[2];
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      bits[0][r] = kept(at.row + Scores::row_offset(r), 0);
      bits[1][r] = kept(at.row + Scores::row_offset(r), 1);
    });
    for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
      select(score, bits[Scores::column_offset(c) / kCellSide][r], Scores::column_offset(c));
    });
  }
}

template <class Scores>
inline constexpr Axis kAxisOf = requires { Scores::kTransposed; } ? kCellColumns : kCellRows;

// For a fragment that lies within one cell, whose entry the caller has.
template <class Scores>
TW_INLINE void mask_by_cell(Scores& scores, const CellMap& map, int cell, TileCoord at) {
  constexpr Axis kAxis = kAxisOf<Scores>;
  const int shift = (kAxis == kCellRows ? at.key : at.row) & (kCellSide - 1);
  keep_by_bits(scores, at, map.is_lost(cell),
               [&](int line, int) TW_LAMBDA { return map.bits_of(cell, kAxis, line) >> shift; });
}

// For a fragment at any place, and up to 128 wide. It does nothing unless the call has a block
// mask.
template <class Scores>
TW_INLINE void mask_by_cells(Scores& scores, const CellMap& map, TileCoord at) {
  if (!TW_RARELY(map.has_patterns())) return;
  const int mask = map.mask_of(at.batch, at.head);
  const int last_row = at.row + Scores::row_offset(Scores::kRows - 1);
  const int last_key = at.key + Scores::column_offset(scores.columns() - 1);
  bool full = true;
  bool lost = false;
  TW_NO_UNROLL
  for (int row = at.row & -kCellSide; row <= last_row; row += kCellSide) {
    TW_NO_UNROLL
    for (int key = at.key & -kCellSide; key <= last_key; key += kCellSide) {
      const int cell = map.cell_at(mask, row, key);
      full &= cell == kFullCell;
      lost |= map.is_lost(cell);
    }
  }
  if (full) return;

  constexpr Axis kAxis = kAxisOf<Scores>;
  const int first = kAxis == kCellRows ? at.key : at.row;
  const int shift = first & (kCellSide - 1);
  keep_by_bits(scores, at, lost, [&](int line, int half) TW_LAMBDA {
    const auto bits_in_cell = [&](int nth) TW_LAMBDA {
      const int along = first + nth * kCellSide;
      const int cell =
          kAxis == kCellRows ? map.cell_at(mask, line, along) : map.cell_at(mask, along, line);
      return map.bits_of(cell, kAxis, line);
    };
    return bits_in_cell(half) >> shift | bits_in_cell(half + 1) << 1 << (kCellSide - 1 - shift);
  });
}

}  // namespace tw
