// Host code that the sm_90 kernels share: tensor maps, and the counter of a persistent grid.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace tw::sm90 {

// Maps for boxes one swizzled panel wide and `box_rows` high, in a tensor shaped like q or like k.
CUtensorMap query_map(const Problem& problem, const View& view, int columns, int box_rows);
CUtensorMap key_map(const Problem& problem, const View& view, int columns, int box_rows);

// Enqueues a tiny kernel, which lets the next one overlap it.
void zero_counter(unsigned* counter, void* stream);

// Loads the tiny kernel.
void load_counter_kernel();

}  // namespace tw::sm90
