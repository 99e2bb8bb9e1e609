// How the serving kernel's producer fills the stages of K and V. Every row is looked up and copied
// by itself, with cp.async, so a page of one key is as fast as a dense cache.
//
// Both classes write through the generic proxy, and leave the fence to the consumers.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/float8.cuh"
#include "cuda/sm90/serving/state.cuh"
#include "cuda/tile/cache_rows.cuh"

namespace tw::sm90 {

// For a cache of q's type. A stage is full when its copies land, and no thread waits for that.
template <class Config>
class DirectGather {
 public:
  using Rows = cuda::CacheRows<const typename Config::Element, Config::kKeyTile>;

  TW_DEVICE explicit DirectGather(ServingShared<Config>& shared) : shared_(shared) {}

  // The next tile of K and of V.
  TW_DEVICE void load(const Problem& problem, Rows& rows) {
    const auto* key = rows.own(problem.k);
    const auto* value = rows.own(problem.v);
    rows.advance();
    fill(shared_.k[slot_.stage], shared_.k_pipeline, key, problem.head_size);
    fill(shared_.v[slot_.stage], shared_.v_pipeline, value, problem.value_size);
    slot_.advance();
  }

  // Every tile that was loaded reaches its stage by itself.
  TW_DEVICE void flush() const {}

 private:
  template <class Tile>
  TW_DEVICE void fill(Tile& tile, OperandPipeline<Config::kStages>& pipeline, const void* own_row,
                      int columns) const {
    const std::uint32_t first =
        ptx::shared_address(&tile) + Tile::offset(Rows::first_row(), Rows::first_chunk());
    ptx::MBarrier& full = pipeline.acquire(slot_);
    Rows::template for_each_chunk<Tile::kPanels>(
        own_row, columns, [&](int pass, int panel, const void* source, int bytes) TW_LAMBDA {
          ptx::copy_async(
              first + pass * Rows::kPassRows * cuda::kPanelRowBytes + panel * Tile::kPanelBytes,
              source, bytes > 0);
        });
    full.arrive_after_copies();
  }

  ServingShared<Config>& shared_;
  PipelineState<Config::kStages> slot_;
};

// For an fp8 cache. Tiles of K and V pass alternately through a ring of e4m3 buffers, and once the
// ring is full, each new tile pushes the oldest into a stage, widened to fp16.
template <class Config>
class WideningGather {
  // A thread's chunks of one row widen to the same places in K and V, whose tiles differ only in
  // how many panels they have.
  using Tile = typename Config::KeyTile;
  static constexpr int kKeyChunks = Config::KeyTile::kPanels * cuda::kPanelChunks / 2;
  static constexpr int kValueChunks = Config::ValueTile::kPanels * cuda::kPanelChunks / 2;
  static constexpr int kRowThreads = kKeyChunks % cuda::kPanelChunks == 0 ? 8 : 4;
  static constexpr int kPanels = kKeyChunks / kRowThreads;
  static constexpr int kValuePanels = kValueChunks / kRowThreads;
  static constexpr int kBuffers = Config::kFp8Buffers;

 public:
  using Rows = cuda::CacheRows<const Float8, Config::kKeyTile, kRowThreads>;

  TW_DEVICE explicit WideningGather(ServingShared<Config>& shared) : shared_(shared) {}

  TW_DEVICE void load(const Problem& problem, Rows& rows) {
    const Float8* key = rows.own(problem.k);
    const Float8* value = rows.own(problem.v);
    rows.advance();
    push<kPanels>(key, problem.head_size);
    push<kValuePanels>(value, problem.value_size);
  }

  // Widens every tile that is still in the ring.
  TW_DEVICE void flush() {
    ptx::wait_for_copies<0>();
    TW_NO_UNROLL
    while (pending_ > 0) widen_oldest();
  }

 private:
  [[nodiscard]] TW_DEVICE std::uint32_t own_chunk(int buffer, int pass, int panel) const {
    return ptx::shared_address(&shared_.fp8[buffer].chunks[threadIdx.x]) +
           (pass * kPanels + panel) * kGroupThreads * cuda::kChunkBytes;
  }

  template <int kOwnPanels>
  TW_DEVICE void push(const Float8* own_row, int columns) {
    Rows::template for_each_chunk<kOwnPanels>(
        own_row, columns, [&](int pass, int panel, const void* source, int bytes) TW_LAMBDA {
          ptx::copy_async(own_chunk(newest_.stage, pass, panel), source,
                          clamped(bytes, 0, cuda::kChunkBytes));
        });
    ptx::commit_copies();
    newest_.advance();
    if (++pending_ < kBuffers) return;
    ptx::wait_for_copies<kBuffers - 1>();
    widen_oldest();
  }

  // Each half of a chunk becomes a chunk. Some threads take their second half first, so that the
  // 16 threads of a load and the 8 of a store all meet different banks.
  TW_DEVICE void widen_oldest() {
    static_assert(kBuffers % 2 == 0);
    const bool is_value = oldest_.stage % 2 != 0;
    const int swaps = (static_cast<int>(threadIdx.x) / 8 + Rows::first_chunk() / 4) % 2;
    const std::uint32_t tile = is_value ? ptx::shared_address(&shared_.v[slot_.stage])
                                        : ptx::shared_address(&shared_.k[slot_.stage]);
    const std::uint32_t first = Tile::offset(Rows::first_row(), 2 * Rows::first_chunk() + swaps);
    const auto for_each_half = [&](auto visit) TW_LAMBDA {
      TW_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        if (panel >= kValuePanels && is_value) break;
        TW_UNROLL
        for (int i = 0; i < 2 * Rows::kPasses; ++i) visit(i / 2, panel, i % 2);
      }
    };
    uint2 halves[Rows::kPasses][kPanels][2];
    for_each_half([&](int pass, int panel, int half) TW_LAMBDA {
      halves[pass][panel][half] =
          ptx::load_shared_pair(own_chunk(oldest_.stage, pass, panel) + 8 * (half ^ swaps));
    });
    ptx::MBarrier& full = (is_value ? shared_.v_pipeline : shared_.k_pipeline).acquire(slot_);
    for_each_half([&](int pass, int panel, int half) TW_LAMBDA {
      const uint2 left = ptx::widen_halves(halves[pass][panel][half].x);
      const uint2 right = ptx::widen_halves(halves[pass][panel][half].y);
      ptx::store_shared(tile + Tile::step(first ^ (half * cuda::kChunkBytes),
                                          pass * Rows::kPassRows, panel * 2 * kRowThreads),
                        uint4{left.x, left.y, right.x, right.y});
    });
    __syncwarp();
    full.warp_arrive();
    if (is_value) slot_.advance();
    oldest_.advance();
    --pending_;
  }

  ServingShared<Config>& shared_;
  PipelineState<Config::kStages> slot_;
  PipelineState<kBuffers> newest_, oldest_;
  int pending_ = 0;
};

}  // namespace tw::sm90
