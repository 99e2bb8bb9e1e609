// Finds bank conflicts. Shared memory serves a warp 128 bytes at a time: all its lanes if each
// takes 4 bytes, or eight neighbours if each takes 16. Among those, two addresses may not share a
// bank.
#pragma once

#include <array>
#include <vector>

#include "sim/nvidia/instructions.hpp"
#include "sim/nvidia/settings.hpp"

namespace sim::nvidia {

// The accesses of one instruction.
class BankUse {
 public:
  void add(unsigned lane, Address address, unsigned bytes) {
    const unsigned together = 128 / tw::larger(bytes, 4U);
    Address& owner = owners_[(lane & -together) | (address * together / 128 & (together - 1))];
    if (owner != 0 && owner / 4 != address / 4) violate("lane ", lane, " has a bank conflict");
    owner = address;
  }

 private:
  std::array<Address, kLanes> owners_{};
};

// Groups into instructions the accesses that lanes make one at a time. Between two convergence
// points, the nth visit of every lane to one call site is one instruction.
class LaneAccesses {
 public:
  void add(const void* place, int lane, Address address, int bytes) {
    auto site = sites_.begin();
    while (site != sites_.end() && site->place != place) ++site;
    if (site == sites_.end()) site = sites_.insert(site, {place});
    const std::size_t visit = site->visits[lane]++;
    if (visit == site->instructions.size()) site->instructions.emplace_back();
    site->instructions[visit].add(lane, address, bytes);
    any_ = true;
  }

  void on_convergence() {
    if (!any_) return;
    any_ = false;
    for (Site& site : sites_) {
      site.visits = {};
      site.instructions.clear();
    }
  }

 private:
  struct Site {
    const void* place;
    std::array<unsigned, kLanes> visits{};
    std::vector<BankUse> instructions;
  };

  std::vector<Site> sites_;
  bool any_ = false;
};

}  // namespace sim::nvidia
