"""Searches have the derivatives of cdist over the whole range of each dtype."""

import math

import pytest
import torch

from support import oracle
from support.checks import FULL_TYPES, described
from support.neighbours import check_knn, check_nearest_both
from torch_cdist_safe import cdist, knn, nearest_both

EXPONENTS = (0.1, 0.5, 1.0, 1.5, 2.0, 3.0, 10.0, math.inf)

# Each gives the distances of the rows of x1 to a single row of x2.
TO_ONE_ROW = {
    "cdist": lambda x1, x2, p: cdist(x1, x2, p)[..., 0],
    "knn": lambda x1, x2, p: knn(x1, x2, 1, p).distances[..., 0],
    "nearest_both, 1": lambda x1, x2, p: nearest_both(x1, x2, p).distances1,
    "nearest_both, 2": lambda x1, x2, p: nearest_both(x2, x1, p).distances2,
}


@pytest.mark.parametrize("name", TO_ONE_ROW)
def test_subnormal_coordinate_beside_a_tiny_one(device, name):
    x1, x2 = torch.tensor([[1e-44, 1e-30]], device=device), torch.zeros(1, 2, device=device)
    for mode in (torch.func.jacrev, torch.func.jacfwd):
        slopes = mode(TO_ONE_ROW[name])(x1, x2, 0.1)[0]
        assert slopes[0, 0].item() == pytest.approx(5.75e12, rel=1e-3), mode.__name__
        oracle.assert_gradients((slopes, None), x1, x2, x1.new_ones(1, 1), 0.1)


def rows_of_every_size(device, dtype, width):
    """From subnormal to the largest that leave p=0.1 finite, with up to 2^60 between the coordinates of a row."""
    lowest, highest = (-148, 80) if dtype == torch.float32 else (-1073, 975)
    largest = torch.linspace(lowest + 40, highest, 120, dtype=torch.float64)[:, None]
    exponents = (largest - 60 * torch.rand(120, width, dtype=torch.float64)).clamp(min=lowest)
    exponents[:, :1] = largest
    return (torch.randn(120, width).sign() * exponents.exp2()).to(device, dtype)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("p", EXPONENTS)
@pytest.mark.parametrize("width", [2, 19])
def test_backward(device, dtype, p, width):
    x1 = rows_of_every_size(device, dtype, width)
    x2 = torch.cat((x1[::2] / 3, torch.zeros_like(x1[:1])))
    check_knn(x1, x2, 3, p)
    check_nearest_both(x1, x2, p)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("p", EXPONENTS)
@pytest.mark.parametrize("width", [2, 19])
def test_forward_mode(device, dtype, p, width):
    x1 = rows_of_every_size(device, dtype, width)
    x2 = torch.zeros_like(x1[:1])
    for name, function in TO_ONE_ROW.items():

        def along(direction, function=function):
            return torch.func.jvp(lambda x: function(x, x2, p), (x1,), (direction.expand_as(x1).clone(),))[1]

        slopes = torch.stack([along(axis) for axis in torch.eye(width, device=device, dtype=dtype)], -1)
        with described(name):
            oracle.assert_gradients((slopes, None), x1, x2, x1.new_ones(len(x1), 1), p)
