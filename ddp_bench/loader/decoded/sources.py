"""Tells what encoded bytes a decoder was given, without reading a large file again at each hit."""

import io
import os
import stat
import time
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import xxhash

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.decoded.store import Store, key_of

# A file system's clock is coarse, so a file that is this new could change and keep its identity.
SETTLED_S = 2.0
_CHUNK_BYTES = 2**20


def is_whole_image(encoded: Any) -> bool:
    """Whether the bytes are a JPEG or a still PNG that ends as it should. No other is cached."""
    start = bytes(encoded[:4])
    end = bytes(encoded[-64:])
    if start.startswith(b"\xff\xd8"):
        return end.rstrip(b"\0\r\n").endswith(b"\xff\xd9")
    is_animated = b"acTL" in bytes(encoded[:4096])
    return start == b"\x89PNG" and end.endswith(b"IEND\xaeB`\x82") and not is_animated


@dataclass(frozen=True)
class Source:
    """Encoded audio or video, in a file or in memory."""

    digest: bytes
    start: bytes  # the first four bytes, which tell most formats
    path: str | None = None
    identity: tuple[int, ...] = ()  # of the file, when it was hashed

    def is_unchanged(self) -> bool:
        """Whether the file is still the one that was hashed."""
        with suppress_in_script(OSError):
            return self.path is None or _identity(os.stat(self.path)) == self.identity
        return False


def source_of(store: Store, given: Any) -> Source | None:
    """Identifies what a decoder was given: bytes, a BytesIO or a path. None for anything else."""
    if type(given) is io.BytesIO and not given.closed and given.tell() == 0:
        given = given.getvalue()
    if type(given) is bytes:
        return Source(key_of(given), given[:4])
    if isinstance(given, str | PurePath):
        with suppress_in_script(OSError, ValueError):
            return _file_source(store, os.path.abspath(given))
    return None


def _file_source(store: Store, path: str) -> Source | None:
    """Identifies a file by its hash.

    That is worked out once for each identity that `stat` gives.
    """
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode) or time.time() - status.st_ctime < SETTLED_S:
        return None
    identity = _identity(status)
    key = key_of(os.fsencode(path), identity)
    if entry := store.find(key):
        digest, start = entry.facts
        return Source(digest, start, path, identity)
    if store.full:
        return None
    with open(path, "rb", buffering=0) as file:
        # Some decoders choose the format by the suffix.
        hasher = xxhash.xxh3_128(os.fsencode(os.path.splitext(path)[1]))
        start = b""
        while chunk := file.read(_CHUNK_BYTES):
            hasher.update(chunk)
            start = start or chunk[:4]
    source = Source(hasher.digest(), start, path, identity)
    if not source.is_unchanged():
        return None
    store.add(key, (source.digest, start))
    return source


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
