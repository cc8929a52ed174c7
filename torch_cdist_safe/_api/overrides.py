"""`__torch_function__` for the functions that stand in for torch's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.fx
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

Function = Callable[..., Any]
_TRACERS = (torch.fx.Proxy,)  # they would record torch's function, and not call it


def _types_with_own_rules(args: Sequence[Any]) -> list[Any]:
    """In the order in which torch asks them: subclasses first, and otherwise from the left."""
    types: list[Any] = []
    for kind in map(type, filter(has_torch_function_unary, args)):
        if kind not in types:
            types.insert(next((place for place, t in enumerate(types) if issubclass(kind, t)), len(types)), kind)
    default = vars(Tensor)["__torch_function__"].__func__
    return types if any(getattr(kind.__torch_function__, "__func__", None) is not default for kind in types) else []


def _ask(function: Function, types: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for kind in types:
        owner = next(arg for arg in args if type(arg) is kind)
        if (result := owner.__torch_function__(function, tuple(types), tuple(args), kwargs)) is not NotImplemented:
            return result
    return NotImplemented


class _Redirect(TorchFunctionMode):
    """Catches the call of torch's function that a rule makes when it leaves the work to torch."""

    def __init__(self, theirs: Function, ours: Function, types: Sequence[Any]) -> None:
        super().__init__()
        self._theirs, self._ours, self._types = theirs, ours, types

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not self._theirs:
            return function(*args, **kwargs or {})
        # The type may have a rule for our function instead.
        left = [kind for kind in self._types if any(type(arg) is kind for arg in args)]
        result = _ask(self._ours, left, args, kwargs or {})
        return self._ours(*args, **kwargs or {}) if result is NotImplemented else result


def call_with_overrides(
    ours: Function, theirs: Function | None, tensors: tuple[Any, ...], options: dict[str, Any], **extra: Any
) -> Any:
    """Lets modes, tracers and tensor subclasses handle `ours(*tensors, *options.values(), **extra)`.

    A subclass is first offered the same call of `theirs`, so that a rule which it has for torch's function runs.
    """
    has_mode = has_torch_function_unary(None)
    types = [] if has_mode or theirs is None else _types_with_own_rules(tensors)
    if theirs is not None and types and not any(issubclass(kind, _TRACERS) for kind in types):
        with _Redirect(theirs, ours, types):
            if (result := _ask(theirs, types, tensors, options)) is not NotImplemented:
                return result
    return handle_torch_function(ours, tensors, *tensors, *options.values(), **extra)
