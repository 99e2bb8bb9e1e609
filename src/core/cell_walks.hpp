// What the walks of key_tiles.hpp and the tile schedulers become under a block mask, for kernels
// that own a tile of keys or that are persistent.
#pragma once

#include "core/key_tiles.hpp"

namespace tw {

// A GroupWalk that skips the query tiles whose cells are empty for all of a job's keys. With no
// block mask it skips nothing.
template <int kSize>
class SparseGroupWalk {
 public:
  static_assert(kCellSide % kSize == 0);

  Interval heads;
  Interval rows;

  SparseGroupWalk() = default;
  TW_INLINE SparseGroupWalk(const CellMap& map, int batch, Interval keys, GroupWalk<kSize> dense)
      : heads(dense.heads),
        rows(dense.rows),
        seen_(map.seen_by(kCellColumns, map.mask_of(batch, heads.begin), keys)),
        head_words_(map.differs_by_head() ? map.lines(kCellColumns) * map.line_words(kCellColumns)
                                          : 0),
        count_(dense.count()) {
    if (!map || count_ == 0) return;
    count_ = 0;
    for (int head = heads.begin; head < end_of_masks(); ++head) count_ += count_tiles(head);
    if (head_words_ == 0) count_ *= heads.size();
  }

  [[nodiscard]] TW_INLINE int count() const { return count_; }
  [[nodiscard]] TW_INLINE HeadTile first() const { return last_tile_before(rows.end); }
  [[nodiscard]] TW_INLINE HeadTile after(HeadTile at) const {
    TW_NO_UNROLL
    while (++at.head < heads.end) {
      if (!heads_differ() || visits(at)) return at;
    }
    return last_tile_before(at.first_row);
  }
  [[nodiscard]] TW_INLINE bool contains(HeadTile at) const { return at.first_row >= 0; }

  // For a kernel that steps through the cells itself: whether each head has its own mask, whether
  // one visits a tile, and SeenCells::word for all of them together.
  [[nodiscard]] TW_INLINE bool heads_differ() const { return head_words_ != 0 && heads.size() > 1; }
  [[nodiscard]] TW_INLINE bool visits(HeadTile at) const {
    return seen_of(at.head).sees(at.first_row);
  }
  [[nodiscard]] TW_INLINE unsigned word(int w, Interval cells) const {
    unsigned seen = 0;
    TW_NO_UNROLL
    for (int head = heads.begin; head < end_of_masks(); ++head)
      seen |= seen_of(head).word(w, cells);
    return seen;
  }

  // Of a job's keys, which fill at most two cells, those in a cell that one of its rows sees. The
  // others must be read as zeros.
  [[nodiscard]] TW_INLINE Interval live_keys(const CellMap& map, int batch, Interval keys) const {
    const auto is_dead = [&](int key) TW_LAMBDA {
      bool dead = true;
      for (int head = heads.begin; dead && head < end_of_masks(); ++head)
        dead = map.seen_by(kCellColumns, map.mask_of(batch, head), {key, key + 1}).count(rows) == 0;
      return dead;
    };
    if (!map || keys.size() <= kCellSide) return keys;
    const int middle = keys.begin + kCellSide;
    return {is_dead(keys.begin) ? middle : keys.begin, is_dead(middle) ? middle : keys.end};
  }

 private:
  [[nodiscard]] TW_INLINE int end_of_masks() const {
    return head_words_ == 0 ? heads.begin + 1 : heads.end;
  }
  [[nodiscard]] TW_INLINE SeenCells seen_of(int head) const {
    return seen_.moved((head - heads.begin) * head_words_);
  }

  [[nodiscard]] TW_INLINE int count_tiles(int head) const {
    const SeenCells seen = seen_of(head);
    int count = seen.count(rows) * (kCellSide / kSize);
    if constexpr (kSize < kCellSide) {
      if (seen.sees(rows.begin)) count -= rows.begin % kCellSide / kSize;
      if (seen.sees(rows.end - 1)) count -= (-rows.end & (kCellSide - 1)) / kSize;
    }
    return count;
  }

