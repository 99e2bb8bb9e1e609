#include "sim/amd/workgroup.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <filesystem>
#include <vector>

#include "plan/error.hpp"
#include "sim/amd/banks.hpp"
#include "sim/amd/lds.hpp"
#include "sim/common/fibers.hpp"

namespace sim::amd {
namespace {

constexpr int kMaxLanes = 64;

// An instruction at which a lane waits for the rest of its wave.
struct Stop {
  enum Kind : std::uint8_t { kVote, kReadLane, kMatrix, kBarrier, kEnd };

  Kind kind = kEnd;
  Family family{};
  tw::DType type{};
  std::uint8_t padding = 0;  // Named, so that two stops can be compared as words.
  int line = 0;              // Of a barrier.

  bool operator==(const Stop& other) const {
    return std::bit_cast<std::uint64_t>(*this) == std::bit_cast<std::uint64_t>(other);
  }
};

using Access = Lds::Access;

// The operands and results of the instruction at which the running wave's lanes have stopped.
struct Wave {
  std::array<Stop, kMaxLanes> stops;
  std::array<std::uint32_t, kMaxLanes> words;
  std::array<std::uint32_t, kMaxLanes> published;
  std::array<MatrixRegisters, kMaxLanes> registers;
  std::array<std::vector<Access>, kMaxLanes> accesses;  // To LDS, since the last stop.
};

// Lanes only record and wait. All checking happens on the host's stack, where it can throw.
class Workgroup {
 public:
  Workgroup(unsigned workgroup_index, int threads, const std::function<void()>& kernel)
      : index(workgroup_index), kernel_(kernel), waves_(threads / lanes), fibers_(threads, start) {
    running = this;
  }

  void run() {
    for (;;) {
      const Stop stop = run_to_barrier(0);
      for (int other = 1; other < waves_; ++other) {
        if (run_to_barrier(other) != stop) throw Violation("waves disagree about a barrier");
      }
      if (stop.kind == Stop::kEnd) return;
      lds.pass_barrier();
    }
  }

  void wait_at(Stop stop) {
    wave.stops[lane] = stop;
    const int self = thread();
    if (++lane < lanes) {
      fibers_.pass(self, self + 1);
    } else {
      fibers_.leave(self);
    }
  }

  [[nodiscard]] int thread() const { return first_thread_ + lane; }

  static inline Workgroup* running = nullptr;
  const unsigned index;
  const int lanes = chip().lanes;
  int lane = 0;
  Wave wave{};
  Lds lds;
  const char* source_file = "";  // The file that holds the kernel's barriers.

 private:
  static void start() {
    running->kernel_();
    running->wait_at({Stop::kEnd});
  }

  Stop run_to_barrier(int wave_index) {
    first_thread_ = wave_index * lanes;
    for (;;) {
      lane = 0;
      fibers_.enter(first_thread_);
      const Stop stop = wave.stops[0];
      if (std::count(wave.stops.begin(), wave.stops.begin() + lanes, stop) != lanes) {
        throw Violation(tw::text("the lanes of wave ", wave_index, " have diverged"));
      }
      check_accesses(wave_index);
      switch (stop.kind) {
        case Stop::kVote:
          wave.published[0] = std::count(wave.words.begin(), wave.words.begin() + lanes, 1);
          break;
        case Stop::kReadLane: wave.published = wave.words; break;
        case Stop::kMatrix:
          execute_matrix(stop.family, stop.type, std::span(wave.registers).first(lanes));
          break;
        case Stop::kBarrier:
          if (is_removed(stop.line)) break;
          return stop;
        case Stop::kEnd: return stop;
      }
    }
  }

  // The lanes' nth accesses make up one instruction.
  void check_accesses(int wave_index) {
    const auto all = std::span(wave.accesses).first(lanes);
    const auto keeps_step = [&](const auto& accesses) { return accesses.size() == all[0].size(); };
    if (!std::ranges::all_of(all, keeps_step)) {
      throw Violation("only some lanes of a wave access LDS, which the model cannot follow");
    }
    for (std::size_t n = 0; n < all[0].size(); ++n) {
      std::array<int, kMaxLanes> offsets;
      for (int l = 0; l < lanes; ++l) {
        offsets[l] = lds.touch(wave_index, all[l][n]);
      }
      bank_tally().add(std::span(offsets).first(lanes), all[0][n].bytes, all[0][n].is_write);
    }
    for (std::vector<Access>& accesses : all) accesses.clear();
  }

  bool is_removed(int line) {
    if (planted().barrier == 0) return false;
    if (std::filesystem::path(source_file).stem() != planted().file) return false;
    if (std::ranges::count(barrier_lines_, line) == 0) barrier_lines_.push_back(line);
    return std::ranges::find(barrier_lines_, line) - barrier_lines_.begin() + 1 ==
           planted().barrier;
  }

  const std::function<void()>& kernel_;
  const int waves_;
  int first_thread_ = 0;
  std::vector<int> barrier_lines_;
  Fibers fibers_;
};

Workgroup& group() { return *Workgroup::running; }

}  // namespace

void run_workgroup(unsigned index, int threads, const std::function<void()>& kernel) {
  if (threads <= 0 || threads > Fibers::kCapacity || threads % chip().lanes != 0) {
    throw Violation(tw::text("a workgroup of ", threads, " threads; expected 1 to ",
                             Fibers::kCapacity / chip().lanes, " whole waves"));
  }
  Workgroup(index, threads, kernel).run();
}

unsigned thread_index() { return group().thread(); }
unsigned workgroup_index() { return group().index; }

void* shared_memory(std::size_t bytes, std::size_t alignment) {
  return group().lds.storage(bytes, alignment);
}

void note_shared_access(const void* address, int bytes, bool is_write) {
  group().wave.accesses[group().lane].emplace_back() = {address, bytes, is_write};
}

bool any(bool flag) {
  group().wave.words[group().lane] = flag ? 1 : 0;
  group().wait_at({Stop::kVote});
  return group().wave.published[0] != 0;
}

std::uint32_t read_lane(std::uint32_t value, int lane) {
  group().wave.words[group().lane] = value;
  group().wait_at({Stop::kReadLane});
  return group().wave.published[lane & (group().lanes - 1)];
}

void multiply(Family family, tw::DType type, const void* a, const void* b, float* c) {
  group().wave.registers[group().lane] = {a, b, c};
  group().wait_at({.kind = Stop::kMatrix, .family = family, .type = type});
}

void barrier(const char* file, int line) {
  group().source_file = file;
  group().wait_at({.kind = Stop::kBarrier, .line = line});
}

}  // namespace sim::amd
