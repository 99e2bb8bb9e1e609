// Computes attention on the best device present, checks it against fp64, and reports.

#include <algorithm>
#include <cstdio>
#include <exception>

#include "support/oracle.hpp"

namespace {

int demonstrate() {
  const tilewise::Device device = support::best_device();
  const bool on_gpu = device.type != TW_CPU;
  const tilewise::Context context(device);
  support::Attention attention({.type = on_gpu ? TW_FLOAT16 : TW_FLOAT32,
                                .queries = on_gpu ? 8192 : 2048,
                                .heads = on_gpu ? 16 : 8,
                                .head_size = 128,
                                .causal = true});
  const support::Case& spec = attention.spec;
  attention.upload(context, device, "auto");
  attention.enqueue();
  attention.download();
  const support::Accuracy accuracy = support::check_accuracy(attention, 1e8);

  const support::Stopwatch stopwatch(device, [&](void* stream) { attention.enqueue(stream); });
  std::vector<double> seconds(5);
  std::ranges::generate(seconds, [&] { return stopwatch.seconds(); });
  std::ranges::sort(seconds);
  const double median = seconds[seconds.size() / 2];

  const double element_megabytes = support::bytes_of(spec.type) / 1e6;
  const double operands = 4.0 * spec.heads * spec.queries * spec.head_size * element_megabytes;
  const double scores = 1.0 * spec.heads * spec.queries * spec.keys * element_megabytes;
  const tilewise::Plan& plan = attention.plan();
  std::printf("Problem  %s\n", spec.describe().c_str());
  std::printf("Device   %s\n", context.device_name().c_str());
  std::printf("Backend  %s (%s)\n", plan.backend.c_str(), plan.kernel.c_str());
  std::printf("Error    %.1e against fp64 on %d rows; unfused attention has %.1e\n", accuracy.error,
              static_cast<int>(accuracy.rows), accuracy.baseline_error);
  std::printf("Speed    %.3g ms, %.3g %s\n", median * 1e3,
              spec.flops() / median / (on_gpu ? 1e12 : 1e9), on_gpu ? "TFLOP/s" : "GFLOP/s");
  std::printf(
      "Memory   %.0f MB of inputs and output, and %zu bytes of workspace; saves the %.0f MB of "
      "scores\n",
      operands, plan.workspace_bytes, scores);
  if (!accuracy.violation.empty()) std::printf("WRONG    %s\n", accuracy.violation.c_str());
  return accuracy.violation.empty() ? 0 : 1;
}

}  // namespace

int main() {
  try {
    return demonstrate();
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
    return 1;
  }
}
