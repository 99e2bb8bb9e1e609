#include "sim/nvidia/scheduler.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "sim/common/fibers.hpp"
#include "sim/nvidia/machine.hpp"
#include "sim/nvidia/report.hpp"

namespace sim::nvidia {
namespace {

std::int64_t volume(Index size) { return std::int64_t{size.x} * size.y * size.z; }

Index unravel(std::int64_t index, Index size) {
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

// Marks as ready the warp's lanes that can continue. False if there are none.
bool wake(Warp& warp) {
  for (std::uint32_t rest = warp.blocked; rest != 0; rest &= rest - 1) {
    const int lane = std::countr_zero(rest);
    if (warp.lanes[lane].wait.is_over()) warp.ready |= 1U << lane;
  }
  warp.blocked &= ~warp.ready;
  if (warp.live != 0 && warp.converged == warp.live) {
    warp.ready = std::exchange(warp.converged, 0);
    warp.needs_leader = true;
    warp.accesses.on_convergence();
  }
  return warp.ready != 0;
}

// Finds a warp that can continue, completing bulk loads only while none can. Null if none ever can.
Warp* wake_any(Block& block) {
  const std::size_t count = block.warps.size();
  do {
    const std::size_t first = random_below(count);
    for (std::size_t i = first; i < first + count; ++i) {
      if (Warp& warp = block.warps[i % count]; wake(warp)) return &warp;
    }
  } while (land_one_load(block));
  return nullptr;
}

// The length of a time slice. It is log-uniform, so short and long slices are equally likely.
int random_slice(int octaves) { return (1 << random_below(octaves)) - 1; }

// A card takes back a block's shared memory and registers whether or not they are still in use.
void check_ending(const Block& block) {
  if (!block.loads.empty() || !block.arriving.empty())
    violate("the block ends with a copy still landing in it");
  const auto warps = static_cast<int>(block.warps.size());
  const int at_launch = std::min(65536 / kLanes / warps, 255) / 8 * 8;
  int registers = 0;
  for (const Warp& warp : block.warps) {
    const Warp& first = block.warps[warp.index / kWarpgroupWarps * kWarpgroupWarps];
    if (warp.core.history != first.core.history || warp.registers != first.registers)
      violate("warps ", first.index, " and ", warp.index, " differ in their wgmmas or setmaxnreg");
    registers += warp.registers == 0 ? at_launch : warp.registers;
  }
  if (registers > at_launch * warps) violate("setmaxnreg asks for more than the block has");
}

class Scheduler {
 public:
  Scheduler(const Launch& launch, const std::function<void()>& kernel)
      : launch_(launch),
        kernel_(kernel),
        threads_(static_cast<int>(volume(launch.block_size))),
        warps_(tw::ceil_div(threads_, kLanes)),
        slots_(std::min(kSms, Fibers::kCapacity / kLanes / warps_)),
        fibers_(static_cast<int>(slots_.size()) * warps_ * kLanes, fiber_main) {
    current = this;
    position = {.block_size = launch.block_size, .grid_size = launch.grid_size};
  }
  ~Scheduler() { running = {}; }
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  void run() {
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) start_block(static_cast<int>(slot));
    fibers_.enter(take_lane(*choose_warp()));
    running = {};
    if (!failure_.empty()) throw Violation(failure_);
    complete(grid_.stores);
    if (launch_.overlaps && !grid_.waited_for_previous)
      violate("the grid may overlap the previous one, and never waits for it");
  }

  // Suspends the running lane, and returns when it is scheduled again.
  void yield() {
    const int self = fiber_;
    Warp* warp = running.warp;
    if (warp == nullptr || (warp->ready == 0 && (--slice_left_ < 0 || !wake(*warp)))) {
      warp = choose_warp();
      if (warp == nullptr) fibers_.leave(self);
    }
    if (const int next = take_lane(*warp); next != self) fibers_.pass(self, next);
  }

  static inline Scheduler* current = nullptr;

 private:
  // A fiber's body. It runs the same thread of every block that is scheduled on its SM.
  static void fiber_main() {
    Scheduler& self = *current;
    try {
      for (;;) {
        self.kernel_();
        self.end_lane();
        self.yield();
      }
    } catch (const Violation& violation) {
      self.failure_ = violation.what();
    }
    self.fibers_.leave(self.fiber_);
  }

  int take_lane(Warp& warp) {
    const int lane = std::countr_zero(warp.ready);
    warp.ready &= warp.ready - 1;
    running = {&warp, &warp.lanes[lane]};
    position.thread = warp.lanes[lane].thread;
    position.block = warp.block.position;
    position.lane = lane;
    return fiber_ = warp.first_fiber + lane;
  }

  // Null when the grid has ended.
  Warp* choose_warp() {
    slice_left_ = random_slice(14);
    if (--block_slices_left_ < 0) {
      block_slices_left_ = random_slice(10);
      favourite_ = random_below(slots_.size());
    }
    for (std::size_t i = favourite_; i < favourite_ + slots_.size(); ++i) {
      Block* block = slots_[i % slots_.size()].get();
      if (Warp* warp = block == nullptr ? nullptr : wake_any(*block)) return warp;
    }

    std::string waits;
    for (const auto& block : slots_) waits += block ? describe_waits(*block) : "";
    if (!waits.empty()) throw Violation("deadlock:" + waits);
    return nullptr;
  }

  void start_block(int slot) {
    slots_[slot].reset();
    if (started_ == volume(launch_.grid_size)) return;
    slots_[slot] = std::make_unique<Block>(grid_, started_++,
                                           SharedMemory(slot, launch_.shared_bytes, warps_));
    Block& block = *slots_[slot];
    block.live_warps = warps_;
    for (int w = 0; w < warps_; ++w)
      block.warps.emplace_back(block, w, (slot * warps_ + w) * kLanes);
    block.position = unravel(block.index, launch_.grid_size);
    for (int thread = 0; thread < threads_; ++thread) {
      Warp& warp = block.warps[thread / kLanes];
      warp.lanes[thread % kLanes].thread = unravel(thread, launch_.block_size);
      warp.ready = warp.live |= 1U << thread % kLanes;
    }
  }

  void end_lane() {
    Warp& warp = this_warp();
    Block& block = warp.block;
    for (BulkStore& store : this_lane().stores) {
      if (store.data.empty()) violate("a thread ends with a bulk store still reading");
      grid_.stores.push_back(std::move(store));
    }
    warp.live &= ~(1U << position.lane);
    if (warp.live != 0) return;
    if (!warp.core.pending.empty()) violate("a warp ends with a wgmma still running");
    --block.live_warps;
    release_if_complete(block, block.named_barriers[0]);
    if (block.live_warps > 0) return;
    check_ending(block);
    running = {};
    start_block(fiber_ / kLanes / warps_);
  }

  const Launch& launch_;
  const std::function<void()>& kernel_;
  const int threads_;
  const int warps_;
  Grid grid_;
  std::vector<std::unique_ptr<Block>> slots_;
  Fibers fibers_;
  std::int64_t started_ = 0;
  int fiber_ = 0;
  int slice_left_ = 0;         // How many more instructions the running warp gets.
  std::size_t favourite_ = 0;  // The slot whose warps go first.
  int block_slices_left_ = 0;  // For how many more time slices it stays so.
  std::string failure_;
};

}  // namespace

void run_grid(const Launch& launch, const std::function<void()>& kernel) {
  const std::int64_t threads = volume(launch.block_size);
  if (threads == 0 || threads > kMaxWarps * kLanes) violate("a block of ", threads, " threads");
  const Index grid = launch.grid_size;
  if (volume(grid) == 0 || grid.x >= 1U << 31 || std::max(grid.y, grid.z) > 65535)
    violate("a grid of ", grid.x, " x ", grid.y, " x ", grid.z, " blocks");
  Scheduler(launch, kernel).run();
}

bool converge(const char* instruction, int uniform_operand) {
  Warp& warp = this_warp();
  Lane& lane = this_lane();
  if (warp.converged == 0) {
    warp.instruction = instruction;
    warp.uniform_operand = uniform_operand;
  } else if (warp.instruction != instruction || warp.uniform_operand != uniform_operand) {
    violate("the lanes have diverged: this one is at ", instruction, ", and others at ",
            warp.instruction == instruction ? "another " : "", warp.instruction);
  }
  warp.converged |= 1U << position.lane;
  lane.frame = __builtin_frame_address(0);
  Scheduler::current->yield();
  return std::exchange(warp.needs_leader, false);
}

void wait_until(const Wait& wait) {
  Lane& lane = this_lane();
  while (!wait.is_over()) {
    lane.wait = wait;
    lane.frame = __builtin_frame_address(0);
    this_warp().blocked |= 1U << position.lane;
    Scheduler::current->yield();
  }
}

}  // namespace sim::nvidia
