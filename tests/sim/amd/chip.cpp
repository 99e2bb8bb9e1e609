#include "sim/amd/chip.hpp"

#include <array>

#include "sim/common/environment.hpp"

namespace sim::amd {
namespace {

constexpr std::array kChips{
    Chip{"gfx90a:sramecc+:xnack-", Family::kCdna, 64, true},
    Chip{"gfx942:sramecc+:xnack-", Family::kCdna, 64, false},
    Chip{"gfx1100", Family::kRdna3, 32, false},
    Chip{"gfx1201", Family::kRdna4, 32, false},
};

constexpr std::array<std::string_view, kChips.size()> kChipNames{"gfx90a", "gfx942", "gfx1100",
                                                                 "gfx1201"};

Fault read_fault() {
  static constexpr std::array<std::string_view, 6> kNames{"layout",
                                                          "forward.barrier1",
                                                          "forward.barrier2",
                                                          "backward.barrier1",
                                                          "backward.barrier2",
                                                          "sink_gradient.barrier1"};
  const std::size_t number = planted_fault(kNames);
  if (number == 0) return {};
  const std::string_view name = kNames.at(number - 1);
  if (name == "layout") return {.layout = true};
  return {.file = name.substr(0, name.find('.')), .barrier = name.back() - '0'};
}

}  // namespace

const Chip& chip() {
  static const Chip& chosen = kChips.at(environment_choice("TILEWISE_MODEL_CHIP", kChipNames));
  return chosen;
}

const Fault& planted() {
  static const Fault chosen = read_fault();
  return chosen;
}

}  // namespace sim::amd
