"""The two calls that are measured: forward, and forward plus backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .workloads import Inputs

Cdist = Callable[[Tensor, Tensor], Tensor]
Finder = Callable[[Tensor, Tensor], Sequence[Any]]  # returns distances and indices, for each direction in turn


def forward(function: Cdist | Finder, inputs: Inputs) -> Callable[[], Any]:
    x1, x2, _ = inputs
    return lambda: function(x1, x2)


def both(function: Cdist | Finder, inputs: Inputs) -> Callable[[], tuple[Tensor, ...]]:
    """The call returns two gradients, or one if x2 is x1."""
    x1 = inputs.x1.detach().requires_grad_()
    x2 = x1 if inputs.x2 is inputs.x1 else inputs.x2.detach().requires_grad_()
    leaves = (x1,) if x2 is x1 else (x1, x2)

    def call() -> tuple[Tensor, ...]:
        result = function(x1, x2)
        if isinstance(result, Tensor):
            return torch.autograd.grad(result, leaves, inputs.grad_output)
        return torch.autograd.grad(result[::2], leaves, inputs.grad_output.unbind())

    return call
