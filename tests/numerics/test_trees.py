"""A tree gives the bits of the search over all pairs, on any data, and a ragged batch those of its clouds."""

import math
import random

import pytest
import torch

from support.checks import FULL_TYPES, HALF_TYPES, NORMS, described, tiny_limits
from support.neighbours import assert_neighbours, check_knn, check_nearest_both
from support.spatial import CLOUDS, assert_same_bits, cloud, offsets, tree
from torch_cdist_safe import explain, knn, nearest_both, radius

TREE_NORMS = (1.0, 1.5, 2.0, 7.0, math.inf)


def assert_tree_changes_nothing(search, *args, **options):
    with tree(False):
        expected = search(*args, **options)
    with tree(True):
        found = search(*args, **options)
    assert_same_bits(found, expected)
    return found


@pytest.mark.parametrize("dtype", FULL_TYPES)
@pytest.mark.parametrize("kind", CLOUDS)
def test_same_bits_as_all_pairs(device, kind, dtype):
    draw = random.Random(f"{kind} {dtype}")
    for p in (*TREE_NORMS, "squared"):
        m, n, d, k = (
            draw.randint(40, 150),
            draw.randint(130, 700),
            draw.choice((1, 2, 3, 3, 5, 16)),
            draw.choice((1, 7, 33)),
        )
        x2 = cloud(kind, n, d, device, dtype)
        x1 = draw.choice((x2, x2[:m], cloud(kind, m, d, device, dtype), cloud("normal", m, d, device, dtype)))
        options = {"exclude_self": draw.random() < 0.5, **({"squared": True} if p == "squared" else {"p": p})}
        with described(f"{tuple(x1.shape)}, {tuple(x2.shape)}, k={k}, {options}"):
            found = assert_tree_changes_nothing(knn, x1, x2, k, **options)
            assert_neighbours(found, x1, x2, k, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["normal", "duplicates", "nan"])
@pytest.mark.parametrize("n", [1, 16, 17, 33, 2048, 2049, 9001])
def test_sizes_around_a_leaf_and_a_subtree(device, n, kind):
    x1, x2 = cloud(kind, 70, 3, device), cloud(kind, n, 3, device)
    assert_tree_changes_nothing(knn, x1, x2, 5)
    assert_tree_changes_nothing(nearest_both, x1, x2)


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [48, 128, 129, 400])
def test_long_lists(device, k):
    with tree(True):
        check_knn(cloud("lattice", 45, 3, device), cloud("lattice", 300, 3, device), k, exclude_self=True)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_half_types(device, dtype):
    x = cloud("normal", 300, 3, device, dtype)
    with tree(True):
        check_knn(x, x, 4)
        check_nearest_both(x[:70], x)


@pytest.mark.sanitize
def test_padded_batches(device):
    x1, x2 = torch.randn(2, 3, 50, 2, device=device), torch.randn(2, 3, 2, 90, device=device).mT
    lengths1 = torch.tensor([[50, 0, 17], [1, 99, -3]], device=device)
    lengths2 = torch.tensor([90, 33, 0], device=device, dtype=torch.int32)
    for x, lengths in ((x1, lengths1), (x2, lengths2)):
        x.masked_fill_((torch.arange(x.shape[-2], device=device) >= lengths[..., None]).unsqueeze(-1), math.nan)
    choice = {"lengths1": lengths1, "lengths2": lengths2}
    assert_tree_changes_nothing(knn, x1, x2, 6, exclude_self=True, **choice)
    assert_tree_changes_nothing(knn, x1, x1, 6, lengths1=lengths1, lengths2=lengths1.flip(0))
    assert_tree_changes_nothing(nearest_both, x1, x2, **choice)


@pytest.mark.parametrize("shapes", [((3, 40), (200,)), ((40,), (3, 200)), ((2, 1, 40), (3, 200)), ((1, 40), (200,))])
@pytest.mark.parametrize("exclude_self", [False, True])
def test_broadcast_batches(device, shapes, exclude_self):
    x1, x2 = (torch.randn(*shape, 6, device=device)[..., :3] for shape in shapes)
    assert_tree_changes_nothing(knn, x1, x2, 3, exclude_self=exclude_self)
    assert_tree_changes_nothing(nearest_both, x1, x2)


@pytest.mark.parametrize("p", [1.0, 2.0, math.inf])
def test_same_neighbours_as_scipy(device, p):
    spatial = pytest.importorskip("scipy.spatial")
    x1, x2 = torch.rand(3000, 3, dtype=torch.float64), torch.rand(20000, 3, dtype=torch.float64)
    distances, indices = spatial.cKDTree(x2.numpy()).query(x1.numpy(), 8, p=p)
    with tree(True):
        found = knn(x1.to(device), x2.to(device), 8, p)
    assert torch.equal(found.indices.cpu(), torch.from_numpy(indices))
    torch.testing.assert_close(found.distances.cpu(), torch.from_numpy(distances), rtol=1e-12, atol=0)


