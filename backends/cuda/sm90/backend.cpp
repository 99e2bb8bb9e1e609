// What the sm90 backend takes: Hopper alone, since no later card has wgmma.

#include "core/scores.hpp"
#include "cuda/runtime/platform.hpp"
#include "plan/error.hpp"

namespace tw {
namespace sm90 {

KernelTable kernels();

namespace {

// Heads over 256 have only the kernels of wide.cuh and backward/wide.cuh.
std::optional<Refusal> refuse_wide_heads(const Problem& problem) {
  const int size = larger(problem.head_size, problem.value_size);
  const auto limit = [&](const char* unless, int largest) -> std::optional<Refusal> {
    if (size <= largest) return std::nullopt;
    return Refusal{text(size == problem.head_size ? "q" : "v", " has head size ", size, "; ",
                        unless, " the limit is ", largest)};
  };
  if (problem.pass == Pass::kBackward) return limit("in the backward pass", 512);
  if (problem.type == DType::kFloat8E4M3) return limit("in float8_e4m3", 256);
  if (problem.cells) return limit("with a block_mask", 256);
  if ((ScoreScales<float>(problem).modifiers & ~(kSoftcapModifier | kTreeModifier)) != 0) {
    return problem.kv_type == problem.type
               ? limit("with these options on the scores", 512)
               : limit("with these options on the scores of a float8_e4m3 cache", 256);
  }
  if (problem.is_latent() && problem.value_size <= 512) return std::nullopt;
  return limit("unless v is a view of up to 512 leading columns of k,", 512);
}

std::optional<Refusal> refuse(const Problem& problem, const Device& device) {
  if (auto refusal = cuda::refuse_device(device, 90, 90)) return refusal;
  if (auto refusal = refuse_wide_types(problem, /*takes_fp8_queries=*/true)) return refusal;
  if (auto refusal = refuse_wide_heads(problem)) return refusal;
  constexpr std::int64_t kLongestStride = std::int64_t{1} << 39;  // TMA's 2^40 bytes.
  for (const auto& [name, view] : {std::pair{"q", &problem.q},
                                   {"k", &problem.k},
                                   {"v", &problem.v},
                                   {"out", &problem.out},
                                   {"d_out", &problem.d.out}}) {
    if (larger(larger(view->batch_stride, view->head_stride), view->row_stride) >= kLongestStride)
      return Refusal{text(name, " has a stride of 2^40 bytes or more")};
  }
  return std::nullopt;
}

void prepare(const Device& device, void* /*stream*/) {
  if (!cuda::refuse_device(device, 90, 90)) cuda::load_backend(kernels(), device);
}

}  // namespace
}  // namespace sm90

extern const Backend kSm90Backend{
    .name = "sm90",
    .refuse = sm90::refuse,
    .layout = {576, kTunedLayout.head_size_multiple, kTunedLayout.row_alignment},
    .kernels = [](DType, const Device&) { return sm90::kernels(); },
    .prepare = sm90::prepare};

}  // namespace tw
