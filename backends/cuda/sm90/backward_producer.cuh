// The producer warpgroup of the backward kernel. One warp claims jobs and loads their rows, one
// loads their keys, and two take turns at sending dQ off.
#pragma once

#include "cuda/ptx/atomic.cuh"
#include "cuda/sm90/backward_state.cuh"
#include "cuda/sm90/tile_moves.cuh"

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
    if (warp >= 2) add_d_queries(warp - 2);
  }

 private:
  using Job = typename Config::Job;
  using Terms = typename Config::Terms;

  // Even a block's first job is claimed, so one that waits for its turn waits for a running block.
  TW_DEVICE void schedule_and_load_rows() {
    Cursor<Config::kStages> slot;
    for (Cursor<kKeyJobStages> job_slot;; job_slot.advance()) {
      ptx::MBarrier& posted = shared_.job_pipeline.acquire(job_slot);
      Job& job = shared_.jobs[job_slot.stage];
      if (cuda::lane_index() == 0) {
        claim(job);
        posted.arrive();
      }
      __syncwarp();
      if (job.batch == kNoJob) return;
      for_each_step(job, [&](cuda::Step step) TW_LAMBDA {
        load_rows(job, step, slot);
        slot.advance();
      });
    }
  }

  TW_DEVICE void claim(Job& job) const {
    for (;;) {
      const unsigned index = atomicAdd(workspace_.claimed(), 1U);
      if (index >= arguments_.schedule.size()) break;
      job = Job::of(problem_, arguments_.schedule[index]);
      // A packed sequence may be given more tiles than it has.
      if (job.first_key < job.sequence.key_rows.size()) return;
    }
    job.batch = kNoJob;
  }

  TW_DEVICE void load_rows(const Job& job, cuda::Step step, Cursor<Config::kStages> slot) {
    auto& [q, d_out] = shared_.rows[slot.stage];
    const ptx::BoxCorner at{0, job.sequence.query_rows.begin + step.first_row, step.head,
                            job.batch};
    const auto start = [&](ptx::MBarrier& landed) TW_LAMBDA {
      landed.arrive_expecting(2 * Config::RowTile::kBytes + Terms::kBytes);
      start_load(q, arguments_.q, at, landed, ptx::L2Policy::kNormal);
      start_load(d_out, arguments_.d_out, at, landed, ptx::L2Policy::kNormal);
      ptx::bulk_load(ptx::shared_address(&shared_.terms[slot.stage]),
                     workspace_.terms(job.place(step)).shifts, Terms::kBytes, landed);
    };
    const Interval live = job.sequence.rows_seeing_any(job.sequence.keys);
    load(start, live + -step.first_row, problem_.packed_queries.rows - at.row,
         shared_.row_pipeline.acquire(slot), shared_.ragged_rows_landed, q, d_out);
  }

  // A slot may be free only when the last job ends, so L2 holds the tiles until then.
  TW_DEVICE void load_keys() {
    Cursor<Config::kKeySlots> slot;
    for_each_job([&](const Job& job) TW_LAMBDA {
      if (job.rows.empty()) return;
      const ptx::BoxCorner at{0, job.sequence.key_rows.begin + job.first_key, job.kv_head,
                              job.batch};
      if (ptx::elect_one()) {
        prefetch_tile<typename Config::KeyTile>(arguments_.v, at);
        prefetch_tile<typename Config::KeyTile>(arguments_.k, at);
      }
      for (int tensor = 0; tensor < 2; ++tensor, slot.advance()) {
        auto& tile = shared_.keys[slot.stage];
        const auto start = [&](ptx::MBarrier& landed) TW_LAMBDA {
          landed.arrive_expecting(Config::KeyTile::kBytes);
          start_load(tile, tensor == 0 ? arguments_.v : arguments_.k, at, landed,
                     ptx::L2Policy::kEvictFirst);
        };
        load(start, job.sequence.keys + -job.first_key, problem_.packed_keys.rows - at.row,
             shared_.key_pipeline.acquire(slot), shared_.ragged_keys_landed, tile);
      }
    });
  }

  // Loads tiles, with zeros outside the `live` rows. TMA gives them only from `present` on.
  template <class Start, class... Tiles>
  TW_DEVICE void load(Start start, Interval live, int present, ptx::MBarrier& filled,
                      ptx::MBarrier& landed, Tiles&... tiles) {
    constexpr int kRows = (Tiles::kRows + ...) / sizeof...(Tiles);
    const bool ragged = !live.contains({0, smaller(present, kRows)});
    if (ptx::elect_one()) start(ragged ? landed : filled);
    __syncwarp();
    if (!ragged) return;
    landed.wait(ragged_parity_);
    ragged_parity_ ^= 1;
    (zero_rows(tiles, {0, live.begin}), ...);
    (zero_rows(tiles, {live.end, kRows}), ...);
    filled.warp_arrive();
  }

  // Waiting for another block's share, and then for one's own to arrive, takes longer than a step;
  // hence two warps.
  TW_DEVICE void add_d_queries(int steps_to_skip) {
    Cursor<Config::kStages> slot;
    for_each_job([&](const Job& job) TW_LAMBDA {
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
    if (turn == 0 || problem_.deterministic) {
      ptx::tma_complete_stores();
      ptx::raise_count(arrived);
    }
  }

  template <class Body>
  TW_DEVICE static void for_each_step(const Job& job, Body body) {
    cuda::Step step = job.first_step();
    for (int steps = job.steps(); steps > 0; --steps, step = job.after(step)) body(step);
  }

  template <class Body>
  TW_DEVICE void for_each_job(Body body) {
    for (Cursor<kKeyJobStages> slot;; slot.advance()) {
      shared_.job_pipeline.wait(slot);
      if (shared_.jobs[slot.stage].batch == kNoJob) return;
      body(shared_.jobs[slot.stage]);
      __syncwarp();
      shared_.job_pipeline.release(slot);
    }
  }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  const cuda::Workspace& workspace_;
  BackwardShared<Config>& shared_;
  std::uint32_t ragged_parity_ = 0;
};

}  // namespace tw::sm90
