// Decoding as tasks for the CPU's cores.

#include "kokkos/algorithm/decode.hpp"

#include "kokkos/algorithm/entry.hpp"
#include "kokkos/cpu/kernels.hpp"
#include "kokkos/cpu/launch.hpp"
#include "kokkos/cpu/simd_row_tiles.hpp"
#include "kokkos/cpu/simd_shapes.hpp"

namespace tw::kokkos {
namespace {

template <class Element, class Shape>
void run_decode(const Problem& problem, const Launch& launch, const LaunchContext& context) {
  using Tiles = SimdRowTiles<Element, Shape>;
  const HostThreads threads(context);
  const Decoding<Element> decoding(problem, launch.decode, context.workspace);
  Arena measure;
  const Tiles measured(problem, launch.decode.tile_rows, threads, measure);
  threads.run("tilewise::decode", launch.blocks, measure.used(),
              [&](std::int64_t job, void* scratch) {
                Shape::run([&]() TW_LAMBDA {
                  Arena arena(scratch);
                  Tiles tiles(problem, launch.decode.tile_rows, threads, arena);
                  decoding.attend_split(tiles, job);
                });
              });
}

template <class Element>
void run_combine(const Problem& problem, const Launch& launch, const LaunchContext& context) {
  constexpr int kColumnsAtOnce = 64;
  const Decoding<Element> decoding(problem, launch.decode, context.workspace);
  HostThreads(context).run("tilewise::combine", launch.blocks, 0, [&](std::int64_t job, void*) {
    decoding.template combine<ExactMath<RealOf<Element>>, kColumnsAtOnce>(job, 0, 1);
  });
}

template <class Element, class Shape>
constexpr Stage kDecodeLoop{.enqueue = run_decode<Element, Shape>};

template <class Element>
constexpr Stage kCombine{
    .name = "split_kv_combine",
    .blocks = [](const Problem& problem,
                 const Launch& launch) { return count_combine_jobs(problem, launch.decode); },
    .enqueue = run_combine<Element>};

template <class Element, class Shape>
constexpr Kernel kCpuDecode{.name = Shape::kDecodeName,
                            .type = kDTypeOf<Element>,
                            .features = kDecoding | kEveryInput,
                            .modifiers = kGeneral,
                            .head_size = kLargestHead,
                            .value_size = kLargestHead,
                            .query_tile = SimdRowTiles<Element, Shape>::kMostBlocks,
                            .key_tile = SimdRowTiles<Element, Shape>::kKeyTile,
                            .stages = kStagesOf<kDecodeLoop<Element, Shape>, kCombine<Element>>};

}  // namespace

const Kernel* cpu_decode_kernel(DType type) {
  return with_simd_types(
      type, []<class Element, class Shape>(Element, Shape) { return &kCpuDecode<Element, Shape>; });
}

}  // namespace tw::kokkos
