import subprocess
import sys

import pytest

from ddp_bench.base.errors import UserError
from ddp_bench.checks.compare.checkout import check_out


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", "-C", folder, *identity, "-c", "protocol.file.allow=always", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder, files):
    write(folder, files)
    git(folder, "init", "-b", "main")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "base")


def snapshot(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    old = {f"{root}/{root}_pkg/__init__.py": "AGE = 'old'" for root in ("src", "lib", "hooked")}
    commit(folder, {**old, ".gitignore": "cache/\n", ".gitattributes": "src export-ignore\n"})
    write(folder, dict.fromkeys(old, "AGE = 'new'"))
    write(folder, {"data/a.txt": "a", "cache/b.txt": "b", "added.py": "", "../beside/c.txt": "c"})
    return folder


def test_the_commit_comes_with_untracked_data_and_leaves_no_trace(project):
    before = snapshot(project.parent)
    with check_out("main", project / "src") as checkout:
        folder = checkout.folder
        assert (folder / "src/src_pkg/__init__.py").read_text() == "AGE = 'old'"
        names = "data/a.txt", "cache/b.txt", "../beside/c.txt"
        assert [(folder / name).read_text() for name in names] == ["a", "b", "c"]
        assert not (folder / "added.py").exists()
    assert not folder.exists()
    assert snapshot(project.parent) == before


def test_a_submodule_is_at_its_recorded_commit(project, tmp_path):
    commit(tmp_path / "library", {"part.py": "old"})
    git(project, "submodule", "add", tmp_path / "library", "library")
    git(project, "commit", "-m", "submodule")
    write(project, {"library/part.py": "new"})
    with check_out("HEAD", project) as checkout:
        assert (checkout.folder / "library/part.py").read_text() == "old"


def test_a_branch_that_only_the_remote_has(project):
    git(project, "update-ref", "refs/remotes/origin/release", "HEAD")
    with check_out("release", project) as checkout:
        assert (checkout.folder / ".gitignore").exists()


@pytest.mark.parametrize("ref", ["nothing", "--all", ""])
def test_an_unknown_commit_is_refused(project, ref):
    with pytest.raises(UserError, match="has no commit"), check_out(ref, project):
        pass


def test_a_folder_outside_git_is_refused(tmp_path):
    with pytest.raises(UserError, match="needs a git repository"), check_out("main", tmp_path):
        pass


RANK = """
import importlib.machinery, pathlib, sys
from ddp_bench.checks.compare.source_tree import SourceTree

repository, folder, installed = map(pathlib.Path, sys.argv[1:])

class EditableHook:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [str(repository / "hooked")])

sys.meta_path.append(EditableHook)
sys.path += [str(installed), str(repository / "lib")]
import lib_pkg
from ddp_bench.base.location import PACKAGE_FOLDER
SourceTree(repository, folder, PACKAGE_FOLDER.parent).enter()
import hooked_pkg, lib_pkg, src_pkg
print(src_pkg.AGE, lib_pkg.AGE, hooked_pkg.AGE)
"""


def test_each_version_imports_its_own_modules_however_installed(project, tmp_path):
    write(tmp_path, {"installed/src_pkg/__init__.py": "AGE = 'installed'"})
    with check_out("main", project) as checkout:
        for folder, age in ((checkout.folder, "old"), (project, "new")):
            command = [sys.executable, "-c", RANK, project, folder, tmp_path / "installed"]
            assert subprocess.check_output(command, cwd=project, text=True).split() == [age] * 3
