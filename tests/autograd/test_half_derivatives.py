"""The derivatives of a search read the rows of x2 in their half type."""

import math

import pytest
import torch
from torch.autograd import forward_ad

from support.checks import HALF_TYPES, NORMS, points, tiny_limits
from support.half_rows import ANGLES, LAYOUTS
from support.retrieval import reference
from support.spatial import assert_same_bits, offsets
from torch_cdist_safe import Index, knn

pytestmark = pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)

SEARCHES = {
    "knn": lambda a, b, **metric: Index(b, **metric).knn(a, 4),
    "ragged": lambda a, b, **metric: Index(b, ptr2=offsets([2, len(b) - 2], b.device), **metric).knn(
        a, 4, ptr1=offsets([3, len(a) - 3], a.device)
    ),
    "radius": lambda a, b, **metric: Index(b, **metric).radius(a, math.inf, k=4, capacity=4 * len(a) + 3),
}


def filled_distances(found):
    return found.distances.where(found.distances.isfinite(), 0)


def reference_distances(found, x1, x2, metric):
    """In float64, for the pairs that were found, and 0 in the empty slots."""
    matrix = reference(x1, x2, metric)[0]
    if hasattr(found, "edge_index"):
        return matrix[tuple(found.edge_index)].where(found.edge_index[0] >= 0, 0)
    return matrix.gather(-1, found.indices.clamp(min=0)).where(found.indices >= 0, 0)


def assert_rows_close(found, expected):
    for ours, true in zip(found, expected, strict=True):
        info = torch.finfo(ours.dtype)
        allowed = max(1e-5, 2 * info.eps) * true.norm(dim=-1) + info.smallest_normal
        assert ours.shape == true.shape and ((ours - true).norm(dim=-1) <= allowed).all()


def first_derivatives(distances_of, x1, x2, weights, **options):
    leaves = [x.detach().requires_grad_() for x in (x1, x2)]
    distances = distances_of(*leaves)
    return torch.autograd.grad(distances, leaves, weights.to(distances.dtype), **options)


@pytest.mark.parametrize("d", [1, 3, 37, 1100])
@pytest.mark.parametrize("name", SEARCHES)
def test_gradients_have_the_bits_of_float32_rows(device, dtype, name, d):
    x1, x2 = points(device, 50, 30, d + 1)
    x1, x2 = x1[:, 1:], x2.to(dtype)[:, 1:]
    x1[4] = x2[7]
    for metric in (*({"p": p} for p in NORMS), *[{"metric": "inner_product"}] * (name != "radius")):

        def search(a, b, metric=metric):
            return SEARCHES[name](a, b, **metric).distances

        weights = torch.randn_like(search(x1, x2))
        grad1, grad2 = first_derivatives(search, x1, x2.float(), weights)
        assert_same_bits(first_derivatives(search, x1, x2, weights), (grad1, grad2.to(dtype)))


def check_angles(search, x1, x2, metric):
    """Both ways of taking the gradients, with and without a graph of them, against float64."""
    found = search(x1, x2)
    weights = torch.rand_like(found.distances)
    expected = first_derivatives(
        lambda a, b: reference_distances(found, a, b, metric), x1.double(), x2.double(), weights
    )
    weights[found.distances.isinf()] = math.nan
    for create_graph in (False, True):
        ours = first_derivatives(lambda a, b: search(a, b).distances, x1, x2, weights, create_graph=create_graph)
        assert [x.dtype for x in ours] == [x1.dtype, x2.dtype]
        assert_rows_close(ours, expected)
        queries = x1.detach().requires_grad_()
        assert_same_bits(
            torch.autograd.grad(search(queries, x2).distances, queries, weights, create_graph=create_graph), ours[:1]
        )


@pytest.mark.sanitize
@pytest.mark.parametrize("name", SEARCHES)
def test_angles_of_rows_of_every_size(device, dtype, name):
    x1, x2 = points(device, 9, 45, 150)
    x2[1::5] += 60
    x2[1], x2[3], x1[0] = 0, 0.1, 0
    x1[4:7] = x2[[0, 2, 8]] + 0.05 * x1[4:7]
    x2[::4] *= torch.logspace(-2, 3, 12, device=device)[:, None] ** (1 if dtype == torch.float16 else 10)
    check_angles(lambda a, b: SEARCHES[name](a, b, metric="correlation"), x1, x2.to(dtype), "correlation")


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("no features", "no rows")])
@pytest.mark.parametrize("metric", ANGLES)
def test_angles_in_every_layout(device, dtype, metric, layout):
    x2 = LAYOUTS[layout](torch.randn(2, 3, 30, 44, device=device).add(0.5).to(dtype))
    x1 = torch.randn(2, 3, 1, x2.shape[-1], device=device)
    check_angles(lambda a, b: Index(b, metric=metric).knn(a, 1 if layout == "narrow" else 3), x1, x2, metric)


def test_angles_with_many_edges_in_a_row(device, dtype):
    """In the smallest workspace, a row's sum is carried from chunk to chunk before it is scaled."""
    x1, x2 = points(device, 30_000, 3, 20)
    with tiny_limits():
        check_angles(lambda a, b: Index(b, metric="cosine").knn(a, 3), x1 + 3, x2.to(dtype), "cosine")


