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
    database: metrics.Database
    made_on: tuple[torch.Stream, torch.Event] | None

    def share_with_current_stream(self) -> None:
        """The caller cannot know when these were made, and so cannot order its own streams after that work."""
        if self.made_on is None:
            return
        maker, finished = self.made_on
        stream = torch.accelerator.current_stream(maker.device_index)
        if stream == maker:
            return
        stream.wait_event(finished)
        for tensor in _made_for(self.database, self.sources[0]):
            tensor.record_stream(stream)


def _made_for(database: metrics.Database, x2: Tensor | None) -> list[Tensor]:
    return [part for part in database if isinstance(part, Tensor) and part is not x2]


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
        self._prepare(x2)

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

    def _prepare(self, x2: Tensor) -> _Prepared | None:
        """Returns what is cached, if it can be trusted. No graph may hold it, since a later release may change it."""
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
            x2 = x2.detach()
            database = self._database(metric, x2)
        made_on = None
        if x2.is_cuda and _made_for(database, x2):
            stream = torch.accelerator.current_stream(x2.device.index)
            made_on = stream, stream.record_event()
        self._prepared = prepared = _Prepared((x2, self.ptr2), stamp, database, made_on)
        return prepared

    def _database(self, metric: metrics.Metric, x2: Tensor) -> metrics.Database:
        rows, normalizes, layout, scalings = metrics.database_for(metric, x2, keeps_unit_rows=True)
        if normalizes:
            scalings = UNTRACED_OPS.prepare_scalings(rows, metric.centres)
        if rows.dim() == 2 and not fallback.is_needed(rows):
            layout = UNTRACED_OPS.prepare_search(rows, self.ptr2, *metric[:3], scalings)
        return metrics.Database(rows, normalizes, layout if layout is not None and len(layout) else None, scalings)

    def _rows(self, metric: metrics.Metric, x1: Tensor, x2: Tensor) -> tuple[Tensor, metrics.Database]:
        """Both sides as the ops take them."""
        prepared = self._prepare(x2)
        if metric.form != COSINE:
            if fallback.is_needed(x1):
                return x1, metrics.Database(in_type_of(x1, x2))
            return x1, metrics.Database(x2) if prepared is None else prepared.database
        _checks.check_dense((x1,))
        _checks.check_ranks(x1.shape, x2.shape)
        if x1.dtype != x2.dtype or x1.shape[-1] != x2.shape[-1]:
            metrics.check_together(x1, in_type_of(x1, x2.new_empty(0, x2.shape[-1])))
        if prepared is None:
            return metrics.cosine_search_rows(metric, x1, x2)
        return metrics.rows_for(metric, x1), prepared.database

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
        x2, is_plain = self.x2, type(x1) is Tensor and lengths1 is ptr1 is labels1 is None
        if not (is_plain and type(x2) is Tensor and type(k) is int):
            tensors = {"lengths1": lengths1, "ptr1": ptr1, "labels1": labels1}
            if stand_ins := arguments.stand_ins(x1, x2, k, *tensors.values()):
                options = {"squared": squared, "exclude_self": exclude_self, **tensors}
                return handle_torch_function(_call_method, stand_ins, self, "knn", x1, k, **options)
            arguments.check_tensors(x1, x2, **tensors)
        count, metric = arguments.count("k", k), metrics.chosen(self._metric, self._p, squared, takes_products=True)
        batch = lengths1, None, ptr1, self.ptr2, labels1, None if labels1 is None else self.labels2
        return nearest_rows(*self._rows(metric, x1, x2), count, metric, bool(exclude_self), batch, x1.dtype)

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
        rows = self._rows(metric, x1, self.x2)
        return pairs_within(*rows, r, metric, exclude_self, (ptr1, self.ptr2), (cell, pbc), (k, capacity), x1.dtype)
