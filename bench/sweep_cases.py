"""Random workloads that nobody tuned for. A longer list with the same seed begins with the shorter one."""

import math
import random
from typing import NamedTuple, TypeVar

import torch

from .datasets import DATASETS
from .peers import torch_uses_matmul
from .workloads import NO_LOSS, Workload

T = TypeVar("T")


class _Limits(NamedTuple):
    pairs: int
    work: int  # pairs times features
    rows: int  # of both inputs
    elements: int  # rows times features


# By device, and by whether torch.cdist takes its matrix product. They keep a call within tens of milliseconds, and
# torch's direct kernels far from the end of their 32-bit indices.
_LIMITS = {
    ("cuda", True): _Limits(2**27, 2**35, 2**21, 2**26),
    ("cuda", False): _Limits(2**23, 2**29, 2**21, 2**26),
    ("cpu", True): _Limits(2**21, 2**28, 2**16, 2**21),
    ("cpu", False): _Limits(2**18, 2**22, 2**16, 2**21),
}
_LEAST_PAIRS = {"cuda": 2**12, "cpu": 2**6}
_MOST_FEATURES, _MOST_BATCHES = 2048, 1024
_BATCHED_SHARE, _SELF_SHARE = 0.25, 0.2

# Each with its weight.
_NORMS = {2: 12, 1: 3, math.inf: 2, 3: 1, 1.5: 1, 0.5: 0.5, 0: 0.5}
_DTYPES = {torch.float32: 11, torch.float64: 4, torch.bfloat16: 3, torch.float16: 2}
_DATA = dict.fromkeys(DATASETS, 1) | {"normal": 3}


def _choose(source: random.Random, weights: dict[T, float] | dict[T, int]) -> T:
    return source.choices(list(weights), list(weights.values()))[0]


def _log_uniform(source: random.Random, least: int, most: int) -> int:
    return round(least * (most / least) ** source.random())


def _case(source: random.Random, name: str, device: str) -> Workload:
    p, dtype, data = _choose(source, _NORMS), _choose(source, _DTYPES), _choose(source, _DATA)
    is_batched, is_self = source.random() < _BATCHED_SHARE, source.random() < _SELF_SHARE
    while True:
        b = _log_uniform(source, 2, _MOST_BATCHES) if is_batched else 1
        pairs = max(1, _log_uniform(source, _LEAST_PAIRS[device], _LIMITS[device, p == 2].pairs) // b)
        m = round(pairs ** (0.5 if is_self else source.triangular()))
        n = m if is_self else max(1, pairs // m)
        d = _log_uniform(source, 1, _MOST_FEATURES)
        case = Workload(name, (b, m, None if is_self else n, d), p, NO_LOSS, dtype, data=data)
        limits = _LIMITS[device, torch_uses_matmul(case)]
        sizes = b * m * n, case.work, b * (m + n), b * (m + n) * d
        if all(size <= limit for size, limit in zip(sizes, limits, strict=True)):
            return case


def random_cases(count: int, seed: int, device: str) -> list[Workload]:
    source = random.Random(seed)
    return [_case(source, str(number), device) for number in range(count)]
