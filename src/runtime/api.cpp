// The C entry points: validate once, plan, launch. No exception leaves this file.

#include <tilewise/tilewise.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <optional>
#include <span>
#include <utility>

#include "core/interruption.hpp"
#include "core/tasks/build_mask.hpp"
#include "core/tasks/count_mask.hpp"
#include "plan/error.hpp"
#include "runtime/append.hpp"
#include "runtime/block_mask.hpp"
#include "runtime/dispatch.hpp"
#include "runtime/left_out.hpp"
#include "runtime/lengths.hpp"
#include "runtime/merge.hpp"
#include "runtime/tensor.hpp"
#include "runtime/validate.hpp"

struct tw_context {
  tw::Device device;
  tw::Interruption::Callback should_stop;
  void* should_stop_data;
};

namespace tw {
namespace {

static_assert(static_cast<int>(DType::kBool) == TW_BOOL);
static_assert(static_cast<int>(DeviceType::kHip) == TW_HIP);
static_assert(static_cast<int>(Failure::kDevice) == TW_DEVICE_ERROR);
static_assert(static_cast<int>(Failure::kInterrupted) == TW_INTERRUPTED);

// Of fixed size, so that reporting a failure cannot fail.
thread_local std::array<char, 2048> last_error{};

template <class Body>
tw_status guarded(Body body) noexcept {
  const auto report = [](tw_status status, const char* message) {
    static_cast<void>(std::snprintf(last_error.data(), last_error.size(), "%s", message));
    return status;
  };
  try {
    body();
    return TW_OK;
  } catch (const Fault& fault) {
    return report(static_cast<tw_status>(fault.failure()), fault.what());
  } catch (const std::bad_alloc&) {
    return report(TW_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(TW_INTERNAL_ERROR, error.what());
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) reject(name, " is NULL; expected a pointer");
  return *pointer;
}

// The size that a caller's struct declares. It may be less than ours, so only bytes are touched.
std::size_t declared_size(const void* object, const char* name, std::size_t least) {
  std::size_t size = 0;
  std::memcpy(&size, &required(static_cast<const std::byte*>(object), name), sizeof size);
  if (size < least || size > 65536 || size % alignof(std::size_t) != 0) {
    reject(name, ".size is ", size, "; expected the struct's sizeof");
  }
  return size;
}

// A shorter, older struct is padded with zeros. A longer, newer one must ask for nothing new.
template <class Struct>
Struct read_sized(const Struct* given, const char* name, std::size_t least) {
  const std::size_t size = declared_size(given, name, least);
  const std::span bytes{reinterpret_cast<const std::byte*>(given), size};
  const std::size_t known = std::min(size, sizeof(Struct));
  if (std::ranges::any_of(bytes.subspan(known), [](std::byte b) { return b != std::byte{}; })) {
    throw Fault(Failure::kUnsupported, text(name, " sets a field past byte ", known,
                                            ", which Tilewise ", tw_version(), " does not know"));
  }
  Struct result{};
  std::memcpy(&result, bytes.data(), known);
  return result;
}

tw_attention_args read_args(const tw_attention_args* args) {
  return read_sized(args, "args", offsetof(tw_attention_args, lse));
}

Request read_request(const tw_attention_args* args) { return {Pass::kForward, read_args(args)}; }

Request read_request(const tw_attention_args* args, const tw_gradients* gradients) {
  return {Pass::kBackward, read_args(args),
          read_sized(gradients, "gradients", offsetof(tw_gradients, d_lse))};
}

// For the functions that serve both passes.
Request read_either_request(const tw_attention_args* args, const tw_gradients* gradients) {
  return gradients == nullptr ? read_request(args) : read_request(args, gradients);
}

// Writes as much of a result as the caller's struct has space for.
template <class Struct>
void write_sized(Struct* given, const char* name, std::size_t least, Struct result) {
  result.size = declared_size(given, name, least);
  std::memcpy(given, &result, std::min(result.size, sizeof result));
}

Choice choose(const tw_context* context, const Request& request) {
  const Device& device = required(context, "context").device;
  return choose_backend(request.args.backend, validate(request, device, false), device);
}

void plan_request(const tw_context* context, const Request& request, tw_plan* plan) {
  declared_size(plan, "plan", offsetof(tw_plan, backend));
  const Choice choice = choose(context, request);
  write_sized(plan, "plan", offsetof(tw_plan, backend),
              {.workspace_bytes = choice.plan.workspace_bytes,
               .backend = choice.backend->name,
               .kernel = choice.plan.name,
               .launch_count = std::ssize(choice.plan.launches)});
}

bool checks_lengths(const Device& device, std::uint64_t flags) {
  return device.type == DeviceType::kCpu || (flags & TW_CHECK_LENGTHS) != 0;
}

void run_request(const tw_context* context, const Request& request, void* workspace,
                 std::size_t workspace_bytes, void* stream) {
  const Device& device = required(context, "context").device;
  Problem problem = validate(request, device, true);
  Plan plan = choose_backend(request.args.backend, problem, device).plan;
  if (workspace == nullptr && plan.workspace_bytes != 0) {
    // A call that needed no workspace in an earlier release still runs without one.
    problem.lacks_workspace = true;
    Plan frugal = choose_backend(request.args.backend, problem, device).plan;
    if (frugal.workspace_bytes == 0) plan = std::move(frugal);
  }
  check_workspace(request, plan, workspace, workspace_bytes);
  const Platform& platform = *platform_of(device.type);
  std::optional<Interruption> interruption;
  if (device.type == DeviceType::kCpu && context->should_stop != nullptr)
    interruption.emplace(context->should_stop, context->should_stop_data);
  const LaunchContext lent{platform, device, stream, workspace,
                           interruption ? &*interruption : nullptr};
  if (checks_lengths(device, request.args.flags)) {
    check_lengths(problem, lent);
    check_capacity(problem.cells, lent);
  }
  if (!plan.launches.empty()) platform.run(plan, problem, lent);
  if (interruption && interruption->triggered())
    throw Fault(Failure::kInterrupted, "should_stop ended the call; the outputs are incomplete");
}

void run_merge(const tw_context* context, const tw_merge_args* args,
               const tw_merge_gradients* gradients, void* stream) {
  const Device& device = required(context, "context").device;
  const Merge merge =
      validate_merge(read_sized(args, "args", offsetof(tw_merge_args, lse)), gradients, device);
  platform_of(device.type)->merge(merge, device, stream);
}

tw_block_mask_args read_mask_args(const tw_block_mask_args* args) {
  return read_sized(args, "args", offsetof(tw_block_mask_args, flags));
}

const Platform* find_platform(std::int32_t type) {
  return type < TW_CPU || type > TW_HIP ? nullptr : platform_of(static_cast<DeviceType>(type));
}

Device describe(const tw_context_options& options) {
  const tw_device wanted = options.device;
  if (wanted.type < TW_CPU || wanted.type > TW_HIP) {
    reject("device.type is ", wanted.type, "; expected a tw_device_type");
  }
  if (wanted.index < 0) reject("device.index is ", wanted.index, "; expected 0 or more");
  if (options.threads < 0) reject("threads is ", options.threads, "; expected 0 or more");
  if (options.shared_memory_limit < 0) {
    reject("shared_memory_limit is ", options.shared_memory_limit, "; expected 0 or more");
  }
  const Platform* platform = find_platform(wanted.type);
  if (platform == nullptr) {
    throw Fault(Failure::kUnsupported,
                text("device is ", name_of(wanted), ", but this build has no backend for it: ",
                     why_left_out(wanted.type == TW_HIP ? "hip" : "sm80")));
  }
  if (const auto [count, error] = platform->count(); wanted.index >= count) {
    throw Fault(Failure::kDevice, text("device is ", name_of(wanted), ", but this machine has ",
                                       count, " of that type", error.empty() ? "" : ": ", error));
  }
  Device device = platform->describe(wanted.index);
  if (device.type == DeviceType::kCpu) device.threads = options.threads;
  if (options.shared_memory_limit != 0) {
    device.shared_bytes = std::min(device.shared_bytes, options.shared_memory_limit);
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the library never changes the environment.
  if (const char* part = std::getenv("TILEWISE_AVOID_KERNELS")) device.avoided_kernels = part;
  return device;
}

}  // namespace
}  // namespace tw

using namespace tw;

const char* tw_last_error() { return last_error.data(); }

const char* tw_version() { return TILEWISE_VERSION; }

const char* tw_backend_name(std::int32_t index) {
  return index >= 0 && std::cmp_less(index, backends().size()) ? backends()[index]->name : nullptr;
}

std::int32_t tw_device_count(std::int32_t type) {
  const Platform* platform = find_platform(type);
  int count = 0;
  if (platform != nullptr) guarded([&] { count = platform->count().count; });
  return count;
}

tw_status tw_context_create(const tw_context_options* options, tw_context** context) {
  return guarded([&] {
    tw_context*& result = required(context, "context");
    const tw_context_options wanted =
        options == nullptr ? tw_context_options{} : read_sized(options, "options", sizeof(size_t));
    result = new tw_context{describe(wanted), wanted.should_stop, wanted.should_stop_data};
  });
}

void tw_context_destroy(tw_context* context) { delete context; }

tw_status tw_context_prepare(tw_context* context, void* stream) {
  return guarded([&] {
    const Device& device = required(context, "context").device;
    for (const Backend* backend : backends()) backend->prepare(device, stream);
    platform_of(device.type)->prepare(device);
  });
}

tw_status tw_workspace_resize(const tw_context* context, void** workspace, size_t bytes) {
  return guarded([&] {
    const Device& device = required(context, "context").device;
    platform_of(device.type)->resize(device, required(workspace, "workspace"), bytes);
  });
}

const char* tw_context_device_name(const tw_context* context) {
  return context == nullptr ? "" : context->device.name.c_str();
}

tw_status tw_attention_forward_plan(const tw_context* context, const tw_attention_args* args,
                                    tw_plan* plan) {
  return guarded([&] { plan_request(context, read_request(args), plan); });
}

tw_status tw_attention_forward(tw_context* context, const tw_attention_args* args, void* workspace,
                               size_t workspace_bytes, void* stream) {
  return guarded(
      [&] { run_request(context, read_request(args), workspace, workspace_bytes, stream); });
}

tw_status tw_attention_backward_plan(const tw_context* context, const tw_attention_args* args,
                                     const tw_gradients* gradients, tw_plan* plan) {
  return guarded([&] { plan_request(context, read_request(args, gradients), plan); });
}

tw_status tw_attention_backward(tw_context* context, const tw_attention_args* args,
                                const tw_gradients* gradients, void* workspace,
                                size_t workspace_bytes, void* stream) {
  return guarded([&] {
    run_request(context, read_request(args, gradients), workspace, workspace_bytes, stream);
  });
}

tw_status tw_attention_launch(const tw_context* context, const tw_attention_args* args,
                              const tw_gradients* gradients, std::int64_t index,
                              tw_launch* launch) {
  return guarded([&] {
    const auto launches = choose(context, read_either_request(args, gradients)).plan.launches;
    if (index < 0 || index >= std::ssize(launches))
      reject("index is ", index, "; expected 0 or more, and less than ", launches.size());
    const Launch& found = launches[index];
    write_sized(launch, "launch", offsetof(tw_launch, blocks),
                {.name = found.name,
                 .blocks = found.blocks,
                 .min_queries = found.sequences.least,
                 .max_queries = found.sequences.most,
                 .packed_rows = found.decode.tile_rows,
                 .kv_splits = found.decode.splits.most(),
                 .workspace_offset = found.workspace.offset,
                 .workspace_bytes = found.workspace.bytes});
  });
}

tw_status tw_attention_layout(const tw_context* context, const tw_attention_args* args,
                              const tw_gradients* gradients, tw_layout* layout) {
  return guarded([&] {
    const Device& device = required(context, "context").device;
    const Request request = read_either_request(args, gradients);
    const Problem problem = validate(request, device, false);
    const Backend* backend = choose_backend_for_copies(request.args.backend, problem, device);
    const LayoutRule rule = backend != nullptr ? backend->layout : LayoutRule{};
    write_sized(layout, "layout", sizeof(tw_layout),
                {.head_size_multiple = head_size_multiple(rule, problem),
                 .row_alignment = rule.row_alignment});
  });
}

tw_status tw_block_mask_size(std::int64_t queries, std::int64_t keys, std::int64_t capacity,
                             std::int64_t* n) {
  return guarded([&] { required(n, "n") = block_mask_size(queries, keys, capacity); });
}

tw_status tw_block_mask_build(tw_context* context, const tw_block_mask_args* args, void* stream) {
  return guarded([&] {
    const Device& device = required(context, "context").device;
    const Platform& platform = *platform_of(device.type);
    const tw_block_mask_args request = read_mask_args(args);
    const MaskBuild build = validate_mask_build(request, device);
    for_each_step(build, [&](const MaskBuild& step) { platform.build_mask(step, device, stream); });
    if (checks_lengths(device, request.flags))
      check_capacity(build.map, {platform, device, stream});
  });
}

tw_status tw_block_mask_count(tw_context* context, const tw_block_mask_args* args,
                              std::int64_t part_rows, std::int64_t part_keys,
                              const tw_tensor* counts, void* stream) {
  return guarded([&] {
    const Device& device = required(context, "context").device;
    const MaskCount count = validate_mask_count(read_mask_args(args), part_rows, part_keys,
                                                required(counts, "counts"), device);
    platform_of(device.type)->count_mask(count, device, stream);
  });
}

tw_status tw_cache_append(tw_context* context, const tw_append_args* args, void* stream) {
  return guarded([&] {
    const Device& device = required(context, "context").device;
    const Platform& platform = *platform_of(device.type);
    const auto request = read_sized(args, "args", offsetof(tw_append_args, flags));
    const Append append = validate_append(request, device);
    if (checks_lengths(device, request.flags)) check_lengths(append, {platform, device, stream});
    platform.append(append, device, stream);
  });
}

tw_status tw_merge(tw_context* context, const tw_merge_args* args, void* stream) {
  return guarded([&] { run_merge(context, args, nullptr, stream); });
}

tw_status tw_merge_backward(tw_context* context, const tw_merge_args* args,
                            const tw_merge_gradients* gradients, void* stream) {
  return guarded([&] {
    const auto wanted = read_sized(gradients, "gradients", offsetof(tw_merge_gradients, d_lse));
    run_merge(context, args, &wanted, stream);
  });
}
