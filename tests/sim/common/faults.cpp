#include "sim/common/faults.hpp"

#include "sim/common/environment.hpp"

namespace sim {

std::size_t planted_fault(std::span<const std::string_view> names) {
  constexpr const char* kVariable = "TILEWISE_MODEL_FAULT";
  return environment(kVariable).empty() ? 0 : 1 + environment_choice(kVariable, names);
}

}  // namespace sim
