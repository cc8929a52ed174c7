"""knn and nearest_both choose the right rows, and give them the right distances and gradients."""

import contextlib
import math

import pytest
import torch

from support.checks import FULL_TYPES, HALF_TYPES, NORMS, points, tiny_limits
from support.neighbours import assert_edge_gradients, assert_neighbours, check_knn, check_nearest_both
from support.regimes import FAMILIES, regime_points
from torch_cdist_safe import knn, nearest_both

SHORT_AND_LONG = (5, 140)  # on a GPU, these take different kernels
LIMITS = pytest.mark.parametrize("limited", [contextlib.nullcontext, tiny_limits], ids=["default", "tiny"])


@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES, ids=str)
@pytest.mark.parametrize("p", NORMS)
def test_every_metric_and_dtype(device, p, dtype):
    x1, x2 = points(device, 37, 171, 5, dtype, (2,))
    for k in SHORT_AND_LONG:
        check_knn(x1, x2, k, p)
    check_nearest_both(x1, x2, p)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_squared(device, dtype):
    x1, x2 = points(device, 37, 171, 40, dtype)
    for k in SHORT_AND_LONG:
        check_knn(x1, x2, k, squared=True)
    check_nearest_both(x1, x2, squared=True)


@pytest.mark.parametrize("regime", [*FAMILIES, "few-columns", "one-column", "one-pair"])
def test_every_kind_of_shape(device, regime):
    x1, x2 = regime_points(regime, device)
    check_knn(x1, x2, 3)
    with tiny_limits():
        check_knn(x1, x2, 17, 1.0)


@LIMITS
@pytest.mark.parametrize("k", [0, 1, 33, 128, 129, 3000, 3301, 3302])
def test_any_k(device, k, limited):
    with limited():
        check_knn(*points(device, 9, 3301, 3), k)


def test_lists_too_long_for_the_workspace_keep_their_ties_in_order(device):
    x1, x2 = (x.round() for x in points(device, 3, 9001, 2))
    with tiny_limits():
        check_knn(x1, x2, 9001, 1.0, exclude_self=True, lengths2=torch.tensor(8000, device=device))


@pytest.mark.parametrize("k", [0, 3, 200])
@pytest.mark.parametrize("shape", [(0, 4, 5, 3), (2, 0, 5, 3), (2, 4, 0, 3), (2, 4, 5, 0), (2, 0, 0, 0)], ids=str)
def test_empty_inputs(device, shape, k):
    b, m, n, d = shape
    for x1, x2 in (
        points(device, m, n, d, batch=(b,)),
        (points(device, m, n, d)[0], torch.ones(b, n, d, device=device)),
    ):
        _, gradients = check_knn(x1, x2, k)
        assert not any(gradient.any() for gradient in (*gradients, *check_nearest_both(x1, x2)[1]))


def offset(device, m, n, d):
    return [x + 1000 for x in points(device, m, n, d)]


def clustered(device, m, n, d):
    centres = 100 * torch.randn(7, d, device=device)
    return [1e-2 * x + centres[torch.randint(7, (len(x),), device=device)] for x in points(device, m, n, d)]


def duplicates(device, m, n, d):
    distinct = torch.randn(40, d, device=device)
    return [distinct[torch.randint(40, (rows,), device=device)] for rows in (m, n)]


def ever_nearer(device, m, n, d):
    """Each row of x2 displaces a neighbour of every query."""
    x1, x2 = points(device, m, n, d)
    return 1e-3 * x1, x2 / x2.norm(dim=1, keepdim=True) * torch.linspace(100, 1, n, device=device)[:, None]


HARD_DATA = pytest.mark.parametrize("make", [offset, clustered, duplicates, ever_nearer])


@HARD_DATA
@pytest.mark.parametrize("d", [3, 48])
def test_hard_data(device, make, d):
    x1, x2 = make(device, *((30, 700) if device == "cpu" else (300, 5000)), d)
    for k in (1, 33, 140):
        check_knn(x1, x2, k)


@HARD_DATA
@pytest.mark.parametrize("p", [1.0, 2.0, math.inf])
def test_agrees_with_a_kd_tree(device, make, p):
    spatial = pytest.importorskip("scipy.spatial")
    x1, x2 = make(device, 500, 5000, 3)
    tree = spatial.KDTree(x2.double().cpu().numpy())
    expected, expected_indices = map(torch.from_numpy, tree.query(x1.double().cpu().numpy(), 11, p=p))
    distances, indices = (tensor.cpu() for tensor in knn(x1, x2, 10, p))
    torch.testing.assert_close(distances.double(), expected[:, :10], rtol=1e-5, atol=0)
    gaps = expected.diff(prepend=-torch.ones(500, 1)) > 2e-5 * expected
    clear = gaps[:, :-1] & gaps[:, 1:]
    assert torch.equal(indices[clear], expected_indices[:, :10][clear])


