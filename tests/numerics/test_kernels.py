"""Every kernel is right for every metric and type, whole and cut into chunks."""

import math

import pytest
import torch

from support.checks import FULL_TYPES, MODES, NORMS, check, check_sample, points, switch_planner, tiny_limits
from support.regimes import FAMILIES, FEW_SMS, MINIATURES, REGIMES, regime_points


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("regime", REGIMES)
def test_every_metric(device, regime, dtype):
    x1, x2 = regime_points(regime, device, dtype)
    for p in NORMS:
        check(x1, x2, p)
    check(x1, x2, squared=True)


@pytest.mark.parametrize("regime", REGIMES)
def test_every_kernel_under_tiny_limits(device, regime):
    with tiny_limits():
        for dtype, p in ((torch.float32, 1), (torch.float32, 2), (torch.float64, 1.5)):
            check(*regime_points(regime, device, dtype), p)


@pytest.mark.parametrize(
    "shape",
    [(1, 4099, 4101, 129), (1, 12001, 12007, 3), (41, 515, 517, 65), (1, 33, 35, 300007), (1, 17, 200003, 67)],
    ids=str,
)
def test_jobs_of_many_launches(gpu, shape):
    b, m, n, d = shape
    with tiny_limits():
        for dtype, p in ((torch.float32, 2), (torch.float32, math.inf), (torch.float32, 3), (torch.float64, 2)):
            check_sample(*points(gpu, m, n, d, dtype, (b,)), p)


@pytest.mark.parametrize("regime", FAMILIES)
def test_one_gradient_alone(device, regime):
    x1, x2 = regime_points(regime, device)
    for p in (1, 2, 3):
        check(x1, x2, p, needs=(True, False))
        check(x1, x2, p, needs=(False, True))


@pytest.mark.parametrize("mode", MODES)
def test_every_compute_mode(device, mode):
    for shape in ((5, 7, 3), (67, 71, 130)):
        for p in (1, 2):
            check(*points(device, *shape), p, compute_mode=mode)


@pytest.fixture
def miniature(device):
    switch_planner(num_sms=FEW_SMS)
    return lambda name, dtype=torch.float32: regime_points(name, device, dtype, MINIATURES)


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "p"), [(torch.float32, 1), (torch.float64, 3)], ids=str)
@pytest.mark.parametrize("name", MINIATURES)
def test_sample_of_every_kernel(miniature, name, dtype, p):
    x1, x2 = miniature(name, dtype)
    check_sample(x1, x2, p, oracle_device="cpu")
    check_sample(x1, x2, 2, oracle_device="cpu")


@pytest.mark.sanitize
@pytest.mark.parametrize("name", [*FAMILIES, "large-tiles"])
def test_sample_of_the_rare_paths(miniature, name):
    x1, x2 = miniature(name)
    check_sample(x1 * 1e-25, x2 * 1e-25, 2, oracle_device="cpu")
    with tiny_limits():
        check_sample(x1.half(), x2.half(), math.inf, oracle_device="cpu")
