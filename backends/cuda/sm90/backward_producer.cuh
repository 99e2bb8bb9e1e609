// The producer warpgroup of the backward kernel. One warp claims jobs and loads their rows, one
// loads their keys, and two take turns at sending dQ off, if it is summed here.
#pragma once

#include "cuda/ptx/atomic.cuh"
#include "cuda/sm90/backward_state.cuh"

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
    if (warp >= 2 && Config::kSumsQueries) add_d_queries(warp - 2);
  }

 private:
  using Job = typename Config::Job;
  using Terms = typename Config::Terms;

  // Even a block's first job is claimed, so one that waits for its turn waits for a running block.
  TW_DEVICE void schedule_and_load_rows() {
    CleanLoader loader(shared_.ragged_rows_landed);
    Cursor<Config::kStages> slot;
    const auto load_steps = [&](const Job& job) TW_LAMBDA {
      for_each_step(job, [&](cuda::Step step) TW_LAMBDA {
        load_rows(loader, job, step, slot);
        slot.advance();
      });
    };
    shared_.jobs.lead([&](Job& job) TW_LAMBDA { return claim(job); }, load_steps);
  }

  TW_DEVICE bool claim(Job& job) const {
    for (;;) {
      const unsigned index = atomicAdd(workspace_.claimed(), 1U);
      if (index >= arguments_.schedule.size()) return false;
      job = Job::of(problem_, arguments_.schedule[index]);
      // A packed sequence may be given more tiles than it has.
      if (job.first_key < job.sequence.key_rows.size()) return true;
    }
  }

  TW_DEVICE void load_rows(CleanLoader& loader, const Job& job, cuda::Step step,
                           Cursor<Config::kStages> slot) {
    constexpr bool kTogether = Config::kSumsQueries;
    auto& [q, d_out] = shared_.rows[slot.stage];
    const ptx::BoxCorner at{0, job.sequence.query_rows.begin + step.first_row, step.head,
                            job.batch};
    const LiveRows rows{job.sequence.rows_seeing_any(job.sequence.keys) + -step.first_row,
                        problem_.packed_queries.rows - at.row};
    const auto start = [&](ptx::MBarrier& landed) TW_LAMBDA {
      landed.arrive_expecting((kTogether ? 2 : 1) * Config::RowTile::kBytes + Terms::kBytes);
      start_load(q, arguments_.q, at, landed, ptx::L2Policy::kNormal);
      if (kTogether) start_load(d_out, arguments_.d_out, at, landed, ptx::L2Policy::kNormal);
      ptx::bulk_load(ptx::shared_address(&shared_.terms[slot.stage]),
                     workspace_.terms(job.place(step)).shifts, Terms::kBytes, landed);
    };
    if constexpr (kTogether) {
      loader.load(start, rows, shared_.row_pipeline.acquire(slot), q, d_out);
    } else {
      loader.load_tile(d_out, arguments_.d_out, at, rows, shared_.d_out_pipeline.acquire(slot),
                       ptx::L2Policy::kNormal);
      loader.load(start, rows, shared_.row_pipeline.acquire(slot), q);
    }
  }

  // A slot may be free only when the last job ends, so L2 holds the tiles until then.
  TW_DEVICE void load_keys() {
    CleanLoader loader(shared_.ragged_keys_landed);
    Cursor<Config::kKeySlots> slot;
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      if (job.rows.empty()) return;
      const ptx::BoxCorner at{0, job.sequence.key_rows.begin + job.first_key, job.kv_head,
                              job.batch};
      if (ptx::elect_one()) {
        prefetch_tile<typename Config::KeyTile>(arguments_.v, at);
        prefetch_tile<typename Config::KeyTile>(arguments_.k, at);
      }
      for (int tensor = 0; tensor < 2; ++tensor, slot.advance()) {
        loader.load_tile(shared_.keys[slot.stage], tensor == 0 ? arguments_.v : arguments_.k, at,
                         {job.sequence.keys + -job.first_key, problem_.packed_keys.rows - at.row},
                         shared_.key_pipeline.acquire(slot), ptx::L2Policy::kEvictFirst);
      }
    });
  }

  // Waiting for another block's share, and then for one's own to arrive, takes longer than a step;
  // hence two warps.
  TW_DEVICE void add_d_queries(int steps_to_skip) {
    Cursor<Config::kStages> slot;
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      for_each_step(job, [&](cuda::Step step) TW_LAMBDA {
        if (steps_to_skip == 0 && cuda::lane_index() == 0) add_d_query(job, step, slot);
        steps_to_skip ^= 1;
        slot.advance();
      });
    });
  }

  // The first key tile stores its share, which spares zeroing the sums and reading those zeros
  // back. The others wait for that one alone; or in deterministic mode, for all that come before
  // them.
  TW_DEVICE void add_d_query(const Job& job, cuda::Step step, Cursor<Config::kStages> slot) const {
    constexpr int kStripBytes = cuda::kStripRows * Config::kHeadSize * sizeof(float);
    const int rows = smaller(job.sequence.query_rows.size() - step.first_row, Config::kRowTile);
    const int bytes = ceil_div(rows, cuda::kStripRows) * kStripBytes;
    const std::uint32_t share = ptx::shared_address(&shared_.rows[slot.stage]);
    const unsigned turn = job.turn(step);
    unsigned* arrived = workspace_.turn(job.place(step));
    if (turn > 0) {
      ptx::wait_for_count(arrived, problem_.deterministic ? turn : 1);
      ptx::fence_async_global();
    }
    shared_.d_q_staged[slot.stage].wait(slot.lap);
    ptx::fence_async_proxy();  // One fence here spares the consumers theirs.
    if (turn == 0) {
      ptx::bulk_store(workspace_.sums(job.place(step)), share, bytes);
    } else {
      ptx::bulk_add(workspace_.sums(job.place(step)), share, bytes);
    }
    ptx::tma_drain_stores();
    shared_.row_pipeline.drained[slot.stage].arrive();
    if (turn == 0 || problem_.deterministic || arguments_.pass.counted_shares != 0) {
      ptx::tma_complete_stores();
      ptx::raise_count(arrived);
    }
  }

  template <class Body>
  TW_DEVICE static void for_each_step(const Job& job, Body body) {
    cuda::Step step = job.first_step();
    for (int steps = job.steps(); steps > 0; --steps, step = job.after(step)) body(step);
  }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  const cuda::Workspace& workspace_;
  BackwardShared<Config>& shared_;
};

}  // namespace tw::sm90
