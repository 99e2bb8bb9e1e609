// That each of the model's checks can fail, and that it lets the right protocol pass.

#include <array>
#include <string>

#include "catch.hpp"
#include "cuda/ptx/atomic.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "sim/nvidia/scheduler.hpp"
#include "sim/nvidia/settings.hpp"

namespace sim::nvidia {
namespace {

namespace ptx = tw::ptx;

struct Shared {
  uint4 chunks[512];
  ptx::MBarrier barrier;
};

Shared& shared() { return ptx::shared_memory<Shared>(); }
Address chunk(unsigned index) { return ptx::shared_address(shared().chunks) + 16 * index; }
unsigned warp_index() { return threadIdx.x / kLanes; }
unsigned lane() { return threadIdx.x % kLanes; }

// Runs a kernel of one warpgroup. Returns its violation, or "passes".
std::string outcome(const std::function<void()>& kernel, unsigned blocks = 1) {
  try {
    run_grid({{blocks}, {4 * kLanes}, sizeof(Shared)}, kernel);
  } catch (const Violation& violation) {
    return violation.what();
  }
  return "passes";
}

void expect(const std::string& symptom, const std::function<void()>& kernel) {
  const std::string found = outcome(kernel);
  INFO("expected: " << symptom << "\nfound: " << found);
  CHECK(found.find(symptom) != std::string::npos);
}

void write_own_chunk() { ptx::store_shared(chunk(threadIdx.x), uint4{}); }
void read_next_warp() { ptx::load_matrices(chunk((threadIdx.x + kLanes) % (4 * kLanes))); }

void init_barrier(int arrivals) {
  if (threadIdx.x == 0) shared().barrier.init(arrivals);
  __syncthreads();
}

// Multiplies the first 64 rows of shared memory by the first 16.
void issue_wgmma(float (&d)[8]) {
  const ptx::Descriptor rows(chunk(0), 0);
  ptx::wgmma<tw::Half, false>(d, rows.at(0), rows.at(0), false);
  ptx::wgmma_commit();
}

}  // namespace

TEST_CASE("The model finds races between warps", "[model]") {
  const auto exchange = [](bool before_reading, bool before_overwriting) {
    return [=] {
      write_own_chunk();
      if (before_reading) __syncthreads();
      read_next_warp();
      if (before_overwriting) __syncthreads();
      write_own_chunk();
    };
  };
  expect("passes", exchange(true, true));
  expect("in a race with", exchange(false, true));
  expect("in a race with", exchange(true, false));

  unsigned readers = 0;  // It fixes the order, without being a barrier for shared memory.
  expect("writes shared byte 512 in a race with a read by warp 0", [&] {
    if (warp_index() == 0) {
      read_next_warp();
      ptx::raise_count(&readers);
    } else {
      ptx::wait_for_count(&readers, kLanes);
      write_own_chunk();
    }
  });
}

TEST_CASE("The model finds bad addresses and bank conflicts", "[model]") {
  expect("shared byte 8 is not aligned to 16", [] { ptx::load_matrices(chunk(0) + 8); });
  expect("are outside the block's", [] { ptx::store_shared(chunk(513), uint4{}); });
  expect("lane 1 has a bank conflict", [] { ptx::load_matrices(chunk(8 * lane())); });
  expect("passes", [] { ptx::load_matrices(chunk(8 * lane() + lane() % 8)); });
  expect("lane 4 has a bank conflict", [] { ptx::store_shared(chunk(2 * threadIdx.x), uint4{}); });
  expect("lane 8 has a bank conflict", [] { ptx::store_shared(chunk(threadIdx.x), 0U); });
  expect("passes", [] { ptx::store_shared(chunk(0) + 4 * threadIdx.x, 0U); });
}

TEST_CASE("The model finds divergent lanes, and reports a deadlock", "[model]") {
  expect("the lanes have diverged", [] { lane() == 3 ? __syncwarp() : __syncthreads(); });
  expect("is given", [] { ptx::barrier_sync(1, warp_index() == 0 ? 64 : 128); });
  expect("warps wait for it at different places", [] {
    if (warp_index() == 0) return ptx::barrier_sync(1, 128);
    ptx::barrier_sync(1, 128);
  });
  expect("passes", [] {
    if (warp_index() == 0) return ptx::barrier_sync_unaligned(1, 128);
    ptx::barrier_sync_unaligned(1, 128);
  });
  expect(
      "deadlock:\n"
      "  block 0, warp 0: waiting for barrier 1, with 1 of its warps there\n"
      "  block 0, warps 1 to 2: waiting for the mbarrier at shared byte 8192, whose phase 0 lacks "
      "1 of 2 arrivals and 0 bytes\n"
      "  block 0, warp 3: ended",
      [] {
        init_barrier(2);
        if (warp_index() == 0) return ptx::barrier_sync(1, 64);
        warp_index() == 3 ? shared().barrier.warp_arrive() : shared().barrier.wait(0);
      });
}

TEST_CASE("The model lands a cp.async only when its group is awaited", "[model]") {
  const uint4 source{7};
  std::array<unsigned, 3> seen{};
  expect("passes", [&] {
    for (const unsigned group : {0, 1}) {
      ptx::copy_async(chunk(128 * group + threadIdx.x), &source, true);
      ptx::commit_copies();
    }
    seen[0] = shared().chunks[threadIdx.x].x;
    ptx::wait_for_copies<1>();
    seen[1] = shared().chunks[threadIdx.x].x;
    seen[2] = shared().chunks[128 + threadIdx.x].x;
  });
  CHECK(seen == std::array{~0U, 7U, ~0U});
}

TEST_CASE("The model counts an mbarrier's bytes", "[model]") {
  const std::array<uint4, 128> source{};
  const auto load = [&](int expected, bool waits) {
    return [=, &source] {
      init_barrier(1);
      if (threadIdx.x == 0) {
        shared().barrier.arrive_expecting(expected);
        for (const int half : {0, 64})
          ptx::bulk_load(chunk(half), &source.at(half), 1024, shared().barrier);
      }
      if (waits) shared().barrier.wait(0);
      read_next_warp();
    };
  };
  expect("passes", load(2048, true));
  expect("in a race with a", load(2048, false));
  expect("in a race with a bulk copy", load(1024, true));
  expect("lacks 0 of 1 arrivals and 16 bytes", load(2064, true));
  expect("is not initialised", [] { shared().barrier.arrive(); });
  expect("before any thread has waited for its last phase", [] {
    init_barrier(1);
    if (threadIdx.x < 2) shared().barrier.arrive();
  });
}

TEST_CASE("The model lets a bulk copy overtake an ldmatrix", "[model]") {
  alignas(16) static constexpr std::array<std::byte, 512> kSource{};
  const auto refill = [](bool fences) {
    return [=] {
      init_barrier(1);
      if (warp_index() != 0) return;
      ptx::load_matrices(chunk(lane()));
      if (fences) ptx::fence_async_proxy();
      __syncwarp();
      if (lane() != 0) return;
      shared().barrier.arrive_expecting(sizeof kSource);
      ptx::bulk_load(chunk(0), kSource.data(), sizeof kSource, shared().barrier);
      shared().barrier.wait(0);
    };
  };
  expect("passes", refill(true));
  expect("may overtake an ldmatrix", refill(false));
}

TEST_CASE("The model delays a bulk reduction until it is awaited", "[model]") {
  alignas(16) std::array<float, 4> sums{1};
  std::array<float, 2> seen{};
  const auto add = [&](bool fences, bool drains) {
    return [=, &sums, &seen] {
      if (threadIdx.x != 0) return;
      ptx::store_shared(chunk(0), uint4{__float_as_uint(2)});
      if (fences) ptx::fence_async_proxy();
      ptx::bulk_add(sums.data(), chunk(0), sizeof sums);
      if (!drains) return;
      ptx::tma_drain_stores();
      seen[0] = sums[0];
      ptx::tma_complete_stores();
      seen[1] = sums[0];
    };
  };
  expect("passes", add(true, true));
  CHECK(seen == std::array{1.0F, 3.0F});
  expect("with no proxy fence", add(false, true));
  expect("a bulk store still reading", add(true, false));
}

TEST_CASE("The model holds a wgmma's registers and operands until the wait", "[model]") {
  const auto multiply = [](auto meanwhile) {
    return [=] {
      float d[8];
      ptx::wgmma_fence();
      issue_wgmma(d);
      meanwhile(d);
      ptx::wgmma_wait<0>();
    };
  };
  expect("passes", multiply([](float*) {}));
  expect("written while a wgmma held it", multiply([](float* d) { d[5] = 0; }));
  expect("in a race with", multiply([](float*) {
           __syncthreads();
           write_own_chunk();
         }));
  expect("no wgmma.fence", [] {
    float d[8];
    issue_wgmma(d);
  });
}

TEST_CASE("The model runs blocks side by side", "[model]") {
  unsigned counter = 0;
  const auto last_goes_first = [&] {
    if (threadIdx.x != 0) return;
    ptx::wait_for_count(&counter, gridDim.x - 1 - blockIdx.x);
    ptx::raise_count(&counter);
  };
  CHECK(outcome(last_goes_first, kSms) == "passes");
  counter = 0;
  CHECK(outcome(last_goes_first, kSms + 1).starts_with("deadlock"));
}

}  // namespace sim::nvidia
