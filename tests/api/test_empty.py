"""A point cloud may become empty in the middle of training."""

import itertools

import pytest
import torch

from support.checks import FULL_TYPES, HALF_TYPES, NORMS, both_passes, check, described, points
from torch_cdist_safe import cdist


def assert_all_zero(x1, x2, p, shape):
    with described(f"x1 {tuple(x1.shape)}, x2 {tuple(x2.shape)}, p={p}"):
        result, _, gradients = both_passes(x1, x2, p)
        assert torch.equal(result, x1.new_zeros(shape))
        assert torch.equal(gradients[0], torch.zeros_like(x1))
        assert torch.equal(gradients[1], torch.zeros_like(x2))


@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES, ids=str)
def test_every_empty_dimension(device, dtype):
    for b, m, n, d in itertools.product((0, 2), (0, 33), (0, 5), (0, 3, 40)):
        if 0 in (b, m, n, d):
            for p in NORMS:
                assert_all_zero(*points(device, m, n, d, dtype, (b,)), p, (b, m, n))


@pytest.mark.sanitize
def test_input_broadcast_over_an_empty_batch_gets_zeros(device):
    full, empty = torch.randn(1, 4, 3, device=device), torch.randn(2, 0, 5, 3, device=device)
    for p in NORMS:
        assert_all_zero(full, empty, p, (2, 0, 4, 5))
        assert_all_zero(empty, full[0], p, (2, 0, 5, 4))


def test_no_features_and_many_rows(device):
    assert_all_zero(*points(device, 1031, 1029, 0), 2, (1031, 1029))


def test_empty_result_of_huge_sizes(device):
    x1, x2 = torch.empty(2**40, 0, 3, device=device), torch.randn(5, 3, device=device)
    assert_all_zero(x1, x2, 2, (2**40, 0, 5))


def test_training_goes_on_after_an_empty_step(device):
    cloud, targets = (x.requires_grad_() for x in points(device, 50, 20, 3))
    cdist(cloud[cloud[:, 0] > 100], targets).sum().backward()
    assert torch.equal(cloud.grad, torch.zeros_like(cloud))
    assert torch.equal(targets.grad, torch.zeros_like(targets))
    check(cloud, targets)
