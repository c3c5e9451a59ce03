"""Which loader is taken over. Each script really runs, in a fork with the hook installed."""

import runpy
import sys
import textwrap

import pytest

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.checks.compare.base_command import _old_index
from ddp_bench.trials.ranks import command_rank, takeover
from ddp_bench.trials.ranks.command_spec import Command, CommandFolder

HEADER = "import torch; from torch.utils.data import DataLoader; data = range(8)"


class Stopped(BaseException):
    pass


def outcome(folder, script, loader=None):
    """The name of the loader that is taken over, or the error. The script's first line is 2."""
    path = folder / "job.py"
    path.write_text(HEADER + textwrap.dedent(script))
    CommandFolder(folder).save_command(Command(("python",), loader))

    def stop(answer):
        raise Stopped(answer)

    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DDP_BENCH_FOLDER", str(folder))
            patch.setattr(command_rank, "hand_over", lambda _, taken, name, *more: stop(name))
            patch.setattr(command_rank, "refuse", lambda _, message: stop(message))
            patch.setattr(sys, "dont_write_bytecode", True)
            takeover.start()
            try:
                runpy.run_path(str(path))
            except Stopped as stopped:
                return stopped.args[0]
        return "it trained"

    return run_isolated(run, 60)


CLEAR = {
    "a peek by next": """
        other = DataLoader(data, shuffle=True)
        next(iter(other))
        train_loader = DataLoader(data, shuffle=True)  # this
        for batch in train_loader: pass
    """,
    "a peek by break": """
        for batch in DataLoader(data):
            break
        loader = DataLoader(data)  # this
        for batch in loader: assert batch is None
    """,
    "validation without gradients": """
        a = DataLoader(data)
        b = DataLoader(data)  # this
        with torch.no_grad():
            for batch in a: pass
        for batch in b: pass
    """,
    "validation by name": """
        def make(): return DataLoader(data)  # this#2
        def evaluate(loader):
            for batch in loader: pass
        first = make()
        second = make()
        evaluate(first)
        for batch in second: pass
    """,
    "the only one that shuffles": """
        a = DataLoader(data, shuffle=True)  # this
        b = DataLoader(data)
        batches, later = iter(b), iter(a)
        while True: next(later)
    """,
}
UNCLEAR = """
    a = DataLoader(data)
    for batch in a: pass
    b = DataLoader(data, shuffle=True)
    for batch in b: pass
"""


@pytest.mark.parametrize("name", CLEAR)
def test_the_training_loader_is_found(name, tmp_path):
    lines = CLEAR[name].splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "# this" in text)
    assert (
        outcome(tmp_path, CLEAR[name]) == f"job.py:{line}{lines[line - 1].partition('# this')[2]}"
    )


def test_an_unclear_script_has_its_loaders_listed(tmp_path):
    assert outcome(tmp_path, UNCLEAR).endswith("--loader: job.py:2; not yet built: job.py:4.")


@pytest.mark.parametrize("loader", ["job.py:2", "job.py:4"])
def test_the_flag_decides(loader, tmp_path):
    assert outcome(tmp_path, UNCLEAR, f"src/{loader}") == loader


def test_the_flag_takes_the_line_that_calls_a_helper(tmp_path):
    assert outcome(tmp_path, CLEAR["validation by name"], "job.py:6") == "job.py:2#2"


def test_a_wrong_flag_does_not_let_it_train(tmp_path):
    assert "no loader at job.py:40" in outcome(tmp_path, UNCLEAR, "job.py:40")


def test_training_that_looks_like_validation_is_stopped_before_it_changes_a_weight(tmp_path):
    script = """
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        val_loader = DataLoader(data)
        for batch in val_loader:
            weight.grad = torch.ones(1)
            optimizer.step()
    """
    assert outcome(tmp_path, script) == "job.py:4"


def test_the_flags_line_is_followed_back_to_the_base():
    old = ["import x", "val = DataLoader(v)", "train = DataLoader(t, num_workers=2)"]
    new = ["import x", "import y", "", old[1], "train = DataLoader(t, num_workers=0)"]
    assert [_old_index(new, old, index) for index in (3, 4)] == [1, 2]
