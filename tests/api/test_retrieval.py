"""The arguments of the named metrics and the labels, and both under torch's transforms."""

import pytest
import torch

from support.checks import points
from support.devices import cpu_without_kernels
from support.spatial import assert_same_bits
from torch_cdist_safe import Index, cdist, cdist_chunks, knn, nearest_both, pdist, radius

X, LABELS = torch.ones(4, 2), torch.arange(4)
NAMES = "minkowski, euclidean, sqeuclidean, cityblock, manhattan, chebyshev, hamming, cosine, correlation"

REFUSED = [
    (lambda: cdist(X, X, metric="cos"), ValueError, f"one of {NAMES}, but is 'cos'"),
    (lambda: knn(X, X, metric=len), ValueError, f"one of {NAMES}, inner_product, but is <built-in"),
    (lambda: pdist(X, metric="inner_product"), ValueError, "but is 'inner_product'"),
    (lambda: nearest_both(X, X, metric="inner_product"), ValueError, "but is 'inner_product'"),
    (lambda: Index(X, metric="inner_product").radius(X, 1), ValueError, "but is 'inner_product'"),
    (lambda: cdist_chunks(X, X, 1, metric="cityblock"), ValueError, "takes p=1.0, but the metric is 'cityblock'"),
    (lambda: knn(X, X, squared=True, metric="euclidean"), ValueError, "takes squared=True, but the metric is 'euclid"),
    (lambda: cdist(X, X, metric="inner_product"), ValueError, "Only knn takes that one"),
    (lambda: Index(X, 3, metric="cosine"), ValueError, "takes p=3.0, but the metric is 'cosine'"),
    (
        lambda: radius(X, X, 1, metric="cosine", cell=torch.eye(2)),
        ValueError,
        "Euclidean distance, but the metric is 'cosine'",
    ),
    (lambda: cdist(X, X.half(), metric="cosine"), RuntimeError, "same dtype, but are torch.float32 and torch.float16"),
    (lambda: knn(X[:, :0], X[:, :1], metric="cosine"), RuntimeError, "columns, but have 0 and 1"),
    (lambda: cdist(X.int(), X.int(), metric="cosine"), RuntimeError, "but are torch.int32"),
    (lambda: pdist(X[0], metric="cosine"), RuntimeError, r"2 dimensions, but has shape \(2,\)"),
    (lambda: knn(X, X, labels1=LABELS), ValueError, "come together, but labels2 is None"),
    (lambda: knn(X, X, labels1=LABELS, labels2=LABELS.float()), RuntimeError, "labels2 must be integers.*float32"),
    (lambda: knn(X, X, labels1=LABELS[:1], labels2=LABELS), RuntimeError, r"labels1 must have shape \(4,\).*\(1,\)"),
    (lambda: knn(X, X, labels1=LABELS, labels2=LABELS.expand(2, 4)), RuntimeError, r"labels2 must .* has \(2, 4\)"),
    (lambda: knn(X, X, labels1=[0] * 4, labels2=LABELS), TypeError, "labels1 must be a Tensor"),
    (lambda: Index(X, labels2=LABELS[:3]), RuntimeError, r"labels2 must have shape \(4,\).*\(3,\)"),
    (lambda: Index(X).knn(X, labels1=LABELS), ValueError, "come together, but labels2 is None"),
    (lambda: Index(X, ptr2=LABELS[:1] + 4 * LABELS[:2]).knn(X), ValueError, "come together, but ptr1 is None"),
    (lambda: Index(X, metric="cosine").knn(X.double()), RuntimeError, "same dtype"),
    (lambda: Index([[1.0]]), TypeError, "x2 must be a Tensor"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
    with cpu_without_kernels(), pytest.raises(error, match=message):
        call()


def test_a_minibatch_is_searched_in_its_own_database(device):
    database, rows = torch.randn(200, 8, device=device), torch.tensor([150, 3, 77], device=device)
    found = knn(database[rows], database, 5, labels1=rows, labels2=torch.arange(200, device=device))
    assert torch.equal(found.indices, knn(database, database, 5, exclude_self=True).indices[rows])


class Retrieval(torch.nn.Module):
    def forward(self, x1, x2, labels1, labels2):
        return (
            cdist(x1, x2, metric="correlation"),
            pdist(x1, metric="cosine"),
            cdist(x1, x2, metric="hamming"),
            knn(x1, x2, 3, metric="inner_product", labels1=labels1, labels2=labels2).distances,
            nearest_both(x1, x2, metric="cosine").distances2,
            radius(x1, x2, 2, metric="cosine", capacity=5).distances,
        )


def inputs_of(device, m=5, n=9, dtype=torch.float32):
    labels = (torch.arange(rows, device=device) % 3 for rows in (m, n))
    return *(x.requires_grad_() for x in points(device, m, n, 4, dtype)), *labels


def with_gradients(function, inputs):
    results = function(*inputs)
    return results, torch.autograd.grad(sum(x.square().sum() for x in results), inputs[:2])


def test_compile_export_and_fx(device, fresh_compiler):
    compiled = torch.compile(Retrieval(), fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = inputs_of(device)
    for function in (compiled, torch.export.export(Retrieval(), inputs).module(), torch.fx.symbolic_trace(Retrieval())):
        torch.testing.assert_close(with_gradients(function, inputs), with_gradients(Retrieval(), inputs))


@pytest.mark.parametrize("is_exported", [False, True])
def test_autocast_gives_the_results_of_float32(device, is_exported):
    x1, x2, *labels = inputs = inputs_of(device, dtype=torch.bfloat16)
    model = torch.export.export(Retrieval(), inputs).module() if is_exported else Retrieval()
    assert {x.dtype for x in model(*inputs)} == {torch.bfloat16}
    with torch.autocast(device):
        found, mixed = model(*inputs), Retrieval()(x1, x2.float(), *labels)
    assert_same_bits((*found, *mixed), 2 * Retrieval()(x1.float(), x2.float(), *labels))


@pytest.mark.parametrize("dims", [(0, None, 0, None), (None, 0, None, None), (None, None, 1, 0)])
def test_vmap(device, dims):
    samples = [[x.detach() for x in inputs_of(device)] for _ in range(3)]
    for place, sample in enumerate(samples):
        sample[2:] = (labels.roll(place) for labels in sample[2:])
    samples = [
        [first if dim is None else x for x, first, dim in zip(sample, samples[0], dims, strict=True)]
        for sample in samples
    ]
    inputs = [
        x[0] if dim is None else torch.stack(x, dim) for x, dim in zip(zip(*samples, strict=True), dims, strict=True)
    ]
    expected = [torch.stack(parts) for parts in zip(*(Retrieval()(*sample) for sample in samples), strict=True)]
    torch.testing.assert_close(list(torch.vmap(Retrieval(), dims)(*inputs)), expected)
