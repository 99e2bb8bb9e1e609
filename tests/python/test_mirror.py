"""Python's view of the C API agrees with tilewise.h, and every option in the table takes effect."""

import ctypes
import inspect
import re
from pathlib import Path

import pytest
import torch

import tilewise
import tilewise.ops
from tilewise import _attention, _keywords
from tilewise._frameworks import torch_tensors
from tilewise._native import abi, call, options, signals
from tilewise._native.options import OPTIONS

HEADER = Path(__file__).parents[2] / "src/include/tilewise/tilewise.h"
CODE = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
CODE = re.sub(r"int32_t \(\*(\w+)\)\(void\* data\)", r"callback \1", CODE)
STRUCTS = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", CODE, re.DOTALL))
ENUMS = dict(re.findall(r"typedef enum (\w+) \{(.*?)\}", CODE, re.DOTALL))
MIRRORS = {
    "tw_device": ctypes.c_int32 * 2,
    "tw_context_options": abi.ContextOptions,
    "tw_tensor": abi.Tensor,
    "tw_attention_args": abi.Args,
    "tw_option": options.Row,
    "tw_plan": abi.Plan,
    "tw_launch": abi.Launch,
    "tw_layout": abi.Layout,
    "tw_gradients": abi.Gradients,
    "tw_append_args": abi.AppendArgs,
    "tw_block_mask_args": abi.BlockMaskArgs,
    "tw_merge_args": abi.MergeArgs,
    "tw_merge_gradients": abi.MergeGradients,
}
TYPES = {
    **MIRRORS,
    "size_t": ctypes.c_size_t,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "double": ctypes.c_double,
    "tw_status": ctypes.c_int32,
    "callback": signals.ShouldStop,
    "char*": ctypes.c_char_p,
    "void*": ctypes.c_void_p,
    "tw_context*": ctypes.c_void_p,
}


def ctype(spelling):
    name = spelling.replace("const ", "").strip()
    return TYPES.get(name) or ctypes.POINTER(ctype(name.removesuffix("*")))


def enum(name):
    pairs = re.findall(r"TW_(\w+) = (\d+)(?: << (\d+))?", ENUMS[name])
    return {label: int(value) << int(shift or 0) for label, value, shift in pairs}


@pytest.mark.parametrize("name", sorted(STRUCTS.keys() - {"tw_device"}))
def test_each_struct_has_the_headers_fields(name):
    fields = []
    for declaration in STRUCTS[name].split(";")[:-1]:
        kind, field, count = re.fullmatch(
            r"(.*) (\w+)(?:\[TW_(\w+)\])?", declaration.strip()
        ).groups()
        fields.append((field, ctype(kind) * getattr(abi, count) if count else ctype(kind)))
    assert list(MIRRORS[name]._fields_) == fields


def test_each_function_has_the_headers_prototype():
    prototypes = re.findall(r"^TW_API (.*?) (tw_\w+)\((.*?)\);", CODE, re.DOTALL | re.MULTILINE)
    unused = set()
    for result, name, parameters in prototypes:
        function = getattr(abi.library, name)
        if function.argtypes is None:
            unused.add(name)
            continue
        expected = [ctype(x.rpartition(" ")[0]) for x in parameters.split(",") if x != "void"]
        assert (function.restype, list(function.argtypes)) == (ctype(result), expected), name
    assert unused == {"tw_context_destroy", "tw_context_prepare", "tw_workspace_resize"}


def test_the_constants_are_the_headers():
    statuses = enum("tw_status")
    del statuses["INTERNAL_ERROR"]
    assert {name: getattr(abi, name) for name in statuses} == statuses
    assert {kind.name: kind for kind in abi.DeviceType} == enum("tw_device_type")
    types = {name.upper().removesuffix("FN"): code for name, code in abi.DTYPES.items()}
    assert {"ABSENT": 0, **types} == enum("tw_dtype")
    for name in ("MAX_RANK", "MAX_PARTS"):
        assert f"#define TW_{name} {getattr(abi, name)}\n" in CODE


def test_the_table_has_every_flag_and_every_fields_offset():
    flags = {name.removeprefix("HAS_").lower(): bit for name, bit in enum("tw_flag").items()}
    assert {name: x.flag for name, x in OPTIONS.items() if x.flag} == flags
    offsets = {name: x.offset for name, x in OPTIONS.items() if x.type != "bool"}
    assert {name: getattr(abi.Args, name).offset for name in offsets} == offsets


@pytest.mark.parametrize("name", ["attention", "attention_backward"])
def test_the_operators_take_every_option(name):
    schema = getattr(torch.ops.tilewise, name).default._schema
    optional = {argument.name for argument in schema.arguments if argument.has_default_value()}
    assert optional == OPTIONS.keys() - {"lse"} | {"float32_results"}


def test_the_append_operator_takes_every_field():
    fields = {name for name, _ in abi.AppendArgs._fields_} - {"size", "flags"} | {"check_lengths"}
    assert {x.name for x in torch.ops.tilewise.append.default._schema.arguments} == fields
    assert inspect.signature(tilewise.append).parameters.keys() == fields


def test_every_keyword_is_typed_and_documented():
    parameters = inspect.signature(tilewise.attention).parameters.keys()
    assert (
        set(re.findall(r"^\s+([a-z_]+): ", tilewise.attention.__doc__, re.MULTILINE)) == parameters
    )
    assert _attention.Keywords.__annotations__.keys() == _keywords.DEFAULTS.keys() | {"out"}


# Their effect is not on a forward result, and other tests check it. An option that is added to the
# table is probed below unless it is listed here.
NOT_PROBED = {"deterministic", "batch_invariant", "check_lengths", "lse"}
PROBES = {"bool": True, "double": 0.7, "int64_t": 1, "uint64_t": 1, "const char*": "no such name"}


@pytest.mark.parametrize("name", sorted(OPTIONS.keys() - NOT_PROBED))
def test_the_library_ignores_no_option(name):
    """Setting it either changes the result, or is rejected by name."""
    q, k, v = torch.randn(3, 1, 4, 1, 8)
    option, base = OPTIONS[name], {"dropout": 0.5, "window_right": 2}
    value = PROBES.get(option.type)
    if value is None:  # A shape that no option can have.
        value = torch.ones(7, 7, 7).to(getattr(torch, abi.DTYPE_NAMES.get(option.dtype, "float32")))
    before, _ = call.forward(torch_tensors, q, k, v, base)
    try:
        after, _ = call.forward(torch_tensors, q, k, v, base | {name: value})
    except (ValueError, tilewise.Unsupported) as error:
        outcome = str(error)
    else:
        outcome = "ignored" if torch.equal(before, after) else f"{name} changes the result"
    assert name in outcome
