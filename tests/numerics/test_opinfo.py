"""The samples with which PyTorch tests its own cdist and pdist."""

import pytest
import torch

from support.checks import FULL_TYPES, check, check_pdist
from torch_cdist_safe import cdist


@pytest.fixture(scope="module")
def op_infos():
    pytest.importorskip("expecttest")
    # Importing these would otherwise forbid setting torch.backends flags for the rest of the process.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in op_db}


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
def test_cdist(op_infos, device, dtype):
    samples = list(op_infos["cdist"].sample_inputs(device, dtype))
    assert samples
    for sample in samples:
        x2, p, compute_mode = sample.args
        result, *_ = check(sample.input, x2, p, compute_mode=compute_mode)
        assert result.shape == torch.cdist(sample.input, *sample.args).shape
        assert torch.equal(result, cdist(sample.input, *sample.args, **sample.kwargs))


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
def test_pdist(op_infos, device, dtype):
    samples = list(op_infos["nn.functional.pdist"].sample_inputs(device, dtype))
    assert samples
    for sample in samples:
        check_pdist(sample.input, *sample.args, **sample.kwargs)
