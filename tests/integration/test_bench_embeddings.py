"""The benchmark's trained embeddings are read from a model's file, or from a saved copy of its table."""

import json

import pytest
import torch

from bench import embeddings


@pytest.fixture
def table():
    return torch.randn(30, 7)


@pytest.fixture
def model(tmp_path, table):
    """A safetensors file in which another tensor comes first."""
    entries = {
        "other": {"dtype": "I64", "shape": [2], "data_offsets": [0, 16]},
        "embeddings.word_embeddings.weight": {"dtype": "F32", "shape": [30, 7], "data_offsets": [16, 16 + 840]},
    }
    header, path = json.dumps(entries).encode(), tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(16) + table.numpy().tobytes())
    return path


def test_the_points_are_distinct_rows_of_the_table(device, model, table):
    dataset = embeddings.token_embeddings(model)
    points = dataset(30, 7, device)
    assert (points.dtype, points.device.type) == (torch.float32, device)
    assert sorted(points.tolist()) == sorted(table.half().tolist())
    assert torch.equal(dataset(9, 4, device), points[:9, :4])
    assert not torch.equal(dataset(30, 7, device, seed=1), points)
    with pytest.raises(ValueError, match=r"\(30, 7\), but \(31, 7\)"):
        dataset(31, 7, device)


def test_a_saved_table_gives_the_same_points(model, tmp_path):
    embeddings.main([str(tmp_path / "tokens.pt"), "--model", str(model)])
    saved, original = (embeddings.token_embeddings(path)(20, 7, "cpu") for path in (tmp_path / "tokens.pt", model))
    assert torch.equal(saved, original)
