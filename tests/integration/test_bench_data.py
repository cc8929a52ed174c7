"""The benchmark's kinds of data are repeatable, and are what their names say."""

import pytest
import torch

from bench import datasets
from bench.datasets import DATASETS
from bench.workloads import NO_LOSS, TABLES, Workload


@pytest.mark.parametrize("features", [1, 31, 300])
@pytest.mark.parametrize("name", DATASETS)
def test_points_depend_on_the_seed_alone(name, features, device):
    points = DATASETS[name](200, features, device)
    assert (points.shape, points.dtype, points.device.type) == ((200, features), torch.float32, device)
    assert points.isfinite().all()
    assert torch.equal(points, DATASETS[name](200, features, device))
    assert features == 1 or not torch.equal(points, DATASETS[name](200, features, device, seed=1))


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("normal", 0, 1e-4),
        ("photo patches", 0.2, 0.4),
        ("unscaled table", 0.2, 0.4),
        ("classifier features", 0.005, 0.1),
        ("30 clusters", 0.025, 0.045),
        ("low rank", 0.02, 0.1),
        ("near-duplicates", 0.005, 0.015),
    ],
)
def test_share_of_pairs_that_cancel(name, least, most, device):
    x1, x2 = (x.double() for x in datasets.pair(DATASETS[name], 400, 500, 192, device))
    x1, x2 = x1 - x2.mean(0), x2 - x2.mean(0)
    squares = torch.cdist(x1, x2).square()
    cancels = squares < (x1.square().sum(1, keepdim=True) + x2.square().sum(1)) / 4
    assert least <= cancels.double().mean() <= most
    assert len(torch.cat([x1, x2]).unique(dim=0)) >= 890  # the photograph has some flat sky


def test_a_patch_is_a_square_of_the_photograph():
    patch = datasets.photo_patches(1, 48, "cpu").view(4, 4, 3)
    squares = datasets._photograph().unfold(0, 4, 1).unfold(1, 4, 1)
    assert (squares == patch.permute(2, 0, 1)).flatten(2).all(2).any()


@pytest.mark.parametrize("n", [20, None])
def test_every_matrix_is_padded_at_its_end(n, device):
    x1, x2, _ = Workload("", (3, 8, n, 5), 2, NO_LOSS, torch.float64, data="padded").inputs(device)
    assert (x2 is x1) == (n is None)
    for x, rows in ((x1, 8), (x2, n or 8)):
        assert x.dtype == torch.float64 and x.is_contiguous()
        assert x.any(-1).tolist() == [[row < rows // 2 for row in range(rows)]] * 3


def test_rows_name_known_data():
    assert {row.data for table in TABLES.values() for row in table.rows} <= set(DATASETS)
