// Warpgroup-level MMA: d (64 x N, fp32) = a (64 x 16) * b (16 x N) [+ d], asynchronously.
// In fp8 K is 32, neither operand can be transposed, and d keeps only 14 bits.
//
// The protocol is: pin the registers, wgmma_fence, issue, wgmma_commit, wgmma_wait, pin again.
// Touching a register in between makes ptxas serialise everything, and it says so only in a C75xx
// note, which the build treats as an error.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/numbers.hpp"
#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

// The K extent of one instruction: 32 bytes.
template <class Element>
inline constexpr int kWgmmaK = 32 / sizeof(Element);

// An operand in shared memory, in panels of 128-byte rows with the 128-byte swizzle.
class Descriptor {
 public:
  // `panel_bytes` matters only when one instruction spans several panels.
  TW_DEVICE Descriptor(std::uint32_t address, std::uint32_t panel_bytes)
      : low_((address >> 4 & 0x3FFF) | panel_bytes >> 4 << 16) {}

  [[nodiscard]] TW_DEVICE std::uint64_t at(std::uint32_t offset_bytes) const {
    return std::uint64_t{kHigh} << 32 | (low_ + (offset_bytes >> 4));
  }

  // For an operand that never changes. Hoisted out of a loop, the descriptors of all its steps
  // would take registers that the accumulators need.
  [[nodiscard]] TW_DEVICE Descriptor unhoisted() const {
    Descriptor copy = *this;
    asm volatile("" : "+r"(copy.low_));
    return copy;
  }

 private:
  static constexpr std::uint32_t kHigh = 1U << 30 | 1024 >> 4;  // The swizzle; eight rows' bytes.
  std::uint32_t low_;
};

TW_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TW_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
TW_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Stops the compiler from moving a use of these registers across the neighbouring instruction.
template <int kCount>
TW_DEVICE void pin(float (&values)[kCount]) {
  TW_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
TW_DEVICE void pin(Matrices (&operands)[kCount]) {
  TW_UNROLL
  for (int i = 0; i < 4 * kCount; ++i)
    asm volatile("" : "+r"(operands[i / 4].pairs[i % 4])::"memory");
}

// wgmma<Element, kTransposeB, kTransposeA>(d, a, b, accumulate), for N = 2 x the length of d. `a`
// is a descriptor, or registers that cannot be transposed. An operand that is not transposed is
// K-major in memory.
//
// Inline assembly must spell out every register, hence the macros.
// clang-format off
#define TW_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define TW_LIST_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define TW_LIST_32 TW_LIST_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TW_LIST_48 TW_LIST_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define TW_LIST_64 TW_LIST_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define TW_LIST_80 TW_LIST_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define TW_LIST_96 TW_LIST_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TW_LIST_112 TW_LIST_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define TW_LIST_128 TW_LIST_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define TW_LIST_144 TW_LIST_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define TW_LIST_160 TW_LIST_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define TW_LIST_176 TW_LIST_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define TW_LIST_192 TW_LIST_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define TW_LIST_208 TW_LIST_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define TW_LIST_224 TW_LIST_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define TW_LIST_240 TW_LIST_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define TW_LIST_256 TW_LIST_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define TW_ACC_16 TW_EIGHT(0)
#define TW_ACC_32 TW_ACC_16, TW_EIGHT(8)
#define TW_ACC_48 TW_ACC_32, TW_EIGHT(16)
#define TW_ACC_64 TW_ACC_48, TW_EIGHT(24)
#define TW_ACC_80 TW_ACC_64, TW_EIGHT(32)
#define TW_ACC_96 TW_ACC_80, TW_EIGHT(40)
#define TW_ACC_112 TW_ACC_96, TW_EIGHT(48)
#define TW_ACC_128 TW_ACC_112, TW_EIGHT(56)
#define TW_ACC_144 TW_ACC_128, TW_EIGHT(64)
#define TW_ACC_160 TW_ACC_144, TW_EIGHT(72)
#define TW_ACC_176 TW_ACC_160, TW_EIGHT(80)
#define TW_ACC_192 TW_ACC_176, TW_EIGHT(88)
#define TW_ACC_208 TW_ACC_192, TW_EIGHT(96)
#define TW_ACC_224 TW_ACC_208, TW_EIGHT(104)
#define TW_ACC_240 TW_ACC_224, TW_EIGHT(112)
#define TW_ACC_256 TW_ACC_240, TW_EIGHT(120)

#define TW_ISSUE(N, DEPTH, TYPE, ACCUMULATE, OPERANDS, ...)                             \
  asm volatile("{\n.reg .pred accumulate;\nsetp.ne.b32 accumulate, " ACCUMULATE ", 0;\n" \
               "wgmma.mma_async.sync.aligned.m64n" #N "k" #DEPTH ".f32." TYPE "." TYPE   \
               " {" TW_LIST_##N "}, " OPERANDS ";\n}"                                    \
               : TW_ACC_##N                                                              \
               : "r"(int{accumulate}), "n"(int{kTransposeB}), "l"(b), __VA_ARGS__)

#define TW_OVERLOAD(N, A_TYPE, ACCUMULATE, OPERANDS, TRANSPOSES, ...)                   \
  template <class Element, bool kTransposeB, bool kTransposeA = false>                  \
  TW_DEVICE void wgmma(float (&d)[N / 2], A_TYPE a, std::uint64_t b, bool accumulate) { \
    if constexpr (std::is_same_v<Element, Float8>) {                                    \
      static_assert(!kTransposeA && !kTransposeB);                                      \
      TW_ISSUE(N, 32, "e4m3", ACCUMULATE, OPERANDS, __VA_ARGS__);                       \
    } else if constexpr (std::is_same_v<Element, Half>) {                               \
      TW_ISSUE(N, 16, "f16", ACCUMULATE, OPERANDS TRANSPOSES, __VA_ARGS__);             \
    } else {                                                                            \
      TW_ISSUE(N, 16, "bf16", ACCUMULATE, OPERANDS TRANSPOSES, __VA_ARGS__);            \
    }                                                                                   \
  }

#define TW_WGMMA(N, ACCUMULATE, TRANSPOSE, B, A0, A1, A2, A3)                                 \
  TW_OVERLOAD(N, std::uint64_t, ACCUMULATE, A0 "," B ", accumulate, 1, 1",                    \
              "," A1 "," TRANSPOSE, "l"(a), "n"(int{kTransposeA}))                            \
  TW_OVERLOAD(N, const Matrices&, ACCUMULATE,                                                 \
              "{" A0 "," A1 "," A2 "," A3 "}," B ", accumulate, 1, 1", "," TRANSPOSE,          \
              "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]))

// NOLINTBEGIN(bugprone-branch-clone): the branches differ in their assembly.
TW_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
TW_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
TW_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
TW_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
TW_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
TW_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
TW_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
TW_WGMMA(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78")
TW_WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
TW_WGMMA(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94")
TW_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
TW_WGMMA(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110")
TW_WGMMA(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118")
TW_WGMMA(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126")
TW_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
// NOLINTEND(bugprone-branch-clone)
// clang-format on

}  // namespace tw::ptx
