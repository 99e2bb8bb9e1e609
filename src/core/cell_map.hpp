// A block mask as kernels read it. The scores are divided into cells of 64 x 64, whatever a
// kernel's tile size, and a cell is empty, full or mixed. The buffer holds:
//
//   cells      a table with each cell's kind, and for a mixed cell the number of its pattern
//   patterns   each distinct mixed cell once: 64 words of 64 bits by row, and the same by key
//   planes     a bit for each cell that is not empty, by row and by column, for the walks
//   long lines the cell rows and columns with over twice the mean work, for the tile schedulers
//
// A mask has few distinct patterns, so they stay in L1. Every size follows from the shapes, so
// building needs no read-back. No index found in the buffer is used unchecked.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/interval.hpp"

namespace tw {

inline constexpr int kCellSide = 64;

// A cell's entry in the table. One that names no pattern, such as kLostCell, gives NaN scores.
inline constexpr int kLostCell = -1;  // It is mixed, but the pool of patterns was full.
inline constexpr int kEmptyCell = 0;
inline constexpr int kFullCell = 1;
inline constexpr int kFirstPattern = 2;

// A line is a row of cells, or a column.
enum Axis : std::uint8_t { kCellRows, kCellColumns };

// The bits of `bits` that lie in a word.
template <class Word>
TW_INLINE Word bits_in(Interval bits) {
  constexpr int kWidth = 8 * sizeof(Word);
  bits = bits.within({0, kWidth});
  return bits.empty() ? 0 : ~Word{0} >> (kWidth - bits.size()) << bits.begin;
}

// The cells that hold some rows or keys, which are not negative.
TW_INLINE Interval cells_of(Interval indices) {
  if (indices.empty()) return {};
  return {indices.begin / kCellSide, ceil_div(indices.end, kCellSide)};
}

// The union of some neighbouring lines of a plane: for a block of rows, the key cells that any of
// them sees, or the other way round. All its functions but word() take and give rows or keys, not
// cells. A default one stands for a call with no block mask, where everything is seen.
class SeenCells {
 public:
  SeenCells() = default;
  TW_INLINE SeenCells(const unsigned* first, int words, int lines)
      : first_(first), words_(words), lines_(lines) {}

  TW_INLINE explicit operator bool() const { return first_ != nullptr; }

  // The same lines of another mask.
  [[nodiscard]] TW_INLINE SeenCells moved(int words) const {
    return {first_ + words, words_, lines_};
  }

  // `indices`, less the empty cells at its start.
  [[nodiscard]] TW_INLINE Interval trim_begin(Interval indices) const {
    if (first_ == nullptr) return indices;
    const Interval cells = cells_in(indices);
    TW_NO_UNROLL
    for (int w = cells.begin / 32; 32 * w < cells.end; ++w) {
      if (const unsigned seen = word(w, cells); seen != 0)
        return {larger(indices.begin, (32 * w + lowest_bit(seen)) * kCellSide), indices.end};
    }
    return {indices.end, indices.end};
  }

  // `indices`, less the empty cells at its end.
  [[nodiscard]] TW_INLINE Interval trim_end(Interval indices) const {
    if (first_ == nullptr) return indices;
    const Interval cells = cells_in(indices);
    TW_NO_UNROLL
    for (int w = ceil_div(cells.end, 32) - 1; w >= cells.begin / 32; --w) {
      if (const unsigned seen = word(w, cells); seen != 0)
        return {indices.begin, smaller(indices.end, (32 * w + highest_bit(seen) + 1) * kCellSide)};
    }
    return {indices.begin, indices.begin};
  }

  [[nodiscard]] TW_INLINE Interval trim(Interval indices) const {
    return trim_begin(trim_end(indices));
  }

  [[nodiscard]] TW_INLINE bool sees(int index) const {
    return !trim_begin({index, index + 1}).empty();
  }

  // How many of the cells that hold `indices` are seen. Each of `parts` threads may count a part.
  [[nodiscard]] TW_INLINE int count(Interval indices, int part = 0, int parts = 1) const {
    const Interval cells = cells_in(indices);
    int total = 0;
    TW_KEEP_LOOP
    for (int w = cells.begin / 32 + part; 32 * w < cells.end; w += parts)
      total += count_bits(word(w, cells));
    return total;
  }

