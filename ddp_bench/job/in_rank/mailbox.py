"""Carries messages between a job's ranks, through the store of its default process group.

Two topics use it: `relay`, which brings every rank's figures to one `run`, and the tuners' plans.
For each topic, rank 0 posts a *bulletin* that all ranks read, and other ranks post one *letter*
each, which rank 0 reads. A new one replaces the last, so the store holds one key for each and does
not grow, and a lost message is made good by the next.

    key                        written by    holds
    ddp_bench/TOPIC            rank 0        the term, then the bulletin
    ddp_bench/TOPIC/RANK       that rank     the term that it has seen, then its letter

Rank 0 makes all the letters' keys before its first bulletin, and the others write only after they
have read a bulletin. So nobody asks for a key that is not there, which would block.

The *term* is a random id that rank 0 draws for each process group. A store can outlive its ranks,
as in an elastic restart. Rank 0 then ignores the letters of earlier terms, and a rank that sees a
new term posts its letter again.

Only the mailbox's own thread uses the store, so a busy store never holds up the training. The
mailbox is in one of these states (`_State`):

    IDLE     There is no process group of several ranks, or no topic yet. It holds no store.
    OPEN     Its thread exchanges each topic's messages, as often as the topic asks.
    CLOSING  The group is being destroyed, or the process is ending. The thread makes a last
             exchange and lets go of the store.

If a rank dies, its last message stays in the store. If the store fails, the thread ends, and each
topic goes on with what it has.
"""

import atexit
import enum
import functools
import logging
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch.distributed as dist

from ddp_bench.base import _compat
from ddp_bench.loader.hooks.faults import report_fault

_log = logging.getLogger(__name__)

_EXCHANGES_A_SECOND = 256  # of one topic, over all ranks. An exchange is one to three requests.
_FIRST_PAUSE_S = 0.05  # it doubles until it is the topic's own, so that ranks meet soon
_TERM_BYTES = 8
_AT_DESTROY_S = 0.5  # the longest that closing takes in `destroy_process_group`
_AT_EXIT_S = 2.0  # and at the end of the process
_LAST_LETTERS_POLL_S = 0.02


class Topic(Protocol):
    """One use of the mailbox. Its methods are called on the mailbox's thread, but for `flush`."""

    name: str
    most_writers: int  # only ranks below this number post letters

    def pause_s(self) -> float:
        """The time that should pass from one exchange to the next."""

    def bulletin(self) -> bytes:
        """What rank 0 has to say now."""

    def letter(self, is_last: bool) -> bytes:
        """What another rank has to say now."""

    def read_bulletin(self, bulletin: bytes) -> None:
        """Takes rank 0's bulletin, when it has changed."""

    def read_letters(self, letters: dict[int, bytes]) -> None:
        """Takes the letters that have changed, by rank."""

    def awaits_letters(self) -> bool:
        """Whether rank 0 should stay a moment longer, for the others' last letters."""

    def flush(self) -> None:
        """Called on the script's thread, just before the last exchange."""


class _State(enum.Enum):
    """See the top of this file."""

    IDLE = enum.auto()
    OPEN = enum.auto()
    CLOSING = enum.auto()


class Mailbox:
    """The topics of this process, and the thread that serves them while there is a group."""

    def __init__(self, get_store: Callable[[], Any] = _compat.default_store) -> None:
        self._get_store = get_store
        self.rank = 0
        self.world_size = 1
        self._topics: list[Topic] = []
        self._courier: _Courier | None = None

    def subscribe(self, topic: Topic) -> None:
        self._topics.append(topic)
        self._open()
        self.wake()

    def wake(self) -> None:
        """Has the thread ask the topics for their pauses again, since one has news."""
        if self._courier:
            self._courier.woken.set()

    @property
    def least_pause_s(self) -> float:
        """A large job exchanges less often, so that all ranks together do not flood the store."""
        return self.world_size / _EXCHANGES_A_SECOND

    @property
    def store_keeps_old_values(self) -> bool:
        """Whether the store is a FileStore, whose file grows with each message."""
        return bool(self._courier and self._courier.uses_file)

    def group_changed(self, group: Any) -> None:
        """Takes the new default process group, or None just before that is destroyed."""
        try:
            # Where rank 0 serves the store, it must leave as promptly as it would without us.
            # Otherwise a rank that goes on to make a new group would connect to the old store.
            agent_serves_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            self._close(_AT_DESTROY_S, awaits_letters=agent_serves_store)
            self.rank = 0 if group is None else group.rank()
            self.world_size = 1 if group is None else group.size()
            self._open()
        except Exception as error:
            report_fault(error, "the other ranks")

    def close_at_exit(self) -> None:
        self._close(_AT_EXIT_S, awaits_letters=True)

    def forget_thread(self) -> None:
        """Resets the mailbox in a forked child, which has no thread and no place in the group."""
        self._courier = None
        self.rank = 0
        self.world_size = 1

    def _open(self) -> None:
        if self._topics and self.world_size > 1 and not self._courier:
            self._courier = _Courier(self, self._topics, self._get_store())

    def _close(self, patience_s: float, awaits_letters: bool) -> None:
        if self._courier:
            for topic in self._topics:
                topic.flush()
            self._courier.close(patience_s, awaits_letters)
            self._courier = None


