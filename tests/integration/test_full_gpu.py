"""The driver takes memory of its own to load a kernel. On a full GPU that fails as any other allocation does.

A kernel is loaded only once, so this file also runs as the program of a subprocess.
"""

import contextlib
import os
import subprocess
import sys

import pytest
import torch

from support.checks import MIB, check, points
from torch_cdist_safe import cdist, kernel_matmul, knn, radius
from torch_cdist_safe._native import C


def all_free_memory():
    blocks = []
    for size in (1024 * MIB, 32 * MIB, MIB):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    return blocks


def main():
    x1, x2 = points("cuda", 100, 200, 40)
    calls = (
        lambda: cdist(x1, x2),
        lambda: knn(x1, x2, 150),
        lambda: radius(x1, x2, 7.0),
        lambda: kernel_matmul(x1, x2, x2[:, 0], lengthscale=x1[0, 0]),
    )
    spare = [torch.empty(MIB, dtype=torch.uint8, device="cuda") for _ in range(16)]
    blocks = all_free_memory()
    # Each of these shares a segment with one that stays, so torch has room for the calls and the driver has none.
    del spare[::2]
    messages = []
    for call in calls:
        try:
            call()
        except torch.OutOfMemoryError as error:
            messages.append(str(error))
    assert any("empty_cache" in message for message in messages), messages

    blocks.clear()
    torch.cuda.empty_cache()
    check(x1, x2)
    assert C.device_properties(0).compiled_capability > 0, "the failure must not pass for a build without kernels"


@pytest.mark.huge
@pytest.mark.skipif(os.name == "nt", reason="Windows pages a GPU's memory out, so it is never full")
def test_the_error_has_torchs_type_and_leaves_no_trace(gpu):
    torch.cuda.empty_cache()
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_MODULE_LOADING": "LAZY"}
    done = subprocess.run([sys.executable, __file__], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    main()
