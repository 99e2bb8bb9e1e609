"""Finds out whether a mask_mod still means what it meant, without evaluating it for every pair.

A mask_mod cannot branch on its indices. So running it for one pair shows the whole program: its
operators, its Python numbers, and the tensors that it has captured. Those tensors are compared by
their contents, since a graph replay or a write through `.data` leaves their versions as they were.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_CONSTANTS = numbers.Number, str, type(None), type(...), torch.dtype, torch.device, torch.layout


class Program(torch.overrides.TorchFunctionMode):
    """What a mask_mod does now. Two that differ in `steps` may differ in meaning."""

    def __init__(self, mask_mod: Callable[..., Tensor], device: torch.device) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.captured: list[Tensor] = []
        indices = torch.zeros(4, dtype=torch.int64, device=device).unbind()
        self._tensors = list(indices)  # Kept alive, so that no id is used twice.
        self._numbers = {id(x): n for n, x in enumerate(indices)}
        with self:
            result = mask_mod(*indices)
        self.steps.append(self._describe(result))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.steps.append(
            (function, self._describe(args), kwargs and self._describe([*kwargs.items()]))
        )
        if function is Tensor.__getitem__:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(x, Tensor) and x.dtype != torch.bool for x in index):
                # Indexing by a tensor of no axes would wait for the device.
                function, args = torch.ops.aten.index.Tensor, (args[0], index)
        result = function(*args, **(kwargs or {}))
        for x in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(x, Tensor) and id(x) not in self._numbers:
                self._number(x)
        return result

    def _number(self, x: Tensor) -> None:
        self._numbers[id(x)] = len(self._tensors)
        self._tensors.append(x)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self._numbers:
                return self._numbers[id(value)]
            self._number(value)
            self.captured.append(value)
            return value.shape, value.dtype, value.device
        if isinstance(value, (tuple, list)):
            return [self._describe(x) for x in value]
        if isinstance(value, slice):
            return slice, self._describe((value.start, value.stop, value.step))
        # Anything else might have been changed in place, so it is equal to nothing.
        return (type(value), value) if isinstance(value, _CONSTANTS) else object()


def start_comparing(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> Callable[[], bool]:
    """Enqueues the comparison, and returns a function that says whether all were equal. That waits
    for the comparison alone, so a GPU stays busy with whatever was enqueued in between."""
    answers = [(x == copy).all() for x, copy in zip(tensors, copies, strict=True)]
    streams = [torch.cuda.current_stream(x.device) for x in answers if x.is_cuda]
    answers = [x.to("cpu", non_blocking=True) for x in answers]
    arrivals = [stream.record_event() for stream in set(streams)]

    def all_were_equal() -> bool:
        for event in arrivals:
            event.synchronize()
        return all(answers)

    return all_were_equal
