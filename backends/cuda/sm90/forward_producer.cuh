// The producer warpgroup. Each of its four warps moves one tensor and blocks only on that tensor's
// buffers, so a wait for one never delays another. The Q warp also decides what to do next.
#pragma once

#include "core/unowned.hpp"
#include "cuda/sm90/cache_reader.cuh"

namespace tw::sm90 {

template <class Config>
class Producer {
 public:
  TW_DEVICE Producer(const ForwardArguments& arguments, ForwardShared<Config>& shared)
      : arguments_(arguments), shared_(shared) {}

  TW_DEVICE void run(int warp) {
    if (warp == 0) load_queries();
    if (warp == 1) load_keys();
    if (warp == 2) load_values();
    if (warp == 3) store_outputs();
  }

 private:
  // As for_each_job, for the warp that posts them. Claiming and describing one takes about a step,
  // so a warp that also loaded K would fall behind.
  template <class Body>
  TW_DEVICE void post_each_job(Body body) {
    Cursor<kJobStages> job_slot;
    bool first = true;
    for (unsigned index = blockIdx.x;; index = claim_after(index), job_slot.advance()) {
      // The consumers expect a first job, even if it must be one past the last row.
      QueryTile rows;
      const bool found = find_tile(index, rows);
      if (!found) rows = {0, 0, arguments_.problem.queries};
      const Job job = found || first ? describe(rows) : Job{};
      first = false;
      ptx::MBarrier& posted = shared_.job_pipeline.acquire(job_slot);
      if (ptx::elect_one()) {
        shared_.jobs[job_slot.stage] = job;
        if (Config::kFp8 && job.key_tiles != 0)
          shared_.scales[job_slot.stage] = JobScales::of(arguments_.problem, job);
        posted.arrive();
      }
      if (job.key_tiles == 0) return;
      body(job);
      // Jobs take ring slots in order, so a slot's parity is its job's.
      shared_.job_wanted.wait(job_slot.stage % 2);
    }
  }

  TW_DEVICE unsigned claim_after(unsigned index) const {
    unsigned* claimed = arguments_.agenda.claimed;
    if (claimed == nullptr) return index + gridDim.x;
    ptx::wait_for_previous_grid();  // The one that zeroes the counter.
    const unsigned claim = cuda::lane_index() == 0 ? atomicAdd(claimed, 1) : 0;
    return gridDim.x + cuda::uniform(static_cast<int>(claim));
  }

  // Finds the tile at `index`, or claims others until one has rows to write. False if none is left.
  TW_DEVICE bool find_tile(unsigned& index, QueryTile& tile) const {
    const Schedule<unsigned>& schedule = arguments_.schedule;
    const Stretch* list = arguments_.agenda.list;
    if (list != nullptr) ptx::wait_for_previous_grid();
    for (; index < schedule.size(); index = claim_after(index)) {
      const Stretch stretch =
          list != nullptr ? list[schedule.tile_of_head(index)] : schedule.find(index);
      if (stretch.tiles == 0) break;
      tile = schedule.tile_in(stretch, index);
      tile.first_row -= arguments_.lift;
      if (!is_idle(arguments_.problem, tile)) return true;
    }
    return false;
  }

  TW_DEVICE Job describe(QueryTile tile) const {
    const Problem& problem = arguments_.problem;
    const auto [batch, head, first_row] = tile;
    const Sequence sequence = Sequence::of(problem, batch);
    Interval keys =
        sequence.keys_seen_by_any({larger(first_row, 0), first_row + Config::kQueryTile});
    if (problem.is_paged() && !keys.empty()) keys.begin -= keys.begin % arguments_.box_keys;
    const int tiles = ceil_div(keys.size(), Config::kKeyTile);
    const int skipped = Config::kAscends ? 0 : tiles - 1;
    const int first_key = tiles == 0 ? problem.keys + 1 : keys.begin + skipped * Config::kKeyTile;
    return {larger(tiles, 1),         first_key, batch,   head,
            problem.kv_head_of(head), first_row, sequence};
  }

  TW_DEVICE void load_queries() {
    Cursor<Config::kQueryStages> slot;
    post_each_job([&](const Job& job) TW_LAMBDA {
      if constexpr (Config::kQueryStages == 1 && !Config::kQueryInRegisters) prefetch_queries(job);
      for (int group = 0; group < Config::kConsumers; ++group) {
        load_tile(shared_.q[group][slot.stage], arguments_.q, query_corner(job, group),
                  shared_.q_pipeline[group].acquire(slot), ptx::L2Policy::kEvictFirst);
      }
      slot.advance();
    });
  }

  // A single buffer is free only just before it is needed again, so L2 stands in for a second.
  TW_DEVICE void prefetch_queries(const Job& job) const {
    if (!ptx::elect_one()) return;
    for (int group = 0; group < Config::kConsumers; ++group) {
      prefetch_tile<typename Config::QueryTile>(arguments_.q, query_corner(job, group));
    }
  }

