// Everything that the kernels ask of an AMD GPU, one instruction or so to a function. No other
// device code names a builtin, so the tests can run it all on a CPU by replacing this file.
#pragma once

#include <hip/hip_runtime.h>

#include <type_traits>

#include "core/numbers.hpp"
#include "hip/registers.hpp"

#define TW_DEVICE __device__ inline __attribute__((always_inline))

// The second bound caps the registers, so that this many waves fit on a SIMD.
#define TW_KERNEL(threads, waves) __global__ __launch_bounds__(threads, waves)

namespace tw::hip::isa {

#if defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__)
inline constexpr Family kFamily = Family::kCdna;
#elif defined(__GFX11__)
inline constexpr Family kFamily = Family::kRdna3;
#elif defined(__GFX12__)
inline constexpr Family kFamily = Family::kRdna4;
#else
#error "Tilewise's HIP kernels are for CDNA 2 to 4, RDNA 3 and RDNA 4"
#endif

// What HIP's runtime knows a kernel by.
template <class Arguments, void (*kKernel)(Arguments)>
const void* handle_of() {
  return reinterpret_cast<const void*>(kKernel);
}

// ---- Waves ----

TW_DEVICE unsigned thread_index() { return __builtin_amdgcn_workitem_id_x(); }
TW_DEVICE unsigned workgroup_index() { return __builtin_amdgcn_workgroup_id_x(); }

// Moves a value that all lanes share to a scalar register.
TW_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

TW_DEVICE bool any(bool flag) { return __builtin_amdgcn_ballot_w64(flag) != 0; }

TW_DEVICE Word read_lane(Word value, int lane) {
  return __builtin_amdgcn_ds_bpermute(4 * lane, static_cast<int>(value));
}

// The compiler moves no instruction across this.
TW_DEVICE void pin_schedule() { __builtin_amdgcn_sched_barrier(0); }

// Hides a value's origin, so that what made it fuses with nothing, and what uses it stays here.
template <class T>
TW_DEVICE T opaque(T value) {
  asm volatile("" : "+v"(value));
  return value;
}

// A CDNA wave with a SIMD to itself keeps its accumulator in the AGPRs, a second register file
// that only MFMA computes on. This holds it there on both sides of this point.
template <int kElements>
TW_DEVICE void pin_accumulator(float (&accumulator)[kElements]) {
#ifdef __GFX9__
  Vector<float, kElements> block;
  __builtin_memcpy(&block, accumulator, sizeof block);
  asm volatile("" : "+a"(block));
  __builtin_memcpy(accumulator, &block, sizeof block);
#else
  static_cast<void>(accumulator);
#endif
}

// ---- Global memory ----

// The kernel's one argument again. The compiler loads all the fields that it can see used as the
// kernel starts; those read through this are loaded after this point, and hold no register before.
template <class Arguments>
TW_DEVICE const Arguments& reread(const Arguments& /*arguments*/) {
  auto* segment = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(segment));
  return *static_cast<const Arguments*>((const void*)segment);  // Only this cast changes spaces.
}

// Says that an address is global, which the compiler can lose sight of in a choice between two.
TW_DEVICE Chunk load_chunk(const void* address) {
  return *(const __attribute__((address_space(1))) Chunk*)address;
}

// The longest row, all zeros. Loading from here in place of a row that must not be read takes no
// branch, so loads still leave back to back.
template <class Element>
TW_DEVICE const Element* zero_row() {
  static __device__ Chunk zeros[256 / kChunkColumns];
  return reinterpret_cast<const Element*>(zeros);
}

// ---- LDS ----

template <class Storage>
TW_DEVICE Storage& shared() {
  __shared__ Storage storage;
  return storage;
}

template <class T>
TW_DEVICE T load_shared(const unsigned char* address) {
  return *reinterpret_cast<const T*>(address);
}

template <class T>
TW_DEVICE void store_shared(unsigned char* address, T value) {
  *reinterpret_cast<T*>(address) = value;
}

TW_DEVICE void barrier() { __syncthreads(); }

// ---- Arithmetic ----

TW_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
TW_DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }
TW_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

TW_DEVICE float widen(Half x) { return static_cast<float>(bit_cast<_Float16>(x)); }

TW_DEVICE Word pack_halves(float low, float high) {
  return bit_cast<Word>(
      Vector<_Float16, 2>{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

// The low halves of two words, or their high halves, side by side.
TW_DEVICE Word low_halves(Word a, Word b) { return __builtin_amdgcn_perm(b, a, 0x05040100); }
TW_DEVICE Word high_halves(Word a, Word b) { return __builtin_amdgcn_perm(b, a, 0x07060302); }

// ---- Matrix instructions: c += a b ----

template <class Element, class Words>
TW_DEVICE auto elements(Words words) {
  using Scalar = std::conditional_t<std::is_same_v<Element, Half>, _Float16, short>;
  return bit_cast<Vector<Scalar, sizeof(Words) / 2>>(words);
}

template <class Element>
TW_DEVICE void mfma_32x32x8(Words<2> a, Words<2> b, float (&c)[16]) {
  Vector<float, 16> sum;
  __builtin_memcpy(&sum, c, sizeof sum);
  if constexpr (std::is_same_v<Element, Half>) {
    sum = __builtin_amdgcn_mfma_f32_32x32x8f16(elements<Element>(a), elements<Element>(b), sum, 0,
                                               0, 0);
  } else {
    sum = __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(elements<Element>(a), elements<Element>(b), sum,
                                                   0, 0, 0);
  }
  __builtin_memcpy(c, &sum, sizeof sum);
}

// RDNA3 takes operands of eight words, and RDNA4 of four.
template <class Element, class Operand>
TW_DEVICE void wmma_16x16x16(Operand a, Operand b, float (&c)[8]) {
  constexpr bool kHalf = std::is_same_v<Element, Half>;
  constexpr bool kRdna3 = sizeof(Operand) == sizeof(Words<8>);
  const auto x = elements<Element>(a);
  const auto y = elements<Element>(b);
  Vector<float, 8> sum;
  __builtin_memcpy(&sum, c, sizeof sum);
  if constexpr (kRdna3 && kHalf) {
    sum = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, sum);
  } else if constexpr (kRdna3) {
    sum = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(x, y, sum);
  } else if constexpr (kHalf) {
    sum = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x, y, sum);
  } else {
    sum = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(x, y, sum);
  }
  __builtin_memcpy(c, &sum, sizeof sum);
}

}  // namespace tw::hip::isa
