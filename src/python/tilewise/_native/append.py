"""Calls tw_cache_append."""

import ctypes
from typing import Any

from . import abi
from .descriptors import DEFAULT_FLAGS, context_and_stream, describe_cache, pack
from .framework import Framework

CACHES = "k_cache", "v_cache"
_OFFSETS = abi.tensor_offsets(abi.AppendArgs)


def write(framework: Framework, given: dict[str, Any]) -> None:
    args = abi.AppendArgs(ctypes.sizeof(abi.AppendArgs))
    args.flags = abi.CHECK_LENGTHS if given.get("check_lengths") else DEFAULT_FLAGS
    args.max_seqlen = given.get("max_seqlen", 0)
    copies: list[Any] = []
    descriptions = {
        name: describe_cache(framework, name, x)
        if name in CACHES
        else framework.describe(name, x, copies)
        for name, x in given.items()
        if name in _OFFSETS
    }
    for name, description in descriptions.items():
        pack(args, _OFFSETS[name], name, description)
    for name in given.keys() & CACHES:
        framework.will_write(name, given[name])
    context, stream = context_and_stream(framework, descriptions["k"][1])
    abi.check(abi.library.tw_cache_append(context, args, stream))
