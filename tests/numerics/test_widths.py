"""There is no table of supported widths."""

import pytest
import torch

from support.checks import FULL_TYPES, NORMS, check
from torch_cdist_safe import cdist


def unaligned(rows, width, device, dtype):
    """Starts one element into its storage, with NaN before and after every row."""
    padded = torch.full((rows, width + 2), torch.nan, device=device, dtype=dtype)
    return padded[:, 1:-1].normal_()


@pytest.mark.parametrize("p", NORMS)
def test_every_width_with_unaligned_rows(device, p):
    for width in (*range(1, 71), 127, 129, 257, 1023, 4099):
        m, n = (131, 261) if device == "cuda" and width % 3 == 0 else (9, 33)
        dtype = torch.float64 if width % 5 == 2 else torch.float32
        x1, x2 = unaligned(m, width, device, dtype), unaligned(n, width, device, dtype)
        with_grad, _, _ = check(x1, x2, p)
        assert torch.equal(with_grad, cdist(x1, x2, p)), f"requires_grad changed the values at D={width}"


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
def test_every_low_dim_width_on_large_tiles(gpu, dtype):
    for width in range(1, 19):
        x1, x2 = unaligned(1155, width, gpu, dtype), unaligned(2051 + width, width, gpu, dtype)
        check(x1, x2)
        if width % 3 == 1:
            x1[::100] *= 1e-15 if dtype == torch.float32 else 1e-150  # too small for the fast path
            check(x1, x2)


def test_contiguous_rows_at_every_alignment(device):
    for width in (4, 32, 512):
        for offset in range(4):
            storage = torch.randn(offset + 70 * width, device=device)
            x1, x2 = storage[offset:].view(70, width).split([1 + 11 * offset, 69 - 11 * offset])
            for p in (1, 2):
                check(x1, x2, p)
