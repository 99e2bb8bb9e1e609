# Every GPU kernel that Tilewise can compile. A name is <backend>_<pass>_<type>_<tiles>, and
# <tiles> is a policy in the backend's policies.hpp. TILEWISE_KERNELS cuts the list down.

set(tilewise_sm75_types f16)
set(tilewise_sm75_forward_tiles
  d64_plain d128_plain d256_plain
  d64_modified d128_modified d256_modified)
set(tilewise_sm75_backward_tiles ${tilewise_sm75_forward_tiles})
set(tilewise_sm75_decode_tiles d64 d128 d256)

set(tilewise_sm80_types f16 bf16)
set(tilewise_sm80_forward_tiles
  d64_plain d128_plain d128_99k_plain d256_plain d256_99k_plain
  d64_modified d128_modified d256_modified)
set(tilewise_sm80_backward_tiles d64_99k_plain ${tilewise_sm80_forward_tiles})
set(tilewise_sm80_decode_tiles d64 d128 d192 d256 d64_fp8 d128_fp8 d256_fp8)

set(tilewise_sm90_types f16 bf16)
set(sm90_tiles_with_modifiers
  d64_softcap d96_softcap d128_softcap d192_softcap d256_softcap
  d64_dropout d128_dropout d64_bias d128_bias d64_modified d128_modified d256_modified)
set(sm90_tiles_for_block_masks
  d64_sparse d128_sparse d256_sparse
  d64_sparse_modified d128_sparse_modified d256_sparse_modified)
set(sm90_light_tiles
  d64_light_plain d64_light_softcap d64_light_dropout
  d128_light_plain d128_light_softcap d128_light_dropout)
set(tilewise_sm90_forward_tiles
  d64_light_short_plain d128_light_short_plain d192_light_plain d256_light_plain
  d64_light_modified d128_light_modified d256_light_modified ${sm90_light_tiles}
  d64_tiny_plain d128_tiny_plain d64_tiny_modified d128_tiny_modified
  d64_short_plain d64_plain d64_tall_plain d96_plain
  d128_short_plain d128_plain d128_tall_plain d192_plain d256_plain
  d64_short_softcap d128_short_softcap d64_alibi d128_alibi
  ${sm90_tiles_with_modifiers} ${sm90_tiles_for_block_masks})
set(tilewise_sm90_backward_tiles
  ${sm90_light_tiles}
  d64_tiny_plain d64_tiny_tall_plain d128_tiny_plain d128_tiny_tall_plain
  d64_tiny_modified d64_tiny_tall_modified d128_tiny_modified d128_tiny_tall_modified
  d64_short_plain d64_plain d96_plain d128_plain d192_plain d256_plain d512_modified
  ${sm90_tiles_with_modifiers} ${sm90_tiles_for_block_masks})
set(tilewise_sm90_decode_tiles ${tilewise_sm80_decode_tiles})
set(tilewise_sm90_serving_tiles
  d64_tall d96_tall d128 d128_tall d192_tall d256 d128_modified d256_modified)
list(TRANSFORM tilewise_sm90_serving_tiles APPEND _fp8 OUTPUT_VARIABLE over_fp8_caches)
list(APPEND tilewise_sm90_serving_tiles ${over_fp8_caches})
set(tilewise_sm90_wide_tiles d512_latent d576_latent d576_latent_fp8 d512 d512_fp8 d512_modified)
set(tilewise_sm90_forward_e4m3_tiles d64_plain d128_plain d256_plain d128_modified d256_modified)

set(tilewise_hip_types f16 bf16)
set(tilewise_hip_forward_tiles
  d64_plain d128_plain d256_plain d64_modified d128_modified d256_modified)
set(tilewise_hip_backward_tiles ${tilewise_hip_forward_tiles})

