"""Builds an Index of handwritten digits, saves and loads it, and trains an embedding on mined hard negatives.

The digits are scikit-learn's copy of the UCI set by E. Alpaydin and C. Kaynak.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from torch_cdist_safe import Index, cdist, knn


def accuracy(index: Index, queries: Tensor, labels: Tensor) -> float:
    assert index.labels2 is not None
    return (index.labels2[index.knn(queries).indices[:, 0]] == labels).float().mean().item()


def triplet_loss(embeddings: Tensor, labels: Tensor, margin: float = 0.3) -> Tensor:
    """Each row should be nearer to the rest of its class, on average, than to the nearest rows of other classes."""
    negatives = knn(embeddings, embeddings, 5, metric="cosine", labels1=labels, labels2=labels).distances
    is_same = labels[:, None] == labels
    positives = (cdist(embeddings, embeddings, metric="cosine") * is_same).sum(1) / is_same.sum(1)
    return (positives[:, None] - negatives + margin).relu().mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    pixels, labels = (torch.tensor(array, device=options.device) for array in load_digits(return_X_y=True))
    (known, unseen), (known_labels, unseen_labels) = (pixels.float() / 16).split(1200), labels.split(1200)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8)).to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    with torch.no_grad():
        untrained = Index(model(known), metric="cosine", labels2=known_labels)
        print(f"before training: accuracy {accuracy(untrained, model(unseen), unseen_labels):.3f}")

    for _ in range(options.steps):
        rows = torch.randperm(len(known), device=options.device)[:256]
        optimizer.zero_grad()
        triplet_loss(model(known[rows]), known_labels[rows]).backward()
        optimizer.step()

    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "digits.pt"
        torch.save(Index(model(known), metric="cosine", labels2=known_labels).state_dict(), path)
        state = torch.load(path)
        index = Index(state["x2"], labels2=state["labels2"])
        index.load_state_dict(state)
        print(f"after training, from a saved index: accuracy {accuracy(index, model(unseen), unseen_labels):.3f}")
        distances, rows = index.knn(model(unseen), labels1=unseen_labels)
        query = distances.argmin()
        found, asked = known_labels[rows[query, 0]], unseen_labels[query]
        print(f"the hardest negative is a {found}, at {distances.min():.4f} from a {asked}")


if __name__ == "__main__":
    main()
