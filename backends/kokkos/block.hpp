// A tile's worth of query rows, or of keys, and where they lie in the tensors.
#pragma once

#include <type_traits>

#include "core/sequence.hpp"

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

  TW_INLINE static Block of_rows(const Sequence& sequence, int batch, int head, Interval rows) {
    return {batch, head, sequence.query_rows.begin, rows.within({0, sequence.query_rows.size()}),
            rows.within(sequence.rows_seeing_any(sequence.keys))};
  }

  TW_INLINE static Block of_keys(const Sequence& sequence, int batch, int kv_head, Interval keys) {
    return {batch, kv_head, sequence.key_rows.begin, keys.within({0, sequence.key_rows.size()}),
            keys.within(sequence.keys)};
  }

  [[nodiscard]] TW_INLINE bool is_live(int index) const {
    return live.contains({index, index + 1});
  }

  template <class T>
  [[nodiscard]] TW_INLINE T* row(const View& tensor, int index) const {
    return tensor.at<T>(batch, head, origin + index);
  }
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

}  // namespace tw::kokkos