# Instantiates a backend's kernels, and writes the table of them, kernels(). The kernels of one pass
# and type share a translation unit, because parsing the headers takes longer than most kernels do.
function(tilewise_generate_kernels backend folder extension)
  set(element_f16 Half)
  set(element_bf16 BFloat16)
  set(element_e4m3 Float8)
  set(generated ${PROJECT_BINARY_DIR}/kernels)
  set(declarations "")
  set(entries "")
  set(count 0)
  foreach(pass forward backward decode serving wide)
    foreach(type IN LISTS tilewise_${backend}_types ITEMS e4m3)
      set(listed ${tilewise_${backend}_${pass}_tiles})
      set(policies ${pass}_policies)
      if(type STREQUAL e4m3)  # fp8 has its own lists and policies.
        set(listed ${tilewise_${backend}_${pass}_e4m3_tiles})
        set(policies fp8_${policies})
      endif()
      set(unit ${backend}_${pass}_${type})
      set(definitions "")
      foreach(tiles IN LISTS listed)
        set(name ${unit}_${tiles})
        if(name MATCHES "${TILEWISE_KERNELS}")
          string(APPEND definitions "extern const Kernel ${name} = "
            "${pass}<${element_${type}}, ${policies}::${tiles}>(\"${name}\");\n")
          string(APPEND declarations "extern const Kernel ${name};\n")
          string(APPEND entries "      &${name},\n")
          math(EXPR count "${count} + 1")
        endif()
      endforeach()
      if(definitions)
        file(CONFIGURE OUTPUT ${generated}/${unit}.${extension} @ONLY CONTENT [[
#include "@folder@/@pass@.cuh"

namespace tw::@backend@ {
@definitions@}
]])
        target_sources(tilewise_${backend} PRIVATE ${generated}/${unit}.${extension})
      endif()
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT ${generated}/${backend}_table.cpp @ONLY CONTENT [[
#include <array>

#include "plan/kernel.hpp"

namespace tw::@backend@ {
@declarations@
KernelTable kernels() {
  static constexpr std::array<const Kernel*, @count@> kTable{
@entries@  };
  return kTable;
}
}
]])
  target_sources(tilewise_${backend} PRIVATE ${generated}/${backend}_table.cpp)
endfunction()

# Instantiates the common algorithm for a vendor's GPUs, and writes the table, <vendor>_kernels().
# Each type and kind of core is a translation unit, named like kokkos_f32_matrix.
#
#   LAUNCHER  The namespace of the Launcher: the vendor's, or kokkos.
#   F64       The target that compiles fp64, and the table.
#   MATRIX    The target that compiles the other types for matrix cores, if any does.
#   ORDINARY  Likewise, for ordinary cores.
#   ONLY      A regex for the names of the units to keep.
function(tilewise_generate_common_kernels vendor extension)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "LAUNCHER;F64;MATRIX;ORDINARY;ONLY" "")
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/${arg_F64})
  set(launcher ${vendor}/common/launcher.cuh)
  if(arg_LAUNCHER STREQUAL kokkos)
    set(launcher kokkos/gpu/launcher.cuh)
  endif()
  set(types f16 bf16 f32 f64)
  set(elements Half BFloat16 float double)
  set(declarations "")
  set(cases "")
  foreach(type element IN ZIP_LISTS types elements)
    foreach(cores Matrix Ordinary)
      string(TOLOWER kokkos_${type}_${cores} unit)
      string(TOUPPER ${cores} keyword)
      set(target ${arg_${keyword}})
      if(unit STREQUAL kokkos_f64_ordinary)
        set(target ${arg_F64})
      endif()
      if(NOT target OR unit STREQUAL kokkos_f64_matrix OR NOT unit MATCHES "${arg_ONLY}")
        continue()
      endif()
      set(includes "#include \"${launcher}\"\n#include \"kokkos/gpu/table.hpp\"\n")
      set(form on_ordinary_cores)
      if(cores STREQUAL Matrix)
        string(APPEND includes "#include \"${vendor}/common/matrix_unit.cuh\"\n")
        set(form on_matrix_cores<MatrixUnit>)
      endif()
      file(CONFIGURE OUTPUT ${generated}/${unit}.${extension} @ONLY CONTENT [[
@includes@
namespace tw::@vendor@ {
struct @unit@_tag;
KernelTable @unit@() {
  return kokkos::GpuTable<@arg_LAUNCHER@::Launcher<@unit@_tag>, @element@>::@form@();
}
}
]])
      target_sources(${target} PRIVATE ${generated}/${unit}.${extension})
      string(APPEND declarations "KernelTable ${unit}();\n")
      string(APPEND cases "  if (type == kDTypeOf<${element}> && cores == Cores::k${cores}) "
        "return ${vendor}::${unit}();\n")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT ${generated}/table.cpp @ONLY CONTENT [=[
#include "core/numbers.hpp"
#include "kokkos/gpu/kernels.hpp"

namespace tw::@vendor@ {
@declarations@}

tw::KernelTable tw::kokkos::@vendor@_kernels([[maybe_unused]] DType type, [[maybe_unused]] Cores cores) {
@cases@  return {};
}
]=])
  target_sources(${arg_F64} PRIVATE ${generated}/table.cpp)
endfunction()
