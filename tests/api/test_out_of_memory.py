"""Whichever allocation fails, the error has torch's type, nothing is left behind, and the same call then works."""

import weakref

import pytest
import torch

from support.regimes import regime_points
from torch_cdist_safe import cdist, knn, pdist

FUNCTIONS = {
    "cdist": cdist,
    "half": lambda x1, x2: cdist(x1.half(), x2.half(), 3),
    "pdist": lambda x1, x2: pdist(torch.cat([x1, x2])),
    "knn": lambda x1, x2: knn(x1, x2, 3).distances,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_allocation_fails_in_turn(device, replace_allocate, name):
    leaves = [x.requires_grad_() for x in regime_points("long-rows", device)]
    allocated, failing = [], None

    def with_one_failure(allocate):
        def allocate_or_fail(like, shape, dtype=None):
            tensor = allocate(like, (2**50,) if len(allocated) == failing else shape, dtype)
            allocated.append(weakref.ref(tensor))
            return tensor

        return allocate_or_fail

    def passes():
        allocated.clear()
        result = FUNCTIONS[name](*leaves)
        return result, *torch.autograd.grad(result.sum(), leaves)

    expected = passes()
    replace_allocate(with_one_failure)
    passes()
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
