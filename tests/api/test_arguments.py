"""Arguments are taken as torch.cdist takes them, and errors name the bad value."""

import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from support import oracle
from support.checks import NO_MM, check, points
from support.neighbours import check_knn, check_nearest_both
from torch_cdist_safe import Index, cdist, cdist_chunks, explain, knn, nearest_both, pdist

OP = torch.ops.torch_cdist_safe.cdist


def pdist_of_both(x1, x2, **options):
    return pdist(x1, **options), pdist(x2, **options)


every_function = pytest.mark.parametrize("function", [cdist, pdist_of_both, cdist_chunks, knn, nearest_both, explain])


def test_by_position_and_by_keyword(device):
    x1, x2 = points(device, 4, 5, 3)
    for result in (cdist(x1, x2), cdist(x2=x2, x1=x1), OP(x1, x2), OP(x1, x2, allow_mm=False)):
        oracle.assert_values(result, x1, x2, 2)
    for result in (cdist(x1, x2, 3, NO_MM), cdist(x1, x2, compute_mode=NO_MM, p=3), OP(x1, x2, 3.0, False, False)):
        oracle.assert_values(result, x1, x2, 3)
    for result in (cdist(x1, x2, squared=True), OP(x1, x2, squared=True), OP(x1, x2, 2.0, True, True)):
        oracle.assert_values(result, x1, x2, squared=True)


@pytest.mark.parametrize("p", [3, 3.0, np.float32(3), np.int64(3), torch.tensor(3), torch.tensor(3.0)], ids=repr)
def test_kinds_of_p(device, p):
    x1, x2 = points(device, 4, 5, 3)
    oracle.assert_values(cdist(x1, x2, p), x1, x2, 3)


def test_the_op_broadcasts_and_is_differentiable(device):
    check(torch.randn(2, 1, 4, 3, device=device), torch.randn(3, 5, 3, device=device), 1.5, function=OP)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"compute_mode": "fastest"}, ValueError, "'fastest'"),
        ({"compute_mode": None}, ValueError, "None"),
        ({"x1": [[1.0]]}, TypeError, "x1.*list"),
        ({"x2": np.zeros((2, 3))}, TypeError, "x2.*ndarray"),
        ({"p": "2"}, TypeError, "'2'"),
        ({"p": None}, TypeError, "None"),
        ({"p": 2j}, TypeError, "2j"),
        ({"p": torch.ones(2)}, TypeError, "tensor"),
    ],
)
def test_arguments_of_the_wrong_kind(arguments, error, message):
    with pytest.raises(error, match=message):
        cdist(**{"x1": torch.zeros(2, 3), "x2": torch.zeros(2, 3), **arguments})


