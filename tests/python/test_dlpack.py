"""Arrays that Tilewise knows only through DLPack."""

import array_api_strict as xp
import numpy as np
import pytest

import tilewise
from tilewise._frameworks import framework_of
from tilewise._native import dlpack


def operands(dtype="float32"):
    return list(np.random.default_rng(0).normal(size=(3, 2, 40, 2, 16)).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_are_of_the_same_library_and_equal_numpys(dtype):
    arrays = [x[:, ::-1, :, :12] for x in operands(dtype)]
    options = {"causal": True, "return_lse": True, "sinks": [1.0, 2.0]}
    expected = tilewise.attention(*arrays, kv_lengths=[40, 7], **options)
    for lengths in ([40, 7], xp.asarray([40, 7])):
        found = tilewise.attention(*map(xp.asarray, arrays), kv_lengths=lengths, **options)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.__array_namespace__() is xp
            np.testing.assert_array_equal(np.from_dlpack(ours), theirs)


def test_a_repeated_call_exports_each_array_once(monkeypatch):
    arrays = list(map(xp.asarray, operands()))
    tilewise.attention(*arrays)
    exported, export = [], dlpack.export
    monkeypatch.setattr(dlpack, "export", lambda *x: exported.append(x[1]) or export(*x))
    out = tilewise.attention(*arrays)
    assert [sum(x is array for x in exported) for array in (*arrays, out)] == [1] * 4


def test_a_cache_is_written_in_place_unless_it_is_read_only():
    k, v, _ = operands()
    caches = np.zeros((2, 2, 64, 2, 16), "float32")
    tilewise.append(*map(xp.asarray, (k, v, *caches)), [40, 64])
    np.testing.assert_array_equal(caches[1, 1, 24:], v[1])
    caches.flags.writeable = False
    with pytest.raises(ValueError, match="_cache is read-only"):
        tilewise.append(*map(xp.asarray, (k, v, *caches)), [40, 64])


def test_another_library_or_type_is_named():
    q, k, v = operands()
    tilewise.attention(*map(xp.asarray, (q, k, v)))  # Caches a call of these shapes.
    with pytest.raises(TypeError, match=r"k is a .*expected an array of array_api_strict"):
        tilewise.attention(xp.asarray(q), k, v)
    with pytest.raises(TypeError, match=r"q has type .*complex64, which Tilewise does not take"):
        tilewise.attention(*map(xp.asarray, operands("complex64")))


@pytest.mark.parametrize(
    ("device", "named", "used"), [(2, 0xBEEF, 0xBEEF), (2, None, 1), (10, None, 0)]
)
def test_a_gpu_array_is_used_on_the_stream_that_its_library_names(device, named, used):
    class OnGpu:
        __cuda_array_interface__ = {"stream": named}  # noqa: RUF012

        def __dlpack_device__(self):
            return device, 0

        def __dlpack__(self, stream):  # With no max_version, as before DLPack 1.
            asked.append(stream)
            return np.zeros((2, 3), "float16").__dlpack__()

    asked = []
    framework = framework_of("q", OnGpu())
    assert framework.describe("q", OnGpu(), [])[3:] == ((2, 3), [3, 1])
    assert [framework.stream(0)] == asked == [used]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cupy_arrays_are_computed_on_cupys_current_stream(dtype):
    cupy = pytest.importorskip("cupy")
    wait = cupy.RawKernel(
        'extern "C" __global__ void wait() {'
        "  for (long long start = clock64(); clock64() - start < 200000000;) {}"
        "}",
        "wait",
    )
    values = cupy.asarray(np.stack(operands(dtype)))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        # Loading a kernel, or a stream's first allocation, may wait for the device.
        arrays = cupy.zeros_like(values)
        cupy.copyto(arrays, arrays + 1)
        tilewise.attention(*arrays, causal=True)
        cupy.cuda.Device().synchronize()
        wait((1,), (1,), ())
        cupy.copyto(arrays, values)
        out = tilewise.attention(*arrays, causal=True)
        assert not stream.done
        found = out.get()
    expected = tilewise.attention(*values.get().astype("float64"), causal=True)
    np.testing.assert_allclose(
        found, expected, rtol=0, atol={"float16": 4e-3, "float32": 1e-5}[dtype]
    )
