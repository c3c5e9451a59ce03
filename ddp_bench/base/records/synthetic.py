"""Parses the name of a synthetic dataset, such as `synthetic:cpu=1ms,wait=5ms`."""

import re

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.base import Record
from ddp_bench.base.records.parsing import nearest, parse_seconds


class Recipe(Record):
    """How many samples a synthetic dataset has, and the shape and cost of each."""

    samples: int = 100_000
    shape: tuple[int, ...] = (3, 224, 224)
    cpu: float = 0.0005  # seconds of work for each sample
    wait: float = 0.0  # seconds asleep for each sample
    stall: float = 0.0  # seconds asleep for one sample in `stall_every`
    stall_every: int = 500
    length: tuple[int, int] | None = None  # sequences of these lengths, in place of `shape`


def is_synthetic(name: str) -> bool:
    return name.partition(":")[0] == "synthetic"


def parse_recipe(name: str) -> Recipe:
    """Parses `synthetic:key=value,key=value`. Options that are left out keep their defaults."""
    given = {}
    for part in filter(str.strip, name.partition(":")[2].split(",")):
        key, _, text = (word.strip() for word in part.partition("="))
        key = key.replace("-", "_")
        if key not in Recipe.model_fields:
            raise UserError(f"synthetic has no option {key!r}: {nearest(key, Recipe.model_fields)}")
        try:
            given[key] = _value(key, text)
        except ValueError:
            example = "cpu=1ms,wait=5ms,stall=300ms,stall_every=500,shape=3x64x64,length=16-512"
            raise UserError(
                f"synthetic cannot read {part.strip()!r}: write options as in {example}."
            ) from None
    return Recipe.model_validate(given)


def _value(key: str, text: str) -> float | tuple[int, ...]:
    """Parses one option's value. Raises ValueError if it is not of the option's form."""
    if key in ("cpu", "wait", "stall"):
        return parse_seconds(text)
    if key == "shape":
        return tuple(_positive(word) for word in re.split("[x×]", text))
    if key == "length":
        shortest, longest = (_positive(word) for word in text.split("-"))
        if shortest > longest:
            raise ValueError(text)
        return shortest, longest
    return _positive(text)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
