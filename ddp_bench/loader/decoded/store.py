"""The cache's memory: a header, a hash table and the entries, in one file that is only added to.

The table is a row of buckets. A bucket is a few slots, each with an entry's key and place, and a
link to a further bucket, which is added when it is full. So the table grows with the entries.

A writer reserves its place under a lock that the kernel releases if it dies, and writes the key
last. So a reader needs no lock, and never sees half an entry. The file is read and written with
system calls and not mapped, which would cost every worker page tables for all of it.
"""

import fcntl
import os
import pickle
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import xxhash

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.base.telemetry.limits import memory_available, memory_limit

_HEADER = struct.Struct("6q")  # the fields of `Header`
_KEY_BYTES = 16
_SLOT = struct.Struct("16sqII")  # the key, the entry's offset, and the sizes of its facts and data
_LINK = struct.Struct("q24x")  # the offset of the next bucket, or 0
_LINK_AT = 15 * _SLOT.size  # a bucket has 15 slots, and then its link
_BUCKET_BYTES = _LINK_AT + _LINK.size
_BYTES_A_BUCKET = 2**18  # so the first row of buckets takes 0.2% of the size
_TABLE_AT = 4096
_LARGEST_BYTES = 2**30  # of one entry
_CHECK_BYTES = 2**26  # the node's free memory is read each time that so much has been added
_LOW_MEMORY = 0.05  # the share of the memory that the cache leaves free
_LOCK_TRIES = 20  # after so many tries a writer gives up


class Header(NamedTuple):
    """The cache's totals."""

    size_bytes: int
    used_bytes: int
    images: int = 0  # the entries that have data: images, frames and recordings
    hits: int = 0
    misses: int = 0
    full: int = 0


class Entry(NamedTuple):
    """Something that the cache holds: a few facts, and the place of its data, if it has any."""

    facts: Any
    offset: int
    size_bytes: int


def key_of(encoded: Any, *arguments: object) -> bytes:
    """The key for the encoded bytes, and all else that decides what they decode to."""
    digest = xxhash.xxh3_128(encoded)
    digest.update(repr(arguments).encode())
    return digest.digest()


def format_store(descriptor: int, size_bytes: int) -> None:
    """Makes an empty file into an empty cache of this size."""
    used_bytes = _TABLE_AT + _buckets(size_bytes) * _BUCKET_BYTES
    os.ftruncate(descriptor, max(size_bytes, used_bytes))
    os.pwrite(descriptor, _HEADER.pack(*Header(size_bytes, used_bytes)), 0)


def read_header(descriptor: int) -> Header:
    return Header(*_HEADER.unpack(os.pread(descriptor, _HEADER.size, 0)))


