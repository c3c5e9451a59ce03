"""Finding the images in a folder, however it is laid out. Paths are bytes, for speed."""

import os
import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

from ddp_bench.base.errors import UserError
from ddp_bench.base.suppression import suppress

_EXTENSIONS = tuple(
    b".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .tif .tiff .ppm .pgm .pbm .avif .jp2".split()
)
_CLUTTER = (b"__MACOSX", b"@eaDir", b"lost+found")
_TRAIN = re.compile(rb"train(ing)?([\d_-].*)?", re.IGNORECASE)
_HELD_OUT = re.compile(rb"(val|valid|validation|eval|dev|test|testing)([\d_-].*)?", re.IGNORECASE)


@dataclass
class Listing:
    """The images that were found in a folder.

    `paths` has each class's paths below the root, each ended by a NUL. Images that are in no class
    folder have the class `.`.
    """

    paths: dict[bytes, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # folders, with the reason


def list_images(root: Path) -> Listing:
    """Lists the images below `root`, or raises a UserError that says why there are none."""
    top = os.fsencode(root)
    try:
        split = _training_split(top)
    except FileNotFoundError:
        raise UserError(f"There is no folder {root}: check the path.") from None
    except NotADirectoryError:
        raise UserError(f"{root} is not a folder: name the folder that holds the images.") from None
    except OSError as error:
        raise UserError(
            f"Cannot list {root} ({error.strerror}): check the path and its permissions."
        ) from error
    listing = _walk(top, split)
    if listing.paths:
        return listing
    if listing.unreadable:
        folder, reason = listing.unreadable[0]
        raise UserError(f"Cannot list {folder} ({reason}): check the path and its permissions.")
    raise UserError(
        f"There are no images in {root / os.fsdecode(split)}: name a folder of JPEG, PNG or other "
        "image files, or give other data as file.py:factory."
    )


def _training_split(root: bytes) -> bytes:
    """Returns `train/` if the root holds the splits of a dataset, and otherwise nothing.

    Beside a folder such as `val` it is a split, but beside `bus` it is a class.
    """
    with os.scandir(root) as entries:
        folders = [entry.name for entry in entries if _is_folder(entry) and _is_shown(entry.name)]
    training = [name for name in folders if _TRAIN.fullmatch(name)]
    if len(training) == 1 and (len(folders) == 1 or any(map(_HELD_OUT.fullmatch, folders))):
        return training[0] + b"/"
    return b""


def _walk(root: bytes, split: bytes) -> Listing:
    """Walks the folders below the split, following links but never in a circle."""
    listing = Listing()
    # A link to a folder above the images is a loop too, and would bring in their neighbours.
    top = Path(os.fsdecode(os.path.join(root, split)))
    seen = set()
    for above in {*top.parents, *top.resolve().parents}:
        with suppress(OSError):
            seen.add(_identity(above))
    pending = deque([split])
    while pending:
        prefix = pending.popleft()
        folder = os.path.join(root, prefix)
        try:
            if (identity := _identity(folder)) in seen:
                continue
            seen.add(identity)
            images, folders, links = _scan(folder)
        except OSError as error:
            listing.unreadable.append((os.fsdecode(folder).rstrip("/"), str(error.strerror)))
            continue
        if images:
            label = prefix[len(split) :].partition(b"/")[0] or b"."
            listing.paths[label] += prefix + (b"\0" + prefix).join(images) + b"\0"
        # Links go last, so that a folder reached both ways is listed under its own name.
        pending.extendleft(prefix + name + b"/" for name in reversed(folders))
        pending.extend(prefix + name + b"/" for name in links)
    return listing


def _scan(folder: bytes) -> tuple[list[bytes], list[bytes], list[bytes]]:
    """The names of its images, its folders and its links to folders. Only links cost a `stat`."""
    images: list[bytes] = []
    folders: list[bytes] = []
    links: list[bytes] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if not _is_shown(name):
                continue
            if _is_folder(entry):
                names = links if entry.is_symlink() else folders
                names.append(name)
            elif name.lower().endswith(_EXTENSIONS) and (entry.is_symlink() or entry.is_file()):
                images.append(name)  # a broken link too, so that it is named as a bad image
    return sorted(images), sorted(folders), sorted(links)


def _is_shown(name: bytes) -> bool:
    return not name.startswith(b".") and name not in _CLUTTER


def _is_folder(entry: os.DirEntry[bytes]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, or to somewhere forbidden
        return False


def _identity(folder: bytes | Path) -> tuple[int, int] | bytes:
    """What tells one folder from another, however it was reached."""
    status = os.stat(folder)
    if status.st_ino == 0:  # some mounts of object stores number no inodes
        return os.path.realpath(os.fsencode(folder))
    return status.st_dev, status.st_ino
