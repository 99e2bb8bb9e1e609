// A sink's gradient is the sum of RowTerms::d_sink over its head. One workgroup adds those terms,
// in a fixed order.

#include "hip/accumulator.cuh"
#include "hip/platform.hpp"
#include "hip/policies.hpp"
#include "hip/stages.hpp"
#include "hip/terms_table.hpp"

namespace tw::hip {

struct SinkArguments {
  Problem problem;
  TermsTable terms;
  unsigned first_head;
};

struct alignas(128) ThreadSums {
  unsigned char bytes[kThreads * sizeof(float)];

  TW_DEVICE unsigned char* of(int thread) { return bytes + thread * sizeof(float); }
};

TW_KERNEL(kThreads, 1)
void sink_gradient_kernel(const SinkArguments arguments) {
  const Problem& problem = arguments.problem;
  const auto head = static_cast<int>(arguments.first_head + isa::workgroup_index());
  const auto thread = static_cast<int>(isa::thread_index());

  double partial = 0;  // A thread may have millions of terms.
  for (int batch = 0; batch < problem.batch; ++batch) {
    const Interval rows = rows_owned(problem.packed_queries, batch, problem.queries);
    for (int row = rows.begin + thread; row < rows.end; row += kThreads) {
      partial += arguments.terms.at(batch, head, row)->d_sink;
    }
  }

  auto& shared = isa::shared<ThreadSums>();
  isa::store_shared(shared.of(thread), static_cast<float>(partial));
  isa::barrier();  // Every thread has stored its sum.
  float sum = 0;
  for (int first = 0; first < kThreads; first += Matrix::kSize) {
    sum += isa::load_shared<float>(shared.of(first + Matrix::b_row()));
  }
  sum = Matrix::sum_across_half(sum);
  if (thread == 0) *problem.d.sinks.at<float>(0, head) = sum;
}

const Stage* sink_gradient_stage() {
  static constexpr auto kHandle = isa::handle_of<SinkArguments, sink_gradient_kernel>;
  static const Stage kStage{
      .name = "d_sinks",
      .blocks = [](const Problem& problem, const Launch&) -> std::int64_t {
        return problem.d.sinks ? problem.heads : 0;
      },
      .enqueue =
          [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
            SinkArguments arguments{problem, {problem, context.workspace}, 0};
            launch_in_slices(kHandle(), &arguments, arguments.first_head, launch.blocks, kThreads,
                             context.device, context.stream);
          },
      .load = [] { load_function(kHandle()); }};
  return &kStage;
}

}  // namespace tw::hip
