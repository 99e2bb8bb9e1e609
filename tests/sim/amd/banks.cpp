#include "sim/amd/banks.hpp"

#include <array>

namespace sim::amd {
namespace {

constexpr int kRowBytes = 32 * 4;

// Accesses are aligned, so two of them share all their banks or none. Phases take the lanes in the
// order lane_at(0), lane_at(1) and so on.
template <class LaneAt>
bool has_conflict(std::span<const int> offsets, int bytes, LaneAt lane_at) {
  const unsigned phase_lanes = kRowBytes / bytes;
  for (unsigned first = 0; first < offsets.size(); first += phase_lanes) {
    std::array<int, kRowBytes / 4> wanted;
    wanted.fill(-1);
    for (unsigned place = first; place < first + phase_lanes; ++place) {
      const int offset = offsets[lane_at(place)];
      int& bank = wanted[static_cast<unsigned>(offset) % kRowBytes / 4];
      if (bank != -1 && bank != offset) return true;
      bank = offset;
    }
  }
  return false;
}

constexpr auto consecutive = [](unsigned place) { return place; };

constexpr std::array kQuads{0, 20, 4, 16, 8, 28, 12, 24};
constexpr auto paired = [](unsigned place) {
  return place / 32 * 32 + kQuads[place % 32 / 4] + place % 4;
};

}  // namespace

void BankTally::add(std::span<const int> offsets, int bytes, bool is_write) {
  ++instructions;
  if (has_conflict(offsets, bytes, consecutive) ||
      (bytes == 16 && !is_write && has_conflict(offsets, bytes, paired))) {
    ++conflicts;
  }
}

BankTally& bank_tally() {
  static BankTally tally;
  return tally;
}

}  // namespace sim::amd
