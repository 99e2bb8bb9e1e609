import os

import pytest
import torch

import tilewise
from tilewise._native import abi, call

USABLE = [
    (b.name, device)
    for b in tilewise.backends()
    for device in b.devices
    if device in ("cpu", "cuda:0", "hip:0")
]
GPU_BACKENDS = [name for name, device in USABLE if device != "cpu" and torch.cuda.is_available()]


def without_gpu():
    if os.environ.get("TILEWISE_REQUIRE_GPU") == "1":
        pytest.fail("TILEWISE_REQUIRE_GPU is set, but Tilewise and PyTorch share no GPU")
    pytest.skip("needs a GPU")


@pytest.fixture(params=GPU_BACKENDS or [None])
def gpu_backend(request):
    """Each backend that can use the first GPU."""
    return request.param or without_gpu()


@pytest.fixture
def fp8_queries():
    if not GPU_BACKENDS:
        without_gpu()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not GPU_BACKENDS:
        without_gpu()
    return request.param


def tuned_layout(context, args, gradients=None):
    """What the library answers on a GPU: 16-byte rows, and padding unless the cache is paged."""
    is_fp8 = args.k.dtype == abi.DTYPES["float8_e4m3fn"]
    multiple = 1 if args.page_table.dtype else 16 if is_fp8 else 8
    return abi.Layout(head_size_multiple=multiple, row_alignment=16)


@pytest.fixture(params=["cpu", "cpu, copying as for a GPU", "cuda"])
def any_layout_device(request, monkeypatch):
    """Like `device`, and once more with the copies and padding that tuned kernels need."""
    if request.param == "cuda" and not GPU_BACKENDS:
        without_gpu()
    if "copying" in request.param:
        monkeypatch.setattr(abi, "layout", tuned_layout)
        monkeypatch.setattr(call, "_cache", {})
    return request.param.partition(",")[0]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
