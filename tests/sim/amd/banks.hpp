// Counts LDS bank conflicts.
//
// There are 32 banks of four bytes. An instruction goes in phases of as many lanes as could fill
// them, and a phase has a conflict if it needs two different words of one bank. Phases are of
// consecutive lanes, except that Composable Kernel's documentation gives 16-byte reads on CDNA as
// lanes 0-3 with 20-23, 4-7 with 16-19, and so on. Such reads are held to both groupings.
#pragma once

#include <cstdint>
#include <span>

namespace sim::amd {

struct BankTally {
  std::int64_t instructions = 0;
  std::int64_t conflicts = 0;  // Instructions with a conflict in any phase.

  // `offsets` has each lane's address in bytes.
  void add(std::span<const int> offsets, int bytes, bool is_write);
};

// The total over every wave that has run in this process.
BankTally& bank_tally();

}  // namespace sim::amd
