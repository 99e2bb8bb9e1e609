"""Python programs written against a release still work. See tests/released/README.md."""

import json
import pickle
import pkgutil
import re
import runpy
from pathlib import Path

import pytest
import torch

import tilewise.ops  # noqa: F401  It registers the operators.

RELEASE = Path(__file__).parents[1] / "released" / "0.1.0"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
RECORDER = runpy.run_path(str(RELEASE.parent / "record.py"))


@pytest.mark.parametrize(
    "page", ["python.md", pytest.param("pytorch.md", marks=pytest.mark.pretrained)]
)
def test_the_manuals_samples_run(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (RELEASE / page).read_text(), re.M | re.DOTALL)
    assert blocks
    names = {}
    for block in blocks:
        exec(block, names)


def test_an_exported_program_loads_and_gives_todays_result():
    program = torch.export.load(RELEASE / "layer.pt2").module()
    x, sinks, cache = RECORDER["layer_inputs"](11)
    assert torch.equal(program(x, sinks, cache), RECORDER["Layer"]()(x, sinks, cache * 0))
    assert torch.equal(cache[1, :, :11], -x)


@pytest.mark.parametrize("schema", INTERFACE["operators"], ids=lambda x: x.partition("(")[0])
def test_an_operator_only_gains_optional_arguments_at_its_end(schema):
    old = torch._C.parse_schema(schema)
    new = getattr(torch.ops.tilewise, old.name.removeprefix("tilewise::")).default._schema
    assert new.is_backward_compatible_with(old)
    assert [x.name for x in new.arguments][: len(old.arguments)] == [x.name for x in old.arguments]


@pytest.mark.parametrize("name", INTERFACE["functions"])
def test_a_function_keeps_its_parameters_and_defaults(name):
    old, new = INTERFACE["functions"][name], RECORDER["parameters"](pkgutil.resolve_name(name))
    # A parameter that was required may gain a default.
    new = [bare if (bare := re.sub(r"=\S+", "", x)) in old else x for x in new]
    positional = [x for x in old if x.endswith("POSITIONAL_OR_KEYWORD")]
    assert new[: len(positional)] == positional
    assert set(old) <= set(new)


def test_pickled_functions_load():
    functions = pickle.loads((RELEASE / "functions.pickle").read_bytes())
    assert functions == {name: pkgutil.resolve_name(name) for name in functions}
