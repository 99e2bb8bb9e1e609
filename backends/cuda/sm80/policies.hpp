// Tile policies of the sm_80 kernels. cmake/Kernels.cmake lists which are compiled.
//
// An A100 has 163 KB of shared memory for the blocks of an SM. sm_86, sm_89 and sm_120 have
// 99 KB, and get the policies that keep eight warps resident within that.
#pragma once

#include "cuda/mma/policy.hpp"

namespace tw::sm80 {

using ForwardPolicy = cuda::MmaForwardPolicy;
using BackwardPolicy = cuda::MmaBackwardPolicy;

inline constexpr int kSharedLimit = 163 * 1024;

namespace forward_policies {

// clang-format off
inline constexpr ForwardPolicy d64_plain{
    .head_size = 64, .warps = 4, .warp_rows = 32, .key_tile = 64, .q_in_registers = true,
    .blocks_per_sm = 2, .teraflops = 353};
inline constexpr ForwardPolicy d128_plain{
    .head_size = 128, .warps = 4, .warp_rows = 32, .key_tile = 64, .blocks_per_sm = 2,
    .teraflops = 410};
inline constexpr ForwardPolicy d128_99k_plain{
    .head_size = 128, .warps = 4, .warp_rows = 32, .key_tile = 32, .blocks_per_sm = 2,
    .teraflops = 372};
inline constexpr ForwardPolicy d256_plain{
    .head_size = 256, .warps = 8, .warp_rows = 16, .key_tile = 64, .teraflops = 320};
inline constexpr ForwardPolicy d256_99k_plain{
    .head_size = 256, .warps = 8, .warp_rows = 16, .key_tile = 32, .teraflops = 290};
inline constexpr ForwardPolicy d64_modified{
    .head_size = 64, .modified = true, .warps = 4, .warp_rows = 32, .key_tile = 64,
    .blocks_per_sm = 2, .teraflops = 250};
inline constexpr ForwardPolicy d128_modified{
    .head_size = 128, .modified = true, .warps = 4, .warp_rows = 16, .key_tile = 64,
    .q_in_registers = true, .blocks_per_sm = 2, .teraflops = 250};
inline constexpr ForwardPolicy d256_modified{
    .head_size = 256, .modified = true, .warps = 8, .warp_rows = 16, .key_tile = 32,
    .teraflops = 250};
// clang-format on

}  // namespace forward_policies

namespace backward_policies {

// clang-format off
inline constexpr BackwardPolicy d64_plain{
    .head_size = 64, .warps = 4, .warp_keys = 32, .query_tile = 32, .stages = 2, .blocks_per_sm = 2,
    .teraflops = 282};
inline constexpr BackwardPolicy d64_99k_plain{
    .head_size = 64, .warps = 8, .warp_keys = 32, .query_tile = 32, .stages = 2, .teraflops = 252};
inline constexpr BackwardPolicy d128_plain{
    .head_size = 128, .warps = 8, .warp_keys = 32, .warps_per_key = 2, .query_tile = 64,
    .stages = 2, .teraflops = 278};
inline constexpr BackwardPolicy d128_99k_plain{
    .head_size = 128, .warps = 8, .warp_keys = 16, .query_tile = 16, .stages = 2, .teraflops = 182};
inline constexpr BackwardPolicy d256_plain{
    .head_size = 256, .warps = 8, .warp_keys = 32, .warps_per_key = 4, .query_tile = 32,
    .stages = 2, .teraflops = 210};
inline constexpr BackwardPolicy d256_99k_plain{
    .head_size = 256, .warps = 8, .warp_keys = 16, .warps_per_key = 4, .query_tile = 16,
    .stages = 2, .teraflops = 120};
inline constexpr BackwardPolicy d64_modified{
    .head_size = 64, .modified = true, .warps = 8, .warp_keys = 16, .query_tile = 64, .stages = 2,
    .teraflops = 200};
inline constexpr BackwardPolicy d128_modified{
    .head_size = 128, .modified = true, .warps = 8, .warp_keys = 16, .query_tile = 16, .stages = 2,
    .teraflops = 150};
inline constexpr BackwardPolicy d256_modified{
    .head_size = 256, .modified = true, .warps = 8, .warp_keys = 16, .warps_per_key = 4,
    .query_tile = 16, .stages = 2, .teraflops = 110};
// clang-format on

}  // namespace backward_policies
}  // namespace tw::sm80
