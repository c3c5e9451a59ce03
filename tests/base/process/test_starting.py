import subprocess
import sys

import pytest

SCRIPT = """
from ddp_bench.base.process.starting import script_survives_import
def train():
    print(script_survives_import())
"""


@pytest.mark.parametrize(
    ("ending", "survives"),
    [
        ("train()", False),
        ("if __name__ == '__main__':\n    pass\ntrain()", False),
        ("if __name__ != '__main__':\n    pass\nelse:\n    train()", False),
        ('if __name__ == "__main__":\n    for _ in [0]:\n        train()', True),
    ],
)
def test_only_a_guard_around_the_calling_code_counts(ending, survives, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT + ending)
    assert subprocess.check_output([sys.executable, script], text=True) == f"{survives}\n"
