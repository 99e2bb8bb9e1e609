// The tile shapes of the common algorithm on matrix cores, by the size of an element. Registers and
// 40 KB of scratch decide them.
#pragma once

#include "kokkos/gpu/matrix_gemm.hpp"

namespace tw::kokkos {

template <int kElementBytes>
struct MatrixShapes;

// clang-format off
template <>
struct MatrixShapes<2> {
  static constexpr MatrixShape kForward64{
      .streamed_rows = 64, .panel_columns = 64, .width = 64, .resident = true, .teams_per_sm = 2};
  static constexpr MatrixShape kForward128{
      .streamed_rows = 64, .panel_columns = 128, .width = 128, .resident = true};
  static constexpr MatrixShape kForward256{
      .streamed_rows = 64, .panel_columns = 128, .width = 256, .own_columns = 64};
  static constexpr MatrixShape kDecode{
      .streamed_rows = 64, .panel_columns = 128, .width = 128, .gqa_packed = true};
  static constexpr MatrixShape kDkDv64{
      .streamed_rows = 64, .panel_columns = 64, .width = 64, .resident = true};
  static constexpr MatrixShape kDq64 = kDkDv64;
  static constexpr MatrixShape kDkDv128{
      .streamed_rows = 32, .panel_columns = 128, .width = 128, .own_columns = 64};
  static constexpr MatrixShape kDq128{.streamed_rows = 32, .panel_columns = 128, .width = 128};
};

template <>
struct MatrixShapes<4> {
  static constexpr MatrixShape kForward64{
      .streamed_rows = 64, .panel_columns = 64, .width = 64, .resident = true};
  static constexpr MatrixShape kForward128{
      .streamed_rows = 32, .panel_columns = 128, .width = 128, .own_columns = 64};
  static constexpr MatrixShape kDecode{
      .streamed_rows = 32, .panel_columns = 128, .width = 128, .own_columns = 64, .gqa_packed = true};
  static constexpr MatrixShape kDkDv64{.streamed_rows = 32, .panel_columns = 64, .width = 64};
  static constexpr MatrixShape kDq64 = kDkDv64;
  static constexpr MatrixShape kDkDv128{
      .streamed_rows = 16, .panel_columns = 128, .width = 128, .own_columns = 32};
  static constexpr MatrixShape kDq128{
      .streamed_rows = 16, .panel_columns = 128, .width = 128, .own_columns = 64};
};
// clang-format on

}  // namespace tw::kokkos
