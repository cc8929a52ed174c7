"""Broadcast batches, and any strides of the inputs and of grad_output."""

import math

import pytest
import torch

from support.checks import check, points, tiny_limits
from support.regimes import FAMILIES, regime_points
from torch_cdist_safe import cdist

BATCH_PAIRS = [
    ((), (3,)),
    ((3,), ()),
    ((1,), (1, 1)),
    ((2, 1), (3,)),
    ((2, 3), (2, 1)),
    ((2, 1, 3), (1, 4, 1)),
    ((2, 1, 2, 1, 3, 1), (1, 3, 2, 2, 1, 2)),
    ((2, 1) * 4, (1, 2) * 4),
]


@pytest.mark.parametrize(("batch1", "batch2"), BATCH_PAIRS, ids=str)
def test_broadcast_batches(device, batch1, batch2):
    larger = [(131, 70, 3), (67, 35, 19)] if device == "cuda" else [(19, 11, 3)]
    for m, n, d in ((3, 4, 2), (1, 5, 37), *larger):
        x1, x2 = torch.randn(*batch1, m, d, device=device), torch.randn(*batch2, n, d, device=device)
        for p in (1, 2, math.inf):
            check(x1, x2, p)
        with tiny_limits():
            check(x1.double(), x2.double(), 3)


def test_many_interleaved_batch_dimensions(device):
    x1, x2 = torch.randn(*(2, 1) * 7, 2, 3, device=device), torch.randn(*(1, 2) * 7, 1, 3, device=device)
    check(x1, x2, 1)
    check(x1, x2, 2)


def test_single_rows_broadcast_against_a_matrix(device):
    x1, x2 = torch.randn(50, 1, 33, device=device), torch.randn(201, 33, device=device)
    for p in (1, 2):
        check(x1, x2, p)
        check(x2, x1, p)


def layouts_of(x):
    """Tensors of the shape of x, which has at least three dimensions."""
    *batch, rows, cols = x.shape
    yield x.mT.contiguous().mT
    yield x.movedim(0, -2).contiguous().movedim(-2, 0)
    yield x.new_empty(*batch, 2 * rows, cols + 3).normal_()[..., ::2, 1 : cols + 1]
    yield x.new_empty(*batch, rows, 3 * cols).normal_()[..., ::3]
    yield x.new_empty(x.numel() + 1).normal_()[1:].view(x.shape)
    yield x[:1].expand(x.shape)
    yield x[..., :1, :].expand(x.shape)
    yield x[..., :1].expand(x.shape)
    yield x.new_full((), 0.7).expand(x.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_strided_inputs(device, dtype):
    for shape in ((37, 41, 3), (13, 9, 40), (37, 16, 67)):
        x1, x2 = points(device, *shape, dtype, (3,))
        for strided1, strided2 in zip(layouts_of(x1), layouts_of(x2), strict=True):
            check(strided1, x2, 2)
            check(x1, strided2, 1)
            check(strided1, strided2, 3)


def test_overlapping_windows(device):
    windows = torch.randn(100, device=device).unfold(0, 17, 1)
    check(windows, windows)
    check(windows[:-1], windows[1:], 1)


def test_inputs_that_share_their_start_but_not_their_shape(device):
    x = torch.randn(2, 40, 40, device=device)
    for other in (x[:, :33], x[:, ::2], x.mT, x[:1]):
        check(x, other)


def test_lazily_negated_views(device):
    x1, x2, grad_output = (torch.randn(5, n, dtype=torch.complex64, device=device).conj().imag for n in (1, 1, 5))
    assert x1.is_neg()
    check(x1, x2.resolve_neg(), 2, grad_output)


@pytest.mark.parametrize("regime", FAMILIES)
def test_strided_grad_outputs(device, regime):
    x1, x2 = (x if x.dim() > 2 else x[None] for x in regime_points(regime, device))
    for grad_output in layouts_of(torch.randn_like(cdist(x1, x2))):
        for p in (1, 2):
            check(x1, x2, p, grad_output)
