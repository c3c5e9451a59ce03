"""`run --min-workers N`: builds a loader that asks for fewer workers as if it had asked for N."""

from types import FrameType

from torch.utils.data import IterableDataset

from ddp_bench.base import _compat
from ddp_bench.base.process.injection import exchange_folder
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.job.in_rank.messages import MATCHED_FILE
from ddp_bench.loader.hooks import interception
from ddp_bench.loader.hooks.user_code import is_same_place

_TORCHS_PREFETCH_FACTOR = 2


class MinWorkers:
    """Raises the worker count of each loader, or of the one that `--loader` names as `wanted`.

    More workers can repeat an IterableDataset's samples, and a saved state fits one worker count
    only. So such a loader is changed only if it is named.
    """

    def __init__(self, count: int, wanted: str | None) -> None:
        self._count = count
        self._wanted = wanted

    def on_build(self, loader: interception.Loader, frame: FrameType) -> None:
        """Raises the worker count of a loader that is being built, if it is one of those meant."""
        name = interception.loader_name(loader)
        is_being_built = _compat.LOADER_ITERATOR not in vars(loader)  # and not, say, unpickled
        if not (name and is_being_built and self._applies_to(loader, name)):
            return
        with suppress_in_script(OSError):
            (exchange_folder() / MATCHED_FILE).touch()
        if loader.num_workers < self._count and _compat.may_start_processes():
            prefetch_factor = loader.prefetch_factor or _TORCHS_PREFETCH_FACTOR
            vars(loader).update(num_workers=self._count, prefetch_factor=prefetch_factor)

    def _applies_to(self, loader: interception.Loader, name: str) -> bool:
        if self._wanted:
            places = name, *interception.NAMES.callers(name)
            return any(is_same_place(self._wanted, place) for place in places)
        return not (isinstance(loader.dataset, IterableDataset) or hasattr(loader, "state_dict"))
