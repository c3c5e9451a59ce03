import inspect
from pathlib import Path

import pytest

import ddp_bench

PAGE = (Path(__file__).parents[3] / "docs/reference.md").read_text()


@pytest.mark.parametrize("module", [ddp_bench, ddp_bench.samplers, ddp_bench.integrations])
def test_the_reference_gives_each_signature_as_it_is(module):
    for name in module.__all__:
        real = inspect.signature(getattr(module, name))
        plain = [each.replace(annotation=each.empty) for each in real.parameters.values()]
        assert f"{name}{inspect.Signature(plain)}`" in PAGE
