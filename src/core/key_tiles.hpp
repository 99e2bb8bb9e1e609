// The walk over the key tiles that a block of query rows must visit, and its inverse: the walk over
// the query tiles that see a block of keys. Every main loop steps through one of these, so which
// tiles are skipped, and which need masking, is decided here alone.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"

namespace tw {

// One tile of a walk. Most tiles lie inside what every row sees, and need no mask at either end.
struct Tile {
  Interval span;  // Its keys, or its rows. A walk's outer tiles may overhang the sequence.
  bool masks_begin = false;
  bool masks_end = false;

  // `unmasked` is from Sequence::keys_seen_by_all or rows_seeing_all.
  TW_INLINE static Tile of(Interval span, Interval unmasked) {
    return {span, unmasked.begin > span.begin, span.end > unmasked.end};
  }

  [[nodiscard]] TW_INLINE bool needs_mask() const { return masks_begin || masks_end; }
};

enum class Order : std::uint8_t { kAscending, kDescending };

// A cursor over tiles of kSize indices:
//
//   for (auto walk = key_tiles<64>(sequence, rows); !walk.done(); walk.advance()) {
//     const Tile tile = walk.tile(sequence.keys_seen_by_all(warp_rows));
//
// The warps of a block share the walk, since they load its tiles together, but each masks for its
// own rows. So the unmasked interval is an argument of tile(), and no part of the cursor.
template <int kSize, Order kOrder = Order::kAscending>
class TileWalk {
 public:
  static constexpr int kStride = kOrder == Order::kAscending ? kSize : -kSize;

  TileWalk() = default;

  // The tiles that cover `indices`. The lowest starts at a multiple of `alignment`.
  TW_INLINE static TileWalk over(Interval indices, int alignment = 1) {
    if (!indices.empty()) indices.begin -= indices.begin % alignment;
    const int count = ceil_div(indices.size(), kSize);
    return {indices.begin + (kOrder == Order::kAscending ? 0 : (count - 1) * kSize), count};
  }

  // A walk that only visits one tile, wherever that is.
  TW_INLINE static TileWalk single(int first) { return {first, 1}; }

  [[nodiscard]] TW_INLINE bool done() const { return remaining_ <= 0; }
  [[nodiscard]] TW_INLINE int remaining() const { return remaining_; }  // With the current tile.
  [[nodiscard]] TW_INLINE bool is_last() const { return remaining_ == 1; }
  [[nodiscard]] TW_INLINE int first() const { return first_; }  // The current tile's first index.
  [[nodiscard]] TW_INLINE Interval span() const { return {first_, first_ + kSize}; }
  [[nodiscard]] TW_INLINE Tile tile(Interval unmasked) const { return Tile::of(span(), unmasked); }

  TW_INLINE void advance() {
    first_ += kStride;
    --remaining_;
  }

  // Under a block mask: on to the next tile that is not empty. The walk must be over an interval
  // that `seen` has trimmed, so that its first and last tiles are not empty either.
  TW_INLINE void advance(const SeenCells& seen) {
    advance();
    if (!seen || done()) return;
    const int length = remaining_ * kSize;
    const Interval ahead =
        Interval{0, length} + (kOrder == Order::kAscending ? first_ : first_ + kSize - length);
    const Interval trimmed =
        kOrder == Order::kAscending ? seen.trim_begin(ahead) : seen.trim_end(ahead);
    const int skipped = (length - trimmed.size()) / kSize;
    first_ += skipped * kStride;
    remaining_ -= skipped;
  }

  // The same cursor, with each member passed through `broadcast`: a GPU keeps it in uniform
  // registers once it knows that all lanes agree.
  template <class Broadcast>
  [[nodiscard]] TW_INLINE TileWalk through(Broadcast broadcast) const {
    return {broadcast(first_), broadcast(remaining_)};
  }

 private:
  TW_INLINE TileWalk(int first, int count) : first_(first), remaining_(count) {}

