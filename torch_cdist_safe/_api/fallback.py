"""torch's own functions, for devices without kernels here and for ONNX export."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.utils.checkpoint import checkpoint

from .. import _checks
from .._higher_order import profiles
from .._native import COSINE, FRACTION, NORM, PRODUCT, limits_in_force, widened
from .._ops.define import NAMESPACE, constant_in_graphs, is_exporting_onnx, is_making_graph, is_plain_eager
from .arguments import NO_MM
from .devices import TYPES_WITH_KERNELS, lacks_cdist_kernels

# Bound now, since patch() rebinds the names in torch.
torch_cdist, torch_pdist = torch.cdist, torch.pdist

PAIR_BYTES = 64  # the most scratch that sorting one distance takes
_SLICE_FEATURES, _MAX_SLICES = 8, 16


def is_needed(x: Tensor) -> bool:
    # A compiled graph must not depend on the set below, which grows.
    if is_making_graph():
        return is_exporting_onnx() or lacks_cdist_kernels(x.device)
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return device_type not in TYPES_WITH_KERNELS and lacks_cdist_kernels(x.device)


def _in_callers_scope(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function from a frame that has the variables of this package's caller.

    jit.trace, and so the legacy ONNX exporter, names a value after the variable that holds it two frames above its
    first use. Without this, a model's inputs would be named after our own variables.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == NAMESPACE:
        frame = frame.f_back
    tensors = {name: x for name, x in frame.f_locals.items() if isinstance(x, Tensor)} if frame else {}
    return eval("__function(*__args)", {"__function": function, "__args": args}, tensors)


def keep_names(*inputs: Tensor | None) -> None:
    if is_tracing():
        _in_callers_scope(lambda: [*map(Tensor.detach, (x for x in inputs if x is not None))])


@constant_in_graphs  # torch 2.10 and 2.11 cannot trace it
def _can_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def has_autocast(x: Tensor) -> bool:
    return _can_autocast(x.device.type) and torch.is_autocast_enabled(x.device.type)


def checked_and_widened(x1: Tensor, x2: Tensor, **batch: Tensor | None) -> tuple[Tensor, Tensor]:
    """Checks the inputs and casts half types to float32, since torch's direct kernels do not take them."""
    if has_autocast(x1):
        x1, x2 = widened(x1), widened(x2)
    if not is_exporting_onnx():
        _checks.search_shape(x1, x2, **batch)
    return widened(x1), widened(x2)


@constant_in_graphs
def _workspace_bytes() -> int:
    return limits_in_force().workspace_bytes


