"""Vision and audio towers that pack their windows or images into one sequence.

Their attention layers make one call for the whole sequence only if the implementation has "flash"
in its name, and otherwise one call for each window. So such a layer's forward is given a stand-in
for the layer, under a second name that has the word.
"""

import functools
import inspect
from typing import Any

NAME = "tilewise_flash_windows"

# The text's boundaries, which a model forwards to every layer. A tower passes its own instead.
_OF_TEXT = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


class StandIn:
    """Has the attributes of `original`, apart from those that it is given."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        self.original = original
        for name, value in attributes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def call_once(layer_type: type, implementation: str) -> None:
    """If the layer's class packs windows, makes it call NAME in place of `implementation`."""
    forward = vars(layer_type).get("forward")
    if forward is None or hasattr(forward, "calls_once") or not _packs_windows(forward):
        return

    @functools.wraps(forward)
    def wrapper(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            layer.config._attn_implementation == implementation
            and kwargs.get("attention_mask") is None
        ):
            layer = StandIn(layer, config=StandIn(layer.config, _attn_implementation=NAME))
            kwargs = {name: x for name, x in kwargs.items() if name not in _OF_TEXT}
        return forward(layer, *args, **kwargs)

    wrapper.calls_once = True  # type: ignore[attr-defined]
    layer_type.forward = wrapper  # type: ignore[attr-defined]


def _packs_windows(forward: Any) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or "cu_seqlens" not in code.co_varnames[: code.co_argcount]:
        return False
    # A stand-in is no instance of the class, as super() would need it to be.
    return "is_flash_attention_requested" in code.co_names and "super" not in code.co_names
