// Tile policies of the light kernels: see tiles.cuh. Their rates and overheads are fitted so that
// the planner picks the fastest kernel on the short problems of the training sweep, on an H200.
#pragma once

#include "plan/kernel.hpp"

namespace tw::sm90 {

struct LightForwardPolicy {
  int head_size;
  int value_size = head_size;
  ModifierSet modifiers = kPlain;
  int key_tile;
  int stages;  // Buffers for K, and as many for V.
  int blocks_per_sm;
  int teraflops;
  Overheads overheads;
};

struct LightBackwardPolicy {
  int head_size;
  ModifierSet modifiers = kPlain;
  int blocks_per_sm;
  int teraflops;
  Overheads overheads;
};

// clang-format off
namespace forward_policies {

inline constexpr LightForwardPolicy d64_light_short_plain{
    .head_size = 64, .key_tile = 32, .stages = 2, .blocks_per_sm = 6,
    .teraflops = 335, .overheads = {.call = 3.9F, .tile = 0.32F, .step = 1.28F}};
inline constexpr LightForwardPolicy d64_light_plain{
    .head_size = 64, .key_tile = 64, .stages = 2, .blocks_per_sm = 4,
    .teraflops = 390, .overheads = {.call = 4.8F, .tile = 0.74F, .step = 0.86F}};
inline constexpr LightForwardPolicy d128_light_short_plain{
    .head_size = 128, .key_tile = 32, .stages = 2, .blocks_per_sm = 4,
    .teraflops = 445, .overheads = {.call = 5.6F, .tile = 0.79F, .step = 1.11F}};
inline constexpr LightForwardPolicy d128_light_plain{
    .head_size = 128, .key_tile = 64, .stages = 1, .blocks_per_sm = 3,
    .teraflops = 480, .overheads = {.call = 6.3F, .tile = 1.24F, .step = 1.15F}};
inline constexpr LightForwardPolicy d192_light_plain{
    .head_size = 192, .value_size = 128, .key_tile = 32, .stages = 1, .blocks_per_sm = 4,
    .teraflops = 455, .overheads = {.call = 5.8F, .tile = 0.25F, .step = 1.05F}};
inline constexpr LightForwardPolicy d256_light_plain{
    .head_size = 256, .key_tile = 32, .stages = 2, .blocks_per_sm = 2,
    .teraflops = 405, .overheads = {.call = 5.4F, .tile = 0.96F, .step = 1.44F}};
inline constexpr LightForwardPolicy d64_light_softcap{
    .head_size = 64, .modifiers = kSoftcap, .key_tile = 64, .stages = 2, .blocks_per_sm = 4,
    .teraflops = 400, .overheads = {.call = 5.2F, .tile = 0.6F, .step = 1.07F}};
inline constexpr LightForwardPolicy d128_light_softcap{
    .head_size = 128, .modifiers = kSoftcap, .key_tile = 32, .stages = 2, .blocks_per_sm = 3,
    .teraflops = 380, .overheads = {.call = 6.2F, .tile = 0.6F, .step = 1.02F}};
inline constexpr LightForwardPolicy d64_light_dropout{
    .head_size = 64, .modifiers = kDropout, .key_tile = 64, .stages = 2, .blocks_per_sm = 4,
    .teraflops = 230, .overheads = {.call = 6.6F, .tile = 0.36F, .step = 1.14F}};
inline constexpr LightForwardPolicy d128_light_dropout{
    .head_size = 128, .modifiers = kDropout, .key_tile = 32, .stages = 2, .blocks_per_sm = 3,
    .teraflops = 320, .overheads = {.call = 6.6F, .tile = 0.86F, .step = 0.72F}};
inline constexpr LightForwardPolicy d64_light_modified{
    .head_size = 64, .modifiers = kGeneral, .key_tile = 32, .stages = 2, .blocks_per_sm = 4,
    .teraflops = 185, .overheads = {.call = 6.1F, .tile = 0.3F, .step = 1.29F}};
inline constexpr LightForwardPolicy d128_light_modified{
    .head_size = 128, .modifiers = kGeneral, .key_tile = 32, .stages = 2, .blocks_per_sm = 3,
    .teraflops = 315, .overheads = {.call = 6.5F, .tile = 0.85F, .step = 1.56F}};
inline constexpr LightForwardPolicy d256_light_modified{
    .head_size = 256, .modifiers = kGeneral, .key_tile = 32, .stages = 2, .blocks_per_sm = 2,
    .teraflops = 335, .overheads = {.call = 5.7F, .tile = 0.99F, .step = 1.44F}};

}  // namespace forward_policies

namespace backward_policies {

inline constexpr LightBackwardPolicy d64_light_plain{
    .head_size = 64, .blocks_per_sm = 3, .teraflops = 375,
    .overheads = {.call = 6.3F, .tile = 1.12F, .splitting = 1.1F, .step = 1.55F}};
inline constexpr LightBackwardPolicy d128_light_plain{
    .head_size = 128, .blocks_per_sm = 2, .teraflops = 445,
    .overheads = {.call = 7, .tile = 1.54F, .splitting = 1.1F, .step = 1.76F}};
inline constexpr LightBackwardPolicy d64_light_softcap{
    .head_size = 64, .modifiers = kSoftcap, .blocks_per_sm = 3, .teraflops = 365,
    .overheads = {.call = 6.5F, .tile = 1.01F, .splitting = 1.1F, .step = 1.58F}};
inline constexpr LightBackwardPolicy d128_light_softcap{
    .head_size = 128, .modifiers = kSoftcap, .blocks_per_sm = 2, .teraflops = 410,
    .overheads = {.call = 7.2F, .tile = 1.54F, .splitting = 1.1F, .step = 1.94F}};
inline constexpr LightBackwardPolicy d64_light_dropout{
    .head_size = 64, .modifiers = kDropout, .blocks_per_sm = 3, .teraflops = 290,
    .overheads = {.call = 6.5F, .tile = 1.12F, .splitting = 1.1F, .step = 1.94F}};
inline constexpr LightBackwardPolicy d128_light_dropout{
    .head_size = 128, .modifiers = kDropout, .blocks_per_sm = 2, .teraflops = 375,
    .overheads = {.call = 7.2F, .tile = 1.54F, .splitting = 1.1F, .step = 2.11F}};

}  // namespace backward_policies
// clang-format on

}  // namespace tw::sm90