@pytest.mark.parametrize("function", [cdist, OP], ids=["function", "op"])
@pytest.mark.parametrize("meta", [False, True], ids=["real", "meta"])
def test_bad_values_are_named(device, meta, function):
    x = torch.zeros(4, 3, device="meta" if meta else device)
    for arguments, message in [
        ((x[0], x), r"\(3,\)"),
        ((x, x[0, 0]), r"\(\)"),
        ((x, x[:, :2]), "3 and 2"),
        ((x.expand(2, 4, 3), x.expand(5, 4, 3)), r"\(2, 4, 3\).*\(5, 4, 3\)"),
        ((x.expand(0, 4, 3), x.expand(5, 4, 3)), "do not broadcast"),
        ((x.long(), x.long()), "int64"),
        ((x.bool(), x.bool()), "bool"),
        ((x.cfloat(), x.cfloat()), "complex64"),
        ((x, x.double()), "float32.*float64"),
        ((x.half(), x), "float16.*float32"),
        ((x, x, -1.5), "-1.5"),
        ((x, x, -math.inf), "-inf"),
        ((x, x, math.nan), "nan"),
        ((x[:0], x, -1.0), "-1"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            function(*arguments)
    with pytest.raises(ValueError, match="p is 1"):
        function(x, x, 1.0, squared=True)


def test_mixed_devices(device):
    x, other = torch.zeros(4, 3, device=device), torch.zeros(4, 3, device="meta" if device == "cpu" else "cpu")
    for pair in ((x, other), (other, x)):
        with pytest.raises(RuntimeError, match=f"same device.*{other.device}"):
            cdist(*pair)


@pytest.mark.usefixtures("without_kernels")
def test_devices_without_kernels_go_to_torch(monkeypatch):
    monkeypatch.setattr(
        "torch_cdist_safe._api.fallback.torch_cdist", lambda x1, x2, p, mode: torch.tensor(p + (mode == NO_MM))
    )
    x = torch.zeros(2, 3)
    assert cdist(x, x, 4, NO_MM) == 5
    assert cdist(x, x, 2, NO_MM, squared=True) == 9


@pytest.mark.parametrize("function", [cdist, torch.ops.torch_cdist_safe.cdist, knn], ids=["cdist", "op", "knn"])
def test_sparse_inputs_are_refused_by_name(device, function):
    x = torch.eye(3, device=device)
    with pytest.raises(RuntimeError, match=r"must be dense.*sparse_coo"):
        function(x, x.to_sparse())
    with pytest.raises(RuntimeError, match=r"must be dense.*sparse_coo"):
        cdist(x, x.to_sparse(), metric="cosine")


@every_function
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_p_that_needs_a_derivative_is_refused(function):
    x, p = torch.randn(4, 3), torch.tensor(3.0)

    def call(p):
        function(x, x, p=p)
        return p

    def with_dual_tensor():
        with forward_ad.dual_level():
            call(forward_ad.make_dual(p, p))

    for route in (
        lambda: call(p.clone().requires_grad_()),
        lambda: call(torch.nn.Parameter(p)),
        lambda: torch.func.grad(call)(p),
        lambda: torch.func.jvp(call, (p,), (p,)),
        with_dual_tensor,
    ):
        with pytest.raises(TypeError, match=r"p\.detach"):
            route()


@every_function
@pytest.mark.filterwarnings("ignore:.*nested tensors.*prototype")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_nested_tensors_are_refused_with_the_way_out(device, function, layout, requires_grad):
    clouds = list(points(device, 4, 5, 3))
    nested = torch.nested.nested_tensor(clouds, layout=layout, requires_grad=requires_grad)
    dense = torch.zeros(2, 5, 3, device=device)
    for pair in ((nested, nested), (nested, dense), (dense, nested)):
        for autocast in (False, True):
            with torch.autocast(device, enabled=autocast), pytest.raises(RuntimeError, match=r"nested tensor.*lengths"):
                function(*pair)


@pytest.mark.filterwarnings("ignore:.*nested tensors.*prototype")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.parametrize("metric", [None, "cosine"])
def test_nested_tensors_are_refused_before_they_are_normalised(device, layout, metric):
    nested = torch.nested.nested_tensor(list(points(device, 4, 5, 3)), layout=layout)
    dense = torch.zeros(2, 5, 3, device=device)
    for function in (cdist, knn, nearest_both, lambda a, b, metric: Index(b, metric=metric).knn(a)):
        for pair in ((nested, nested), (nested, dense), (dense, nested)):
            with pytest.raises(RuntimeError, match=r"nested tensor.*lengths"):
                function(*pair, metric=metric)


@pytest.mark.parametrize("dtype2", [torch.int32, torch.int64], ids=str)
def test_int32_lengths(device, dtype2):
    x1, x2 = points(device, 6, 150, 3, batch=(2, 4))
    # Neither is contiguous, and one of them broadcasts.
    lengths1 = torch.tensor([[6, 0], [-1, 3], [2**31 - 1, 1], [2, 5]], device=device, dtype=torch.int32).T
    lengths2 = torch.tensor([150, 9, 0, 9, 3, 9, 141, 9], device=device, dtype=dtype2)[::2]
    x1[1, 1, 3:] = x2[:, 2, 3:] = math.nan
    for k in (2, 140):
        check_knn(x1, x2, k, lengths1=lengths1, lengths2=lengths2)
    check_nearest_both(x2, x1, lengths1=lengths2, lengths2=lengths1)
