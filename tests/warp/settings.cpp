#include "warp/settings.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <random>
#include <string_view>

namespace warp {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

Sabotage parse_fault(std::string_view fault) {
  constexpr std::array kNames{"", "layout", "barrier", "mbarrier", "wait", "fence"};
  const auto* const found = std::ranges::find(kNames, fault);
  if (found == kNames.end()) {
    violate("TILEWISE_MODEL_FAULT is \"", fault,
            "\"; expected layout, barrier, mbarrier, wait or fence");
  }
  return static_cast<Sabotage>(found - kNames.begin());
}

std::uint64_t parse_seed(std::string_view digits) {
  std::uint64_t seed = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), seed);
  if (!digits.empty() && (error != std::errc{} || end != digits.end())) {
    violate("TILEWISE_MODEL_SEED is \"", digits, "\"; expected a number");
  }
  return seed;
}

}  // namespace

const Sabotage sabotage = parse_fault(environment("TILEWISE_MODEL_FAULT"));

unsigned random_below(std::size_t bound) {
  static std::mt19937_64 engine(parse_seed(environment("TILEWISE_MODEL_SEED")));
  return static_cast<unsigned>(engine() % bound);
}

}  // namespace warp
