// Stands in for backends/hip/isa.cuh: the same functions, on the model.
#pragma once

#include <cmath>
#include <cstring>

#include "core/numbers.hpp"
#include "hip/registers.hpp"
#include "wavefront/lds.hpp"
#include "wavefront/runtime.hpp"
#include "wavefront/workgroup.hpp"

#define TW_DEVICE inline
#define TW_KERNEL(threads, waves)

namespace tw::hip::isa {

inline constexpr Family kFamily = Family::TILEWISE_MODEL_FAMILY;

template <class Arguments, void (*kKernel)(Arguments)>
const void* handle_of() {
  static constexpr wavefront::Function kFunction{
      kFamily, [](const void* arguments) { kKernel(*static_cast<const Arguments*>(arguments)); }};
  return &kFunction;
}

// ---- Waves ----

using wavefront::any;
using wavefront::barrier;
using wavefront::read_lane;
using wavefront::thread_index;
using wavefront::workgroup_index;

inline int uniform(int value) { return static_cast<int>(read_lane(value, 0)); }
inline void pin_schedule() {}
inline void pin_sums(float* /*sums*/) {}

template <class T>
T opaque(T value) {
  const volatile T copy = value;
  return copy;
}

// ---- Memory ----

template <class Arguments>
const Arguments& reread(const Arguments& arguments) {
  return arguments;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

inline Chunk load_chunk(const void* address) { return *static_cast<const Chunk*>(address); }

template <class Element>
const Element* zero_row() {
  alignas(Chunk) static const Element kZeros[256]{};
  return kZeros;
}

template <class Storage>
Storage& shared() {
  static_assert(sizeof(Storage) <= wavefront::Lds::kCapacity);
  return *static_cast<Storage*>(wavefront::shared_memory(sizeof(Storage), alignof(Storage)));
}

template <class T>
T load_shared(const unsigned char* address) {
  wavefront::note_shared_access(address, sizeof(T), false);
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void store_shared(unsigned char* address, T value) {
  wavefront::note_shared_access(address, sizeof(T), true);
  std::memcpy(address, &value, sizeof value);
}

// ---- Arithmetic ----

// The transcendental unit has no subnormal numbers.
inline float flushed(float x) { return std::fabs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }
inline float exp2(float x) { return flushed(std::exp2(x)); }
inline float log2(float x) { return std::log2(flushed(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }

inline float widen(Half x) { return tw::widen(x); }

inline Word low_halves(Word a, Word b) { return (a & 0xFFFFU) | b << 16; }
inline Word high_halves(Word a, Word b) { return low_halves(a >> 16, b >> 16); }

inline Word pack_halves(float low, float high) {
  return low_halves(narrow<Half>(low).bits, narrow<Half>(high).bits);
}

// ---- Matrix instructions ----

template <class Element>
void mfma_32x32x8(Words<2> a, Words<2> b, float (&c)[16]) {
  wavefront::multiply(Family::kCdna, kDTypeOf<Element>, &a, &b, c);
}

template <class Element, class Operand>
void wmma_16x16x16(Operand a, Operand b, float (&c)[8]) {
  constexpr Family kOwner = sizeof(Operand) == sizeof(Words<8>) ? Family::kRdna3 : Family::kRdna4;
  wavefront::multiply(kOwner, kDTypeOf<Element>, &a, &b, c);
}

}  // namespace tw::hip::isa
