"""Errors against the float64 oracle of the tests, on a sample of rows."""

import runpy
from pathlib import Path

import torch
from torch import Tensor

from .workloads import Inputs

# By path, since an installed package may have taken the name "tests".
_ORACLE = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "oracle.py"))
_SAMPLED_ROWS = 6


def _sample(x: Tensor) -> Tensor:
    rows = x.shape[-2]
    return torch.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS), device=x.device).round().long()


class Reference:
    def __init__(self, inputs: Inputs, p: float) -> None:
        x1, x2, upstream = inputs
        self._rows = _sample(x1)
        self._distances = _ORACLE["distances"](x1[..., self._rows, :], x2, p)
        self._gradients = []
        for own, other, weights in ((x1, x2, upstream), (x2, x1, upstream.mT)):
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
