// Each instruction set gets one function with a target attribute, and everything is inlined into
// it. Compiling the file with -mavx512f instead would let the linker pick an AVX-512 copy of some
// inline function for the whole library.

#include "kokkos/host_kernels.hpp"

#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "kokkos/forward.hpp"
#include "kokkos/simd_tiles.hpp"

namespace tw::kokkos {
namespace {

template <class Element, class Shape>
TW_INLINE void attend_with(const Problem& problem, QueryTile tile, int tile_rows, void* scratch) {
  using Tiles = SimdTiles<Element, Shape>;
  const TypedProblem<typename Tiles::Real> typed(problem);
  Tiles tiles(typed, tile_rows, scratch);
  attend(tiles, typed, tile);
}

template <class Element>
void attend_portable(const Problem& problem, QueryTile tile, int tile_rows, void* scratch) {
  attend_with<Element, Portable>(problem, tile, tile_rows, scratch);
}

#ifdef __x86_64__
template <class Element>
[[gnu::target("avx2,fma")]] void attend_avx2(const Problem& problem, QueryTile tile, int tile_rows,
                                             void* scratch) {
  attend_with<Element, Avx2>(problem, tile, tile_rows, scratch);
}

template <class Element>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma")]] void attend_avx512(const Problem& problem,
                                                                             QueryTile tile,
                                                                             int tile_rows,
                                                                             void* scratch) {
  attend_with<Element, Avx512>(problem, tile, tile_rows, scratch);
}
#endif

template <class Element, class Shape>
HostKernel describe(const char* name, decltype(HostKernel::attend) function) {
  using Tiles = SimdTiles<Element, Shape>;
  return {name, Tiles::kBlockRows, Tiles::kMostRows, Tiles::scratch_bytes, function};
}

template <class Element>
HostKernel choose() {
  const char* setting = std::getenv("TILEWISE_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view limit = setting == nullptr || *setting == '\0' ? "avx512" : setting;
  if (limit != "avx512" && limit != "avx2" && limit != "portable") {
    reject("TILEWISE_CPU_ISA is \"", limit, "\"; expected avx512, avx2 or portable");
  }
#ifdef __x86_64__
  if (limit == "avx512" && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return describe<Element, Avx512>("kokkos_forward_avx512", attend_avx512<Element>);
  }
  if (limit != "portable" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return describe<Element, Avx2>("kokkos_forward_avx2", attend_avx2<Element>);
  }
#endif
  return describe<Element, Portable>("kokkos_forward_portable", attend_portable<Element>);
}

template <class Element>
const HostKernel& chosen() {
  static const HostKernel kernel = choose<Element>();
  return kernel;
}

}  // namespace

const HostKernel& host_kernel(DType type) {
  switch (type) {
    case DType::kFloat16: return chosen<Half>();
    case DType::kBFloat16: return chosen<BFloat16>();
    case DType::kFloat32: return chosen<float>();
    default: return chosen<double>();
  }
}

}  // namespace tw::kokkos
