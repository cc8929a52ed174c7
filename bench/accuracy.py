"""Errors against the float64 oracle of the tests, on a sample of rows."""

import math
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import searches
from .workloads import Inputs, Workload

# By path, since an installed package may have taken the name "tests".
_ORACLE = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "support" / "oracle.py"))
_SAMPLED_ROWS = 6
_SAMPLED_PAIRS = {"cpu": 2**24, "cuda": 2**28}
_TOLERANCE = 1e-5


def _sample(x: Tensor, count: int = _SAMPLED_ROWS) -> Tensor:
    rows = x.shape[-2]
    return torch.linspace(0, rows - 1, min(rows, count), dtype=torch.float64, device=x.device).round().long()


class Reference:
    def __init__(self, inputs: Inputs, p: float) -> None:
        x1, x2, grad_output = inputs
        self._rows = _sample(x1)
        self._distances = _ORACLE["distances"](x1[..., self._rows, :], x2, p)
        self._gradients = []
        for own, other, weights in ((x1, x2, grad_output), (x2, x1, grad_output.mT)):
            rows = _sample(own)
            value, size = _ORACLE["gradients"](own[..., rows, :], other, weights[..., rows, :], p)[0]
            self._gradients.append((rows, value, size))
        if x2 is x1:
            (rows, value1, size1), (_, value2, size2) = self._gradients
            self._gradients = [(rows, value1 + value2, size1 + size2)]

    def value_error(self, distances: Tensor) -> float:
        """The worst relative error. Where the answer is 0, the error is taken relative to the mean distance."""
        expected = self._distances
        scale = torch.where(expected == 0, expected.mean(), expected)
        return float(((distances[..., self._rows, :] - expected).abs() / scale).max())

    def gradient_error(self, gradients: tuple[Tensor, ...]) -> float:
        """The worst error relative to the summed lengths of its row's terms."""
        errors = [
            ((gradient[..., rows, :] - value).abs() / size.clamp(min=1e-300)).max()
            for gradient, (rows, value, size) in zip(gradients, self._gradients, strict=True)
        ]
        return float(torch.stack(errors).max())


class SearchReference:
    """For Euclidean rows of normal random points, on which a float64 matrix product is accurate enough to judge."""

    def __init__(self, inputs: Inputs, workload: Workload) -> None:
        assert workload.search and workload.p == 2 and workload.data == "normal" and inputs.x2 is not inputs.x1
        self._inputs, self._k, self._ours = inputs, workload.search.k, searches.ours(workload)
        self._directions = [(0, 1), (1, 0)] if workload.search.both_ways else [(0, 1)]
        self._samples = []
        for own, other in self._directions:
            x, y = inputs[own], inputs[other]
            rows = _sample(x, max(1, _SAMPLED_PAIRS[x.device.type] // math.prod(y.shape[:-1])))
            matrix = torch.cdist(x[..., rows, :].double(), y.double(), compute_mode="use_mm_for_euclid_dist")
            farthest = matrix.topk(self._k, largest=False).values[..., -1:]
            self._samples.append((rows, matrix <= farthest * (1 + _TOLERANCE)))

    def _as_lists(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(*self._inputs.x1.shape[:-2], -1, self._k)

    def value_error(self, found: Sequence[Any]) -> float:
        """The share of neighbours that are farther than the true k-th nearest row by more than the tolerance."""
        verdicts = [
            are_near.gather(-1, self._as_lists(indices)[..., rows, :].long()).flatten()
            for indices, (rows, are_near) in zip(found[1::2], self._samples, strict=True)
        ]
        return float((~torch.cat(verdicts)).double().mean())

    def gradient_error(self, gradients: tuple[Tensor, ...]) -> float:
        """As Reference's, over all rows, with the neighbours that we chose."""
        *points, grad_output = self._inputs
        errors = [gradient.to(torch.float64, copy=True) for gradient in gradients]
        sizes = [torch.zeros_like(error[..., :1]) for error in errors]
        found = self._ours(*points)[1::2]
        for (own, other), indices, weights in zip(self._directions, found, grad_output, strict=True):
            for slot in range(self._k):
                chosen, weight = (self._as_lists(tensor)[..., slot, None] for tensor in (indices, weights.double()))
                places = chosen.expand_as(points[own])
                differences = points[own].double() - points[other].gather(-2, places)
                terms = weight * torch.nn.functional.normalize(differences, dim=-1)
                errors[own] -= terms
                sizes[own] += weight.abs()
                errors[other].scatter_add_(-2, places, terms)
                sizes[other].scatter_add_(-2, chosen, weight.abs())
        shares = (error.abs_().div_(size.clamp(min=1e-300)).max() for error, size in zip(errors, sizes, strict=True))
        return float(torch.stack(list(shares)).max())
