"""Finds the point with the smallest mean distance to all others, from a matrix that is too large to hold."""

import argparse

import torch
from tqdm import tqdm

from torch_cdist_safe import cdist_chunks


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=250_000)
    parser.add_argument("--block-mib", type=float, default=1024)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    x = torch.randn(options.points, 8)
    print(f"the whole matrix would take {len(x) ** 2 * x.element_size() / 2**30:.3g} GiB")
    means = torch.empty(len(x), device=options.device)
    for rows, block in tqdm(cdist_chunks(x, x, max_bytes=int(options.block_mib * 2**20), device=options.device)):
        means[rows] = block.mean(-1)
    print(f"the medoid is row {int(means.argmin())}, at a mean distance of {means.min().item():.5f}")


if __name__ == "__main__":
    main()
