#include "kokkos/decode.hpp"
#include "kokkos/host_kernels.hpp"
#include "kokkos/host_launch.hpp"
#include "kokkos/simd_row_tiles.hpp"
#include "kokkos/simd_shapes.hpp"

namespace tw::kokkos {
namespace {

// The cut decides the result's bits, so it is made for this many cores, however many there are.
constexpr int kAssumedCores = 32;
constexpr int kGatheredColumns = 64;

template <class Element>
Decoding<Element> decoding_of(const Problem& problem, void* workspace) {
  using Tiles = SimdRowTiles<Element, Portable>;
  return {problem, Tiles::kMostBlocks, Tiles::kKeyTile, kAssumedCores, workspace};
}

template <class Element>
void gather(const Decoding<Element>& decoding, int threads) {
  run_host_tasks("tilewise::gather", decoding.gathers(), threads, 0, [&](std::int64_t job, void*) {
    decoding.template gather<ExactMath<RealOf<Element>>, kGatheredColumns>(job, 0, 1);
  });
}

template <class Element, class Shape>
void run(const Problem& problem, int threads, void* workspace) {
  using Tiles = SimdRowTiles<Element, Shape>;
  const auto decoding = decoding_of<Element>(problem, workspace);
  Arena measure;
  const Tiles measured(problem, decoding.tile_rows(), measure);
  run_host_tasks("tilewise::decode", decoding.sweeps(), threads, measure.used(),
                 [&](std::int64_t job, void* scratch) {
                   Shape::run([&]() TW_LAMBDA {
                     Arena arena(scratch);
                     Tiles tiles(problem, decoding.tile_rows(), arena);
                     decoding.sweep_piece(tiles, job);
                   });
                 });
  gather(decoding, threads);
}

}  // namespace

Plan plan_decode_on_host(const Problem& problem) {
  return with_simd_types(problem.type, [&]<class Element, class Shape>(Element, Shape) {
    return Plan{.name = Shape::kDecodeName,
                .workspace_bytes = decoding_of<Element>(problem, nullptr).workspace_bytes()};
  });
}

void run_decode_on_host(const Problem& problem, int threads, void* workspace) {
  with_simd_types(problem.type, [&]<class Element, class Shape>(Element, Shape) {
    run<Element, Shape>(problem, threads, workspace);
  });
}

}  // namespace tw::kokkos
