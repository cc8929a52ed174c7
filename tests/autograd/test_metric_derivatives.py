"""The named metrics have derivatives of every order."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from support.checks import HALF_TYPES, points
from support.devices import cpu_without_kernels
from support.retrieval import reference
from torch_cdist_safe import cdist, cdist_chunks, knn, nearest_both, pdist, radius

CALLS = {
    "cdist": lambda a, b, metric: cdist(a, b, metric=metric),
    "cdist with itself": lambda a, b, metric: cdist(a, a, metric=metric) + b.sum(),
    "pdist": lambda a, b, metric: pdist(torch.cat((a[0], b)), metric=metric),
    "knn": lambda a, b, metric: knn(a, b, 3, metric=metric).distances,
    "nearest_both": lambda a, b, metric: nearest_both(a, b, metric=metric)[::2],
    "radius": lambda a, b, metric: radius(a[1], b, 4.0 if metric == "sqeuclidean" else 1.1, metric=metric).distances,
}
CASES = [(name, metric) for name in CALLS for metric in ("cosine", "correlation", "sqeuclidean")]
CASES += [("knn", "inner_product"), ("cdist", "hamming"), ("knn", "hamming")]


def leaves(device, dtype=torch.float64):
    return tuple(torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in ((2, 3, 4), (5, 4)))


@pytest.mark.parametrize(("name", "metric"), CASES)
def test_gradcheck(device, name, metric):
    def function(a, b):
        return CALLS[name](a, b, metric)

    assert gradcheck(function, leaves(device), check_forward_ad=True, check_batched_grad=False, fast_mode=True)
    assert gradgradcheck(function, leaves(device), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(("name", "metric"), CASES)
def test_torchs_ops_give_the_same_gradients(name, metric):
    inputs = leaves("cpu")

    def gradients():
        results = CALLS[name](*inputs, metric)
        return torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)

    with cpu_without_kernels():
        found = gradients()
    torch.testing.assert_close(found, gradients())


@pytest.mark.parametrize("metric", ["cosine", "correlation", "inner_product"])
@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES])
def test_gradients_against_the_formula(device, metric, dtype):
    x1, x2 = (x.requires_grad_() for x in points(device, 20, 30, 50, dtype))
    values, indices = knn(x1, x2, 4, metric=metric)
    weights, wide = torch.rand_like(values), [x.detach().double().requires_grad_() for x in (x1, x2)]
    expected = torch.autograd.grad(reference(*wide, metric)[0].gather(1, indices), wide, weights.double())
    results = [values] if metric == "inner_product" else [values, cdist(x1, x2, metric=metric).gather(1, indices)]
    for result in results:
        for found, true in zip(torch.autograd.grad(result, (x1, x2), weights), expected, strict=True):
            assert found.dtype == dtype
            assert ((found - true).norm(dim=1) <= max(1e-5, 2 * torch.finfo(dtype).eps) * true.norm(dim=1)).all()


@pytest.mark.parametrize("name", ["cdist", "pdist", "knn", "nearest_both", "radius"])
def test_a_zero_row_has_a_zero_gradient(device, name):
    x1, x2 = leaves(device, torch.float32)
    with torch.no_grad():
        x1[:, 1], x2[:] = 0, 0
    results = CALLS[name](x1, x2[:3], "cosine")
    grad1, grad2 = torch.autograd.grad(sum(x.sum() for x in results), (x1, x2))
    assert not grad2.any() and not grad1[:, 1].any() and grad1.isfinite().all()
    assert name == "pdist" or grad1.abs().max() < 1e-5


@pytest.mark.parametrize("metric", ["cosine", "correlation", "inner_product"])
def test_padding_and_empty_slots_pass_nothing(device, metric):
    x1, x2 = leaves(device)
    padded = torch.cat((x2, torch.full_like(x2, math.nan)))
    values, indices = knn(x1, padded, 7, metric=metric, lengths2=torch.tensor(5, device=device))
    found = torch.autograd.grad(values, (x1, padded), torch.ones_like(values).masked_fill(indices < 0, math.nan))
    expected = torch.autograd.grad(knn(x1, x2, 5, metric=metric).distances.sum(), (x1, x2))
    torch.testing.assert_close((found[0], found[1][:5]), expected)
    assert not found[1][5:].any()


def test_the_hessian_at_equal_and_opposite_rows(device):
    x = torch.tensor([[1.0, 2, 2]], device=device, dtype=torch.float64)
    for other in (x, -x):
        ours = torch.func.hessian(lambda x, y=other: cdist(x, y, metric="cosine").sum())(x)
        torch.testing.assert_close(
            ours, torch.func.hessian(lambda x, y=other: 1 - torch.cosine_similarity(x, y).sum())(x)
        )


def test_each_chunk_runs_backward_by_itself(device):
    x1, x2 = leaves(device)
    for _, block in cdist_chunks(x1, x2, max_bytes=1, metric="cosine"):
        block.sum().backward()
    torch.testing.assert_close((x1.grad, x2.grad), torch.autograd.grad(cdist(x1, x2, metric="cosine").sum(), (x1, x2)))
