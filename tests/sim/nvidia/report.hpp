// Says where the lanes of a kernel are, in the terms of its source.
#pragma once

#include <string>

namespace sim::nvidia {

struct Block;

// What each of the block's warps waits for, for the report of a deadlock.
std::string describe_waits(const Block& block);

}  // namespace sim::nvidia
