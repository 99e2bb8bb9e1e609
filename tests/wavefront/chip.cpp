#include "wavefront/chip.hpp"

#include <array>
#include <cstdlib>
#include <string>

namespace wavefront {
namespace {

constexpr std::array kChips{
    Chip{"gfx90a:sramecc+:xnack-", Family::kCdna, 64, true},
    Chip{"gfx942:sramecc+:xnack-", Family::kCdna, 64, false},
    Chip{"gfx1100", Family::kRdna3, 32, false},
    Chip{"gfx1201", Family::kRdna4, 32, false},
};

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

const Chip& find_chip(const std::string& wanted) {
  for (const Chip& candidate : kChips) {
    const std::string name = candidate.name;
    if (name.substr(0, name.find(':')) == wanted) return candidate;
  }
  throw std::invalid_argument("TILEWISE_MODEL_CHIP is \"" + wanted +
                              "\"; expected gfx90a, gfx942, gfx1100 or gfx1201");
}

Sabotage parse_fault(const std::string& fault) {
  if (fault.empty()) return {};
  if (fault == "layout") return {.layout = true};
  if (fault.ends_with(".barrier1") || fault.ends_with(".barrier2")) {
    return {.file = fault.substr(0, fault.find('.')), .barrier = fault.back() - '0'};
  }
  throw std::invalid_argument("TILEWISE_MODEL_FAULT is \"" + fault +
                              "\"; expected layout, <file>.barrier1 or <file>.barrier2");
}

}  // namespace

const Chip& chip() {
  static const Chip& chosen = find_chip(environment("TILEWISE_MODEL_CHIP"));
  return chosen;
}

const Sabotage& sabotage() {
  static const Sabotage chosen = parse_fault(environment("TILEWISE_MODEL_FAULT"));
  return chosen;
}

}  // namespace wavefront