def test_a_walk_that_is_resumed(device):
    """Every row ties at the centre of a sphere, so no node can be pruned, and on a GPU a launch runs out of time."""
    x2 = torch.nn.functional.normalize(torch.randn(60000, 3, device=device), dim=-1)
    with tiny_limits():
        assert_tree_changes_nothing(knn, 1e-7 * torch.randn(40, 3, device=device), x2, 9)
    centres, cell = 1e-3 * torch.randn(40, 3, device=device), 2 * torch.eye(3, device=device)
    for options in ({}, {"k": 5}, {"k": 70, "cell": cell}):
        with tiny_limits():
            found = radius(centres, x2[:9000], 0.999, **options)
        assert_same_bits(found[:3], radius(centres, x2[:9000], 0.999, **options)[:3])


def each_cloud(x1, x2, sizes1, sizes2, k, p, **options):
    distances, indices, first = [], [], 0
    for a, b in zip(x1.split(sizes1), x2.split(sizes2), strict=True):
        found = knn(a, b, k, p, **options)
        distances.append(found.distances)
        indices.append(torch.where(found.indices < 0, -1, found.indices + first))
        first += len(b)
    return torch.cat(distances), torch.cat(indices)


@pytest.mark.sanitize
@pytest.mark.parametrize("uses_tree", [False, True])
@pytest.mark.parametrize("p", NORMS)
def test_ragged_batches(device, p, uses_tree):
    sizes1, sizes2 = [0, 40, 3, 1, 0, 75, 9, 20], [5, 300, 2, 0, 0, 2200, 1, 64]
    x1, x2 = (cloud("lattice", sum(sizes), 3, device) for sizes in (sizes1, sizes2))
    with tree(uses_tree):
        found = knn(x1, x2, 4, p, ptr1=offsets(sizes1, device), ptr2=offsets(sizes2, device, torch.int32))
    with tree(False):
        expected = each_cloud(x1, x2, sizes1, sizes2, 4, p)
    assert_same_bits(found, expected)


@pytest.mark.parametrize("kind", ["normal", "duplicates", "nan"])
def test_clouds_that_start_anywhere_in_a_tree(device, kind):
    sizes = [31, 1, 64, 33, 700, 16, 0, 1203, 48, 127, 513]
    x, ptr = cloud(kind, sum(sizes), 2, device), offsets(sizes, device)
    with tree(True):
        found = knn(x.flip(-1), x, 5, ptr1=ptr, ptr2=ptr)
    with tree(False):
        assert_same_bits(found, each_cloud(x.flip(-1), x, sizes, sizes, 5, 2.0))


@pytest.mark.parametrize("d", [0, 3, 17, 130, 300, 2100])
@pytest.mark.parametrize("p", [1.0, 2.0, 3.0, math.inf])
def test_a_ragged_batch_of_any_width_with_itself(device, d, p):
    sizes = [21, 0, 35, 2]
    x, ptr = torch.randn(sum(sizes), d, device=device), offsets(sizes, device)
    distances, indices = knn(x, x, 3, p, exclude_self=True, ptr1=ptr, ptr2=ptr)
    for first, last in zip(ptr.tolist(), ptr[1:].tolist(), strict=False):
        own = distances[first:last], (indices[first:last] - first).clamp(min=-1)
        assert_neighbours(own, x[first:last], x[first:last], 3, p, exclude_self=True)


def test_ragged_exclude_self_skips_the_same_row_of_the_whole(device):
    x = torch.zeros(4, 1, device=device)
    found = knn(x, x, 3, exclude_self=True, ptr1=offsets([1, 3], device), ptr2=offsets([2, 2], device))
    assert found.indices.tolist() == [[1, -1, -1], [2, 3, -1], [3, -1, -1], [2, -1, -1]]


@pytest.mark.parametrize("d", [3, 39, 200, 700])
@pytest.mark.parametrize("p", [1.0, 2.0, 3.0])
def test_a_distance_does_not_depend_on_the_call(device, d, p):
    x, ptr = torch.randn(200, d, device=device), offsets([200], device)
    whole = knn(x, x, 5, p)
    assert_same_bits(knn(x, x, 5, p, ptr1=ptr, ptr2=ptr), whole)
    assert_same_bits(knn(x[7:8], x, 5, p), [part[7:8] for part in whole])
    assert_same_bits([part[:, :5] for part in knn(x, x, 200, p)], whole)
    assert_same_bits(knn(x[7:8], x[whole.indices[7]], 5, p)[:1], [whole.distances[7:8]])


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("d", [2, 40])
def test_columns_in_falling_order_and_with_ties(device, d, rows):
    x2 = cloud("line", 3000, d, device).repeat_interleave(3, 0)
    with tree(False):
        check_knn(-torch.rand(rows, d, device=device), x2, 10)


def test_explain_shows_the_method():
    many, wide = torch.empty(10**5, 3), torch.empty(10**5, 64)
    assert "k-d tree" in str(explain(many, many, k=16))
    for x1, x2, p in ((many[:2], many, 2), (wide, wide, 2), (many, many, 0.5)):
        assert "all pairs" in str(explain(x1, x2, p, k=16))
    with tree(True):
        assert "walk_tree" in str(explain(many.to("meta"), many.to("meta"), k=16))
    for k in (0, 1, 200):
        for rows in (5, 1000):
            assert f"k={k}" in str(explain(wide[:rows].to("meta"), wide[:rows].to("meta"), k=k))
