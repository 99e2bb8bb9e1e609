// The CPU instruction sets, and the choice among them.
//
// Code is compiled for one by being inlined into its run(). Compiling a file with -mavx512f instead
// would let the linker pick an AVX-512 copy of some inline function for the whole library.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "kokkos/algorithm/entry.hpp"
#include "plan/error.hpp"

namespace tw::kokkos {

// The shape of the accumulator that fills an instruction set's registers.
template <int kBytes, int kVectorsPerLine>
struct SimdShape {
  static constexpr int kVectorBytes = kBytes;
  static constexpr int kVectors = kVectorsPerLine;
  static constexpr int kLines = 6;

  struct Claim {};  // What a thread holds while it multiplies tiles.

  template <class Vector, class Real>
  TW_INLINE static void multiply_add(Vector& sum, Real a, const Vector& b) {
    sum += a * b;
  }
};

#ifdef __x86_64__
struct Avx512 : SimdShape<64, 4> {
  static constexpr const char* kForwardName = "kokkos_forward_avx512";
  static constexpr const char* kDecodeName = "kokkos_decode_avx512";
  static constexpr const char* kBackwardName = "kokkos_backward_avx512";

  // Each widens a vector's worth of neighbouring elements, which is much of the work in decoding.
  [[gnu::target("avx512f")]] static void widen(float* to, const BFloat16* from) {
    _mm512_store_si512(
        to, _mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, halves_at(from)), 16));
  }

  [[gnu::target("avx512f")]] static void widen(float* to, const Half* from) {
    _mm512_store_ps(to, _mm512_maskz_cvtph_ps(kAll, halves_at(from)));
  }

  // Shifted into an fp16, an e4m3 is 2^-8 of its value. The exponent's top bit must then be set
  // only for NaN, which is the one value that carries into it when 1 is added.
  [[gnu::target("avx512f")]] static void widen(float* to, const Float8* from) {
    using Words [[gnu::vector_size(32)]] = std::uint16_t;
    const auto x = reinterpret_cast<Words>(
        _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
    const Words halves = (x ^ ((x + 1) & 0x80)) << 7;
    _mm512_store_ps(to, _mm512_maskz_cvtph_ps(kAll, reinterpret_cast<__m256i>(halves)) * 0x1p8F);
  }

  template <class Body>
  [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma"), gnu::noinline]] static void run(
      Body body) {
    body();
  }

 private:
  // GCC 12 warns of an uninitialised value in the forms that have no mask.
  static constexpr __mmask16 kAll = 0xFFFF;

  [[gnu::target("avx512f")]] TW_INLINE static __m256i halves_at(const void* first) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(first));
  }
};

struct Avx2 : SimdShape<32, 2> {
  static constexpr const char* kForwardName = "kokkos_forward_avx2";
  static constexpr const char* kDecodeName = "kokkos_decode_avx2";
  static constexpr const char* kBackwardName = "kokkos_backward_avx2";

  template <class Body>
  [[gnu::target("avx2,fma"), gnu::noinline]] static void run(Body body) {
    body();
  }
};
#endif

#ifdef __aarch64__
using PortableShape = SimdShape<16, 4>;
#else
using PortableShape = SimdShape<16, 2>;
#endif

struct Portable : PortableShape {
  static constexpr const char* kForwardName = "kokkos_forward_portable";
  static constexpr const char* kDecodeName = "kokkos_decode_portable";
  static constexpr const char* kBackwardName = "kokkos_backward_portable";

  template <class Body>
  [[gnu::noinline]] static void run(Body body) {
    body();
  }
};

// The last two differ from kAvx512 only in bf16. Linux is asked for AMX when that is first used.
enum class Isa : std::uint8_t { kPortable, kAvx2, kAvx512, kAvx512Bf16, kAvx512MaybeAmx };

// The widest that the processor has and the environment variable TILEWISE_CPU_ISA allows.
inline Isa find_isa() {
  const char* setting = std::getenv("TILEWISE_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view limit = setting == nullptr ? "" : setting;
  if (!limit.empty() && limit != "avx512" && limit != "avx2" && limit != "portable") {
    reject("TILEWISE_CPU_ISA is \"", limit, "\"; expected avx512, avx2 or portable");
  }
#ifdef __x86_64__
  if ((limit.empty() || limit == "avx512") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (!limit.empty() || !__builtin_cpu_supports("avx512bf16")) return Isa::kAvx512;
    // Only on AMD's cores has a bf16 dot product been measured to beat two multiply-adds.
    return __builtin_cpu_is("amd") ? Isa::kAvx512Bf16 : Isa::kAvx512MaybeAmx;
  }
  if (limit != "portable" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return Isa::kAvx2;
#endif
  return Isa::kPortable;
}

inline Isa isa() {
  static const Isa found = find_isa();
  return found;
}

// Returns use(Element{}, Shape{}) for a type and the instruction set in use.
template <class Use>
auto with_simd_types(DType type, Use use) {
  [[maybe_unused]] const Isa widest = isa();
  const auto with_shape = [&](auto element) {
#ifdef TILEWISE_ONLY_SHAPE  // For the scripts in ci/: each shape is slow to compile.
    return use(element, TILEWISE_ONLY_SHAPE{});
#else
#ifdef __x86_64__
    if (widest >= Isa::kAvx512) return use(element, Avx512{});
    if (widest == Isa::kAvx2) return use(element, Avx2{});
#endif
    return use(element, Portable{});
#endif
  };
  return with_element(type, with_shape);
}

}  // namespace tw::kokkos
