// Which AMD chips this build has machine code for. Unlike PTX, that runs on no later chip.

#include <algorithm>
#include <array>
#include <string_view>

#include "hip/platform.hpp"
#include "plan/error.hpp"

namespace tw::hip {
namespace {

constexpr std::array kTargets{TILEWISE_HIP_TARGETS};

// A generic target's code runs on a whole family.
bool runs_on(std::string_view target, int architecture) {
  if (target == "gfx11-generic") return architecture >> 4 == 0x110 || architecture >> 4 == 0x115;
  if (target == "gfx12-generic") return architecture >> 4 == 0x120;
  return target == text("gfx", std::hex, architecture);
}

}  // namespace

std::optional<Refusal> refuse_device(const Device& device) {
  if (device.type != DeviceType::kHip) return Refusal{"needs an AMD GPU"};
  if (std::ranges::any_of(kTargets, [&](auto each) { return runs_on(each, device.architecture); }))
    return std::nullopt;
  std::string built;
  for (const char* target : kTargets) built += text(" ", target);
  return Refusal{
      text(device.name, " is gfx", std::hex, device.architecture, "; this build is for", built)};
}

}  // namespace tw::hip
