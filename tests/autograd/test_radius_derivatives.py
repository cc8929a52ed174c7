"""The distances of radius have derivatives of every order in the points and the cell."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from support.checks import FULL_TYPES, HALF_TYPES, NORMS, points, tiny_limits
from support.neighbours import assert_edge_gradients
from support.spatial import offsets
from torch_cdist_safe import knn, radius

CELL = [[2.0, 0.1, 0.0], [0.7, 1.8, 0.2], [0.3, -0.4, 2.2]]


def leaves(*tensors):
    return tuple(tensor.detach().requires_grad_() for tensor in tensors)


def check_every_mode(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=False, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES)
@pytest.mark.parametrize("p", NORMS)
def test_gradients_against_the_oracle(device, p, dtype):
    x1, x2 = points(device, 30, 50, 3, dtype)
    x2[:4] = x1[:4]
    inputs = leaves(x1, x2)
    r = knn(x1, x2, 10, p).distances[:, -1].median().item()
    pairs = radius(*inputs, r, p, capacity=1600)
    (i, j), is_real = pairs.edge_index, pairs.edge_index[0] >= 0
    grad_output = torch.randn_like(pairs.distances).masked_fill(~is_real, math.nan)
    gradients = torch.autograd.grad(pairs.distances, inputs, grad_output)
    weights, indices = x1.new_zeros(30, 50), torch.full((30, 50), -1, device=device)
    weights[i[is_real], j[is_real]], indices[i[is_real], j[is_real]] = grad_output[is_real], j[is_real]
    assert_edge_gradients(gradients, x1, x2, (weights, indices), None, p)


@pytest.mark.parametrize("p", [1.0, 2.0, 3.0, math.inf])
def test_gradcheck(device, p):
    check_every_mode(lambda a, b: radius(a, b, 1.5, p).distances, leaves(*points(device, 5, 7, 3, torch.float64)))


def test_gradcheck_of_a_ragged_knn(device):
    ptr1, ptr2 = offsets([2, 0, 3], device), offsets([4, 1, 2], device)
    inputs = leaves(*points(device, 5, 7, 3, torch.float64))
    check_every_mode(lambda a, b: knn(a, b, 2, ptr1=ptr1, ptr2=ptr2).distances, inputs)


@pytest.mark.parametrize("cells", [(), (1,), (3,)])
def test_gradcheck_with_cells(device, cells):
    x = 3 * torch.randn(6, 3, device=device, dtype=torch.float64)
    cell = torch.tensor(CELL, device=device, dtype=torch.float64) + 0.1 * torch.randn(*cells, 3, 3, device=device)
    ptr = offsets([4, 0, 2], device) if cells == (3,) else None

    def distances(x, cell):
        found = radius(x, x, 2.1, exclude_self=True, ptr1=ptr, ptr2=ptr, cell=cell, capacity=400).distances
        return found.nan_to_num(posinf=0)

    check_every_mode(distances, leaves(x, cell))


@pytest.mark.parametrize("without_kernels_too", [False, True])
def test_three_orders_equal_those_of_the_formula(request, without_kernels_too):
    if without_kernels_too:
        request.getfixturevalue("without_kernels")
    x, cell = leaves(2 * torch.randn(7, 3, dtype=torch.float64), torch.tensor(CELL, dtype=torch.float64))
    pairs = radius(x, x, 2.5, exclude_self=True, cell=cell)
    i, j = pairs.edge_index

    def derivatives(distances):
        value = distances.sin().sum()
        for _ in range(3):
            gradients = torch.autograd.grad(value, (x, cell), create_graph=True)
            value = sum(gradient.cos().sum() for gradient in gradients)
            yield gradients

    formula = (x[j] + pairs.shifts.double() @ cell - x[i]).norm(dim=-1)
    torch.testing.assert_close(list(derivatives(pairs.distances)), list(derivatives(formula)), rtol=1e-9, atol=1e-9)


def test_a_short_vector_across_the_border_of_a_large_cell(device):
    x, cell = leaves(
        torch.tensor([[2**-10, 0], [4096 - 2**-10, 1e-3]], device=device), 4096 * torch.eye(2, device=device)
    )
    distances = radius(x[:1], x[1:], 0.01, cell=cell).distances
    vector = torch.tensor([-(2**-9), 1e-3], device=device)
    torch.testing.assert_close(torch.autograd.grad(distances, x)[0][1], vector / vector.norm(), rtol=1e-5, atol=0)


@pytest.mark.sanitize
def test_the_vectors_of_pairs_that_do_not_exist_are_zero(device):
    x1, x2 = points(device, 3, 4, 2)
    cell = torch.tensor([[2, 0.5], [math.nan, math.inf]], device=device, dtype=torch.float64)
    rows, cols = torch.tensor([[2, -1, 3, 0], [3, -1, 0, 4]], device=device)
    shifts = torch.tensor([[-3, 0]], device=device).expand(4, 2)
    vectors = torch.ops.torch_cdist_safe._pair_vectors(x1, x2, cell, None, rows, cols, shifts)
    torch.testing.assert_close(vectors[0], x2[3] - x1[2] - 3 * cell[0].float())
    assert not vectors[1:].any()
    with pytest.raises(RuntimeError, match=r"the shifts must be int64 of shape \(4, 2\), but are .* \(3, 2\)"):
        torch.ops.torch_cdist_safe._pair_vectors(x1, x2, cell, None, rows, cols, shifts[:3])


def test_chunks_of_pairs_add_up(device):
    x, cell = leaves(torch.rand(400, 3, device=device, dtype=torch.float64), torch.eye(3, device=device).double())

    def derivatives():
        distances = radius(x, x, 0.3, cell=cell).distances
        tangent = torch.func.jvp(lambda x: radius(x, x, 0.3, cell=cell).distances, (x,), (x.cos(),))[1]
        return *torch.autograd.grad(distances.sin().sum(), (x, cell)), tangent

    with tiny_limits():
        in_chunks = derivatives()
    torch.testing.assert_close(in_chunks, derivatives(), rtol=1e-11, atol=1e-11)


def test_hessian_by_torch_func(device):
    x = torch.randn(5, 2, device=device, dtype=torch.float64)
    i, j = radius(x, x, 2.0, exclude_self=True).edge_index
    ours = torch.func.hessian(lambda x: radius(x, x, 2.0, exclude_self=True).distances.pow(3).sum())(x)
    torch.testing.assert_close(ours, torch.func.hessian(lambda x: (x[i] - x[j]).norm(dim=-1).pow(3).sum())(x))


@pytest.mark.parametrize("rows", [300, 20000])
def test_many_pairs_without_a_cell_under_tiny_limits(device, rows):
    """The pairs take several chunks, and the larger x1 also takes several ranges of rows."""
    x1, x2 = leaves(*points(device, rows, 400, 3, torch.float64))
    pairs = radius(x1, x2, 3.0 if rows < 1000 else 0.5, capacity=130_000)
    count, grad_output = int(pairs.offsets[-1]), torch.randn_like(pairs.distances)
    assert 50_000 < count < 130_000
    i, j = pairs.edge_index[:, :count]
    expected = torch.autograd.grad((x1[i] - x2[j]).norm(dim=1), (x1, x2), grad_output[:count])
    with tiny_limits():
        found = torch.autograd.grad(pairs.distances, (x1, x2), grad_output)
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)
