// Stands in for backends/cuda/ptx/atomic.cuh: the same functions, on the model.
#pragma once

#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

inline void add_global(float* sum, float term) { *sum += term; }

inline unsigned read_count(const unsigned* counter) { return *counter; }

using sim::nvidia::wait_for_count;

inline void raise_count(unsigned* counter) { ++*counter; }

}  // namespace tw::ptx
