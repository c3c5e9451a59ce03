"""A commit of the user's repository in a temporary folder. Their tree and .git are only read."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ddp_bench.base.errors import UserError
from ddp_bench.base.suppression import suppress

# These git settings are overridden, since each would write into .git, run the user's hooks or leave
# files out.
_SWITCHED_OFF = (
    "splitIndex=false",
    "fsmonitor=false",
    "sparseCheckout=false",
    "hooksPath=/dev/null",
)
_MOST_SIBLINGS = 1000  # the most of the repository's neighbouring files that are linked in


@dataclass(frozen=True)
class Checkout:
    """A commit whose files have been written to a temporary folder."""

    repository: Path  # the user's working tree
    folder: Path
    commit: str


@contextmanager
def check_out(ref: str, inside: Path) -> Iterator[Checkout]:
    """Writes out the commit `ref` of the repository around `inside`, with untracked data linked
    in."""
    try:
        repository = Path(_git(inside, "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    except UserError as error:
        raise UserError(
            f"--base-ref needs a git repository around {inside}, or name two pipelines. {error}"
        ) from error
    commit = _resolve(repository, ref)
    with tempfile.TemporaryDirectory(prefix="ddp-bench-base-") as temporary:
        scratch = Path(temporary).resolve()
        folder = scratch / "trees" / (repository.name or "root")
        _export(repository, commit, folder, scratch / "index")
        with suppress(OSError):  # so that a path like ../data still leads somewhere
            for sibling in islice(repository.parent.iterdir(), _MOST_SIBLINGS):
                _link(sibling, folder.parent / sibling.name, folder.parent)
        yield Checkout(repository, folder, commit)


def source_files(repository: Path, name: str) -> list[Path]:
    """The tracked files with this name, those under the current folder first."""
    tracked = (repository / path for path in _git(repository, "ls-files", "-z").split("\0"))
    found = (path for path in tracked if path.name == name and path.is_file())
    return sorted(found, key=lambda path: (not path.is_relative_to(Path.cwd()), len(path.parts)))


def _resolve(repository: Path, ref: str) -> str:
    """The full hash of the commit that `ref` names."""
    for name in (ref, f"origin/{ref}"):  # a CI job's clone has only the latter
        with suppress(UserError):
            found = _git(
                repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"
            )
            return found.strip()
    raise UserError(
        f"{repository} has no commit {ref!r}: check --base-ref, or fetch it "
        "(on GitHub Actions, give actions/checkout `fetch-depth: 0`)."
    )


def _export(repository: Path, commit: str, folder: Path, index: Path) -> None:
    """Writes a commit's files and its submodules' to `folder`, through a temporary index.

    `git worktree` would register itself in .git, and `git archive` would obey export-ignore.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _git(repository, "read-tree", commit, index=index)
    _git(repository, "checkout-index", "--all", f"--prefix={folder}/", index=index)
    entries = _git(repository, "ls-files", "-z", "--stage", index=index).split("\0")
    index.unlink()
    for entry in entries:
        if entry.startswith("160000"):  # a submodule
            fields, name = entry.split("\t", 1)
            if (repository / name / ".git").exists():
                _export(repository / name, fields.split()[1], folder / name, index)
    for name in _untracked(repository):
        _link(repository / name, folder / name, folder)


def _untracked(repository: Path) -> Iterator[str]:
    """Lists untracked data and build products. Uncommitted source belongs to the new version."""
    listing = ("ls-files", "-z", "--others", "--directory", "--exclude-standard")
    for name in filter(None, _git(repository, *listing).split("\0")):
        if not name.endswith(".py") and not any((repository / name).glob("*.py")):
            yield name
    for name in filter(None, _git(repository, *listing, "--ignored").split("\0")):
        yield name


def _link(target: Path, link: Path, within: Path) -> None:
    """Links in a file that the commit lacks. It never writes through another link."""
    if target.name == "__pycache__" or target.suffix == ".pyc":
        return
    if not link.parent.resolve().is_relative_to(within):
        return
    if not os.path.lexists(link):
        with suppress(FileExistsError, NotADirectoryError):  # the commit has a file in the way
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    """Runs git in the folder, and returns its output. A failure is a UserError."""
    env = {**os.environ, "GIT_OPTIONAL_LOCKS": "0"}
    if index:
        env["GIT_INDEX_FILE"] = str(index)
    settings = [word for setting in _SWITCHED_OFF for word in ("-c", f"core.{setting}")]
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *settings, *arguments], env=env, capture_output=True
        )
    except FileNotFoundError as error:
        raise UserError("git is not on the PATH: install it.") from error
    if done.returncode:
        message = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise UserError(f"git {arguments[0]} failed ({message}): mend that first.")
    return os.fsdecode(done.stdout)
