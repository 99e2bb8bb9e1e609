// A consumer's GQA-packed queries, and the GEMM that they are the A operand of. Each warp copies
// its own 16 rows, a job ahead, so they need no pipeline.
#pragma once

#include "core/cache.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/serving/state.cuh"
#include "cuda/tile/half_row.cuh"

namespace tw::sm90 {

template <class Config>
class PackedQueries {
 public:
  using Scores = typename Config::Scores;

  TW_DEVICE PackedQueries(const ServingArguments& arguments, ServingShared<Config>& shared,
                          int group)
      : arguments_(arguments), tile_(shared.q[group]), group_(group) {}

  // Starts the copies, once the last job's Q K is done. Rows that are not in use are zeros.
  TW_DEVICE void request(const ServingJob& job) const {
    const Problem& problem = arguments_.problem;
    sync_warpgroup();
    // Each lane finds one row, and shuffles its address to the lanes that copy it.
    const auto [token, head] =
        job.row(arguments_.group, group_ * kGroupRows + warp_row() + cuda::lane_index() % 16);
    const auto* own =
        problem.q.at<const Element>(job.batch, head, job.sequence.query_rows.begin + token);
    const unsigned in_use = __ballot_sync(cuda::kWholeWarp, token < job.sequence.queries);
    constexpr int kPassRows = cuda::kWarpSize / cuda::kPanelChunks;
    TW_UNROLL
    for (int pass = 0; pass < 16 / kPassRows; ++pass) {
      const int row = pass * kPassRows + cuda::lane_index() / cuda::kPanelChunks;
      const Element* source = cuda::pointer_of_lane(own, row);
      TW_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const int chunk = panel * cuda::kPanelChunks + cuda::lane_index() % cuda::kPanelChunks;
        const int column = chunk * Tile::kChunkColumns;
        ptx::copy_async(ptx::shared_address(&tile_) + Tile::offset(warp_row() + row, chunk),
                        source + column, (in_use >> row & 1) != 0 && column < problem.head_size);
      }
    }
    ptx::commit_copies();
  }

  // Waits for them, and makes them an operand.
  TW_DEVICE void take(const ServingJob& job) {
    const float k_scale =
        Config::kFp8 ? scale_of(arguments_.problem.k_scale, job.batch, job.kv_head) : 1;
    ptx::wait_for_copies<0>();
    __syncwarp();
    if constexpr (Config::kFp8) convert_to_half(k_scale);
    sync_warpgroup();
  }

  // Issues and commits S = Q K.
  TW_DEVICE void issue(Scores& scores, const typename Config::KeyTile& keys) {
    if constexpr (Config::kQueriesInRegisters) {
      const ptx::Descriptor b = operand(keys);
      ptx::pin(rows_);
      ptx::wgmma_fence();
      TW_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        ptx::wgmma<Half, false>(scores.blocks[0], rows_[step],
                                b.at(Config::KeyTile::offset(0, 2 * step)), step > 0);
      }
      ptx::wgmma_commit();
    } else {
      issue_nt(scores, tile_, 0, keys);
    }
  }

  // Over an fp8 cache, the positive factor that each row's scores lack.
  [[nodiscard]] TW_DEVICE const PerRow<Scores>& factors() const { return factors_; }

 private:
  using Element = typename Config::Element;
  using Tile = typename Config::QueryTile;
  static constexpr int kSteps = Config::kHeadSize / 16;

  // The named barriers before these are the ping-pong's.
  TW_DEVICE void sync_warpgroup() const {
    ptx::barrier_sync(1 + Config::kConsumers + group_, kGroupThreads);
  }

  // The sign of k_scale goes into Q, and its magnitude into the factors.
  TW_DEVICE void convert_to_half(float k_scale) {
    constexpr float kTiny = 0x1p-126F;
    const std::uint32_t block = warp_block(tile_);
    TW_UNROLL
    for (int step = 0; step < kSteps; ++step)
      rows_[step] = ptx::load_matrices(Tile::step(block, 0, 2 * step));
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      const auto pair = [&](int i) TW_LAMBDA -> std::uint32_t& {
        return rows_[i / 2].pairs[i % 2 * 2 + r];
      };
      float factor = fabsf(k_scale);
      if constexpr (std::is_same_v<Element, BFloat16>)
        factor *= cuda::rescale_row_to_half<2 * kSteps>(pair);
      factors_[r] = factor < kTiny ? kTiny : factor;
      TW_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i) pair(i) ^= k_scale < 0 ? 0x80008000U : 0;
    });
    if constexpr (!Config::kQueriesInRegisters) {
      TW_UNROLL
      for (int step = 0; step < kSteps; ++step)
        ptx::store_matrices(Tile::step(block, 0, 2 * step), rows_[step]);
    }
  }

  const ServingArguments& arguments_;
  Tile& tile_;
  const int group_;
  PerRow<Scores> factors_;
  ptx::Matrices rows_[kSteps];
};

}  // namespace tw::sm90
