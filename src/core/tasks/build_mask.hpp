// Builds a block mask, in a few launches of independent tasks:
//
//   prepare    a word, or a line   zeroes the planes and the hash table, and finds the lines' hulls
//   classify   a cell              sets the planes; a mixed cell claims a pattern by its hash
//   verify     a cell              compares a mixed cell with the pattern that has its hash
//   finish     a line, or a word   lists the long lines, and transposes the patterns
//
// A source may come in strips of rows. The first three steps then run for each.
#pragma once

#include "core/atomics.hpp"
#include "core/tasks/mask_source.hpp"

namespace tw {

struct MaskBuild {
  enum Step : std::uint8_t { kPrepare, kClassify, kVerify, kFinish };

  CellMap map;
  MaskSource source;
  Step step = kPrepare;

  [[nodiscard]] TW_INLINE std::int64_t tasks() const {
    const int lines = map.all_lines(kCellRows) + map.all_lines(kCellColumns);
    const int cells = map.masks() * strip().size() * map.lines(kCellColumns);
    if (step == kPrepare) return 1 + lines + (source.rows.begin == 0 ? map.zeroed_words() : 0);
    if (step == kFinish)
      return strip().end < map.lines(kCellRows) ? 0 : lines + map.capacity() * kCellSide;
    return step == kVerify && map.is_summary() ? 0 : cells;
  }

  TW_INLINE void run(int task) const {
    if (step == kClassify) return classify(cell_of(task));
    if (step == kVerify) return verify(cell_of(task));
    for (const Axis axis : {kCellRows, kCellColumns}) {
      if (task < map.all_lines(axis))
        return step == kPrepare ? find_hull(axis, task) : weigh_line(axis, task);
      task -= map.all_lines(axis);
    }
    step == kPrepare ? zero(task) : transpose(kFirstPattern + task / kCellSide, task % kCellSide);
  }

  TW_INLINE static std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15U + 1;
    return hash ^ hash >> 29;
  }

 private:
  struct Cell {
    int mask;
    int down;
    int across;
  };

  [[nodiscard]] TW_INLINE Interval strip() const { return cells_of(source.rows); }

  [[nodiscard]] TW_INLINE Cell cell_of(int task) const {
    const int line = task / map.lines(kCellColumns);
    return {line / strip().size(), strip().begin + line % strip().size(),
            task % map.lines(kCellColumns)};
  }
  [[nodiscard]] TW_INLINE CellCorner corner_of(Cell cell) const {
    return {map.batch_of(cell.mask), map.head_of(cell.mask), cell.down * kCellSide,
            cell.across * kCellSide};
  }

  TW_INLINE void zero(int word) const {
    if (word > 0) {
      reinterpret_cast<int*>(map.bucket_hashes())[word - 1] = 0;
    } else if (source.rows.begin == 0) {
      map.header() = {};
    }
  }

  TW_INLINE void find_hull(Axis axis, int index) const {
    const int line = index % map.lines(axis);
    if (axis == kCellRows && !strip().contains({line, line + 1})) return;
    map.hulls(axis)[index] = source.hull(axis, corner_of({index / map.lines(axis), line, line}));
  }

  TW_INLINE void classify(Cell cell) const {
    const auto [mask, down, across] = cell;
    const int kind = kind_of(cell);
    map.entry(mask, down, across) = kind;
    if (kind == kEmptyCell) return;
    atomic_or(map.plane_line(kCellRows, mask, down) + across / 32, 1U << across % 32);
    atomic_or(map.plane_line(kCellColumns, mask, across) + down / 32, 1U << down % 32);
    atomic_increment(&map.header().seen_cells);
  }

  // For a mixed cell, this is kFirstPattern plus its bucket.
  [[nodiscard]] TW_INLINE int kind_of(Cell cell) const {
    const CellCorner at = corner_of(cell);
    const Interval of_rows = map.hulls(kCellRows)[cell.mask * map.lines(kCellRows) + cell.down];
    const Interval of_keys =
        map.hulls(kCellColumns)[cell.mask * map.lines(kCellColumns) + cell.across];
    if (source.is_empty(of_rows, of_keys, at)) return kEmptyCell;
    if (source.is_full(of_rows, of_keys, at)) return kFullCell;
    std::uint64_t any = 0;
    std::uint64_t all = ~any;
    std::uint64_t hash = 0;
    source.for_each_word(at, [&](int, std::uint64_t word) TW_LAMBDA {
      any |= word;
      all &= word;
      hash = mix(hash, word);
      return !map.is_summary() || any == 0 || ~all == 0;
    });
    if (any == 0) return kEmptyCell;
    if (~all == 0) return kFullCell;
    return map.is_summary() ? kFirstPattern : claim_bucket(at, hash | 1);
  }

