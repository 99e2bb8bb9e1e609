// How the wide kernel's score group loads a job's Q: 512 columns into its registers, and any others
// into shared memory.
#pragma once

#include "cuda/sm90/wide/state.cuh"
#include "cuda/tile/epilogue.cuh"

namespace tw::sm90 {

// A quad loads 64 bytes of a row, and transposes them into two steps of the A operand.
template <class Config>
TW_DEVICE void load_queries(typename Config::Queries& queries,
                            const typename Config::QueryTail& tail,
                            const ServingArguments& arguments, const WideJob& job) {
  using Element = typename Config::Element;
  const Problem& problem = arguments.problem;
  constexpr int kQuadColumns = 32;
  const int first = cuda::lane_index() % 4 * Config::KeyTile::kChunkColumns;
  const auto word = [&](int r, int column, int i) TW_LAMBDA -> std::uint32_t& {
    return queries[column / 16 + i / 2].pairs[i % 2 * 2 + r];
  };
  const auto put = [&](int r, int column, uint4 words) TW_LAMBDA {
    word(r, column, 0) = words.x;
    word(r, column, 1) = words.y;
    word(r, column, 2) = words.z;
    word(r, column, 3) = words.w;
  };
  for_each_row<typename Config::Scores>([&](int r) TW_LAMBDA {
    const auto [token, head] = row_of(arguments, job, held_row(r));
    const bool in_use = token < job.sequence.queries;
    const Element* row =
        problem.q.at<const Element>(job.batch, head,
                                    job.sequence.query_rows.begin + (in_use ? token : 0)) +
        first;
    const int columns = in_use ? problem.head_size - first : 0;
    TW_UNROLL
    for (int column = 0; column < Config::kHeldColumns; column += kQuadColumns)
      put(r, column, ptx::load_global(row + column, column < columns));
    TW_UNROLL
    for (int part = 0; part < Config::kHeadSize - Config::kHeldColumns; part += kQuadColumns) {
      // Neighbouring rows start at opposite halves, and so meet different banks.
      const int column = part ^ (held_row(r) % 2 * kQuadColumns);
      const int chunk = (column + first) / Config::KeyTile::kChunkColumns;
      ptx::copy_async(ptx::shared_address(&tail) + Config::QueryTail::offset(held_row(r), chunk),
                      row + Config::kHeldColumns + column, Config::kHeldColumns + column < columns);
    }
  });
  for_each_row<typename Config::Scores>([&](int r) TW_LAMBDA {
    TW_UNROLL
    for (int column = 0; column < Config::kHeldColumns; column += kQuadColumns) {
      std::uint32_t words[]{word(r, column, 0), word(r, column, 1), word(r, column, 2),
                            word(r, column, 3)};
      put(r, column, cuda::transpose_in_quad(words));
    }
  });
  if constexpr (Config::kHeadSize > Config::kHeldColumns) {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::barrier_sync(kScoreGroup, kGroupThreads);  // The tail of Q has landed.
  }
}

}  // namespace tw::sm90
