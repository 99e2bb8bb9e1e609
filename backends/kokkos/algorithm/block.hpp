// A tile's worth of query rows, or of keys, and where they lie in the tensors.
#pragma once

#include <type_traits>

#include "core/cache.hpp"
#include "core/top_k.hpp"

namespace tw::kokkos {

template <class Element>
using RealOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

// Its intervals count from the start of the sequence.
struct Block {
  int batch = 0;
  int head = 0;
  int origin = 0;  // The tensors' row at which the sequence starts.
  Interval owned;  // The rows that the sequence has. Outputs are written for all of these.
  Interval live;   // Those that can affect a result. The others are read, and written, as zeros.

  int packed_heads = 1;  // With GQA packing: how many heads, from `head` on, alternate in the rows.
  bool is_paged = false;           // Whether the rows are keys in pages.
  const Problem* pages = nullptr;  // Set for any cache, so that nvcc knows where it points.
  KeyList list{};                  // If they are the slots of a top-k list.

  TW_INLINE static Block of_rows(const Sequence& sequence, int batch, int head, Interval rows) {
    return {batch, head, sequence.query_rows.begin, rows.within({0, sequence.query_rows.size()}),
            rows.within(sequence.rows_seeing_any(sequence.keys))};
  }

  TW_INLINE static Block of_keys(const Sequence& sequence, int batch, int kv_head, Interval keys) {
    return {batch, kv_head, sequence.key_rows.begin, keys.within({0, sequence.key_rows.size()}),
            keys.within(sequence.keys)};
  }

  TW_INLINE static Block of_cache(const Problem& problem, const Sequence& sequence, int batch,
                                  int kv_head, Interval keys, const KeyList& list) {
    Block block = of_keys(sequence, batch, kv_head, keys);
    block.list = list;
    block.is_paged = problem.is_paged();
    block.pages = &problem;
    return block;
  }

  // Some of the rows that result when these are GQA-packed with those of the next heads: see
  // GqaRow.
  [[nodiscard]] TW_INLINE Block gqa_packed(int heads, Interval rows) const {
    const auto spread = [&](Interval tokens) TW_LAMBDA {
      return tokens.empty() ? Interval{} : rows.within({tokens.begin * heads, tokens.end * heads});
    };
    return {batch, head, origin, spread(owned), spread(live), heads};
  }

  [[nodiscard]] TW_INLINE TileCoord coord(int index, int key) const {
    if (packed_heads == 1) return {batch, head, index, key};
    return {batch, head + index % packed_heads, index / packed_heads, key};
  }

  [[nodiscard]] TW_INLINE Interval tokens_of(Interval rows) const {
    return {coord(rows.begin, 0).row, coord(rows.end - 1, 0).row + 1};
  }

  // Whether each row is one stride after the last.
  [[nodiscard]] TW_INLINE bool is_strided() const {
    return packed_heads == 1 && !is_paged && !list;
  }

  [[nodiscard]] TW_INLINE bool is_live(int index) const {
    return live.contains({index, index + 1}) && (!list || list.key_at(index) != KeyList::kNone);
  }

  template <class T>
  [[nodiscard]] TW_INLINE T* row(const View& tensor, int index) const {
    if (list) index = list.key_at(index);
    if (is_paged) return slot_of(*pages, batch, origin, index).in<T>(tensor, head);
    const TileCoord at = coord(index, 0);
    return tensor.at<T>(batch, at.head, origin + at.row);
  }
};

// Where a tile's output goes.
struct Destination {
  View tensor;
  DType type;
  Block rows;
};

// For a tensor that has q's type or float32: calls use(T{}) with the one that `type` names.
template <class Element, class Use>
TW_INLINE void with_type(DType type, Use use) {
  if (std::is_same_v<Element, float> || type == DType::kFloat32) {
    use(float{});
  } else {
    use(Element{});
  }
}

template <class Element>
inline constexpr bool kTakesFloat8Cache = sizeof(Element) == 2;

// Likewise for k and v, which have q's type or fp8.
template <class Element, class Use>
TW_INLINE void with_cache_type(DType type, Use use) {
  if constexpr (kTakesFloat8Cache<Element>) {
    if (type == DType::kFloat8E4M3) return use(Float8{});
  }
  use(Element{});
}

}  // namespace tw::kokkos