def test_padding_and_equal_rows_get_no_gradient(device, dtype):
    x2 = torch.randn(6, 20, device=device).to(dtype)
    x2[4:] = math.nan
    for rows, k in ((x2, 1), (x2[:0], 2)):
        gradients = first_derivatives(
            lambda a, b, k=k: knn(a, b, k, metric="cosine", lengths2=torch.tensor(4, device=device)).distances,
            x2[:3].clone(),
            rows,
            x2.new_full((3, k), math.inf),
        )
        assert [x.shape for x in gradients] == [(3, 20), rows.shape] and not any(x.any() for x in gradients)


def test_a_row_that_is_not_finite_spoils_its_gradient(device, dtype):
    x1, x2 = points(device, 1, 3, 20, dtype)
    x2[1, 0] = math.inf
    gradient = first_derivatives(lambda a, b: knn(a, b, 3, metric="cosine").distances, x1, x2, x1.new_ones(1, 3))[1]
    assert gradient.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("name", SEARCHES)
def test_angles_can_be_edited_in_place(device, dtype, name):
    x1, x2 = points(device, 9, 30, 20)
    x2, weights = x2.to(dtype), torch.rand_like(SEARCHES[name](x1, x2, metric="cosine").distances)
    assert_same_bits(
        first_derivatives(lambda a, b: SEARCHES[name](a, b, metric="cosine").distances.mul_(4), x1, x2, weights),
        first_derivatives(lambda a, b: SEARCHES[name](a, b, metric="cosine").distances, x1, x2, 4 * weights),
    )


def every_derivative(search, inputs, moved):
    """Up to the third, and in forward mode, with respect to the inputs at the places `moved`."""
    leaves = [x.clone().requires_grad_(place in moved) for place, x in enumerate(inputs)]
    wanted, found, loss = [leaves[place] for place in moved], [], search(*leaves).square().sum()
    for _ in range(3 if len(moved) == 1 else 2):
        found += torch.autograd.grad(loss, wanted, create_graph=True)
        loss = found[-len(moved)].square().sum()
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.roll(1, 0)) if place in moved else x for place, x in enumerate(inputs)]
        found.append(forward_ad.unpack_dual(search(*duals)).tangent)
    return [*found, torch.func.grad(lambda a: search(a, inputs[1]).square().sum())(inputs[0])]


@pytest.mark.parametrize("moved", [(0,), (0, 1)], ids=["x1", "both"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "inner_product", "cityblock", 3.0])
@pytest.mark.parametrize("name", SEARCHES)
def test_every_derivative_is_that_of_float32_rows(device, dtype, name, metric, moved):
    if (name, metric) == ("radius", "inner_product"):
        pytest.skip("radius takes no inner product")
    options = {"p": metric} if isinstance(metric, float) else {"metric": metric}
    x1, x2 = (x / 8 for x in points(device, 9, 100, 20))
    x2 = x2.to(dtype)
    found = every_derivative(lambda a, b: filled_distances(SEARCHES[name](a, b, **options)), (x1, x2), moved)
    expected = every_derivative(lambda a, b: filled_distances(SEARCHES[name](a, b.float(), **options)), (x1, x2), moved)
    for ours, theirs in zip(found, expected, strict=True):
        # A gradient of x2 may be rounded once for each path that leads to it.
        rounding = torch.finfo(ours.dtype).eps * theirs.abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2 * rounding)


@pytest.mark.parametrize("moved", [(0,), (0, 1)], ids=["x1", "both"])
@pytest.mark.parametrize("rows", [30, 100], ids=["more slots than rows", "fewer"])
@pytest.mark.parametrize("metric", ANGLES)
@pytest.mark.parametrize("name", SEARCHES)
def test_angles_have_every_derivative(device, dtype, name, metric, rows, moved):
    x1, x2 = points(device, 9, rows, 20)
    x2 = x2.to(dtype)
    lists = SEARCHES[name](x1, x2, metric=metric)
    found = every_derivative(lambda a, b: filled_distances(SEARCHES[name](a, b, metric=metric)), (x1, x2), moved)
    expected = every_derivative(
        lambda a, b: reference_distances(lists, a, b, metric), (x1.double(), x2.double()), moved
    )
    assert_rows_close(found, expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("name", ["knn", "radius"])
def test_compiled_and_mapped_backward(device, dtype, fresh_compiler, name, metric):
    x1, x2 = points(device, 9, 40, 20)
    x1, x2 = x1.requires_grad_(), x2.to(dtype).requires_grad_()
    index = Index(x2, metric=metric)

    def search(a):
        return (index.knn(a, 4) if name == "knn" else index.radius(a, math.inf, k=4, capacity=36)).distances

    distances = search(x1)
    weights = torch.rand(2, *distances.shape, device=device)

    def gradients(result, weights):
        return torch.autograd.grad(result, (x1, x2), weights, retain_graph=result is distances)

    expected = gradients(distances, weights[1])
    assert_same_bits(gradients(torch.compile(search, backend="aot_eager", fullgraph=True)(x1), weights[1]), expected)
    with torch.no_grad():
        assert_same_bits([x[1] for x in torch.vmap(lambda w: gradients(distances, w))(weights)], expected)
