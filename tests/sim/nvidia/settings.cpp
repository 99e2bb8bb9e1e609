#include "sim/nvidia/settings.hpp"

#include <array>
#include <charconv>
#include <random>
#include <string_view>

#include "sim/common/environment.hpp"

namespace sim::nvidia {
namespace {

// In the order of Fault.
constexpr std::array<std::string_view, 5> kFaultNames{"layout", "barrier", "mbarrier", "wait",
                                                      "fence"};

std::uint64_t read_seed() {
  const std::string_view digits = environment("TILEWISE_MODEL_SEED");
  std::uint64_t seed = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), seed);
  if (!digits.empty() && (error != std::errc{} || end != digits.end())) {
    reject_environment("TILEWISE_MODEL_SEED", "a number");
  }
  return seed;
}

}  // namespace

const Fault planted = static_cast<Fault>(planted_fault(kFaultNames));

unsigned random_below(std::size_t bound) {
  static std::mt19937_64 engine(read_seed());
  return static_cast<unsigned>(engine() % bound);
}

}  // namespace sim::nvidia