  // A bit for each of cells 32 w to 32 w + 31 that is seen and lies in `cells`.
  [[nodiscard]] TW_INLINE unsigned word(int w, Interval cells) const {
    if (static_cast<unsigned>(w) >= static_cast<unsigned>(words_)) return 0;
    unsigned seen = 0;
    // Up to three loads are in flight at once, which covers a GPU's tile.
    TW_NO_UNROLL
    for (int line = 0; line < lines_; line += 3) {
      TW_UNROLL
      for (int i = line; i < line + 3; ++i) seen |= i < lines_ ? first_[i * words_ + w] : 0;
    }
    return seen & bits_in<unsigned>(cells - 32 * w);
  }

 private:
  [[nodiscard]] TW_INLINE Interval cells_in(Interval indices) const {
    const Interval cells = cells_of(indices).within({0, 32 * words_});
    return cells.empty() ? Interval{} : cells;
  }

  const unsigned* first_ = nullptr;
  int words_ = 0;  // Of each line.
  int lines_ = 0;
};

class CellMap {
 public:
  struct Header {
    int patterns;  // How many were asked for, which may be more than the capacity.
    int seen_cells;
    int long_lines[2];
  };
  struct Pattern {
    std::uint64_t lines[2][kCellSide];  // By Axis. Bit j of row i is bit i of column j.
  };
  // The hash table by which the builder finds equal patterns has two buckets for each.
  static constexpr int kBucketsPerPattern = 2;
  static constexpr int kPatternWords = sizeof(Pattern) / 4 + 3 * kBucketsPerPattern;
  static constexpr double kMostWords = 1 << 30;

  // There is a mask for each of `batch` x `heads`. Either may be 1, and is then broadcast.
  struct Shape {
    int batch, heads, queries, keys;

    // The buffer's size without any pattern.
    [[nodiscard]] double fixed_words() const {
      const std::int64_t down = ceil_div(queries, kCellSide);
      const std::int64_t across = ceil_div(keys, kCellSide);
      const std::int64_t of_mask = down * across + down * ceil_div<std::int64_t>(across, 32) +
                                   across * ceil_div<std::int64_t>(down, 32) + 4 * (down + across);
      return sizeof(Header) / 4.0 + 1.0 * batch * heads * static_cast<double>(of_mask);
    }
  };

  CellMap() = default;

  // The buffer has at most kMostWords, and is aligned to 8 bytes.
  CellMap(Shape shape, int capacity)
      : masks_(shape.batch * shape.heads),
        batch_step_(shape.batch == 1 ? 0 : shape.heads),
        head_step_(shape.heads == 1 ? 0 : 1),
        capacity_(capacity),
        lines_{ceil_div(shape.queries, kCellSide), ceil_div(shape.keys, kCellSide)} {
    int end = static_cast<int>(sizeof(Header) / 4) + capacity * kPatternWords;
    const auto take = [&](int words_of_mask) {
      end += masks_ * words_of_mask;
      return end - masks_ * words_of_mask;
    };
    for (const Axis axis : {kCellRows, kCellColumns})
      planes_[axis] = take(lines_[axis] * line_words(axis));
    cells_ = take(lines_[0] * lines_[1]);
    for (const Axis axis : {kCellRows, kCellColumns}) line_facts_[axis] = take(4 * lines_[axis]);
  }

  // The cells of a boolean mask. It has no patterns: kernels read that mask in the mixed cells.
  static CellMap summary(Shape shape) {
    CellMap map(shape, 0);
    map.is_summary_ = true;
    return map;
  }

  void place_at(void* buffer) { words_ = static_cast<int*>(buffer); }

  TW_INLINE explicit operator bool() const { return masks_ != 0; }
  [[nodiscard]] TW_INLINE bool is_summary() const { return is_summary_; }
  [[nodiscard]] TW_INLINE bool has_patterns() const { return masks_ != 0 && !is_summary_; }
  [[nodiscard]] TW_INLINE int masks() const { return masks_; }
  [[nodiscard]] TW_INLINE int capacity() const { return capacity_; }
  [[nodiscard]] TW_INLINE int lines(Axis axis) const { return lines_[axis]; }  // Of one mask.
  [[nodiscard]] TW_INLINE bool differs_by_batch() const { return batch_step_ != 0; }
  [[nodiscard]] TW_INLINE bool differs_by_head() const { return head_step_ != 0; }

  [[nodiscard]] TW_INLINE int mask_of(int batch, int head) const {
    return batch * batch_step_ + head * head_step_;
  }
  // The inverse, with 0 for a broadcast axis.
  [[nodiscard]] TW_INLINE int batch_of(int mask) const {
    return differs_by_batch() ? mask / batch_step_ : 0;
  }
  [[nodiscard]] TW_INLINE int head_of(int mask) const {
    return differs_by_batch() ? mask % batch_step_ : mask;
  }

