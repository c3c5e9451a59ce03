import inspect

import pytest

from scripts.write_reference import MODULES, PAGE, reference, sections_of


def test_the_reference_is_what_the_docstrings_say():
    assert PAGE.read_text() == reference(), "Run python scripts/write_reference.py"


@pytest.mark.parametrize("thing", [getattr(m, name) for m in MODULES for name in m.__all__])
def test_each_argument_is_described(thing):
    lists = (each.value for each in sections_of(thing) if each.kind.value == "parameters")
    described = [each.name.lstrip("*") for each in next(lists, ())]
    assert described == list(inspect.signature(thing).parameters)
