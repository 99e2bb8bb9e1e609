// A sink's gradient is the sum of its head's rows' shares. One workgroup adds them, in a fixed
// order.

#include "hip/accumulator.cuh"
#include "hip/parameter_gradients.hpp"
#include "hip/platform.hpp"
#include "hip/terms_table.hpp"
#include "hip/tiles.hpp"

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

  double share = 0;  // A thread may have millions of terms.
  for (int batch = 0; batch < problem.batch; ++batch) {
    const Interval rows = rows_owned(problem.packed_queries, batch, problem.queries);
    for (int row = rows.begin + thread; row < rows.end; row += kThreads) {
      share += arguments.terms.at(batch, head, row)->d_sink;
    }
  }

  auto& shared = isa::shared<ThreadSums>();
  isa::store_shared(shared.of(thread), static_cast<float>(share));
  isa::barrier();  // Every thread's sum is there.
  float sum = 0;
  for (int first = 0; first < kThreads; first += Matrix::kSize) {
    sum += isa::load_shared<float>(shared.of(first + Matrix::b_row()));
  }
  sum = Matrix::sum_across_half(sum);
  if (thread == 0) *problem.d.sinks.at<float>(0, head) = sum;
}

void load_sink_gradient() { load_function(isa::handle_of<SinkArguments, sink_gradient_kernel>()); }

void launch_sink_gradient(const Problem& problem, const Launch& launch) {
  SinkArguments arguments{problem, {problem, launch.workspace}, 0};
  launch_in_slices(isa::handle_of<SinkArguments, sink_gradient_kernel>(), &arguments,
                   arguments.first_head, problem.heads, kThreads, launch);
}

}  // namespace tw::hip
