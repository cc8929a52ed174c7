"""Gaussian-process regression by conjugate gradients, which learns a lengthscale for each feature and the noise."""

import argparse
import math
from collections.abc import Callable

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

from torch_cdist_safe import kernel_matmul

TRUE_LENGTHSCALES, TRUE_NOISE = (0.1, 0.3), 0.5
PROBES = 15  # with the targets they make 16 columns, which one pass over the pairs takes


def random_function(device: str, waves: int = 500) -> Callable[[Tensor], Tensor]:
    """Random Fourier features approximate a draw from the process with the true lengthscales."""
    frequencies = (torch.randn(waves, 2) / torch.tensor(TRUE_LENGTHSCALES)).to(device)
    phases = 2 * math.pi * torch.rand(waves).to(device)
    return lambda x: (x @ frequencies.T + phases).cos().sum(-1) * math.sqrt(2 / waves)


def solve(multiply: Callable[[Tensor], Tensor], b: Tensor, x: Tensor, tolerance: float) -> Tensor:
    """Conjugate gradients for each column of b, starting from x."""
    direction = residual = b - multiply(x)
    squares, enough = residual.square().sum(0), tolerance**2 * b.square().sum(0)
    for _ in range(len(b)):
        if (squares <= enough).all():
            break
        product = multiply(direction)
        step = torch.where(squares > enough, squares / (direction * product).sum(0), 0)
        x, residual = x + step * direction, residual - step * product
        earlier, squares = squares, residual.square().sum(0)
        direction = residual + squares / earlier * direction
    return x


def draw(x: Tensor, y: Tensor, images: dict[str, Tensor], path: str) -> None:
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    first, *others = figure.subplots(1, 3)
    first.scatter(*x.T.tolist(), c=y.tolist(), s=3, vmin=-2.5, vmax=2.5, linewidths=0)
    for axes, image in zip(others, images.values(), strict=True):
        axes.imshow(image.T.tolist(), origin="lower", extent=(0, 1, 0, 1), vmin=-2.5, vmax=2.5)
    for axes, title in zip((first, *others), ("noisy samples", *images), strict=True):
        axes.set(title=title, xlim=(0, 1), ylim=(0, 1), aspect="equal")
        axes.set_axis_off()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=3000)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--picture", default="gaussian_process.png")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    truth = random_function(options.device)
    x = torch.rand(options.points, 2).to(options.device)
    y = truth(x) + TRUE_NOISE * torch.randn(len(x)).to(x)
    logarithms = x.new_tensor([0.2, 0.2, 1.0]).log().requires_grad_()  # of the lengthscales and the noise

    def covariance_times(v: Tensor) -> Tensor:
        return kernel_matmul(x, x, v, lengthscale=logarithms[:2].exp()) + (2 * logarithms[2]).exp() * v

    probes = torch.randn(len(x), PROBES).sign().to(x)
    targets = torch.cat([y[:, None], probes], -1)
    solved = torch.zeros_like(targets)
    optimizer = torch.optim.Adam([logarithms], lr=0.1, betas=(0.7, 0.9))
    for step in trange(options.steps, desc="learning"):
        with torch.no_grad():
            solved = solve(covariance_times, targets, solved, tolerance=0.01)
        # This has the gradient of the negative log likelihood. The probes estimate that of its log determinant.
        products = (solved * covariance_times(torch.cat([-solved[:, :1], probes / PROBES], -1))).sum() / 2
        optimizer.zero_grad()
        products.backward()
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / options.steps)
        optimizer.step()

    with torch.no_grad():
        weights = solve(covariance_times, y[:, None], solved[:, :1], tolerance=0.001)[:, 0]
        grid = torch.cartesian_prod(*[torch.linspace(0, 1, 100).to(x)] * 2)
        mean = kernel_matmul(grid, x, weights, lengthscale=logarithms[:2].exp())
    names, true_values = ("lengthscale", "lengthscale", "noise"), (*TRUE_LENGTHSCALES, TRUE_NOISE)
    for name, learned, true in zip(names, logarithms.exp().tolist(), true_values, strict=True):
        print(f"learned {name} {learned:.3f}, true {true}")
    print(f"root-mean-square error {(mean - truth(grid)).square().mean().sqrt():.3f}")
    draw(x, y, {"posterior mean": mean.view(100, 100), "truth": truth(grid).view(100, 100)}, options.picture)


if __name__ == "__main__":
    main()
