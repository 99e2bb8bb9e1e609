// The pair of fp32 tensors that a backward stage streams, split once into their bf16 terms. Every
// team streams the same rows, so splitting them on the way in would repeat that work in each.
#pragma once

#include <cstddef>

#include "kokkos/gpu/run_reader.hpp"

namespace tw::kokkos {

// In the workspace. A row is groups of columns, each with its three terms one after another.
struct TermPlanes {
  static constexpr int kTerms = 3;
  static constexpr int kGroup = 32;

  // Of a column's first term in its row.
  TW_INLINE static constexpr int place_of(int column) {
    return column + (kTerms - 1) * (column & -kGroup);
  }

  View tensors[2];
  int batch, heads, rows;

  // Of k and v, or else of q and d_out.
  TermPlanes(const Problem& problem, bool of_keys, void* memory) {
    const Packing& packing = of_keys ? problem.packed_keys : problem.packed_queries;
    batch = packing.starts ? 1 : problem.batch;
    heads = of_keys ? problem.kv_heads : problem.heads;
    rows = packing.rows;
    auto* first = static_cast<BFloat16*>(memory);
    for (int t = 0; t < 2; ++t) {
      const int size = t == 0 ? problem.head_size : problem.value_size;
      const std::int64_t row_stride = place_of(ceil_div(size, kGroup) * kGroup);
      const std::int64_t head_stride = rows * row_stride;
      tensors[t] = {first, packing.starts ? 0 : heads * head_stride, head_stride, row_stride, 1};
      if (first != nullptr) first += head_stride * heads * batch;
    }
  }

  // The two pairs take turns in the same memory.
  static std::size_t bytes(const Problem& problem) {
    const auto of = [&](bool of_keys) {
      const TermPlanes planes(problem, of_keys, nullptr);
      const std::int64_t of_head = planes.tensors[0].head_stride + planes.tensors[1].head_stride;
      return sizeof(BFloat16) * of_head * planes.heads * planes.batch;
    };
    return larger(of(true), of(false));
  }
};

// The stage that fills them, as a league of teams: see work.hpp. A team takes some rows of a head.
template <MatrixUnit Unit>
class SplitWork {
 public:
  struct Tiles {
    struct Scratch {};
    static constexpr int kThreads = 256;
    static constexpr int kTeamsPerSm = 4;
  };
  static constexpr const char* kLabel = "tilewise::split";

  SplitWork(const Problem& problem, bool of_keys, void* memory)
      : planes_(problem, of_keys, memory),
        sources_{of_keys ? problem.k : problem.q, of_keys ? problem.v : problem.d.out},
        sizes_{problem.head_size, problem.value_size} {}

  [[nodiscard]] std::int64_t teams() const {
    return std::int64_t{planes_.batch} * planes_.heads * ceil_div(planes_.rows, kRows);
  }

  template <class Team>
  TW_INLINE void operator()(const Team& team, typename Tiles::Scratch& /*scratch*/) const {
    const int head = team.league_rank() % planes_.heads;
    const int tile = team.league_rank() / planes_.heads;
    const int tiles = ceil_div(planes_.rows, kRows);
    const Interval span = (Interval{0, kRows} + tile % tiles * kRows).within({0, planes_.rows});
    const Block rows{tile / tiles, head, 0, span, span};
    TW_UNROLL
    for (int t = 0; t < 2; ++t) {
      const int chunks = ceil_div(sizes_[t], kChunkColumns);
      for (int i = team.team_rank(); i < span.size() * chunks; i += Tiles::kThreads)
        split(t, rows, {i / chunks, i % chunks});
    }
  }

 private:
  static constexpr int kRows = 64;

  TW_INLINE void split(int t, const Block& rows, ChunkPlace at) const {
    RunReader<Unit, float, 1, 1> reader;
    reader.read({sources_[t], rows, rows.owned.begin}, {0, sizes_[t]}, 1,
                [&](int) TW_LAMBDA { return at; });
    const auto terms =
        Splitting<Unit, float>::template of</*kKeepsInfinity=*/true>(reader.at(0, 0));
    auto* first = rows.row<BFloat16>(planes_.tensors[t], rows.owned.begin + at.row) +
                  TermPlanes::place_of(at.chunk * kChunkColumns);
    TW_UNROLL
    for (int term = 0; term < TermPlanes::kTerms; ++term)
      *reinterpret_cast<Chunk*>(first + term * TermPlanes::kGroup) = terms.at[term];
  }

  TermPlanes planes_;
  // NOLINTBEGIN(modernize-use-default-member-init): it takes the parameters for constants.
  View sources_[2];
  int sizes_[2];
  // NOLINTEND(modernize-use-default-member-init)
};

}  // namespace tw::kokkos
