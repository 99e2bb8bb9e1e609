// The producer warpgroup of the backward kernel:
//
//   warp 0       takes jobs, and loads their Q and dO
//   warp 1       loads their K and V and any bias, and writes the padding's zeros
//   warps 2, 3   alternate at adding dQ to its accumulator in global memory
//
// Where dQ has a kernel of its own, warp 2 loads dO instead, so that Q never waits behind it.
#pragma once

#include <climits>

#include "cuda/ptx/atomic.cuh"
#include "cuda/sm90/backward/clean_loader.cuh"
#include "cuda/sm90/backward/padding.cuh"
#include "cuda/sm90/backward/row_loader.cuh"
#include "cuda/sm90/backward/state.cuh"

namespace tw::sm90 {

template <class Config>
class BackwardProducer {
 public:
  TW_DEVICE BackwardProducer(const BackwardArguments& arguments, BackwardShared<Config>& shared)
      : arguments_(arguments),
        problem_(arguments.pass.problem),
        workspace_(arguments.pass.workspace),
        shared_(shared) {}

  TW_DEVICE void run(int warp) {
    if (warp == 0) schedule_and_load_rows();
    if (warp == 1) load_keys();
    if (warp == 2 && !Config::kReducesDq) load_d_out();
    if (warp >= 2 && Config::kReducesDq) {
      ptx::wait_for_previous_grid();  // The preprocess may still be running.
      ptx::start_next_grid();  // The postprocess reads semaphores, which have been zeroed by now.
      add_d_queries(warp - 2);
    }
  }

 private:
  using Job = typename Config::Job;
  using Turn = cuda::Turn;
  using Early = LongTiles<kCellColumns, Config::kKeyTile>;

  TW_DEVICE void schedule_and_load_rows() {
    RowLoader<Config> loader(arguments_, shared_, shared_.ragged_rows_landed);
    const Early early = long_tiles();
    const cuda::KeyTileList& list = workspace_.key_tiles();
    JobClaims claims(workspace_.next_key_block(), early.size() + arguments_.scheduler.size());
    const auto claim = [&](Job& job) TW_LAMBDA {
      for (unsigned index = 0; claims.take(index);) {
        KeyBlock block;
        if (Config::kListsTiles && list.capacity() != 0) {
          const SequenceRun run = list.runs()[arguments_.scheduler.tile_of_head(index)];
          if (run.tiles == 0) break;
          block = arguments_.scheduler.block_in(run, index);
        } else if (!find_block(early, index, block)) {
          continue;
        }
        job = Job::of(arguments_.pass, block);
        // A packed sequence may be given more tiles than it has.
        if (job.first_key < job.sequence.key_rows.size()) return true;
      }
      return false;
    };
    shared_.jobs.lead(claim, [&](const Job& job) TW_LAMBDA { loader.load_rows(job); });
  }

  TW_DEVICE void load_d_out() {
    RowLoader<Config> loader(arguments_, shared_, shared_.ragged_d_out_landed);
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA { loader.load_d_out(job); });
  }

  // Deterministic sums need the key tiles to start in order. And where the heads of a group differ,
  // a job has no one mask to say how long it is.
  [[nodiscard]] TW_DEVICE Early long_tiles() const {
    if (!Config::kSparse || (Config::kReducesDq && problem_.deterministic)) return {};
    const int heads = problem_.kv_heads * arguments_.pass.splits.count();
    const bool has_own_mask = problem_.group_size() == 1 && heads == problem_.heads;
    if (problem_.cells.differs_by_head() && !has_own_mask) return {};
    if (arguments_.scheduler.size() == gridDim.x) return {};
    return {problem_.cells, problem_.batch, heads};
  }

  // False if another index has this tile. Each split of a head counts as a head of its own.
  TW_DEVICE bool find_block(const Early& early, unsigned index, KeyBlock& block) const {
    if (index >= early.size()) {
      block = arguments_.scheduler[index - early.size()];
      return !early.contains(problem_.cells, {block.batch, block.kv_head, block.first_key});
    }
    typename Early::Place place;
    const bool is_own = early.find(problem_.cells, index, place);
    const int splits = arguments_.pass.splits.count();
    block = {place.batch, place.head / splits, place.first, place.head % splits};
    return is_own;
  }