@functools.cache
def mailbox() -> Mailbox:
    """This process's mailbox, which follows the default process group from now on."""
    box = Mailbox()
    if dist.is_available() and dist.is_initialized():
        box.group_changed(dist.group.WORLD)
    _compat.observe_default_group(box.group_changed)
    os.register_at_fork(after_in_child=box.forget_thread)
    atexit.register(box.close_at_exit)
    return box


class _Courier:
    """The thread that serves the topics for as long as one process group lasts."""

    def __init__(self, box: Mailbox, topics: list[Topic], store: Any) -> None:
        self._box = box
        self._topics = topics
        self._store = store
        self._rank = box.rank
        self._world_size = box.world_size
        self._exchanges: dict[str, _Exchange] = {}
        self._state = _State.OPEN
        self._awaits_letters_until = 0.0
        self.woken = threading.Event()
        self.uses_file = _is_file_store(store)
        self._thread = threading.Thread(target=self._work, name="ddp-bench", daemon=True)
        self._thread.start()
        # A process that multiprocessing has started leaves without running atexit.
        self._finalizer = multiprocessing.util.Finalize(None, box.close_at_exit, exitpriority=0)

    def close(self, patience_s: float, awaits_letters: bool) -> None:
        """Has the thread make its last exchange, and waits for that for at most `patience_s`."""
        self._finalizer.cancel()
        if awaits_letters:
            self._awaits_letters_until = time.monotonic() + 0.9 * patience_s
        self._state = _State.CLOSING
        self.woken.set()
        self._thread.join(patience_s)

    def _work(self) -> None:
        try:
            while self._state is _State.OPEN:
                self._exchange_those_due()
            self._exchange_for_the_last_time()
        except Exception:
            _log.debug("The store has failed, so this rank hears from no other.", exc_info=True)
        finally:
            self._store = None
            self._state = _State.IDLE

    def _all_exchanges(self) -> list["_Exchange"]:
        """One exchange for each topic, including those that subscribed after the thread began."""
        for topic in self._topics[len(self._exchanges) :]:
            self._exchanges[topic.name] = _Exchange(topic, self._rank, self._world_size)
        return list(self._exchanges.values())

    def _exchange_those_due(self) -> None:
        """Waits until the next exchange is due and makes it, unless a topic wakes the thread
        first."""
        exchange = min(self._all_exchanges(), key=self._due_at)
        if self.woken.wait(self._due_at(exchange) - time.monotonic()):
            self.woken.clear()
        else:
            exchange.run(self._store, is_last=False)

    def _due_at(self, exchange: "_Exchange") -> float:
        pause_s = min(exchange.topic.pause_s(), exchange.longest_pause_s)
        return exchange.ran_at + max(pause_s, self._box.least_pause_s)

    def _exchange_for_the_last_time(self) -> None:
        for exchange in self._all_exchanges():
            exchange.run(self._store, is_last=True)
        # Rank 0 stays a moment for the other ranks' last letters.
        for exchange in self._all_exchanges() if self._rank == 0 else ():
            while exchange.topic.awaits_letters() and time.monotonic() < self._awaits_letters_until:
                time.sleep(_LAST_LETTERS_POLL_S)
                exchange.run(self._store, is_last=True)


class _Exchange:
    """One rank's side of one topic, in one process group."""

    def __init__(self, topic: Topic, rank: int, world_size: int) -> None:
        self.topic = topic
        self._rank = rank
        self.ran_at = -1e9  # time.monotonic()
        self.longest_pause_s = _FIRST_PAUSE_S / 2
        self._bulletin_key = f"ddp_bench/{topic.name}"
        writers = range(1, min(world_size, topic.most_writers))
        self._letter_keys = {writer: f"{self._bulletin_key}/{writer}" for writer in writers}
        self._term = os.urandom(_TERM_BYTES)  # rank 0's is the one that counts
        self._known: dict[str, bytes] = {}  # what this rank last wrote or read under each key

    def run(self, store: Any, is_last: bool) -> None:
        if self._rank == 0:
            self._lead(store)
        else:
            self._follow(store, is_last)
        self.ran_at = time.monotonic()
        self.longest_pause_s = min(2 * self.longest_pause_s, 1e9)

    def _lead(self, store: Any) -> None:
        """Rank 0's side: posts the bulletin, and reads the letters of this term that have
        changed."""
        keys = list(self._letter_keys.values())
        if not self._known:
            store.multi_set(keys, ["-"] * len(keys))
        self._write(store, self._bulletin_key, self._term + self.topic.bulletin())
        changed = {}
        for (writer, key), value in zip(
            self._letter_keys.items(), store.multi_get(keys), strict=True
        ):
            if value.startswith(self._term) and value != self._known.get(key):
                self._known[key] = value
                changed[writer] = value[_TERM_BYTES:]
        self.topic.read_letters(changed)

    def _follow(self, store: Any, is_last: bool) -> None:
        """Another rank's side: reads the bulletin once there is one, and then posts its letter."""
        key = self._bulletin_key
        if key not in self._known and not store.check([key]):
            return
        if (value := store.get(key)) != self._known.get(key):
            self._known[key] = value
            self._term = value[:_TERM_BYTES]
            self.topic.read_bulletin(value[_TERM_BYTES:])
        if self._rank in self._letter_keys:
            letter = self._term + self.topic.letter(is_last)
            self._write(store, self._letter_keys[self._rank], letter)

    def _write(self, store: Any, key: str, value: bytes) -> None:
        if value != self._known.get(key):
            store.set(key, value)
            self._known[key] = value


def _is_file_store(store: Any) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.FileStore)
