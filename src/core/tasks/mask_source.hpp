// What a block mask is built from. Every source gives a cell as 64 words, one for each row.
#pragma once

#include <climits>
#include <cstdint>

#include "core/problem.hpp"

namespace tw {

// The first row and key of a cell.
struct CellCorner {
  int batch;
  int head;
  int row;
  int key;
};

struct MaskSource {
  enum Kind : std::uint8_t { kBooleans, kSegments, kIntervals, kBlocks };

  Kind kind = kBooleans;
  Interval rows;  // Those that it describes. Its tensors count from the first.
  int keys = 0;

  View booleans;
  View q_segments, kv_segments;
  View starts, ends;
  View blocks;
  int list_length = 0;  // The intervals of a row, or the blocks of a row of blocks.
  int block_rows = 1;
  int block_keys = 1;
  int partial_blocks = 0;  // The first so many of each list have their contents in `booleans`.

  // A bound on a line of cells that settles most of them at once. For segments it is the range of
  // its ids; for lists, the keys that a row of cells sees.
  [[nodiscard]] TW_INLINE Interval hull(Axis axis, CellCorner at) const {
    Interval hull{INT_MAX, INT_MIN};
    const auto include = [&](int begin, int end) TW_LAMBDA {
      hull = {smaller(hull.begin, begin), larger(hull.end, end)};
    };
    if (kind == kSegments) {
      const Interval tokens = axis == kCellRows ? rows_of(at) : keys_of(at);
      const View& ids = axis == kCellRows ? q_segments : kv_segments;
      for (int token = tokens.begin; token < tokens.end; ++token)
        include(integer(ids, at, token), integer(ids, at, token));
    } else if (kind != kBooleans && axis == kCellRows) {
      for (int list = rows_of(at).begin / block_rows; list * block_rows < rows_of(at).end; ++list) {
        for (int i = 0; i < list_length; ++i) {
          if (const Interval seen = listed(at, list, i); !seen.empty())
            include(seen.begin, seen.end);
        }
      }
    }
    return hull;
  }

  // Whether the hulls show a cell to be empty.
  [[nodiscard]] TW_INLINE bool is_empty(Interval of_rows, Interval of_keys, CellCorner at) const {
    if (kind == kBooleans) return false;
    if (kind != kSegments) return of_rows.within(keys_of(at)).empty();
    const Interval shared = of_rows.within(of_keys);  // Both ends are ids.
    return shared.end < larger(shared.begin, 0);
  }
  // Whether they show a cell that is not empty to be full.
  [[nodiscard]] TW_INLINE bool is_full(Interval of_rows, Interval of_keys, CellCorner at) const {
    return kind == kSegments && of_rows.begin == of_rows.end && of_keys.begin == of_keys.end &&
           keys_of(at).size() == kCellSide;
  }

  // Calls visit(i, word) for the cell's rows in order, until that returns false. Keys beyond the
  // mask are hidden, and rows beyond it repeat its last.
  template <class Visit>
  TW_INLINE void for_each_word(CellCorner at, Visit visit) const {
    const Interval lines = rows_of(at);
    const auto in_mask = bits_in<std::uint64_t>(keys_of(at) - at.key);
    Memo memo;
    for (int first = 0; first < kCellSide; first += kRowsInFlight) {
      const auto row_of = [&](int i)
                              TW_LAMBDA { return smaller(lines.begin + first + i, lines.end - 1); };
      std::uint64_t words[kRowsInFlight];
      if (kind == kBooleans && is_aligned(at)) {
        TW_UNROLL
        for (int i = 0; i < kRowsInFlight; ++i)
          words[i] = pack_line(boolean(at, row_of(i), at.key));
      } else {
        TW_UNROLL
        for (int i = 0; i < kRowsInFlight; ++i) words[i] = word_of(at, row_of(i), memo) & in_mask;
      }
      bool more = true;
      TW_UNROLL
      for (int i = 0; i < kRowsInFlight; ++i) more &= visit(first + i, words[i]);
      if (!more) return;
    }
  }

 private:
  static constexpr int kRowsInFlight = 4;

  // What the previous row found, for a row that has the same segment or the same list.
  struct Memo {
    int id = -1;
    std::uint64_t word = 0;
    Interval partial;  // The entries of the list whose contents must be read.
  };

  [[nodiscard]] TW_INLINE Interval rows_of(CellCorner at) const {
    return rows.within({at.row, at.row + kCellSide}) - rows.begin;
  }
  [[nodiscard]] TW_INLINE Interval keys_of(CellCorner at) const {
    return {at.key, smaller(at.key + kCellSide, keys)};
  }

