"""knn and nearest_both have the derivatives of the sorted broadcast formula, at every order and in every mode."""

import functools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from support import formula
from support.allocations import recorded_allocations
from support.checks import HALF_TYPES, points, tiny_limits
from support.formula import METRICS, assert_matches, check_second_order, options_of
from support.neighbours import assert_neighbours
from torch_cdist_safe import knn, nearest_both


def three_nearest(**options):
    """Ours and the reference."""
    return lambda x1, x2: knn(x1, x2, 3, **options).distances, functools.partial(formula.knn, k=3, **options)


def both_ways(**options):
    return (
        lambda x1, x2: torch.cat(nearest_both(x1, x2, **options)[::2], -1),
        lambda x1, x2: torch.cat((formula.knn(x1, x2, **options), formula.knn(x2, x1, **options)), -2).squeeze(-1),
    )


every_search = pytest.mark.parametrize("search", [three_nearest, both_ways])


def random(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


@every_search
@pytest.mark.parametrize("metric", METRICS)
def test_second_order(device, search, metric):
    check_second_order(*search(**options_of(metric)), random(device, (2, 1, 6, 3), (3, 7, 3)))


@every_search
@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=str)
def test_second_order_in_narrower_types(device, search, dtype):
    check_second_order(*search(p=3), random(device, (2, 9, 5), (11, 5), dtype=dtype))


@every_search
def test_second_order_in_blocks(device, search):
    with tiny_limits():
        check_second_order(*search(), random(device, (2, 150, 40), (20, 40)))


@every_search
@pytest.mark.parametrize("metric", [1.5, 2.0, "squared"])
def test_second_order_at_equal_points(device, search, metric):
    x1, x2 = random(device, (5, 3), (6, 3))
    x2[:2] = x1[:2]
    check_second_order(*search(**options_of(metric)), (x1, x2))


@every_search
@pytest.mark.parametrize("outer", [jacrev, jacfwd])
@pytest.mark.parametrize("inner", [jacrev, jacfwd])
def test_third_order_in_every_mode(device, search, outer, inner):
    (x,) = random(device, (7, 2))

    def third(function):
        return outer(inner(outer(lambda x: function(x[:3], x[3:]).sin().sum())))(x)

    assert_matches(*map(third, search(p=3)), torch.float64)


@every_search
@pytest.mark.parametrize("side", [0, 1])
def test_hessian_of_one_side(device, search, side):
    inputs = random(device, (4, 2), (5, 2))
    found = [hessian(lambda *x, f=f: f(*x).sin().sum(), side)(*inputs) for f in search()]
    assert_matches(*found, torch.float64)


@every_search
def test_dual_tensors_without_grad_mode(device, search):
    x1, x2, tangent = random(device, (3, 2), (4, 2), (4, 2))
    ours, reference = search()
    with forward_ad.dual_level(), torch.no_grad():
        found = forward_ad.unpack_dual(ours(x1, forward_ad.make_dual(x2, tangent))).tangent
    assert_matches(found, jvp(lambda b: reference(x1, b), (x2,), (tangent,))[1], torch.float64)


@pytest.mark.parametrize("route", [formula.second_order, formula.second_order_forward])
@pytest.mark.parametrize("metric", [1.0, 2.0, 3.0, "squared"])
def test_padding_and_empty_slots_reach_no_derivative(device, metric, route):
    x1, x2, a, b, grad_output = random(device, (5, 3), (6, 3), (5, 3), (6, 3), (5, 4))
    x1[3:] = x2[2:] = a[3:] = b[2:] = grad_output[3:] = grad_output[:, 2:] = math.nan
    options, lengths = options_of(metric), torch.tensor([3, 2], device=device)

    def ours(*x):
        return knn(*x, 4, lengths1=lengths[0], lengths2=lengths[1], **options).distances

    found = route(ours, (x1, x2), grad_output, (a, b))
    unpadded = (x1[:3], x2[:2]), grad_output[:3, :2], (a[:3], b[:2])
    expected = [torch.zeros_like(x) for x in (grad_output, x1, x2)]
    reference = functools.partial(formula.knn, k=2, **options)
    expected[0][:3, :2], expected[1][:3], expected[2][:2] = formula.second_order(reference, *unpadded)
    assert_matches(found, expected, torch.float64)


@pytest.mark.parametrize("dims", [(0, 0, 0), (1, None, None), (None, 2, None), (None, None, 1)], ids=str)
def test_vmap_makes_one_search(device, dims):
    samples = [*random(device, (4, 5, 3), (4, 2, 6, 3)), torch.randint(7, (4, 2), device=device)]
    inputs = [x[0] if dim is None else x.movedim(0, dim) for x, dim in zip(samples, dims, strict=True)]
    with recorded_allocations() as made:
        found = vmap(lambda x1, x2, lengths: knn(x1, x2, 3, lengths2=lengths), dims)(*inputs)
    assert [sizes for sizes, dtype in made if dtype == torch.float64] == [(4, 2, 5, 3)]
    for sample in range(4):
        x1, x2, lengths = (x[0 if dim is None else sample] for x, dim in zip(samples, dims, strict=True))
        assert_neighbours([tensor[sample] for tensor in found], x1, x2, 3, lengths2=lengths)


@every_search
def test_a_gradient_for_each_sample(device, search):
    x1, x2 = random(device, (4, 5, 3), (2, 6, 3))
    found = [vmap(grad(lambda *x, f=f: f(*x).sin().sum(), (0, 1)), (0, None))(x1, x2) for f in search()]
    assert_matches(*found, torch.float64)


@pytest.mark.parametrize("output", [0, 1], ids=["distances", "indices"])
def test_editing_a_result_that_backward_reads_raises(device, output):
    found = knn(*(x.requires_grad_() for x in points(device, 5, 6, 3)), 2)
    found[output].mul_(0)
    with pytest.raises(RuntimeError, match="inplace"):
        found.distances.sum().backward()


def test_rows_that_are_frozen_after_forward(device):
    x1, x2 = (x.requires_grad_() for x in points(device, 3, 100, 20, torch.float16))
    (expected,) = torch.autograd.grad(knn(x1, x2, 2).distances.sum(), x1)
    loss = knn(x1, x2, 2).distances.sum()
    x2.requires_grad_(False)
    loss.backward()
    assert torch.equal(x1.grad, expected)
