"""Shapes that between them reach every kernel, each with partial tiles at its edges."""

import math

import torch

from support.checks import points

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

# Planned for so few SMs, these reach the same kernels and tiles, with work that racecheck can follow.
FEW_SMS = 2
MINIATURES = {
    "large-tiles": (1, 250, 255, 35),
    "narrow-aligned": (1, 253, 256, 4),
    "narrow-shifted-stores": (1, 260, 267, 4),
    "batched-shifted-stores": (2, 259, 1028, 3),
    "short-shifted-stores": (1, 130, 518, 9),
    "medium-tiles": (2, 61, 120, 37),
    "medium-narrow": (3, 75, 83, 16),
    "compensated-sums": (1, 61, 70, 300),
    "few-rows": (1, 13, 1009, 21),
    "few-columns": (1, 1009, 13, 21),
    "few-rows-narrow": (1, 7, 1011, 2),
    "small-squares": (3, 34, 17, 9),
    "thin-cloud": (1, 148, 17, 4),
    "small-tiles": (9, 15, 14, 70),
    "one-row": (1, 1, 503, 131),
    "tiny-batches": (301, 5, 7, 2),
    "small-batches": (53, 20, 21, 3),
    "tiny-wide-batches": (31, 3, 2, 35),
    "long-rows": (1, 5, 7, 4003),
    "more-long-rows": (1, 33, 17, 2001),
    "one-pair": (1, 1, 1, 10003),
}

_MAX_CPU_WORK = 150_000


def regime_shape(name, device, shapes=REGIMES):
    """On a CPU the largest sizes shrink until the oracle is quick."""
    shape = list(shapes[name])
    while device == "cpu" and math.prod(shape) > _MAX_CPU_WORK:
        shape[shape.index(max(shape))] = max(shape) * 2 // 3 | 1
    return shape


def regime_points(name, device, dtype=torch.float32, shapes=REGIMES):
    b, m, n, d = regime_shape(name, device, shapes)
    return points(device, m, n, d, dtype, (b,) if b > 1 else ())


# N, k and the kernel that merges the splits, for two queries of two features.
SPLIT_SEARCHES = [(40_000, 40, "merge_runs"), (1_000_000, 40, "merge_lists")]
