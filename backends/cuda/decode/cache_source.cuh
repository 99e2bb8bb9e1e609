// One thread's part of the keys and values of a stage, wherever their pages lie. Columns past the
// head size read as zeros. Rows past the last key repeat it, which needs no test, and adds no NaN
// that was not there.
//
// A warp copies four rows in every sixteen, so at most 32 of a stage. Each lane finds one of those
// rows, and shuffles its address to the eight lanes that copy it.
#pragma once

#include "core/cache.hpp"
#include "core/divisor.hpp"
#include "cuda/decode/policy.hpp"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

template <class Config>
class CacheSource {
 public:
  TW_DEVICE CacheSource(const Problem& problem, const Divisor& page_size, int batch, int kv_head,
                        int first_row, Interval keys)
      : problem_(problem),
        page_size_(page_size),
        batch_(batch),
        kv_head_(kv_head),
        first_row_(first_row) {
    const int warp = static_cast<int>(threadIdx.x / kWarpSize);
    const int row =
        lane_index() / kWarpRows * kPassRows + warp * kWarpRows + lane_index() % kWarpRows;
    key_ = keys.begin + row;
    last_ = keys.end - 1;
    look_up();
  }

  // Calls copy(destination, source, part) for each of the thread's 16-byte chunks of the next
  // stage. `part` says whether it exists; or for fp8, how many of its bytes do.
  template <class Copy>
  TW_DEVICE void take(typename Config::Shared::Buffers& stage, Copy copy) {
    const Slot slot{
        problem_.is_paged() ? clamped(slot_.batch, 0, problem_.paging.pages - 1) : batch_,
        slot_.row};
    take_rows(stage.k, slot.in<Stored>(problem_.k, kv_head_), problem_.head_size, copy);
    take_rows(stage.v, slot.in<Stored>(problem_.v, kv_head_), problem_.value_size, copy);
    key_ += Config::kKeyTile;
    look_up();
  }

 private:
  using Stored = const typename Config::Stored;
  using Slice = typename Config::Shared::Slice;
  using Pattern = CopyPattern<Slice, kDecodeThreads>;
  static constexpr int kPassRows = Pattern::kRowsPerPass;
  static constexpr int kWarpRows = kWarpSize / kPanelChunks;
  static_assert(Config::kKeyTile / kPassRows * kWarpRows <= kWarpSize);

  // The page number is not touched until the next stage, so that nothing waits for it.
  TW_DEVICE void look_up() {
    const int key = smaller(key_, last_);
    slot_.row = first_row_ + key;
    if (problem_.is_paged()) {
      const auto [index, row] = page_size_.divide(key);
      slot_ = {listed_page(problem_.paging, batch_, index), row};
    }
  }

  template <class Copy>
  TW_DEVICE static void take_rows(Slice* slices, Stored* found, int columns, Copy copy) {
    const int thread = static_cast<int>(threadIdx.x % kDecodeThreads);
    const int first_byte = Pattern::first_chunk(thread) * kChunkBytes;
    const int bytes_left = columns * static_cast<int>(sizeof(Stored)) - first_byte;
    TW_UNROLL
    for (int pass = 0; pass < Config::kKeyTile / kPassRows; ++pass) {
      const auto row = __shfl_sync(kWholeWarp, reinterpret_cast<std::uintptr_t>(found),
                                   pass * kWarpRows + lane_index() / kPanelChunks);
      const int slice = pass * kPassRows / Slice::kRows;
      TW_UNROLL
      for (int panel = 0; panel < Slice::kPanels; ++panel) {
        const int move = pass % (Slice::kRows / kPassRows) * Slice::kPanels + panel;
        const int skipped = panel * kPanelRowBytes;
        copy(ptx::shared_address(&slices[slice]) + Pattern::offset(thread, move),
             reinterpret_cast<const void*>(row + first_byte + skipped),
             chunk_bytes(bytes_left - skipped));
      }
    }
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
  const Divisor& page_size_;
  const int batch_;
  const int kv_head_;
  const int first_row_;
  int key_;
  int last_;
  Slot slot_{};
};

}  // namespace tw::cuda