  // A stage may not be empty until the last job ends, so the tiles are prefetched into L2.
  TW_DEVICE void load_keys() {
    CleanLoader loader(shared_.ragged_keys_landed);
    PipelineState<Config::kKeySlots> slot;
    typename Config::Bias::Slot bias_slot;
    [[maybe_unused]] GradientPadding<Config> padding(arguments_);
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      if (Config::kSparse ? job.walk.count() == 0 : job.walk.rows.empty()) return;
      const ptx::BoxCorner at{0, job.sequence.key_rows.begin + job.first_key, job.kv_head,
                              job.batch};
      if (ptx::elect_one()) {
        prefetch_tile<typename Config::ValueTile>(arguments_.v, at);
        prefetch_tile<typename Config::KeyTile>(arguments_.k, at);
      }
      const Interval live = job.live_keys(problem_);
      const auto load = [&](auto& tile, const CUtensorMap& map) TW_LAMBDA {
        loader.load_tile(tile, map,
                         {at, {live - job.first_key, problem_.packed_keys.rows - at.row}},
                         shared_.key_pipeline.acquire(slot), ptx::L2Policy::kEvictFirst);
        slot.advance();
      };
      load(shared_.values(slot.stage), arguments_.v);
      load(shared_.keys[slot.stage], arguments_.k);
      if constexpr (Config::kBiasCells > 0) {
        const int batch = job.batch;
        const int key = job.first_key;
        for_each_query_tile(job.walk, [&](HeadTile tile) TW_LAMBDA {
          const auto corner =
              Config::Bias::Corner::of(problem_, {batch, tile.head, tile.first_row, key});
          TW_NO_UNROLL
          for (int across = 0; across < Config::kKeyTile; across += kBiasCellSide)
            shared_.bias.load(problem_, corner.moved(problem_, 0, across), bias_slot, 0);
        });
      }
      // Two rows of zeros for each row that the job visits spread the writing over the GEMMs.
      if constexpr (Config::kListsTiles)
        padding.write(2 * (job.walk.count() + 1) * Config::kQueryTile);
    });
    if constexpr (Config::kListsTiles) padding.write(INT_MAX);
  }

  // Waiting on the semaphore, and then for the bulk reduction to complete, takes longer than the
  // consumers need for a query tile. So two warps alternate.
  TW_DEVICE void add_d_queries(int skips_next) {
    PipelineState<Config::kStages> slot;
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      for (int left = job.walk.count(); left > 0; --left, skips_next ^= 1, slot.advance()) {
        if (skips_next != 0 || cuda::lane_index() != 0) continue;
        shared_.row_pipeline.wait(slot);  // The stage says which tile it holds.
        add_d_query(job, shared_.tiles[slot.stage], slot);
      }
    });
  }

  // The first key tile stores its contribution, which spares zeroing the accumulator and reading
  // those zeros back. The others wait on the semaphore for that one alone, or in deterministic mode
  // for all that come before them.
  TW_DEVICE void add_d_query(const Job& job, HeadTile tile,
                             PipelineState<Config::kStages> slot) const {
    if (arguments_.pass.writes_dq_directly(job.sequence.key_rows)) {
      shared_.d_q_staged[slot.stage].wait(slot.phase);
      return shared_.row_pipeline.empty[slot.stage].arrive();
    }
    constexpr int kStripBytes = cuda::kStripRows * Config::kHeadSize * sizeof(float);
    const int rows = smaller(job.sequence.query_rows.size() - tile.first_row, Config::kQueryTile);
    const int bytes = ceil_div(rows, cuda::kStripRows) * kStripBytes;
    const std::uint32_t staged = ptx::shared_address(&shared_.rows[slot.stage]);
    unsigned* semaphore = workspace_.semaphore(job.place(tile));
    const Turn turn = await_turn(job, tile, semaphore, slot);
    ptx::fence_async_proxy();  // One fence here spares the consumers theirs.
    if (turn.after == 0) {
      ptx::bulk_store(workspace_.dq_accumulator(job.place(tile)), staged, bytes);
    } else {
      ptx::bulk_add(workspace_.dq_accumulator(job.place(tile)), staged, bytes);
    }
    ptx::tma_drain_stores();
    shared_.row_pipeline.empty[slot.stage].arrive();
    if (turn.after == 0 || problem_.deterministic || arguments_.pass.contributions != 0) {
      ptx::tma_complete_stores();
      ptx::raise_count(semaphore, turn.step);
    }
  }

  // Also waits for the contribution to be staged. Under a block mask key tiles start in any order,
  // so the first is whichever sets a flag in the semaphore. It does so only once it has nothing
  // more to wait for, or two blocks could each hold a tile that the other needs.
  TW_DEVICE Turn await_turn(const Job& job, HeadTile tile, unsigned* semaphore,
                            PipelineState<Config::kStages> slot) const {
    constexpr unsigned kClaimed = 1U << 31;
    const auto await = [&](unsigned count) TW_LAMBDA {
      ptx::wait_for_count(semaphore, count);
      ptx::fence_async_global();
    };
    if (Config::kSparse && !problem_.deterministic) {
      const bool is_stored = ptx::read_count(semaphore) > kClaimed;
      if (is_stored) ptx::fence_async_global();
      shared_.d_q_staged[slot.stage].wait(slot.phase);
      if (is_stored) return {1, 1};
      if (ptx::claim_flag(semaphore, kClaimed)) return {0, 1};
      await(kClaimed + 1);
      return {1, 1};
    }
    const Turn turn = job.turn(problem_, tile);
    if (turn.after > 0) await(problem_.deterministic ? turn.after : 1);
    shared_.d_q_staged[slot.stage].wait(slot.phase);
    return turn;
  }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  const cuda::Workspace& workspace_;
  BackwardShared<Config>& shared_;
};

}  // namespace tw::sm90
