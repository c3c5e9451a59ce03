import importlib
import json
import sys

import numpy as np
import pytest
import torch

from ddp_bench.loader.hooks import user_code
from ddp_bench.loader.hooks.user_code import is_same_place, is_users_file
from ddp_bench.loader.inspection.references import reachable

FROM_A_FOLDER = {"direct_url.json": json.dumps({"url": "file:///src", "dir_info": {}})}


def install(folder, package, source="", requires="", records=None):
    """Lays out a package as pip does, under another name than its distribution's."""
    (folder / package).mkdir(parents=True)
    (folder / package / "__init__.py").write_text(source)
    info = folder / f"the_{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: the-{package}\nRequires-Dist: {requires}\n")
    (info / "RECORD").write_text(f"{package}/__init__.py,,\n../bin/{package},,\n")
    for name, text in (records or {}).items():
        (info / name).write_text(text)
    return str(folder / package / "__init__.py")


@pytest.fixture(params=["site-packages", "on_pythonpath"])
def folder(request, tmp_path, monkeypatch):
    (tmp_path / request.param).mkdir()
    monkeypatch.syspath_prepend(tmp_path / request.param)
    return tmp_path / request.param


def test_a_library_is_one_wherever_it_is_installed(folder):
    assert not is_users_file(install(folder, "library"))
    assert not is_users_file(
        install(folder, "built", records={**FROM_A_FOLDER, "INSTALLER": "conda\n"})
    )


def test_a_project_is_the_users_wherever_it_is_installed(folder):
    install(folder, "library")
    assert is_users_file(install(folder, "project", records=FROM_A_FOLDER))
    assert is_users_file(str(folder / "copied_there.py"))


@pytest.mark.parametrize("script", ["program/__init__.py", "../bin/program"])
@pytest.mark.parametrize(("requires", "expected"), [("torch>=2", True), ("torchless", False)])
def test_the_installed_program_that_trains_is_the_users(
    folder, monkeypatch, script, requires, expected
):
    monkeypatch.setattr(sys, "argv", [str(folder / script)])
    assert is_users_file(install(folder, "program", requires=requires)) is expected
    assert not is_users_file(install(folder, "other", requires="torch"))


def test_a_checkout_that_has_been_built_stays_the_users(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "project.egg-info").mkdir()
    (tmp_path / "project.egg-info/top_level.txt").write_text("project\n")
    assert is_users_file(str(tmp_path / "project/data.py"))


def test_this_environments_libraries_are_not_the_users():
    pillow = importlib.import_module("PIL.Image")
    for module in (json, np, torch, pillow, pytest, user_code):
        assert not is_users_file(module.__file__), module
    assert is_users_file(__file__)


def test_the_walk_follows_the_globals_of_a_project_and_not_of_a_library(folder):
    source = "STATE = []\nclass Data:\n    def __getitem__(self, i): return STATE\n"
    install(folder, "walked_library", source)
    install(folder, "walked_project", source, records=FROM_A_FOLDER)
    for name, followed in (("walked_library", False), ("walked_project", True)):
        module = importlib.import_module(name)
        paths = [path for path, _ in reachable([("dataset", module.Data())])]
        del sys.modules[name]
        assert ("STATE" in paths) is followed


@pytest.mark.parametrize(
    ("path", "place"),
    [("/src/train.py", "train.py:1"), ("/src/augment/__init__.py", "augment/__init__.py:1")],
)
def test_a_place_is_named_so_that_it_can_be_found_and_typed(path, place):
    frame = eval(compile("sys._getframe()", path, "eval"))
    assert user_code.file_and_line(frame) == place
    for typed in (place, f"./{place}", f"{path}:1", f"{path.rpartition('/')[2]}:1"):
        assert is_same_place(typed, place)
    for typed in (f"pre{place}", f"{place}0", "other/__init__.py:1"):
        assert not is_same_place(typed, place)
