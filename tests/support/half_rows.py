"""Rows of a half type that are hard to read in place."""

import torch

from support.checks import points

ANGLES = ("cosine", "correlation")

LAYOUTS = {
    "batches": lambda x: x,
    "unaligned": lambda x: x[..., 1:-2],
    "every other row": lambda x: x[..., ::2, :],
    "some rows of each matrix": lambda x: x[..., 5:, :],
    "swapped batches": lambda x: x.transpose(0, 1)[:2, :1],
    "a repeated matrix": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "a repeated row": lambda x: x[..., :1, :].expand(x.shape),
    "one matrix": lambda x: x[1, 2],
    "features apart": lambda x: x[..., ::2],
    "narrow": lambda x: x[..., :3],
    "no features": lambda x: x[..., :0],
    "no rows": lambda x: x[..., :0, :],
}


def awkward_rows(device, dtype, m, n, d):
    """Float32 queries, some nearly or exactly parallel to rows, and rows of every size with zeros, offsets and NaN."""
    x1, x2 = points(device, m, n, d)
    info = torch.finfo(dtype)
    x2[1::5] += 60
    x2[2], x2[3], x2[n - 1] = 0, 0.1, 0
    for row, size in ((4, info.max), (5, info.smallest_normal / 4), (7, info.smallest_normal)):
        x2[row] = x2[row] / x2[row].abs().max() * size
    x2 = x2.to(dtype)
    x1[::2] = x2[torch.arange(0, m, 2).add(1) % n].float()
    x1[::4] *= 1 + 1e-4 * torch.randn_like(x1[::4])
    x1[m - 1, 0] += 1
    return x1, x2
