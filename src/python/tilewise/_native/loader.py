"""Loads libtilewise.so."""

import ctypes
import importlib.util
import sys
from pathlib import Path


def _must_follow_pytorch(path: Path) -> bool:
    """Whether both the library and an installed, unimported PyTorch use the HIP runtime.

    ROCm PyTorch ships its own copy of that runtime. If it is loaded first, the dynamic linker gives
    it to us as well. If we come first, the process gets the system's copy too, and then PyTorch
    finds no GPU. The CUDA runtime is linked statically, and has no such problem.
    """
    torch = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        return False
    is_rocm = (Path(torch.origin).parent / "lib" / "libtorch_hip.so").exists()
    return is_rocm and b"libamdhip64.so" in path.read_bytes()


def load(path: Path) -> ctypes.CDLL:
    try:
        if _must_follow_pytorch(path):
            importlib.import_module("torch")
        return ctypes.CDLL(str(path))
    except OSError as error:
        remedy = ". On Debian or Ubuntu: apt-get install libgomp1" * ("libgomp" in str(error))
        raise ImportError(f"Tilewise cannot load its library: {error}{remedy}") from error


library = load(Path(__file__).parents[1] / "libtilewise.so")