class Store:
    """One process's view of the cache.

    When the cache is full it takes no more, and evicts nothing. With shuffled epochs no policy does
    better (Mohan et al., "Analyzing and Mitigating Data Stalls in DNN Training").
    """

    def __init__(self, descriptor: int) -> None:
        self._file = descriptor
        self._threads = threading.Lock()
        header = read_header(descriptor)
        self._buckets = _buckets(header.size_bytes)
        self.full = bool(header.full)
        # The decoders count these, and `write_counts` adds them to the header.
        self.hits = 0
        self.misses = 0

    def find(self, key: bytes) -> Entry | None:
        """The entry with this key, or None. It takes no lock."""
        for at, bucket in self._chain(key):
            place = bucket.find(key)
            if place >= 0 and not place % _SLOT.size:
                # The slot is read again, now that its key is known to have been written.
                slot = _SLOT.unpack(os.pread(self._file, _SLOT.size, at + place))
                _, offset, facts_bytes, size_bytes = slot
                facts = pickle.loads(os.pread(self._file, facts_bytes, offset))
                return Entry(facts, offset + facts_bytes, size_bytes)
        return None

    def find_counted(self, key: bytes) -> Entry | None:
        """Like `find`, and it counts as a hit or a miss."""
        entry = self.find(key)
        if entry is None:
            self.misses += 1
        else:
            self.hits += 1
        return entry

    def read(self, entry: Entry) -> bytes:
        return os.pread(self._file, entry.size_bytes, entry.offset)

    def read_into(self, entry: Entry, target: Any) -> None:
        os.preadv(self._file, [target], entry.offset)

    def add(self, key: bytes, facts: Any = None, data: Any = b"") -> bool:
        """Adds an entry, and returns whether it did. `facts` is small, and `data` is a buffer.

        It gives up rather than wait for the lock, since the entry is offered again next epoch.
        """
        pickled = pickle.dumps(facts)
        size_bytes = memoryview(data).nbytes
        with suppress_in_script(OSError):
            with self._locked() as locked:
                place = self._reserve(key, len(pickled), size_bytes) if locked else None
            if place is None:
                return False
            slot_at, offset = place
            if os.pwritev(self._file, [pickled, data], offset) == len(pickled) + size_bytes:
                os.pwrite(self._file, key, slot_at)
                return True
        return False

    def was_asked_before(self, key: bytes) -> bool:
        """Whether this was asked for the key before.

        A part of a recording is worth keeping if it is a fixed segment, and not if it is a random
        crop. So a part is kept only when it is wanted a second time.
        """
        mark = key_of(key, "asked")
        if self.find(mark):
            return True
        self.add(mark)
        return False

    def write_counts(self) -> None:
        """Adds this process's hits and misses to the cache's totals, if the lock is free."""
        with self._locked() as locked:
            if locked:
                header = read_header(self._file)
                self._write(
                    header, hits=header.hits + self.hits, misses=header.misses + self.misses
                )
                self.hits = self.misses = 0
                self.full = bool(header.full)

    def _chain(self, key: bytes) -> Iterator[tuple[int, bytes]]:
        """The offset and the bytes of each bucket in which the key may be."""
        at = _TABLE_AT + int.from_bytes(key[:8], "little") % self._buckets * _BUCKET_BYTES
        while True:
            bucket = os.pread(self._file, _BUCKET_BYTES, at)
            yield at, bucket
            if not any(_LINK.unpack_from(bucket, _LINK_AT)):
                return
            # The link is read again too, since it may have been half written.
            (at,) = _LINK.unpack(os.pread(self._file, _LINK.size, at + _LINK_AT))

    def _reserve(self, key: bytes, facts_bytes: int, size_bytes: int) -> tuple[int, int] | None:
        """Takes a slot and the room for an entry, and returns their offsets. It needs the lock."""
        header = read_header(self._file)
        chain = list(self._chain(key))
        if header.full or size_bytes > _LARGEST_BYTES or any(key in each for _, each in chain):
            return None
        last_at, last = chain[-1]
        # A slot is taken once it has an offset, even before its key is written.
        taken = sum(bool(slot[1]) for slot in _SLOT.iter_unpack(last[:_LINK_AT]))
        needs_bucket = taken * _SLOT.size == _LINK_AT
        offset = header.used_bytes + (_BUCKET_BYTES if needs_bucket else 0)
        end = offset + facts_bytes + size_bytes
        if not self._has_room(header, end):
            return None
        self._write(header, used_bytes=end, images=header.images + (1 if size_bytes else 0))
        if needs_bucket:
            os.pwrite(self._file, _LINK.pack(header.used_bytes), last_at + _LINK_AT)
        slot_at = header.used_bytes if needs_bucket else last_at + taken * _SLOT.size
        slot = _SLOT.pack(bytes(_KEY_BYTES), offset, facts_bytes, size_bytes)
        os.pwrite(self._file, slot, slot_at)
        return slot_at, offset

    def _has_room(self, header: Header, end: int) -> bool:
        """Whether the cache may grow to `end`. If it will never take more, it is marked as full."""
        if end > header.size_bytes:
            # One huge entry does not close a cache that has room for many others.
            self.full = end - header.used_bytes < header.size_bytes // 16
        elif end // _CHECK_BYTES != header.used_bytes // _CHECK_BYTES:
            self.full = memory_available() < _LOW_MEMORY * memory_limit()
        if self.full:
            self._write(header, full=True)
        return end <= header.size_bytes and not self.full

    def _write(self, header: Header, **fields: int) -> None:
        os.pwrite(self._file, _HEADER.pack(*header._replace(**fields)), 0)

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        """Tries to lock out other threads and processes, and yields whether it did."""
        if not self._threads.acquire(timeout=0.01):
            yield False
            return
        try:
            yield any(self._try_lock() for _ in range(_LOCK_TRIES))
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
    return max(64, size_bytes // _BYTES_A_BUCKET)
