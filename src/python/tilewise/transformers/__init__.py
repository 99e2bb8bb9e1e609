"""Hugging Face Transformers 5: after `register()`, pass attn_implementation="tilewise".

Eager attention is the specification. A model gets the mask that eager attention would get, and a
layer's call gives what eager attention gives for that mask, goes elsewhere with one warning, or
raises. The modules, in the order that a forward pass meets them:

    _models     at construction, models with attention code of their own
    _tracing    what a mask function means, found by calling it with symbolic indices
    _visibility that meaning in linear memory, and the kernel's options that express it
    _mask       the tensor that carries it to the layers
    _packing    the flattening collator's boundaries, and the layers that they are for
    _windows    towers that pack windows into one sequence
    _layer      a layer's call
    _repeats    calls like an earlier one, which skip its decisions
    _handover   calls that Tilewise does not compute
"""

import transformers
from packaging.version import Version

__all__ = ["register"]

_OLDEST = "5.17"
if Version(transformers.__version__).release < Version(_OLDEST).release:
    raise ImportError(
        f"tilewise.transformers needs Transformers {_OLDEST} or later, and found "
        f"{transformers.__version__}. Run: pip install --upgrade transformers"
    )

from . import _layer, _mask, _models, _windows  # noqa: E402


def register() -> None:
    """Makes "tilewise" a name that any model's attn_implementation can take."""
    transformers.AttentionInterface.register(_models.NAME, _layer.attend)
    transformers.AttentionInterface.register(_windows.NAME, _layer.attend_windows)
    # Without a mask function of the same name, layers would never hear of padding.
    transformers.AttentionMaskInterface.register(_models.NAME, _mask.make_mask)
    _models.check_each_new_model()
