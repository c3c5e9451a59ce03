"""Finds where a version's time went, from the difference between the two sampled stacks.

An edit moves lines, so a place is matched by the text of its line and by what that line calls.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from ddp_bench.base.records.comparison import StageChange
from ddp_bench.base.records.stacks import Site
from ddp_bench.checks.compare.readings import StretchReading

_SAMPLE_S = 0.006  # the time that one stack sample stands for, on average
_SURE = 2.5  # a difference is named from so many standard errors,
_LEAST_SHARE = 0.005  # and from this share of a sample's time
_MOST_PLACES = 5

_Key = tuple[str, str]  # what is called there, and the text of the user's line


@dataclass
class _Place:
    """One version's time at one place."""

    site: Site
    seconds: float = 0.0


def changed_places(
    base: Sequence[StretchReading], new: Sequence[StretchReading], ratio: float
) -> tuple[StageChange, ...]:
    """The places whose cost changed by more than the sampling's noise, the largest change first.

    `ratio` is the measured rate of the new version over the base's. It scales the sampled shares,
    since it is far more exact than their sum.
    """
    before = _places(base)
    after = _places(new)
    _match_edited_lines(before, after)
    totals_s = [sum(place.seconds for place in places.values()) for places in (before, after)]
    if not all(totals_s):
        return ()
    # Each version's scale turns its sampled seconds into seconds for one sample.
    base_s = sum(r.cpu_s + r.wait_s for r in base) / sum(r.samples for r in base)
    scales = base_s / totals_s[0], base_s / ratio / totals_s[1]
    changes = []
    for key in before.keys() | after.keys():
        sampled_s = [places[key].seconds if key in places else 0.0 for places in (before, after)]
        old_s, new_s = (seconds * scale for seconds, scale in zip(sampled_s, scales, strict=True))
        # The number of stack samples at a place is binomial.
        variance = sum(
            _SAMPLE_S * seconds * (1 - seconds / total_s) * scale**2
            for seconds, total_s, scale in zip(sampled_s, totals_s, scales, strict=True)
        )
        if abs(new_s - old_s) > max(_SURE * math.sqrt(variance), _LEAST_SHARE * base_s):
            site = (after.get(key) or before[key]).site
            sources = (new if key in after else base)[0].sources
            where = site.where or _line_that_names(site.name, sources)
            changes.append(StageChange(where=where, name=site.name, base_s=old_s, new_s=new_s))
    changes.sort(key=lambda change: -abs(change.new_s - change.base_s))
    return tuple(changes[:_MOST_PLACES])


def _places(readings: Sequence[StretchReading]) -> dict[_Key, _Place]:
    """Adds up one version's sampled time by place."""
    seconds = defaultdict[Site, float](float)
    for reading in readings:
        for site, sampled_s in (*reading.stacks.cpu_s.items(), *reading.stacks.wait_s.items()):
            seconds[site] += sampled_s
    places: dict[_Key, _Place] = {}
    for site in sorted(seconds, key=lambda site: -seconds[site]):
        key = site.name.partition(" in ")[0], _text_at(site.where, readings[0].sources)
        places.setdefault(key, _Place(site)).seconds += seconds[site]
    return places


def _match_edited_lines(before: dict[_Key, _Place], after: dict[_Key, _Place]) -> None:
    """Gives an edited line one key in both versions.

    Where one line that calls something has gone and one has come, it was edited.
    """
    for called in {key[0] for key in after}:
        gone = [key for key in before if key[0] == called and key not in after]
        come = [key for key in after if key[0] == called and key not in before]
        if len(gone) == len(come) == 1:
            before[come[0]] = before.pop(gone[0])


def _text_at(where: str | None, sources: dict[str, list[str]]) -> str:
    """The source text at `file.py:line`, or that place itself if the file is not known."""
    file, _, number = (where or "").rpartition(":")
    for path, lines in sources.items():
        if file and path.endswith(f"/{file}") and int(number) <= len(lines):
            return lines[int(number) - 1].strip()
    return where or ""


def _line_that_names(name: str, sources: dict[str, list[str]]) -> str | None:
    """For a transform that a library calls: the one line of the user's code that builds it."""
    call = re.compile(rf"\b{re.escape(name)}\(")
    found = [
        f"{PurePath(path).name}:{number}"
        for path, lines in sources.items()
        for number, line in enumerate(lines, 1)
        if call.search(line)
    ]
    return found[0] if len(found) == 1 else None
