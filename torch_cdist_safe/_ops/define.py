"""Defines ops that are differentiable in every mode and opaque to the compiler.

`torch.library.register_autograd` gives silently wrong forward-mode derivatives, and a bare `autograd.Function` breaks
compile and export. What works needs a few of torch's private names, and they are all in this file.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

from .. import _checks

NAMESPACE = "torch_cdist_safe"
Op = Callable[..., Any]
Saved = tuple[Any, ...]  # tensors, and None

_library = torch.library.Library(NAMESPACE, "DEF")
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"
_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_below_autograd = torch._C._AutoDispatchBelowAutograd
_any_requires_grad = torch._C._any_requires_grad
_is_grad_enabled = torch.is_grad_enabled


def is_making_graph() -> bool:
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def is_exporting_onnx() -> bool:
    # Either exporter traces, and that is far cheaper to ask.
    return is_making_graph() and torch.onnx.is_in_onnx_export()


def constant_in_graphs(function: Any) -> Any:
    """torch.compiler.assume_constant_result, less the second that it takes to import the compiler."""
    function._dynamo_marked_constant = True
    return function


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_plain_eager() -> bool:
    """Whether tensors are just what they seem, so that one may be kept for later or a function run again."""
    if is_making_graph() or is_in_dual_level() or torch._C._are_functorch_transforms_active():
        return False
    return not any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def is_constant(*tensors: torch.Tensor) -> bool:
    """Whether no derivative can reach these, so that any other tensors of the same values may stand for them."""
    return is_plain_eager() and not (_is_grad_enabled() and _any_requires_grad(*tensors))


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def allow_in_saved_programs(named_tuple: type) -> None:
    """torch.export.save refuses a program that returns a named tuple which it does not know by name."""
    _pytree._register_namedtuple(named_tuple, serialized_type_name=f"{NAMESPACE}.{named_tuple.__name__}")


def _declare(schema: str) -> tuple[str, Any]:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return name, getattr(getattr(torch.ops, NAMESPACE), name).default


def _without_autocast(device_type: str, rule: Op, *args: Any) -> Any:
    # torch.autocast(enabled=False) does the same, but takes as long as a small call.
    torch.set_autocast_enabled(device_type, False)
    try:
        return rule(*args)
    finally:
        torch.set_autocast_enabled(device_type, True)


def _register_above_autograd(name: str, under_transforms: Op, under_autocast: Op | None) -> None:
    """torch.func reaches an op before autocast does, so its kernel must apply the autocast rule itself."""
    if under_autocast is None:
        _library.impl(name, under_transforms, _TRANSFORM_KEY)
        return

    def transformed(*args: Any) -> Any:
        device_type = args[0].device.type
        if device_type in _AUTOCAST_KEYS and torch.is_autocast_enabled(device_type):
            return _without_autocast(device_type, under_autocast, *args)
        return under_transforms(*args)

    _library.impl(name, transformed, _TRANSFORM_KEY)
    for device_type, key in _AUTOCAST_KEYS.items():
        _library.impl(name, functools.partial(_without_autocast, device_type, under_autocast), key)


def define(rules: Any) -> Op:
    """Registers the op that a class describes. Its static methods take all arguments in the order of `schema`.

    - `kernel(*args)` computes on real tensors. An op without one has a kernel in csrc/bindings/ops.cpp.
    - `fake(*args)` checks the arguments and gives the shapes of the results.
    - `save(ctx, args, output)` returns the tensors to save, and `backward` is that of an autograd.Function.
    - `jvp(ctx, saved, tangents)` gets the saved tensors without their own tangents.
    - `vmap(op, size, dims, *args)` returns the output and its mapped dimensions.
    - `autocast(op, *args)`, if there is one, takes the place of the op under autocast, which is off inside it.
    """
    name, op = _declare(rules.schema)
    dispatch = op._op  # what calling the op calls
    defaults = tuple(argument.default_value for argument in torch._C.parse_schema(rules.schema).arguments)

    def completed(args: tuple[Any, ...]) -> tuple[Any, ...]:
        # The dispatcher drops trailing arguments that equal their defaults.
        return args + defaults[len(args) :]

    def compute(*args: Any) -> Any:
        with _below_autograd():
            return op(*args)

    def save_for_both_modes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = rules.save(ctx, inputs, output)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    def nestable_jvp(ctx: Any, *tangents: Any) -> Any:
        # torch turns forward mode off in here, which would silently drop the tangents of an enclosing jvp.
        saved = tuple(None if x is None else forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors)
        with forward_ad._set_fwd_grad_enabled(True):
            return rules.jvp(ctx, saved, tangents)

    def mapped(info: Any, dims: Any, *args: Any) -> Any:
        return rules.vmap(op, info.batch_size, dims, *args)

    class Transformable(torch.autograd.Function):
        """The form that torch.func needs."""

        forward = staticmethod(compute)
        setup_context = staticmethod(save_for_both_modes)
        backward = staticmethod(rules.backward)
        jvp = staticmethod(nestable_jvp)
        vmap = staticmethod(mapped)

    def eager_forward(ctx: Any, *args: Any) -> Any:
        with _below_autograd():
            output = dispatch(*args)
        if forward_ad._current_level >= 0:
            save_for_both_modes(ctx, args, output)
        else:
            ctx.save_for_backward(*rules.save(ctx, args, output))
        return output

    # The same rules in the older form, which is much cheaper to apply. The class's name shows in grad_fn.
    members = {"forward": eager_forward, "backward": rules.backward, "jvp": nestable_jvp}
    eager: Any = type(rules.__name__, (torch.autograd.Function,), {k: staticmethod(v) for k, v in members.items()})
    base: Any = super(torch.autograd.Function, eager)
    apply = base.apply

    def with_autograd(*args: Any) -> Any:
        if (_is_grad_enabled() and _any_requires_grad(*args)) or forward_ad._current_level >= 0:
            return apply(*args, *defaults[len(args) :])
        with _below_autograd():
            return dispatch(*args)

    def on_other_backends(*args: Any) -> Any:
        _checks.check_dense(args)
        raise RuntimeError(f"{NAMESPACE}::{name} has kernels for CPU and CUDA tensors, but not for {args[0].device}")

    if hasattr(rules, "kernel"):
        for key in ("CPU", "CUDA"):
            _library.impl(name, rules.kernel, key)
    for key in ("CompositeExplicitAutograd", "NestedTensorCPU", "NestedTensorCUDA"):
        _library.impl(name, on_other_backends, key)
    torch.library.register_fake(op, lambda *args: rules.fake(*completed(args)), lib=_library)
    _library.impl(name, with_autograd, "Autograd")
    autocast = (lambda *args: rules.autocast(op, *completed(args))) if hasattr(rules, "autocast") else None
    _register_above_autograd(name, lambda *args: Transformable.apply(*completed(args)), autocast)
    return op
