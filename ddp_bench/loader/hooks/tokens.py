"""Counts the tokens in a batch of sequences, in the process that has just collated it.

A batch counts if it is a mapping with `input_ids` on the CPU. No pad token is ever guessed.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ddp_bench.base.records.trace import SAMPLED_ROWS

_LENGTH_KEYS = "lengths", "length", "input_lengths", "seq_lens", "seqlens"
_OFFSET_KEYS = "cu_seqlens", "cu_seqlens_q", "cu_seq_lens_q"
_REPEATS = 8  # a row that ends in so many equal ids may be padded

NO_TOKENS = (0,) * (3 + SAMPLED_ROWS)  # those fields, for a batch that is not token sequences


def count_tokens(batch: Any) -> tuple[int, ...] | None:
    """The last fields of the batch's `BATCH_RECORD`, or None if it is not token sequences.

    They are its tokens, positions and rows, and the lengths of a few rows. The tokens are -1 where
    nothing tells them from the padding.
    """
    if not isinstance(batch, Mapping) or (ids := _array(batch.get("input_ids"))) is None:
        return None
    if not (ids.ndim and ids.size):
        return None
    ids = ids.reshape(-1, ids.shape[-1])
    lengths = _lengths(batch, ids)
    if lengths is None:
        return -1, ids.size, len(ids), *NO_TOKENS[3:]
    sampled = lengths[np.arange(SAMPLED_ROWS) * len(lengths) // SAMPLED_ROWS]
    return int(lengths.sum()), ids.size, len(ids), *map(int, sampled)


def _lengths(batch: Mapping[str, Any], ids: Any) -> Any:
    """The number of tokens in each row, or None if it cannot be told."""
    rows, width = ids.shape
    mask = _array(batch.get("attention_mask"))
    if mask is not None and mask.size == ids.size and mask.min() >= 0:
        return np.count_nonzero(mask.reshape(rows, width), axis=1)
    for offsets in (_array(batch.get(key)) for key in _OFFSET_KEYS):
        if offsets is not None and offsets.ndim == 1 and 0 < offsets.max(initial=0) <= ids.size:
            # Offsets give only the total, so it is spread evenly over the rows.
            return np.diff(np.linspace(0, offsets.max(), rows + 1).round())
    for lengths in (_array(batch.get(key)) for key in _LENGTH_KEYS):
        if lengths is not None and lengths.size == rows and lengths.max() <= width:
            return lengths.reshape(rows)
    # With nothing else to go by, the rows count as packed, unless they seem to be padded.
    if "attention_mask" in batch or _looks_padded(ids):
        return None
    return np.full(rows, width)


def _looks_padded(ids: Any) -> bool:
    """Whether some row begins or ends with a run of one id."""
    if ids.shape[1] <= _REPEATS:
        return False
    ends_alike = (ids[:, -_REPEATS:] == ids[:, -1:]).all(axis=1)
    begins_alike = (ids[:, :_REPEATS] == ids[:, :1]).all(axis=1)
    return bool(ends_alike.any() or begins_alike.any())


def _array(value: Any) -> Any:
    """A NumPy view of integers or booleans on the CPU. None for anything else."""
    if torch.is_tensor(value) and value.is_cpu and value.layout is torch.strided:
        is_usable = not (value.is_nested or value.requires_grad or value.dtype is torch.bfloat16)
        return value.numpy() if is_usable else None
    if type(value) is list and value and type(value[0]) is int:
        return np.array(value)
    return value if type(value) is np.ndarray and value.dtype.kind in "biuf" else None
