"""torch.ops exposes the native ops, so they refuse any tensor that would take a kernel out of bounds."""

import pytest
import torch

from support import oracle
from support.checks import MIB, points
from support.neighbours import assert_neighbours
from torch_cdist_safe._extension import C, native_backward, native_forward, native_search

OPTIONS = {"p": 2.0, "allow_mm": True, "squared": False, "condensed": False, "launch_ms": 100.0, "workspace_bytes": MIB}


def shared_arguments(device):
    x1, x2 = points(device, 4, 5, 3)
    return {"x1": x1, "x2": x2, "workspace": x1.new_empty(MIB, dtype=torch.uint8), **OPTIONS}


def shared_faults(good):
    x1, x2, workspace = good["x1"], good["x2"], good["workspace"]
    return [
        ({"x1": x1[0]}, "at least 2 dimensions"),
        ({"x1": x1.long()}, "floating-point"),
        ({"x1": x1.half(), "x2": x2.half()}, "float32 or float64"),
        ({"x2": x2.double()}, "8-byte"),
        ({"x2": x2[:, :2]}, "features"),
        ({"x1": x1.mT.contiguous().mT}, "adjacent"),
        ({"x1": x1.expand(2, 4, 3), "x2": x2.expand(3, 5, 3)}, "broadcast"),
        ({"x2": x2.to("meta" if x2.is_cpu else "cpu")}, "device"),
        ({"workspace": workspace[1:]}, "aligned"),
        ({"workspace": workspace[::2]}, "contiguous"),
        ({"workspace": workspace.view(torch.float32)}, "uint8"),
        ({"p": -1.0}, "negative"),
        ({"p": 1.0, "squared": True}, "needs p=2"),
        ({"launch_ms": 0.0}, "launch_ms"),
        ({"workspace_bytes": 0}, "workspace_bytes"),
    ]


def assert_refused(op, good, faults):
    for change, message in shared_faults(good) + faults:
        with pytest.raises(RuntimeError, match=message):
            op(**{**good, **change})


def test_forward_refuses_bad_tensors(device):
    out = torch.full((4, 5), torch.nan, device=device)
    good = {**shared_arguments(device), "out": out}
    faults = [
        ({"out": out[:3]}, "sizes"),
        ({"out": out[None]}, "sizes"),
        ({"out": out.new_empty(5, 4).mT}, "contiguous"),
        ({"out": out[:1].expand(4, 5)}, "contiguous"),
        ({"out": out.double()}, "8-byte"),
        ({"out": out.int()}, "floating-point"),
        ({"condensed": True}, "one tensor"),
    ]
    assert_refused(native_forward, good, faults)
    assert out.isnan().all()
    assert native_forward(**good) == 0
    oracle.assert_values(out, good["x1"], good["x2"])


def test_backward_refuses_bad_tensors(device):
    good = shared_arguments(device)
    x1, x2 = good["x1"], good["x2"]
    upstream, distances = torch.randn(4, 5, device=device), oracle.distances(x1, x2).float()
    grad1, grad2 = torch.full_like(x1, torch.nan), torch.full_like(x2, torch.nan)
    good |= {"upstream": upstream, "distances": distances, "grad1": grad1, "grad2": grad2}
    faults = [
        ({"upstream": upstream[:3]}, "sizes"),
        ({"upstream": upstream.double()}, "8-byte"),
        ({"distances": None}, "needs the distances"),
        ({"distances": distances.mT}, "sizes"),
        ({"grad1": grad2}, "sizes"),
        ({"grad2": grad2.double()}, "8-byte"),
        ({"grad1": grad1[:1].expand(4, 3)}, "contiguous"),
        ({"condensed": True}, "one tensor"),
    ]
    assert_refused(native_backward, good, faults)
    assert native_backward(**good) == 0
    oracle.assert_gradients((grad1, grad2), x1, x2, upstream)


