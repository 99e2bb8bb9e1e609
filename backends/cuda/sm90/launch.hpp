// Host code that the sm_90 kernels share: tensor maps, and starting a persistent grid.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace tw::sm90 {

// Maps for boxes one swizzled panel wide and `box_rows` high, in a tensor shaped like q or like k.
CUtensorMap query_map(const Problem& problem, const View& view, int columns, int box_rows);
CUtensorMap key_map(const Problem& problem, const View& view, int columns, int box_rows);

// If `counter` is not null, a tiny kernel zeroes it first. The grid starts without waiting for
// that, and must call wait_for_previous_grid before it reads the counter.
void launch_persistent(const void* kernel, void* arguments, int blocks, int threads,
                       int shared_bytes, unsigned* counter, void* stream);

// Loads the tiny kernel.
void load_counter_kernel();

}  // namespace tw::sm90
