// Tile policies of the sm_75 kernels. cmake/Kernels.cmake lists which are compiled.
#pragma once

#include "cuda/decode/policy.hpp"
#include "cuda/mma/policy.hpp"

namespace tw::sm75 {

using ForwardPolicy = cuda::MmaForwardPolicy;
using BackwardPolicy = cuda::MmaBackwardPolicy;

inline constexpr int kSharedLimit = 64 * 1024;

namespace forward_policies {

// clang-format off
inline constexpr ForwardPolicy d64_plain{
    .head_size = 64, .warps = 4, .warp_rows = 32, .key_tile = 64, .q_in_registers = true,
    .blocks_per_sm = 2, .teraflops = 298};
inline constexpr ForwardPolicy d128_plain{
    .head_size = 128, .warps = 8, .warp_rows = 16, .key_tile = 64, .q_in_registers = true,
    .teraflops = 268};
inline constexpr ForwardPolicy d256_plain{
    .head_size = 256, .warps = 4, .warp_rows = 16, .key_tile = 16, .teraflops = 200};
inline constexpr ForwardPolicy d64_modified{
    .head_size = 64, .modified = true, .warps = 4, .warp_rows = 32, .key_tile = 64,
    .blocks_per_sm = 2, .teraflops = 200};
inline constexpr ForwardPolicy d128_modified{
    .head_size = 128, .modified = true, .warps = 8, .warp_rows = 16, .key_tile = 64,
    .q_in_registers = true, .teraflops = 200};
inline constexpr ForwardPolicy d256_modified{
    .head_size = 256, .modified = true, .warps = 4, .warp_rows = 16, .key_tile = 16,
    .teraflops = 170};
// clang-format on

}  // namespace forward_policies

namespace backward_policies {

// clang-format off
inline constexpr BackwardPolicy d64_plain{
    .head_size = 64, .warps = 4, .warp_keys = 32, .query_tile = 32, .stages = 1, .teraflops = 251};
inline constexpr BackwardPolicy d128_plain{
    .head_size = 128, .warps = 4, .warp_keys = 32, .warps_per_key = 2, .query_tile = 32,
    .stages = 1, .teraflops = 220};
inline constexpr BackwardPolicy d256_plain{
    .head_size = 256, .warps = 4, .warp_keys = 16, .warps_per_key = 2, .query_tile = 16,
    .stages = 1, .teraflops = 100};
inline constexpr BackwardPolicy d64_modified{
    .head_size = 64, .modified = true, .warps = 8, .warp_keys = 16, .query_tile = 32, .stages = 1,
    .teraflops = 150};
inline constexpr BackwardPolicy d128_modified{
    .head_size = 128, .modified = true, .warps = 4, .warp_keys = 16, .query_tile = 32, .stages = 1,
    .teraflops = 150};
inline constexpr BackwardPolicy d256_modified{
    .head_size = 256, .modified = true, .warps = 4, .warp_keys = 16, .warps_per_key = 2,
    .query_tile = 16, .stages = 1, .teraflops = 90};
// clang-format on

}  // namespace backward_policies

namespace decode_policies {

// clang-format off
inline constexpr cuda::DecodePolicy d64{
    .head_size = 64, .slices = 4, .slice_keys = 32, .stages = 1, .blocks_per_sm = 2};
inline constexpr cuda::DecodePolicy d128{
    .head_size = 128, .slices = 4, .slice_keys = 16, .stages = 1, .blocks_per_sm = 2};
inline constexpr cuda::DecodePolicy d256{
    .head_size = 256, .slices = 2, .slice_keys = 16, .stages = 1, .blocks_per_sm = 1};
// clang-format on

}  // namespace decode_policies
}  // namespace tw::sm75