  // What a block of rows sees, or with kCellColumns, which rows see a block of keys.
  [[nodiscard]] TW_INLINE SeenCells seen_by(Axis axis, int mask, Interval block) const {
    if (masks_ == 0) return {};
    const Interval lines = cells_of(block).within({0, lines_[axis]});
    return {plane_line(axis, mask, lines.empty() ? 0 : lines.begin), line_words(axis),
            lines.size()};
  }

  // The entry of the cell that holds a score. Beyond the mask, everything is hidden.
  [[nodiscard]] TW_INLINE int cell_at(int mask, int row, int key) const {
    const unsigned down = static_cast<unsigned>(row) / kCellSide;
    const unsigned across = static_cast<unsigned>(key) / kCellSide;
    const bool inside = (down < static_cast<unsigned>(lines_[kCellRows])) &
                        (across < static_cast<unsigned>(lines_[kCellColumns]));
    return inside ? entry(mask, static_cast<int>(down), static_cast<int>(across)) : kEmptyCell;
  }

  [[nodiscard]] TW_INLINE bool has_pattern(int cell) const {
    return static_cast<unsigned>(cell) - kFirstPattern < static_cast<unsigned>(capacity_);
  }
  [[nodiscard]] TW_INLINE bool is_lost(int cell) const {
    return static_cast<unsigned>(cell) >= static_cast<unsigned>(capacity_ + kFirstPattern);
  }

  // Which of a cell's keys a row sees, or with kCellColumns, which of its rows see a key.
  [[nodiscard]] TW_INLINE std::uint64_t bits_of(int cell, Axis axis, int index) const {
    if (has_pattern(cell)) return pattern(cell).lines[axis][index & (kCellSide - 1)];
    return cell == kFullCell ? ~std::uint64_t{0} : 0;
  }

  // ---- The parts of the buffer. Lines are numbered through all the masks. ----

  [[nodiscard]] TW_INLINE Header& header() const { return *reinterpret_cast<Header*>(words_); }
  [[nodiscard]] TW_INLINE Pattern& pattern(int cell) const {
    return reinterpret_cast<Pattern*>(&header() + 1)[cell - kFirstPattern];
  }
  [[nodiscard]] TW_INLINE int buckets() const { return kBucketsPerPattern * capacity_; }
  [[nodiscard]] TW_INLINE std::uint64_t* bucket_hashes() const {
    return pattern(kFirstPattern + capacity_).lines[0];
  }
  [[nodiscard]] TW_INLINE int* bucket_cells() const {
    return reinterpret_cast<int*>(bucket_hashes() + buckets());
  }
  // Building starts from zeros in the header and in these: the buckets and the planes.
  [[nodiscard]] TW_INLINE int zeroed_words() const { return 3 * buckets() + cells_ - planes_[0]; }

  [[nodiscard]] TW_INLINE unsigned* plane_line(Axis axis, int mask, int line) const {
    const int first = planes_[axis] + (mask * lines_[axis] + line) * line_words(axis);
    return reinterpret_cast<unsigned*>(words_) + first;
  }
  [[nodiscard]] TW_INLINE int line_words(Axis axis) const { return ceil_div(lines_[1 - axis], 32); }
  [[nodiscard]] TW_INLINE int& entry(int mask, int down, int across) const {
    return words_[cells_ + (mask * lines_[kCellRows] + down) * lines_[kCellColumns] + across];
  }
  [[nodiscard]] TW_INLINE int* is_long(Axis axis) const { return words_ + line_facts_[axis]; }
  [[nodiscard]] TW_INLINE int* long_lines(Axis axis) const {
    return is_long(axis) + all_lines(axis);
  }
  [[nodiscard]] TW_INLINE Interval* hulls(Axis axis) const {  // The builder's scratch.
    return reinterpret_cast<Interval*>(long_lines(axis) + all_lines(axis));
  }
  [[nodiscard]] TW_INLINE int all_lines(Axis axis) const { return masks_ * lines_[axis]; }

 private:
  int* words_ = nullptr;
  int masks_ = 0;
  int batch_step_ = 0;
  int head_step_ = 0;
  int capacity_ = 0;
  int lines_[2] = {};
  int planes_[2] = {};  // This and the next two are offsets into the words.
  int cells_ = 0;
  int line_facts_[2] = {};
  bool is_summary_ = false;
};

}  // namespace tw
