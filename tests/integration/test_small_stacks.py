"""Every CPU kernel runs in a thread with 128 KiB of stack, which is musl's default.

An overflow kills the process, so this file also runs as the program of a subprocess.
"""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.checks import FULL_TYPES, HALF_TYPES, NORMS
from support.spatial import tree
from torch_cdist_safe import cdist, knn, nearest_both, pdist, radius
from torch_cdist_safe._native import C

STACK_KIB = 128
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

# One for each way in which a call is cut up.
SHAPES = (
    ((300, 70), (300, 70)),
    ((107, 3), (531, 3)),
    ((1, 1031), (61, 1031)),
    ((301, 5), (3, 5)),
    ((3, 20001), (5, 20001)),
    ((5, 8201), (13, 8201)),
    ((2, 7), (30011, 7)),
    ((101, 5, 2), (101, 7, 2)),
    ((5, 1, 13, 17), (7, 35, 17)),
)


def every_pass(x1, x2, options):
    leaves = x1.detach().requires_grad_(), x2.detach().requires_grad_()
    results = [cdist(*leaves, **options), pdist(leaves[0], options["p"]), *nearest_both(*leaves, **options)[::2]]
    results += [knn(*leaves, k, **options).distances for k in (3, 140)]
    a, b = (x.flatten(0, -2)[:200] for x in leaves)
    with tree(True):
        results += [knn(a, b, 3, **options).distances, radius(a, b, 2, options["p"]).distances]
        results.append(radius(a[:20, :3], b[:, :3], 1, cell=3 * torch.eye(min(a.shape[1], 3))).distances)
    return results, torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results])


def main():
    torch.manual_seed(0)
    torch.set_num_threads(2)
    threading.stack_size(STACK_KIB * 1024)
    metrics = [*({"p": p} for p in NORMS), {"p": 2, "squared": True}]
    with ThreadPoolExecutor(1) as small_stack:
        for place, shapes in enumerate(SHAPES):
            for dtype in (*FULL_TYPES, HALF_TYPES[place % 2]):
                x1, x2 = (torch.randn(shape, dtype=dtype) for shape in shapes)
                x1[..., 0, :] = x2[..., 0, :].flatten()[: x2.shape[-1]]  # equal rows are computed again
                x2 = x2.mT.contiguous().mT if place % 3 == 2 else x2
                for options in metrics:
                    print(shapes, dtype, options, flush=True)
                    found = small_stack.submit(every_pass, x1, x2, options).result()
                    torch.testing.assert_close(found, every_pass(x1, x2, options), rtol=0, atol=0, equal_nan=True)
    print("finished on", C.instruction_set())


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_cpu_kernel(name):
    if INSTRUCTION_SETS.index(name) > INSTRUCTION_SETS.index(C.instruction_set()):
        pytest.skip(f"this CPU lacks {name}")
    variables = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TORCH_CDIST_SAFE_CPU": name,
        "OMP_STACKSIZE": f"{STACK_KIB}K",
    }
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, [f"finished on {name}"]), done.stderr


if __name__ == "__main__":
    main()
