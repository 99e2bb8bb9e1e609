// How the checking mode reads a GPU's memory, which here is the host's.

#include "runtime/lengths.hpp"

#include <cstring>
#include <string>
#include <vector>

#include "catch.hpp"

TEST_CASE("A page table is read in one copy, unless its entries lie far apart") {
  static constexpr std::int64_t kFar = 5 << 20;
  const auto [row_stride, column_stride, expected_copies] =
      GENERATE(table<std::int64_t, std::int64_t, int>(
          {{3, 1, 1}, {1, 2, 1}, {100, -2, 1}, {-3, 1, 1}, {kFar, 1, 2}, {-1, kFar / 2, 2}}));
  std::vector<int> memory(std::abs(row_stride) + 2 * std::abs(column_stride) + 1, -1);
  int* first = &memory[std::max<std::int64_t>(-row_stride, 0) +
                       std::max<std::int64_t>(-2 * column_stride, 0)];
  const tw::Problem problem{
      .batch = 2,
      .queries = 1,
      .keys = 48,
      .paging = {
          {.data = first, .batch_stride = row_stride, .column_stride = column_stride}, 16, 9}};

  static int copies = 0;
  const tw::Platform platform{
      .read = [](const tw::Device&, void*, const void* source, void* host, std::size_t bytes) {
        std::memcpy(host, source, bytes);
        ++copies;
      }};
  const tw::Device device{.type = tw::DeviceType::kCuda};
  const auto check = [&] { check_lengths(problem, {platform, device}); };
  for (int row = 0; row < 2; ++row) {
    for (int column = 0; column < 3; ++column) {
      CHECK_THROWS_WITH(check(), "page_table[" + std::to_string(row) + "][" +
                                     std::to_string(column) + "] is -1; expected 0 to 8");
      first[row * row_stride + column * column_stride] = 8;
    }
  }
  copies = 0;
  check();
  CHECK(copies == expected_copies);
}
