"""The two ways in which a `ControlGroup` gathers bytes from all ranks to all ranks.

`StoreTransport` works between nodes, and `SocketTransport` is quicker on one. Neither needs a
network interface that the job's store does not already use, and neither starts a thread.
"""

import contextlib
import pickle
import secrets
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from ddp_bench.base.suppression import suppress
from ddp_bench.trials.ranks.failures import RankLost

_CHUNK_BYTES = 4 * 2**20  # TCPStore refuses a value of over 8 MB
_LEAVE_S = 5.0  # the time that rank 0 waits for the others before it closes
_LEAST_TIMEOUT_S = 0.05
_NUMBER = struct.Struct("!Q")  # a rank's number, or a message's length
_RESULT_OWNERS = ("even", "odd")  # the rounds take turns, so that none overwrites one being read


class StoreTransport:
    """Gathers through the job's store, which every node can reach.

    Each gather is a round. Every rank writes its value, and the last to arrive joins them all.

        key                    holds
        value/RANK             that rank's latest value, with the number of its round
        arrived                the count of all arrivals so far
        result/ROUND           all the values of that round, or nothing if it was interrupted
        chunks/OWNER/OFFSET    the rest of a value or a result that is too long for one key
        left                   the count of the ranks that have closed

    Keys are reused or deleted, so a TCPStore does not grow.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._round = 0
        self._most_bytes = 0  # of any value or result, which tells what chunks there can be

    def gather(self, data: bytes, timeout_s: float) -> list[bytes]:
        self._round += 1
        result = f"result/{self._round}"
        chunks = f"chunks/{_RESULT_OWNERS[self._round % 2]}"
        self._store.set(f"value/{self._rank}", self._pack(data, f"chunks/rank/{self._rank}"))
        if self._store.add("arrived", 1) % self._size == 0:
            values = [self._unpack(value) for value in self._values()]
            self._store.set(result, self._pack(pickle.dumps(values), chunks))
            self._delete(f"result/{self._round - 1}")
            return values
        try:
            self._store.wait([result], timedelta(seconds=timeout_s))
        except RuntimeError as error:
            raise RankLost(f"{self._absent()} did not answer within {timeout_s:.3g} s") from error
        if not (packed := self._store.get(result)):
            raise RankLost("another rank has failed")
        return list(pickle.loads(self._unpack(packed)))

    def interrupt(self, store: Any) -> None:
        """Ends the present `gather`, from another thread with its own connection to the store."""
        store.set(f"result/{self._round}", b"")

    def close(self, wait: bool) -> None:
        """With `wait`, rank 0 stays until the others have left, and then deletes the keys.

        It may hold the store, which the others need until they have read the last result.
        """
        self._store.add("left", 1)
        if not wait or self._rank != 0:
            return
        deadline = time.monotonic() + _LEAVE_S
        while time.monotonic() < deadline:
            if self._store.add("left", 0) == self._size:
                self._delete_all()
                return
            time.sleep(0.001)

    def _delete_all(self) -> None:
        self._delete(f"result/{self._round}")
        for rank in range(self._size):
            self._delete(f"value/{rank}")
        for owner in (*_RESULT_OWNERS, *(f"rank/{rank}" for rank in range(self._size))):
            for start in range(_CHUNK_BYTES, self._most_bytes, _CHUNK_BYTES):
                self._delete(f"chunks/{owner}/{start}")

    def _values(self) -> list[bytes]:
        return list(self._store.multi_get([f"value/{rank}" for rank in range(self._size)]))

    def _pack(self, data: bytes, name: str) -> bytes:
        """Stores all but the first chunk of the data, and returns that one with the others'
        keys."""
        starts = range(_CHUNK_BYTES, len(data), _CHUNK_BYTES)
        for start in starts:
            self._store.set(f"{name}/{start}", data[start : start + _CHUNK_BYTES])
        keys = [f"{name}/{start}" for start in starts]
        self._most_bytes = max(self._most_bytes, len(data))
        return pickle.dumps((self._round, data[:_CHUNK_BYTES], keys))

    def _unpack(self, packed: bytes) -> bytes:
        """Puts together the data that `_pack` split."""
        _, first, keys = pickle.loads(packed)
        data = b"".join([first, *map(self._store.get, keys)])
        self._most_bytes = max(self._most_bytes, len(data))
        return data

    def _absent(self) -> str:
        """Names the ranks that have not reached this round, as far as the store can still say."""
        absent = []
        with suppress(RuntimeError):  # the store itself has gone
            absent = [f"rank {rank}" for rank in range(self._size) if not self._has_arrived(rank)]
        return ", ".join(absent) or "a rank"

    def _has_arrived(self, rank: int) -> bool:
        if not self._store.check([f"value/{rank}"]):
            return False
        latest_round, _, _ = pickle.loads(self._store.get(f"value/{rank}"))
        return bool(latest_round == self._round)

    def _delete(self, key: str) -> None:
        with suppress(RuntimeError):  # not every store can
            self._store.delete_key(key)


class SocketTransport:
    """Gathers through Unix sockets to rank 0, for ranks on one node.

    A FileStore, which such jobs often have, polls every 10 ms and only ever grows. A socket also
    shows at once that a rank has died.
    """

    def __init__(self, links: dict[int, socket.socket], rank: int) -> None:
        self._links = dict(sorted(links.items()))
        self._rank = rank

    @classmethod
    def connect(cls, gather: Callable[[bytes], list[bytes]], rank: int) -> "SocketTransport | None":
        """Connects every rank to rank 0. Returns None on all of them if any cannot reach it.

        It takes two calls of `gather`. In the first, rank 0 offers its address and a secret. Each
        other rank then connects, and sends the secret with its own number. In the second, all say
        whether they got through.
        """
        if sys.platform != "linux":  # the socket is in Linux's abstract namespace, not in a file
            return None
        with contextlib.ExitStack() as cleanup:
            own = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            if rank == 0:
                own.bind(f"\0ddp_bench-{secrets.token_hex(8)}")
                own.listen(socket.SOMAXCONN)
            offer = pickle.dumps((own.getsockname(), secrets.token_bytes(16)))
            address, secret = pickle.loads(gather(offer)[0])
            reached = rank == 0 or own.connect_ex(address) == 0
            if rank != 0 and reached:
                own.sendall(secret + _NUMBER.pack(rank))
            answers = gather(b"yes" if reached else b"no")
            if b"no" in answers:
                return None
            if rank == 0:
                return cls(_accept_ranks(own, secret, count=len(answers) - 1), rank)
            cleanup.pop_all()  # the socket stays open, as this rank's link
            return cls({0: own}, rank)

    def gather(self, data: bytes, timeout_s: float) -> list[bytes]:
        """Every other rank sends its value to rank 0, which sends them all back."""
        deadline = time.monotonic() + timeout_s
        if self._rank != 0:
            with self._talking_to("another rank", timeout_s):
                _send(self._links[0], data, deadline)
                return list(pickle.loads(_receive(self._links[0], deadline)))
        values = [data]
        for rank, link in self._links.items():
            with self._talking_to(f"rank {rank}", timeout_s):
                values.append(_receive(link, deadline))
        joined = pickle.dumps(values)
        for rank, link in self._links.items():
            with self._talking_to(f"rank {rank}", timeout_s):
                _send(link, joined, deadline)
        return values

    @contextlib.contextmanager
    def _talking_to(self, who: str, timeout_s: float) -> Iterator[None]:
        """Turns a socket's error into a `RankLost` that blames `who`."""
        try:
            yield
        except OSError as error:
            self.interrupt(None)  # so that no other rank goes on waiting
            if isinstance(error, TimeoutError):
                raise RankLost(f"{who} did not answer within {timeout_s:.3g} s") from error
            raise RankLost(f"{who} has failed or left") from error

    def interrupt(self, store: Any) -> None:
        """Shuts the sockets, which ends any `gather` on any rank."""
        for link in self._links.values():
            with suppress(OSError):  # closing is not enough: workers inherit sockets
                link.shutdown(socket.SHUT_RDWR)

    def close(self, wait: bool) -> None:
        self.interrupt(None)
        for link in self._links.values():
            link.close()


