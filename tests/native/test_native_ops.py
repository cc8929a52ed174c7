"""torch.ops exposes the native ops, so they refuse any tensor that would take a kernel out of bounds."""

import math

import pytest
import torch

from support import oracle, reductions
from support.allocations import allocating_with, poisoned
from support.checks import HALF_TYPES, check, check_pdist, points, tiny_limits
from support.neighbours import assert_edge_gradients, check_knn, check_nearest_both
from torch_cdist_safe import cdist, knn
from torch_cdist_safe._native import C

OPS = torch.ops.torch_cdist_safe


def assert_refused(op, good, faults):
    x1, x2 = good["x1"], good["x2"]
    shared = [
        ({"x1": x1[0]}, "at least 2 dimensions"),
        ({"x1": x1.long(), "x2": x2.long()}, "torch.int64"),
        ({"x2": x2.double()}, "torch.float32 and torch.float64"),
        ({"x2": x2[:, :2]}, "3 and 2"),
        ({"x1": x1.expand(2, 4, 3), "x2": x2.expand(3, 5, 3)}, "broadcast"),
        ({"p": -1.0}, "negative"),
    ]
    if x1.is_cuda:
        shared.append(({"x2": x2.cpu()}, "cuda:0 and cpu"))
    for change, message in shared + faults:
        with pytest.raises(RuntimeError, match=message):
            op(**{**good, **change})


def test_backward_refuses_bad_tensors(device):
    x1, x2 = points(device, 4, 5, 3)
    weights, distances = torch.randn(4, 5, device=device), oracle.distances(x1, x2).float()
    good = {"upstream": weights, "x1": x1, "x2": x2, "distances": distances, "p": 2.0, "allow_mm": True}
    good |= {"squared": False, "need1": True, "need2": True}
    faults = [
        ({"upstream": weights[:3]}, r"\(4, 5\), but has \(3, 5\)"),
        ({"upstream": weights.double()}, "torch.float64"),
        ({"upstream": weights.int()}, "torch.int32"),
        ({"distances": distances.mT}, r"\(5, 4\)"),
        ({"distances": distances.double()}, "torch.float64"),
    ]
    assert_refused(OPS._cdist_backward, good, faults)
    for given in (distances, None):
        oracle.assert_gradients(OPS._cdist_backward(**{**good, "distances": given}), x1, x2, weights)


def search_backward_arguments(device):
    x1, x2 = points(device, 4, 5, 3)
    distances, indices = knn(x1, x2, 2)
    lists = {"grad_output1": torch.randn_like(distances), "distances1": distances, "indices1": indices}
    lists |= dict.fromkeys(("grad_output2", "distances2", "indices2"))
    return {"x1": x1, "x2": x2, **lists, "p": 2.0, "squared": False, "need1": True, "need2": True}


def test_search_backward_refuses_bad_tensors(device):
    good = search_backward_arguments(device)
    weights, distances, indices = good["grad_output1"], good["distances1"], good["indices1"]
    faults = [
        ({"grad_output1": weights[:3]}, r"\(4, 2\), but has \(3, 2\)"),
        ({"grad_output1": weights.half()}, "torch.float16"),
        ({"distances1": None}, "needs the distances"),
        ({"distances1": distances[:, :1]}, r"\(4, 1\)"),
        ({"distances1": distances.double()}, "torch.float64"),
        ({"indices1": indices[:3]}, r"\(3, 2\)"),
        ({"indices1": indices.int()}, "torch.int32"),
        ({"grad_output2": weights}, "needs their indices"),
        ({"grad_output2": weights, "distances2": distances, "indices2": indices}, r"\(5, 2\)"),
    ]
    assert_refused(OPS._search_backward, good, faults)


@pytest.mark.sanitize
def test_an_index_out_of_range_is_no_edge(device):
    good = search_backward_arguments(device)
    indices = good["indices1"].mT.contiguous().mT
    indices[0, 0], indices[1, 1], indices[2, 0] = 5, 2**62, -(2**63)
    gradients = OPS._search_backward(**{**good, "indices1": indices})
    valid = indices.where((indices >= 0) & (indices < 5), -1)
    assert_edge_gradients(gradients, good["x1"], good["x2"], (good["grad_output1"], valid))


@pytest.mark.parametrize("shape", [(131, 67, 3), (1031, 1029, 3), (5, 7, 40003), (1, 333, 70), (3, 40003, 7)], ids=str)
def test_kernels_stay_inside_what_they_allocate(device, shape):
    margin, surroundings = 1024, []

    def with_margins(like, sizes, dtype):
        surroundings.append(torch.full((math.prod(sizes) + 2 * margin,), 77, dtype=dtype, device=like.device))
        inner = surroundings[-1][margin:-margin].copy_(poisoned(like, sizes, dtype).flatten())
        return like.new_empty(0, dtype=dtype).set_(inner.untyped_storage(), margin, sizes)

    with allocating_with(with_margins), tiny_limits():
        for dtype in (torch.float32, torch.float16):
            x1, x2 = points(device, *shape, dtype)
            check(x1, x2)
            check_pdist(x1)
            check_nearest_both(x1, x2)
            for k in (33, 140):
                check_knn(x1, x2, k)
            for call in (reductions.kernel_call, reductions.logsumexp_call):
                reductions.both_passes(call, (x1, x2, x2[:, 0], x1.new_ones(())))
    assert len(surroundings) > 20
    assert all((tensor[:margin] == 77).all() and (tensor[-margin:] == 77).all() for tensor in surroundings)


def test_torchs_own_allocator_gives_ordinary_tensors(device):
    with allocating_with(None):
        for dtype in (torch.float32, torch.float64, *HALF_TYPES):
            x1, x2 = points(device, 30, 40, 8, dtype, batch=(2,))
            result, *_ = check(x1, x2, 3)
            check_knn(x1, x2, 3)
            assert result.resize_(5000).untyped_storage().nbytes() == 5000 * dtype.itemsize


@pytest.mark.parametrize("first_row", [0, 2])
def test_a_tensor_whose_storage_was_freed_is_refused(device, first_row):
    x1, x2 = (x[first_row:] for x in points(device, 5, 7, 3))
    x2.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="x2 has no storage"):
        cdist(x1, x2)


@pytest.mark.skipif(bool(C.cuda_version) or not torch.cuda.is_available(), reason="needs a GPU and a CPU-only build")
def test_build_without_kernels_for_the_gpu_says_how_to_rebuild():
    with pytest.raises(RuntimeError, match="nvcc"):
        OPS.cdist(*points("cuda", 2, 3, 4))
