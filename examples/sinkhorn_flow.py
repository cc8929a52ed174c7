"""Moves a square of points onto a spiral, along the gradient of their Sinkhorn divergence."""

import argparse
import math

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

from torch_cdist_safe import logsumexp

DIAMETER, ANNEALING = 4.0, 0.7  # the blur starts at the size of the scene, and shrinks by this factor in each round


def spiral(count: int, device: str) -> Tensor:
    t = torch.rand(count).sqrt()
    curve = t[:, None] * torch.stack([(4 * math.pi * t).cos(), (4 * math.pi * t).sin()], -1)
    return (curve + 0.03 * torch.randn_like(curve) + torch.tensor([0.6, 0.0])).to(device)


def softmin(x: Tensor, y: Tensor, potential: Tensor, epsilon: float) -> Tensor:
    """One Sinkhorn update, for the cost |x - y|^2 / 2 and equal masses."""
    return -epsilon * logsumexp(x, y, potential / epsilon - math.log(len(y)), scale=0.5 / epsilon)


def divergence(x: Tensor, y: Tensor, blur: float) -> Tensor:
    """At the optimal potentials, only the last update needs a gradient."""
    rounds = math.ceil(math.log(blur / DIAMETER, ANNEALING))
    with torch.no_grad():
        f, g, own_f, own_g = (points.new_zeros(len(points)) for points in (x, y, x, y))
        for number in range(rounds + 3):
            epsilon = max(DIAMETER * ANNEALING**number, blur) ** 2
            f, g = (f + softmin(x, y, g, epsilon)) / 2, (g + softmin(y, x, f, epsilon)) / 2
            own_f, own_g = (own_f + softmin(x, x, own_f, epsilon)) / 2, (own_g + softmin(y, y, own_g, epsilon)) / 2
        of_y = softmin(y, x, f, epsilon) - softmin(y, y, own_g, epsilon)
    return (softmin(x, y, g, epsilon) - softmin(x, x.detach(), own_f, epsilon)).mean() + of_y.mean()


def draw(clouds: dict[str, Tensor], target: Tensor, colours: Tensor, path: str) -> None:
    figure = Figure(figsize=(3 * len(clouds), 2.3), layout="constrained")
    for axes, (title, cloud) in zip(figure.subplots(1, len(clouds)), clouds.items(), strict=True):
        axes.scatter(*target.T.tolist(), c="lightgrey", s=2, linewidths=0)
        axes.scatter(*cloud.T.tolist(), c=colours.tolist(), s=2, linewidths=0)
        axes.set(title=title, xlim=(-1.7, 1.8), ylim=(-1.15, 1.05), aspect="equal")
        axes.set_axis_off()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=4000)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--blur", type=float, default=0.02)
    parser.add_argument("--picture", default="sinkhorn_flow.png")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    target = spiral(options.points, options.device)
    cloud = (torch.rand(options.points, 2) - torch.tensor([1.6, 0.5])).to(target)
    colours, snapshots, values = cloud[:, 1], {}, {}
    for step in trange(options.steps + 1, desc="flowing"):
        loss = divergence(cloud.requires_grad_(), target, options.blur)
        if step in (0, options.steps // 8, options.steps // 4, options.steps):
            snapshots[f"step {step}"], values[step] = cloud.detach(), loss.item()
        cloud = cloud.detach() - 0.4 * len(cloud) * torch.autograd.grad(loss, cloud)[0]
    for step, value in values.items():
        print(f"step {step}: divergence {value:.6f}")
    draw(snapshots, target, colours, options.picture)


if __name__ == "__main__":
    main()
