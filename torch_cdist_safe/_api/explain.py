"""explain(): the plan of a call, in words."""

from dataclasses import dataclass
from typing import Any, SupportsFloat, SupportsIndex

import torch
from torch import Tensor

from .. import _checks
from .._native import C, computing_type, gradient_reads_distances, limits_in_force
from .._ops.pairwise import saves_distances
from . import arguments
from .devices import why_no_kernels

# What meta tensors are planned for on a machine without a GPU.
H100 = C.Device(
    capability=90,
    compiled_capability=90,
    num_sms=132,
    threads_per_sm=2048,
    shared_bytes_per_sm=228 * 1024,
    float64_slowdown=2,
    clock_ghz=1.98,
    bytes_per_ns=3352.0,
)

Plan = dict[str, Any]


@dataclass(frozen=True, repr=False)
class _Explanation:
    text: str

    def __repr__(self) -> str:
        return self.text


def _layout(address: int, tensor: Tensor) -> Any:
    return C.Layout(address, getattr(C.Dtype, str(tensor.dtype).removeprefix("torch.")), tensor.shape, tensor.stride())


def planner(x1: Tensor, x2: Tensor, p: float, allow_mm: bool, device: Any, max_launches: int = 12) -> Any:
    """Plans calls on a `C.Device`, or on the CPU for None. No tensor is read or allocated."""
    is_same = x1 is x2 or (not x1.is_meta and x1.is_set_to(x2))
    return C.Planner(_layout(256, x1), _layout(256 if is_same else 512, x2), p, allow_mm, device, max_launches)


def _target(device: torch.device) -> tuple[Any, str]:
    if device.type == "cpu":
        return None, f"the CPU ({C.instruction_set()}, {torch.get_num_threads()} threads)"
    has_gpu = C.cuda_version and torch.cuda.is_available()
    if device.type == "meta" and (not has_gpu or why_no_kernels(torch.device("cuda"))):
        return H100, "an H100 (assumed: no GPU is in use here)"
    index = torch.cuda.current_device() if device.index is None else device.index
    return C.device_properties(index), f"cuda:{index} ({torch.cuda.get_device_name(index)})"


def _mib(size: int) -> str:
    return f"{size / 2**20:.4g} MiB"


def _pass_line(step: Plan) -> str:
    first = next(launch for launch in step["launches"] if launch["kernel"] == step["kernel"])
    splits = f", {step['splits']} splits of {step['split_length']} terms" if step["splits"] > 1 else ""
    count = step["launch_count"]
    overlapping = " overlapping" * any(launch["overlaps"] for launch in step["launches"])
    where = ", only for the bands of rows that fall back from the GEMM" if step["is_fallback"] else ""
    return (
        f"  {step['kernel']} over {step['size']}, tiles of {step['tile'][1:]}{splits}{where}: "
        f"{count}{overlapping} launch{'es' * (count > 1)}; the first has grid {first['grid']}, "
        f"{first['threads']} threads and at most {first['worst_ms']:.3g} ms"
    )


def _section(title: str, plan: Plan) -> list[str]:
    heading = f"{title}: {_mib(plan['workspace_bytes'])} of workspace"
    if "passes" not in plan:
        return [heading, f"  {plan['kernel']}: {plan['tasks']} tasks"]
    return [heading, *(map(_pass_line, plan["passes"]) if plan["passes"] else ["  nothing to launch"])]


def _search_lines(plans: Any, k: int, is_on_gpu: bool) -> list[str]:
    if not plans.uses_tree(k):
        return ["method: all pairs", *(_section("search", plans.search(k)) if is_on_gpu else ())]
    lines = ["method: a k-d tree, built in the call"]
    if is_on_gpu:
        stages = plans.tree_search(k)
        lines += _section("build, for x2", stages["build"]) + _section("search", stages["walk"])
    return lines


def explain(
    x1: Tensor,
    x2: Tensor,
    p: SupportsFloat = 2.0,
    compute_mode: str = arguments.DEFAULT_MODE,
    *,
    k: SupportsIndex | None = None,
) -> _Explanation:
    """Says which kernels, grids and workspace `cdist` would use, forward and backward, under the limits in force.

    With `k`, it describes the search of `knn` instead, and says whether that uses a tree.

    Nothing is computed. Meta tensors are planned for the current GPU, or for an H100 if there is none. The result is
    for people to read: print it, and do not parse it.
    """
    arguments.check_tensor("x1", x1)
    arguments.check_tensor("x2", x2)
    p, allow_mm = arguments.exponent(p), arguments.allows_mm(compute_mode)
    _checks.check_metric(p, squared=False)
    shape = _checks.distance_shape(x1, x2)
    title = f"{'cdist' if k is None else 'knn'} of {tuple(x1.shape)} and {tuple(x2.shape)}, {x1.dtype}, p={p:g}"
    if k is not None:
        shape = *shape[:-1], arguments.count("k", k)
        title += f", k={shape[-1]}"
    if reason := why_no_kernels(x1.device):
        return _Explanation(f"{title}: handed to torch.cdist, as there are no kernels for {reason}")

    device, device_name = _target(x1.device)
    plans, threads, limits = planner(x1, x2, p, allow_mm, device), torch.get_num_threads(), limits_in_force()
    lines = [
        f"{title}, on {device_name}",
        f"limits: {limits.launch_ms:g} ms a launch, {_mib(limits.workspace_bytes)} of workspace",
        f"output: {shape}, {_mib(torch.Size(shape).numel() * (x1.element_size() + (0 if k is None else 8)))}",
    ]
    for name, (size, keeps_type) in zip(("x1", "x2"), plans.copies(k is not None), strict=True):
        if size:
            dtype = x1.dtype if keeps_type else computing_type(x1.dtype)
            lines.append(f"{name} is first copied to {dtype} rows: {_mib(size)}")
    if k is not None:
        lines += _search_lines(plans, shape[-1], device is not None) if all(shape) else ["nothing to search"]
        return _Explanation("\n".join(lines))
    lines += _section("forward", plans.forward(threads))
    backward = plans.backward(threads)
    lines += _section("backward, for both inputs", backward)
    makes_its_own = any(step["kernel"] == "gradient_low_dim" for step in backward.get("passes", ()))
    if gradient_reads_distances(p, False) and not (saves_distances(x1.dtype, p, False) or makes_its_own):
        lines.append("  The distances are first computed again in float32, in chunks that fit half the workspace.")
    return _Explanation("\n".join(lines))
