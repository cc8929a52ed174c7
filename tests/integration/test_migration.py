"""Each line of ours on the migration page gives the float64 result, and that of the peer where one is installed."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import oracle, retrieval
from torch_cdist_safe import Neighbours, Pairs

PAGE = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
ROWS = dict(re.findall(r"^\| `(.*?)` \| `(safe\..*?)` \|", PAGE, re.MULTILINE))  # their line, and ours
INF = torch.inf


@pytest.fixture
def names():
    found = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], found)
    return found


def nearest(matrix, k, largest=False):
    values, indices = matrix.topk(k, largest=largest)
    return values, indices.where(values.isfinite(), -1)


def within(matrix, r):
    is_pair = matrix <= r
    return is_pair.nonzero().T, matrix[is_pair], torch.nn.functional.pad(is_pair.sum(1).cumsum(0), (1, 0))


def only_nearest(matrix, k):
    return matrix.where(matrix <= matrix.kthvalue(k, keepdim=True).values, INF)


def chamfer(squares, lengths1, lengths2):
    real = [matrix[:m, :n] for matrix, m, n in zip(squares, lengths1, lengths2, strict=True)]
    return sum(matrix.amin(0).mean() + matrix.amin(1).mean() for matrix in real) / len(real)


def expected_results(n):
    """The float64 result of each row, by the peer's line. In a matrix, inf marks a pair that is no candidate."""
    d, v, k, r, s = oracle.distances(n.q, n.x), n.v.double(), n.k, n.r, n.s
    others = oracle.distances(n.x, n.x).fill_diagonal_(INF)
    ragged, graph = d.where(n.q_batch[:, None] == n.batch, INF), others.where(n.batch[:, None] == n.batch, INF)
    is_real = (torch.arange(20)[:, None] < n.na[:, None, None]) & (torch.arange(50) < n.nb[:, None, None])
    padded = oracle.distances(n.a, n.b, squared=True).where(is_real, INF)
    vectors = n.x.double()[:, None] - n.x
    periodic = (vectors - vectors.round()).norm(dim=-1).fill_diagonal_(INF)
    cosine, rbf = retrieval.cosine_distances(n.q, n.x), torch.exp(-(d**2) / (2 * s**2))
    return {
        "torch.cdist(q, x).topk(k, largest=False)": nearest(d, k),
        "torch.cdist(x, x).fill_diagonal_(torch.inf).topk(k, largest=False)": nearest(others, k),
        "(torch.cdist(q, x) <= r).nonzero().T": within(d, r)[0],
        "(q * q).sum(1)[:, None] + (x * x).sum(1) - 2 * q @ x.T": d**2,
        "1 - F.normalize(q) @ F.normalize(x).T": cosine,
        "knn_graph(x, k, batch)": torch.stack([nearest(graph, k)[1].flatten(), torch.arange(100 * k) // k]),
        "radius_graph(x, r, batch)": within(graph, r)[0].flip(0),
        "knn(x, q, k, batch, q_batch)": nearest(ragged, k)[1],
        "radius(x, q, r, batch, q_batch)": within(ragged, r)[0],
        "knn_points(a, b, na, nb, K=k)": nearest(padded, k),
        "ball_query(q[None], x[None], K=k, radius=r)": within(only_nearest(d, k), r),
        "chamfer_distance(a, b, na, nb)[0]": chamfer(padded, n.na, n.nb),
        "flat_l2.search(q, k)": nearest(d**2, k),
        "flat_ip.search(q, k)": nearest(n.q.double() @ n.x.double().T, k, largest=True),
        "flat_ip_of_unit_rows.search(unit_q, k)": nearest(cosine, k),
        "flat_l2.range_search(q, r * r)": within(d, r),
        "d.Kmin_argKmin(k, dim=1)": nearest(d**2, k),
        "(-d / (2 * s**2)).exp() @ v": rbf @ v,
        "(LazyTensor(bias[None, :, None]) - s * d).logsumexp(dim=1)": (n.bias - s * d**2).logsumexp(1),
        'distance.cdist(q, x, "correlation")': retrieval.cosine_distances(n.q, n.x, centres=True),
        'distance.pdist(x, "cityblock")': oracle.distances(n.x, n.x, 1)[torch.ones(100, 100).triu(1).bool()],
        "KDTree(x).query(q, k)": nearest(d, k),
        "KDTree(x).query_ball_point(q, r)": within(d, r),
        "KDTree(x, boxsize=1).query_pairs(r)": within(periodic, r),
        "NearestNeighbors(n_neighbors=k).fit(x).kneighbors(q)": nearest(d, k),
        'radius_neighbors_graph(x, r, mode="distance")': within(others, r),
        "rbf_kernel(q, x, gamma=s) @ v": torch.exp(-s * d**2) @ v,
        "Matern(s, nu=1.5)(q, x) @ v": ((1 + 3**0.5 * d / s) * torch.exp(-(3**0.5) * d / s)) @ v,
    }


def assert_same(ours, expected):
    ours = ours[:3] if isinstance(ours, (Neighbours, Pairs)) else [ours]
    for actual, wanted in zip(ours, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert actual.numel() > 0
        torch.testing.assert_close(actual.double(), torch.as_tensor(wanted).double(), rtol=1e-5, atol=1e-5)


def test_every_row_of_the_page_is_checked(names):
    assert len(ROWS) == PAGE.count("\n| `") and list(ROWS) == list(expected_results(SimpleNamespace(**names)))


@pytest.mark.parametrize("theirs", ROWS)
def test_our_line_gives_the_float64_result(names, theirs):
    assert_same(eval(ROWS[theirs], names), expected_results(SimpleNamespace(**names))[theirs])


def compare(names, peer_names, conversions):
    """Runs both lines of each row. A conversion makes the changes that the page lists, on the peer's result."""
    for theirs, convert in conversions.items():
        assert_same(eval(ROWS[theirs], names), convert(eval(theirs, names | peer_names)))


def as_arrays(names):
    return {name: names[name].numpy() for name in ("q", "x", "v")}


def unchanged(result):
    return result


def from_csr(distances, columns, offsets):
    """The peers leave the columns of a row in any order."""
    distances, columns, offsets = torch.tensor(distances), torch.tensor(columns).long(), torch.tensor(offsets).long()
    rows = torch.repeat_interleave(offsets.diff())
    order = (rows * (columns.max() + 1) + columns).argsort()
    return torch.stack([rows, columns[order]]), distances[order], offsets


def test_beside_torch(names):
    compare(names, {"F": torch.nn.functional}, dict.fromkeys(list(ROWS)[:5], unchanged))


def test_beside_faiss(names):
    faiss = pytest.importorskip("faiss")
    peer = as_arrays(names) | {"unit_q": names["q"].numpy().copy(), "flat_l2": faiss.IndexFlatL2(3)}
    peer |= {"flat_ip": faiss.IndexFlatIP(3), "flat_ip_of_unit_rows": faiss.IndexFlatIP(3)}
    unit_x = peer["x"].copy()
    faiss.normalize_L2(unit_x)
    faiss.normalize_L2(peer["unit_q"])
    for index, rows in (("flat_l2", peer["x"]), ("flat_ip", peer["x"]), ("flat_ip_of_unit_rows", unit_x)):
        peer[index].add(rows)
    conversions = {
        "flat_l2.search(q, k)": unchanged,
        "flat_ip.search(q, k)": unchanged,
        "flat_ip_of_unit_rows.search(unit_q, k)": lambda found: (1 - found[0], found[1]),
        "flat_l2.range_search(q, r * r)": lambda found: from_csr(found[1] ** 0.5, found[2], found[0].astype("int64")),
    }
    compare(names, peer, conversions)


def test_beside_scipy(names):
    spatial = pytest.importorskip("scipy.spatial")
    peer = as_arrays(names) | {"distance": spatial.distance, "KDTree": spatial.KDTree}
    lines = 'distance.cdist(q, x, "correlation")', 'distance.pdist(x, "cityblock")', "KDTree(x).query(q, k)"
    compare(names, peer, dict.fromkeys(lines, unchanged))

    balls, periodic = "KDTree(x).query_ball_point(q, r)", "KDTree(x, boxsize=1).query_pairs(r)"
    pairs = eval(ROWS[balls], names)
    lists = [part.tolist() for part in pairs.edge_index[1].tensor_split(pairs.offsets[1:-1])]
    assert lists == [sorted(columns) for columns in eval(balls, names | peer)]
    edges = eval(ROWS[periodic], names).edge_index.T.tolist()
    assert {(i, j) for i, j in edges if i < j} == eval(periodic, names | peer)


def test_beside_scikit_learn(names):
    neighbors, pairwise, kernels = (
        pytest.importorskip(f"sklearn.{module}")
        for module in ("neighbors", "metrics.pairwise", "gaussian_process.kernels")
    )
    peer = as_arrays(names) | {"rbf_kernel": pairwise.rbf_kernel, "Matern": kernels.Matern}
    peer |= {"NearestNeighbors": neighbors.NearestNeighbors, "radius_neighbors_graph": neighbors.radius_neighbors_graph}
    conversions = {
        "NearestNeighbors(n_neighbors=k).fit(x).kneighbors(q)": unchanged,
        'radius_neighbors_graph(x, r, mode="distance")': lambda graph: from_csr(
            graph.data, graph.indices, graph.indptr
        ),
        "rbf_kernel(q, x, gamma=s) @ v": unchanged,
        "Matern(s, nu=1.5)(q, x) @ v": unchanged,
    }
    compare(names, peer, conversions)
