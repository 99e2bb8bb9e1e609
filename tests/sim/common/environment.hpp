// The environment variables that steer a model.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace sim {

// Empty if the variable is not set.
inline std::string_view environment(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

[[noreturn]] inline void reject_environment(const char* variable, const std::string& expected) {
  throw std::invalid_argument(std::string(variable) + " is \"" +
                              std::string(environment(variable)) + "\"; expected " + expected);
}

// The index of the variable's value in `choices`. Any other value is an error.
inline std::size_t environment_choice(const char* variable,
                                      std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, environment(variable));
  if (found != choices.end()) return found - choices.begin();
  std::string expected = "one of:";
  for (const std::string_view choice : choices) expected.append(" ").append(choice);
  reject_environment(variable, expected);
}

}  // namespace sim
