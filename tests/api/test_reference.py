import inspect
import re
from pathlib import Path

import pytest

import ddp_bench

PAGE = (Path(__file__).parents[2] / "docs/reference.md").read_text()


@pytest.mark.parametrize("name", ddp_bench.__all__)
def test_the_reference_gives_each_functions_arguments(name):
    shown = re.search(rf"^`ddp_bench\.{name}\((.*)\)`", PAGE, re.M)[1]
    listed = re.findall(r"(?:^|, )\**(\w+)", shown)
    real = list(inspect.signature(getattr(ddp_bench, name)).parameters)
    assert listed == ([each for each in real if each in listed] if "..." in shown else real)


def test_the_reference_names_each_sampler():
    assert not [name for name in ddp_bench.samplers.__all__ if f"`{name}(" not in PAGE]