def _accept_ranks(listener: socket.socket, secret: bytes, count: int) -> dict[int, socket.socket]:
    """Accepts `count` ranks' connections, by rank. One that lacks the secret is closed."""
    links: dict[int, socket.socket] = {}
    while len(links) < count:
        link, _ = listener.accept()
        greeting = b""
        with suppress(OSError):  # a rank's greeting has come by now, so there is no need to wait
            greeting = link.recv(len(secret) + _NUMBER.size, socket.MSG_DONTWAIT)
        if greeting.startswith(secret):
            (rank,) = _NUMBER.unpack(greeting.removeprefix(secret))
            links[rank] = link
        else:
            link.close()
    return links


def _send(link: socket.socket, data: bytes, deadline: float) -> None:
    """Sends a length and then the data. `multiprocessing.connection` frames messages likewise, but
    it has no deadline within one, and raises SIGPIPE, which the user's script may not ignore."""
    link.settimeout(max(_LEAST_TIMEOUT_S, deadline - time.monotonic()))
    link.sendall(_NUMBER.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def _receive(link: socket.socket, deadline: float) -> bytes:
    """Receives what `_send` sent."""
    (size,) = _NUMBER.unpack(_read_exactly(link, _NUMBER.size, deadline))
    return bytes(_read_exactly(link, size, deadline))


def _read_exactly(link: socket.socket, size: int, deadline: float) -> bytearray:
    data = bytearray(size)
    unfilled = memoryview(data)
    while unfilled:
        link.settimeout(max(_LEAST_TIMEOUT_S, deadline - time.monotonic()))
        count = link.recv_into(unfilled)
        if not count:
            raise ConnectionResetError
        unfilled = unfilled[count:]
    return data
