#include "conformance/target.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <map>
#include <string_view>

#include "catch.hpp"

namespace conformance {
namespace {

using support::Layout;

constexpr int kSkipped = 77;

// The support table of docs/backends.md.
const std::vector<Target>& targets() {
  constexpr int kKiB = 1024;
  const std::vector<tw_dtype> narrow{TW_FLOAT16, TW_BFLOAT16};
  const std::vector<tw_dtype> every{TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32, TW_FLOAT64};
  static const std::vector<Target> all = [&] {
    std::vector<Target> real{
        {"sm90", "sm90", tilewise::cuda(), 0, narrow, true},
        {"sm90.persistent", "sm90", tilewise::cuda(), 0, narrow, true, "light"},
        {"sm80", "sm80", tilewise::cuda(), 163 * kKiB, narrow, true},
        {"sm80.99k", "sm80", tilewise::cuda(), 99 * kKiB, narrow, true},
        {"sm75", "sm75", tilewise::cuda(), 64 * kKiB, {TW_FLOAT16}, true},
        {"hip", "hip", tilewise::hip(), 0, narrow, true},
        {"kokkos.cuda", "kokkos", tilewise::cuda(), 0, every, false},
        {"kokkos.turing", "kokkos", tilewise::cuda(), 64 * kKiB, every, false},
        {"kokkos.hip", "kokkos", tilewise::hip(), 0, every, false}};
    std::vector<Target> result{{"kokkos", "kokkos", tilewise::cpu(), 0, every, false}};
    for (Target& each : real) {
      result.push_back(each);
      each.name += ".model";
      each.modelled = true;
      result.push_back(each);
    }
    return result;
  }();
  return all;
}

std::optional<Target> chosen;

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

// Empty if the target can run here.
std::string obstacle() {
  try {
    support::Attention probe(
        {.type = target().modelled ? TW_FLOAT16 : target().supported_types.back(),
         .head_size = 128});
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
                                "left this build without"};
  return std::ranges::none_of(kExcuses, [&](const char* excuse) {
    return obstacle.find(excuse) != std::string_view::npos;
  });
}

// Under TILEWISE_TEST_MARGINS=1, prints at exit how close each check came to failing, and where.
class MarginLog {
 public:
  MarginLog() = default;
  MarginLog(const MarginLog&) = delete;
  MarginLog& operator=(const MarginLog&) = delete;
  ~MarginLog() {
    for (const auto& [check, worst] : worst_) {
      std::cout << "error/limit " << std::fixed << std::setprecision(2) << worst.first << "  "
                << check << "  at " << worst.second << '\n';
    }
  }

  void add(const support::Case& spec, const support::Accuracy& accuracy) {
    if (!enabled_) return;
    for (const auto& [check, ratio] : accuracy.margins) {
      auto& worst = worst_[support::name_of(spec.type) + ' ' + check];
      if (ratio >= worst.first) worst = {ratio, spec.describe()};
    }
  }

