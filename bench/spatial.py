"""Times the spatial searches, with the build of the tree, beside SciPy and vesin: python -m bench.spatial."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_cdist_safe import knn, radius

from . import clouds
from .timer import mebibytes, median_time, milliseconds, time_and_peak


class Case(NamedTuple):
    name: str
    points: Tensor
    ours: Callable[[Tensor], Any]  # takes the points
    peers: dict[str, Callable[[], Any]]


def _kd_tree(points: Tensor) -> Any:
    return import_module("scipy.spatial").cKDTree(points.cpu().numpy())


def _scipy_knn(x1: Tensor, x2: Tensor, k: int) -> Any:
    return _kd_tree(x2).query(x1.cpu().numpy(), k, workers=torch.get_num_threads())


def _scipy_radius(x: Tensor, r: float) -> dict[str, Callable[[], Any]]:
    """Neither gives distances. The second gives each pair only once and in no order, and has one thread."""
    workers = torch.get_num_threads()
    return {
        "query_ball_point": lambda: _kd_tree(x).query_ball_point(x.cpu().numpy(), r, workers=workers),
        "query_pairs": lambda: _kd_tree(x).query_pairs(r, output_type="ndarray"),
    }


def _vesin(x: Tensor, r: float, cell: Tensor) -> Any:
    calculator = import_module("vesin").NeighborList(cutoff=r, full_list=True)
    return calculator.compute(x.cpu().double().numpy(), cell.cpu().double().numpy(), True, "ijSd", copy=False)


def _radius_for(x: Tensor, neighbours: int) -> float:
    """The radius within which a sample of the points has this many pairs each, on average."""
    sample = x[:2000]
    distances = knn(sample, x, min(64 * neighbours, len(x))).distances
    return float(distances.flatten().kthvalue(min(neighbours, len(x)) * len(sample)).values)


def _cases_on(kind: str, count: int, device: str) -> Iterator[Case]:
    x, other = (clouds.CLOUDS[kind](count, seed).to(device) for seed in (0, 1))
    name = f"{kind}, {count:,}"
    yield Case(f"16 nearest, {name}", x, lambda x: knn(x, x, 16), {"query": lambda: _scipy_knn(x, x, 16)})
    yield Case(
        f"nearest in another cloud, {name}", x, lambda x: knn(x, other), {"query": lambda: _scipy_knn(x, other, 1)}
    )
    r = _radius_for(x, 32)
    yield Case(f"radius with 32 pairs each, {name}", x, lambda x: radius(x, x, r), _scipy_radius(x, r))


def _cases(sizes: Sequence[int], device: str) -> Iterator[Case]:
    for count in sizes:
        for kind in clouds.CLOUDS:
            yield from _cases_on(kind, count, device)
    x, ptr = (tensor.to(device) for tensor in clouds.ragged(round(0.69 * max(sizes))))
    yield Case(
        f"16 nearest, 64 ragged surfaces, {len(x):,}",
        x,
        lambda x: knn(x, x, 16, ptr1=ptr, ptr2=ptr),
        {"query": lambda: [_scipy_knn(own, own, 16) for own in x.split(ptr.diff().tolist())]},
    )
    atoms, cell = (tensor.to(device) for tensor in clouds.liquid(min(sizes)))
    yield Case(
        f"periodic, cutoff 5, liquid, {len(atoms):,}",
        atoms,
        lambda x: radius(x, x, 5.0, exclude_self=True, cell=cell),
        {"vesin": lambda: _vesin(atoms, 5.0, cell)},
    )


def _passes(case: Case) -> Iterator[Callable[[], Any]]:
    """Forward, backward, and then the backward of that gradient."""
    yield functools.partial(case.ours, case.points)
    leaf = case.points.detach().requires_grad_()
    distances = case.ours(leaf).distances
    backward = functools.partial(torch.autograd.grad, distances, leaf, torch.ones_like(distances), retain_graph=True)
    yield backward
    (gradient,) = backward(create_graph=True)
    yield functools.partial(torch.autograd.grad, gradient, leaf, torch.randn_like(gradient), retain_graph=True)


def _row(case: Case, device: str, budget: float, with_peers: bool) -> str:
    ours = []
    for call in _passes(case):
        call()
        ours.append(time_and_peak(call, device, budget))
    times = {name: median_time(peer, "cpu", budget) for name, peer in case.peers.items() if with_peers}
    peers = "; ".join(f"{name} {ms:.0f} ({ms / ours[0][0]:.1f}x)" for name, ms in times.items())
    cells = case.name, *(milliseconds(ms) for ms, _ in ours), mebibytes(ours[0][1]), peers or "-"
    return f"| {' | '.join(cells)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10**5, 10**6], help="points in a cloud")
    parser.add_argument("--rows", default="", help="only the rows whose names hold this text")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds for each timing")
    parser.add_argument("--no-peers", action="store_true", help="leave out SciPy and vesin")
    options = parser.parse_args(arguments)
    print(f"On {options.device}, in ms. The peers run on the CPU, with {torch.get_num_threads()} threads.\n")
    print("| Search | Forward | Backward | Second backward | Forward MiB | Peers, forward |\n" + "|---" * 6 + "|")
    for case in _cases(options.sizes, options.device):
        if options.rows in case.name:
            print(_row(case, options.device, options.budget, not options.no_peers), flush=True)


if __name__ == "__main__":
    main()