def test_search_refuses_bad_tensors(device):
    distances, indices = torch.full((4, 2), torch.nan, device=device), torch.full((4, 2), -7, device=device)
    length, elsewhere = torch.tensor(3, device=device), "meta" if device == "cpu" else "cpu"
    good = {**shared_arguments(device), "distances": distances, "indices": indices, "exclude_self": False}
    good |= {"lengths1": None, "lengths2": length}
    del good["condensed"]
    faults = [
        ({"distances": distances[:, :0], "indices": indices[:, :0]}, "from 1 to 128, but is 0"),
        ({"distances": distances.new_empty(4, 129), "indices": indices.new_empty(4, 129)}, "but is 129"),
        ({"distances": distances[:3]}, "sizes"),
        ({"distances": distances.new_empty(2, 4).mT}, "contiguous"),
        ({"distances": distances.half()}, "2-byte"),
        ({"distances": distances.double()}, "8-byte"),
        ({"indices": indices.new_empty(4, 1)}, "sizes"),
        ({"indices": indices[:1].expand(4, 2)}, "contiguous"),
        ({"indices": indices.int()}, "int64"),
        ({"indices": indices.to(elsewhere)}, "device"),
        ({"lengths1": length[None]}, "sizes"),
        ({"lengths2": length.int()}, "int64"),
        ({"lengths2": length.to(elsewhere)}, "device"),
    ]
    assert_refused(native_search, good, faults)
    assert distances.isnan().all() and (indices == -7).all()
    assert native_search(**good) == 0
    assert_neighbours((distances, indices), good["x1"], good["x2"], 2, lengths2=length)


def test_search_stays_inside_its_lists_and_workspace(device):
    margin, options = 4096, (2.0, True, False, False, 100.0, MIB)
    for m, n, d, k in ((131, 67, 3, 1), (67, 1029, 3, 128), (3, 40003, 7, 33), (70, 333, 70, 5)):
        x1, x2 = points(device, m, n, d)
        around = [
            torch.full((2 * margin + m * k,), -7, device=device, dtype=dtype) for dtype in (x1.dtype, torch.int64)
        ]
        lists = [tensor[margin:-margin].view(m, k) for tensor in around]
        needed = native_search(x1, x2, None, None, *lists, None, *options)
        workspace = torch.full((needed + margin,), 0xFF, dtype=torch.uint8, device=device)
        assert native_search(x1, x2, None, None, *lists, workspace[:needed], *options) == 0
        assert all((tensor[:margin] == -7).all() and (tensor[-margin:] == -7).all() for tensor in around)
        assert (workspace[needed:] == 0xFF).all()
        assert_neighbours(lists, x1, x2, k)


def test_kernels_stay_inside_their_output_and_workspace(device):
    margin = 4096
    for m, n, d in ((131, 67, 3), (1031, 1029, 3), (5, 7, 40003), (1, 333, 70)):
        x1, x2 = points(device, m, n, d)
        for offset in (margin, margin + 1):
            around = torch.full((offset + m * n + margin,), -1.0, device=device)
            out = around[offset:-margin].view(m, n)
            needed = native_forward(x1, x2, out, None, **OPTIONS)
            workspace = torch.full((needed + margin,), 0xFF, dtype=torch.uint8, device=device)
            assert native_forward(x1, x2, out, workspace[:needed], **OPTIONS) == 0
            assert (around[:offset] == -1).all() and (around[-margin:] == -1).all()
            assert (workspace[needed:] == 0xFF).all()
            oracle.assert_values(out, x1, x2)


@pytest.mark.skipif(bool(C.cuda_version) or not torch.cuda.is_available(), reason="needs a GPU and a CPU-only build")
def test_build_without_kernels_for_the_gpu_says_how_to_rebuild():
    with pytest.raises(RuntimeError, match="nvcc"):
        torch.ops.torch_cdist_safe.cdist(*points("cuda", 2, 3, 4))