 private:
  bool enabled_ = environment("TILEWISE_TEST_MARGINS") == "1";
  std::map<std::string, std::pair<double, std::string>> worst_;
} margin_log;

// gfx90a computes attention over inputs whose subnormals are 0: see docs/amd.md.
void flush_subnormals_as_the_chip_would(support::Attention& attention) {
  const std::string name = context().device_name();
  if (!name.starts_with("gfx90a") && name.find("Instinct MI2") == std::string::npos) return;
  attention.spec.flushes_subnormals = true;
  for (support::Array* operand : {&attention.q, &attention.k, &attention.v, &attention.d_out}) {
    if (!*operand) continue;
    operand->generate([&](const support::Index& i) {
      return std::abs(operand->get(i)) < attention.spec.underflow() ? 0 : operand->get(i);
    });
  }
}

// A model is built with every kernel in fp16, sm90's in fp8, and only some in other types.
void upload_or_skip(support::Attention& attention) {
  flush_subnormals_as_the_chip_would(attention);
  try {
    attention.upload(context(), target().device, target().backend);
  } catch (const tilewise::Error& error) {
    const bool left_out =
        std::string_view(error.what()).find("left this build without") != std::string_view::npos;
    const tw_dtype type = attention.spec.type;
    const bool is_sampled = type == TW_FLOAT16 || (type == TW_FLOAT8_E4M3 && target().tuned);
    if (left_out && target().modelled && !is_sampled) SKIP("TILEWISE_KERNELS left out this kernel");
    throw;
  }
}

// Applies TILEWISE_TEST_TYPE, and says whether it names one of the target's types or is unset.
bool narrow_types(Target& narrowed) {
  const std::map<std::string_view, tw_dtype> names{{"float16", TW_FLOAT16},
                                                   {"bfloat16", TW_BFLOAT16},
                                                   {"float32", TW_FLOAT32},
                                                   {"float64", TW_FLOAT64}};
  const std::string_view name = environment("TILEWISE_TEST_TYPE");
  if (name.empty()) return true;
  if (!names.contains(name) || !narrowed.covers({.type = names.at(name)})) {
    std::cerr << "TILEWISE_TEST_TYPE is " << name << "; expected one of";
    for (const auto& [known, type] : names) {
      if (narrowed.covers({.type = type})) std::cerr << ' ' << known;
    }
    std::cerr << '\n';
    return false;
  }
  narrowed.types = {names.at(name)};
  return true;
}

int largest_head_on_sm90(const support::Case& spec) {
  if (spec.type == TW_FLOAT8_E4M3 || !spec.block_mask.empty()) return 256;
  const bool is_plain = spec.alibi.empty() && spec.bias.empty() && spec.mask.empty() &&
                        spec.dropout == 0 && spec.score_scale() > 0;
  if (spec.latent && spec.value_size <= 512 && is_plain && !spec.backward) return 576;
  return spec.fp8_cache && !is_plain ? 256 : 512;
}

}  // namespace

bool Target::covers(const support::Case& spec) const {
  const int largest = std::max(spec.head_size, spec.value_size);
  const std::string_view kind = backend;
  const bool fp8_queries = spec.type == TW_FLOAT8_E4M3;
  const bool takes_fp8_queries = kind == "sm90" || (kind == "kokkos" && on_gpu());
  if (fp8_queries ? !takes_fp8_queries : std::ranges::count(supported_types, spec.type) == 0)
    return false;
  if (spec.fp8_cache && (kind == "sm75" || kind == "hip")) return false;
  if (tuned && !spec.block_mask.empty() && spec.kv_type() == TW_FLOAT8_E4M3) return false;
  if (!tuned) return largest <= 576;
  return largest <= (kind == "sm90" ? largest_head_on_sm90(spec) : 256) &&
         spec.head_size % 8 == 0 && spec.value_size % 8 == 0 &&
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

tw_dtype each_type() { return GENERATE(from_range(target().types)); }

void run(support::Attention& attention) {
  INFO(attention.spec.describe());
  upload_or_skip(attention);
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
  const auto expect = [&](const support::Accuracy& accuracy) {
    margin_log.add(attention.spec, accuracy);
    CHECK(accuracy.violation == "");  // NOLINT(readability-container-size-empty): this prints it.
    return accuracy.violation.empty();
  };
  // Other tests check the forward pass closely, so before a backward pass a few rows will do.
  const double budget = backward ? 5e5 : 2e7;
  if (expect(check_accuracy(attention, budget, support::Baseline::kIfNeeded)) && backward)
    expect(check_gradients(attention));
}

void conform(const support::Case& spec) {
  support::Attention attention(spec);
  if (target().covers(spec)) {
    try {
      verify(attention);
    } catch (const Catch::TestSkipException&) {  // NOLINT(bugprone-empty-catch): it was reported.
    }
    return;
  }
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
    if (argc > 1 && candidate.name == std::string_view(argv[1])) chosen = candidate;
  }
  if (!chosen) {
    std::cerr << "The first argument must be one of:";
    for (const Target& candidate : targets()) std::cerr << ' ' << candidate.name;
    std::cerr << '\n';
    return 2;
  }
  if (!narrow_types(*chosen)) return 2;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread so far.
  setenv("TILEWISE_AVOID_KERNELS", chosen->avoided_kernels.c_str(), /*overwrite=*/1);
  --argc;
  ++argv;
  const std::string reason = obstacle();
  if (reason.empty()) return 0;
  const bool required = is_required(reason);
  std::cout << (required ? "FAILED: " : "SKIPPED: ") << reason << '\n';
  return required ? 1 : kSkipped;
}
