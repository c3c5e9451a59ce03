"""Inside a command given to `compare` or `audit`: lets the script set up, and then hands its
training loader to `CommandExecutor`, before the first training batch."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddp_bench.base.process.heartbeat import Heartbeat
from ddp_bench.base.process.injection import exchange_folder
from ddp_bench.loader.hooks import interception
from ddp_bench.trials.ranks import takeover_source
from ddp_bench.trials.ranks.command_spec import CommandFolder
from ddp_bench.trials.ranks.takeover_choice import LoaderChoice
from ddp_bench.trials.ranks.takeover_stores import use_private_stores

_TAKEN_VARIABLE = "DDP_BENCH_TAKEN"  # set in the processes that a rank starts afterwards


def start() -> None:
    """The entry point, called in each of the command's processes once it has imported torch."""
    if _TAKEN_VARIABLE not in os.environ:
        folder = CommandFolder(exchange_folder())
        use_private_stores(folder.path)
        takeover = _Takeover(folder)
        interception.listen(takeover.on_iter, takeover.on_build)
        register_optimizer_step_pre_hook(takeover.on_optimizer_step)
    elif "--multiprocessing-fork" in sys.orig_argv:
        threading.Thread(target=_skip_exit_handlers).start()


def _skip_exit_handlers() -> None:
    """Ends a spawned worker with its main thread.

    It has imported the script again, and would otherwise run that script's `atexit` handlers.
    """
    threading.main_thread().join()
    os._exit(0)


class _Takeover:
    """Follows the script's loaders, and stops the script when it asks for a training batch."""

    def __init__(self, folder: CommandFolder) -> None:
        self._folder = folder
        self._progress = Heartbeat(folder.setup_heartbeat)
        self._choice = LoaderChoice(folder.load_command().loader)

    def on_build(self, loader: interception.Loader, frame: FrameType) -> None:
        name = interception.give_name(loader, frame)
        if _TAKEN_VARIABLE not in os.environ:
            self._choice.add(name, loader, _stack(frame))
            self._folder.loaders.write_text(", ".join(self._choice.names))

    def on_iter(
        self, loader: interception.Loader, start: interception.StartIterator
    ) -> Iterator[Any]:
        return _LazyIterator(self, loader, start) if interception.loader_name(loader) else start()

    def on_request(self, loader: interception.Loader, frames: list[FrameType]) -> None:
        """Called when the script asks for a batch. It returns only if the script may have one."""
        name = interception.loader_name(loader)
        if _TAKEN_VARIABLE in os.environ or name is None:
            return
        self._choice.loaders[name] = loader  # a framework may have rebuilt it
        if not self._choice.lets_pass(name, frames):
            self._stop(self._choice.choose(name, frames), frames)

    def on_batch(self) -> None:
        self._progress.tick()

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Stops a script that has begun to train after all.

        This is the last resort, for a training loop that was taken for a peek or for validation.
        """
        gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
        # Checkpoint loaders take a step with zero gradients, to create the optimizer's state.
        trains = (gradient is not None and bool(gradient.any()) for gradient in gradients)
        if _TAKEN_VARIABLE not in os.environ and any(trains):
            self._stop(self._choice.choose(None, []), _stack(sys._getframe(1)))

    def _stop(self, name: str | None, frames: list[FrameType]) -> NoReturn:
        """Hands the named loader over, or refuses if there is none. The script never goes on."""
        os.environ[_TAKEN_VARIABLE] = "1"
        # These are slow to import, and most processes never need them.
        from ddp_bench.loader.inspection.wrappers import single_reader, unwrap
        from ddp_bench.trials.ranks import command_rank

        if name is None:
            command_rank.refuse(self._folder, self._choice.question(frames))
        loader = self._choice.loaders[name]
        others = tuple(other for other in self._choice.names if other != name)
        owners = (frame.f_locals.get("self") for frame in frames)
        alone = any(single_reader(owner) and unwrap(owner) is loader for owner in owners)
        command_rank.hand_over(
            self._folder,
            interception.ignore(loader),
            name,
            others,
            self._choice.other_training(name),
            alone,
        )


class _LazyIterator:
    """Starts the loader's own iterator only once the script may have a batch from it."""

    def __init__(
        self, takeover: _Takeover, loader: interception.Loader, start: interception.StartIterator
    ) -> None:
        self._takeover = takeover
        self._loader = loader
        self._start = start
        self._started: Iterator[Any] | None = None
        self._peeked_at: object = None  # the script's position when it peeked at a batch
        self._passed = False  # the script may have all of this iterator's batches

    def __iter__(self) -> "_LazyIterator":
        return self

    def __next__(self) -> Any:
        if not self._passed:
            frames = _stack(sys._getframe(1))
            # A wrapper may read ahead during one peek. A request from elsewhere is no peek.
            position = takeover_source.position(frames)
            if self._peeked_at in (None, position) and takeover_source.is_peek(frames):
                self._peeked_at = position
            else:
                self._takeover.on_request(self._loader, frames)
                self._passed = True
        self._takeover.on_batch()
        return next(self._iterator())

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._iterator(), name)

    def _iterator(self) -> Iterator[Any]:
        if self._started is None:
            self._started = self._start()
        return self._started


def _stack(frame: FrameType) -> list[FrameType]:
    """The frames from this one outwards."""
    return [frame for frame, _ in traceback.walk_stack(frame)]
