"""The public Index."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from .. import _checks
from .._native import COSINE, UNTRACED_OPS
from .._ops.define import is_plain_eager, version_of
from .._ops.search import in_type_of
from . import arguments, fallback, metrics
from .radius import Pairs, pairs_within
from .search import Neighbours, nearest_rows

_FORMAT = 1


class _Prepared(NamedTuple):
    sources: tuple[Tensor | None, ...]  # kept alive, so that no other tensor can take their addresses
    stamp: tuple[Any, ...]
    unit_rows: Tensor | None
    cache: metrics.Cache
    made_on: tuple[torch.cuda.Stream, torch.cuda.Event] | None

    def share_with_current_stream(self) -> None:
        """The caller cannot know when these were made, and so cannot order its own streams after that work."""
        if self.made_on is None:
            return
        maker, finished = self.made_on
        stream = torch.cuda.current_stream(maker.device)
        if stream == maker:
            return
        stream.wait_event(finished)
        for tensor in (self.unit_rows, *self.cache):
            if tensor is not None:
                tensor.record_stream(stream)


def _stamp_of(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), version_of(tensor)


def _call_method(index: "Index", name: str, *args: Any, **kwargs: Any) -> Any:
    """What torch.fx records, since it can name only the functions of a module."""
    return getattr(index, name)(*args, **kwargs)


class Index(nn.Module):
    """Prepares x2 once for many searches, which give the results of `knn` and `radius` on it.

    It follows `.to()`, and an in-place change of x2 that torch's version counter sees. `state_dict` and pickle store
    only the arguments. Gradients reach the queries, and x2 if it needs them. Each search prepares x2 again if it
    requires grad, and so does each run of a compiled, exported or CUDA graph.

    Args:
        x2: shape (..., N, D). It is not copied. An `nn.Parameter` becomes a parameter, and any other tensor a buffer.
        p, metric: as in `knn`.
        ptr2: the offsets of a ragged batch. Each search then needs `ptr1`.
        labels2: the labels of the rows, for the searches that give `labels1`.
    """

    x2: Tensor
    ptr2: Tensor | None
    labels2: Tensor | None

    def __init__(
        self,
        x2: Tensor,
        p: SupportsFloat = 2.0,
        *,
        metric: str | None = None,
        ptr2: Tensor | None = None,
        labels2: Tensor | None = None,
    ) -> None:
        super().__init__()
        arguments.check_tensor("x2", x2)
        arguments.check_tensors(x2, x2, ptr2=ptr2, labels2=labels2)
        _checks.search_shape(x2, x2, ptr1=ptr2, ptr2=ptr2)
        if labels2 is not None:
            _checks.check_labels("labels2", labels2, (*labels2.shape[:-1], x2.shape[-2]), x2.device)
        self.set_extra_state({"format": _FORMAT, "p": arguments.exponent(p), "metric": metric})
        if isinstance(x2, nn.Parameter):
            self.x2 = x2
        else:
            self.register_buffer("x2", x2)
        self.register_buffer("ptr2", ptr2)
        self.register_buffer("labels2", labels2)
        self._prepare()

    def get_extra_state(self) -> Tensor:
        """The options, as the bytes of their JSON, since safetensors and the legacy ONNX exporter take only tensors."""
        text = json.dumps({"format": _FORMAT, "p": self._p, "metric": self._metric})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        state = json.loads(bytes(state.tolist())) if isinstance(state, Tensor) else state
        if state["format"] > _FORMAT:
            raise ValueError(f"this release reads indexes up to format {_FORMAT}, but this one has {state['format']}")
        _checks.check_metric(*metrics.chosen(state["metric"], state["p"], False, takes_products=True)[:2])
        self._p, self._metric = state["p"], state["metric"]
        # load_state_dict calls this, and its copy into an inference tensor changes no version.
        self._prepared: _Prepared | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prepared": None}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # `.to()` calls this. Without it, the old device would hold the rows until the next search.
        self._prepared = None
        return super()._apply(*args, **kwargs)

    def extra_repr(self) -> str:
        metric = f"p={self._p:g}" if self._metric in (None, "minkowski") else f"metric={self._metric!r}"
        return f"{tuple(self.x2.shape)}, {metric}"

    def _prepare(self) -> _Prepared | None:
        """Returns what is cached, if it can be trusted. No graph may hold it, since a later release may change it."""
        x2 = self.x2
        if not is_plain_eager() or type(x2) not in (Tensor, nn.Parameter) or x2.is_meta:
            return None
        if x2.requires_grad:
            self._prepared = None  # a fused optimiser changes the rows, but not their version
            return None
        # A CUDA graph would replay on what was prepared for earlier rows, even after that has been freed.
        if x2.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        stamp = self._p, self._metric, _stamp_of(x2), _stamp_of(self.ptr2)
        prepared = self._prepared
        if prepared is not None and prepared.stamp == stamp:
            prepared.share_with_current_stream()
            return prepared
        self._prepared = prepared = None  # frees the old one first
        metric = metrics.chosen(self._metric, self._p, False, takes_products=True)
        # What is made in inference mode could not be used in a later search with gradients.
        with torch.inference_mode(False), torch.no_grad():
            unit_rows, cache = self._parts(metric, x2.detach())
        made_on = None
        if x2.is_cuda and any(part is not None for part in (unit_rows, *cache)):
            stream = torch.cuda.current_stream(x2.device)
            made_on = stream, stream.record_event()
        self._prepared = prepared = _Prepared((x2.detach(), self.ptr2), stamp, unit_rows, cache, made_on)
        return prepared

    def _parts(self, metric: metrics.Metric, x2: Tensor) -> tuple[Tensor | None, metrics.Cache]:
        """The unit rows and the cache of _Prepared."""
        unit_rows = scalings = layout = None
        if metrics.is_left_to_op(metric, x2):
            scalings = UNTRACED_OPS.prepare_scalings(x2, metric.centres)
        elif metric.form == COSINE:
            x2 = unit_rows = metrics.rows_for(metric, x2)
        if x2.dim() == 2 and not fallback.is_needed(x2):
            layout = UNTRACED_OPS.prepare_search(x2, self.ptr2, *metric[:3], scalings)
        return unit_rows, metrics.Cache(layout if layout is not None and len(layout) else None, scalings)

    def _rows(self, metric: metrics.Metric, x1: Tensor) -> tuple[Tensor, Tensor, metrics.Cache]:
        """Both sides as the ops take them, and what they can reuse of x2."""
        x2, prepared = self.x2, self._prepare()
        unit_rows, cache = (None, metrics.NO_CACHE) if prepared is None else prepared[2:4]
        if metric.form != COSINE:
            return x1, in_type_of(x1, x2) if fallback.is_needed(x1) else x2, cache
        _checks.check_ranks(x1.shape, x2.shape)
        metrics.check_together(x1, in_type_of(x1, x2.new_empty(0, x2.shape[-1])))
        rows1 = metrics.rows_for(metric, x1)
        if metrics.is_left_to_op(metric, x2):
            return rows1, x2, cache
        if unit_rows is None:
            unit_rows = rows1 if x2 is x1 else metrics.rows_for(metric, x2)
        return rows1, unit_rows, cache

    def knn(
        self,
        x1: Tensor,
        k: SupportsIndex = 1,
        *,
        squared: bool = False,
        exclude_self: bool = False,
        lengths1: Tensor | None = None,
        ptr1: Tensor | None = None,
        labels1: Tensor | None = None,
    ) -> Neighbours:
        """`knn(x1, x2, k, ...)`. The queries may be float32 where x2 is of a half type."""
        if stand_ins := arguments.stand_ins(x1, self.x2, k, lengths1, ptr1, labels1):
            options = {
                "squared": squared,
                "exclude_self": exclude_self,
                "lengths1": lengths1,
                "ptr1": ptr1,
                "labels1": labels1,
            }
            return handle_torch_function(_call_method, stand_ins, self, "knn", x1, k, **options)
        arguments.check_tensors(x1, self.x2, lengths1=lengths1, ptr1=ptr1, labels1=labels1)
        count, metric = arguments.count("k", k), metrics.chosen(self._metric, self._p, squared, takes_products=True)
        rows1, rows2, cache = self._rows(metric, x1)
        batch = lengths1, None, ptr1, self.ptr2, labels1, None if labels1 is None else self.labels2
        return nearest_rows(rows1, rows2, count, metric, bool(exclude_self), batch, x1.dtype, cache)

    def radius(
        self,
        x1: Tensor,
        r: SupportsFloat,
        *,
        exclude_self: bool = False,
        ptr1: Tensor | None = None,
        k: SupportsIndex | None = None,
        cell: Tensor | None = None,
        pbc: bool | Sequence[bool] | Sequence[Sequence[bool]] | Tensor = True,
        capacity: SupportsIndex | None = None,
    ) -> Pairs:
        """`radius(x1, x2, r, ...)`. The queries may be float32 where x2 is of a half type."""
        options: Any = {"ptr1": ptr1, "k": k, "cell": cell, "pbc": pbc, "capacity": capacity}
        if stand_ins := arguments.stand_ins(x1, self.x2, *options.values()):
            return handle_torch_function(
                _call_method, stand_ins, self, "radius", x1, r, exclude_self=exclude_self, **options
            )
        arguments.check_tensors(x1, self.x2, ptr1=ptr1, cell=cell)
        metric = metrics.chosen(self._metric, self._p, False)
        rows1, rows2, cache = self._rows(metric, x1)
        return pairs_within(
            rows1, rows2, r, metric, exclude_self, (ptr1, self.ptr2), (cell, pbc), (k, capacity), x1.dtype, cache
        )
