"""What a move of modules would break without any import failing."""

import ast
import importlib.util
import os
import re
from pathlib import Path

import pytest

import ddp_bench
from ddp_bench.base.location import PACKAGE_FOLDER
from ddp_bench.base.process.injection import command_environment

DOTTED_NAME = re.compile(r"ddp_bench(\.[a-z_]\w*)+(\.[A-Z]\w*)?\.?")


def text_of(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def names_in_strings():
    """Each string in the package that names a module or a class of ours. A pair of strings names a
    module and a function in it, as the stack sampler's tables do."""
    for path in sorted(PACKAGE_FOLDER.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if DOTTED_NAME.fullmatch(text_of(node)):
                yield node.value.rstrip("."), None
            elif isinstance(node, ast.Tuple) and len(node.elts) == 2:
                module, function = map(text_of, node.elts)
                if DOTTED_NAME.fullmatch(module) and function.isidentifier():
                    yield module, function


@pytest.mark.parametrize(("name", "function"), sorted(set(names_in_strings()), key=str))
def test_a_name_in_a_string_exists(name, function):
    module, _, last = name.rpartition(".")
    if last[0].isupper():
        assert hasattr(importlib.import_module(module), last)
        return
    spec = importlib.util.find_spec(name)
    assert spec
    if function:
        assert f"def {function}(" in Path(spec.origin).read_text()


def test_the_package_finds_its_own_folder():
    assert Path(ddp_bench.__file__).parent == PACKAGE_FOLDER


def test_a_command_is_given_the_folder_of_our_sitecustomize(tmp_path):
    paths = command_environment("watch", tmp_path)["PYTHONPATH"].split(os.pathsep)
    assert (Path(paths[0]) / "sitecustomize.py").is_file()


def test_no_module_finds_the_package_by_counting_parents():
    counts = re.compile(r"__file__\)(\.resolve\(\))?\.parents?\b|dirname\(os\.path\.dirname")
    sources = PACKAGE_FOLDER.rglob("*.py")
    assert not [path.name for path in sources if counts.search(path.read_text())]
