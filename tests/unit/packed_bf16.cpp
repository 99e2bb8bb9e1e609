// The CPU's passes on packed bf16: by AVX-512's dot products, and by AMX on a twin of
// its tile instructions. So any processor with AVX512-BF16 tests both.

#include <cmath>
#include <vector>

#include "catch.hpp"
#include "kokkos/cpu/backward.hpp"
#include "kokkos/cpu/bf16_tiles.hpp"
#include "kokkos/cpu/forward.hpp"
#include "plan/planner.hpp"
#include "unit/amx_twin.hpp"
#include "unit/passes.hpp"

namespace {

struct alignas(tw::kokkos::kCacheLineBytes) CacheLine {
  std::array<unsigned char, tw::kokkos::kCacheLineBytes> bytes;
};

std::vector<CacheLine> nan_memory(std::size_t bytes) {
  CacheLine line{};
  line.bytes.fill(0xFF);
  return {bytes / sizeof line + 1, line};
}

// Plans with a table that has only this kernel.
template <const tw::Kernel& kKernel>
void run_alone(const tw::Problem& problem) {
  static constexpr std::array kTable{&kKernel};
  const tw::Backend backend{
      .refuse = [](const tw::Problem&, const tw::Device&) { return std::optional<tw::Refusal>(); },
      .layout = {.largest_head_size = kKernel.head_size},
      .kernels = [](tw::DType, const tw::Device&) -> tw::KernelTable { return kTable; }};
  const tw::Device cpu;
  const auto plan = std::get<tw::Plan>(tw::make_plan(backend, problem, cpu));
  auto workspace = nan_memory(plan.workspace_bytes);
  tw::enqueue_launches(plan, problem, {tw::Platform{}, cpu, nullptr, workspace.data()});
}

void require_avx512_bf16() {
  if (!__builtin_cpu_supports("avx512bf16")) SKIP("this processor lacks AVX512-BF16");
}

// Every extent ends in each half of a square of tiles, and keys begin and end within a pair.
std::vector<support::Case> cases() {
  using enum support::Layout;
  return {{.queries = 130, .keys = 301, .head_size = 72, .value_size = 33, .backward = true},
          {.batch = 2,
           .queries = 75,
           .keys = 290,
           .heads = 2,
           .kv_heads = 1,
           .head_size = 7,
           .value_size = 50,
           .causal = true,
           .left = 140,
           .q_lengths = {75, 17},
           .kv_starts = {101, 3},
           .kv_lengths = {289, 40},
           .softcap = 5,
           .bias = {75, 290},
           .dropout = 0.25,
           .layouts = {kReversed, kOddRows, kEverySecond},
           .backward = true,
           .d_bias = true,
           .deterministic = true},
          {.queries = 40,
           .keys = 150,
           .causal = true,
           .page_size = 7,
           .fp8_cache = true,
           .k_scale = {1},
           .v_scale = {1}}};
}

}  // namespace

// In place of the library's launcher, which it hides. Scratch starts as NaN.
int tw::kokkos::host_concurrency(int /*limit*/) { return 1; }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): the library's is not static.
void tw::kokkos::HostThreads::run(const char* /*label*/, std::int64_t tasks,
                                  std::size_t scratch_bytes,
                                  const std::function<void(std::int64_t, void*)>& task) const {
  for (std::int64_t index = 0; index < tasks; ++index)
    task(index, nan_memory(scratch_bytes).data());
}

TEMPLATE_TEST_CASE("GEMMs on packed bf16 give attention and its gradients", "",
                   tw::kokkos::Avx512Bf16, tw::kokkos::Amx<AmxTwin>) {
  require_avx512_bf16();
  support::Case spec = GENERATE(from_range(cases()));
  spec.type = TW_BFLOAT16;
  check_passes(spec, run_alone<tw::kokkos::kCpuForward<tw::BFloat16, TestType>>,
               run_alone<tw::kokkos::kCpuBackward<tw::BFloat16, TestType>>);
}

TEST_CASE("AVX-512 widens every e4m3 value exactly") {
  require_avx512_bf16();
  for (int bits = 0; bits < 256; ++bits) {
    std::array<tw::Float8, 16> narrow{};
    alignas(tw::kokkos::kCacheLineBytes) std::array<float, 16> wide{};
    narrow.at(bits % 16).bits = static_cast<std::uint8_t>(bits);
    tw::kokkos::Avx512::widen(wide.data(), narrow.data());
    const float wanted = tw::widen(narrow.at(bits % 16));
    const float found = wide.at(bits % 16);
    INFO(bits);
    CHECK((found == wanted || (std::isnan(found) && std::isnan(wanted))));
  }
}
