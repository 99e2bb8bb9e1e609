"""Fixed lists of passes, for what a random problem would not show beside its neighbours."""

from ..models import Model
from .problems import Pass

_MODELS = [Model("16 heads", 16, 16, size, size) for size in (64, 128)]
_EQUAL, _PADDED = (4096,) * 4, (4096, 3584, 3072, 2560)

OPTIONS = [
    Pass(
        model,
        _PADDED if option == "key mask" else _EQUAL,
        False,
        backward,
        frozenset([option] if option else []),
    )
    for backward in (False, True)
    for model in _MODELS
    for option in ("", "key mask", "bias", "softcap", "alibi", "dropout")
]

SPREADS = [
    Pass(model, _EQUAL, causal, False, spread=spread)
    for model in _MODELS
    for causal in (False, True)
    for spread in (1.0, 5.0, 10.0)
]