def row_chunks(rows: int, row_bytes: int) -> list[slice]:
    """Returns at least one slice. The last has no end, so that a traced call takes more rows too."""
    starts = range(0, max(rows, 1), max(1, _workspace_bytes() // max(1, row_bytes)))
    return [slice(start, stop) for start, stop in zip(starts, (*starts[1:], None), strict=True)]


def _formula(x1: Tensor, x2: Tensor, p: float, squared: bool) -> Tensor:
    """The matrix for ONNX, whose exporters have no form of torch.cdist that is exact, or that takes every p."""
    if p == math.inf:
        sizes = (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs()
        # ONNX's maximum may drop a NaN, which a sum keeps.
        return sizes.amax(-1).masked_fill(sizes.sum(-1).isnan(), math.nan)

    def sum_over(features: slice) -> Tensor:
        differences = x1[..., features].unsqueeze(-2) - x2[..., features].unsqueeze(-3)
        sizes = differences if p == 2 else differences.abs()  # the second derivative of abs at 0 is 0
        return (sizes.sign() if p == 0 else sizes.pow(p)).sum(-1)

    # The runtime holds one slice of the differences at a time. Slices are strided, so they cover any other width too.
    width = x1.new_empty(0, x1.shape[-1]).stride(0)  # jit.trace makes a size a tensor, but leaves a stride a number
    count = 1 if isinstance(width, torch.SymInt) else min(max(width // _SLICE_FEATURES, 1), _MAX_SLICES)
    if count > 1:
        # Some releases of the runtime cannot sum an empty slice, which narrower rows would give.
        x1, x2 = (torch.cat((x, x.new_zeros(*x.shape[:-1], count - 1)), -1) for x in (x1, x2))
    sums = functools.reduce(torch.add, (sum_over(slice(first, None, count)) for first in range(count)))
    return sums if squared or p == 0 else sums.pow(1 / p)


def _matrix(x1: Tensor, x2: Tensor, p: float, compute_mode: str, squared: bool) -> Tensor:
    args = x1, x2, p, compute_mode
    distances = _in_callers_scope(torch_cdist, *args) if is_tracing() else torch_cdist(*args)
    return distances.square() if squared else distances


def unit_rows(x: Tensor, centres: bool) -> Tensor:
    _checks.check_rank(x.shape)
    keep_names(x)
    x = checked_and_widened(x, x)[0]
    largest = x.detach().abs().amax(-1, keepdim=True)
    # A row of padding may be NaN, and its gradient must be 0.
    is_finite = x.isfinite().all(-1, keepdim=True)
    x = x.where(is_finite, 0.0) / largest.where(is_finite & (largest > 0), 1.0)
    for _ in range(2 * centres):
        x = x - x.mean(-1, keepdim=True)
    is_zero = _are_zero(x)
    x = x / x.square().sum(-1, keepdim=True).masked_fill(is_zero, 1).sqrt()
    return x.masked_fill(is_zero, 0).masked_fill(~is_finite, math.nan)


def _are_zero(rows: Tensor) -> Tensor:
    return rows.abs().sum(-1, keepdim=True) == 0


def _in_form(matrix: Tensor, x1: Tensor, x2: Tensor, form: int) -> Tensor:
    if form == FRACTION:
        return matrix / torch.ones_like(x1[..., :1, :].detach()).sum(-1, keepdim=True).clamp(min=1)
    if form != COSINE:
        return matrix
    halves = matrix / 2
    halves = halves - (halves.detach() - 2).clamp(min=0)
    return halves.masked_fill((_are_zero(x1) | _are_zero(x2).transpose(-1, -2)) & ~matrix.isnan(), 1)


def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: str, squared: bool, form: int, dtype: torch.dtype) -> Tensor:
    _checks.check_metric(p, squared)
    if is_exporting_onnx():
        if p == 2 and not squared:
            return _matrix(x1, x2, p, compute_mode, squared)
        keep_names(x1, x2)
        return search_matrix(widened(x1), widened(x2), p, squared, form).to(dtype)
    x1, x2 = checked_and_widened(x1, x2)
    return rounded(_in_form(_matrix(x1, x2, p, compute_mode, squared), x1, x2, form), dtype)


def _above_diagonal(matrix: Tensor) -> Tensor:
    i, j = (torch.arange(size, device=matrix.device) for size in matrix.shape[-2:])
    return matrix.flatten(-2)[..., (i[:, None] < j).flatten().nonzero()[:, 0]]


def pdist(x: Tensor, p: float, squared: bool, form: int, dtype: torch.dtype) -> Tensor:
    _checks.check_metric(p, squared)
    keep_names(x)
    _checks.check_rank(x.shape)
    if is_exporting_onnx():
        return _above_diagonal(search_matrix(x, x, p, squared, form)).to(dtype)
    wide, _ = checked_and_widened(x, x)
    if x.dim() == 2 and len(x) > 0 and form == NORM and not squared:  # torch's backward crashes without rows
        return rounded(torch_pdist(wide, p), dtype)
    chunks = row_chunks(x.shape[-2], PAIR_BYTES * math.prod(x.shape[:-1]))
    blocks = (search_matrix(wide[..., rows, :], wide[..., rows.start :, :], p, squared, form) for rows in chunks)
    return rounded(torch.cat([_above_diagonal(block) for block in blocks], -1), dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False) if has_autocast(a) else contextlib.nullcontext():
        return a @ b


def _kernel_rows(x1: Tensor, x2: Tensor, scale: Tensor, v: Tensor, profile: int) -> Tensor:
    squares = ((x1.unsqueeze(-2) - x2.unsqueeze(-3)) / scale).square().sum(-1)
    if profile == profiles.RBF:
        kernel = (squares * -0.5).exp()
    else:
        factor, polynomial = profiles.MATERN[profile]
        equal = squares == 0
        r = (squares.masked_fill(equal, 1) * factor).sqrt().clamp(max=profiles.MAX_RADIUS)
        kernel = functools.reduce(torch.add, (c * r**n for n, c in enumerate(polynomial))) * (-r).exp()
        # The root has no derivative at equal rows, but the smooth kernels have this Taylor series there.
        slope = {profiles.MATERN12: 0, profiles.MATERN32: -3 / 2, profiles.MATERN52: -5 / 6}[profile]
        kernel = torch.where(equal, 1 + slope * squares, kernel)
    return _product(kernel, v)


def _norms(vectors: Tensor, p: float) -> Tensor:
    """torch's, but with the kernels' derivatives where coordinates are 0 or tie, and at p=0."""
    if p == math.inf:
        sizes = torch.nn.functional.pad(vectors.abs(), (0, 1))  # amax refuses rows without features
        largest = sizes.detach().amax(-1, keepdim=True)
        is_tied = (sizes == largest) & (sizes > 0) & sizes.isfinite()
        return largest[..., 0] + (sizes - sizes.detach()).where(is_tied, 0.0).sum(-1)
    if p == 0:
        return vectors.abs().sign().masked_fill(vectors.isnan(), math.nan).sum(-1)
    is_zero = _are_zero(vectors)
    vectors = vectors.masked_fill(vectors == 0, 0) if p < 2 else vectors
    return torch.linalg.vector_norm(vectors.masked_fill(is_zero, 1), p, -1).masked_fill(is_zero[..., 0], 0)


def _logsumexp_rows(x1: Tensor, x2: Tensor, scale: Tensor, bias: Tensor, p: float, squared: bool) -> Tensor:
    if squared or is_exporting_onnx():
        distances = _formula(x1, x2, p, squared)
    else:
        distances = _norms(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)
    # torch's gradient is NaN where no term is left.
    is_empty = (bias == -math.inf).all(-2, keepdim=True)
    exponents = bias.masked_fill(is_empty, 0).transpose(-1, -2) - scale * distances
    return exponents.logsumexp(-1, keepdim=True).masked_fill(is_empty, -math.inf)


def reduce(x1: Tensor, x2: Tensor, scale: Tensor, v: Tensor, profile: int, p: float, squared: bool) -> tuple[Tensor]:
    """The broadcast formula, in chunks of rows unless a graph for ONNX is being made."""
    _checks.check_metric(p, squared)
    keep_names(x1, x2, v)
    if has_autocast(x1):
        x1, x2, v = widened(x1), widened(x2), widened(v)
    is_kernel = profile != profiles.EXPONENTIAL
    function: Any = _kernel_rows if is_kernel else _logsumexp_rows
    rest = widened(x2), scale, widened(v), *((profile,) if is_kernel else (p, squared))
    if is_exporting_onnx():
        return (function(widened(x1), *rest),)
    *batch, m, n = _checks.reduction_pairs(x1, x2, scale, v, is_kernel)
    chunks = row_chunks(m, PAIR_BYTES * math.prod(batch) * n * max(x1.shape[-1], 1))
    if len(chunks) > 1 and torch.is_grad_enabled() and is_plain_eager():
        # Autograd would keep the differences of every chunk.
        function = functools.partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
    return (torch.cat([function(widened(x1[..., rows, :]), *rest) for rows in chunks], -2),)


def _ordered(keys: Tensor) -> Tensor:
    # ONNX has only a stable sort, which the exporters know by the other name.
    return keys.sort(dim=-1)[1] if is_exporting_onnx() else keys.sort(dim=-1, stable=True)[1]


def nearest_in(matrix: Tensor, absent: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Numbers come first, then NaN, then the pairs that are absent."""
    is_nan = matrix.isnan()
    classes = torch.where(absent, 2.0, is_nan.float())
    spare = (*matrix.shape[:-1], k)
    matrix = torch.cat((matrix, matrix.new_zeros(spare)), -1)
    classes = torch.cat((classes, classes.new_full(spare, 2)), -1)
    by_distance = _ordered(matrix.detach().masked_fill(classes > 0, 0))
    indices = by_distance.gather(-1, _ordered(classes.gather(-1, by_distance))[..., :k])
    empty = classes.gather(-1, indices) == 2
    return matrix.gather(-1, indices).masked_fill(empty, math.inf), indices.masked_fill(empty, -1)


def search_matrix(x1: Tensor, x2: Tensor, p: float, squared: bool, form: int) -> Tensor:
    if form == PRODUCT:
        return _product(x1, x2.transpose(-1, -2))
    if is_exporting_onnx():
        return _in_form(_formula(x1, x2, p, squared), x1, x2, form)
    matrix = _matrix(x1, x2, p, NO_MM, squared)
    if p == math.inf:  # torch's maximum drops a NaN
        matrix = matrix.masked_fill(x1.isnan().any(-1).unsqueeze(-1) | x2.isnan().any(-1).unsqueeze(-2), math.nan)
    return _in_form(matrix, x1, x2, form)


def clouds_of(x: Tensor, ptr: Tensor | None) -> Tensor:
    """The cloud of each row of a ragged batch."""
    starts = torch.zeros(x.shape[0] + 1, dtype=torch.int64, device=x.device)
    if ptr is not None:
        if not is_making_graph():
            _checks.check_offset_values(ptr.tolist(), x.shape[0])
        starts = starts.scatter_add(0, ptr[1:].long(), torch.ones_like(ptr[1:].long()))
    return starts.cumsum(0)[:-1]


def differentiable_values(
    a: Tensor, b: Tensor, distances: Tensor, p: float, squared: bool, form: int, vectors: Tensor | None = None
) -> Tensor:
    """Gives known distances the derivatives of those from the rows a to the rows b, or of these vectors' lengths."""
    differences = a - b if vectors is None else vectors
    if form == PRODUCT:
        edges = (a * b).sum(-1)
    elif form == COSINE:
        edges = (differences.square().sum(-1, keepdim=True) / 2).masked_fill(_are_zero(a) | _are_zero(b), 1)[..., 0]
    elif squared:
        edges = differences.square().sum(-1)
    else:
        edges = _norms(differences, p)
    # The search's own values stay, since these may round differently and so be out of order.
    return distances + (edges - edges.detach()).where(edges.isfinite(), 0.0)


def _with_derivatives(x1: Tensor, x2: Tensor, distances: Tensor, indices: Tensor, *metric: Any) -> Tensor:
    is_filled = (indices >= 0).unsqueeze(-1)
    source = x2.expand(*indices.shape[:-2], -1, -1)
    if x2.shape[-2] == 0:
        source = source.sum(-2, keepdim=True)  # a row for the empty slots to read
    rows = indices.clamp(min=0).flatten(-2).unsqueeze(-1).expand(*indices.shape[:-2], -1, x2.shape[-1])
    neighbours = source.gather(-2, rows).unflatten(-2, indices.shape[-2:])
    return differentiable_values(
        x1.unsqueeze(-2).where(is_filled, 0.0), neighbours.where(is_filled, 0.0), distances, *metric
    )


def differentiable_lists(x1: Tensor, x2: Tensor, distances: Tensor, indices: Tensor, *metric: Any) -> Tensor:
    """Makes known distances differentiable through their own pairs alone. A slot with index -1 passes nothing."""
    *batch, m, k = indices.shape
    chunks = row_chunks(m, PAIR_BYTES * math.prod(batch) * k * x1.shape[-1])
    parts = [
        _with_derivatives(x1[..., rows, :], x2, distances[..., rows, :], indices[..., rows, :], *metric)
        for rows in chunks
    ]
    return torch.cat(parts, -2)


def knn(
    x1: Tensor,
    x2: Tensor,
    lengths1: Tensor | None,
    lengths2: Tensor | None,
    k: int,
    p: float,
    squared: bool,
    exclude_self: bool,
    ptr1: Tensor | None = None,
    ptr2: Tensor | None = None,
    form: int = NORM,
    labels1: Tensor | None = None,
    labels2: Tensor | None = None,
    prepared2: None = None,
) -> tuple[Tensor, Tensor]:
    """Sorts the matrix, in chunks of rows unless a graph for ONNX is being made."""
    _checks.check_metric(p, squared)
    keep_names(x1, x2, lengths1, lengths2, ptr1, ptr2, labels1, labels2)
    x1, x2 = checked_and_widened(
        x1, x2, lengths1=lengths1, lengths2=lengths2, ptr1=ptr1, ptr2=ptr2, labels1=labels1, labels2=labels2
    )
    clouds = None if ptr1 is None else (clouds_of(x1, ptr1), clouds_of(x2, ptr2))
    i, j = (torch.arange(x.shape[-2], device=x.device)[:, None] for x in (x1, x2))
    real1, real2 = (rows >= 0 if n is None else rows < n[..., None, None] for rows, n in ((i, lengths1), (j, lengths2)))

    def search(matrix: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        absent = ~(real1[..., rows, :] & real2.transpose(-1, -2))
        if clouds is not None:
            absent = absent | (clouds[0][rows, None] != clouds[1])
        if labels1 is not None and labels2 is not None:
            absent = absent | (labels1[..., rows, None] == labels2[..., None, :])
        absent = absent | (i[rows] == j[:, 0]) if exclude_self else absent
        values, indices = nearest_in(-matrix if form == PRODUCT else matrix, absent, k)
        return -values if form == PRODUCT else values, indices

    if is_exporting_onnx():
        return search(search_matrix(x1, x2, p, squared, form), slice(None))
    *batch, m, n = _checks.distance_shape(x1, x2)
    # Autograd would keep every chunk, and so the whole matrix.
    found = [
        search(search_matrix(x1.detach()[..., rows, :], x2.detach(), p, squared, form), rows)
        for rows in row_chunks(m, PAIR_BYTES * math.prod(batch) * (n + k))
    ]
    distances, indices = (torch.cat(parts, -2) for parts in zip(*found, strict=True))
    return differentiable_lists(x1, x2, distances, indices, p, squared, form), indices


def nearest_both(
    x1: Tensor, x2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, p: float, squared: bool, form: int = NORM
) -> tuple[Tensor, ...]:
    of_x1 = knn(x1, x2, lengths1, lengths2, 1, p, squared, exclude_self=False, form=form)
    of_x2 = knn(x2, x1, lengths2, lengths1, 1, p, squared, exclude_self=False, form=form)
    return tuple(found[..., 0] for found in (*of_x1, *of_x2))


def rounded(distances: Tensor, dtype: torch.dtype) -> Tensor:
    return distances if has_autocast(distances) else distances.to(dtype)
