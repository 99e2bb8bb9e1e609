// Where a sequence's keys lie in a dense or paged KV cache, and the scales of an fp8 one.
#pragma once

#include "core/sequence.hpp"

namespace tw {

// A key's indices on the first two axes of k and v.
struct Slot {
  int batch;
  int row;

  template <class T>
  [[nodiscard]] TW_INLINE T* in(const View& tensor, int kv_head) const {
    return tensor.at<T>(batch, kv_head, row);
  }
};

// An entry of the page table, not yet clamped. `index` must be one of the table's columns.
TW_INLINE int listed_page(const Paging& paging, int batch, int index) {
  return paging.table.at<const int>(batch)[index * paging.table.column_stride];
}

// Page numbers on a device cannot be checked by the host, so they are clamped here.
TW_INLINE int page_at(const Paging& paging, int batch, int index) {
  return clamped(listed_page(paging, batch, index), 0, paging.pages - 1);
}

// For 0 <= key < problem.keys. `first_row` is Sequence::key_rows.begin.
TW_INLINE Slot slot_of(const Problem& problem, int batch, int first_row, int key) {
  if (!problem.is_paged()) return {batch, first_row + key};
  const auto size = static_cast<unsigned>(problem.paging.page_size);
  const auto index = static_cast<int>(static_cast<unsigned>(key) / size);
  return {page_at(problem.paging, batch, index), key - index * problem.paging.page_size};
}

// One of q_scale, k_scale and v_scale. It may be any value, zero and negative ones too.
TW_INLINE float scale_of(const View& scales, int batch, int kv_head) {
  return scales ? *scales.at<const float>(batch, kv_head) : 1;
}

}  // namespace tw
