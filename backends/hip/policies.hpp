// Tile policies of the HIP kernels. cmake/Kernels.cmake lists which are compiled.
//
// They follow from the size of LDS and of the register file, and not from any timing.
#pragma once

namespace tw::hip {

// Four waves of 32 rows on CDNA, and eight of 16 on RDNA.
inline constexpr int kThreads = 256;
inline constexpr int kQueryTile = 128;

// A tile of K or V is always 16 KiB, so two workgroups fit in a compute unit's 64 KiB.
struct ForwardPolicy {
  int head_size;          // Of q, k and v.
  bool modified = false;  // Whether it takes score modifiers, dropout and pages, and decodes.
  int key_tile;
  int waves_per_simd;  // The fewest that the compiler must leave registers for.
};

namespace forward_policies {

inline constexpr ForwardPolicy d64_plain{.head_size = 64, .key_tile = 128, .waves_per_simd = 2};
inline constexpr ForwardPolicy d128_plain{.head_size = 128, .key_tile = 64, .waves_per_simd = 2};
inline constexpr ForwardPolicy d256_plain{.head_size = 256, .key_tile = 32, .waves_per_simd = 1};
inline constexpr ForwardPolicy d64_modified{
    .head_size = 64, .modified = true, .key_tile = 128, .waves_per_simd = 2};
inline constexpr ForwardPolicy d128_modified{
    .head_size = 128, .modified = true, .key_tile = 64, .waves_per_simd = 2};
inline constexpr ForwardPolicy d256_modified{
    .head_size = 256, .modified = true, .key_tile = 32, .waves_per_simd = 1};

}  // namespace forward_policies

// In the backward pass a workgroup owns this many queries or keys, and the others stream past.
inline constexpr int kOwnedTile = kQueryTile;
inline constexpr int kStreamedTile = 32;

struct BackwardPolicy {
  int head_size;
  bool modified = false;
};

namespace backward_policies {

inline constexpr BackwardPolicy d64_plain{.head_size = 64};
inline constexpr BackwardPolicy d128_plain{.head_size = 128};
inline constexpr BackwardPolicy d256_plain{.head_size = 256};
inline constexpr BackwardPolicy d64_modified{.head_size = 64, .modified = true};
inline constexpr BackwardPolicy d128_modified{.head_size = 128, .modified = true};
inline constexpr BackwardPolicy d256_modified{.head_size = 256, .modified = true};

}  // namespace backward_policies
}  // namespace tw::hip
