"""The two ways in which a `ControlGroup` gathers bytes. Neither needs a network interface that the
job's store does not already use, and neither starts a thread."""

import contextlib
import pickle
import secrets
import socket
import struct
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ddp_bench.base.suppression import suppress
from ddp_bench.trials.ranks.failures import RankLost

_CHUNK_BYTES = 4 * 2**20  # TCPStore refuses a value of over 8 MB
_LEAVE_S = 5.0
_NUMBER = struct.Struct("!Q")


class StoreTransport:
    """Through the job's store, which every node can reach. The last rank to arrive joins the
    values. Keys are reused or deleted, so a TCPStore does not grow."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._round = self._most_bytes = 0

    def gather(self, data: bytes, timeout_s: float) -> list[bytes]:
        self._round += 1
        result = f"result/{self._round}"
        chunks = f"chunks/{self._round % 2}"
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
        """Rank 0 may hold the store, so it waits until the others have read the last result."""
        deadline = time.monotonic() + _LEAVE_S
        self._store.add("left", 1)
        while wait and not self._rank and time.monotonic() < deadline:
            if self._store.add("left", 0) == self._size:
                values = (f"value/{rank}" for rank in range(self._size))
                owners = [0, 1, *(f"rank/{rank}" for rank in range(self._size))]
                starts = range(_CHUNK_BYTES, self._most_bytes, _CHUNK_BYTES)
                chunks = (f"chunks/{owner}/{start}" for owner in owners for start in starts)
                for key in (f"result/{self._round}", *values, *chunks):
                    self._delete(key)
                return
            time.sleep(0.001)

    def _values(self) -> list[bytes]:
        return list(self._store.multi_get([f"value/{rank}" for rank in range(self._size)]))

    def _pack(self, data: bytes, name: str) -> bytes:
        """Returns the first chunk, with the keys under which it has stored the rest."""
        starts = range(_CHUNK_BYTES, len(data), _CHUNK_BYTES)
        for start in starts:
            self._store.set(f"{name}/{start}", data[start : start + _CHUNK_BYTES])
        keys = [f"{name}/{start}" for start in starts]
        self._most_bytes = max(self._most_bytes, len(data))
        return pickle.dumps((self._round, data[:_CHUNK_BYTES], keys))

    def _unpack(self, packed: bytes) -> bytes:
        _, first, keys = pickle.loads(packed)
        data = b"".join([first, *map(self._store.get, keys)])
        self._most_bytes = max(self._most_bytes, len(data))
        return data

    def _absent(self) -> str:
        def arrived(key: str) -> bool:
            latest: int = self._store.check([key]) and pickle.loads(self._store.get(key))[0]
            return latest == self._round

        absent = [f"rank {rank}" for rank in range(self._size) if not arrived(f"value/{rank}")]
        return ", ".join(absent) or "a rank"

    def _delete(self, key: str) -> None:
        with suppress(RuntimeError):  # not every store can
            self._store.delete_key(key)


class SocketTransport:
    """Through Unix sockets to rank 0, for ranks on one node. A FileStore, which such jobs often
    have, polls every 10 ms and only ever grows. A socket also shows at once that a rank died."""

    def __init__(self, links: dict[int, socket.socket], rank: int) -> None:
        self._links = dict(sorted(links.items()))
        self._rank = rank

    @classmethod
    def connect(cls, gather: Callable[[bytes], list[bytes]], rank: int) -> "SocketTransport | None":
        """None, on every rank, unless all of them can reach rank 0's socket."""
        if sys.platform != "linux":  # the socket is in Linux's abstract namespace, not in a file
            return None
        with contextlib.ExitStack() as cleanup:
            own = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            if not rank:
                own.bind(f"\0ddp_bench-{secrets.token_hex(8)}")
                own.listen(socket.SOMAXCONN)
            offer = pickle.dumps((own.getsockname(), secrets.token_bytes(16)))
            address, secret = pickle.loads(gather(offer)[0])
            reached = not rank or own.connect_ex(address) == 0
            if rank and reached:
                own.sendall(secret + _NUMBER.pack(rank))
            if not all(everyone := gather(b"yes" * reached)):
                return None
            if rank:
                cleanup.pop_all()
                return cls({0: own}, rank)
            links: dict[int, socket.socket] = {}
            while len(links) < len(everyone) - 1:
                link = own.accept()[0]
                greeting = b""
                with suppress(OSError):  # each rank's was sent before the last gather
                    greeting = link.recv(len(secret) + _NUMBER.size, socket.MSG_DONTWAIT)
                if greeting.startswith(secret):
                    links[_NUMBER.unpack(greeting[len(secret) :])[0]] = link
                else:
                    link.close()
            return cls(links, rank)

    def gather(self, data: bytes, timeout_s: float) -> list[bytes]:
        deadline = time.monotonic() + timeout_s
        rank = 0
        try:
            if self._rank:
                _send(self._links[0], data, deadline)
                return list(pickle.loads(_receive(self._links[0], deadline)))
            values = [data]
            for rank in self._links:
                values.append(_receive(self._links[rank], deadline))
            joined = pickle.dumps(values)
            for rank in self._links:
                _send(self._links[rank], joined, deadline)
            return values
        except OSError as error:
            self.interrupt(None)  # so that no other rank goes on waiting
            who = "another rank" if self._rank else f"rank {rank}"
            late = isinstance(error, TimeoutError)
            what = f"did not answer within {timeout_s:.3g} s" if late else "has failed or left"
            raise RankLost(f"{who} {what}") from error

    def interrupt(self, store: Any) -> None:
        for link in self._links.values():
            with suppress(OSError):  # closing is not enough: workers inherit sockets
                link.shutdown(socket.SHUT_RDWR)

    def close(self, wait: bool) -> None:
        self.interrupt(None)
        for link in self._links.values():
            link.close()


def _send(link: socket.socket, data: bytes, deadline: float) -> None:
    """Sends a length and then the data. `multiprocessing.connection` frames messages likewise, but
    it has no deadline within one, and raises SIGPIPE, which the user's script may not ignore."""
    link.settimeout(max(0.05, deadline - time.monotonic()))
    link.sendall(_NUMBER.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def _receive(link: socket.socket, deadline: float) -> bytes:
    def read(size: int) -> bytearray:
        unfilled = memoryview(data := bytearray(size))
        while unfilled:
            if not (count := link.recv_into(unfilled)):
                raise ConnectionResetError
            unfilled = unfilled[count:]
        return data

    link.settimeout(max(0.05, deadline - time.monotonic()))
    return bytes(read(_NUMBER.unpack(read(_NUMBER.size))[0]))