  // Its first row is negative if there is none.
  [[nodiscard]] TW_INLINE HeadTile last_tile_before(int end) const {
    HeadTile last{heads.begin, -kSize};
    TW_NO_UNROLL
    for (int head = heads.begin; head < end_of_masks(); ++head) {
      const Interval seen = seen_of(head).trim_end({rows.begin, end});
      const int first_row = (seen.end - 1) & -kSize;
      if (!seen.empty() && first_row > last.first_row) last = {head, first_row};
    }
    return last;
  }

  SeenCells seen_;
  int head_words_ = 0;  // From one head's plane to the next. 0 if the heads share a mask.
  int count_ = 0;
};

// The last key tile before the one at `first_key` whose walk visits a query tile, or -1. No tile
// before the one that holds `lowest_key` does. The answer is checked against the plane that the
// walks read, so that even in a corrupt mask no block waits for one that never comes.
template <int kKeyTile>
TW_INLINE int previous_key_tile(const CellMap& map, int mask, int row, int lowest_key,
                                int first_key) {
  const SeenCells keys_seen = map.seen_by(kCellRows, mask, {row, row + 1});
  for (Interval keys{lowest_key & -kKeyTile, first_key};;) {
    keys = keys_seen.trim_end(keys);
    if (keys.empty()) return -1;
    keys.end = (keys.end - 1) & -kKeyTile;
    if (map.seen_by(kCellColumns, mask, Interval{0, kKeyTile} + keys.end).sees(row))
      return keys.end / kKeyTile;
  }
}

// Global tokens give a few tiles many times the work of the rest, and a persistent kernel that met
// one last would wait for it alone. So the tiles that hold a long line of the mask are taken ahead
// of the scheduler's order, which is otherwise kept for the sake of L2, and which then skips them.
template <Axis kAxis, int kTile>
class LongTiles {
 public:
  struct Place {
    int batch;
    int head;
    int first;  // The tile's first row or key.
  };

  LongTiles() = default;  // Has none.

  // Each head has a tile for every kTile rows or keys. If masks differ by head, it has its own.
  TW_INLINE LongTiles(const CellMap& map, int batch, int heads)
      : lines_(clamped(map.header().long_lines[kAxis], 0, map.all_lines(kAxis))),
        heads_sharing_(map.differs_by_head() ? 1 : heads) {
    const std::int64_t size =
        std::int64_t{lines_} * heads_sharing_ * (map.differs_by_batch() ? 1 : batch);
    size_ = size < kMaxLength ? static_cast<unsigned>(size) : 0;
  }

  [[nodiscard]] TW_INLINE unsigned size() const { return size_; }

  // False if another index has this line's tile.
  TW_INLINE bool find(const CellMap& map, unsigned index, Place& place) const {
    const unsigned sharer = index / lines_;
    const auto found = smaller<unsigned>(map.long_lines(kAxis)[index % lines_],  //
                                         map.all_lines(kAxis) - 1);
    const auto mask = static_cast<int>(found / map.lines(kAxis));
    const auto line = static_cast<int>(found % map.lines(kAxis));
    const int first = line - line % kLines;
    place = {map.batch_of(mask) + static_cast<int>(sharer / heads_sharing_),
             map.head_of(mask) + static_cast<int>(sharer % heads_sharing_), first * kCellSide};
    return !any_is_long(map, mask, {first, line});
  }

  [[nodiscard]] TW_INLINE bool contains(const CellMap& map, Place place) const {
    return size_ != 0 && any_is_long(map, map.mask_of(place.batch, place.head),
                                     Interval{0, kLines} + place.first / kCellSide);
  }

 private:
  static constexpr int kLines = kTile / kCellSide;

  TW_INLINE static bool any_is_long(const CellMap& map, int mask, Interval lines) {
    const int* flags = map.is_long(kAxis) + mask * map.lines(kAxis);
    const int end = smaller(lines.end, map.lines(kAxis));
    int any = 0;
    TW_UNROLL
    for (int line = lines.begin; line < lines.begin + kLines; ++line)
      any |= line < end ? flags[line] : 0;
    return any != 0;
  }

  unsigned lines_ = 0;
  unsigned heads_sharing_ = 1;
  unsigned size_ = 0;
};

}  // namespace tw
