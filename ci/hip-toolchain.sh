# shellcheck shell=bash
# Assembles a HIP toolchain that can compile and link on a machine without ROCm: Debian's clang,
# conda-forge's runtime and device libraries, and Debian unstable's headers. The parts differ in
# version, so it is for checking a build, not for shipping one. Source it after setup.sh.

# shellcheck disable=SC2154
rocm=$cache/rocm

# What tells CMake to use it.
# shellcheck disable=SC2034
hip_toolchain=(-DCMAKE_HIP_COMPILER=/usr/bin/clang++-22 "-DCMAKE_HIP_FLAGS=--config=$rocm/clang.cfg"
  "-DCMAKE_HIP_COMPILER_ROCM_ROOT=$rocm" "-DCMAKE_EXE_LINKER_FLAGS=-L$rocm/lib -Wl,-rpath,$rocm/lib")

need_hip_toolchain() {
  need_packages clang-22 lld-22 clang-tools-22 llvm-22 libclang-rt-22-dev
  with_lock rocm install_hip_runtime
}

install_hip_runtime() {
  [[ -e $rocm/clang.cfg ]] && return
  need_conda "$rocm" hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3
  unpack_debian unstable "$rocm/debian" libamdhip64-dev
  mkdir -p "$rocm/include" "$rocm/share"
  cp -r "$rocm/debian/usr/include/hip" "$rocm/include"
  cp -r "$rocm/debian/usr/share/hip" "$rocm/share"
  # Clang expands <CFGDIR>. The runtime needs the newer libstdc++ that lies beside it. HIP 6
  # names a macro that clang has dropped; no kernel of Tilewise depends on its value.
  printf '%s\n' '--rocm-path=<CFGDIR>' '--rocm-device-lib-path=<CFGDIR>/lib/amdgcn/bitcode' \
    -D__AMDGCN_WAVEFRONT_SIZE=32 '-L<CFGDIR>/lib' '-Wl,-rpath,<CFGDIR>/lib' >"$rocm/clang.cfg"
}
