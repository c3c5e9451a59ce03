"""The user's launch line, as it runs in one version of their project."""

import difflib
import os
from dataclasses import replace
from pathlib import Path

from ddp_bench.checks.compare.checkout import source_files
from ddp_bench.checks.compare.source_tree import SourceTree
from ddp_bench.loader.hooks.user_code import is_same_place
from ddp_bench.trials.ranks.command_spec import Command


def in_tree(command: Command, tree: SourceTree) -> Command:
    """The command with its folder, imports and absolute paths all leading into `tree`."""
    cwd = tree.moved(Path.cwd())
    cwd.mkdir(parents=True, exist_ok=True)
    return replace(
        command,
        words=tuple(_moved_word(word, tree) for word in command.words),
        loader=command.loader and _moved_loader(command.loader, tree),
        cwd=cwd,
        env={"PWD": str(cwd), "PYTHONDONTWRITEBYTECODE": "1"},
        start_script=tree.start_script(),
    )


def _moved_word(word: str, tree: SourceTree) -> str:
    """Moves a path in one word of the command, also in `--config=/path` or `sh -c "python
    /path"`."""
    if tree.folder == tree.repository:
        return word
    prefix, equals, path = word.rpartition("=")
    if os.path.isabs(path) and " " not in path and tree.holds(path):
        return f"{prefix}{equals}{tree.moved(path)}"
    return word.replace(f"{tree.repository}/", f"{tree.folder}/")


def _moved_loader(name: str, tree: SourceTree) -> str:
    """Translates a loader's name, such as `train.py:88#2`, from the working tree to this version.

    Edits shift the lines, so the same loader may have been built at another one.
    """
    site, mark, ordinal = name.partition("#")
    file, _, line = site.rpartition(":")
    for path in source_files(tree.repository, os.path.basename(file)):
        if not (is_same_place(file, str(path)) and tree.moved(path).is_file()):
            continue
        new, old = (p.read_text(errors="replace").splitlines() for p in (path, tree.moved(path)))
        if int(line) <= len(new) and "(" in new[int(line) - 1]:  # it could be a call
            return f"{file}:{_old_index(new, old, int(line) - 1) + 1}{mark}{ordinal}"
    return name


def _old_index(new: list[str], old: list[str], index: int) -> int:
    """Where line `index` of `new` was in `old`; for an edited line, the one most like it."""
    matcher = difflib.SequenceMatcher(None, new, old, autojunk=False)
    tag, start, _, old_start, old_end = next(op for op in matcher.get_opcodes() if index < op[2])
    if tag == "equal":
        return old_start + index - start
    return max(
        range(old_start, old_end) or range(len(old)),
        key=lambda other: difflib.SequenceMatcher(None, new[index], old[other]).ratio(),
        default=index,
    )
