"""The images that could not be loaded, as a log that every rank and worker appends to."""

import json
from pathlib import Path

from ddp_bench.base.suppression import suppress
from ddp_bench.trials.datasets.image_cache import saved_index


def bad_images(root: Path) -> list[tuple[str, str]]:
    """The path and the reason of each bad image met on this node since the folder was listed."""
    index = saved_index(root)
    if index is None:
        return []
    reasons: dict[str, str] = {}
    with suppress(FileNotFoundError), _log(index).open("rb") as log:
        for line in log:
            with suppress(ValueError):  # blank, or cut short by a full disk
                path, reason = json.loads(line)
                reasons[path] = reason
    return sorted(reasons.items())


def record_bad_image(index: Path, path: str, reason: str) -> None:
    # One unbuffered append, so that the lines of concurrent workers never mix.
    with suppress(OSError), _log(index).open("ab", buffering=0) as log:
        log.write(b"\n" + json.dumps([path, reason]).encode())


def forget_bad_images(index: Path) -> None:
    _log(index).unlink(missing_ok=True)


def _log(index: Path) -> Path:
    return index.with_suffix(".bad")
