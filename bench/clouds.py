"""Seeded 3-D point clouds in random order. The seed picks the sample, and the scene is the same for every seed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _log_uniform(low: float, high: float, count: int, generator: torch.Generator) -> Tensor:
    return torch.empty(count).uniform_(math.log(low), math.log(high), generator=generator).exp()


def _on_sphere(count: int, generator: torch.Generator) -> Tensor:
    vectors = torch.randn(count, 3, generator=generator)
    return vectors / vectors.norm(dim=1, keepdim=True)


def uniform(count: int, seed: int = 0) -> Tensor:
    return torch.rand(count, 3, generator=_seeded(seed))


def surface(count: int, seed: int = 0) -> Tensor:
    """A sphere with bumps of a fifth of its radius."""
    directions = _on_sphere(count, _seeded(seed))
    bumps = (directions * torch.tensor([5.0, 6.0, 7.0]) + torch.tensor([0.0, 1.0, 2.0])).sin().prod(1, keepdim=True)
    return 0.4 * directions * (1 + 0.2 * bumps)


def lidar(count: int, seed: int = 0) -> Tensor:
    """A scan from 1.8 m above a plane, with 48 walls from 8 to 100 m away. Its density falls steeply with the range."""
    generator, height = _seeded(seed), 1.8
    walls = _log_uniform(8, 100, 48, _seeded(7))
    azimuth = torch.empty(count).uniform_(0, math.tau, generator=generator)
    slope = torch.empty(count).uniform_(math.radians(-25), math.radians(3), generator=generator).tan()
    to_ground = height / (-slope).clamp(min=1e-6)
    to_wall = walls[(azimuth / math.tau * len(walls)).long() % len(walls)]
    reach = to_ground.minimum(to_wall) + 0.02 * torch.randn(count, generator=generator)
    return torch.stack((reach * azimuth.cos(), reach * azimuth.sin(), height + reach * slope), 1)


def clusters(count: int, seed: int = 0) -> Tensor:
    """64 clusters of widths from 1e-4 to 1e-2 in the unit cube. One point in 1000 is 10 to 10,000 away."""
    generator, scene = _seeded(seed), _seeded(8)
    centres, widths = torch.rand(64, 3, generator=scene), _log_uniform(1e-4, 1e-2, 64, scene)
    own = torch.randint(64, (count,), generator=generator)
    inliers = centres[own] + widths[own, None] * torch.randn(count, 3, generator=generator)
    outliers = _on_sphere(count, generator) * _log_uniform(10, 1e4, count, generator)[:, None]
    return torch.where(torch.rand(count, 1, generator=generator) < 1e-3, outliers, inliers)


def liquid(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Atoms at the density of water, 0.1 in a cubic angstrom, and their cell. They are near the sites of a lattice."""
    generator, side = _seeded(seed), (10 * count) ** (1 / 3)
    steps = math.ceil(count ** (1 / 3))
    sites = torch.cartesian_prod(*[torch.arange(steps) + 0.5] * 3)[
        torch.randperm(steps**3, generator=generator)[:count]
    ]
    return (sites + torch.empty(count, 3).uniform_(-0.3, 0.3, generator=generator)) * side / steps, side * torch.eye(3)


def ragged(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """About `count` points on 64 surfaces, whose sizes differ tenfold, and their offsets."""
    shares = torch.empty(64).uniform_(1, 10, generator=_seeded(seed))
    ends = (shares.cumsum(0) / shares.sum() * count).long()
    return surface(int(ends[-1]), seed), torch.cat((ends.new_zeros(1), ends))


CLOUDS: dict[str, Callable[..., Tensor]] = {
    "uniform": uniform,
    "lidar": lidar,
    "surface": surface,
    "clusters": clusters,
}
