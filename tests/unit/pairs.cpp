// The CPU's passes with bf16 products in pairs: by AVX-512's dot products, and by AMX on a twin of
// its tile instructions. So any processor with AVX512-BF16 tests both.

#include <cmath>
#include <vector>

#include "catch.hpp"
#include "kokkos/host_backward.hpp"
#include "kokkos/host_forward.hpp"
#include "kokkos/pair_tiles.hpp"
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

template <class Shape>
void run_forward(const tw::Problem& problem) {
  tw::kokkos::run_forward_tasks<tw::BFloat16, Shape>(problem, 1);
}

template <class Shape>
void run_backward(const tw::Problem& problem) {
  auto workspace = nan_memory(tw::kokkos::GradientWorkspace<float>(problem).bytes());
  tw::kokkos::run_backward_tasks<tw::BFloat16, Shape>(problem, 1, workspace.data());
}

bool can_run() {
  if (!__builtin_cpu_supports("avx512bf16")) WARN("skipped: this processor lacks AVX512-BF16");
  return __builtin_cpu_supports("avx512bf16");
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
void tw::kokkos::run_host_tasks(const char* /*label*/, std::int64_t tasks, int /*threads*/,
                                std::size_t scratch_bytes,
                                const std::function<void(std::int64_t, void*)>& task) {
  for (std::int64_t index = 0; index < tasks; ++index)
    task(index, nan_memory(scratch_bytes).data());
}

TEMPLATE_TEST_CASE("Products in pairs give attention and its gradients", "", tw::kokkos::Avx512Bf16,
                   tw::kokkos::Amx<AmxTwin>) {
  if (!can_run()) return;
  support::Case spec = GENERATE(from_range(cases()));
  spec.type = TW_BFLOAT16;
  check_passes(spec, run_forward<TestType>, run_backward<TestType>);
}

TEST_CASE("AVX-512 widens every e4m3 value exactly") {
  if (!can_run()) return;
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
