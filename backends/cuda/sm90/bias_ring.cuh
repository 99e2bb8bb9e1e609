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

  // The first entry of a cell, and how many rows and keys the bias has from there on.
  struct Corner {
    const Element* entry;
    int rows;
    int keys;

    TW_DEVICE static Corner of(const Problem& problem, TileCoord at) {
      return {entry_at(problem, at), problem.queries - at.row, problem.keys - at.key};
    }
    [[nodiscard]] TW_DEVICE Corner moved(const Problem& problem, int down, int across) const {
      return {entry + down * problem.bias.row_stride + across, rows - down, keys - across};
    }
  };

  // For producer warp `part`. Outside the bias the cell has zeros. One warp's instructions follow
  // each other slowly beside the consumers', so a cell in the interior takes as few as it can.
  TW_DEVICE void load(const Problem& problem, Corner corner, Slot& slot, int part) {
    const std::int64_t stride = problem.bias.row_stride * sizeof(Element);
    const auto* first = reinterpret_cast<const char*>(corner.entry);
    const bool is_skewed = (skew_of(first) | stride % cuda::kChunkBytes) != 0;
    const std::uint32_t cell = ptx::shared_address(cells_[slot.stage]);
    // Calls copy(destination, source, row, offset in the row) for each of this lane's chunks.
    const auto for_each_chunk = [&](auto copy) TW_LAMBDA {
      const auto column_of = [&](int row, int chunk, int count) TW_LAMBDA {
        const char* source = first + row * stride;
        const int offset = chunk * cuda::kChunkBytes - skew_of(source);
        source += offset;
        TW_UNROLL
        for (int i = 0; i < count; ++i, row += 8, source += 8 * stride)
          copy(cell + row * kPitch + chunk * cuda::kChunkBytes, source, row, offset);
      };
      const int lane = ptx::fresh_thread_index() & (cuda::kWarpSize - 1);
      TW_NO_UNROLL
      for (int turn = 0; turn < 2 / kWarps; ++turn) {
        column_of(4 * (part + turn) + lane / kRowChunks, lane % kRowChunks, kBiasCellSide / 8);
        if (is_skewed) column_of((part + turn) * cuda::kWarpSize + lane, kRowChunks, 1);
      }
    };

    ptx::MBarrier& full = pipeline_.acquire(slot);
    if (TW_RARELY(corner.rows < kBiasCellSide ||
                  corner.keys < kBiasCellSide + (is_skewed ? 8 : 0))) {
      const int rows = corner.keys > 0 ? corner.rows : 0;
      const int row_bytes = smaller(corner.keys, kBiasCellSide) * int{sizeof(Element)};
      for_each_chunk(
          [&](std::uint32_t destination, const char* source, int row, int offset) TW_LAMBDA {
            ptx::copy_async(destination, source,
                            row < rows ? clamped(row_bytes - offset, 0, cuda::kChunkBytes) : 0);
          });
    } else {
      for_each_chunk([&](std::uint32_t destination, const char* source, int, int)
                         TW_LAMBDA { ptx::copy_async_streaming(destination, source); });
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
  struct Corner {};

  TW_DEVICE void init() {}
};

}  // namespace tw::sm90
