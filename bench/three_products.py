"""A peer: distances from three TF32 products, in Triton. It has the arithmetic of cuVS, and no guard."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE, _STEP, _PATCH_ROWS = 128, 32, 16


@triton.jit  # type: ignore[untyped-decorator]
def _distances(  # type: ignore[no-untyped-def]
    x, y, x_norms, y_norms, out, m, n, d,  # noqa: ANN001
    TILE: tl.constexpr, STEP: tl.constexpr, PATCH_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    per_patch = PATCH_ROWS * tl.cdiv(n, TILE)
    top = tl.program_id(0) // per_patch * PATCH_ROWS
    height = tl.minimum(tl.cdiv(m, TILE) - top, PATCH_ROWS)
    index = tl.program_id(0) % per_patch
    i = (top + index % height) * TILE + tl.arange(0, TILE)
    j = index // height * TILE + tl.arange(0, TILE)
    dots = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, d, STEP):
        k = first + tl.arange(0, STEP)
        a = tl.load(x + i[:, None] * d + k[None, :], (i[:, None] < m) & (k[None, :] < d), 0.0)
        b = tl.load(y + j[None, :] * d + k[:, None], (j[None, :] < n) & (k[:, None] < d), 0.0)
        dots = tl.dot(a, b, dots, input_precision="tf32x3")
    squares = tl.load(x_norms + i, i < m)[:, None] + tl.load(y_norms + j, j < n)[None, :] - 2 * dots
    where = out + i[:, None].to(tl.int64) * n + j[None, :]
    tl.store(where, tl.sqrt(tl.maximum(squares, 0.0)), (i[:, None] < m) & (j[None, :] < n))


def cdist(x1: Tensor, x2: Tensor) -> Tensor:
    """For contiguous float32 matrices."""
    (m, d), n = x1.shape, len(x2)
    out = torch.empty(m, n, device=x1.device)
    grid = (triton.cdiv(m, _TILE) * triton.cdiv(n, _TILE),)
    norms = x1.square().sum(1), x2.square().sum(1)
    _distances[grid](x1, x2, *norms, out, m, n, d, _TILE, _STEP, _PATCH_ROWS, num_warps=8, num_stages=3)
    return out
