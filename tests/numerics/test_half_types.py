"""float16 and bfloat16 are computed in float32."""

import math

import pytest
import torch

from support.checks import GIB, HALF_TYPES, NORMS, check, check_sample, points, require_gpu_memory, tiny_limits
from support.regimes import FAMILIES, regime_points

pytestmark = pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)


@pytest.mark.parametrize("regime", FAMILIES)
def test_every_metric(device, regime, dtype):
    x1, x2 = regime_points(regime, device, dtype)
    for p in NORMS:
        check(x1, x2, p)
    check(x1, x2, squared=True)


def test_offset_data_and_large_exponents(device, dtype):
    x1, x2 = points(device, 33, 35, 40, dtype)
    for p in (2, 10, 100, math.inf):
        check(x1 + 30, x2 + 30, p)


def test_distances_outside_float16_still_have_gradients(device, dtype):
    x1, x2 = points(device, 33, 35, 40, dtype)
    for scale in (1e4, 1e-6):
        for p in (2, 3, math.inf):
            check(x1 * scale, x2 * scale, p)


@pytest.mark.parametrize(
    ("shape1", "shape2"),
    [
        ((400, 3), (401, 3)),
        ((400, 50), (401, 50)),
        ((2, 1, 300, 70), (3, 200, 70)),
        ((5, 2), (40001, 2)),
        ((3, 1, 150, 2), (4, 110, 2)),
        ((9001, 4, 2), (9001, 5, 2)),
        ((4, 2), (9001, 5, 2)),
    ],
    ids=str,
)
def test_distances_recomputed_in_blocks(device, dtype, shape1, shape2):
    x1, x2 = (torch.randn(shape, device=device, dtype=dtype) for shape in (shape1, shape2))
    with tiny_limits():
        for p in (2, 3, math.inf):
            check(x1, x2, p)
        check(x1, x2, 3, needs=(False, True))


@pytest.mark.huge
def test_rows_longer_than_a_block(gpu, dtype):
    require_gpu_memory(12 * GIB)
    with tiny_limits():
        check_sample(*points(gpu, 37, 3601, 33001, dtype), math.inf, needs=(True, False))
