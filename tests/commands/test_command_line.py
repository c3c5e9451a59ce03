import logging
import os
import subprocess
import sys

import pytest

from ddp_bench.commands.cli.app import invoke
from ddp_bench.commands.cli.main import run

STORED = "tests/results/store/format-1"


@pytest.mark.parametrize(
    "arguments", [["--verbose", "report", STORED], ["report", STORED, "--verbose"]]
)
def test_verbose_goes_before_or_after_the_command(arguments, capsys, monkeypatch):
    logger = logging.getLogger("ddp_bench")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(logger, "propagate", True)
    level, handlers = logger.level, list(logger.handlers)
    try:
        assert run(arguments) == 0
        logging.getLogger("ddp_bench.trials.engine").debug("a detail")
    finally:
        logger.setLevel(level)
        logger.handlers = handlers
    assert "ddp_bench.trials.engine: a detail" in capsys.readouterr().err


def test_on_windows_the_commands_say_what_they_need():
    script = f"""
import sys
sys.modules.update(fcntl=None, resource=None)
from ddp_bench.commands.cli.main import run
shown = run(["report", "{STORED}"])
sys.platform = "win32"
print(shown, [run([name]) for name in ("sweep", "tune", "run", "recommend", "compare", "audit")])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.endswith("0 [2, 2, 2, 2, 2, 2]\n"), done.stderr
    assert done.stderr.count("needs Linux") == 6


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Give the command"),
        (["--", "no-such-program"], "Cannot start no-such-program"),
        (["--steps", "0", "true"], "--steps"),
        (["--out", "README.md/x", "true"], "Name another with --out"),
    ],
)
def test_run_refuses_bad_input_before_it_starts_anything(arguments, said, capsys):
    assert run(["run", *arguments]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", ["", "--tune", "--steps 5 --out there --tune", "--out -- --tune", "--steps=5"]
)
def test_run_reads_its_flags_alike_with_typer_and_without(flags, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "ddp_bench.commands.api.run.watch_command",
        lambda *line, **how: calls.append((line, how)) or 0,
    )
    line = ["run", *flags.split(), "--", "python", "train.py", "--tune", "--", "x"]
    assert run(line) == invoke("ddp-bench", line) == 0
    assert calls[0] == calls[1]


def test_run_starts_its_command_without_importing_typer():
    script = "import sys, ddp_bench.commands.cli.main as m\n"
    script += "m.run(['run','--','true'])\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (
        "ddp_bench.commands.api.run" in done.stdout.split() and "typer" not in done.stdout.split()
    )
