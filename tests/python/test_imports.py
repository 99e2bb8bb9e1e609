"""The package's imports form no circle, and load PyTorch only when they must."""

import ast
import graphlib
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tilewise
from tilewise._native import loader


def import_graph(package):
    """Each module with those of the package that it imports, inside functions too."""
    paths = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    graph = {}
    for module, path in paths.items():
        parent = module if path.name == "__init__.py" else module.rpartition(".")[0]
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), parent)
                names = (f"{source}.{alias.name}" for alias in node.names)
                imported |= {name if name in paths else source for name in names}
        graph[module] = imported & paths.keys()
    return graph


GRAPH = import_graph(Path(tilewise.__file__).parent)


def test_no_modules_import_each_other_in_a_circle():
    assert "tilewise.ops" in GRAPH["tilewise._attention"]  # An import inside a function.
    graphlib.TopologicalSorter(GRAPH).prepare()


def test_a_circle_through_a_packages_init_is_found(tmp_path):
    (package := tmp_path / "loop").mkdir()
    (package / "__init__.py").write_text("from .inner import f\nx = 1\n")
    (package / "inner.py").write_text("def f():\n    from . import x\n")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()


@pytest.mark.parametrize(
    ("layer", "below"), [("_native", ["_native"]), ("_frameworks", ["_native", "_frameworks"])]
)
def test_the_lower_layers_import_nothing_above_them(layer, below):
    modules = [name for name in GRAPH if name.startswith(f"tilewise.{layer}")]
    assert {target.split(".")[1] for name in modules for target in GRAPH[name]} == set(below)


@pytest.mark.parametrize("torch_library", ["libtorch_hip.so", "libtorch_cuda.so"])
@pytest.mark.parametrize("runtime", [b"libamdhip64.so.6", b"libgomp.so.1"])
def test_only_a_hip_build_imports_rocm_pytorch_first(tmp_path, monkeypatch, torch_library, runtime):
    """Stand-ins for both libraries: this checks the order of loading, and needs no AMD card."""
    (tmp_path / "torch" / "lib").mkdir(parents=True)
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "lib" / torch_library).touch()
    (ours := tmp_path / "libtilewise.so").write_bytes(b"\0" + runtime + b"\0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(loader.ctypes, "CDLL", lambda path: "torch" in sys.modules)
    torch_came_first = loader.load(ours)
    assert torch_came_first == ("hip" in torch_library and b"hip" in runtime)
