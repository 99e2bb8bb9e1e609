// Score modifiers: which ones a problem has, and which ones a kernel is compiled for.
#pragma once

#include <cstdint>

#include "core/portability.hpp"

namespace tw {

// They are the bits of one word. On a GPU, loading a field for each test would cost more than some
// of the modifiers do.
enum Modifier : std::uint8_t {
  kSoftcapModifier = 1,
  kScaleModifier = 2,  // A scale that is zero, negative or extreme.
  kAlibiModifier = 4,
  kBiasModifier = 8,
  kMaskModifier = 16,
  kDropoutModifier = 32,
  kTreeModifier = 64,
  kEveryModifier = 127,
};

// The one mechanism by which a kernel is specialised. All kernels share the code of every modifier,
// and the compiler drops each test whose answer this set decides.
struct ModifierSet {
  unsigned always = 0;    // The kernel takes only problems that have these.
  unsigned optional = 0;  // It tests for these.
  // Whether it stages the bias and adds that itself. The planner gives such a kernel only a bias of
  // q's type, in contiguous rows.
  bool stages_bias = false;

  [[nodiscard]] TW_INLINE constexpr bool may_have(unsigned modifiers) const {
    return ((always | optional) & modifiers) != 0;
  }
  [[nodiscard]] TW_INLINE constexpr bool is_plain() const { return !may_have(~0U); }
  [[nodiscard]] TW_INLINE constexpr bool is_general() const { return may_have(kMaskModifier); }

  [[nodiscard]] constexpr bool takes(unsigned modifiers) const {
    return (modifiers & ~optional) == always;
  }
  // Those of a problem's modifiers that core must apply, in a form that the compiler can fold.
  [[nodiscard]] TW_INLINE constexpr unsigned narrow(unsigned modifiers) const {
    return (always & ~(stages_bias ? unsigned{kBiasModifier} : 0U)) | (modifiers & optional);
  }
  [[nodiscard]] TW_INLINE constexpr bool drops(unsigned modifiers) const {
    return (narrow(modifiers) & kDropoutModifier) != 0;
  }
  [[nodiscard]] TW_INLINE constexpr ModifierSet without(unsigned modifiers) const {
    return {always & ~modifiers, optional & ~modifiers, stages_bias};
  }
};

inline constexpr ModifierSet kPlain{};
inline constexpr ModifierSet kSoftcap{.always = kSoftcapModifier};
inline constexpr ModifierSet kAlibi{.always = kAlibiModifier};
inline constexpr ModifierSet kDropout{.always = kDropoutModifier};
inline constexpr ModifierSet kStagedBias{
    .always = kBiasModifier, .optional = kDropoutModifier, .stages_bias = true};
inline constexpr ModifierSet kGeneral{.optional = kEveryModifier};

// Most kernels are compiled twice: for plain scores alone, and with every modifier.
TW_INLINE constexpr ModifierSet general_if(bool modified) {
  return {.optional = modified ? unsigned{kEveryModifier} : 0U};
}

}  // namespace tw
