"""The cache's memory: a header, a hash table and the images, in one file that is only added to.

A writer reserves its place under a lock that the kernel releases if it dies, and writes the key
last. So a reader needs no lock, and never sees half an entry. The file is read and written with
system calls and not mapped, which would cost every worker page tables for all of it.
"""

import fcntl
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import xxhash

from ddp_bench.base.telemetry.limits import memory_available, memory_limit

_HEADER = struct.Struct("6q")
_KEY_BYTES, _SLOT = 16, struct.Struct("16s6q")  # the key, offset, length and four numbers
_BUCKET_BYTES = 16 * _SLOT.size
_BYTES_A_BUCKET = 2**17  # so the table takes 0.8% of the size
_TABLE_AT = 4096
_CHECK_BYTES, _LOW_MEMORY = 2**26, 0.05  # how often free memory is read; and the share to leave

Numbers = tuple[int, int, int, int]


class Header(NamedTuple):
    size_bytes: int
    used_bytes: int
    images: int = 0
    hits: int = 0
    misses: int = 0
    full: int = 0


class Entry(NamedTuple):
    offset: int
    length: int
    numbers: Numbers  # that the decoder's hook keeps with the pixels


def key_of(encoded: Any, *arguments: object) -> bytes:
    """From the encoded bytes, and all else that decides the pixels."""
    digest = xxhash.xxh3_128(encoded)
    digest.update(repr(arguments).encode())
    return digest.digest()


def is_whole_image(encoded: bytes) -> bool:
    """Whether it is a JPEG or PNG that ends as one should. Any other is just decoded."""
    if encoded.startswith(b"\xff\xd8"):
        return encoded[-64:].rstrip(b"\0\r\n").endswith(b"\xff\xd9")
    return encoded.startswith(b"\x89PNG") and encoded.endswith(b"IEND\xaeB`\x82")


def format_store(descriptor: int, size_bytes: int) -> None:
    used_bytes = _TABLE_AT + _buckets(size_bytes) * _BUCKET_BYTES
    os.ftruncate(descriptor, max(size_bytes, used_bytes))
    os.pwrite(descriptor, _HEADER.pack(*Header(size_bytes, used_bytes)), 0)


def read_header(descriptor: int) -> Header:
    return Header(*_HEADER.unpack(os.pread(descriptor, _HEADER.size, 0)))


class ImageStore:
    """One process's view. When it is full it takes no more, and evicts nothing: with shuffled
    epochs no policy does better (Mohan et al., "Analyzing and Mitigating Data Stalls")."""

    def __init__(self, descriptor: int) -> None:
        self._file, self._threads = descriptor, threading.Lock()
        header = read_header(descriptor)
        self._buckets, self.full = _buckets(header.size_bytes), bool(header.full)
        self.hits = self.misses = 0  # that are not in the header yet

    def find(self, key: bytes) -> Entry | None:
        at = self._bucket_at(key)
        place = os.pread(self._file, _BUCKET_BYTES, at).find(key)
        if place < 0 or place % _SLOT.size:
            self.misses += 1
            return None
        # Read again, now that the key is known to have been written.
        _, offset, length, *numbers = _SLOT.unpack(os.pread(self._file, _SLOT.size, at + place))
        self.hits += 1
        return Entry(offset, length, tuple(numbers))

    def read(self, entry: Entry) -> bytes:
        return os.pread(self._file, entry.length, entry.offset)

    def read_into(self, entry: Entry, target: Any) -> None:
        os.preadv(self._file, [target], entry.offset)

    def add(self, key: bytes, pixels: Any, numbers: Numbers = (0, 0, 0, 0)) -> None:
        """It gives up rather than wait: the image is offered again in the next epoch."""
        with self._locked() as locked:
            place = self._reserve(key, memoryview(pixels).nbytes, numbers) if locked else None
        if place and os.pwrite(self._file, pixels, place[1]) == memoryview(pixels).nbytes:
            os.pwrite(self._file, key, place[0])

    def write_counts(self) -> None:
        with self._locked() as locked:
            if locked:
                header = read_header(self._file)
                self._write(
                    header, hits=header.hits + self.hits, misses=header.misses + self.misses
                )
                self.hits = self.misses = 0
                self.full = bool(header.full)

    def _reserve(self, key: bytes, length: int, numbers: Numbers) -> tuple[int, int] | None:
        """Where the slot is, and where the pixels go."""
        header, at = read_header(self._file), self._bucket_at(key)
        slots = list(_SLOT.iter_unpack(os.pread(self._file, _BUCKET_BYTES, at)))
        free = next((number for number, slot in enumerate(slots) if not slot[2]), None)
        offset, end = header.used_bytes, header.used_bytes + length
        if header.full or free is None or any(slot[0] == key for slot in slots):
            return None
        checks = end // _CHECK_BYTES != offset // _CHECK_BYTES
        if end > header.size_bytes or (
            checks and memory_available() < _LOW_MEMORY * memory_limit()
        ):
            # One huge image does not close a cache that has room for many others.
            self.full = end <= header.size_bytes or length < header.size_bytes // 16
            self._write(header, full=self.full)
            return None
        self._write(header, used_bytes=end, images=header.images + 1)
        slot_at = at + free * _SLOT.size
        os.pwrite(self._file, _SLOT.pack(bytes(_KEY_BYTES), offset, length, *numbers), slot_at)
        return slot_at, offset

    def _write(self, header: Header, **fields: int) -> None:
        os.pwrite(self._file, _HEADER.pack(*header._replace(**fields)), 0)

    def _bucket_at(self, key: bytes) -> int:
        return _TABLE_AT + int.from_bytes(key[:8], "little") % self._buckets * _BUCKET_BYTES

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        if not self._threads.acquire(blocking=False):
            yield False
            return
        try:
            locked = any(self._try_lock() for _ in range(20))
            yield locked
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
            self._threads.release()

    def _try_lock(self) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.sched_yield()
            return False
        return True


def _buckets(size_bytes: int) -> int:
    return max(16, size_bytes // _BYTES_A_BUCKET)
