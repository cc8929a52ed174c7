"""Trained embeddings: the token table of sentence-transformers/all-MiniLM-L6-v2, rounded to float16.

That model is by the Sentence Transformers project, under the Apache 2.0 licence. It is read from the Hugging Face
cache, and its 91 MB are downloaded if they are not there. For a machine without a network,
`python -m bench.embeddings FILE` saves the table alone, in 23 MB.
"""

import argparse
import functools
import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from .datasets import Dataset

TOKENS, FEATURES = 30522, 384
_MODEL, _TABLE = "sentence-transformers/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight"


def _read_table(path: Path) -> Tensor:
    """A safetensors file holds the length of its JSON header, that header, and then the tensors' bytes."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[_TABLE]
        begin, end = entry["data_offsets"]
        file.seek(file.tell() + begin)
        values = torch.frombuffer(bytearray(file.read(end - begin)), dtype={"F32": torch.float32}[entry["dtype"]])
    return values.view(entry["shape"]).half()


@functools.cache
def _table(path: Path | None) -> Tensor:
    path = path or Path(import_module("huggingface_hub").hf_hub_download(_MODEL, "model.safetensors"))
    return _read_table(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=True)


def token_embeddings(path: Path | None = None) -> Dataset:
    """Distinct tokens, in a random order. `path` is a file that this module saved, or the model's own."""

    def points(rows: int, features: int, device: str, seed: int = 0) -> Tensor:
        table = _table(path)
        if rows > table.shape[0] or features > table.shape[1]:
            raise ValueError(f"the table has shape {tuple(table.shape)}, but {(rows, features)} was asked for")
        order = torch.randperm(len(table), generator=torch.Generator().manual_seed(seed))
        return table[order[:rows], :features].to(device, torch.float32)

    return points


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to save the table, such as tokens.pt")
    parser.add_argument("--model", type=Path, help="the model's safetensors file, if it is not to come from the cache")
    options = parser.parse_args(arguments)
    torch.save(_table(options.model), options.file)


if __name__ == "__main__":
    main()