  int first_ = 0;
  int remaining_ = 0;
};

// The key tiles that any of `rows` sees.
template <int kSize, Order kOrder = Order::kAscending>
TW_INLINE TileWalk<kSize, kOrder> key_tiles(const Sequence& sequence, Interval rows,
                                            int alignment = 1) {
  return TileWalk<kSize, kOrder>::over(sequence.keys_seen_by_any(rows), alignment);
}

// The inverse: the query tiles that see any of `keys`.
template <int kSize, Order kOrder = Order::kAscending>
TW_INLINE TileWalk<kSize, kOrder> query_tiles(const Sequence& sequence, Interval keys,
                                              int alignment = 1) {
  return TileWalk<kSize, kOrder>::over(sequence.rows_seeing_any(keys), alignment);
}

// One query tile of one head.
struct HeadTile {
  int head;
  int first_row;
};

// The inverse walk for all the query heads of a GQA group: aligned query tiles from the last to the
// first, and every head at each. Under a causal mask all key tiles of a head then start at the same
// rows and keep pace, so they share their loads of Q and dO in L2.
//
// The position is a separate HeadTile, so that a kernel that has no registers to spare can leave
// the walk itself in shared memory.
template <int kSize>
struct GroupWalk {
  Interval heads;
  Interval rows;  // Those that see any of the keys. A tile's other rows must be read as zeros.

  // `range` starts and ends at whole tiles.
  TW_INLINE static GroupWalk of(const Sequence& sequence, Interval heads, Interval keys,
                                Interval range = {0, kMaxLength}) {
    return {heads, sequence.rows_seeing_any(keys).within(range)};
  }

  [[nodiscard]] TW_INLINE int count() const {
    return rows.empty() ? 0 : ((rows.end - 1) / kSize - rows.begin / kSize + 1) * heads.size();
  }
  [[nodiscard]] TW_INLINE HeadTile first() const {
    return {heads.begin, (rows.end - 1) / kSize * kSize};
  }
  [[nodiscard]] TW_INLINE HeadTile after(HeadTile at) const {
    const HeadTile next_head{at.head + 1, at.first_row};
    const HeadTile next_rows{heads.begin, at.first_row - kSize};
    return next_head.head < heads.end ? next_head : next_rows;
  }
  // Whether a position that after() gave is still one of the walk's.
  [[nodiscard]] TW_INLINE bool contains(HeadTile at) const {
    return at.first_row + kSize > rows.begin;
  }
};

// Under a sliding window, each key tile's walk starts at higher rows than the previous one's. So it
// comes to a query tile only once the previous has moved on through every head of the group, and by
// then a large group's Q, dO and dQ have left L2. This walk may start lower, and wrap around.
template <int kSize>
struct RotatedWalk : GroupWalk<kSize> {
  static_assert((kSize & (kSize - 1)) == 0);

  int start;  // The first row of the first tile.

  TW_INLINE static RotatedWalk unrotated(GroupWalk<kSize> walk) {
    return {walk, tile_of(walk.rows.end - 1)};
  }

  // Let the period be the number of tiles that a whole window meets. Every such walk comes to the
  // nth tile from the end of the sequence at its step n modulo the period, or sooner if it is
  // shorter.
  TW_INLINE static RotatedWalk in_phase(GroupWalk<kSize> walk, const Sequence& sequence,
                                        Interval keys) {
    const int highest = tile_of(walk.rows.end - 1);
    const int from_end = tile_of(sequence.queries - 1) - highest;
    if (from_end == 0 || walk.rows.empty()) return {walk, highest};
    const int period = tile_of(keys.end - 1 - sequence.window.begin) + kSize -
                       tile_of(keys.begin + 1 - sequence.window.end);
    const int due = highest - (period - 1 - (from_end - 1) % period);
    return {walk, due >= tile_of(walk.rows.begin) ? due : highest};
  }

  [[nodiscard]] TW_INLINE HeadTile first() const { return {this->heads.begin, start}; }
  [[nodiscard]] TW_INLINE HeadTile after(HeadTile at) const {
    return wrapped(GroupWalk<kSize>::after(at));
  }
  // A position below the lowest tile becomes the highest.
  [[nodiscard]] TW_INLINE HeadTile wrapped(HeadTile at) const {
    return {at.head, this->contains(at) ? at.first_row : tile_of(this->rows.end - 1)};
  }

 private:
  TW_INLINE static int tile_of(int row) { return row & -kSize; }
};

}  // namespace tw
