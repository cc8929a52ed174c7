"""Searches a database of which each rank holds a shard. With a GPU for each rank, or with --device cpu:

torchrun --standalone --nproc-per-node 2 examples/sharded_search.py
"""

import argparse
import os

import torch
import torch.distributed as dist

from torch_cdist_safe import distributed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="in each shard")
    parser.add_argument("--queries", type=int, default=1000, help="for each shard")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)
    shard = torch.randn(options.rows, 128, device=options.device)

    # The queries are noisy copies of the first rows of every shard, so the right answers are known.
    own = shard[: options.queries]
    parts = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(parts, own + 0.1 * torch.randn_like(own))
    sources = torch.cat([owner * len(shard) + torch.arange(len(own)) for owner in range(ranks)])

    found = distributed.knn(torch.cat(parts), shard, k=10)
    if rank == 0:
        hits = int((found.indices[:, 0].cpu() == sources).sum())
        print(f"{hits} of {len(sources)} queries found their source among {ranks * len(shard)} rows")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
