"""Defines ops that are differentiable in every mode and opaque to the compiler.

`torch.library.register_autograd` gives silently wrong forward-mode derivatives, and a bare `autograd.Function` breaks
compile and export. What works needs a few of torch's internals, and they are all in this file.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

from . import _checks
from ._replay import Replayed

NAMESPACE = "torch_cdist_safe"
library = torch.library.Library(NAMESPACE, "DEF")
OPS = types.SimpleNamespace()  # what `define` returned, by name, for the rules that it is given

Saved = tuple[Any, ...]  # tensors, and None

_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch.DispatchKey.AutocastCPU).add(torch.DispatchKey.AutocastCUDA)
_AUTOGRAD = torch.DispatchKey.AutogradFunctionality
_verdicts: dict[int, bool] = {}

any_autocast_is_on = torch._C._is_any_autocast_enabled


def is_watched() -> bool:
    """Whether a compiler, tracer, mode, transform or profiler must see each op."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def needs_derivatives(*args: Any) -> bool:
    return forward_ad._current_level >= 0 or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args))


def _only_the_kernel_is_left(keys: Any) -> bool:
    """Whether no mode, subclass or transform waits between autograd and a CPU or CUDA kernel."""
    bits = keys.raw_repr()
    if bits not in _verdicts:
        following = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId()
        _verdicts[bits] = following in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
    return _verdicts[bits]


def is_exporting_onnx() -> bool:
    # Either exporter traces, and that is far cheaper to ask.
    return (torch.compiler.is_compiling() or torch._C._is_tracing()) and torch.onnx.is_in_onnx_export()


def may_be_one_view(x1: Tensor, x2: Tensor) -> bool:
    """False only if the two are known to differ in data, sizes or strides. Traced or wrapped tensors do not tell."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return True
    return type(x1) is not Tensor or type(x2) is not Tensor or x1.device != x2.device or x1.is_set_to(x2)


def under_autocast(name: str, rule: Callable[..., Any]) -> None:
    """Makes autocast call `rule` in place of this op. Inside the rule, autocast is off."""

    def without_autocast(*args: Any) -> Any:
        # torch.autocast(enabled=False) does the same, but takes as long as a small call.
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            return rule(*args)

    for key in ("AutocastCPU", "AutocastCUDA"):
        library.impl(name, without_autocast, key)


def allow_in_saved_programs(named_tuple: type) -> None:
    """torch.export.save refuses a program that returns a named tuple which it does not know by name."""
    _pytree._register_namedtuple(named_tuple, serialized_type_name=f"{NAMESPACE}.{named_tuple.__name__}")


def define(
    name: str,
    signature: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    rules: Any,
    vmap: Callable[..., Any],
) -> Callable[..., Any]:
    """Registers the op, and returns a way to call it that wants all arguments, in the schema's types, and no autocast.

    `rules` has three functions: `save(ctx, inputs, output)` returns the tensors to save, `backward` is that of an
    autograd.Function, and `jvp(ctx, saved, tangents)` gets those tensors without their own tangents.
    `vmap(op, size, dims, *inputs)` returns the output and its mapped dimensions.
    """
    library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(getattr(torch.ops, NAMESPACE), name).default
    defaults = tuple(argument.default_value for argument in op._schema.arguments)

    def completed(args: tuple[Any, ...]) -> tuple[Any, ...]:
        # The dispatcher drops trailing arguments that equal their defaults.
        return args + defaults[len(args) :]

    def compute(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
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
        return vmap(op, info.batch_size, dims, *args)

    class Transformable(torch.autograd.Function):
        """The form that torch.func needs."""

        forward = staticmethod(compute)
        setup_context = staticmethod(save_for_both_modes)
        backward = staticmethod(rules.backward)
        jvp = staticmethod(nestable_jvp)
        vmap = staticmethod(mapped)

    def eager_forward(ctx: Any, *args_and_function: Any) -> Any:
        args = args_and_function[:-1]
        result = args_and_function[-1](*args)
        if forward_ad._current_level >= 0:
            save_for_both_modes(ctx, args, result)
        else:
            ctx.save_for_backward(*rules.save(ctx, args, result))
        return result

    # The same rules in the older form, which is much cheaper to apply. The class's name shows in grad_fn.
    members = {
        "forward": staticmethod(eager_forward),
        "backward": staticmethod(lambda ctx, *upstream: (*rules.backward(ctx, *upstream), None)),
        "jvp": staticmethod(lambda ctx, *tangents: nestable_jvp(ctx, *tangents[:-1])),
    }
    eager: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), members)
    base: Any = super(torch.autograd.Function, eager)
    apply_eagerly = base.apply

    def with_autograd(keys: Any, *given: Any) -> Any:
        args, function = completed(given), kernel if _only_the_kernel_is_left(keys) else compute
        return apply_eagerly(*args, function) if needs_derivatives(*args) else function(*args)

    def on_any_backend(*args: Any) -> Any:
        _checks.check_dense(args)
        return kernel(*completed(args))

    library.impl(name, on_any_backend, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *args: fake(*completed(args)), lib=library)
    library.impl(name, with_autograd, "Autograd", with_keyset=True)
    library.impl(name, lambda *args: Transformable.apply(*completed(args)), "FuncTorchDynamicLayerFrontMode")
    if not isinstance(kernel, Replayed):
        setattr(OPS, name, op)
        return op

    def call(*args: Any) -> Any:
        # With nothing unusual about, the dispatcher would only pass the call on, and take as long as a small one.
        function = None if is_watched() else kernel.ready_for(args)
        if function is None:
            return op(*args)
        if needs_derivatives(*args) and not torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
            return apply_eagerly(*args, function)
        return function(*args)

    setattr(OPS, name, call)
    return call
