"""Pulls a ball of points onto a knot with a chamfer loss, and draws the result."""

import argparse
import math

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torch_cdist_safe import chamfer_distance


def knot(count: int, device: str) -> Tensor:
    t = 2 * math.pi * torch.rand(count, device=device)
    curve = torch.stack([t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos(), -(3 * t).sin()], -1)
    return curve + 0.25 * torch.nn.functional.normalize(torch.randn_like(curve))


def draw(clouds: dict[str, Tensor], path: str) -> None:
    figure = Figure(figsize=(3 * len(clouds), 3.5), layout="constrained")
    for axes, (title, cloud) in zip(figure.subplots(1, len(clouds)), clouds.items(), strict=True):
        x, y, z = cloud[cloud[:, 2].argsort()].T.tolist()
        axes.scatter(x, y, c=z, s=1, vmin=-1.5, vmax=1.5, linewidths=0)
        axes.set(title=title, xlim=(-3.5, 3.5), ylim=(-3.7, 3.3), aspect="equal")
        axes.set_axis_off()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--picture", default="fit_point_cloud.png")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    target = knot(options.points, options.device)
    cloud = torch.randn_like(target).requires_grad_()
    optimizer = torch.optim.Adam([cloud], lr=0.05)
    snapshots = {}
    for step in range(options.steps + 1):
        loss = chamfer_distance(cloud, target)
        if step in (0, options.steps // 10, options.steps):
            print(f"step {step}: chamfer loss {loss.item():.5f}")
            snapshots[f"step {step}"] = cloud.detach().clone()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    draw({**snapshots, "target": target}, options.picture)


if __name__ == "__main__":
    main()
