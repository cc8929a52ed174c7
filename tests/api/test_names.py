"""What a user imports besides the functions. typed_usage.py holds what a type checker must accept."""

import re

import torch

import torch_cdist_safe
from torch_cdist_safe import NearestBoth, Neighbours, knn, nearest_both


def test_version():
    assert re.match(r"\d+\.\d+\.\d+", torch_cdist_safe.__version__)


def test_result_types():
    x = torch.eye(3)
    assert (type(knn(x, x)), type(nearest_both(x, x))) == (Neighbours, NearestBoth)
    assert {"Neighbours", "NearestBoth"} <= set(torch_cdist_safe.__all__)
