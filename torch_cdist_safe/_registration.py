"""Defines ops that are differentiable in every mode and opaque to the compiler.

`torch.library.register_autograd` gives silently wrong forward-mode derivatives, and a bare `autograd.Function` breaks
compile and export. What works needs a few of torch's internals, and they are all in this file.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

NAMESPACE = "torch_cdist_safe"
library = torch.library.Library(NAMESPACE, "DEF")

_verdicts: dict[int, bool] = {}


def _only_the_kernel_is_left(keys: Any) -> bool:
    """Whether no mode, subclass or transform waits between autograd and a CPU or CUDA kernel."""
    bits = keys.raw_repr()
    if bits not in _verdicts:
        following = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId()
        _verdicts[bits] = following in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
    return _verdicts[bits]


def define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any], rules: Any) -> Any:
    """Registers the op and returns it. `rules` has setup_context, backward, jvp and vmap, as an autograd.Function."""
    library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(getattr(torch.ops, NAMESPACE), name).default
    defaults = tuple(argument.default_value for argument in op._schema.arguments)

    def completed(args: tuple[Any, ...]) -> tuple[Any, ...]:
        # The dispatcher drops trailing arguments that equal their defaults.
        return args + defaults[len(args) :]

    def compute(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    class Transformable(torch.autograd.Function):
        """The form that torch.func needs."""

        forward = staticmethod(compute)
        setup_context = staticmethod(rules.setup_context)
        backward = staticmethod(rules.backward)
        jvp = staticmethod(rules.jvp)
        vmap = staticmethod(rules.vmap)

    def below_autograd(keys: Any, args: tuple[Any, ...]) -> Any:
        # Dispatching again only to arrive at the kernel would cost as much as a small call's own work.
        return kernel(*args) if _only_the_kernel_is_left(keys) else compute(*args)

    def eager_forward(ctx: Any, *args_and_keys: Any) -> Any:
        args = args_and_keys[:-1]
        result = below_autograd(args_and_keys[-1], args)
        rules.setup_context(ctx, args, result)
        return result

    # The same rules in the older form, which is much cheaper to apply. The class's name shows in grad_fn.
    members = {
        "forward": staticmethod(eager_forward),
        "backward": staticmethod(lambda ctx, *upstream: (*rules.backward(ctx, *upstream), None)),
        "jvp": staticmethod(lambda ctx, *tangents: rules.jvp(ctx, *tangents[:-1])),
    }
    eager: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), members)
    apply_eagerly = super(torch.autograd.Function, eager).apply  # type: ignore[attr-defined]

    def with_autograd(keys: Any, *given: Any) -> Any:
        args = completed(given)
        if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return apply_eagerly(*args, keys)
        return below_autograd(keys, args)

    library.impl(name, lambda *args: kernel(*completed(args)), "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *args: fake(*completed(args)), lib=library)
    library.impl(name, with_autograd, "Autograd", with_keyset=True)
    library.impl(name, lambda *args: Transformable.apply(*completed(args)), "FuncTorchDynamicLayerFrontMode")
    return op
