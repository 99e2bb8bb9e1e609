"""One `Framework` for each kind of array. It imports no library that the caller has not."""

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
    if hasattr(array, "__dlpack__"):
        import tilewise._frameworks.dlpack_arrays

        return tilewise._frameworks.dlpack_arrays.framework_for(array)
    raise TypeError(
        f"{name} is a {type(array).__name__}; expected a PyTorch tensor or a NumPy array, or "
        "another array that has __dlpack__"
    )
