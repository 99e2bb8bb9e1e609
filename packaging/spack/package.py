"""Tilewise for Spack. Copy this folder into a repository as `tilewise`, and from a checkout run
`spack dev-build tilewise@main`."""

from spack.package import depends_on, license, requires, variant, version
from spack_repo.builtin.build_systems.cmake import CMakePackage
from spack_repo.builtin.build_systems.cuda import CudaPackage
from spack_repo.builtin.build_systems.rocm import ROCmPackage


class Tilewise(CMakePackage, CudaPackage, ROCmPackage):
    """Exact attention in linear memory, for CPUs and for NVIDIA and AMD GPUs."""

    has_code = False  # There is no archive to fetch: a checkout supplies the source.

    license("Apache-2.0")
    version("main")

    variant("kokkos", default=True, description="Run on the CPU, through Kokkos")
    variant("static", default=False, description="Also build the static library")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("cmake@3.22:", type="build")
    depends_on("kokkos@3.4: +shared", when="+kokkos")
    depends_on("cuda@12.5:", when="+cuda")
    depends_on("hip@6.3:", when="+rocm")
    requires("+kokkos", "+cuda", "+rocm", policy="any_of", msg="Tilewise needs one backend")

    def cmake_args(self) -> list[str]:
        arguments = [
            self.define_from_variant("TILEWISE_KOKKOS", "kokkos"),
            self.define_from_variant("TILEWISE_CUDA", "cuda"),
            self.define_from_variant("TILEWISE_HIP", "rocm"),
            self.define_from_variant("TILEWISE_STATIC", "static"),
        ]
        if self.spec.satisfies("+rocm"):
            arguments.append(self.define_from_variant("CMAKE_HIP_ARCHITECTURES", "amdgpu_target"))
        return arguments
