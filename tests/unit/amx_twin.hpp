// AmxUnit in software, from Intel's description of the instructions.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

class AmxTwin {
 public:
  static void configure() { registers.emplace(); }
  static void release() { registers.reset(); }

  template <int kTile>
  static void clear() {
    tile<kTile>() = {};
  }

  template <int kTile>
  static void load(const void* first, std::ptrdiff_t pitch_bytes) {
    for (int i = 0; i < kSide; ++i)
      std::memcpy(&tile<kTile>()[i], static_cast<const char*>(first) + i * pitch_bytes, kLineBytes);
  }

  template <int kTile>
  static void store(void* first, std::ptrdiff_t pitch_bytes) {
    for (int i = 0; i < kSide; ++i)
      std::memcpy(static_cast<char*>(first) + i * pitch_bytes, &tile<kTile>()[i], kLineBytes);
  }

  template <int kSum, int kA, int kB>
  static void multiply_add() {
    static_assert(kSum != kA && kSum != kB && kA != kB, "the instruction would fault");
    multiply_add(tile<kSum>(), tile<kA>(), tile<kB>());
  }

 private:
  static constexpr int kSide = 16;
  using Line = std::array<std::uint32_t, kSide>;
  using Tile = std::array<Line, kSide>;
  static constexpr std::size_t kLineBytes = sizeof(Line);

  static inline thread_local std::optional<std::array<Tile, 8>> registers;

  // Throws where the processor would fault: without a configuration.
  template <int kTile>
  static Tile& tile() {
    return std::get<kTile>(registers.value());  // NOLINT(bugprone-unchecked-optional-access)
  }

  // The unit has no subnormal numbers.
  static float flushed(std::uint32_t bits) {
    return std::bit_cast<float>((bits & 0x7F800000U) == 0 ? 0 : bits);
  }

  // The low and the high halves of the pairs have sums of their own, until the end.
  [[gnu::noinline]] static void multiply_add(Tile& sums, const Tile& a, const Tile& b) {
    for (int i = 0; i < kSide; ++i) {
      std::array<float, kSide> low{};
      std::array<float, kSide> high{};
      for (int k = 0; k < kSide; ++k) {
        for (int j = 0; j < kSide; ++j) {
          low[j] += flushed(a[i][k] << 16) * flushed(b[k][j] << 16);
          high[j] += flushed(a[i][k] & 0xFFFF0000U) * flushed(b[k][j] & 0xFFFF0000U);
        }
      }
      for (int j = 0; j < kSide; ++j) {
        const auto sum = std::bit_cast<std::uint32_t>(flushed(sums[i][j]) + (low[j] + high[j]));
        sums[i][j] = std::bit_cast<std::uint32_t>(flushed(sum));
      }
    }
  }
};