def test_a_unit_cube_moved_by_100(device):
    x1, x2 = (torch.rand(rows, 3).to(device) + 100 for rows in (500, 2000))
    true = (x1.double()[:, None] - x2.double()).norm(dim=-1).argmin(1)
    assert torch.equal(knn(x1, x2).indices[:, 0], true)
    assert (torch.cdist(x1, x2).argmin(1) != true).sum() > 100


def test_chamfer_gradient_of_clouds_that_nearly_meet(device):
    target = torch.rand(2, 400, 3, device=device)
    step = torch.nn.functional.normalize(torch.randn_like(target), dim=-1)
    cloud = (target + 1e-4 * step).requires_grad_()
    found = nearest_both(cloud, target)
    (gradient,) = torch.autograd.grad(found.distances1.sum() + found.distances2.sum(), cloud)
    expected = 2 * torch.nn.functional.normalize(cloud.detach().double() - target.double(), dim=-1)
    torch.testing.assert_close(gradient.double(), expected, rtol=0, atol=2e-5)


@LIMITS
@pytest.mark.parametrize("d", [2, 131])
@pytest.mark.parametrize("k", SHORT_AND_LONG)
def test_equal_rows_go_to_the_lowest_index(device, k, d, limited):
    x1, row = points(device, 35, 1, d)
    with limited():
        for p in (2.0, 3.0):
            indices = knn(x1, row.repeat(2311, 1), k, p).indices
            assert torch.equal(indices, torch.arange(k, device=device).expand(35, k))


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("k", SHORT_AND_LONG)
def test_half_types_are_ordered_before_rounding(device, k, dtype):
    x2 = torch.stack((torch.full((150,), 4096.0), torch.arange(199.0, 49.0, -1)), 1).to(device, dtype)
    distances, indices = knn(x2.new_zeros(1, 2), x2, k)
    assert distances[0, 0] == distances[0, 4]
    assert indices[0].tolist() == list(range(149, 149 - k, -1))


@pytest.mark.parametrize("p", NORMS)
@pytest.mark.parametrize("k", [8, 140])
def test_numbers_then_nan_then_empty_slots(device, k, p):
    x2 = torch.tensor([[math.nan, 0], [math.inf, 1], [3, 1], [0, -math.nan], [0, 2], [9, 9]], device=device)
    x1 = torch.tensor([[0, 0], [math.nan, 0]], device=device)
    choice = {"lengths2": torch.tensor(5, device=device)}
    found = knn(x1, x2, k, p, **choice)
    assert_neighbours(found, x1, x2, k, p, **choice)
    assert found.indices[:, :6].tolist() == [
        [4, 1, 2, 0, 3, -1] if p == 0 else [4, 2, 1, 0, 3, -1],
        [0, 1, 2, 3, 4, -1],
    ]


@pytest.mark.parametrize("k", SHORT_AND_LONG)
def test_a_bad_row_that_is_not_chosen_reaches_no_gradient(device, k):
    x1, x2 = points(device, 20, 150, 4)
    x2[0], x2[77, 1] = math.nan, math.inf
    check_knn(x1, x2, k)


@pytest.mark.parametrize("scale", [1e-30, 1e25])
@pytest.mark.parametrize("p", [2.0, 3.0])
def test_sums_that_leave_the_range(device, p, scale):
    x1, x2 = (scale * x for x in points(device, 20, 300, 6))
    for k in SHORT_AND_LONG:
        check_knn(x1, x2, k, p)


@pytest.mark.parametrize("p", NORMS)
def test_zero_distance_passes_no_gradient(device, p):
    x = torch.randn(30, 3, device=device, requires_grad=True)
    distances, indices = knn(x, x, 1, p)
    assert torch.equal(indices[:, 0], torch.arange(30, device=device))
    assert not torch.autograd.grad(distances, x, torch.full_like(distances, math.nan))[0].any()


def test_tied_coordinates_each_get_the_whole_gradient(device):
    check_knn(*(x.mul(2).round() for x in points(device, 30, 50, 4)), 7, math.inf)


@LIMITS
@pytest.mark.parametrize("k", [1, 6, 150, 151])
def test_exclude_self(device, k, limited):
    x = torch.randn(2, 151, 3, device=device)
    x[:, 9] = x[:, 4]
    with limited():
        found, _ = check_knn(x, x, k, exclude_self=True)
        check_knn(x, x[0, :100], k, exclude_self=True)
    assert found.indices[0, [4, 9], 0].tolist() == [9, 4]


@LIMITS
@pytest.mark.parametrize("p", [1.0, 2.0, 3.0, math.inf])
def test_nan_padding_and_clouds_of_length_0(device, p, limited):
    x1, x2 = points(device, 21, 160, 3, batch=(6,))
    lengths1 = torch.tensor([21, 0, 7, 2**40, -3, 1], device=device)
    lengths2 = torch.tensor([0, 160, 3, 145, 50, 2**40], device=device)
    for x, lengths in ((x1, lengths1), (x2, lengths2)):
        x[torch.arange(x.shape[1], device=device) >= lengths[:, None]] = math.nan
    with limited():
        for k in SHORT_AND_LONG:
            check_knn(x1, x2, k, p, lengths1=lengths1, lengths2=lengths2, exclude_self=p == 1)
        _, (grad1, grad2) = check_nearest_both(x1, x2, p, lengths1=lengths1, lengths2=lengths2)
    assert not grad1[x1.isnan()].any() and not grad2[x2.isnan()].any()


