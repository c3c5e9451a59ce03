"""Parses times, sizes, lists and other values as people type them.

In every parser, `name` is what an error message calls the value, such as `--budget`.
"""

import difflib
import math
import numbers
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from ddp_bench.base.errors import UserError

MAX_COMBINATIONS = 2000  # of a grid; a larger one would take days

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
# The seconds in each unit of time.
_SECONDS = {
    unit: seconds
    for units, seconds in {
        "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s": 1e-6,
        "ms msec": 1e-3,
        "s sec secs second seconds": 1.0,
        "m min mins minute minutes": 60.0,
        "h hr hrs hour hours": 3600.0,
    }.items()
    for unit in units.split()
}
# The bytes in each unit of size. A bare letter is binary, as Docker and Slurm read it.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_BOOLS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0"), False
)


def parse_seconds(value: object, name: str = "A time") -> float:
    """Zero or more seconds, from `0.5`, `25ms`, `2m`, `1m30s` or `0:10:00`."""
    text = _folded(value.total_seconds() if isinstance(value, timedelta) else value)
    seconds = math.nan
    if re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif re.fullmatch(r"\d+(:[0-5]\d){1,2}", text):
        seconds = sum(float(part) * 60**i for i, part in enumerate(reversed(text.split(":"))))
    elif re.fullmatch(rf"(?:{_NUMBER} *[^\W\d]+ *){{1,3}}", text):
        parts = re.findall(rf"({_NUMBER}) *([^\W\d]+)", text)
        seconds = sum(float(number) * _SECONDS.get(unit, math.nan) for number, unit in parts)
    if not math.isfinite(seconds):
        raise refusal(name, value, "write a time such as 30, 25ms, 1.5s or 2m")
    return seconds


def parse_bytes(value: object, name: str = "A size") -> int:
    """Bytes, from `1048576`, `500MB`, `2GiB` or `2g`."""
    match = re.fullmatch(rf"({_NUMBER}) *([a-z]*)", _folded(value))
    size = float(match[1]) * _BYTES.get(match[2], math.nan) if match else math.nan
    if not math.isfinite(size):
        raise refusal(name, value, "write a size such as 500MB or 2GiB")
    return round(size)


def parse_share(value: object, name: str = "A share") -> float:
    """A share from 0 to 1. A bare `5` is refused: it could be 5% or a slip for 0.5."""
    match = re.fullmatch(rf"({_NUMBER}) *(%?)", _folded(value))
    share = float(match[1]) / (100 if match[2] else 1) if match else math.nan
    if not 0 <= share <= 1:
        raise refusal(name, value, "write a share from 0 to 100%, such as 5% or 0.05")
    return share


def parse_positive(value: object, name: str) -> float:
    """A finite number above zero."""
    text = _folded(value)
    if not re.fullmatch(_NUMBER, text) or not 0 < float(text) < math.inf:
        raise refusal(name, value, "write a number above 0")
    return float(text)


def parse_ints(
    value: object, name: str = "A list", least: int = 0, most: int = 2**31
) -> tuple[int, ...]:
    """Whole numbers and inclusive ranges, in the order given and without repeats."""
    found: dict[int, None] = {}
    for word in split_words(value, name):
        match = re.fullmatch(r"(\d{1,30})(?:\.0)?|(\d{1,30})(?:-|–|\.\.)(\d{1,30})", word)
        if not match:
            raise refusal(name, word, f"write whole numbers from {least}, such as 1,2,4 or 1-4")
        first = int(match[1] or match[2])
        last = int(match[1] or match[3])
        if first > last:
            raise refusal(name, word, f"write the range upwards, as {last}-{first}")
        if first < least or last > most:
            raise refusal(name, word, f"keep it from {least} to the limit of {most:,}")
        if last - first >= MAX_COMBINATIONS or len(found) > MAX_COMBINATIONS:
            raise _too_many(name)
        found |= dict.fromkeys(range(first, last + 1))
    return tuple(found)


def parse_bool(value: object, name: str = "A switch") -> bool:
    """True or false, also from words such as `yes`, `on` and `0`."""
    if _folded(value) not in _BOOLS:
        raise refusal(name, value, "write true or false")
    return _BOOLS[_folded(value)]


def parse_bools(value: object, name: str = "A list") -> tuple[bool, ...]:
    """A list of booleans, in the order given and without repeats."""
    return tuple(dict.fromkeys(parse_bool(word, name) for word in split_words(value, name)))


def parse_choice(value: object, name: str, choices: Iterable[str]) -> str:
    """One of `choices`, in any letter case."""
    choices = list(choices)
    if _folded(value) not in choices:
        raise refusal(name, value, nearest(_folded(value), choices))
    return _folded(value)


def parse_env(value: object, name: str = "--env") -> dict[str, str]:
    """Variables from `A=1 B=2`, quoted as in a shell. Empty or `default`: no change."""
    if isinstance(value, Mapping):
        value = shlex.join(f"{key}={setting}" for key, setting in value.items())
    if _folded(value) in ("", "default"):
        return {}
    try:
        pairs = [re.fullmatch(r"([A-Za-z_]\w*)=([^\0]*)", word) for word in shlex.split(str(value))]
    except ValueError:  # an unclosed quote
        pairs = [None]
    if not all(pairs):
        raise refusal(name, value, 'write "NAME=value NAME=value", or default')
    return {pair[1]: pair[2] for pair in pairs if pair}


def parse_path(value: object, name: str) -> str:
    """A path, or a name that may hold one, with `~` expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise refusal(name, value, "give a name or a path, as text")
    return os.path.expanduser(text.strip())


def as_list(value: object, name: str) -> list[Any]:
    """The items of a collection; anything else is a list of one."""
    if isinstance(value, range) and value[MAX_COMBINATIONS:]:
        raise _too_many(name)
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


def split_words(value: object, name: str) -> list[str]:
    """The words of `0,2,4`, `[0, 2, 4]` or `0 2 4`, or of a collection of such."""
    words = []
    for item in as_list(value, name):
        text = re.sub(r"(?<=\d) +([-–]) +(?=\d)", r"\1", str(item)).strip().strip("[]()")
        found = [word.strip("'\"") for word in re.findall(r"[^\s,;]+", text)]
        if not found:
            raise refusal(name, item, "give it a value, or leave it out")
        words += found
    return words


def flag_name(key: str) -> str:
    """The command-line spelling of a keyword argument: `num_workers` is `--num-workers`."""
    return "--" + key.replace("_", "-")


def nearest(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """The remedy for an unknown word, to end a sentence with: "did you mean X?" if a known word
    is close, else `otherwise`, or the list of choices."""
    known = list(known)
    if near := difflib.get_close_matches(word, known, n=1, cutoff=0.6 if otherwise else 0.5):
        return f"did you mean {near[0]}?"
    return otherwise or f"choose from {', '.join(known)}."


def refusal(name: str, value: object, remedy: str) -> UserError:
    """The error for a value that cannot be used. `remedy` says what to write instead."""
    shown = value if isinstance(value, str | numbers.Number) else type(value).__name__
    end = "" if remedy[-1] in "?." else "."
    return UserError(f"{name} cannot be {shown!r:.80}: {remedy}{end}")


def _too_many(name: str) -> UserError:
    return UserError(f"{name} has more than the limit of {MAX_COMBINATIONS:,} values: list fewer.")


def _folded(value: object) -> str:
    """The value as text, in lower case and without spaces around it."""
    return str(value).strip().lower()
