// The cases of suites.csv under Google Benchmark, on each backend that can run them here.
//
//   tilewise_bench --benchmark_filter='^forward/.*/sm90'
//
// A repetition follows docs/performance.md: a rest, then a burst of five timed calls. Each case is
// checked against fp64 first; a wrong result is an error, and makes the exit status 1.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <sstream>
#include <thread>
#include <vector>

#include "support/oracle.hpp"

namespace {

constexpr int kBurst = 5;
constexpr std::chrono::milliseconds kRest{100};

// suites.py says what the options mean.
constexpr int kWindowKeys = 1024;
constexpr int kPageSize = 16;
constexpr int kSequencesPerPrefill = 32;

struct Entry {
  std::string name;
  support::Case spec;
  tilewise::Device device;
  double flops = 0;
  double kv_bytes = 0;  // Only for decoding.
};

class OptionList {
 public:
  explicit OptionList(const std::string& joined) : text_('-' + joined + '-') {}
  [[nodiscard]] bool has(const std::string& option) const {
    return text_.find('-' + option + '-') != std::string::npos;
  }

 private:
  std::string text_;
};

void set_options(support::Case& spec, const OptionList& options) {
  if (options.has("window")) spec.left = kWindowKeys - 1;
  if (options.has("softcap")) spec.softcap = 30;
  if (options.has("alibi")) spec.alibi = {spec.heads};
  if (options.has("padding")) spec.mask = {spec.batch, 1, 1, spec.keys};
  if (options.has("bias")) spec.bias = {spec.batch, spec.heads, spec.queries, spec.keys};
  if (options.has("dropout")) spec.dropout = 0.1;
  if (options.has("paged")) spec.page_size = kPageSize;
  spec.deterministic = options.has("deterministic");
  spec.batch_invariant = options.has("invariant");
  spec.fp8_cache = options.has("fp8") || spec.type == TW_FLOAT8_E4M3;
  if (spec.fp8_cache) spec.k_scale = spec.v_scale = {1};
  if (spec.type == TW_FLOAT8_E4M3) spec.q_scale = {1};
}

void set_lengths(support::Case& spec, const OptionList& options) {
  const int prefills =
      options.has("mixed") ? 1 + (spec.batch - 1) / kSequencesPerPrefill : spec.batch;
  std::vector<int> queries;
  std::vector<int> keys;
  for (int b = 0; b < spec.batch; ++b) {
    keys.push_back(options.has("uneven") ? spec.keys / (7 * b % spec.batch + 1) : spec.keys);
    queries.push_back(b < prefills ? std::min(spec.queries, keys.back()) : 1);
  }
  if (options.has("packed")) {
    spec = spec.packed(queries, keys);
  } else if (options.has("mixed")) {
    spec = spec.packed(queries, {});
  } else if (options.has("uneven")) {
    spec.kv_lengths = keys;
  }
}

double flops_of(const support::Case& spec) {
  double scores = 0;
  for (int b = 0; b < spec.batch; ++b) {
    const double queries = spec.q_length(b);
    const double keys = spec.kv_length(b);
    scores += queries * (spec.left ? kWindowKeys * (1 - kWindowKeys / (2 * keys))
                                   : keys - (spec.causal ? queries / 2 : 0));
  }
  return (spec.backward ? 5 : 2) * scores * spec.heads * (spec.head_size + spec.value_size);
}

double kv_bytes_of(const support::Case& spec) {
  double keys = 0;
  for (int b = 0; b < spec.batch; ++b) keys += spec.kv_length(b);
  return keys * spec.kv_heads * (spec.head_size + spec.value_size) * (spec.fp8_cache ? 1 : 2);
}

Entry parse(std::string line) {
  std::ranges::replace(line, ',', ' ');
  std::istringstream fields(line);
  std::string suite;
  std::string type;
  std::string option;
  support::Case spec;
  fields >> suite >> type >> spec.batch >> spec.queries >> spec.keys >> spec.heads >>
      spec.kv_heads >> spec.head_size >> spec.value_size >> spec.causal >> option;
  for (const tw_dtype known : {TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32}) {
    if (type == support::name_of(known)) spec.type = known;
  }
  if (type == "fp8") spec.type = TW_FLOAT8_E4M3;
  spec.backward = suite.ends_with("backward");

  std::ostringstream name;
  name << suite << '/' << type << "/b" << spec.batch << "_s" << spec.queries;
  if (spec.keys != spec.queries) name << 'x' << spec.keys;
  name << "_h" << spec.heads << "_d" << spec.head_size << (spec.causal ? "/causal" : "/full")
       << (option.empty() ? "" : "/") << option;
  set_options(spec, OptionList(option));
  set_lengths(spec, OptionList(option));
  return {name.str(), spec, suite.starts_with("cpu") ? tilewise::cpu() : support::best_device(),
          flops_of(spec), suite.starts_with("decode") ? kv_bytes_of(spec) : 0};
}

bool accepts(const Entry& entry, const tilewise::Context& context, const std::string& backend) {
  support::Attention probe({.type = entry.spec.type,
                            .head_size = entry.spec.head_size,
                            .value_size = entry.spec.value_size,
                            .page_size = entry.spec.page_size,
                            .fp8_cache = entry.spec.fp8_cache,
                            .backward = entry.spec.backward});
  try {
    probe.upload(context, entry.device, backend);
    return true;
  } catch (const tilewise::Error&) {
    return false;
  }
}

// The case being measured. Its repetitions share it, and the next case frees it.
struct Subject {
  std::string name;
  support::Attention attention;
  support::Accuracy accuracy;
  std::optional<support::Stopwatch> stopwatch;
};

std::optional<Subject> subject;
bool any_wrong = false;

void measure(benchmark::State& state, const Entry& entry, const tilewise::Context& context,
             const std::string& backend) {
  const bool backward = entry.spec.backward;
  if (!subject || subject->name != entry.name + backend) {
    subject.reset();
    support::Attention& attention =
        subject.emplace(Subject{entry.name + backend, support::Attention(entry.spec)}).attention;
    attention.upload(context, entry.device, backend);
    attention.enqueue();
    if (backward) attention.enqueue_backward();
    attention.download();
    subject->accuracy = support::check_accuracy(attention);
    if (backward && subject->accuracy.violation.empty())
      subject->accuracy = support::check_gradients(attention);
    subject->stopwatch.emplace(entry.device, [&attention, backward](void* stream) {
      backward ? attention.enqueue_backward(stream) : attention.enqueue(stream);
    });
  }
  if (!subject->accuracy.violation.empty()) {
    any_wrong = true;
    state.SkipWithError(subject->accuracy.violation.c_str());
    return;
  }
  std::this_thread::sleep_for(kRest);
  while (state.KeepRunning()) state.SetIterationTime(subject->stopwatch.value().seconds());
  state.SetLabel(
      (backward ? subject->attention.backward_plan() : subject->attention.plan()).kernel);
  state.counters["tw_flops"] = {entry.flops, benchmark::Counter::kIsIterationInvariantRate};
  state.counters["tw_error"] = subject->accuracy.error;
  if (entry.kv_bytes > 0) {
    state.counters["tw_kv_bytes"] = entry.kv_bytes;
    state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(entry.kv_bytes));
  }
}

void register_suites() {
  std::istringstream lines(
#include "suites.inc"
  );
  const tilewise::Context cpu;
  const tilewise::Context best(support::best_device());
  benchmark::AddCustomContext("tw_device", best.device_name());
  benchmark::AddCustomContext("tw_version", tw_version());

  std::string line;
  std::getline(lines, line);  // The header.
  while (std::getline(lines, line)) {
    const Entry entry = parse(line);
    const bool on_cpu = entry.device.type == TW_CPU;
    if (on_cpu && !entry.name.starts_with("cpu")) continue;
    const tilewise::Context& context = on_cpu ? cpu : best;
    for (const std::string& backend : tilewise::backends()) {
      if (!accepts(entry, context, backend)) continue;
      benchmark::RegisterBenchmark((entry.name + "/" + backend).c_str(), measure, entry, context,
                                   backend)
          ->UseManualTime()
          ->Iterations(kBurst)
          ->Unit(benchmark::kMicrosecond);
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  register_suites();
  const std::size_t matched = benchmark::RunSpecifiedBenchmarks();
  subject.reset();
  return matched == 0 || any_wrong ? 1 : 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
