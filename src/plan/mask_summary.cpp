#include "plan/mask_summary.hpp"

#include "core/tasks/build_mask.hpp"
#include "plan/routing.hpp"

namespace tw {
namespace {

CellMap::Shape shape_of_mask(const Problem& problem) {
  return {problem.mask.batch_stride == 0 ? 1 : problem.batch,
          problem.mask.head_stride == 0 ? 1 : problem.heads, problem.queries, problem.keys};
}

constexpr Stage kSummariseMask{
    .name = "summarise_mask",
    .enqueue = [](const Problem& problem, const Launch&, const LaunchContext& context) {
      const MaskSource source{
          .rows = {0, problem.queries}, .keys = problem.keys, .booleans = problem.mask};
      for_each_step({problem.cells, source}, [&](const MaskBuild& step) {
        context.platform.build_mask(step, context.device, context.stream);
      });
    }};

}  // namespace

std::optional<Problem> with_mask_summary(const Problem& problem, const Device& device) {
  // On a GPU the summary's three launches take as long as a fifth of this many operations on an SM.
  constexpr double kLeastOperations = 1.5e8;
  if (!problem.mask || problem.has_key_mask() || problem.cells || problem.lacks_workspace)
    return std::nullopt;
  // It changes the tiles, and so the rounding, which under batch_invariant no length may decide.
  if (problem.batch_invariant || problem.queries < kCellSide || problem.keys < 4 * kCellSide)
    return std::nullopt;
  const double operations = 2.0 * problem.batch * problem.heads * problem.queries * problem.keys *
                            (problem.head_size + problem.value_size);
  const double least = device.type == DeviceType::kCpu ? 1 : kLeastOperations * device.sm_count;
  if (operations < least || !choose_routes(problem, device).prefill ||
      shape_of_mask(problem).fixed_words() > CellMap::kMostWords) {
    return std::nullopt;
  }
  Problem summarised = problem;
  summarised.cells = CellMap::summary(shape_of_mask(problem));
  return summarised;
}

Launch summarising_launch(const Problem& problem) {
  return {
      .name = kSummariseMask.name,
      .stage = &kSummariseMask,
      .blocks = problem.cells.all_lines(kCellRows),
      .workspace = {.bytes = 4 * static_cast<std::size_t>(shape_of_mask(problem).fixed_words())}};
}

}  // namespace tw
