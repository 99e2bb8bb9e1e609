// The combine kernel of split-KV, which always adds the splits in the order of their keys. A
// workgroup takes eight tokens of one head, and a thread one chunk of one token's row.

#include "hip/platform.hpp"
#include "hip/policies.hpp"
#include "hip/rows.cuh"
#include "hip/stages.hpp"

namespace tw::hip {

struct CombineArguments {
  TypedProblem<float> problem;
  DecodeTiling tiling;
  SplitKvWorkspace<float> partials;
  unsigned first_workgroup;
};

constexpr int kTokens = 8;  // Of a workgroup.
constexpr int kRowThreads = kThreads / kTokens;

template <class T>
TW_DEVICE void store_elements(const Elements<float>& values, T* first) {
  Elements<T> narrowed;
  TW_UNROLL
  for (int c = 0; c < kChunkColumns; ++c) narrowed.at[c] = narrow<T>(values.at[c]);
  *reinterpret_cast<Elements<T>*>(first) = narrowed;
}

TW_KERNEL(kThreads, 1)
void combine_kernel(const CombineArguments arguments) {
  const TypedProblem<float>& problem = arguments.problem;
  const SplitKvWorkspace<float>& partials = arguments.partials;
  const unsigned index = arguments.first_workgroup + isa::workgroup_index();
  const unsigned token_tiles = ceil_div(arguments.tiling.tokens, kTokens);
  const unsigned of_sequences = index / problem.heads;
  const auto batch = static_cast<int>(of_sequences / token_tiles);
  const auto first_token = static_cast<int>(of_sequences % token_tiles) * kTokens;
  const auto thread = static_cast<int>(isa::thread_index());
  const GqaRow row{first_token + thread / kRowThreads, static_cast<int>(index % problem.heads)};
  const int column = thread % kRowThreads * kChunkColumns;

  const Sequence sequence = Sequence::of(problem, batch);
  const int splits = arguments.tiling.splits.count(sequence.keys);
  if (sequence.queries > arguments.tiling.tokens || splits == 1) return;
  if (row.token >= sequence.query_rows.size() || column >= problem.value_size) return;

  Elements<float> output{};
  const PartialState<float> combined = combine_states<Math>(
      row.token < sequence.queries ? splits : 0, problem.scales.softmax,
      [&](int split) TW_LAMBDA { return partials.of(batch, row).state(split); },
      [&](int split, float weight) TW_LAMBDA {
        const auto part = load_elements(partials.of(batch, row).output(split) + column);
        TW_UNROLL
        for (int c = 0; c < kChunkColumns; ++c) output.at[c] += weight * part.at[c];
      });
  const auto scales = finish_combined<Math>(combined, problem, sequence, batch, row, column == 0);
  TW_UNROLL
  for (float& x : output.at) x = scales.empty[0] ? 0 : x * scales.factor[0];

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

const Stage* combine_stage() {
  static constexpr auto kHandle = isa::handle_of<CombineArguments, combine_kernel>;
  static const Stage kStage{
      .name = "split_kv_combine",
      .blocks =
          [](const Problem& problem, const Launch& launch) {
            const int tiles =
                launch.decode.splits.most() == 1 ? 0 : ceil_div(launch.decode.tokens, kTokens);
            return std::int64_t{problem.batch} * problem.heads * tiles;
          },
      .enqueue =
          [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
            constexpr int kWidestWave = 64;
            const int waves =
                ceil_div(smaller(launch.decode.tokens, kTokens) * kRowThreads, kWidestWave);
            CombineArguments arguments{TypedProblem<float>(problem),
                                       launch.decode,
                                       {problem, launch.decode, context.workspace},
                                       0};
            launch_in_slices(kHandle(), &arguments, arguments.first_workgroup, launch.blocks,
                             waves * kWidestWave, context.device, context.stream);
          },
      .load = [] { load_function(kHandle()); }};
  return &kStage;
}

}  // namespace tw::hip
