"""The two calls that are measured: forward, and forward plus backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from .workloads import Inputs

Cdist = Callable[[Tensor, Tensor], Tensor]


def forward(function: Cdist, inputs: Inputs) -> Callable[[], Tensor]:
    x1, x2, _ = inputs
    return lambda: function(x1, x2)


def both(function: Cdist, inputs: Inputs) -> Callable[[], tuple[Tensor, ...]]:
    """The call returns two gradients, or one if x2 is x1."""
    x1 = inputs.x1.detach().requires_grad_()
    x2 = x1 if inputs.x2 is inputs.x1 else inputs.x2.detach().requires_grad_()
    leaves = (x1,) if x2 is x1 else (x1, x2)
    return lambda: torch.autograd.grad(function(x1, x2), leaves, inputs.upstream)