  TW_INLINE static int integer(const View& view, CellCorner at, int row, int column = 0) {
    return view.at<const int>(at.batch, at.head, row)[column * view.column_stride];
  }
  [[nodiscard]] TW_INLINE const std::uint8_t* boolean(CellCorner at, int row, int column) const {
    return booleans.at<const std::uint8_t>(at.batch, at.head, row) +
           column * booleans.column_stride;
  }

  [[nodiscard]] TW_INLINE Interval listed(CellCorner at, int list, int i) const {
    if (kind == kIntervals)
      return Interval{integer(starts, at, list, i), integer(ends, at, list, i)}.within({0, keys});
    const std::int64_t first = std::int64_t{integer(blocks, at, list, i)} * block_keys;
    if (first < 0 || first >= keys) return {};
    return Interval{0, block_keys} + static_cast<int>(first);
  }

  [[nodiscard]] TW_INLINE std::uint64_t word_of(CellCorner at, int row, Memo& memo) const {
    if (kind == kBooleans) return pack(at, row, at.key, keys_of(at) - at.key);
    const int id = kind == kSegments ? integer(q_segments, at, row) : row / block_rows;
    if (id < 0) return 0;
    if (id != memo.id) memo = kind == kSegments ? match_segment(at, id) : read_list(at, id);
    std::uint64_t word = memo.word;
    for (int i = memo.partial.begin; i < memo.partial.end; ++i) {
      const Interval block = listed(at, id, i);
      word |=
          pack(at, row, i * block_keys + at.key - block.begin, block.within(keys_of(at)) - at.key);
    }
    return word;
  }

  [[nodiscard]] TW_INLINE Memo match_segment(CellCorner at, int id) const {
    Memo memo{id};
    for (int key = at.key; key < keys_of(at).end; ++key)
      memo.word |= std::uint64_t{integer(kv_segments, at, key) == id} << (key - at.key);
    return memo;
  }

  [[nodiscard]] TW_INLINE Memo read_list(CellCorner at, int list) const {
    Memo memo{list, 0, {list_length, 0}};
    for (int i = 0; i < list_length; ++i) {
      const Interval seen = listed(at, list, i).within(keys_of(at));
      if (seen.empty()) continue;
      if (i < partial_blocks) {
        memo.partial = {smaller(memo.partial.begin, i), i + 1};
      } else {
        memo.word |= bits_in<std::uint64_t>(seen - at.key);
      }
    }
    return memo;
  }

  // Some bits of a word whose bit 0 is at a column of `booleans`.
  [[nodiscard]] TW_INLINE std::uint64_t pack(CellCorner at, int row, int column,
                                             Interval bits) const {
    if (bits.size() == kCellSide && booleans.column_stride == 1 &&
        is_aligned(boolean(at, row, column))) {
      return pack_line(boolean(at, row, column));
    }
    std::uint64_t word = 0;
    for (int bit = bits.begin; bit < bits.end; ++bit)
      word |= std::uint64_t{*boolean(at, row, column + bit) != 0} << bit;
    return word;
  }

  TW_INLINE static bool is_aligned(const std::uint8_t* entry) {
    return reinterpret_cast<std::uintptr_t>(entry) % 16 == 0;
  }
  [[nodiscard]] TW_INLINE bool is_aligned(CellCorner at) const {
    return keys_of(at).size() == kCellSide && booleans.column_stride == 1 &&
           booleans.row_stride % 16 == 0 && is_aligned(boolean(at, 0, at.key));
  }

  // 64 aligned booleans. One multiplication gathers the top bits of four bytes.
  TW_INLINE static std::uint64_t pack_line(const std::uint8_t* entries) {
    struct __attribute__((may_alias, aligned(16))) Line {
      unsigned fours[16];
    };
    const Line line = *reinterpret_cast<const Line*>(entries);
    unsigned halves[2] = {};
    TW_UNROLL
    for (int i = 0; i < 16; ++i) {
      const unsigned nonzero =
          (((line.fours[i] & 0x7F7F7F7FU) + 0x7F7F7F7FU) | line.fours[i]) & 0x80808080U;
      halves[i / 8] |= nonzero * 0x00204081U >> 28 << (i % 8 * 4);
    }
    return std::uint64_t{halves[1]} << 32 | halves[0];
  }
};

}  // namespace tw
