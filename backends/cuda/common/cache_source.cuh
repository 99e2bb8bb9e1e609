// One thread's share of the keys and values of a stage, wherever their pages lie. Keys outside the
// block's interval, and columns past the head size, read as zeros.
//
// A warp copies four rows in every sixteen, so at most 32 of a stage. Each lane finds one of those
// rows, and hands its addresses to the eight lanes that copy it.
#pragma once

#include "core/cache.hpp"
#include "cuda/common/accumulator.cuh"
#include "cuda/common/decode_tiles.hpp"

namespace tw::cuda {

template <class Config>
class CacheSource {
 public:
  TW_DEVICE CacheSource(const Problem& problem, int batch, int kv_head, int first_row,
                        Interval keys)
      : problem_(problem), batch_(batch), kv_head_(kv_head), first_row_(first_row) {
    const int warp = static_cast<int>(threadIdx.x / kWarpSize);
    const int row =
        lane_index() / kWarpRows * kPassRows + warp * kWarpRows + lane_index() % kWarpRows;
    key_ = keys.begin + row;
    end_ = row < Config::kKeyTile ? keys.end : 0;
    look_up();
  }

  // Calls copy(destination, source, bytes) for each of the thread's 16-byte chunks of the next
  // stage, of which only the first `bytes` exist.
  template <class Copy>
  TW_DEVICE void take(typename Config::Shared::Stage& stage, Copy copy) {
    const Slot slot{
        problem_.is_paged() ? clamped(slot_.batch, 0, problem_.paging.pages - 1) : batch_,
        slot_.row};
    const bool exists = key_ < end_;
    take_rows(stage.k, exists ? slot.in<Stored>(problem_.k, kv_head_) : nullptr, problem_.head_size,
              copy);
    take_rows(stage.v, exists ? slot.in<Stored>(problem_.v, kv_head_) : nullptr,
              problem_.value_size, copy);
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
    slot_.row = first_row_ + key_;
    if (problem_.is_paged() && key_ < end_) {
      const auto size = static_cast<unsigned>(problem_.paging.page_size);
      const auto index = static_cast<int>(static_cast<unsigned>(key_) / size);
      slot_ = {listed_page(problem_.paging, batch_, index), key_ - index * static_cast<int>(size)};
    }
  }

  template <class Copy>
  TW_DEVICE static void take_rows(Slice* slices, Stored* found, int columns, Copy copy) {
    const int thread = static_cast<int>(threadIdx.x % kDecodeThreads);
    // The shuffle hides that part of this is uniform. ptxas 13 would keep that part in a register
    // of its own, and then miscompiles a cp.async that has an L2 policy.
    const std::uint32_t first_chunk = __shfl_sync(
        kWholeWarp, ptx::shared_address(slices) + Pattern::offset(thread, 0), lane_index());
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
        copy(first_chunk + slice * Slice::kBytes + Pattern::offset(0, move),
             reinterpret_cast<const void*>(row + first_byte + skipped),
             row != 0 ? clamped(bytes_left - skipped, 0, kChunkBytes) : 0);
      }
    }
  }

  const Problem& problem_;
  const int batch_;
  const int kv_head_;
  const int first_row_;
  int key_;
  int end_;
  Slot slot_{};
};

}  // namespace tw::cuda
