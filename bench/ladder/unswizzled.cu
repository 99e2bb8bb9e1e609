// The sm75 kernel, with its tiles laid out plainly in shared memory.

#include <cmath>

#include "cuda/sm75/forward.cuh"
#include "rung.hpp"

LADDER_RUNG(unswizzled) {
  using Config =
      tw::cuda::MmaConfig<tw::Half, tw::ptx::MmaK8, tw::sm75::forward_policies::d64_plain, false>;
  constexpr int kSize = ladder::kHeadSize;
  const auto [q, k, v, out, workspace, batch, length, heads] = *operands;
  const std::int64_t row_stride = std::int64_t{heads} * kSize;
  const std::int64_t batch_stride = length * row_stride;
  const auto view = [&](void* data) { return tw::View{data, batch_stride, kSize, row_stride, 1}; };

  tw::Problem problem{batch, heads, heads, length, length, kSize, kSize};
  problem.type = problem.kv_type = problem.out_type = tw::DType::kFloat16;
  problem.q = view(q);
  problem.k = view(k);
  problem.v = view(v);
  problem.out = view(out);
  problem.scale = 1 / std::sqrt(kSize);

  const tw::cuda::MmaArguments arguments{tw::TypedProblem<float>(problem),
                                         {problem, Config::kQueryTile, 1}};
  tw::sm75::forward_kernel<Config>
      <<<arguments.scheduler.size(), Config::kThreads, sizeof(Config::Shared), stream>>>(arguments);
  return cudaGetLastError();
}
