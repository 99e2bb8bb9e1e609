// Gathers the pieces of the sequences that decoding has cut, always in the order of their keys. A
// workgroup takes one head of one sequence, and a thread one chunk of one token's row.

#include "hip/decoding.hpp"
#include "hip/platform.hpp"
#include "hip/rows.cuh"

namespace tw::hip {

struct GatherArguments {
  TypedProblem<float> problem;
  Decoding decoding;
  unsigned first_workgroup;
};

constexpr int kRowThreads = kThreads / kMostDecodedQueries;

template <class T>
TW_DEVICE void store_elements(const Elements<float>& values, T* first) {
  Elements<T> narrowed;
  TW_UNROLL
  for (int c = 0; c < kChunkColumns; ++c) narrowed.at[c] = narrow<T>(values.at[c]);
  *reinterpret_cast<Elements<T>*>(first) = narrowed;
}

TW_KERNEL(kThreads, 1)
void gather_kernel(const GatherArguments arguments) {
  const TypedProblem<float>& problem = arguments.problem;
  const Partials<float>& partials = arguments.decoding.partials;
  const unsigned index = arguments.first_workgroup + isa::workgroup_index();
  const auto batch = static_cast<int>(index / problem.heads);
  const auto thread = static_cast<int>(isa::thread_index());
  const FoldedRow row{thread / kRowThreads, static_cast<int>(index % problem.heads)};
  const int column = thread % kRowThreads * kChunkColumns;

  const Sequence sequence = Sequence::of(problem, batch);
  const int pieces = arguments.decoding.pieces.count(sequence.keys);
  if (sequence.queries > kMostDecodedQueries || pieces == 1) return;
  if (row.token >= sequence.query_rows.size() || column >= problem.value_size) return;

  Elements<float> output{};
  const Share<float> whole = gather_shares<Math>(
      row.token < sequence.queries ? pieces : 0, problem.scales.softmax,
      [&](int piece) TW_LAMBDA { return partials.share(batch, row, piece); },
      [&](int piece, float weight) TW_LAMBDA {
        const auto part = load_elements(partials.output(batch, row, piece) + column);
        TW_UNROLL
        for (int c = 0; c < kChunkColumns; ++c) output.at[c] += weight * part.at[c];
      });
  const float factor = finish_gathered<Math>(whole, problem, sequence, batch, row, column == 0);
  TW_UNROLL
  for (float& x : output.at) x = factor == 0 ? 0 : x * factor;

  const auto store_as = [&]<class T>(T) TW_LAMBDA {
    store_elements(
        output, problem.out.at<T>(batch, row.head, sequence.query_rows.begin + row.token) + column);
  };
  switch (problem.out_type) {
    case DType::kFloat16: return store_as(Half{});
    case DType::kBFloat16: return store_as(BFloat16{});
    default: return store_as(float{});
  }
}

void load_gather() { load_function(isa::handle_of<GatherArguments, gather_kernel>()); }

void launch_gather(const Problem& problem, const Decoding& decoding, const Launch& launch) {
  constexpr int kWidestWave = 64;
  GatherArguments arguments{TypedProblem<float>(problem), decoding, 0};
  launch_in_slices(isa::handle_of<GatherArguments, gather_kernel>(), &arguments,
                   arguments.first_workgroup, std::int64_t{problem.batch} * problem.heads,
                   ceil_div(decoding.tokens * kRowThreads, kWidestWave) * kWidestWave, launch);
}

}  // namespace tw::hip
