// What a block mask leaves of the keys, for some rows. With no block mask it leaves them all.
#pragma once

#include "core/key_tiles.hpp"

namespace tw::kokkos {

// The SeenCells are looked up at each use, behind a test of the same copy of the map. Otherwise
// their pointer might be null, so nvcc would not know it for global memory, nor that all of a
// warp's lanes walk the same tiles.
class MaskedKeys {
 public:
  TW_INLINE MaskedKeys(const CellMap& map, int batch, int head, Interval rows)
      : map_(map), batch_(batch), head_(head), rows_(rows) {}

  [[nodiscard]] TW_INLINE Interval trim(Interval keys) const {
    return TW_RARELY(map_) ? cells().trim(keys) : keys;
  }
  [[nodiscard]] TW_INLINE bool hides_all(Interval keys) const {
    return (TW_RARELY(map_) ? cells().trim_begin(keys) : keys).empty();
  }
  [[nodiscard]] TW_INLINE Interval trim_end(Interval keys) const {
    return TW_RARELY(map_) ? cells().trim_end(keys) : keys;
  }

  // To the next tile that is not empty.
  template <class Walk>
  TW_INLINE void advance(Walk& walk) const {
    if (TW_RARELY(map_)) return walk.advance(cells());
    walk.advance();
  }

 private:
  [[nodiscard]] TW_INLINE SeenCells cells() const {
    return map_.seen_by(kCellRows, map_.mask_of(batch_, head_), rows_);
  }

  CellMap map_;
  int batch_, head_;
  Interval rows_;
};

}  // namespace tw::kokkos
