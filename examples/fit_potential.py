"""Trains a small pair potential on forces in periodic cells, and draws what it has learned."""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from torch_cdist_safe import radius

CUTOFF = 5.0
PairEnergy = Callable[[Tensor], Tensor]


class Structures(NamedTuple):
    positions: Tensor  # of all structures, end to end
    ptr: Tensor
    cells: Tensor


def structures(count: int, device: str) -> Structures:
    """Shaken crystals of 8 to 27 atoms, in skewed cells that are about as wide as the cutoff."""
    positions, cells = [], []
    for sites in torch.randint(2, 4, (count, 3)):
        cell = 2.8 * sites[:, None] * (torch.eye(3) + 0.08 * torch.randn(3, 3))
        fractions = torch.cartesian_prod(*(torch.arange(n) / n for n in sites.tolist()))
        positions.append(fractions @ cell + 0.2 * torch.randn_like(fractions))
        cells.append(cell)
    ptr = torch.tensor([0, *map(len, positions)]).cumsum(0)
    return Structures(torch.cat(positions).to(device), ptr.to(device), torch.stack(cells).to(device))


def envelope(distances: Tensor) -> Tensor:
    return (1 + torch.cos(math.pi * distances / CUTOFF)) / 2


def morse(distances: Tensor) -> Tensor:
    decay = torch.exp(2.7 - distances)
    return (decay * decay - 2 * decay) * envelope(distances)


class Potential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 1))

    def forward(self, distances: Tensor) -> Tensor:
        return self.layers(2 * distances[:, None] - CUTOFF)[:, 0] * envelope(distances)


def forces(pair_energy: PairEnergy, batch: Structures) -> Tensor:
    x = batch.positions.detach().requires_grad_()
    pairs = radius(x, x, CUTOFF, exclude_self=True, ptr1=batch.ptr, ptr2=batch.ptr, cell=batch.cells)
    energy = pair_energy(pairs.distances).sum() / 2
    return -torch.autograd.grad(energy, x, create_graph=True)[0]


def draw(model: Potential, true: Tensor, predicted: Tensor, path: str) -> None:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    curves, parity = figure.subplots(1, 2)
    distances = torch.linspace(1.8, CUTOFF, 200, device=true.device)
    curves.plot(distances.tolist(), morse(distances).tolist(), label="true")
    curves.plot(distances.tolist(), model(distances).tolist(), "--", label="learned from forces")
    curves.set(xlabel="distance", ylabel="pair energy")
    curves.legend()
    parity.scatter(true.flatten().tolist(), predicted.flatten().tolist(), s=3, linewidths=0)
    parity.set(xlabel="true force", ylabel="predicted force", title="structures not trained on")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--structures", type=int, default=16, help="in a batch")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--picture", default="fit_potential.png")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    model = Potential().to(options.device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=options.steps)
    held_out = structures(32, options.device)
    true = forces(morse, held_out)
    for step in range(options.steps + 1):
        if step in (0, options.steps // 4, options.steps):
            error = (forces(model, held_out) - true).norm() / true.norm()
            print(f"step {step}: relative force error {error.item():.4f}")
        if step < options.steps:
            batch = structures(options.structures, options.device)
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(forces(model, batch), forces(morse, batch).detach(), beta=0.1).backward()
            optimizer.step()
            schedule.step()
    draw(model, true, forces(model, held_out), options.picture)


if __name__ == "__main__":
    main()
