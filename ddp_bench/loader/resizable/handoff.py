"""Passes a worker's answer to the training process, through the socket that they already share.

Torch's own reducers pickle the answer, so its tensors arrive in shared memory, exactly as a
DataLoader's do. Only their file descriptors go another way. Torch opens a new connection for each,
which takes about a millisecond of CPU time. Here they follow the pickle on the same socket.
"""

import io
import socket
import struct
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ddp_bench.base.process import descriptors

_COUNT = struct.Struct("=I")  # ends the message, and says how many descriptors follow it
_DESCRIPTORS_AT_ONCE = 250  # Linux passes at most 253 in one call


class Packed(NamedTuple):
    """An answer that is ready to be sent. It owns the descriptors until then."""

    message: memoryview
    descriptors: list[int]


def pack(answer: Any) -> Packed:
    """Pickles an answer, and collects the descriptors of its shared memory."""
    file = io.BytesIO()
    referred_to = descriptors.dump(reduction.ForkingPickler(file), answer)
    file.write(_COUNT.pack(len(referred_to)))
    return Packed(file.getbuffer(), referred_to)


class Handoff:
    """One end of a worker's socket. Make it before any thread uses the channel."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self.socket = socket.fromfd(channel.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        self.socket.setblocking(True)  # whatever the script has told socket.setdefaulttimeout

    def send(self, packed: Packed) -> None:
        self._channel.send_bytes(packed.message)
        for start in range(0, len(packed.descriptors), _DESCRIPTORS_AT_ONCE):
            group = packed.descriptors[start : start + _DESCRIPTORS_AT_ONCE]
            socket.send_fds(self.socket, [b"."], group)
            descriptors.close_all(group)

    def receive(self) -> Any:
        message = self._channel.recv_bytes()
        (count,) = _COUNT.unpack_from(message, len(message) - _COUNT.size)
        return descriptors.loads(message, self._receive_descriptors(count))

    def _receive_descriptors(self, count: int) -> list[int]:
        received: list[int] = []
        while len(received) < count:
            expected = min(count - len(received), _DESCRIPTORS_AT_ONCE)
            data, group, _, _ = socket.recv_fds(self.socket, 1, expected)
            received += group
            if len(group) < expected:  # the kernel drops those for which this process has no room
                descriptors.close_all(received)
                if not data:
                    raise EOFError
                raise OSError("Too many open files. Raise the limit with ulimit -n")
        return received
