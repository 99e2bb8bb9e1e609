"""The table of options, TW_ATTENTION_OPTIONS in tilewise.h, as the loaded library reports it."""

import ctypes
import itertools
from typing import NamedTuple

from .loader import library


class Option(NamedTuple):
    """A tw_option."""

    type: str
    """The field's C type, or "bool" for a flag."""
    offset: int
    flag: int
    dtype: int


class Row(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_char_p),
        ("offset", ctypes.c_size_t),
        ("flag", ctypes.c_uint64),
        ("dtype", ctypes.c_int32),
    )


def _read_table() -> dict[str, Option]:
    row_at = library.tw_attention_option
    row_at.restype, row_at.argtypes = ctypes.POINTER(Row), [ctypes.c_int32]
    rows = (row.contents for row in itertools.takewhile(bool, map(row_at, itertools.count())))
    return {r.name.decode(): Option(r.type.decode(), r.offset, r.flag, r.dtype) for r in rows}


OPTIONS = _read_table()
