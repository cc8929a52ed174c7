"""The rate at which cdist_chunks walks a matrix from host inputs, beside that of cdist on inputs already in place."""

import functools
from collections.abc import Iterable

import torch

from torch_cdist_safe import cdist, cdist_chunks

from .timer import median_time

# The side of the matrix that is walked, the side of the one that cdist computes, and D.
WALKS = {"cuda": [(300_000, 16384, 3), (300_000, 16384, 128)], "cpu": [(30_000, 16384, 3)]}


def _exhaust(chunks: Iterable[object]) -> None:
    for _ in chunks:
        pass


def report_chunks(walks: Iterable[tuple[int, int, int]], device: str, budget: float) -> None:
    print("| M = N | D | Blocks | ms | Pairs a ns | cdist: M = N | cdist: pairs a ns | Share of cdist's rate |")
    print("|---" * 8 + "|")
    for side, small_side, features in walks:
        torch.manual_seed(0)
        x1, x2 = torch.randn(2, side, features)
        chunks = cdist_chunks(x1, x2, device=device)
        walk = functools.partial(_exhaust, chunks)
        whole = functools.partial(cdist, x1[:small_side].to(device), x2[:small_side].to(device))
        walk()
        walk_ms = median_time(walk, device, budget)
        whole()
        rate, plain_rate = side**2 / walk_ms / 1e6, small_side**2 / median_time(whole, device, budget) / 1e6
        cells = side, features, len(chunks), f"{walk_ms:.0f}", f"{rate:.3g}", small_side, f"{plain_rate:.3g}"
        print("|", " | ".join(map(str, cells)), f"| {rate / plain_rate:.0%} |", flush=True)
