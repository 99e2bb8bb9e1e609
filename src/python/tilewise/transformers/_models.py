"""What a model's own code says about its attention."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

from . import _windows
from ._handover import warn_once

NAME = "tilewise"


def _sources(cls: type) -> list[dict[str, Any]]:
    """The globals of each Python module that defines `cls` or one of its bases, but for the bases
    that all models share."""
    shared = {base.__module__ for base in transformers.PreTrainedModel.__mro__}
    names = dict.fromkeys(base.__module__ for base in cls.__mro__)
    return [vars(sys.modules[name]) for name in names if name not in shared and name in sys.modules]


@functools.cache
def _eager_function(layer_type: type) -> Callable[..., Any] | None:
    for source in _sources(layer_type):
        if "eager_attention_forward" in source:
            function: Callable[..., Any] = source["eager_attention_forward"]
            return function
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def eager_function(layer_type: type) -> Callable[..., Any] | None:
    """The function that the layer calls under "eager". Transformers names it alike everywhere."""
    return _eager_function(layer_type)


@functools.cache
def _eager_arguments(layer_type: type) -> tuple[str, ...]:
    function = _eager_function(layer_type)
    parameters = inspect.signature(function).parameters.values() if function else ()
    return tuple(x.name for x in parameters if x.kind is not x.VAR_KEYWORD)[5:]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def eager_arguments(layer_type: type) -> tuple[str, ...]:
    """The keywords that can change the result of the layer's eager attention."""
    return _eager_arguments(layer_type)


@functools.cache
def _has_two_stacks(layer_type: type) -> bool:
    known: list[Any] = [x for source in _sources(layer_type) for x in source.values()]
    return any(
        getattr(x, "sub_configs", None) and getattr(x, "is_encoder_decoder", False)
        for x in known
        if isinstance(x, type)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_two_stacks(layer_type: type) -> bool:
    """Whether it is of an encoder-decoder whose halves have configurations of their own. Those do
    not say is_encoder_decoder."""
    return _has_two_stacks(layer_type)


@functools.cache
def check_each_new_model() -> None:
    """Transformers lets any model take a registered name, even one whose layers never look it up,
    and has no hook for a check. So this wraps the method that validates the name."""
    validate = transformers.PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(validate)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        name = validate(model, *args, **kwargs)
        if name == NAME:
            _check(model)
        return name

    transformers.PreTrainedModel.get_correct_attn_implementation = checked


def _check(model: Any) -> None:
    uses_interface = False
    own_layers, tabled_layers = [], []
    for source in _sources(type(model)):
        for name, value in source.items():
            if isinstance(value, transformers.AttentionInterface):
                uses_interface = True
            elif name.endswith("ATTENTION_CLASSES") and "eager" in value:
                # The layer's class is looked up by the implementation's name.
                tabled_layers.append(value.setdefault(NAME, value.get("sdpa", value["eager"])))
            elif _is_attention_layer(value) and value.__module__ == source["__name__"]:
                own_layers.append(value)
                _windows.call_once(value, NAME)
    layers = tabled_layers or ([] if uses_interface else own_layers)
    if layers:
        warn_once(
            f"Tilewise does not compute {', '.join(layer.__name__ for layer in layers)}: this "
            "model has attention code of its own, and runs that, where other models call "
            "Transformers' AttentionInterface"
        )


def _is_attention_layer(value: Any) -> bool:
    is_layer = isinstance(value, type) and issubclass(value, torch.nn.Module)
    return is_layer and "Attention" in value.__name__
