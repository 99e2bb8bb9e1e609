#include "core/kernel_table.hpp"

#include <cstdint>
#include <limits>

#include "core/error.hpp"
#include "core/schedule.hpp"
#include "core/scores.hpp"

namespace tw {
namespace {

constexpr int kLargestHead = 256;
constexpr int kRowAlignment = 16;

// Half of what an int holds: a persistent block's last claim lies past the end.
constexpr std::int64_t kMostTiles = std::int64_t{1} << 30;

std::optional<Refusal> refuse_rows(const char* name, const View& view, DType type) {
  const int element_bytes = bytes_of(type);
  if (view.column_stride != 1) {
    return Refusal{text(name, " has stride ", view.column_stride, " on its last axis; needs 1")};
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(view.data) % kRowAlignment) {
    return Refusal{text(name, " starts ", excess, " bytes past a 16-byte boundary")};
  }
  for (const std::int64_t stride : {view.batch_stride, view.head_stride, view.row_stride}) {
    if (stride < 0 || stride * element_bytes % kRowAlignment != 0) {
      return Refusal{text(name, " has a stride of ", stride * element_bytes,
                          " bytes; needs a non-negative multiple of 16")};
    }
  }
  return std::nullopt;
}

bool takes(const Kernel& kernel, const Problem& problem) {
  if (kernel.only_softcap && ScoreScales<float>(problem).steps != kCapStep) return false;
  return kernel.pass == problem.pass && kernel.type == problem.type &&
         kernel.fp8_cache == (problem.kv_type != problem.type) &&
         kernel.head_size >= problem.head_size && kernel.value_size >= problem.value_size &&
         (kernel.modified || problem.has_plain_scores()) && (kernel.paged || !problem.is_paged());
}

// In arbitrary units. Tiles are paid for whole, so short and ragged lengths favour small ones.
double estimate_time(const Kernel& kernel, const Problem& problem, const Device& device) {
  // A kernel's rate assumes that its blocks all fit one multiprocessor's shared memory.
  const int resident =
      smaller(kernel.blocks_per_processor, device.shared_bytes / kernel.shared_bytes);
  const double time_per_score = 1.0 * (kernel.head_size + kernel.value_size) / kernel.teraflops *
                                kernel.blocks_per_processor / resident;
  // Another tile size would round differently, so this promise rules out looking at the shape.
  if (problem.batch_invariant || problem.pass == Pass::kBackward || kernel.decodes)
    return time_per_score;

  const std::int64_t slots = std::int64_t{device.processors} * resident;
  const std::int64_t tiles = Schedule<int>::count(problem, kernel.query_tile);
  const double tile_time = time_per_score * kernel.query_tile * resident;
  if (problem.is_uniform()) {
    return tile_time * static_cast<double>(ceil_div(tiles, slots)) *
           ceil_div(problem.keys, kernel.key_tile) * kernel.key_tile;
  }
  // Under a mask an average tile sees the window, or the keys short of the diagonal, and its own
  // height besides; its last key tile is half wasted.
  const int diagonal =
      problem.window_right == kUnbounded ? 0 : smaller(problem.queries, problem.keys);
  const auto seen =
      smaller<std::int64_t>(problem.window_left + problem.window_right + kernel.query_tile,
                            problem.keys - (diagonal - kernel.query_tile) / 2);
  const int waste = kernel.query_tile % kernel.key_tile == 0 ? 0 : kernel.key_tile / 2;
  return tile_time * larger(static_cast<double>(tiles) / static_cast<double>(slots), 1.0) *
         static_cast<double>(seen + waste);
}

}  // namespace

std::optional<Refusal> refuse_untuned(const Problem& problem, bool takes_fp8) {
  if (bytes_of(problem.type) != 2 && !(takes_fp8 && problem.type == DType::kFloat8E4M3)) {
    return Refusal{text("q is ", problem.type, "; needs a 16-bit type")};
  }
  for (const auto& [name, size] : {std::pair{"q", problem.head_size}, {"v", problem.value_size}}) {
    if (size % 8 != 0 || size > kLargestHead) {
      return Refusal{text(name, " has head size ", size, "; needs a multiple of 8 up to 256")};
    }
  }
  if (auto refusal = refuse_rows("q", problem.q, problem.type)) return refusal;
  if (auto refusal = refuse_rows("k", problem.k, problem.kv_type)) return refusal;
  if (auto refusal = refuse_rows("v", problem.v, problem.kv_type)) return refusal;
  if (auto refusal = refuse_rows("out", problem.out, problem.out_type)) return refusal;
  if (problem.pass == Pass::kForward) return std::nullopt;
  if (auto refusal = refuse_rows("d_out", problem.d.out, problem.type)) return refusal;
  if (auto refusal = refuse_rows("d_q", problem.d.q, problem.d.type)) return refusal;
  if (auto refusal = refuse_rows("d_k", problem.d.k, problem.d.type)) return refusal;
  return refuse_rows("d_v", problem.d.v, problem.d.type);
}

Verdict choose_kernel(KernelTable kernels, const Problem& problem, const Device& device,
                      bool decodes) {
  const bool plain = problem.has_plain_scores();
  const bool backward = problem.pass == Pass::kBackward;
  const Kernel* best = nullptr;
  double best_time = std::numeric_limits<double>::infinity();
  int least_shared_bytes = 0;
  for (const Kernel* kernel : kernels) {
    if (kernel->decodes != decodes || !takes(*kernel, problem)) continue;
    if (least_shared_bytes == 0 || kernel->shared_bytes < least_shared_bytes) {
      least_shared_bytes = kernel->shared_bytes;
    }
    if (kernel->shared_bytes > device.shared_bytes) continue;
    // A modified kernel serves plain scores only in a build that lacks the plain one.
    const double time = estimate_time(*kernel, problem, device);
    const bool same_kind = best != nullptr && kernel->modified == best->modified;
    if (best == nullptr || (same_kind ? time < best_time : best->modified)) {
      best = kernel;
      best_time = time;
    }
  }
  if (best == nullptr && least_shared_bytes != 0) {
    return Refusal{text("needs ", least_shared_bytes, " bytes of shared memory; the device allows ",
                        device.shared_bytes)};
  }
  if (best == nullptr) {
    return Refusal{text("TILEWISE_KERNELS left this build without a ", backward ? "backward " : "",
                        "kernel for ", problem.type, ", head sizes ", problem.head_size, " and ",
                        problem.value_size, plain ? "" : ", modified scores",
                        problem.is_paged() ? ", a page_table" : "",
                        problem.kv_type == problem.type ? "" : ", a float8_e4m3 cache")};
  }
  const std::int64_t tiles = Schedule<int>::count(problem, best->query_tile);
  if (tiles > kMostTiles) return Refusal{text("q has ", tiles, " tiles; the limit is 2^30")};
  const std::int64_t blocks = backward ? KeySchedule<int>::count(problem, best->key_tile) : tiles;
  if (blocks > kMostTiles) return Refusal{text("k has ", blocks, " tiles; the limit is 2^30")};
  return Plan{.name = best->name, .kernel = best, .blocks = blocks};
}

}  // namespace tw
