// TMA tensor maps, which the host encodes for each launch.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace tw::sm90 {

// Maps for boxes one swizzled panel wide and `box_rows` high, in a tensor shaped like q or like k.
CUtensorMap query_map(const Problem& problem, const View& view, DType type, int columns,
                      int box_rows);
CUtensorMap key_map(const Problem& problem, const View& view, int columns, int box_rows);

}  // namespace tw::sm90
