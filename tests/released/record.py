"""Records the installed release's Python interface, an exported program and a pickle."""

import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import torch

import tilewise
import tilewise.ops

OPERATORS = "attention", "attention_backward", "append", "merge", "merge_backward"
MODULES = "tilewise", "tilewise.distributed", "tilewise.flash_attn", "tilewise.transformers"


class Layer(torch.nn.Module):
    """Calls each forward operator, with options of every type."""

    def forward(self, x, sinks, cache):
        lengths = torch.full((2,), x.shape[1], dtype=torch.int32)
        tilewise.append(x, -x, cache[0], cache[1], lengths)
        options = {"return_lse": True, "scale": 0.3, "backend": "kokkos"}
        near = tilewise.attention(x, x, x, window=(x.shape[1] - 3, 0), sinks=sinks, **options)
        cached = tilewise.attention(
            x, *cache, kv_lengths=lengths, causal=True, softcap=2.0, **options
        )
        return tilewise.merge([near[0], cached[0]], [near[1], cached[1]])[0]


def layer_inputs(length):
    return torch.randn(2, length, 3, 8), torch.randn(3), torch.zeros(2, 2, 16, 3, 8)


def parameters(function):
    """Each as it would be written in a signature without types, and its kind."""
    found = inspect.signature(function).parameters.values()
    return [f"{x.replace(annotation=x.empty)} {x.kind.name}" for x in found]


def public_functions():
    functions = {"tilewise.sdpa": tilewise.sdpa}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                functions[f"{module.__name__}.{name}"] = function
    return functions


def main(folder):
    functions = public_functions()
    interface = {
        "operators": [str(getattr(torch.ops.tilewise, x).default._schema) for x in OPERATORS],
        "functions": {name: parameters(function) for name, function in functions.items()},
    }
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    del functions["tilewise.transformers.register"]  # Unpickling it would import Transformers.
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions, protocol=0))

    shapes = {1: torch.export.Dim("length", min=4, max=16)}, None, None
    program = torch.export.export(Layer(), layer_inputs(5), dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    program.example_inputs = None
    torch.export.save(program, folder / "layer.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
