// One thread's part of the keys and values of a decode kernel's stage, wherever their pages lie.
// Columns past the head size read as zeros.
#pragma once

#include "cuda/decode/policy.hpp"
#include "cuda/tile/cache_rows.cuh"

namespace tw::cuda {

template <class Config>
class CacheSource {
 public:
  TW_DEVICE CacheSource(const Problem& problem, const Divisor& page_size, int batch, int kv_head,
                        int first_row, Interval keys)
      : problem_(problem), rows_(problem, page_size, batch, kv_head, first_row, keys) {}

  // Calls copy(destination, source, part) for each of the thread's 16-byte chunks of the next
  // stage. `part` says whether it exists; or for fp8, how many of its bytes do.
  template <class Copy>
  TW_DEVICE void take(typename Config::Shared::Buffers& stage, Copy copy) {
    take_rows(stage.k, rows_.own(problem_.k), problem_.head_size, copy);
    take_rows(stage.v, rows_.own(problem_.v), problem_.value_size, copy);
    rows_.advance();
  }

 private:
  using Rows = CacheRows<const typename Config::Stored, Config::kKeyTile>;
  static_assert(Rows::kThreads == kDecodeThreads);

  template <class Slice, class Copy>
  TW_DEVICE static void take_rows(Slice* slices, const void* own_row, int columns, Copy copy) {
    constexpr int kSlicePasses = Slice::kRows / Rows::kPassRows;
    const std::uint32_t first = Slice::offset(Rows::first_row(), Rows::first_chunk());
    Rows::template for_each_chunk<Slice::kPanels>(
        own_row, columns, [&](int pass, int panel, const void* source, int bytes) TW_LAMBDA {
          copy(ptx::shared_address(&slices[pass / kSlicePasses]) +
                   Slice::step(first, pass % kSlicePasses * Rows::kPassRows, panel * kPanelChunks),
               source, chunk_bytes(bytes));
        });
  }

  // Only a row of fp8 can end within a chunk.
  TW_DEVICE static auto chunk_bytes(int left) {
    if constexpr (Config::kFloat8) {
      return clamped(left, 0, kChunkBytes);
    } else {
      return left > 0;
    }
  }

  const Problem& problem_;
  Rows rows_;
};

}  // namespace tw::cuda
