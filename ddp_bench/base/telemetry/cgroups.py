"""Finding and reading this process's control groups, version 1 or 2."""

from functools import cache
from pathlib import Path, PurePosixPath

from ddp_bench.base.suppression import suppress_in_script

PROC_SELF = Path("/proc/self")


@cache
def folders(controller: str) -> tuple[Path, ...]:
    """Our group's folder and its ancestors', since a limit on any of them binds us."""
    groups = {}  # by controller; version 2 has the empty name
    for line in read(PROC_SELF / "cgroup").splitlines():
        _, names, group = line.split(":", 2)
        groups.update(dict.fromkeys(names.split(","), PurePosixPath(group)))

    name = controller if controller in groups else ""
    if name not in groups:
        return ()
    found = []
    for line in read(PROC_SELF / "mountinfo").splitlines():
        fields = line.split()
        root = fields[3]
        mount = Path(fields[4])
        kind = fields[-3]
        options = fields[-1].split(",")
        is_ours = (kind == "cgroup" and name in options) if name else kind == "cgroup2"
        if is_ours:
            # A container's mount starts at its own group, whatever path the host knows it by.
            inside = groups[name].is_relative_to(root) and ".." not in groups[name].parts
            below = groups[name].relative_to(root) if inside else PurePosixPath()
            found += [mount / part for part in (below, *below.parents)]
    return tuple(found)


def number(*paths: Path) -> int | None:
    """The number in the first file that has one. "max" and -1, for no limit, are none."""
    texts = (read(path).strip() for path in paths)
    return next((int(text) for text in texts if text.isdigit()), None)


def read(path: Path) -> str:
    """The file's text, or the empty string if it cannot be read."""
    with suppress_in_script(OSError):
        return path.read_text(errors="replace")
    return ""
