// Finds the rows of a dense or paged cache for 128 threads that copy them 16 bytes at a time.
//
// kRowThreads neighbouring threads share a row, so a tile takes a few passes. A warp copies at most
// 32 of its rows. Each lane looks one of them up, and shuffles its address to the lanes that copy
// it. Rows past the last key repeat it, which needs no test, and adds no NaN that was not there.
#pragma once

#include "core/cache.hpp"
#include "core/divisor.hpp"
#include "cuda/tile/accumulator.cuh"
#include "cuda/tile/shared_tile.hpp"

namespace tw::cuda {

template <class Stored, int kKeyTile, int kRowThreads = kPanelChunks>
class CacheRows {
 public:
  static constexpr int kThreads = 128;
  static constexpr int kPassRows = kThreads / kRowThreads;
  static constexpr int kPasses = kKeyTile / kPassRows;

  // For the first 128 threads of a block. `keys` may not be empty.
  TW_DEVICE CacheRows(const Problem& problem, const Divisor& page_size, int batch, int kv_head,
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

  // Where in a tile this thread's first chunk lies.
  TW_DEVICE static int first_row() {
    return static_cast<int>(threadIdx.x % kThreads / kRowThreads);
  }
  TW_DEVICE static int first_chunk() { return static_cast<int>(threadIdx.x % kRowThreads); }

  // The row of k or v that this lane has looked up for the current tile.
  [[nodiscard]] TW_DEVICE Stored* own(const View& tensor) const {
    const Slot slot{
        problem_.is_paged() ? clamped(slot_.batch, 0, problem_.paging.pages - 1) : batch_,
        slot_.row};
    return slot.in<Stored>(tensor, kv_head_);
  }

  TW_DEVICE void advance() {
    key_ += kKeyTile;
    look_up();
  }

  // Calls copy(pass, panel, source, bytes) for each of this thread's chunks of a tile, given own().
  // A panel is kRowThreads chunks wide. `bytes` is what the row has left from `source` on.
  template <int kPanels, class Copy>
  TW_DEVICE static void for_each_chunk(const void* own_row, int columns, Copy copy) {
    const int first_byte = first_chunk() * kChunkBytes;
    const int bytes_left = columns * static_cast<int>(sizeof(Stored)) - first_byte;
    TW_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* row = pointer_of_lane(static_cast<const char*>(own_row),
                                        pass * kWarpRows + lane_index() / kRowThreads);
      TW_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const int skipped = panel * kRowThreads * kChunkBytes;
        copy(pass, panel, row + first_byte + skipped, bytes_left - skipped);
      }
    }
  }

 private:
  static constexpr int kWarpRows = kWarpSize / kRowThreads;
  static_assert(kPasses * kPassRows == kKeyTile && kPasses * kWarpRows <= kWarpSize);

  // The page number is not touched until the next tile, so that nothing waits for it.
  TW_DEVICE void look_up() {
    const int key = smaller(key_, last_);
    slot_.row = first_row_ + key;
    if (problem_.is_paged()) {
      const auto [index, row] = page_size_.divide(key);
      slot_ = {listed_page(problem_.paging, batch_, index), row};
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
