"""radius in periodic cells, against every shift in float64 and against ASE."""

import math
import random

import pytest
import torch

from support.checks import FULL_TYPES
from support.spatial import as_dict, assert_layout, assert_periodic, assert_same_bits, offsets, periodic_pairs, tree
from torch_cdist_safe import radius

SKEWED = [[4.0, 0.0, 0.0], [3.6, 1.1, 0.0], [3.3, 0.9, 1.4]]


@pytest.fixture(params=["all pairs", "tree", "without kernels"], autouse=True)
def _method(request, device):
    if request.param == "without kernels":
        if device != "cpu":
            pytest.skip("the CPU stands in for such a device")
        request.getfixturevalue("without_kernels")
    with tree(request.param == "tree"):
        yield


def ase_pairs(x, r, cell, pbc):
    neighbour_list = pytest.importorskip("ase.neighborlist").primitive_neighbor_list
    i, j, shifts, lengths = neighbour_list("ijSd", pbc, cell.cpu().numpy(), x.cpu().numpy(), r)
    return {
        (a, b, *shift): length
        for a, b, shift, length in zip(i.tolist(), j.tolist(), shifts.tolist(), lengths, strict=True)
    }


def test_one_atom_in_a_small_cube(device):
    x, cell = torch.tensor([[0.4, 2.9, 1.0]], device=device), 3 * torch.eye(3, device=device)
    pairs = radius(x, x, 4.5, exclude_self=True, cell=cell)
    assert pairs.offsets.tolist() == [0, 18]
    assert sorted(pairs.shifts.abs().sum(1).tolist()) == [1] * 6 + [2] * 12
    assert len(radius(x, x, 4.5, cell=cell).distances) == 19
    assert len(radius(x, x, 3, exclude_self=True, cell=cell).distances) == 6


@pytest.mark.sanitize
@pytest.mark.parametrize("pbc", [(True, True, True), (True, False, True), (False, False, False)])
@pytest.mark.parametrize("cell", [SKEWED, [[5.0, 0, 0], [0, 6, 0], [0, 0, 2]]], ids=["skewed", "orthogonal"])
def test_same_pairs_as_ase(device, cell, pbc):
    cell = torch.tensor(cell, dtype=torch.float64, device=device)
    fractions = torch.rand(40, 3, dtype=torch.float64, device=device)
    fractions[:3] += torch.tensor([[7, 0, 0], [-7, 7, 0], [0, 0, -7]], device=device)
    x = fractions @ cell
    pairs = radius(x, x, 2.3, exclude_self=True, cell=cell, pbc=pbc)
    assert_layout(pairs, 40)
    assert as_dict(pairs) == pytest.approx(ase_pairs(x, 2.3, cell, pbc), rel=1e-12)


@pytest.mark.parametrize("dtype", FULL_TYPES)
@pytest.mark.parametrize("d", [1, 2, 3])
def test_random_cells(device, d, dtype):
    draw = random.Random(d)
    for _ in range(4):
        cell = (3 * torch.eye(d) + 0.5 * torch.randn(d, d).clamp(-1, 1)).to(device, dtype)
        pbc, r = [draw.random() < 0.8 for _ in range(d)], draw.uniform(0.5, 4)
        x1, x2 = (3 * torch.rand(n, d, device=device, dtype=dtype) - 1 for n in (19, 50))
        x1, x2 = x1 @ cell, x2 @ cell
        pairs = radius(x1, x2, r, cell=cell, pbc=pbc, exclude_self=True)
        assert_layout(pairs, 19)
        assert_periodic(pairs, periodic_pairs(x1, x2, r, cell, pbc, True), r, 64 * torch.finfo(dtype).eps)


def test_a_crystal_with_pairs_at_exactly_r(device):
    x = torch.cartesian_prod(*[torch.arange(4.0, device=device)] * 3)
    pairs = radius(x, x, 2, exclude_self=True, cell=4 * torch.eye(3, device=device))
    assert pairs.offsets.diff().tolist() == [6 + 12 + 8 + 6] * 64


def test_every_pair_has_its_reverse(device):
    cell = torch.tensor(SKEWED, device=device)
    x = (40 * torch.rand(50, 3, device=device) - 20) @ cell
    found = as_dict(radius(x, x, 1.5, cell=cell))
    assert found == {(j, i, *(-s for s in shift)): length for (i, j, *shift), length in found.items()}


