"""The arguments and errors of the spatial searches, the graphs, and the chamfer distance."""

import math
import pickle

import pytest
import torch

from support import oracle
from support.allocations import allocating_with, poisoned
from support.checks import HALF_TYPES, points
from support.devices import cpu_without_kernels, native_ops_called
from support.spatial import assert_same_bits, cloud, offsets, tree
from torch_cdist_safe import Pairs, chamfer_distance, knn, knn_graph, limits, radius, radius_graph

X, PTR = torch.zeros(4, 2), torch.tensor([0, 1, 4])
CELL = torch.eye(2)

REFUSED = [
    (lambda: radius(X, X, -1.0), ValueError, "r must not be negative or NaN, but is -1"),
    (lambda: radius(X, X, math.nan), ValueError, "r must not be negative or NaN, but is nan"),
    (lambda: radius(X, X, "1"), TypeError, "r must be a real number, but is '1'"),
    (lambda: radius(X, X, torch.ones((), requires_grad=True)), TypeError, "r has no derivative"),
    (lambda: radius(X, X, 1, -2), RuntimeError, "p must not be negative or NaN, but is -2"),
    (lambda: radius(X[None], X, 1), RuntimeError, r"2-D inputs, but they have shapes \(1, 4, 2\)"),
    (lambda: radius(X, X.double(), 1), RuntimeError, "same dtype"),
    (lambda: radius(X, X, 1, k=-1), ValueError, "k must not be negative, but is -1"),
    (lambda: radius(X, X, 1, capacity=2.0), TypeError, "capacity must be an integer, but is 2.0"),
    (lambda: radius(X, X, 1, 1, cell=CELL), ValueError, "a cell needs p=2, but p is 1"),
    (lambda: radius(X.T, X.T, 1, cell=torch.eye(4)), ValueError, "1 to 3 dimensions, but they have 4"),
    (lambda: radius(X, X, 1, cell=torch.eye(3)), RuntimeError, r"cell must have shape \(2, 2\) .* but has \(3, 3\)"),
    (lambda: radius(X, X, 1, cell=CELL.tolist()), TypeError, "cell must be a Tensor, but is of type list"),
    (lambda: radius(X, X, 1, cell=CELL, pbc=[True] * 3), RuntimeError, "each of the 2 axes"),
    (lambda: radius(X, X, 1, cell=CELL, pbc=torch.ones(3, 2).bool()), RuntimeError, r"pbc must .* but has \(3, 2\)"),
    (lambda: radius(X, X, 1, cell=CELL, pbc="xy"), TypeError, "pbc must be a bool.*'xy'"),
    (lambda: radius(X, X, 1, cell=CELL, pbc=["a", "b"]), TypeError, "pbc must be a bool.*'a', 'b'"),
    (lambda: radius(X, X, 1, cell=CELL, pbc=[[1, 1], [1]]), TypeError, r"pbc must be a bool.*\[1\]\]"),
    (lambda: radius(X, X, 1, cell=CELL, pbc=[1, 2]), TypeError, r"pbc must be a bool.*\[1, 2\]"),
    (lambda: radius(X, X, 1, ptr1=PTR), ValueError, "come together, but ptr2 is None"),
    (lambda: knn(X, X, ptr2=PTR), ValueError, "come together, but ptr1 is None"),
    (lambda: knn(X, X, ptr1=PTR, ptr2=PTR.float()), RuntimeError, "ptr2 must be int32 or int64, but is torch.float32"),
    (lambda: knn(X, X, ptr1=PTR, ptr2=PTR[1:]), RuntimeError, r"\(B \+ 1,\), but have \(3,\) and \(2,\)"),
    (lambda: knn(X, X, ptr1=PTR[:0], ptr2=PTR[:0]), RuntimeError, r"\(B \+ 1,\), but have \(0,\)"),
    (lambda: knn(X[None], X, ptr1=PTR, ptr2=PTR), RuntimeError, r"need 2-D inputs.*\(1, 4, 2\)"),
    (lambda: knn(X, X, ptr1=PTR, ptr2=PTR, lengths1=PTR[1]), ValueError, "either lengths or offsets"),
    (lambda: knn(X, X, ptr1=PTR, ptr2=[0, 1, 4]), TypeError, "ptr2 must be a Tensor"),
    (lambda: knn(X, X, ptr1=PTR, ptr2=torch.tensor([1, 1, 4])), RuntimeError, r"ptr2 must .*(starts at 1|\[1, 1, 4\])"),
    (lambda: knn(X, X, ptr1=PTR, ptr2=torch.tensor([0, 5, 4])), RuntimeError, r"ptr2 must .*(5 to 4|\[0, 5, 4\])"),
    (lambda: radius(X, X, 1, ptr1=PTR, ptr2=PTR - PTR // 4), RuntimeError, r"ptr2 must .*(ends at 3|\[0, 1, 3\])"),
    (lambda: knn_graph(X, 2, flow="up"), ValueError, "flow must be one of .* but is 'up'"),
    (lambda: knn_graph(X[None], 2), RuntimeError, r"x must have shape .* but has \(1, 4, 2\)"),
    (lambda: knn_graph(X, 2, torch.tensor([0, 1, 0, 1])), RuntimeError, "sorted, but goes from 1 to 0 at row 2"),
    (lambda: knn_graph(X, 2, PTR), RuntimeError, r"batch must have shape \(4,\) on cpu, but has \(3,\)"),
    (lambda: radius_graph(X, 1, torch.arange(4), batch_size=3), RuntimeError, "cloud 3, but batch_size is 3"),
    (lambda: radius_graph(X, 1, max_num_neighbors=-2), ValueError, "max_num_neighbors must not be negative"),
    (lambda: chamfer_distance(X, X, 1), ValueError, "squared=True needs p=2, but p is 1"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
    with cpu_without_kernels(), pytest.raises(error, match=message):
        call()


@pytest.mark.sanitize
@pytest.mark.parametrize("uses_tree", [False, True])
@pytest.mark.parametrize("bad", [[5, 2, 1, 90], [-9, 2**40, 30, -1], [0, 0, 0, 0], [0, 3000, 20, 5000]])
def test_bad_offsets_on_a_gpu_stay_within_the_tensors(gpu, bad, uses_tree):
    x, ptr = torch.rand(5000, 2, device=gpu), torch.tensor(bad, device=gpu)
    with tree(uses_tree):
        indices = knn(x, x, 3, ptr1=ptr, ptr2=ptr.flip(0)).indices
        cells = torch.eye(2, device=gpu) * torch.tensor([1, 0.3, 0.7], device=gpu)[:, None, None]
        pairs = radius(x, x, 0.01, ptr1=ptr, ptr2=ptr, cell=cells, k=2)
    assert ((indices >= -1) & (indices < 5000)).all()
    assert ((pairs.edge_index >= 0) & (pairs.edge_index < 5000)).all() and (pairs.distances <= 0.01).all()


def test_a_result_that_is_too_large_names_its_size(device):
    def small_memory(like, sizes, dtype):
        if math.prod(sizes) == 2 * 300 * 300:
            raise MemoryError
        return poisoned(like, sizes, dtype)

    x = torch.zeros(300, 1, device=device)
    with allocating_with(small_memory), pytest.raises(torch.OutOfMemoryError, match="90000"):
        radius(x, x, 1)
    with allocating_with(None), pytest.raises(torch.OutOfMemoryError, match=str(2**50)):
        radius(x, x, 1, capacity=2**50)
    assert radius(x, x, 1).offsets[-1] == 90000


def test_pairs_can_be_pickled():
    pairs = radius(X, X, 1, cell=CELL)
    loaded = pickle.loads(pickle.dumps(pairs))
    assert type(loaded) is Pairs and Pairs.__module__ == "torch_cdist_safe._pairs"
    assert_same_bits(loaded, pairs)


@pytest.mark.parametrize("options", [{}, {"k": 3, "exclude_self": True}, {"capacity": 50}, {"capacity": 900, "k": 0}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_devices_without_kernels_find_the_same_pairs(options, dtype):
    x1, x2 = (cloud("lattice", n, 2, "cpu", dtype).requires_grad_() for n in (30, 700))
    batch = {"ptr1": offsets([9, 0, 21], "cpu"), "ptr2": offsets([600, 3, 97], "cpu")}

    def results():
        pairs, lists = radius(x1, x2, 1, **batch, **options), knn(x1, x2, 4, **batch)
        return *pairs, *lists, torch.autograd.grad(pairs.distances, x1, torch.ones_like(pairs.distances))

    with cpu_without_kernels(), limits(workspace_bytes=2**20), native_ops_called() as called:
        found = results()
    assert not called
    assert_same_bits(found, results())


def test_knn_graph_has_the_order_of_torch_cluster(device):
    x = torch.tensor([0.0, 1.0, 3.0, 10.0, 0.5, 0.6], device=device)
    batch = torch.tensor([0, 0, 0, 2, 5, 5], device=device)
    edges = [[1, 2, 0, 2, 1, 0, 5, 4], [0, 0, 1, 1, 2, 2, 4, 5]]
    assert knn_graph(x, 2, batch).tolist() == knn_graph(x, 2**40, batch.int(), batch_size=6).tolist() == edges
    assert knn_graph(x, 2, batch, flow="target_to_source").tolist() == edges[::-1]
    assert knn_graph(x, 1, loop=True).tolist() == [list(range(6))] * 2
    assert knn_graph(x[:0], 3, batch[:0]).shape == radius_graph(x[:0], 3, batch[:0]).shape == (2, 0)


def test_knn_graph_by_cosine(device):
    x = torch.tensor([[1e30, 0], [0, 0], [1e-30, 2e-30], [-1, 0.1]], device=device)
    assert knn_graph(x, 3, cosine=True)[0, :3].tolist() == [2, 1, 3]


def test_radius_graph_drops_nothing_unasked(device):
    x = torch.arange(50.0, device=device)[:, None]
    assert radius_graph(x, 100).shape == (2, 50 * 49)
    assert radius_graph(x[:3], 1, loop=True).tolist() == [[0, 1, 0, 1, 2, 1, 2], [0, 0, 1, 1, 1, 2, 2]]
    assert radius_graph(x, 100, max_num_neighbors=2, flow="target_to_source")[:, -2:].tolist() == [[49, 49], [47, 48]]
    assert radius_graph(x[:3], 5, torch.tensor([0, 0, 1], device=device)).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(("p", "squared"), [(2, True), (2, False), (1, False)])
def test_chamfer_distance(device, p, squared):
    x1, x2 = points(device, 9, 14, 3, torch.float64, batch=(4,))
    sizes1, sizes2 = [9, 4, 0, 6], [14, 1, 5, 0]
    expected = torch.zeros(4, dtype=torch.float64, device=device)
    for b, (m, n) in enumerate(zip(sizes1, sizes2, strict=True)):
        x1[b, m:], x2[b, n:] = math.nan, math.nan
        if m and n:
            matrix = oracle.distances(x1[b, :m], x2[b, :n], p, squared=squared)
            expected[b] = matrix.amin(0).mean() + matrix.amin(1).mean()
    lengths = {"lengths1": torch.tensor(sizes1, device=device), "lengths2": torch.tensor(sizes2, device=device)}
    found = chamfer_distance(x1.requires_grad_(), x2.requires_grad_(), p, squared=squared, **lengths)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)
    for gradient in torch.autograd.grad(found.sum(), (x1, x2)):
        assert gradient.isfinite().all() and gradient[0].any() and not gradient[2:].any()
    assert chamfer_distance(x1[0], x2[0, :0]).item() == 0
    assert torch.autograd.gradcheck(lambda a, b: chamfer_distance(a, b, p, squared=squared), (x1[0, :4], x2[0, :3]))


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_chamfer_distance_of_half_types_is_rounded_once(device, dtype):
    x1, x2 = points(device, 300, 200, 3, dtype)
    x1[0] = 400  # its squared distance is too large for float16
    assert torch.equal(chamfer_distance(x1, x2), chamfer_distance(x1.float(), x2.float()).to(dtype))
