"""Figures as people read them, with only the digits that the noise justifies."""

import math

NOT_MEASURED = "-"
_WIDEST_MARGIN = 0.5  # an interval that is wider than this share of its value says nothing


def significant(value: float, digits: int) -> str:
    """The value rounded to this many significant digits, with commas between the thousands."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    rounded = float(f"{value:.{digits}g}")
    decimals = digits - 1 - math.floor(math.log10(abs(rounded)))
    return f"{rounded:,.{max(decimals, 0)}f}"


def rate(value: float | None, interval: tuple[float, float] | None = None) -> str:
    """A rate, with as many digits as its confidence interval justifies.

    That is two to four digits, of which the last is about a tenth to a third of the interval's
    half-width.
    """
    if value is None:
        return NOT_MEASURED
    digits = 3
    half_width = (interval[1] - interval[0]) / 2 if interval else 0.0
    if value > 0 and 0 < half_width < math.inf:
        digits = math.floor(math.log10(value)) - math.floor(math.log10(half_width / 3)) + 1
    return significant(value, min(max(digits, 2), 4))


def margin(value: float | None, interval: tuple[float, float] | None) -> str:
    """The interval's longer side, as a share of the value; "wide" where it tells nothing."""
    if not value or interval is None:
        return NOT_MEASURED
    side = max(value - interval[0], interval[1] - value) / value
    if not side < _WIDEST_MARGIN:
        return "wide"
    return f"±{side:.0%}" if side >= 0.0095 else f"±{max(side, 0.001):.1%}"


def span(value: float | None, interval: tuple[float, float] | None) -> str | None:
    """The interval's ends. None if there is none, or it is too wide to be a figure."""
    if interval is None or not margin(value, interval).startswith("±"):
        return None
    return " to ".join(rate(end, interval) for end in interval)


def share(value: float | None) -> str:
    """A share from 0 to 1 as a whole percentage."""
    return NOT_MEASURED if value is None else f"{value:.0%}"


def ratio(value: float | None) -> str:
    """A ratio such as "2.4×". One just above 1 gets a third digit, as in "1.07×"."""
    if value is None:
        return NOT_MEASURED
    return significant(value, 3 if 1 <= value < 1.195 else 2) + "×"


def size(value: int | None) -> str:
    """Bytes in the largest binary unit that keeps the number below 1,000."""
    if value is None:
        return NOT_MEASURED
    scaled = float(value)
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while scaled >= 999.5 and len(units) > 1:
        scaled = scaled / 1024
        units = units[1:]
    return f"{significant(scaled, 3 if scaled >= 100 else 2)} {units[0]}"


def duration(seconds: float | None) -> str:
    """A time in the unit that suits it, from microseconds to hours."""
    if seconds is None:
        return NOT_MEASURED
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 99.5:
        return f"{seconds / 60:.0f} min"
    if seconds >= 0.995:
        return f"{significant(seconds, 2)} s"
    if seconds >= 1e-4:
        return f"{significant(seconds * 1e3, 2)} ms"
    return f"{significant(seconds * 1e6, 2)} µs"


def count(number: float, noun: str) -> str:
    """A number with its noun, in the plural unless it is 1: "2 batches"."""
    if number != 1:
        noun += "es" if noun.endswith("ch") else "s"
    return f"{number:g} {noun}"
