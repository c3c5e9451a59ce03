"""Chooses the settings that a sweep tries: the values that the user listed, and defaults for the
rest."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from ddp_bench.base.records.options import Options
from ddp_bench.base.records.settings import Settings


def is_default(options: Options) -> bool:
    """Whether the user left all four settings to us."""
    axes = options.num_workers, options.prefetch_factor, options.persistent_workers
    return not any(axes) and not options.pin_memory


def grid(options: Options, cores: float, centre: Settings, can_pin: bool) -> list[Settings]:
    """The settings to try, most informative first.

    Axes that were given are crossed in full. Those left to us are varied one at a time
    around `centre`, the setting that the probe predicts to be best."""
    middle = max(1, centre.num_workers)
    most = max(2 * middle, min(2 * cores, 4 * middle))
    doublings = [2**power for power in range(11) if 2**power <= most]
    fewer = [n for n in doublings if n < middle]
    more = [n for n in doublings if n > middle]
    pins = options.pin_memory if can_pin else (False,)

    def crossed(
        counts: Sequence[int], prefetch: int = 2, persistent: bool = False, pin: bool = True
    ) -> Iterator[Settings]:
        """Crosses the counts with each listed axis.

        An axis that is not listed takes the value given here.
        """
        depths = options.prefetch_factor or (prefetch,)
        stays = options.persistent_workers or (persistent,)
        return itertools.starmap(
            Settings.of, itertools.product(counts, depths, stays, pins or (pin,))
        )

    if options.num_workers:
        return list(dict.fromkeys(crossed(options.num_workers)))
    # A real step needs a core or two, and how many cannot be predicted exactly.
    close = [middle + sign * max(1, middle // 8) for sign in (-1, 1)] if middle > 2 else []
    found = [
        *crossed([middle], centre.prefetch_factor or 2, centre.persistent_workers),
        *crossed([0, middle, *fewer[-1:], *more[:1]]),
        *crossed(close),
        *crossed([middle], persistent=True),
        *crossed([middle], pin=False),
        *crossed([middle], 4, centre.persistent_workers),
        *crossed([*reversed(fewer), *more]),
    ]
    return list(dict.fromkeys(found))


def affordable(
    settings: list[Settings], seconds: float, cost: Callable[[Settings], float], keep: int = 4
) -> list[Settings]:
    """Keeps the settings, in their order, whose `cost` fits in `seconds`.

    The first `keep` always do.
    """
    chosen = []
    for place, candidate in enumerate(settings):
        if (price := cost(candidate)) <= seconds or place < keep:
            chosen.append(candidate)
            seconds -= price
    return chosen
