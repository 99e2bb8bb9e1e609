"""Writes the cases of suites.py as C++ initialisers, for Google Benchmark. CMake runs it."""

import json
import sys
from pathlib import Path

import suites

TYPES = {"fp8": "FLOAT8_E4M3", "fp16": "FLOAT16", "bf16": "BFLOAT16", "fp32": "FLOAT32"}


def _literal(value: object) -> str:
    return json.dumps(value).replace("[", "{").replace("]", "}")


def _spec(case: suites.Case) -> str:
    """A support::Case. C++ wants the fields in the order of their declaration."""
    is_packed = case.has("packed") or case.has("mixed")
    fields = {
        "batch": case.batch,
        "queries": case.queries,
        "keys": case.keys,
        "heads": case.heads,
        "kv_heads": case.kv_heads,
        "head_size": case.head_size,
        "value_size": case.value_size,
        "causal": case.causal,
        "left": case.window and case.window - 1,
        "kv_lengths": case.has("uneven") and not case.has("packed") and case.kv_lengths,
        "softcap": case.softcap,
        "alibi": case.has("alibi") and [case.heads],
        "bias": case.has("bias") and [case.batch, case.heads, case.queries, case.keys],
        "mask": case.has("padding") and [case.batch, 1, 1, case.keys],
        "dropout": case.dropout,
        "batch_invariant": case.has("invariant"),
        "page_size": case.page_size,
        "fp8_cache": case.kv_type == "fp8",
        **{f"{name}_scale": [1] for name in case.fp8_operands},
        "backward": case.backward,
        "deterministic": case.has("deterministic"),
    }
    given = "".join(f", .{name} = {_literal(value)}" for name, value in fields.items() if value)
    spec = f"support::Case{{.type = TW_{TYPES[case.type]}{given}}}"
    if not is_packed:
        return spec
    keys = case.kv_lengths if case.has("packed") else []
    return f"{spec}.packed({_literal(case.q_lengths)}, {_literal(keys)})"


def _entry(case: suites.Case) -> str:
    kv_bytes = case.kv_elements * suites.ELEMENT_BYTES[case.kv_type] if case.decodes else 0
    facts = (case.on_cpu, float(case.flops), float(kv_bytes))
    return f"{{{_literal(case.name)}, {_spec(case)}, {', '.join(map(_literal, facts))}}},\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(map(_entry, suites.load())))
