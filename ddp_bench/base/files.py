"""Files that a crash cannot leave half written, or lying around."""

import os
import tempfile
import uuid
from pathlib import Path


def write_whole(path: Path, *parts: str | bytes, sync: bool = True) -> None:
    """Writes a hidden draft beside `path`, then renames it. With `sync`, the contents also survive
    a power cut, which costs milliseconds a file."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("wb") as file:
            for part in parts:
                data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
                file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def unnamed_file() -> int:
    """Makes a temporary file with no name, and returns its descriptor.

    `TemporaryFile` would swallow an OSError that one of the script's signal handlers raises.
    """
    descriptor, name = tempfile.mkstemp()
    os.unlink(name)
    return descriptor
