"""Makes `import flash_attn` and `import flash_attn_interface` give Tilewise's versions."""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


class _StandIn(importlib.metadata.Distribution):
    """One of flash-attn's distributions. Transformers and Diffusers look for its metadata."""

    def __init__(self, name: str, version: str, modules: dict[str, str | None]) -> None:
        """`modules` gives ours for each of theirs, or None for a package that is empty."""
        self.modules = modules
        self.top_level = [module for module in modules if "." not in module]
        self.texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            "Summary: Tilewise, standing in for flash-attn\n",
            "top_level.txt": "\n".join(self.top_level),
        }

    def read_text(self, filename: str) -> str | None:
        return self.texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


FLASH_ATTN_2 = _StandIn(
    "flash_attn",
    "2.8.4",
    {
        "flash_attn": "tilewise.flash_attn",
        "flash_attn.bert_padding": "tilewise.flash_attn.bert_padding",
        "flash_attn.flash_attn_interface": "tilewise.flash_attn.flash_attn_interface",
        "flash_attn.layers": None,
        "flash_attn.layers.rotary": "tilewise.flash_attn.layers.rotary",
        "flash_attn.ops": None,
        "flash_attn.ops.triton": None,
        "flash_attn.ops.triton.rotary": "tilewise.flash_attn.layers.rotary",
    },
)
FLASH_ATTN_3 = _StandIn(
    "flash_attn_3",
    "3.0.0",
    {
        "flash_attn_interface": "tilewise.flash_attn_3",
        "flash_attn_3": None,
        "flash_attn_3.flash_attn_interface": "tilewise.flash_attn_3",
    },
)


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.installed: list[_StandIn] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for stand_in in self.installed:
            if name in stand_in.modules:
                is_package = any(other.startswith(f"{name}.") for other in stand_in.modules)
                ours = stand_in.modules[name]
                return ModuleSpec(name, self, origin=ours, loader_state=ours, is_package=is_package)
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        if module.__spec__.loader_state is not None:
            ours = importlib.import_module(module.__spec__.loader_state)
            # The module keeps its own __name__, __spec__ and __path__.
            vars(module).update(vars(ours) | vars(module))

    def find_distributions(self, context: Any = None) -> Iterator[_StandIn]:
        wanted = getattr(context, "name", None)
        for stand_in in self.installed:
            if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == stand_in.name:
                yield stand_in


_finder = _Finder()


def install(*, override: bool = False) -> None:
    """From now on, `import flash_attn` (version 2) and `import flash_attn_interface` (version 3)
    give Tilewise's. Call it before importing the packages that look for them.

    Args:
        override: Also stand in for a version that is really installed. Otherwise that one is left
            alone, with a RuntimeWarning.

    Raises:
        RuntimeError: `override` comes too late, because the real one has been imported.
    """
    missing = [x for x in (FLASH_ATTN_2, FLASH_ATTN_3) if x not in _finder.installed]
    imported = [name for stand_in in missing for name in stand_in.top_level if name in sys.modules]
    if override and imported:
        raise RuntimeError(f"{imported[0]} is already imported; call install() before that")
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for stand_in in missing:
        real = [x for x in stand_in.top_level if x in imported or importlib.util.find_spec(x)]
        if override or not real:
            _finder.installed.append(stand_in)
        else:
            message = (
                f"{real[0]} is installed, and stays in use; install(override=True) replaces it"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
