// Says where the lanes of a kernel are, in the terms of its source.
#pragma once

#include <string>

namespace warp {

struct Block;

// What each of its warps waits for.
std::string describe_waits(const Block& block);

}  // namespace warp
