#include "sim/common/fibers.hpp"

#include <sanitizer/asan_interface.h>

// swapcontext would make a system call each time, and the suite switches some 10^8 times. This
// saves what the x86-64 System V convention has a callee keep, and moves to the other stack.
extern "C" void tw_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
tw_switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

// ASan must keep locals on the real stacks, since it is not told of each switch.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "detect_stack_use_after_return=0";
}

namespace sim {
namespace {

constexpr int kSavedRegisters = 6;

// The odd size spreads the lanes' frames over the cache's sets.
constexpr std::size_t kStackWords = ((32 << 10) + 5 * 64) / sizeof(void*);
alignas(64) void* stacks[Fibers::kCapacity][kStackWords];

}  // namespace

Fibers::Fibers(int count, void (*entry)()) : stack_pointers_(count) {
  // Lanes that a violation cut short have left their frames poisoned.
  __asan_unpoison_memory_region(static_cast<void*>(stacks), count * sizeof stacks[0]);
  for (int fiber = 0; fiber < count; ++fiber) {
    void** top = stacks[fiber] + kStackWords;
    top[-1] = nullptr;  // Where entry would return to.
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointers_[fiber] = static_cast<void*>(top - 2 - kSavedRegisters);
  }
}

// To ASan, all the lanes' stacks are one.
void Fibers::enter(int fiber) {
  void* fake_stack = nullptr;
  const void* host_bottom = nullptr;
  std::size_t host_bytes = 0;
  __sanitizer_start_switch_fiber(&fake_stack, static_cast<void*>(stacks),
                                 stack_pointers_.size() * sizeof stacks[0]);
  __sanitizer_finish_switch_fiber(fake_stack, &host_bottom, &host_bytes);
  tw_switch_stack(&host_, stack_pointers_[fiber]);
  __sanitizer_start_switch_fiber(&fake_stack, host_bottom, host_bytes);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void Fibers::pass(int from, int to) {
  // Lanes mostly run in order, and the stacks of a warp do not fit in L1.
  if (to + 1 < std::ssize(stack_pointers_)) {
    const auto* next = static_cast<const char*>(stack_pointers_[to + 1]);
    for (int line = 0; line < 6; ++line) __builtin_prefetch(next + 64 * line);
  }
  tw_switch_stack(&stack_pointers_[from], stack_pointers_[to]);
}

void Fibers::leave(int from) { tw_switch_stack(&stack_pointers_[from], host_); }

}  // namespace sim
