"""One `Framework` for each kind of array. Neither is imported unless the caller has imported it."""

import sys

from .._native.framework import Framework


def framework_of(name: str, array: object) -> Framework:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        import tilewise._frameworks.torch_tensors

        return tilewise._frameworks.torch_tensors
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        import tilewise._frameworks.numpy_arrays

        return tilewise._frameworks.numpy_arrays
    raise TypeError(
        f"{name} is a {type(array).__name__}; expected a PyTorch tensor or a NumPy array"
    )
