"""Kinds of data. Each gives float32 points, and the same ones for the same size, device and seed.

The public data ships with scikit-learn:
- china.jpg, a photograph by danielbuechele on Flickr, CC BY 2.0;
- Breast Cancer Wisconsin (Diagnostic), by W. H. Wolberg, W. N. Street and O. L. Mangasarian, from the UCI repository;
- Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak, from the UCI repository.
"""

import functools
import math
from typing import Protocol

import torch
from torch import Tensor

_LAYER_WIDTHS = (128, 256)
_EPOCHS = 25


class Dataset(Protocol):
    def __call__(self, rows: int, features: int, device: str, seed: int = 0) -> Tensor: ...


class _Random:
    """Leaves torch's global generators alone."""

    def __init__(self, device: str, seed: int) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=torch.float32)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device=self._device)

    def distinct_below(self, limit: int, count: int) -> Tensor:
        """Repeats a number only when all are used up."""
        order = torch.randperm(limit, generator=self._generator, device=self._device)
        return order[torch.arange(count, device=self._device) % limit]


def normal(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
    return _Random(device, seed).normal(rows, features)


def offset(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
    return normal(rows, features, device, seed) + 100


def padded(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
    """The second half of the rows is zero."""
    points = normal(rows, features, device, seed)
    points[rows // 2 :] = 0
    return points


def clusters(count: int, width: float = 0.2) -> Dataset:
    def points(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
        centres = normal(count, features, "cpu", seed + 1).to(device)
        random = _Random(device, seed)
        return centres[random.below(count, rows)] + width * random.normal(rows, features)

    return points


def low_rank(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
    """Rank 4, with a little noise."""
    random = _Random(device, seed)
    return random.normal(rows, 4) @ random.normal(4, features) + 0.01 * random.normal(rows, features)


def near_duplicates(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
    """About eight copies of each point, 1e-3 apart in each feature."""
    random = _Random(device, seed)
    originals = random.normal(math.ceil(rows / 8), features)
    return originals[random.below(len(originals), rows)] + 1e-3 * random.normal(rows, features)


@functools.cache
def _photograph() -> Tensor:
    from sklearn.datasets import load_sample_image

    return torch.tensor(load_sample_image("china.jpg"), dtype=torch.float32) / 255


def photo_patches(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
    """Square RGB patches, cut short to the features asked for: 192 is 8 x 8 x 3, and 768 is 16 x 16 x 3."""
    photo = _photograph().to(device)
    height, width, colours = photo.shape
    side = math.ceil(math.sqrt(features / colours))
    down, across = max(1, height - side + 1), max(1, width - side + 1)
    places = _Random(device, seed).distinct_below(down * across, rows)
    corners = (places // across * width + places % across) * colours
    feature = torch.arange(features, device=device)
    steps = feature // (side * colours) * (width * colours) + feature % (side * colours)
    return photo.flatten()[(corners[:, None] + steps) % photo.numel()]


@functools.cache
def _records() -> Tensor:
    from sklearn.datasets import load_breast_cancer

    return torch.tensor(load_breast_cancer().data, dtype=torch.float32)


def unscaled_table(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
    """Resampled records, with noise of 5% of each column's spread. Past 30 features, the columns repeat."""
    records = _records().to(device)
    records = records[:, torch.arange(features, device=device) % records.shape[1]]
    random = _Random(device, seed)
    return records[random.below(len(records), rows)] + 0.05 * records.std(0) * random.normal(rows, features)


@functools.cache
def _digits() -> tuple[Tensor, Tensor]:
    """The images, each as it is and moved by a pixel in four ways, and the labels."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    framed = torch.nn.functional.pad(torch.tensor(digits.images, dtype=torch.float32) / 16, (1, 1, 1, 1))
    moved = [framed[:, y : y + 8, x : x + 8].flatten(1) for y, x in ((1, 1), (0, 1), (2, 1), (1, 0), (1, 2))]
    return torch.stack(moved, 1), torch.tensor(digits.target)


def _noisy_views(images: Tensor, chosen: Tensor, random: _Random) -> Tensor:
    views = images[chosen, random.below(images.shape[1], *chosen.shape)]
    return views + 0.1 * random.normal(*views.shape)


@functools.cache
def _hidden_layers() -> list[tuple[Tensor, Tensor]]:
    """The weights and biases of a ReLU network that is trained to read the digits."""
    from sklearn.neural_network import MLPClassifier
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    images, labels = _digits()
    random = _Random("cpu", 0)
    network = MLPClassifier(_LAYER_WIDTHS, learning_rate_init=3e-3, random_state=0)
    with threadpool_limits(1):  # so that the weights do not depend on the number of cores
        for _ in range(_EPOCHS):
            views = _noisy_views(images, torch.arange(len(images)), random)
            network.partial_fit(views.numpy(), labels.numpy(), classes=range(10))
    layers = zip(network.coefs_[:-1], network.intercepts_[:-1], strict=True)
    return [(torch.from_numpy(weight).float(), torch.from_numpy(bias).float()) for weight, bias in layers]


def classifier_features(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
    """The last hidden layer, on moved and noisy digits. Past its 256 features come more views of the same digit."""
    images = _digits()[0].to(device)
    random = _Random(device, seed)
    chosen = random.below(len(images), rows, 1).expand(-1, math.ceil(features / _LAYER_WIDTHS[-1]))
    x = _noisy_views(images, chosen, random)
    (weight1, bias1), (weight2, bias2) = ([tensor.to(device) for tensor in layer] for layer in _hidden_layers())
    x = ((x @ weight1 + bias1).relu() @ weight2[:, :features] + bias2[:features]).relu()
    return x.flatten(1)[:, :features].contiguous()


DATASETS: dict[str, Dataset] = {
    "normal": normal,
    "offset": offset,
    "padded": padded,
    "photo patches": photo_patches,
    "unscaled table": unscaled_table,
    "classifier features": classifier_features,
    "10 tight clusters": clusters(10, 0.01),
    "30 clusters": clusters(30),
    "200 clusters": clusters(200),
    "low rank": low_rank,
    "near-duplicates": near_duplicates,
}


def pair(
    dataset: Dataset, m: int, n: int, features: int, device: str, seed: int = 0, batch: tuple[int, ...] = ()
) -> tuple[Tensor, Tensor]:
    """x1 and x2 from one draw. Rows are dealt out in turn, so that padding ends up at the end of every matrix."""
    points = dataset((m + n) * math.prod(batch), features, device, seed).view(m + n, *batch, features)
    row = torch.arange(m + n, device=device)
    is_first = (row + 1) * m // (m + n) > row * m // (m + n)
    return points[is_first].movedim(0, -2).contiguous(), points[~is_first].movedim(0, -2).contiguous()
