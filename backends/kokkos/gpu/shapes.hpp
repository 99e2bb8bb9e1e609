// The tile shapes of the common algorithm on matrix cores. They were chosen on an H100.
#pragma once

#include <tuple>

#include "kokkos/algorithm/entry.hpp"
#include "kokkos/gpu/matrix_shape.hpp"

namespace tw::kokkos {

// A kernel has the first of these that fits the card's registers and the launcher's scratch.
template <const MatrixShape&... kShapes>
struct Choices {};

// A kernel for heads up to kHead. It is left out if none of its shapes fits.
template <int kHead, class Shapes>
struct ForwardForm {};
template <int kHead, class DkDvShapes, class DqShapes>
struct BackwardForm {};

inline constexpr int kScratchForEveryForm = 99 << 10;

// By the size of an element. The shapes for any head size fit every card and launcher.
template <int kElementBytes>
struct MatrixForms;

// clang-format off
template <>
struct MatrixForms<2> {
  static constexpr MatrixShape kForward64{
      .streamed_rows = 64, .panel_columns = 64, .row_blocks = 2, .threads = 128};
  static constexpr MatrixShape kParkedForward128{
      .streamed_rows = 64, .panel_columns = 128, .row_blocks = 2, .parked_terms = 1,
      .threads = 128};
  static constexpr MatrixShape kForward128{
      .streamed_rows = 64, .panel_columns = 128, .threads = 128};
  static constexpr MatrixShape kForward512{
      .streamed_rows = 32, .panel_columns = 512, .column_parts = 2};
  static constexpr MatrixShape kForwardAny{
      .streamed_rows = 64, .panel_columns = 128, .width = 256, .own_columns = 64};
  static constexpr MatrixShape kDecode{
      .streamed_rows = 64, .panel_columns = 128, .own_columns = 128, .gqa_packed = true};

  static constexpr MatrixShape kDkDv64{
      .streamed_rows = 64, .panel_columns = 64, .threads = 128, .copies_late = true};
  static constexpr MatrixShape kDq64{
      .streamed_rows = 32, .panel_columns = 64, .row_blocks = 2, .threads = 128,
      .copies_late = true};
  static constexpr MatrixShape kBackward128{
      .streamed_rows = 32, .panel_columns = 128, .threads = 128, .copies_late = true};
  static constexpr MatrixShape kBackward512{
      .streamed_rows = 16, .panel_columns = 512, .column_parts = 4, .copies_late = true};
  static constexpr MatrixShape kDkDvAny{
      .streamed_rows = 32, .panel_columns = 128, .own_columns = 64};
  static constexpr MatrixShape kDqAny{
      .streamed_rows = 32, .panel_columns = 128, .own_columns = 128};

  // Up to 256, a kernel for 512 would waste more than one for any size does.
  using All = std::tuple<
      ForwardForm<64, Choices<kForward64>>,
      ForwardForm<128, Choices<kParkedForward128, kForward128>>,
      ForwardForm<256, Choices<kForwardAny>>,
      ForwardForm<512, Choices<kForward512>>,
      ForwardForm<kLargestHead, Choices<kForwardAny>>,
      BackwardForm<64, Choices<kDkDv64>, Choices<kDq64>>,
      BackwardForm<128, Choices<kBackward128>, Choices<kBackward128>>,
      BackwardForm<256, Choices<kDkDvAny>, Choices<kDqAny>>,
      BackwardForm<512, Choices<kBackward512>, Choices<kBackward512>>,
      BackwardForm<kLargestHead, Choices<kDkDvAny>, Choices<kDqAny>>>;
};

template <>
struct MatrixForms<4> {
  static constexpr MatrixShape kParkedForward64{
      .streamed_rows = 32, .panel_columns = 64, .row_blocks = 2, .parked_terms = 2, .threads = 128};
  static constexpr MatrixShape kForward64{.streamed_rows = 32, .panel_columns = 64, .threads = 128};
  static constexpr MatrixShape kForward128{
      .streamed_rows = 32, .panel_columns = 128, .parked_terms = 1};
  static constexpr MatrixShape kForwardAny{
      .streamed_rows = 32, .panel_columns = 128, .own_columns = 64};
  static constexpr MatrixShape kDecode{
      .streamed_rows = 32, .panel_columns = 128, .own_columns = 64, .gqa_packed = true};

  static constexpr MatrixShape kParkedBackward64{
      .streamed_rows = 32, .panel_columns = 64, .parked_terms = 1, .threads = 128,
      .copies_late = true};
  static constexpr MatrixShape kBackward64{
      .streamed_rows = 16, .panel_columns = 64, .threads = 128, .copies_late = true};
  static constexpr MatrixShape kRereadBackward64{
      .streamed_rows = 32, .panel_columns = 64, .own_columns = 64};
  static constexpr MatrixShape kDkDv128{
      .streamed_rows = 16, .panel_columns = 128, .column_parts = 2, .parked_terms = 1,
      .threads = 128, .copies_late = true};
  static constexpr MatrixShape kDq128{
      .streamed_rows = 16, .panel_columns = 128, .column_parts = 2, .threads = 128,
      .copies_late = true};
  static constexpr MatrixShape kDkDvAny{
      .streamed_rows = 16, .panel_columns = 128, .own_columns = 32};
  static constexpr MatrixShape kDqAny{.streamed_rows = 16, .panel_columns = 128, .own_columns = 64};

  using Backward64 = Choices<kParkedBackward64, kBackward64, kRereadBackward64>;
  using All = std::tuple<
      ForwardForm<64, Choices<kParkedForward64, kForward64>>,
      ForwardForm<128, Choices<kForward128>>,
      ForwardForm<kLargestHead, Choices<kForwardAny>>,
      BackwardForm<64, Backward64, Backward64>,
      BackwardForm<128, Choices<kDkDv128>, Choices<kDq128>>,
      BackwardForm<kLargestHead, Choices<kDkDvAny>, Choices<kDqAny>>>;
};
// clang-format on

}  // namespace tw::kokkos
