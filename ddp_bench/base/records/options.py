"""The flags of `sweep` and `tune`: how they are parsed, merged with `--config` and checked."""

import math
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from ddp_bench.base.errors import UserError
from ddp_bench.base.records import parsing
from ddp_bench.base.records.base import Record
from ddp_bench.base.records.case import (
    EMULATED_SAMPLES_PER_S,
    PageCache,
    PipelineName,
    Precision,
    SamplerName,
)
from ddp_bench.base.records.config import read_config
from ddp_bench.base.records.parsing import flag_name

# Larger values than these are taken for typing errors, and refused.
MAX_WORKERS = 1024
MAX_RANKS = 1024
MAX_BATCH_SIZE = 2**24
MAX_SECONDS = 7 * 24 * 3600


class Options(Record):
    """The parsed flags of `sweep` and `tune`.

    A tuple is an axis: each of its values is tried. None, or an empty tuple, means that the flag
    was not given.
    """

    dataset: tuple[str, ...] = ("synthetic", "imagenet-style")
    batch_size: tuple[int, ...] = ()
    global_batch_size: int | None = None

    num_workers: tuple[int, ...] = ()
    prefetch_factor: tuple[int, ...] = ()
    persistent_workers: tuple[bool, ...] = ()
    pin_memory: tuple[bool, ...] = ()
    gpus: tuple[int, ...] = ()

    model: str | None = None
    step: str | None = None
    step_time: float | None = None
    step_cpu: float | None = None
    emulate: str | None = None

    precision: tuple[Precision, ...] = ()
    accumulation: tuple[int, ...] = ()
    comm_hook: tuple[str, ...] = ()
    find_unused_parameters: tuple[bool, ...] = ()
    barrier: tuple[bool, ...] = ()
    parallel: tuple[Literal["ddp", "dp"], ...] = ()
    sampler: tuple[SamplerName, ...] = ()
    pipeline: tuple[PipelineName, ...] = ()
    env: tuple[str, ...] = ()
    learning_rate: float = 0.1  # at a global batch size of 256

    budget: float | None = None
    timeout: float = 120.0
    page_cache: PageCache = "warm"
    allow_busy_gpus: bool = False


def split_flags(flags: Mapping[str, Any]) -> tuple[Options, str]:
    """Parses a command's flags or keyword arguments into the options and the results folder.

    `config` and `out` may be among the flags.
    """
    given = dict(flags)
    config = given.pop("config", None)
    out = given.pop("out", None)
    stored = {} if config is None else read_config(config)
    stored_out = stored.pop("out", "results")  # where results go is no part of what is measured
    if out is None:
        folder = parsing.parse_path(stored_out, f"out in {config}")
    else:
        folder = parsing.parse_path(out, "--out")
    return _merge(given, stored, config), folder


def parse_options(given: Mapping[str, Any], config: str | Path | None = None) -> Options:
    """Parses flags or keyword arguments. They override the values in the TOML file `config`."""
    _check_names(given, "", list(_PARSERS))
    return split_flags({**given, "config": config})[0]


def _merge(given: Mapping[str, Any], stored: Mapping[str, Any], config: object) -> Options:
    """Parses the flags, and adds the config file's values for those that were not given."""
    _check_names(given, "", list(_PARSERS))
    _check_names(stored, f" in {config}", [*_PARSERS, "out"])
    values = {key: _PARSERS[key](value, flag_name(key)) for key, value in _non_empty(given).items()}
    # A flag also displaces the keys that it excludes: --emulate wins over the file's model.
    displaced = {key for group in _EXCLUSIVE if values.keys() & group for key in group}
    for key, value in _non_empty(stored).items():
        if key not in values and key not in displaced:
            values[key] = _PARSERS[key](value, f"{key} in {config}")
    if "pipeline" in values:
        values.setdefault("dataset", ("imagenet-style",))  # the only built-in one with images
    _check_together(values)
    return Options(**values)


