"""Prints the build and the device, then times and checks one call of each family of functions beside plain torch."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import cdist, kernel_matmul, knn, limits, logsumexp, radius
from ._api.devices import why_no_kernels
from ._native import C

Function = Callable[[Tensor, Tensor], Tensor]

_ROWS = {"cuda": 8192, "cpu": 1024}
_CHECKED_ROWS = 8
_SECONDS_PER_TIMING = 0.05
_K, _R = 10, 0.2
_LINE = "{:<22}{:>4}{:>17}{:>17}{:>17}{:>17}"
_REBUILD = "run `TORCH_CDIST_SAFE_CUDA=1 pip install -e .` in the checkout"


class Family(NamedTuple):
    title: str
    width: int
    ours: Function
    plain: Callable[[Function, Tensor, Tensor], Tensor]  # the same result from torch's ops and a Euclidean cdist


def _nearest(matrix: Tensor) -> Tensor:
    return matrix.topk(_K, largest=False).values


def _within(matrix: Tensor) -> Tensor:
    return matrix[matrix <= _R]


def _cosine_distances(x1: Tensor, x2: Tensor) -> Tensor:
    return 1 - torch.nn.functional.normalize(x1) @ torch.nn.functional.normalize(x2).T


_FAMILIES = (
    Family("cdist", 3, cdist, lambda euclidean, x1, x2: euclidean(x1, x2)),
    Family(
        f"knn, k={_K}",
        16,
        lambda x1, x2: knn(x1, x2, _K).distances,
        lambda euclidean, x1, x2: _nearest(euclidean(x1, x2)),
    ),
    Family(
        f"knn by cosine, k={_K}",
        128,
        lambda x1, x2: knn(x1, x2, _K, metric="cosine").distances,
        lambda _, x1, x2: _nearest(_cosine_distances(x1, x2)),
    ),
    Family(
        f"radius, r={_R}",
        3,
        lambda x1, x2: radius(x1, x2, _R).distances,
        lambda euclidean, x1, x2: _within(euclidean(x1, x2)),
    ),
    Family(
        "kernel_matmul",
        3,
        lambda x1, x2: kernel_matmul(x1, x2, x2),
        lambda euclidean, x1, x2: torch.exp(-(euclidean(x1, x2) ** 2) / 2) @ x2,
    ),
    Family("logsumexp", 3, logsumexp, lambda euclidean, x1, x2: torch.logsumexp(-(euclidean(x1, x2) ** 2), -1)),
)


def _describe_machine() -> str:
    """Prints the facts, and returns the device to run on."""
    cuda = f"CUDA {C.cuda_version} for {C.cuda_architectures}" if C.cuda_version else "built without CUDA"
    print(f"Build:   {cuda}; running on torch {torch.__version__}")
    print(f"CPU:     {C.instruction_set()} kernels, {torch.get_num_threads()} threads")
    print(f"Limits:  {limits()}")
    if not torch.cuda.is_available():
        print("GPU:     torch sees none, so this runs on the CPU")
        return "cpu"
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    print(f"GPU:     {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    if reason := why_no_kernels(torch.device("cuda")):
        print(f"         There are no kernels for {reason}, so this runs on the CPU.")
        return "cpu"
    if not C.cuda_version:
        print(f"         This build cannot use it, so this runs on the CPU.\n         To rebuild, {_REBUILD}.")
        return "cpu"
    return "cuda"


def _milliseconds(call: Callable[[], object], device: str) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS_PER_TIMING:
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def _direct_formula(x1: Tensor, x2: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x1[:, None] - x2, dim=-1)


def _both_passes(function: Function, x1: Tensor, x2: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the flattened result and the gradient of x1. The gradient of x2 is computed too."""
    leaves = x1.detach().requires_grad_(), x2.detach().requires_grad_()
    result = function(*leaves).flatten()
    return result.detach(), torch.autograd.grad(result, leaves, weights[: len(result)].to(result.dtype))[0]


def _measure(function: Function, truth: tuple[Tensor, Tensor], x1: Tensor, x2: Tensor, weights: Tensor) -> list[str]:
    """Returns the times and the errors as text. `truth` covers the first rows of x1, with which every result starts."""
    both = functools.partial(_both_passes, function, x1, x2, weights)
    try:
        values, gradient = (found[: len(true)] - true for found, true in zip(both(), truth, strict=True))
        times = [_milliseconds(call, x1.device.type) for call in (functools.partial(function, x1, x2), both)]
    except torch.OutOfMemoryError:
        return ["out of memory", "-"]
    errors = (values / truth[0]).abs().max(), (gradient.norm(dim=1) / truth[1].norm(dim=1)).max()
    return [" / ".join(f"{ms:.2f}" for ms in times), " / ".join(f"{float(error):.0e}" for error in errors)]


def main() -> None:
    device = _describe_machine()
    rows = _ROWS[device]
    torch.manual_seed(0)
    weights = torch.rand(rows * rows, device=device)
    print(f"\nEach call has {rows} x {rows} uniform float32 points. Times are forward / forward plus backward.")
    print(f"Errors of values / gradients are relative to float64, and are the worst of {_CHECKED_ROWS} rows.\n")
    print(_LINE.format("", "D", "ms", "ms in torch", "error", "error in torch"))
    for title, width, ours, plain in _FAMILIES:
        x1, x2 = torch.rand(2, rows, width, device=device)
        exact = functools.partial(plain, _direct_formula)
        truth = _both_passes(exact, x1[:_CHECKED_ROWS].double(), x2.double(), weights)
        here, in_torch = (_measure(f, truth, x1, x2, weights) for f in (ours, functools.partial(plain, torch.cdist)))
        print(_LINE.format(title, width, here[0], in_torch[0], here[1], in_torch[1]), flush=True)


if __name__ == "__main__":
    main()
