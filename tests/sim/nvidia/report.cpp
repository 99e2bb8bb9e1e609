#include "sim/nvidia/report.hpp"

#include <sanitizer/common_interface_defs.h>

#include <string_view>

#include "sim/nvidia/machine.hpp"

namespace sim::nvidia {
namespace {

// The lines of backends/cuda on a lane's stack, innermost first. It follows the frame pointers.
std::string source_lines(const void* frame) {
  struct Frame {
    const Frame* caller;
    char* return_address;
  };
  constexpr std::string_view kFolder = "backends/cuda/";
  std::string lines;
  // A fiber's first frame returns to null.
  for (const auto* at = static_cast<const Frame*>(frame); at->return_address != nullptr;
       at = at->caller) {
    std::array<char, 2048> places{};  // One string for each inlined call.
    __sanitizer_symbolize_pc(at->return_address, "%s:%l", places.data(), places.size() - 1);
    for (std::string_view place = places.data(); !place.empty(); place = place.end() + 1) {
      if (const std::size_t found = place.find(kFolder); found != std::string_view::npos)
        lines.append(lines.empty() ? " at " : " < ").append(place.substr(found + kFolder.size()));
    }
  }
  return lines;
}

// What the warp's first blocked lane waits for. Lanes at a convergence point only wait for that
// one.
std::string describe_wait(const Warp& warp) {
  if (warp.live == 0) return "ended";
  const int index = std::countr_zero(warp.blocked);
  const Lane& lane = warp.lanes[index];
  const std::string some = warp.blocked == warp.live ? "" : tw::text("lane ", index, " ");
  return some + "waiting for " + lane.wait.describe(warp.block, lane.wait) +
         source_lines(lane.frame);
}

}  // namespace

std::string describe_waits(const Block& block) {
  std::string lines;
  for (std::size_t first = 0, end = 0; first < block.warps.size(); first = end) {
    const std::string wait = describe_wait(block.warps[first]);
    end = first + 1;
    while (end < block.warps.size() && describe_wait(block.warps[end]) == wait) ++end;
    lines += tw::text("\n  block ", block.index, end - first > 1 ? ", warps " : ", warp ", first,
                      end - first > 1 ? tw::text(" to ", end - 1) : "", ": ", wait);
  }
  return lines;
}

void throw_violation(const std::string& reason) {
  if (running.warp == nullptr) throw Violation(reason);
  throw Violation(tw::text("block ", this_block().index, ", warp ", this_warp().index, ": ", reason,
                           source_lines(__builtin_frame_address(0))));
}

}  // namespace sim::nvidia
