"""radius without a cell: which pairs it finds, in which order, and with which bits."""

import math
import random

import pytest
import torch

from support.checks import FULL_TYPES, HALF_TYPES, NORMS, tiny_limits
from support.spatial import CLOUDS, assert_same_bits, check_radius, cloud, offsets, tree
from torch_cdist_safe import knn, radius


@pytest.fixture(params=[False, True], ids=["all pairs", "tree"])
def method(request):
    return lambda: tree(request.param)


@pytest.mark.parametrize("dtype", FULL_TYPES)
@pytest.mark.parametrize("kind", CLOUDS)
def test_every_kind_of_cloud(device, kind, dtype):
    draw = random.Random(f"{kind} {dtype}")
    for p in NORMS:
        d = draw.choice((1, 2, 3, 6))
        x2 = cloud(kind, draw.randint(50, 250), d, device, dtype)
        x1 = draw.choice((x2, cloud(kind, 40, d, device, dtype)))
        r = knn(x1, x2, 9, p).distances[:, -1].nanmedian().nan_to_num(1, math.inf).item()
        with tree(True):
            check_radius(x1, x2, r, p, k=draw.choice((None, None, 5)), exclude_self=draw.random() < 0.5)


@pytest.mark.parametrize("d", [3, 39, 300])
def test_the_radius_of_a_neighbour_holds_it(device, d):
    x = torch.randn(400, d, device=device)
    distances, indices = knn(x, x, 4)
    for i in range(0, 400, 5):
        assert radius(x[i : i + 1], x, distances[i, 3].item()).edge_index[1].tolist() == sorted(indices[i].tolist())


@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES)
def test_a_pair_is_in_exactly_if_its_returned_distance_is_within_r(device, dtype, method):
    x = torch.tensor([[0, 0], [1, 1]], device=device, dtype=dtype)
    r = knn(x[:1], x[1:]).distances.item()
    with method():
        assert radius(x[:1], x[1:], r).distances.tolist() == [r]
        assert radius(x[:1], x[1:], math.nextafter(r, 0)).distances.tolist() == []


@pytest.mark.parametrize("dtype", FULL_TYPES)
@pytest.mark.parametrize("k", [None, 1])
def test_a_radius_of_minus_zero(device, dtype, k):
    x = torch.tensor([[0], [5], [5]], device=device, dtype=dtype)
    assert radius(x, x, -0.0, k=k, exclude_self=True).edge_index.tolist() == [[1, 2], [2, 1]]


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_half_types_are_judged_after_rounding(device, dtype):
    info = torch.finfo(dtype)
    steps = torch.arange(-6, 7, device=device) * info.eps / 2
    for scale in (1.0, info.smallest_normal * 2, 2.0 ** (math.frexp(info.max)[1] - 1)):
        x1, x2 = (steps[:, None] * scale).to(dtype), torch.tensor([[1.0], [1.5], [2 - info.eps]], device=device) * scale
        for r in (0, 1, 1 + info.eps, 1 + 1.5 * info.eps, 1.5, 2 - info.eps, 3, math.inf):
            check_radius(x1, x2.to(dtype), r * scale, 1.0)


@pytest.mark.sanitize
@pytest.mark.parametrize("n", [63, 64, 65, 129, 700])
def test_long_rows_are_sorted(device, n, method):
    with method():
        pairs = check_radius(cloud("normal", 5, 2, device), cloud("normal", n, 2, device), math.inf)
    assert pairs.offsets[-1] == 5 * n


@pytest.mark.sanitize
def test_a_row_of_several_segments(device):
    x = torch.rand(2100, 1, device=device)
    with tree(False):
        pairs = radius(x[:2], x, 1.0)
    assert pairs.edge_index.tolist() == [[0] * 2100 + [1] * 2100, [*range(2100)] * 2]
    torch.testing.assert_close(pairs.distances, (x[:2] - x.T).abs().flatten())


@pytest.mark.sanitize
@pytest.mark.parametrize("is_periodic", [False, True])
def test_rows_of_very_uneven_length(device, is_periodic):
    """A GPU sorts 1024 keys at a time, and a block takes the rows that start within as many."""
    lengths = [1023, 0, 1, 1024, 1025, *[0] * 1100, 3, 4100, 2048, 70, 2049, *range(40), 0]
    owners = torch.repeat_interleave(torch.tensor(lengths))[torch.randperm(sum(lengths))].to(device)
    x1 = torch.arange(len(lengths), device=device, dtype=torch.float64)[:, None]
    x2 = x1[owners] + 0.2 * torch.rand(len(owners), 1, device=device) - 0.1
    cell = x1.new_full((1, 1), len(lengths)) if is_periodic else None
    rows, cols = owners.sort(stable=True)
    for capacity in (None, 3100, 5001, len(owners) + 1500):
        with tree(True):
            pairs = radius(x1, x2, 0.3, cell=cell, capacity=capacity)
        kept = min(len(owners), len(pairs.distances))
        assert pairs.offsets.diff().tolist() == lengths
        assert torch.equal(pairs.edge_index[:, :kept], torch.stack((rows, cols))[:, :kept])
        assert (pairs.edge_index[:, kept:] == -1).all()
        torch.testing.assert_close(pairs.distances[:kept], (x1[rows] - x2[cols]).abs()[:kept, 0], rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", FULL_TYPES)
def test_pairs_at_the_edge_of_the_radius_at_every_scale(device, dtype, method):
    info = torch.finfo(dtype)
    steps = torch.cat((torch.arange(-8, 9) * info.eps, torch.logspace(-6, -2, 9), -torch.logspace(-6, -2, 9)))
    x = (1 + steps.to(dtype))[:, None] * torch.nn.functional.normalize(torch.randn(len(steps), 3, dtype=dtype))
    for r in (1, *(info.smallest_normal**power for power in (0.4, 0.45, 0.5, 0.7)), info.max**0.5, info.max / 2):
        with method():
            assert 0 < check_radius(x.new_zeros(1, 3).to(device), (x * r).to(device), r).offsets[-1] < len(x)


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [0, 1, 6, 70, 1100, 5000])
def test_a_cap_keeps_the_nearest(device, k, method):
    x = cloud("lattice", 1300, 2, device)
    with method():
        check_radius(x[:37], x, 9.0 if k > 1000 else 1.5, k=k, exclude_self=True)


