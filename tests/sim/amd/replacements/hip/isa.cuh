// Stands in for backends/hip/isa.cuh: the same functions, on the model.
#pragma once

#include <cstring>

#include "core/numbers.hpp"
#include "hip/registers.hpp"
#include "sim/amd/lds.hpp"
#include "sim/amd/runtime.hpp"
#include "sim/amd/workgroup.hpp"
#include "sim/common/arithmetic.hpp"

#define TW_DEVICE inline
#define TW_KERNEL(threads, waves)

namespace tw::hip::isa {

inline constexpr Family kFamily = Family::TILEWISE_MODEL_FAMILY;

template <class Arguments, void (*kKernel)(Arguments)>
const void* handle_of() {
  static constexpr sim::amd::Function kFunction{
      kFamily, [](const void* arguments) { kKernel(*static_cast<const Arguments*>(arguments)); }};
  return &kFunction;
}

// ---- Waves ----

using sim::amd::any;
using sim::amd::barrier;
using sim::amd::read_lane;
using sim::amd::thread_index;
using sim::amd::workgroup_index;

inline int uniform(int value) { return static_cast<int>(read_lane(value, 0)); }
inline void pin_schedule() {}
inline void pin_accumulator(float* /*sums*/) {}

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
  static_assert(sizeof(Storage) <= sim::amd::Lds::kCapacity);
  return *static_cast<Storage*>(sim::amd::shared_memory(sizeof(Storage), alignof(Storage)));
}

template <class T>
T load_shared(const unsigned char* address) {
  sim::amd::note_shared_access(address, sizeof(T), false);
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void store_shared(unsigned char* address, T value) {
  sim::amd::note_shared_access(address, sizeof(T), true);
  std::memcpy(address, &value, sizeof value);
}

// ---- Arithmetic ----

using sim::exp2;
using sim::log2;
using sim::reciprocal;

inline float widen(Half x) { return tw::widen(x); }

inline Word low_halves(Word a, Word b) { return (a & 0xFFFFU) | b << 16; }
inline Word high_halves(Word a, Word b) { return low_halves(a >> 16, b >> 16); }

inline Word pack_halves(float low, float high) { return sim::pack_fp16(low, high); }

// ---- Matrix instructions ----

template <class Element>
void mfma_32x32x8(Words<2> a, Words<2> b, float (&c)[16]) {
  sim::amd::multiply(Family::kCdna, kDTypeOf<Element>, &a, &b, c);
}

template <class Element, class Operand>
void wmma_16x16x16(Operand a, Operand b, float (&c)[8]) {
  constexpr Family kOwner = sizeof(Operand) == sizeof(Words<8>) ? Family::kRdna3 : Family::kRdna4;
  sim::amd::multiply(kOwner, kDTypeOf<Element>, &a, &b, c);
}

}  // namespace tw::hip::isa
