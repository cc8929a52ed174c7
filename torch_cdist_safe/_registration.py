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

    def eager_forward(ctx: Any, *args: Any) -> Any:
        result = compute(*args)
        rules.setup_context(ctx, args, result)
        return result

    # The same rules in the older form, whose apply() is much cheaper. Its name shows in grad_fn.
    members = {"forward": eager_forward, "backward": rules.backward, "jvp": rules.jvp}
    eager: Any = type(
        name.title().replace("_", ""), (torch.autograd.Function,), {k: staticmethod(v) for k, v in members.items()}
    )

    def with_autograd(*args: Any) -> Any:
        if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return eager.apply(*completed(args))
        return compute(*args)

    library.impl(name, lambda *args: kernel(*completed(args)), "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *args: fake(*completed(args)), lib=library)
    library.impl(name, with_autograd, "Autograd")
    library.impl(name, lambda *args: Transformable.apply(*completed(args)), "FuncTorchDynamicLayerFrontMode")
    return op