  // The next job is asked for only near the end of this one: late enough to balance the load, and
  // early enough for its first tiles to arrive in time.
  TW_DEVICE void load_keys() {
    Cursor<Config::kStages> slot;
    shared_.for_each_job([&](const Job& job) TW_LAMBDA {
      CacheReader<Config> keys(arguments_, arguments_.k, job);
      const int asking = smaller(job.key_tiles, 2);
      for (int left = job.key_tiles; left > 0; --left, slot.advance()) {
        if (left == asking) shared_.job_wanted.warp_arrive();
        keys.load_next(shared_.k[slot.stage], shared_.k_pipeline, slot,
                       shared_.k_pipeline.filled[slot.stage]);
      }
    });
  }

  // Stray keys are harmless, as their scores are replaced; stray values are not.
  TW_DEVICE void load_values() {
    Cursor<Config::kStages> slot;
    std::uint32_t ragged_parity = 0;
    shared_.for_each_job([&](const Job& job) TW_LAMBDA {
      CacheReader<Config> values(arguments_, arguments_.v, job);
      for (int left = job.key_tiles; left > 0; --left, slot.advance()) {
        const int key = values.key();
        const bool ragged = has_stray_rows(job, key);
        ptx::MBarrier& filled = shared_.v_pipeline.filled[slot.stage];
        values.load_next(shared_.v[slot.stage], shared_.v_pipeline, slot,
                         ragged ? shared_.ragged_v_landed : filled);
        if (ragged) {
          shared_.ragged_v_landed.wait(ragged_parity);
          ragged_parity ^= 1;
          const Interval live = job.sequence.keys + -key;
          zero_rows(shared_.v[slot.stage], {0, smaller(live.begin, Config::kKeyTile)});
          zero_rows(shared_.v[slot.stage], {larger(live.end, 0), Config::kKeyTile});
          filled.warp_arrive();
        }
      }
    });
  }

  // Past the end of a tensor, TMA gives zeros.
  TW_DEVICE bool has_stray_rows(const Job& job, int key) const {
    const Problem& problem = arguments_.problem;
    const int end =
        problem.is_paged() ? problem.keys : problem.packed_keys.rows - job.sequence.key_rows.begin;
    return key < end && !job.sequence.keys.contains({key, smaller(key + Config::kKeyTile, end)});
  }

  // Outputs are stored in a fixed order, so a buffer passes to whichever warpgroup is next in it.
  TW_DEVICE void store_outputs() {
    // There is time for these before the first output is ready.
    UnownedRows<true>::clear_outputs(arguments_.problem,
                                     {static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x),
                                      cuda::lane_index(), cuda::kWarpSize});
    std::uint32_t parity = 0;
    shared_.for_each_job([&](const Job& job) TW_LAMBDA {
      for (int group = 0; group < Config::kConsumers; ++group) {
        shared_.output_staged[group].wait(parity);
        ptx::fence_async_proxy();  // One fence here spares the consumers theirs.
        // A float32 output goes out from the consumer's registers.
        if (arguments_.problem.out_type != DType::kFloat32) store_output(job, group);
        __syncwarp();
        shared_.output_free[(group + Config::kOutputBuffers) % Config::kConsumers].warp_arrive();
      }
      parity ^= 1;
    });
  }

  TW_DEVICE void store_output(const Job& job, int group) const {
    using Tile = typename Config::OutputTile;
    const Problem& problem = arguments_.problem;
    const Tile& tile = shared_.out[group % Config::kOutputBuffers];
    const ptx::BoxCorner corner = query_corner(job, group);
    const int rows = job.sequence.query_rows.end - corner.row;
    if (rows >= smaller(kGroupRows, problem.packed_queries.rows - corner.row)) {
      if (!ptx::elect_one()) return;
      for_each_panel<Tile>(corner, [&](ptx::BoxCorner at, int offset) TW_LAMBDA {
        ptx::tma_store(arguments_.out, at, ptx::shared_address(&tile) + offset);
      });
      return ptx::tma_drain_stores();
    }
    // TMA would run on into the next sequence.
    const int chunk = cuda::lane_index();
    if (chunk * cuda::kChunkColumns >= problem.value_size) return;
    for (int row = 0; row < rows; ++row) {
      reinterpret_cast<uint4*>(
          problem.out.at<std::uint16_t>(job.batch, job.head, corner.row + row))[chunk] =
          *reinterpret_cast<const uint4*>(tile.bytes + Tile::offset(row, chunk));
    }
  }

  TW_DEVICE ptx::BoxCorner query_corner(const Job& job, int group) const {
    return {0, job.sequence.query_rows.begin + job.first_row(group, arguments_.problem), job.head,
            job.batch};
  }

  const ForwardArguments& arguments_;
  ForwardShared<Config>& shared_;
};

}  // namespace tw::sm90
