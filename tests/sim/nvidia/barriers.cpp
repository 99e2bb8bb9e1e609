#include "sim/nvidia/barriers.hpp"

#include <bit>
#include <cstring>

#include "sim/nvidia/machine.hpp"

namespace sim::nvidia {
namespace {

constexpr int kLargestCount = (1 << 20) - 1;  // Of an mbarrier's arrivals, and of its bytes.

// An mbarrier's state is kept in Block::mbarriers. Its eight bytes of shared memory hold this mark
// plus its index there, so that overwriting them is noticed.
constexpr std::uint64_t kMBarrierMark = 0x7FC1'7FC1'7FC1'0000;

void arrive_at(int id, int threads, bool waits, std::optional<Place> aligned = {}) {
  Warp& warp = this_warp();
  NamedBarrier& barrier = warp.block.named_barriers[id];
  if (barrier.arrived != 0 && barrier.threads != threads)
    violate("barrier ", id, " is given ", threads, " threads, and ", barrier.threads, " by others");
  if ((barrier.arrived & warp.bit()) != 0) violate("arrives twice in one phase of barrier ", id);
  if (waits && barrier.waiting != 0 && barrier.aligned != aligned)
    violate("barrier ", id, " is aligned, but warps wait for it at different places");
  if (waits) barrier.aligned = aligned;
  barrier.threads = threads;
  barrier.arrived |= warp.bit();
  if (waits) barrier.waiting |= warp.bit();
  barrier.clock.join(warp.clock);
  warp.tick();
  release_if_complete(warp.block, barrier);
}

void wait_at(int id) {
  const NamedBarrier& barrier = this_block().named_barriers[id];
  wait_until({&barrier.waiting, this_warp().bit(), 0, 0,
              [](const Block& block, const Wait& wait) {
                const NamedBarrier& awaited = block.named_barriers[wait.subject];
                return tw::text("barrier ", wait.subject, ", with ", std::popcount(awaited.arrived),
                                " of its warps there");
              },
              static_cast<unsigned>(id)});
}

std::string describe_mbarrier(const Block& block, const Wait& wait) {
  const MBarrier& barrier = block.mbarriers[wait.subject];
  return tw::text("the mbarrier at shared byte ", barrier.address - SharedMemory::kBase,
                  ", whose phase ", barrier.phase, " lacks ", barrier.arrivals_left, " of ",
                  barrier.arrivals, " arrivals and ", barrier.bytes_left, " bytes");
}

}  // namespace

void release_if_complete(Block& block, NamedBarrier& barrier) {
  const int warps =
      barrier.threads == NamedBarrier::kWholeBlock ? block.live_warps : barrier.threads / kLanes;
  if (barrier.arrived == 0 || std::popcount(barrier.arrived) < warps) return;
  for (Warp& warp : block.warps) {
    if ((barrier.waiting & warp.bit()) != 0) warp.clock.join(barrier.clock);
  }
  barrier = {};
}

void sync_threads() {
  if (planted == Fault::kBarrier && ++this_lane().barriers_met == 2) return;
  if (converge("__syncthreads")) arrive_at(0, NamedBarrier::kWholeBlock, true);
  wait_at(0);
}

void named_barrier(int id, int threads, bool waits, std::optional<Place> aligned) {
  const Block& block = this_block();
  const auto warps = static_cast<int>(block.warps.size());
  if (id < 0 || id >= std::ssize(block.named_barriers)) violate("there is no barrier ", id);
  if (threads <= 0 || threads % kLanes != 0 || threads / kLanes > warps)
    violate("barrier ", id, " is given ", threads, " threads; expected 1 to ", warps, " warps");
  if (converge(waits ? "bar.sync" : "bar.arrive", id << 16 | threads))
    arrive_at(id, threads, waits, aligned);
  if (waits) wait_at(id);
}

// ---- mbarriers ----

Time MBarrier::land(int bytes) {
  const Time time = ++current.seen[agent];
  bytes_left -= bytes;
  end_phase_if_complete();
  return time;
}

void MBarrier::arrive(const Clock& clock, int expected_bytes) {
  if (arrivals_left == 0) {
    violate("the mbarrier at shared byte ", address - SharedMemory::kBase, " has all its ",
            arrivals, " arrivals already");
  }
  if (phase != 0 && informed == 0) {
    violate("the mbarrier at shared byte ", address - SharedMemory::kBase,
            " gets an arrival before any thread has waited for its last phase");
  }
  if (expected_bytes < 0 || bytes_left + expected_bytes > kLargestCount)
    violate("an mbarrier cannot expect ", expected_bytes, " more bytes");
  bytes_left += expected_bytes;
  --arrivals_left;
  current.join(clock);
  end_phase_if_complete();
}

void MBarrier::end_phase_if_complete() {
  if (arrivals_left != 0 || bytes_left != 0) return;
  ++phase;
  arrivals_left = arrivals;
  completed = current;
  informed = 0;
}

MBarrier& mbarrier_at(Block& block, Address address) {
  std::uint64_t state = 0;
  std::memcpy(&state, block.shared.at(address, sizeof state, sizeof state), sizeof state);
  const std::uint64_t index = state - kMBarrierMark;
  if (index >= block.mbarriers.size() || block.mbarriers[index].address != address) {
    violate("the mbarrier at shared byte ", address - SharedMemory::kBase,
            " is not initialised, or was overwritten");
  }
  return block.mbarriers[index];
}

void mbarrier_init(Address barrier, int arrivals) {
  Block& block = this_block();
  if (arrivals < 1 || arrivals > kLargestCount) violate("an mbarrier of ", arrivals, " arrivals");
  const std::size_t index = block.mbarriers.size();
  if (index == kMaxMBarriers) violate("the model has only ", kMaxMBarriers, " mbarriers");
  const std::uint64_t state = kMBarrierMark + index;
  std::memcpy(block.shared.at(barrier, sizeof state, sizeof state), &state, sizeof state);
  block.mbarriers.push_back({barrier, static_cast<Agent>(kMaxWarps + index), arrivals});
}

void mbarrier_arrive(Address barrier, int expected_bytes) {
  Warp& warp = this_warp();
  mbarrier_at(warp.block, barrier).arrive(warp.clock, expected_bytes);
  warp.tick();
}

void mbarrier_wait(Address barrier, unsigned parity) {
  Warp& warp = this_warp();
  MBarrier& state = mbarrier_at(warp.block, barrier);
  if (parity > 1) violate("waits for parity ", parity);
  if (state.arrivals_left == 0 && planted == Fault::kMBarrier) return;
  wait_until({&state.phase, 1, parity ^ 1, parity ^ 1, describe_mbarrier,
              static_cast<unsigned>(state.agent - kMaxWarps)});
  if ((state.informed & warp.bit()) == 0) warp.clock.join(state.completed);
  state.informed |= warp.bit();
}

// ---- Between blocks ----

void wait_for_count(const unsigned* counter, unsigned value) {
  wait_until({counter, ~0U, value, ~0U, [](const Block&, const Wait& wait) {
                return tw::text("a counter to reach ", wait.least, ", which is ", *wait.word);
              }});
}

void wait_for_previous_grid() { this_block().grid.waited_for_previous = true; }

}  // namespace sim::nvidia