def test_a_cap_that_no_row_reaches(device):
    x = torch.randn(1500, 2, device=device)
    for k in (1200, 2**62):
        assert_same_bits(radius(x, x, 0.05, k=k)[:3], radius(x, x, 0.05)[:3])


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [None, 3])
def test_ragged_batches(device, k, method):
    sizes1, sizes2 = [0, 40, 3, 1, 0, 75], [5, 300, 2, 0, 0, 41]
    x1, x2 = (torch.randn(sum(sizes), 3, device=device) for sizes in (sizes1, sizes2))
    with method():
        pairs = check_radius(x1, x2, 1.0, k=k, ptr1=offsets(sizes1, device), ptr2=offsets(sizes2, device))
    clouds = [torch.repeat_interleave(torch.tensor(sizes, device=device)) for sizes in (sizes1, sizes2)]
    assert torch.equal(clouds[0][pairs.edge_index[0]], clouds[1][pairs.edge_index[1]])


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [None, 20])
def test_capacity(device, k, method):
    x = torch.rand(90, 2, device=device)
    with method():
        exact = radius(x, x, 0.6, k=k)
        count = len(exact.distances)
        for capacity in (0, 1, int(exact.offsets[40]), count // 2, count - 1, count, count + 300):
            found, kept = radius(x, x, 0.6, k=k, capacity=capacity), min(capacity, count)
            assert found.edge_index.shape == (2, capacity)
            assert torch.equal(found.offsets, exact.offsets)
            assert torch.equal(found.edge_index[:, :kept], exact.edge_index[:, :kept])
            assert torch.equal(found.distances[:kept], exact.distances[:kept])
            assert (found.edge_index[:, kept:] == -1).all() and (found.distances[kept:] == math.inf).all()


@pytest.mark.sanitize
@pytest.mark.parametrize(("m", "d"), [(1, 2), (35, 20)])
def test_few_queries_among_many_rows(device, m, d):
    """A GPU splits the columns of these, and a capacity then ends within a split."""
    x = torch.randn(2600, d, device=device)
    r = knn(x[:1], x, 150).distances.max().item()
    with tree(False):
        exact = check_radius(x[:m], x, r, exclude_self=True)
        check_radius(x[:m], x, r, ptr1=offsets([1, 0, m - 1], device), ptr2=offsets([2000, 593, 7], device))
        for capacity in (0, 100, len(exact.distances) - 1):
            found = radius(x[:m], x, r, exclude_self=True, capacity=capacity)
            assert torch.equal(found.offsets, exact.offsets)
            assert torch.equal(found.edge_index, exact.edge_index[:, :capacity])


@pytest.mark.parametrize("shape", [(0, 5, 3), (5, 0, 3), (0, 0, 3), (4, 5, 0)])
def test_empty_inputs(device, shape):
    m, n, d = shape
    x1, x2 = (torch.randn(rows, d, device=device, requires_grad=True) for rows in (m, n))
    assert check_radius(x1.detach(), x2.detach(), 1.0).offsets[-1] == m * n
    assert radius(x1, x2, 1.0, capacity=30).distances.isinf().sum() == 30 - m * n
    gradients = torch.autograd.grad(radius(x1, x2, 1.0).distances.sum(), (x1, x2))
    assert [(gradient.shape, gradient.any()) for gradient in gradients] == [(x1.shape, False), (x2.shape, False)]


@pytest.mark.parametrize("d", [17, 129, 2100])
def test_wide_and_strided_rows(device, d):
    x1, x2 = torch.randn(d, 20, device=device).T, torch.randn(45, d + 3, device=device)[:, 1 : d + 1]
    assert 0 < check_radius(x1, x2, math.sqrt(2 * d)).offsets[-1] < 20 * 45


@pytest.mark.sanitize
def test_long_rows_of_wide_points_under_tiny_limits(device):
    """A GPU then sorts shorter segments."""
    x1, x2 = torch.randn(7, 500, device=device), torch.randn(1100, 500, device=device)
    with tiny_limits():
        assert 1000 < check_radius(x1, x2, math.sqrt(1000)).offsets[-1] < 7000


def test_same_pairs_as_scipy_under_tiny_limits(device):
    spatial = pytest.importorskip("scipy.spatial")
    x = torch.rand(9000, 3, dtype=torch.float64)
    expected = spatial.cKDTree(x.numpy()).query_ball_point(x.numpy(), 0.06, return_sorted=True)
    with tiny_limits():
        pairs = radius(x.to(device), x.to(device), 0.06)
    assert pairs.offsets.diff().tolist() == [len(row) for row in expected]
    assert pairs.edge_index[1].tolist() == [j for row in expected for j in row]
