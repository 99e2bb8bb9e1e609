// mma and wgmma, with the layouts of the PTX manual.

#include "sim/nvidia/tensor_cores.hpp"

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "sim/common/widen.hpp"
#include "sim/nvidia/machine.hpp"

namespace sim::nvidia {
namespace {

// ---- Arithmetic ----

using Floats = float __attribute__((vector_size(sizeof(Column)), may_alias));
using Words = std::uint32_t __attribute__((vector_size(sizeof(Column)), may_alias));
using Halves = std::uint16_t __attribute__((vector_size(sizeof(Column) / 2)));

// Converts the eight elements of a 16-byte chunk.
void widen(tw::DType type, const void* chunk, float* values) {
  const __m128i bits = _mm_loadu_si128(static_cast<const __m128i*>(chunk));
  _mm256_storeu_ps(values, widen_eight(type, bits));
}

void widen(tw::DType type, const OperandA& a, Column (&columns)[kDepth]) {
  for (int k = 0; k < kDepth; ++k) {
    const Words words = *reinterpret_cast<const Words*>(a.pairs[k / 2]) >> (k % 2 * 16);
    const Halves halves = __builtin_convertvector(words, Halves);
    widen(type, &halves, columns[k].rows);
    widen(type, reinterpret_cast<const std::byte*>(&halves) + kChunkBytes, columns[k].rows + 8);
  }
}

// d = a b + c for eight columns. b is 8 x 16, or if kTransposed, 16 x 8.
template <bool kTransposed>
void multiply(const Column (&a)[kDepth], const float* b, const Column* c, Column* d) {
  Floats accumulators[8];
#pragma GCC unroll 8
  for (int n = 0; n < 8; ++n) accumulators[n] = *reinterpret_cast<const Floats*>(&c[n]);
  for (int k = 0; k < kDepth; ++k) {
    const Floats column = *reinterpret_cast<const Floats*>(&a[k]);
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n)
      accumulators[n] += column * b[kTransposed ? 8 * k + n : kDepth * n + k];
  }
#pragma GCC unroll 8
  for (int n = 0; n < 8; ++n) *reinterpret_cast<Floats*>(&d[n]) = accumulators[n];
}

// ---- Arithmetic in fp8, where K is 32 and the accumulator keeps only 14 bits ----

using Integers = std::int32_t __attribute__((vector_size(sizeof(Column))));

float widen(std::byte bits) { return tw::widen(tw::Float8{static_cast<std::uint8_t>(bits)}); }

// Every term is aligned to the largest and cut off 13 bits below its leading one; so is the sum.
void accumulate_fp8(const Column (&a)[kFp8Depth], const float* b, Column& d) {
  constexpr std::int32_t kExponent = 0x7F80'0000;
  constexpr int kKeptBits = 13;
  Floats terms[kFp8Depth + 1];
  for (int k = 0; k < kFp8Depth; ++k) terms[k] = *reinterpret_cast<const Floats*>(&a[k]) * b[k];
  terms[kFp8Depth] = *reinterpret_cast<const Floats*>(&d);

  Integers top = Integers{} + (32 << 23);  // Keeps the quantum and its inverse normal.
  for (const Floats& term : terms) {
    const Integers exponent = reinterpret_cast<Integers>(term) & kExponent;
    top = exponent > top ? exponent : top;
  }
  const auto quantum = reinterpret_cast<Floats>(top - (kKeptBits << 23));
  const Floats inverse = 1 / quantum;
  Words sum{};
  for (const Floats& term : terms)
    sum += reinterpret_cast<Words>(__builtin_convertvector(term * inverse, Integers));
  const Floats total = __builtin_convertvector(reinterpret_cast<Integers>(sum), Floats) * quantum;
  const Integers kept = reinterpret_cast<Integers>(total) & -(1 << (23 - kKeptBits));
  *reinterpret_cast<Floats*>(&d) =
      reinterpret_cast<Floats>(top == kExponent ? Integers{} + 0x7FFF'FFFF : kept);
}

// ---- Registers ----

void collect_a(OperandA& a, unsigned lane, const std::uint32_t* registers) {
  for (int i = 0; i < 4; ++i) a.pairs[lane % 4 + i / 2 * 4][lane / 4 + i % 2 * 8] = registers[i];
}

// What a lane has in register i of an accumulator.
float& element(Column* columns, unsigned lane, unsigned i) {
  const unsigned trade = planted == Fault::kLayout ? 8 : 0;
  return columns[i / 4 * 8 + lane % 4 * 2 + i % 2].rows[(lane / 4 + i / 2 % 2 * 8) ^ trade];
}

constexpr std::uint32_t kHeldBits = 0x7FC0'BAD0;  // A NaN.

HeldAccumulator& hold(TensorCore& core, const Wgmma& operands) {
  HeldAccumulator* spare = nullptr;
  for (HeldAccumulator& held : core.accumulators) {
    if (held.pending == 0) {
      spare = &held;
    } else if (held.registers[0] == core.registers[0] && held.columns == operands.columns) {
      return held;
    } else if (held.registers[0] < core.registers[0] + operands.columns / 2 &&
               core.registers[0] < held.registers[0] + held.columns / 2) {
      violate("wgmmas of different shapes share registers");
    }
  }
  if (!core.fenced) violate("a wgmma takes registers with no wgmma.fence since the last wait");
  HeldAccumulator& held = spare != nullptr ? *spare : core.accumulators.emplace_back();
  held.registers = core.registers;
  held.columns = operands.columns;
  for (int lane = 0; lane < kLanes; ++lane) {
    float* registers = held.registers[lane];
    for (int i = 0; operands.accumulate && i < held.columns / 2; i += 4) {
      for (int j = 0; j < 4; ++j) element(held.values + 2 * i, lane, j) = registers[i + j];
    }
    std::fill_n(registers, held.columns / 2, std::bit_cast<float>(kHeldBits));
  }
  return held;
}

void release(HeldAccumulator& held) {
  for (int lane = 0; lane < kLanes; ++lane) {
    float* registers = held.registers[lane];
    std::uint32_t changes = 0;
    for (int i = 0; i < held.columns / 2; ++i)
      changes |= std::bit_cast<std::uint32_t>(registers[i]) ^ kHeldBits;
    if (changes != 0) violate("an accumulator was written while a wgmma held it");
    for (int i = 0; i < held.columns / 2; i += 4) {
      for (int j = 0; j < 4; ++j) registers[i + j] = element(held.values + 2 * i, lane, j);
    }
  }
}

// ---- Operands in shared memory ----

// A matrix that a wgmma descriptor names. It is made of core matrices, each 8 rows of one 16-byte
// chunk. Untransposed, a chunk runs along K.
class SharedOperand {
 public:
  SharedOperand(std::uint64_t descriptor, bool transposed, const PendingWgmma& issued)
      : start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)),
        width_(descriptor >> 62 == 0 ? kChunkBytes : 256 >> (descriptor >> 62)),
        transposed_(transposed),
        wgmma_(issued) {
    if ((descriptor & 0x3FFF'C000'C000'C000) != 0)
      violate("a descriptor has a base offset, or a field has overflowed");
  }

  // Elements 8 block to 8 block + 7 along M or N, by all 16 along K; laid out for multiply.
  void read(unsigned block, float (&values)[8 * kDepth]) const {
    for (unsigned half = 0; half < 2; ++half) {
      const Address first = core_matrix(block, half);
      for (unsigned row = 0; row < 8; ++row) {
        widen(wgmma_.operands.type, chunk(first, row),
              &values[8 * (transposed_ ? 8 * half + row : 2 * row + half)]);
      }
    }
  }

  // In fp8: one element along M or N, by all 32 along K.
  void read(unsigned index, float (&values)[kFp8Depth]) const {
    for (unsigned half = 0; half < 2; ++half) {
      const std::byte* bytes = chunk(core_matrix(index / 8, half), index % 8);
      for (int i = 0; i < kChunkBytes; ++i) values[half * kChunkBytes + i] = widen(bytes[i]);
    }
  }

 private:
  [[nodiscard]] const std::byte* chunk(Address core_matrix, unsigned row) const {
    return warp_.block.shared.read_async(swizzled(core_matrix + row * width_, width_), warp_.index,
                                         wgmma_.clock, warp_.now());
  }

  static Address field(std::uint64_t descriptor, int first_bit) {
    return (descriptor >> first_bit & 0x3FFF) * kChunkBytes;
  }

  [[nodiscard]] Address core_matrix(unsigned block, unsigned half) const {
    if (width_ == kChunkBytes) return start_ + block * stride_ + half * leading_;
    if (!transposed_) return start_ + block * stride_ + half * kChunkBytes;
    const unsigned chunks = width_ / kChunkBytes;
    return start_ + block / chunks * leading_ + block % chunks * kChunkBytes + half * stride_;
  }

  Address start_;
  Address leading_;
  Address stride_;
  unsigned width_;
  bool transposed_;
  const PendingWgmma& wgmma_;
  Warp& warp_ = this_warp();
};

void execute_fp8(const PendingWgmma& issued) {
  const Wgmma& operands = issued.operands;
  if (operands.transpose_a || operands.transpose_b) violate("an fp8 operand is transposed");
  float values[kFp8Depth];
  Column a[kFp8Depth];
  for (int row = 0; row < kRows; ++row) {
    if (issued.a_in_registers) {
      for (int k = 0; k < kFp8Depth; ++k)
        values[k] = widen(static_cast<std::byte>(issued.a.pairs[k / 4][row] >> k % 4 * 8));
    } else {
      SharedOperand(operands.a, false, issued)
          .read(this_warp().index % kWarpgroupWarps * kRows + row, values);
    }
    for (int k = 0; k < kFp8Depth; ++k) a[k].rows[row] = values[k];
  }

  const SharedOperand b(operands.b, false, issued);
  for (int column = 0; column < operands.columns; ++column) {
    Column& d = issued.accumulator->values[column];
    if (!operands.accumulate) d = {};
    b.read(column, values);
    accumulate_fp8(a, values, d);
  }
}

void execute(const PendingWgmma& issued) {
  const Wgmma& operands = issued.operands;
  if (operands.type == tw::DType::kFloat8E4M3) return execute_fp8(issued);
  alignas(64) float values[8 * kDepth];
  Column a[kDepth];
  if (issued.a_in_registers) {
    widen(operands.type, issued.a, a);
  } else {
    const SharedOperand source(operands.a, operands.transpose_a, issued);
    for (int half = 0; half < 2; ++half) {
      source.read(this_warp().index % kWarpgroupWarps * 2 + half, values);
      for (int i = 0; i < 8 * kDepth; ++i) {
        const int k = operands.transpose_a ? i / 8 : i % kDepth;
        a[k].rows[8 * half + (operands.transpose_a ? i % 8 : i / kDepth)] = values[i];
      }
    }
  }

  static constexpr Column kZeros[8]{};
  const SharedOperand b(operands.b, operands.transpose_b, issued);
  for (int block = 0; block < operands.columns / 8; ++block) {
    Column* d = issued.accumulator->values + 8 * block;
    b.read(block, values);
    (operands.transpose_b ? multiply<true> : multiply<false>)(a, values,
                                                              operands.accumulate ? d : kZeros, d);
  }
}

}  // namespace

void mma(tw::DType type, float* d, const std::uint32_t (&a)[4], std::uint32_t b0,
         std::uint32_t b1) {
  Mma& staged = this_warp().core.mma;
  const unsigned lane = position.lane;
  collect_a(staged.a, lane, a);
  staged.b[lane / 4][lane % 4] = b0;
  staged.b[lane / 4][lane % 4 + 4] = b1;
  for (int i = 0; i < 4; ++i) element(staged.c, lane, i) = d[i];
  if (converge_all("mma")) {
    Column columns[kDepth];
    alignas(64) float b[8 * kDepth];
    widen(type, staged.a, columns);
    for (int i = 0; i < 16; ++i) widen(type, &staged.b[i / 2][i % 2 * 4], &b[8 * i]);
    multiply<false>(columns, b, staged.c, staged.d);
  }
  for (int i = 0; i < 4; ++i) d[i] = element(staged.d, lane, i);
}

void wgmma(const Wgmma& operands, float* d, const std::uint32_t* a_registers) {
  Warp& warp = this_warp();
  TensorCore& core = warp.core;
  const unsigned lane = position.lane;
  core.operands[lane] = &operands;
  core.registers[lane] = d;
  if (a_registers != nullptr) collect_a(core.mma.a, lane, a_registers);
  if (!converge_all("wgmma")) return;

  for (const Wgmma* other : core.operands) {
    if (*other != operands) violate("the lanes of a warp give a wgmma different operands");
  }
  if (a_registers != nullptr) warp.block.shared.end_matrix_reads(warp.index, warp.now());
  HeldAccumulator& held = hold(core, operands);
  ++held.pending;
  core.pending.push_back(
      {operands, a_registers != nullptr, core.groups, &held, core.mma.a, warp.clock});
  warp.tick();
  for (const std::uint64_t word : {operands.a, operands.b, std::uint64_t{operands.accumulate}})
    core.history = (core.history + word + 1) * 0x9E37'79B9'7F4A'7C15;
}

void wgmma_fence() {
  if (converge_all("wgmma.fence")) this_warp().core.fenced = true;
}

void wgmma_commit() {
  if (converge_all("wgmma.commit_group")) ++this_warp().core.groups;
}

void wgmma_wait(int still_running) {
  if (!converge_all("wgmma.wait_group", still_running)) return;
  if (planted == Fault::kWait) ++still_running;
  TensorCore& core = this_warp().core;
  std::erase_if(core.pending, [&](const PendingWgmma& issued) {
    if (issued.group >= core.groups - still_running) return false;
    execute(issued);
    if (--issued.accumulator->pending == 0) release(*issued.accumulator);
    core.fenced = false;
    return true;
  });
}

}  // namespace sim::nvidia
