"""Whichever allocation fails, the error has torch's type, nothing is left behind, and the same call then works."""

import weakref

import pytest
import torch

from support.allocations import allocating_with, poisoned
from support.regimes import regime_points
from torch_cdist_safe import cdist, knn, pdist

FUNCTIONS = {
    "cdist": cdist,
    "half": lambda x1, x2: cdist(x1.half(), x2.half(), 3),
    "pdist": lambda x1, x2: pdist(torch.cat([x1, x2])),
    "knn": lambda x1, x2: knn(x1, x2, 3).distances,
    "long-lists": lambda x1, x2: knn(x1.half(), x2.half(), 130).distances[:, :3],
    "forward-mode": lambda x1, x2: torch.func.jvp(cdist, (x1, x2), (x1, x2))[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_allocation_fails_in_turn(device, name):
    leaves = [x.requires_grad_() for x in regime_points("long-rows", device)]
    allocated, failing = [], None

    def allocate_or_fail(like, sizes, dtype):
        tensor = poisoned(like, (2**50,) if len(allocated) == failing else sizes, dtype)
        allocated.append(weakref.ref(tensor))
        return tensor

    def passes():
        allocated.clear()
        with allocating_with(allocate_or_fail):
            result = FUNCTIONS[name](*leaves)
            return result, *torch.autograd.grad(result.sum(), leaves)

    expected = passes()

    count = len(allocated)
    assert count >= 2, "forward and backward must both allocate"
    for attempt in range(count):
        failing = attempt
        with pytest.raises(torch.OutOfMemoryError):
            passes()
        if device == "cpu":  # a GPU's backward thread lets go of the error in its own time
            assert all(tensor() is None for tensor in allocated)
        failing = None
        assert all(map(torch.equal, passes(), expected))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_the_error_keeps_its_type_in_every_mode(device, fresh_compiler, backend, mode):
    def too_many(x):
        return knn(x, x, 2**40).indices

    function = torch.compile(too_many, fullgraph=True, backend=backend) if backend else too_many
    with allocating_with(None), mode(), pytest.raises(torch.OutOfMemoryError, match=rf"\(40, {2**40}\)"):
        function(torch.randn(40, 3, device=device))
