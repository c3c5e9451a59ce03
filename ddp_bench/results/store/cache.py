"""The tuning cache: a file for each answer. One that cannot be read or written is no error."""

import json
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from ddp_bench.base.files import write_whole
from ddp_bench.base.suppression import suppress

FORMAT = 1
_TYPES = {
    "num_workers": (int,),
    "pin_memory": (bool,),
    "persistent_workers": (bool,),
    "prefetch_factor": (int, type(None)),
}


def recall(key: str) -> dict[str, Any] | None:
    """The entry that `remember` stored, or None.

    It has `settings`, a one-line `summary`, and the `run` as JSON text.
    """
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        entry = json.loads(_path(key).read_bytes())
        texts = isinstance(entry["summary"], str) and isinstance(entry["run"], str)
        if entry["format"] == FORMAT and texts and _is_valid(entry["settings"]):
            return dict(entry)
    return None


def remember(key: str, entry: dict[str, Any]) -> None:
    with suppress(OSError):
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        write_whole(_path(key), json.dumps({**entry, "format": FORMAT}))


def _is_valid(settings: Any) -> bool:
    """Whether a DataLoader would accept these settings."""
    if set(settings) != set(_TYPES) or any(type(settings[n]) not in _TYPES[n] for n in _TYPES):
        return False
    if settings["num_workers"] == 0:
        return settings["prefetch_factor"] is None and not settings["persistent_workers"]
    return bool(settings["num_workers"] > 0 and settings["prefetch_factor"] > 0)


def _path(key: str) -> Path:
    return user_cache_path("ddp_bench") / "tuned" / f"{key[:32]}.json"