@pytest.mark.sanitize
def test_a_cell_and_flags_for_each_cloud(device):
    sizes, flags = [12, 0, 1, 45], [[True, True, True], [True, False, False], [False, True, True], [False] * 3]
    cells = torch.stack([scale * torch.tensor(SKEWED) for scale in (1, 2, 0.9, 0)]).to(device, torch.float64)
    cells[2, 0] = 0
    x, ptr = 3 * torch.rand(58, 3, device=device, dtype=torch.float64), offsets(sizes, device)
    expected = {}
    for first, own, cell, pbc in zip(ptr.tolist(), x.split(sizes), cells, flags, strict=False):
        for (i, j, *shift), length in periodic_pairs(own, own, 1.8, cell, pbc, True).items():
            expected[(first + i, first + j, *shift)] = length
    for pbc in (flags, torch.tensor(flags, device=device), torch.tensor(flags).numpy(), list(torch.tensor(flags))):
        pairs = radius(x, x, 1.8, exclude_self=True, ptr1=ptr, ptr2=ptr, cell=cells, pbc=pbc)
        assert as_dict(pairs) == pytest.approx(expected, rel=1e-12)


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [0, 4, 90])
def test_a_cap_and_a_capacity(device, k):
    x, cell = torch.randint(3, (9, 3), device=device).float(), 3 * torch.eye(3, device=device)
    everything = as_dict(radius(x, x, 5, cell=cell, exclude_self=True))
    rows = [sorted((length, key) for key, length in everything.items() if key[0] == i)[:k] for i in range(9)]
    pairs = radius(x, x, 5, cell=cell, exclude_self=True, k=k)
    assert as_dict(pairs) == {key: length for row in rows for length, key in row}
    for capacity in (6, 9 * k + 2):
        some, kept = radius(x, x, 5, cell=cell, exclude_self=True, k=k, capacity=capacity), min(capacity, 9 * k)
        assert_same_bits(
            (some.shifts[:kept], some.edge_index[:, :kept]), (pairs.shifts[:kept], pairs.edge_index[:, :kept])
        )
        assert not some.shifts[kept:].any() and some.offsets[-1] == 9 * k


@pytest.mark.parametrize("k", [None, 1])
def test_copies_of_the_points_a_thousand_cells_away(device, k):
    cell = 3.7 * torch.eye(3, dtype=torch.float64, device=device)
    x = 3.7 * torch.rand(200, 3, dtype=torch.float64, device=device)
    far = x + 1000 * cell[0]
    for x1, x2, shift in ((x, far, -1000), (far, x, 1000)):
        pairs = radius(x1, x2, 0.5 if k else 1e-11, cell=cell, k=k)
        assert pairs.edge_index.tolist() == [list(range(200))] * 2
        assert (pairs.shifts[:, 0] == shift).all() and pairs.distances.max() < 2e-12
    assert radius(x, far, 0, cell=cell).offsets[-1] == radius(far, x, 0, cell=cell).offsets[-1]


def test_a_vector_that_is_not_periodic_may_hold_anything(device):
    x, cell = torch.rand(20, 2, device=device, requires_grad=True), torch.eye(2, device=device)

    def results(cell):
        distances = radius(x, x, 0.4, cell=cell.requires_grad_(), pbc=(1, 0)).distances
        return distances, *torch.autograd.grad(distances.sum(), (x, cell))

    assert_same_bits(results(torch.tensor([[1, 0], [math.nan, math.inf]], device=device)), results(cell))
    assert_same_bits(radius(x, x, 0.4, cell=cell, pbc=1), radius(x, x, 0.4, cell=cell))


def test_a_cap_among_duplicates(device):
    x = torch.zeros(150, 3, device=device)
    pairs = radius(x, x, 1.0, k=3, cell=torch.eye(3, device=device), exclude_self=True)
    assert pairs.edge_index[1].view(150, 3).tolist() == [[j for j in range(4) if j != i][:3] for i in range(150)]


def test_points_that_are_not_finite_are_in_no_pair(device):
    x, cell = torch.rand(30, 2, device=device), torch.eye(2, device=device)
    x[3, 0], x[7, 1], x[9] = math.nan, math.inf, -math.inf
    pairs = radius(x, x, 0.4, cell=cell, pbc=(True, False))
    assert_periodic(pairs, periodic_pairs(x, x, 0.4, cell, (True, False)), 0.4, 1e-6)


@pytest.mark.parametrize(
    ("cell", "r", "message"),
    [
        ([[1, 0], [0, 0]], 1, "zero, not finite or dependent"),
        ([[1, 2], [2, 4]], 1, "zero, not finite or dependent"),
        ([[1, 0], [0, math.nan]], 1, "zero, not finite or dependent"),
        ([[1, 0], [0, 1]], 600, "over 1000000 images.*r=600"),
        ([[1, 0], [0, 1]], math.inf, "over 1000000 images.*r=inf"),
    ],
)
def test_cells_that_are_refused(device, cell, r, message):
    x, cell = torch.rand(3, 2, device=device), torch.tensor(cell, device=device)
    with pytest.raises(ValueError, match=message):
        radius(x, x, r, cell=cell)
    if device == "cuda":
        found = radius(x, x, r, cell=cell, capacity=8)
        assert found.offsets[-1] > 8 and (found.edge_index == -1).all()
