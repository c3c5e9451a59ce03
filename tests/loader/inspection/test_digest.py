import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from ddp_bench.loader.inspection.digest import digest


@dataclass(slots=True)
class Slotted:
    value: int


def circular(value):
    item = SimpleNamespace(value=value)
    item.itself = item
    return item


MAKERS = {
    "tensor": lambda n: torch.full((2, 3), n).T,
    "shape": lambda n: torch.zeros(n, 6 // n),
    "scalar": lambda n: torch.tensor(float(n), requires_grad=True),
    "bfloat16": lambda n: torch.full((2,), n, dtype=torch.bfloat16),
    "sparse": lambda n: (torch.eye(3) * n).to_sparse(),
    "array": lambda n: np.arange(4) * n,
    "objects": lambda n: np.array([[n], "text"], dtype=object),
    "image": lambda n: Image.new("RGB", (4, 4), (n, 0, 0)),
    "text": lambda n: ["abc"[:n], "abc"[n:]],
    "bytes": lambda n: bytes([n]),
    "nested": lambda n: {"x": [(1, {n})], "y": None},
    "slots": Slotted,
    "circular": circular,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_follows_the_content(make):
    assert digest(make(1)) == digest(make(1)) != digest(make(2))


def test_ignores_identity_and_layout():
    tensor = torch.arange(6).reshape(2, 3).T
    assert digest(tensor) == digest(pickle.loads(pickle.dumps(tensor.contiguous())))
    assert digest({"a": object(), "b": 1}) == digest({"b": 1, "a": object()})
