#include "runtime/merge.hpp"

#include <algorithm>
#include <deque>
#include <vector>

#include "plan/error.hpp"
#include "runtime/tensor.hpp"

namespace tw {
namespace {

using enum DType;

static_assert(Merge::kMaxParts == TW_MAX_PARTS);

class MergeReader {
 public:
  MergeReader(const tw_merge_args& args, const Device& device)
      : home_{static_cast<std::int32_t>(device.type), device.index} {
    if (args.count < 1 || args.count > TW_MAX_PARTS)
      reject("count is ", args.count, "; expected 1 to ", TW_MAX_PARTS);
    merge_.count = static_cast<int>(args.count);
    const std::vector<Argument> outs = list(inputs_, "outs", args.outs);
    const std::vector<Argument> lses = list(inputs_, "lses", args.lses);
    read_shape(outs[0]);
    for (int p = 0; p < merge_.count; ++p)
      merge_.parts[p] = {rows_of(outs[p], merge_.part_type), entries_of(lses[p])};
    // Neighbouring threads of a GPU take neighbouring runs.
    if (device.type != DeviceType::kCpu)
      merge_.lanes = smaller(ceil_div(merge_.value_size, Merge::kRun), 32);
  }

  Merge forward(const tw_merge_args& args) {
    const Argument out = add(outputs_, {"out", args.out});
    read_whole(out, add(outputs_, {"lse", args.lse}));
    return finish();
  }

  Merge backward(const tw_merge_gradients& gradients) {
    merge_.pass = Pass::kBackward;
    const Argument d_out = add(inputs_, {"d_out", gradients.d_out});
    read_whole(d_out, add(inputs_, {"d_lse", gradients.d_lse}));
    const std::vector<Argument> d_outs = list(outputs_, "d_outs", gradients.d_outs);
    const std::vector<Argument> d_lses = list(outputs_, "d_lses", gradients.d_lses);
    for (int p = 0; p < merge_.count; ++p)
      merge_.d_parts[p] = {rows_of(d_outs[p], merge_.part_type), entries_of(d_lses[p])};
    return finish();
  }

 private:
  Argument add(std::vector<Argument>& role, const Argument& argument) const {
    argument.check_well_formed(home_, true);
    return role.emplace_back(argument);
  }

  std::vector<Argument> list(std::vector<Argument>& role, const char* name,
                             const tw_tensor* tensors) {
    if (tensors == nullptr) reject(name, " is NULL; expected ", merge_.count, " tensors");
    std::vector<Argument> arguments;
    arguments.reserve(merge_.count);
    for (int p = 0; p < merge_.count; ++p) {
      const std::string& entry =
          names_.emplace_back(name).append("[").append(std::to_string(p)).append("]");
      arguments.push_back(add(role, {entry.c_str(), tensors[p]}));
    }
    return arguments;
  }

  void read_shape(const Argument& first) {
    first.expect_type({kFloat16, kBFloat16, kFloat32, kFloat64});
    packed_ = first.rank() == 3;
    if (!packed_) first.expect_rank(4, "(B, Sq, H, Dv) or (Tq, H, Dv)");
    merge_.part_type = first.type();
    merge_.batch = packed_ ? 1 : first.extent(0);
    merge_.queries = first.extent(first.rank() - 3);
    merge_.heads = first.extent(first.rank() - 2);
    merge_.value_size = first.extent(first.rank() - 1);
    if (merge_.value_size == 0) reject(first.name(), " has head size 0; expected at least 1");
    merge_.aligned = merge_.value_size % Merge::kRun == 0;
  }

  void read_whole(const Argument& out, const Argument& lse) {
    if (merge_.part_type == kFloat32) {
      out.expect_type({kFloat32, kFloat16, kBFloat16});
    } else {
      out.expect_type({merge_.part_type, kFloat32});
    }
    merge_.whole_type = out.type();
    merge_.whole = {rows_of(out, out.type()), lse.given() ? entries_of(lse) : View{}};
  }

  View rows_of(const Argument& argument, DType type) {
    argument.expect_type({type});
    argument.expect_shape_of(inputs_.front());
    const View view = argument.view({kBatch, kRow, kHead, kColumn});
    // A multiple of a run's length is one of 16 bytes in every type.
    merge_.aligned &= view.column_stride == 1 &&
                      reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0 &&
                      (view.batch_stride | view.row_stride | view.head_stride) % Merge::kRun == 0;
    return view;
  }

  [[nodiscard]] View entries_of(const Argument& argument) const {
    argument.expect_type({merge_.part_type == kFloat64 ? kFloat64 : kFloat32});
    if (packed_) {
      argument.expect_shape({merge_.heads, merge_.queries}, "(H, Tq)");
    } else {
      argument.expect_shape({merge_.batch, merge_.heads, merge_.queries}, "(B, H, Sq)");
    }
    return argument.view({kBatch, kHead, kRow});
  }

  [[nodiscard]] Merge finish() const {
    expect_no_overlap(inputs_, outputs_);
    return merge_;
  }

  tw_device home_;
  Merge merge_;
  bool packed_ = false;
  std::deque<std::string> names_;  // An Argument borrows its name.
  std::vector<Argument> inputs_;
  std::vector<Argument> outputs_;
};

}  // namespace

Merge validate_merge(const tw_merge_args& args, const tw_merge_gradients* gradients,
                     const Device& device) {
  MergeReader reader(args, device);
  return gradients == nullptr ? reader.forward(args) : reader.backward(*gradients);
}

}  // namespace tw
