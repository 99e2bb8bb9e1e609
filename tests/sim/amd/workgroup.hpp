// Runs a workgroup on the CPU, lane by lane.
//
// Each lane is a fiber. It runs until it comes to an instruction that involves its whole wave, and
// hands over to the next lane; when the last has arrived, the instruction is carried out. A wave
// keeps going until it reaches a barrier, so waves are always as far apart as barriers allow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "sim/amd/matrix_unit.hpp"

namespace sim::amd {

// Calls `kernel` as each lane. Throws Violation.
void run_workgroup(unsigned index, int threads, const std::function<void()>& kernel);

// ---- For a lane ----

unsigned thread_index();
unsigned workgroup_index();

void* shared_memory(std::size_t bytes, std::size_t alignment);
void note_shared_access(const void* address, int bytes, bool is_write);

// ---- For all the lanes of a wave together ----

bool any(bool flag);
std::uint32_t read_lane(std::uint32_t value, int lane);
void multiply(Family family, tw::DType type, const void* a, const void* b, float* c);
void barrier(const char* file = __builtin_FILE(), int line = __builtin_LINE());

}  // namespace sim::amd
