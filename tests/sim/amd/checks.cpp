// That the model's own checks can fail, and what they find in the kernels' use of LDS banks.

#include <array>
#include <cstdint>

#include "catch.hpp"
#include "conformance/target.hpp"
#include "sim/amd/banks.hpp"
#include "sim/amd/workgroup.hpp"

namespace sim::amd {
namespace {

// Runs a kernel of two waves. Returns its violation, or "none".
std::string violation_in(const std::function<void()>& kernel) {
  try {
    run_workgroup(0, 2 * chip().lanes, kernel);
  } catch (const Violation& violation) {
    return violation.what();
  }
  return "none";
}

int wave() { return static_cast<int>(thread_index()) / chip().lanes; }

// Each lane of the running wave touches a word of one of two rows.
void touch(int row, bool is_write) {
  auto* words = static_cast<std::uint32_t*>(shared_memory(2 * 64 * sizeof(std::uint32_t), 16));
  note_shared_access(words + 64 * row + thread_index() % chip().lanes, 4, is_write);
}

template <class Offset>
std::int64_t conflicts_of(int bytes, bool is_write, Offset offset_of_lane) {
  std::array<int, 64> offsets{};
  for (int lane = 0; lane < 64; ++lane) offsets.at(lane) = offset_of_lane(lane);
  BankTally tally;
  tally.add(offsets, bytes, is_write);
  return tally.conflicts;
}

}  // namespace

TEST_CASE("The model finds misuse of LDS", "[model]") {
  const auto exchange = [](bool before_reading, bool before_overwriting) {
    return violation_in([=] {
      touch(wave(), true);
      if (before_reading) barrier();
      touch(0, false);
      if (before_overwriting) barrier();
      touch(wave(), true);
      touch(1 - wave(), false);
    });
  };
  CHECK(exchange(false, true) == "wave 1 reads LDS byte 0 in a race with wave 0");
  CHECK(exchange(true, false) == "wave 1 reads LDS byte 0 in a race with wave 0");
  CHECK(exchange(true, true) == "wave 1 writes LDS byte 256 in a race with wave 0");
  CHECK(violation_in([] {
          touch(wave(), true);
          barrier();
          touch(1 - wave(), false);
        }) == "none");
  CHECK(violation_in([] { touch(1, false); }) ==
        "wave 0 reads LDS byte 256 before any wave has written it");
  CHECK(violation_in([] { touch(2, true); }) ==
        "wave 0 writes LDS byte 512, which is out of bounds");
}

TEST_CASE("The model finds divergent lanes and mismatched barriers", "[model]") {
  CHECK(violation_in([] {
          if (thread_index() != 3) any(true);
        }) == "the lanes of wave 0 have diverged");
  CHECK(violation_in([] {
          if (wave() == 1) barrier();
        }) == "waves disagree about a barrier");
}

TEST_CASE("The model counts bank conflicts", "[model]") {
  CHECK(conflicts_of(16, false, [](int lane) { return 16 * lane; }) == 0);
  CHECK(conflicts_of(16, false, [](int) { return 0; }) == 0);  // A broadcast.
  CHECK(conflicts_of(16, false, [](int lane) { return 256 * lane; }) == 1);
  CHECK(conflicts_of(8, true, [](int lane) { return 16 * lane; }) == 1);
  // Lane 20 falls on lane 0's banks, and only a read takes those two together.
  const auto crossed = [](int lane) { return 16 * (lane < 16 ? lane : lane ^ 4); };
  CHECK(conflicts_of(16, true, crossed) == 0);
  CHECK(conflicts_of(16, false, crossed) == 1);
}

// LDS addresses depend on the lane and on nothing else, so one whole tile enumerates them all.
TEST_CASE("No LDS access of any kernel has a bank conflict", "[model]") {
  const int head_size = GENERATE(64, 128, 256);
  const double dropout = GENERATE(0.0, 0.25);
  bank_tally() = {};
  conformance::conform_in_each_type({.queries = 128,
                                     .head_size = head_size,
                                     .sinks = true,
                                     .dropout = dropout,
                                     .backward = true,
                                     .d_sinks = true});
  // GQA packing, a paged cache and a few KV splits.
  conformance::conform_in_each_type({.queries = 8,
                                     .keys = 300,
                                     .heads = 16,
                                     .kv_heads = 1,
                                     .head_size = head_size,
                                     .dropout = dropout,
                                     .page_size = 3});
  INFO("head size " << head_size << ", of " << bank_tally().instructions << " instructions");
  CHECK(bank_tally().instructions > 0);
  CHECK(bank_tally().conflicts == 0);
}

}  // namespace sim::amd
