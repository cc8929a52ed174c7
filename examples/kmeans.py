"""Learns a codebook for the 8 x 8 patches of a photograph by k-means.

The photograph is china.jpg, by danielbuechele (CC BY 2.0), as scikit-learn ships it.
"""

import argparse

import torch
from sklearn.datasets import load_sample_image
from torch import Tensor

from torch_cdist_safe import knn


def patches(stride: int, device: str) -> Tensor:
    photo = torch.tensor(load_sample_image("china.jpg"), dtype=torch.float32, device=device)
    return photo.unfold(0, 8, stride).unfold(1, 8, stride).reshape(-1, 3 * 8 * 8)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, default=1, help="pixels from one patch to the next")
    parser.add_argument("--centres", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    x = patches(options.stride, options.device)
    centres = x[torch.randperm(len(x))[: options.centres]]
    print(f"{len(x)} patches, {len(centres)} centres")
    for number in range(options.rounds):
        squares, indices = knn(x, centres, squared=True)
        print(f"round {number}: RMS error of a pixel {(squares.mean() / x.shape[1]).sqrt().item():.3f}")
        # A centre that no patch chose stays where it is.
        centres = centres.scatter_reduce(0, indices.expand_as(x), x, "mean", include_self=False)


if __name__ == "__main__":
    main()