  // Open addressing. The cell that takes a bucket writes the pattern. Once the pool has overflowed,
  // the table may be nearly full, and the search gives up.
  [[nodiscard]] TW_INLINE int claim_bucket(CellCorner at, std::uint64_t hash) const {
    auto bucket = static_cast<int>((hash >> 32) * map.buckets() >> 32);
    for (int probes = 0; probes < map.buckets(); ++probes) {
      std::uint64_t* slot = map.bucket_hashes() + bucket;
      std::uint64_t found = atomic_read(slot);
      if (found == 0) found = atomic_claim(slot, hash);
      if (found == 0) map.bucket_cells()[bucket] = new_pattern(at);
      if (found == 0 || found == hash) return kFirstPattern + bucket;
      if (atomic_read(&map.header().patterns) > map.capacity()) return kLostCell;
      bucket = bucket + 1 == map.buckets() ? 0 : bucket + 1;
    }
    atomic_increment(&map.header().patterns);
    return kLostCell;
  }

  [[nodiscard]] TW_INLINE int new_pattern(CellCorner at) const {
    const int cell = kFirstPattern + atomic_increment(&map.header().patterns);
    if (!map.has_pattern(cell)) return kLostCell;
    source.for_each_word(at, [&](int row, std::uint64_t word) TW_LAMBDA {
      map.pattern(cell).lines[kCellRows][row] = word;
      return true;
    });
    return cell;
  }

  // A cell that only shares its hash with a pattern gets one of its own.
  TW_INLINE void verify(Cell cell) const {
    int& entry = map.entry(cell.mask, cell.down, cell.across);
    if (entry < kFirstPattern) return;
    const int found = map.bucket_cells()[entry - kFirstPattern];
    bool equal = true;
    if (map.has_pattern(found)) {
      source.for_each_word(corner_of(cell), [&](int row, std::uint64_t word) TW_LAMBDA {
        equal &= word == map.pattern(found).lines[kCellRows][row];
        return true;
      });
    }
    entry = equal ? found : new_pattern(corner_of(cell));
  }

  TW_INLINE void weigh_line(Axis axis, int index) const {
    const Interval line = Interval{0, 1} + index % map.lines(axis) * kCellSide;
    const int cells = map.seen_by(axis, index / map.lines(axis), line).count({0, kMaxLength});
    const bool is_long =
        std::int64_t{cells} * map.all_lines(axis) > std::int64_t{2} * map.header().seen_cells;
    map.is_long(axis)[index] = is_long ? 1 : 0;
    if (!is_long) return;
    const unsigned place = atomic_increment(&map.header().long_lines[axis]);
    if (place < static_cast<unsigned>(map.all_lines(axis))) map.long_lines(axis)[place] = index;
  }

  TW_INLINE void transpose(int cell, int key) const {
    if (cell - kFirstPattern >= map.header().patterns) return;
    auto& lines = map.pattern(cell).lines;
    std::uint64_t word = 0;
    for (int row = 0; row < kCellSide; ++row) word |= (lines[kCellRows][row] >> key & 1) << row;
    lines[kCellColumns][key] = word;
  }
};

TW_INLINE void run_task(const MaskBuild& build, std::int64_t task) {
  build.run(static_cast<int>(task));
}

// Calls launch(build) for each step.
template <class Launch>
void for_each_step(MaskBuild build, Launch launch) {
  if (!build.map) return;
  for (const auto step :
       {MaskBuild::kPrepare, MaskBuild::kClassify, MaskBuild::kVerify, MaskBuild::kFinish}) {
    build.step = step;
    if (build.tasks() != 0) launch(build);
  }
}

}  // namespace tw