def _non_empty(values: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out None, empty text and empty lists, which all mean "not given"."""
    return {
        key: value
        for key, value in values.items()
        if value is not None and not (isinstance(value, str | list | tuple) and not value)
    }


def _check_names(values: Mapping[str, Any], where: str, known: list[str]) -> None:
    """Refuses an unknown key. `where` names the config file, and is empty for flags."""
    for key in values:
        if where and key in ("json", "resume", "config"):
            raise UserError(f"{key!r}{where} is a flag only: pass {flag_name(key)} instead.")
        if key not in known:
            raise UserError(f"Unknown key {key!r}{where}: {parsing.nearest(key, known)}")


def _check_together(values: dict[str, Any]) -> None:
    """Refuses options that are valid alone but not in combination."""
    for group in _EXCLUSIVE:
        if len(flags := [flag_name(key) for key in group if key in values]) > 1:
            raise UserError(f"{' and '.join(flags)} exclude each other: give only one.")
    size = math.prod(len(value) for value in values.values() if isinstance(value, tuple))
    if size > parsing.MAX_COMBINATIONS:
        raise UserError(
            f"The grid has {size:,} combinations and the limit is {parsing.MAX_COMBINATIONS:,}: "
            "list fewer values, or use tune."
        )
    total = values.get("global_batch_size", 0)
    for ranks in values.get("gpus", ()):
        if total % ranks:
            raise UserError(
                f"--global-batch-size {total} does not divide among {ranks} GPUs: "
                "use a multiple of every count in --gpus."
            )


def _single(parse: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Makes a parser for an option that takes one value. A list of one value is accepted too."""

    def parse_one(value: Any, name: str) -> Any:
        parsed = [parse(item, name) for item in parsing.as_list(value, name)]
        flat = parsed[0] if len(parsed) == 1 and isinstance(parsed[0], tuple) else parsed
        if len(flat) != 1:
            raise UserError(f"{name} takes one value, not {len(flat)}: run once for each.")
        return flat[0]

    return parse_one


def _each(parse: Callable[[Any, str], str], *, split: bool) -> Callable[[Any, str], Any]:
    """Makes a parser for an axis of names. Without `split`, commas are part of a value."""
    items = parsing.split_words if split else parsing.as_list
    return lambda value, name: tuple(dict.fromkeys(parse(v, name) for v in items(value, name)))


def _choice(choices: Any, **aliases: str) -> Callable[[Any, str], str]:
    """Makes a parser for one of `choices`. `aliases` maps other spellings to them."""
    return lambda value, name: parsing.parse_choice(
        aliases.get(str(value).lower(), value), name, choices
    )


def _duration(value: Any, name: str) -> float:
    seconds = parsing.parse_seconds(value, name)
    if not 0 < seconds <= MAX_SECONDS:
        hint = ", or --model none for no step" if "step" in name.split()[0] else ""
        raise parsing.refusal(name, value, f"give a time above 0 and up to a week{hint}")
    return seconds


def _hook(value: str, name: str) -> str:
    """Parses a value of `--comm-hook`: a built-in hook's name, or `file.py:hook`."""
    if ":" in value:
        return parsing.parse_path(value, name)
    return _choice(("none", "fp16", "bf16", "file.py:hook"), off="none")(value, name)


_sizes = partial(parsing.parse_ints, least=1, most=MAX_BATCH_SIZE)
_precision = _choice(
    get_args(Precision), none="off", false="off", fp32="off", float16="fp16", bfloat16="bf16"
)
# Of each group, only one flag may be given.
_EXCLUSIVE = (("model", "step", "step_time", "emulate"), ("batch_size", "global_batch_size"))
_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "dataset": _each(parsing.parse_path, split=False),
    "batch_size": _sizes,
    "global_batch_size": _single(_sizes),
    "num_workers": partial(parsing.parse_ints, most=MAX_WORKERS),
    "prefetch_factor": partial(parsing.parse_ints, least=1, most=1024),
    "persistent_workers": parsing.parse_bools,
    "pin_memory": parsing.parse_bools,
    "gpus": partial(parsing.parse_ints, least=1, most=MAX_RANKS),
    "model": _single(lambda value, name: parsing.parse_path(value, name).lower()),
    "step": _single(parsing.parse_path),
    "step_time": _single(_duration),
    "step_cpu": _single(parsing.parse_seconds),
    "emulate": _single(_choice(EMULATED_SAMPLES_PER_S)),
    "precision": _each(_precision, split=True),
    "accumulation": partial(parsing.parse_ints, least=1, most=1024),
    "comm_hook": _each(_hook, split=True),
    "find_unused_parameters": parsing.parse_bools,
    "barrier": parsing.parse_bools,
    "parallel": _each(_choice(("ddp", "dp"), dataparallel="dp"), split=True),
    "sampler": _each(_choice(get_args(SamplerName)), split=True),
    "pipeline": _each(_choice(get_args(PipelineName)), split=True),
    "env": _each(
        lambda value, name: shlex.join(map("=".join, parsing.parse_env(value, name).items())),
        split=False,
    ),
    "learning_rate": _single(parsing.parse_positive),
    "budget": _single(_duration),
    "timeout": _single(_duration),
    "page_cache": _single(_choice(get_args(PageCache))),
    "allow_busy_gpus": _single(parsing.parse_bool),
}
