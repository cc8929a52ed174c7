"""Prints the facts of the build and the device, then runs both passes beside torch.cdist."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import cdist, limits
from ._api.devices import why_no_kernels
from ._native import C

Cdist = Callable[[Tensor, Tensor, float], Tensor]

_CHECKED_ROWS = 8
_SECONDS_PER_TIMING = 0.1
_LINE = "{:<28}{:<18}{:>11}{:>14}{:>10}{:>13}{:>16}"
_REBUILD = "run `TORCH_CDIST_SAFE_CUDA=1 pip install -e .` in the checkout"


class Case(NamedTuple):
    m: int
    n: int
    d: int
    p: float


_CASES = {
    "cuda": (Case(8192, 8192, 3, 2), Case(512, 4096, 200, 1), Case(1024, 1024, 128, 3)),
    "cpu": (Case(2048, 2048, 3, 2), Case(256, 1024, 200, 1), Case(256, 256, 128, 3)),
}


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


def _peak_mib(call: Callable[[], object], device: str) -> str:
    if device == "cpu":
        return "-"  # torch keeps no such count for the CPU
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.0f}"


def _formula(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    return torch.linalg.vector_norm(x1[:, None] - x2, p, dim=-1)


def _both_passes(function: Cdist, x1: Tensor, x2: Tensor, p: float, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    """The distances and the gradient of x1. That of x2 is computed too."""
    leaves = x1.detach().requires_grad_(), x2.detach().requires_grad_()
    distances = function(*leaves, p)
    return distances.detach(), torch.autograd.grad(distances, leaves, grad_output)[0]


def _errors(function: Cdist, x1: Tensor, x2: Tensor, p: float, grad_output: Tensor) -> tuple[float, float]:
    rows = slice(_CHECKED_ROWS)
    distances, gradient = _both_passes(function, x1, x2, p, grad_output)
    true_distances, true_gradient = _both_passes(
        _formula, x1[rows].double(), x2.double(), p, grad_output[rows].double()
    )
    value_errors = (distances[rows] - true_distances).abs() / true_distances
    gradient_errors = (gradient[rows] - true_gradient).norm(dim=1) / true_gradient.norm(dim=1)
    return float(value_errors.max()), float(gradient_errors.max())


def _compare(case: Case, device: str) -> None:
    m, n, d, p = case
    x1, x2, grad_output = (torch.randn(shape, device=device) for shape in ((m, d), (n, d), (m, n)))
    contenders: dict[str, Cdist] = {"torch_cdist_safe": cdist, "torch.cdist": torch.cdist}
    for name, function in contenders.items():
        title = f"{m} x {n} x {d}, p={p:g}" if function is cdist else ""
        both = functools.partial(_both_passes, function, x1, x2, p, grad_output)
        try:
            errors = [f"{error:.0e}" for error in _errors(function, x1, x2, p, grad_output)]
            times = [f"{_milliseconds(call, device):.2f}" for call in (functools.partial(function, x1, x2, p), both)]
            print(_LINE.format(title, name, *times, _peak_mib(both, device), *errors))
        except torch.OutOfMemoryError:
            print(_LINE.format(title, name, "", "out of memory", "", "", "").rstrip())


def main() -> None:
    device = _describe_machine()
    torch.manual_seed(0)
    print()
    print(_LINE.format("M x N x D", "", "forward ms", "+ backward ms", "peak MiB", "value error", "gradient error"))
    for case in _CASES[device]:
        _compare(case, device)
    print(f"\nThe data is float32. Errors are relative to float64, and the worst of {_CHECKED_ROWS} rows.")


if __name__ == "__main__":
    main()
