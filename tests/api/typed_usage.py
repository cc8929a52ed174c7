"""A user's code, for mypy to check in .ci/run. It is never run."""

import numpy as np
import torch

from torch_cdist_safe import (
    NearestBoth,
    Neighbours,
    __version__,
    cdist,
    cdist_chunks,
    distributed,
    explain,
    kernel_matmul,
    knn,
    limits,
    logsumexp,
    nearest_both,
    patch,
    pdist,
)

version: str = __version__


@patch()
@limits(launch_ms=5)
def call_all(x: torch.Tensor, p: int | float | np.float32 | np.int64 | torch.Tensor) -> tuple[Neighbours, NearestBoth]:
    print(cdist(x, x, p).shape, pdist(x, p).shape, len(cdist_chunks(x, x, p)), explain(x, x, p))
    print(distributed.knn(x, x, np.int64(2), p).indices)
    print(kernel_matmul(x, x, x, lengthscale=p).shape, logsumexp(x, x, None, p, scale=p).shape)
    return knn(x, x, np.int64(2), p), nearest_both(x, x, p)


# Strict mode reports an ignore that is not needed, so each of these must be an error.
cdist(torch.eye(2), torch.eye(2), "2")  # type: ignore[arg-type]
knn(torch.eye(2), torch.eye(2), 1.5)  # type: ignore[arg-type]
call_all(torch.eye(2))  # type: ignore[call-arg]
