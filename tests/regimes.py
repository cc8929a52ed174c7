"""Shapes that between them reach every kernel, each with ragged edges."""

import math

import torch

from support import points

# B, M, N, D
REGIMES = {
    "large-tiles": (1, 2101, 2304, 19),
    "large-tiles-odd-columns": (1, 2100, 2307, 17),
    "narrow-aligned": (1, 2099, 2312, 4),
    "narrow-shifted-stores": (1, 2100, 2307, 3),
    "batched-shifted-stores": (3, 1031, 1029, 9),
    "medium-tiles": (2, 517, 650, 37),
    "medium-narrow": (3, 301, 333, 16),
    "one-feature": (1, 203, 1031, 1),
    "few-rows": (1, 13, 40009, 21),
    "few-columns": (1, 40009, 13, 21),
    "few-rows-narrow": (1, 7, 30011, 2),
    "small-tiles": (37, 15, 14, 70),
    "one-row": (1, 1, 5003, 131),
    "one-column": (1, 5003, 1, 132),
    "tiny-batches": (3001, 5, 7, 2),
    "small-batches": (2003, 20, 21, 3),
    "tiny-wide-batches": (1001, 3, 2, 35),
    "long-rows": (1, 5, 7, 40003),
    "more-long-rows": (2, 33, 17, 9001),
    "one-pair": (1, 1, 1, 100003),
}

# One of each family, for tests that vary something else.
FAMILIES = ("narrow-shifted-stores", "medium-tiles", "few-rows", "one-row", "tiny-batches", "long-rows")

_MOST_CPU_WORK = 150_000


def regime_shape(name, device):
    """On a CPU the largest sizes shrink until the oracle is quick."""
    shape = list(REGIMES[name])
    while device == "cpu" and math.prod(shape) > _MOST_CPU_WORK:
        shape[shape.index(max(shape))] = max(shape) * 2 // 3 | 1
    return shape


def regime_points(name, device, dtype=torch.float32):
    b, m, n, d = regime_shape(name, device)
    return points(device, m, n, d, dtype, (b,) if b > 1 else ())