@LIMITS
@pytest.mark.parametrize(
    ("batch1", "batch2", "of_lengths"),
    [((3,), (), ()), ((), (3,), (3,)), ((2, 1), (3,), (2, 1)), ((2, 1, 2), (1, 3, 2), (3, 1)), ((1,), (1, 1), (1,))],
    ids=str,
)
def test_batches_and_lengths_broadcast(device, batch1, batch2, of_lengths, limited):
    x1, x2 = torch.randn(*batch1, 19, 3, device=device), torch.randn(*batch2, 143, 3, device=device)
    lengths = torch.randint(20, of_lengths, device=device)
    with limited():
        for k in SHORT_AND_LONG:
            check_knn(x1, x2, k)
            check_knn(x1, x2, k, lengths1=lengths, lengths2=7 * lengths)
        check_nearest_both(x1, x2, lengths2=lengths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_any_strides(device, dtype):
    x1 = torch.randn(5, 23, 2, device=device, dtype=dtype).permute(2, 1, 0)
    x2 = torch.randn(301, 8, device=device, dtype=dtype)[1::2, 1:6].expand(2, -1, -1)
    lengths = torch.tensor([[150, 0], [9, 0]], device=device)[:, 0]
    for k in SHORT_AND_LONG:
        check_knn(x1, x2, k, lengths2=lengths)
    check_nearest_both(x1, x2, lengths2=lengths)


@pytest.mark.parametrize("needs", [(True, False), (False, True), (True, True)], ids=str)
@pytest.mark.parametrize("direction", [0, 1])
def test_one_direction_and_one_gradient(device, direction, needs):
    x1, x2 = (x.requires_grad_(need) for x, need in zip(points(device, 11, 17, 3), needs, strict=True))
    distances, indices = nearest_both(x1, x2)[2 * direction : 2 * direction + 2]
    distances.sum().backward()
    lists = [None, None]
    lists[direction] = torch.ones_like(distances)[:, None], indices[:, None]
    assert [x.grad is not None for x in (x1, x2)] == list(needs)
    assert_edge_gradients((x1.grad, x2.grad), x1, x2, *lists)


def test_directions_that_each_overflow_float16_may_cancel(device):
    leaves = [torch.full((1, 1), x, device=device, dtype=torch.float16, requires_grad=True) for x in (1, 0)]
    grad_output = [leaves[0].new_full((1,), x) for x in (40960, -40928)]
    gradients = torch.autograd.grad(nearest_both(*leaves, squared=True)[::2], leaves, grad_output)
    assert [gradient.item() for gradient in gradients] == [64, -64]


@pytest.mark.parametrize("dtype", [*FULL_TYPES, torch.bfloat16], ids=str)
def test_a_million_queries_choose_one_row(device, dtype):
    """Equal terms are the worst case for a running sum: all its roundings go the same way."""
    x1 = torch.tensor([3.0, 4.0], device=device, dtype=dtype).expand(10**6, 2)
    x2 = torch.tensor([[50.0, 50.0], [0.0, 0.0]], device=device, dtype=dtype, requires_grad=True)
    (gradient,) = torch.autograd.grad(knn(x1, x2).distances.sum(), x2)
    expected = torch.tensor([[0, 0], [-6e5, -8e5]], device=device, dtype=torch.float64)
    tolerance = {torch.float32: 1e-5, torch.float64: 1e-12}.get(dtype, 2**-7)
    torch.testing.assert_close(gradient.double(), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("shape1", "shape2", "k"),
    [((3, 1, 300, 40), (2, 20, 40), 4), ((50, 2), (40_000, 2), 60), ((9, 40_001), (3, 40_001), 2)],
    ids=["many-blocks", "rows-are-cut", "features-are-cut"],
)
def test_gradients_that_outgrow_the_workspace(device, shape1, shape2, k, dtype):
    with tiny_limits():
        check_knn(torch.randn(shape1, device=device, dtype=dtype), torch.randn(shape2, device=device, dtype=dtype), k)


def test_the_same_bits_on_every_run(device):
    x1, x2 = (x.requires_grad_() for x in points(device, 20_000, 150, 3))

    def run():
        outputs = [*knn(x1, x2, 4), *knn(x1[:200], x2, 140), *nearest_both(x1, x2)]
        return *outputs, *torch.autograd.grad(sum(distances.sin().sum() for distances in outputs[::2]), (x1, x2))

    first = run()
    for _ in range(2):
        assert all(map(torch.equal, run(), first))
