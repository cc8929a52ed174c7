"""Each example does its job, at a small size."""

import itertools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import oracle
from support.ranks import LOOPBACK

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(device, capsys):
    def output(name, *arguments):
        runpy.run_path(str(ROOT / "examples" / name))["main"]([f"--device={device}", *arguments])
        return capsys.readouterr()

    return output


def figures(text, label):
    return [float(figure) for figure in re.findall(label + r" ([\d.]+)", text)]


def test_fit_point_cloud(run, tmp_path):
    picture = tmp_path / "fit.png"
    losses = figures(run("fit_point_cloud.py", "--points=500", "--steps=60", f"--picture={picture}").out, "loss")
    assert losses[-1] < losses[0] / 10
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_gaussian_process(run, tmp_path):
    picture = tmp_path / "process.png"
    output = run("gaussian_process.py", "--points=400", "--steps=25", f"--picture={picture}")
    assert figures(output.out, r"learned \w+") == pytest.approx(figures(output.out, "true"), rel=0.25)
    assert figures(output.out, "error")[0] < 0.25
    assert "25/25" in output.err and picture.read_bytes().startswith(b"\x89PNG")


def test_sinkhorn_flow(run, tmp_path):
    picture = tmp_path / "flow.png"
    output = run("sinkhorn_flow.py", "--points=200", "--steps=8", f"--picture={picture}")
    values = figures(output.out, "divergence")
    assert len(values) == 4 and values[-1] < values[0] / 100
    assert "9/9" in output.err and picture.read_bytes().startswith(b"\x89PNG")


def test_fit_potential(run, tmp_path):
    picture = tmp_path / "fit.png"
    errors = figures(run("fit_potential.py", "--structures=4", "--steps=100", f"--picture={picture}").out, "error")
    assert errors[-1] < errors[0] / 5
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_hard_negatives(run):
    output = run("hard_negatives.py", "--steps=100").out
    before, after = figures(output, "accuracy")
    assert after > 0.9 > before
    assert len(set(re.search(r"is a (\d), at [\d.]+ from a (\d)", output).groups())) == 2


def test_kmeans(run):
    errors = figures(run("kmeans.py", "--stride=16", "--centres=20", "--rounds=4").out, "pixel")
    assert len(errors) == 4
    assert all(after < before for before, after in itertools.pairwise(errors))


def test_medoid(run):
    output = run("medoid.py", "--points=600", "--block-mib=0.25")
    torch.manual_seed(0)
    x = torch.randn(600, 8)
    assert figures(output.out, "row") == [oracle.distances(x, x).sum(-1).argmin()]
    assert "6/6" in output.err


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs libuv, which torch for Windows lacks")
def test_sharded_search_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["--nproc-per-node=2", "examples/sharded_search.py", "--rows=300", "--queries=20", "--device=cpu"]
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [*torchrun, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "40 of 40 queries found their source among 600 rows" in done.stdout
