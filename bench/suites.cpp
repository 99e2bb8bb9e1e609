// The cases of suites.csv under Google Benchmark, on each backend that can run them here.
//
//   tilewise_bench --benchmark_filter='^forward/.*/sm90'
//
// A repetition follows docs/performance.md: a rest, then a burst of five timed calls. Each case is
// checked against fp64 first; a wrong result is an error, and makes the exit status 1.

#include <benchmark/benchmark.h>

#include <chrono>
#include <iostream>
#include <thread>
#include <vector>

#include "support/oracle.hpp"

namespace {

constexpr int kBurst = 5;
constexpr std::chrono::milliseconds kRest{100};

struct Entry {
  std::string name;
  support::Case spec;
  bool on_cpu;
  double flops;
  double kv_bytes;  // Only for decoding.

  [[nodiscard]] tilewise::Device device() const {
    return on_cpu ? tilewise::cpu() : support::best_device();
  }
};

bool accepts(const Entry& entry, const tilewise::Context& context, const std::string& backend) {
  support::Attention probe({.type = entry.spec.type,
                            .head_size = entry.spec.head_size,
                            .value_size = entry.spec.value_size,
                            .page_size = entry.spec.page_size,
                            .fp8_cache = entry.spec.fp8_cache,
                            .backward = entry.spec.backward});
  try {
    probe.upload(context, entry.device(), backend);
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
    attention.upload(context, entry.device(), backend);
    attention.enqueue();
    if (backward) attention.enqueue_backward();
    attention.download();
    subject->accuracy = support::check_accuracy(attention);
    if (backward && subject->accuracy.violation.empty())
      subject->accuracy = support::check_gradients(attention);
    subject->stopwatch.emplace(entry.device(), [&attention, backward](void* stream) {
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
  const std::vector<Entry> entries{
#include "cases.inc"  // Written by native_cases.py.
  };
  const tilewise::Context cpu;
  const tilewise::Context best(support::best_device());
  benchmark::AddCustomContext("tw_device", best.device_name());
  benchmark::AddCustomContext("tw_version", tw_version());

  for (const Entry& entry : entries) {
    if (!entry.on_cpu && entry.device().type == TW_CPU) continue;
    const tilewise::Context& context = entry.on_cpu ? cpu : best;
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
