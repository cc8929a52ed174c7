"""Ctrl-C ends a long CPU call, and leaves a usable process.

This file also runs as the program of a subprocess. Left alone, each of its calls would take many minutes, so the test
needs no fine clock.
"""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from support.checks import check, check_pdist, points
from support.neighbours import check_knn
from torch_cdist_safe import cdist, knn, nearest_both, pdist, radius

OPS = torch.ops.torch_cdist_safe
P = 2.5  # among the slowest
PATIENCE_SECONDS = 20


class InBackward(torch.autograd.Function):
    """Lets autograd's engine make a call, without the long forward pass that would come first."""

    @staticmethod
    def forward(ctx, x, call):
        ctx.call = call
        return x.clone()

    @staticmethod
    def backward(ctx, grad_output):
        ctx.call()
        return grad_output, None


def in_backward(call):
    return InBackward.apply(torch.zeros((), requires_grad=True), call).backward


def long_calls():
    """Each has 2^40 terms. Rows that overlap take no memory."""
    few, many = 2**8, 2**16
    x1, x2, x = (torch.rand(n + d - 1).unfold(0, d, 1) for n, d in ((few, many), (many, many), (2**12, 2**17)))
    ones, indices = torch.ones(few, many), torch.arange(many).repeat(few, 1)
    ptr1, ptr2 = torch.tensor([0, few]), torch.tensor([0, many])
    sphere = torch.nn.functional.normalize(torch.randn(2**20, 3), p=P)
    options, needs = (P, False), (True, False)
    return {
        "cdist": lambda: cdist(x1, x2, P),
        "pdist": lambda: pdist(x, P),
        "knn": lambda: knn(x1, x2, 3, P),
        "knn with long lists": lambda: knn(x1, x2, 500, P),
        "nearest_both": lambda: nearest_both(x1, x2, P),
        "ragged knn": lambda: knn(x1, x2, 3, P, ptr1=ptr1, ptr2=ptr2),
        "radius": lambda: radius(x1, x2, 1, P),
        "a tree that cannot prune": lambda: knn(1e-9 * sphere, sphere, 3, P),
        "cdist backward": in_backward(lambda: OPS._cdist_backward(ones, x1, x2, ones, P, True, False, *needs)),
        "knn backward": in_backward(
            lambda: OPS._search_backward(x1, x2, ones, ones, indices, None, None, None, *options, *needs)
        ),
    }


def seconds_to_stop(call):
    sent = []

    def press():
        sent.append(time.monotonic())
        signal.raise_signal(signal.SIGINT)

    threading.Timer(0.3, press).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    return time.monotonic() - sent[0]


def main(threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with the signal ignored
    x1, x2 = points("cpu", 100, 110, 40)
    check(x1, x2, P)  # so that no signal lands in a lazy import
    for name, call in long_calls().items():
        seconds = seconds_to_stop(call)
        print(f"{name}: stopped after {seconds:.3f} s", flush=True)
        assert seconds < PATIENCE_SECONDS, name
        check(x1, x2, P)
        check_pdist(x1, P)
        check_knn(x1, x2, 3, P)


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_every_long_call(threads):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, str(threads)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stdout.count("stopped")) == (0, len(long_calls())), done.stdout + done.stderr


if __name__ == "__main__":
    main(int(sys.argv[1]))
