#include "conformance/target.hpp"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <string_view>

#include "catch.hpp"
#include "support/oracle.hpp"

namespace conformance {
namespace {

using support::Layout;

constexpr int kSkipped = 77;

// The support table of docs/backends.md.
const std::vector<Target>& targets() {
  static const std::vector<Target> all{
      {"kokkos",
       "kokkos",
       tilewise::cpu(),
       0,
       {TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32, TW_FLOAT64},
       false},
      {"sm90", "sm90", tilewise::cuda(), 0, {TW_FLOAT16, TW_BFLOAT16}, true},
      {"sm80", "sm80", tilewise::cuda(), 163 * 1024, {TW_FLOAT16, TW_BFLOAT16}, true},
      {"sm80.99k", "sm80", tilewise::cuda(), 99 * 1024, {TW_FLOAT16, TW_BFLOAT16}, true},
      {"sm75", "sm75", tilewise::cuda(), 64 * 1024, {TW_FLOAT16}, true},
      {"sm90.model", "sm90", tilewise::cuda(), 0, {TW_FLOAT16, TW_BFLOAT16}, true, true},
      {"sm80.model", "sm80", tilewise::cuda(), 163 * 1024, {TW_FLOAT16, TW_BFLOAT16}, true, true},
      {"sm80.99k.model",
       "sm80",
       tilewise::cuda(),
       99 * 1024,
       {TW_FLOAT16, TW_BFLOAT16},
       true,
       true},
      {"sm75.model", "sm75", tilewise::cuda(), 64 * 1024, {TW_FLOAT16}, true, true},
      {"hip", "hip", tilewise::hip(), 0, {TW_FLOAT16, TW_BFLOAT16}, true},
      {"hip.model", "hip", tilewise::hip(), 0, {TW_FLOAT16, TW_BFLOAT16}, true, true},
      {"kokkos.hip",
       "kokkos",
       tilewise::hip(),
       0,
       {TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32, TW_FLOAT64},
       false},
      {"kokkos.cuda",
       "kokkos",
       tilewise::cuda(),
       0,
       {TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32, TW_FLOAT64},
       false},
  };
  return all;
}

const Target* chosen = nullptr;

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

// Empty if the target can run here.
std::string obstacle() {
  try {
    support::Attention probe({.type = target().types.back(), .head_size = 128});
    probe.upload(context(), target().device, target().backend);
    const std::string_view isa = environment("TILEWISE_CPU_ISA");
    if (!target().on_gpu() && !probe.plan().kernel.ends_with(isa))
      return "this processor lacks " + std::string(isa);
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}

// Under TILEWISE_REQUIRE_GPU=1 there must be a GPU, and a target is excused only if it is for
// another kind of card or was left out of the build.
bool is_required(std::string_view obstacle) {
  if (!target().on_gpu() || environment("TILEWISE_REQUIRE_GPU") != "1") return false;
  if (support::best_device().type == TW_CPU) return true;
  if (tw_device_count(target().device.type) == 0) return false;
  constexpr std::array kExcuses{"needs compute capability", "not in this build",
                                "left this build without", "GPU-enabled Kokkos"};
  return std::ranges::none_of(kExcuses, [&](const char* excuse) {
    return obstacle.find(excuse) != std::string_view::npos;
  });
}

}  // namespace

bool Target::covers(const support::Case& spec) const {
  const int largest = std::max(spec.head_size, spec.value_size);
  const std::string_view kind = backend;
  const bool fp8_queries = spec.type == TW_FLOAT8_E4M3;
  if (fp8_queries ? kind != "sm90" : std::ranges::count(types, spec.type) == 0) return false;
  if (spec.fp8_cache && (kind == "sm75" || kind == "hip")) return false;
  if (!tuned) return largest <= 576;
  return largest <= 256 && spec.head_size % 8 == 0 && spec.value_size % 8 == 0 &&
         std::ranges::max(spec.layouts) < Layout::kMisaligned &&
         std::ranges::max(spec.gradient_layouts) < Layout::kMisaligned;
}

const Target& target() { return *chosen; }

const tilewise::Context& context() {
  static const tilewise::Context instance(
      {sizeof(tw_context_options), target().device, 0, target().shared_memory_limit});
  return instance;
}

void* stream() {
  static const std::shared_ptr<void> instance =
      environment("TILEWISE_SIDE_STREAM") == "1" ? support::new_stream(target().device) : nullptr;
  return instance.get();
}

void run(support::Attention& attention) {
  INFO(attention.spec.describe());
  attention.upload(context(), target().device, target().backend);
  attention.enqueue(stream());
  if (attention.spec.backward) attention.enqueue_backward(stream());
  attention.download();
  CHECK(attention.plan().backend == target().backend);
  if (attention.spec.backward) CHECK(attention.backward_plan().backend == target().backend);
  CHECK(attention.guards_intact());
  CHECK(attention.spare_rows_empty());
}

void verify(support::Attention& attention) {
  run(attention);
  check_results(attention);
}

void check_results(const support::Attention& attention) {
  INFO(attention.spec.describe() << " by " << attention.plan().kernel << ' '
                                 << attention.backward_plan().kernel);
  const bool backward = attention.spec.backward;
  std::string violation =
      support::check_accuracy(attention, backward ? 5e5 : 2e7, support::Baseline::kIfNeeded)
          .violation;
  if (backward && violation.empty()) violation = support::check_gradients(attention).violation;
  CHECK(violation == "");  // NOLINT(readability-container-size-empty): this form prints it.
}

void conform(const support::Case& spec) {
  support::Attention attention(spec);
  if (target().covers(spec)) return verify(attention);
  INFO(spec.describe());
  try {
    attention.upload(context(), target().device, target().backend);
    FAIL_CHECK("accepted a problem outside the support table");
  } catch (const tilewise::Error& error) {
    CHECK(error.status() == TW_UNSUPPORTED);
  }
}

void conform_in_each_type(support::Case spec) {
  for (const tw_dtype type : target().types) {
    spec.type = type;
    conform(spec);
  }
}

}  // namespace conformance

// test_conformance <target> [Catch2's arguments]
int before_tests(int& argc, char**& argv) {
  using namespace conformance;
  for (const Target& candidate : targets()) {
    if (argc > 1 && candidate.name == std::string_view(argv[1])) chosen = &candidate;
  }
  if (chosen == nullptr) {
    std::cerr << "The first argument must be one of:";
    for (const Target& candidate : targets()) std::cerr << ' ' << candidate.name;
    std::cerr << '\n';
    return 2;
  }
  --argc;
  ++argv;
  const std::string reason = obstacle();
  if (reason.empty()) return 0;
  const bool required = is_required(reason);
  std::cout << (required ? "FAILED: " : "SKIPPED: ") << reason << '\n';
  return required ? 1 : kSkipped;
}
