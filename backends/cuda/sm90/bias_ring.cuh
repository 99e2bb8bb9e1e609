// A pipeline that streams a 16-bit bias through shared memory, in cells of 64 rows by 64 keys. Each
// cell goes to one consumer warpgroup, and the consumers take the cells in rotation.
//
// A bias has whatever row length its model's input had, and TMA needs rows that are aligned to 16
// bytes. So producer warps copy, by cp.async, the aligned chunks that cover each row of a cell. The
// row then starts at its address modulo 16, its skew, which is the same for rows that are 8 apart.
#pragma once

#include "core/scores.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/warpgroup.cuh"
#include "cuda/tile/shared_tile.hpp"
#include "cuda/tma/pipeline.cuh"

namespace tw::sm90 {

inline constexpr int kBiasCellSide = kGroupRows;

// kWarps producer warps, one or two, share the copying of each cell.
template <class Element, int kCells, int kWarps>
class BiasRing {
 public:
  using Slot = PipelineState<kCells>;

  TW_DEVICE void init() { pipeline_.init(kGroupWarps, kWarps * cuda::kWarpSize); }

  // For producer warp `part`. `corner` is the cell's first score. Outside the bias it has zeros.
  TW_DEVICE void load(const Problem& problem, TileCoord corner, Slot& slot, int part) {
    const std::int64_t stride = problem.bias.row_stride * sizeof(Element);
    const auto* first = reinterpret_cast<const char*>(entry_at(problem, corner));
    const int row_bytes = smaller(problem.keys - corner.key, kBiasCellSide) * int{sizeof(Element)};
    const int rows = row_bytes > 0 ? problem.queries - corner.row : 0;
    ptx::MBarrier& full = pipeline_.acquire(slot);

    // One chunk of kCount rows that are 8 apart.
    const auto copy = [&](int row, int chunk, int count) TW_LAMBDA {
      const char* source = first + row * stride;
      const int offset = chunk * cuda::kChunkBytes - skew_of(source);
      const int bytes = clamped(row_bytes - offset, 0, cuda::kChunkBytes);
      const std::uint32_t destination =
          ptx::shared_address(cells_[slot.stage]) + row * kPitch + chunk * cuda::kChunkBytes;
      source += offset;
      TW_UNROLL
      for (int i = 0; i < count; ++i, source += 8 * stride)
        ptx::copy_async(destination + 8 * i * kPitch, source, row + 8 * i < rows ? bytes : 0);
    };
    const int lane = cuda::lane_index();
    TW_NO_UNROLL
    for (int half = part; half < 2; half += kWarps) {
      copy(4 * half + lane / kRowChunks, lane % kRowChunks, kBiasCellSide / 8);
      if (skew_of(first) != 0 || stride % cuda::kChunkBytes != 0)
        copy(half * cuda::kWarpSize + lane, kRowChunks, 1);
    }
    full.arrive_after_copies();
    slot.advance();
  }

  // For a consumer warp: turns its scores into logits. They start at `at`, which is `row` and `key`
  // within the cell. Afterwards the slot is this consumer's next.
  template <int kConsumers, class Scores>
  TW_DEVICE void add_to(Scores& scores, const TypedProblem<float>& problem, TileCoord at, int row,
                        int key, Slot& slot) {
    const float unit = problem.scales.unit;
    at.key -= key;
    const Element* row_start = entry_at(problem, at);
    const unsigned char* first = cells_[slot.stage] + row * kPitch + key * sizeof(Element);
    pipeline_.wait(slot);
    for_each_element(scores, [&](float& score, int r, int c) TW_LAMBDA {
      const int down = Scores::row_offset(r);
      const int skew = skew_of(row_start + down % 8 * problem.bias.row_stride);
      const auto* entries = reinterpret_cast<const Element*>(first + skew + down * kPitch);
      score = biased<ptx::Math>(score, unit, entries[Scores::column_offset(c)]);
    });
    __syncwarp();
    pipeline_.release(slot);
    slot.advance(kConsumers);
  }

 private:
  static constexpr int kRowChunks = kBiasCellSide * sizeof(Element) / cuda::kChunkBytes;
  static constexpr int kPitch = (kRowChunks + 1) * cuda::kChunkBytes;

  TW_DEVICE static const Element* entry_at(const Problem& problem, TileCoord at) {
    return problem.bias.at<const Element>(at.batch, at.head, at.row) + at.key;
  }
  TW_DEVICE static int skew_of(const void* entry) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(entry) % cuda::kChunkBytes);
  }

  alignas(cuda::kChunkBytes) unsigned char cells_[kCells][kBiasCellSide * kPitch];
  Pipeline<kCells> pipeline_;
};

// A kernel that stages no bias.
template <class Element, int kWarps>
class BiasRing<Element, 0, kWarps> {
 public:
  using Slot = PipelineState<1>;

  TW_DEVICE void init() {}
};

}  // namespace tw::sm90
