// Counts the visible pairs in each part of a block mask, for its density or a picture of it.
#pragma once

#include "core/problem.hpp"

namespace tw {

struct MaskCount {
  CellMap map;
  int queries = 0;
  int keys = 0;
  int part_rows = 1;
  int part_keys = 1;
  View counts;  // int64. A part that meets a lost cell gets -1.

  [[nodiscard]] TW_INLINE int down() const { return ceil_div(queries, part_rows); }
  [[nodiscard]] TW_INLINE int across() const { return ceil_div(keys, part_keys); }
  [[nodiscard]] TW_INLINE std::int64_t tasks() const {
    return std::int64_t{map.masks()} * down() * across();
  }

  [[nodiscard]] TW_INLINE std::int64_t count(int mask, Interval rows, Interval columns) const {
    std::int64_t total = 0;
    for (int row = rows.begin & -kCellSide; row < rows.end; row += kCellSide) {
      const Interval lines = (rows - row).within({0, kCellSide});
      for (int key = columns.begin & -kCellSide; key < columns.end; key += kCellSide) {
        const int cell = map.cell_at(mask, row, key);
        if (map.is_lost(cell)) return -1;
        const auto wanted = bits_in<std::uint64_t>(columns - key);
        if (cell == kFullCell) total += std::int64_t{lines.size()} * count_bits(wanted);
        for (int line = lines.begin; line < lines.end && map.has_pattern(cell); ++line)
          total += count_bits(map.bits_of(cell, kCellRows, line) & wanted);
      }
    }
    return total;
  }
};

TW_INLINE void run_task(const MaskCount& work, std::int64_t task) {
  const auto across = static_cast<int>(task % work.across());
  const auto down = static_cast<int>(task / work.across() % work.down());
  const auto mask = static_cast<int>(task / work.across() / work.down());
  const auto part = [](int nth, int size, int whole)
                        TW_LAMBDA { return (Interval{0, size} + nth * size).within({0, whole}); };
  auto* line = work.counts.at<std::int64_t>(work.map.batch_of(mask), work.map.head_of(mask), down);
  line[across * work.counts.column_stride] = work.count(
      mask, part(down, work.part_rows, work.queries), part(across, work.part_keys, work.keys));
}

}  // namespace tw
