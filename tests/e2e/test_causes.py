"""What `run` says of jobs whose causes are known."""

import contextlib
import os
import re
import signal
import subprocess

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from ddp_bench.base.process.thread_timer import never_interrupts_calls
from tests.e2e.test_run import JOBS, PYTHON, RUN, environment, launch, line, stored

pytestmark = pytest.mark.slow

SCRIPT = "causes.py"
IMPATIENT = (
    "from ddp_bench.job.collector import hangs; hangs.HANG_S, hangs._HANG_FACTOR = 8, 1; "
    "from ddp_bench.commands.cli.main import main; main()"
)


def test_each_loaders_cause_and_count(tmp_path):
    command = *RUN, "--tensorboard", "logs", "--", "env", "HF_TOKEN=s3cret", PYTHON, JOBS / SCRIPT
    done = launch(tmp_path, *command)
    assert done.returncode == 0 and "stopped watching" not in done.stderr, done.stderr
    assert done.stdout == "{}\n['data/num_workers', 'data/samples_per_s', 'data/wait'] 1\n"
    run = stored(tmp_path)
    labels = {history.loader: history.label for history in run.loaders}
    found = {labels[each.loader]: each for each in run.diagnoses}
    trials = {labels[trial.loader]: trial for trial in run.trials}

    def about(mark):
        name = line(SCRIPT, mark)
        kinds = {
            notice.kind for notice in run.warnings if name in re.split("[,:] ", notice.message)
        }
        return found.get(name), trials[name], kinds - {"other_load"}

    worked, sampled = about("worked")[0], about("sampled")[0]
    assert worked.cause == "cpu" and "costly" in worked.findings[0]
    assert worked.where == line(SCRIPT, "costly") or not never_interrupts_calls()
    assert (sampled.bottleneck, sampled.where) == ("sampler", line(SCRIPT, "draws"))
    assert about("one shard")[0].cause == "idle_workers"
    assert "skipped_batches" in about("resumed")[2] and about("resumed")[1].samples_per_s <= 21
    assert "replayed_batches" in about("cycled")[2]
    assert about("buffered")[1].samples_per_s <= 21 and not about("buffered")[2]

    assert len(done.stderr.rpartition("\n\n")[2].splitlines()) <= 14
    files = [path.read_text() for path in (tmp_path / "results").rglob("*.*")]
    assert len(files) == 2 and all("HF_TOKEN=***" in text for text in files)
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    workers = events.Tensors("data/num_workers")[-1]
    assert (workers.step, make_ndarray(workers.tensor_proto)) == (60, 1)
    assert 0 < make_ndarray(events.Tensors("data/wait")[-1].tensor_proto) < 1


@pytest.mark.parametrize(("how", "mark"), [("released", "hangs"), ("held", "hangs with the GIL")])
def test_a_hang_is_told_while_it_lasts_and_counts_in_the_figures(tmp_path, how, mark):
    command = [PYTHON, "-c", IMPATIENT, "run", "--", PYTHON, JOBS / SCRIPT, how]
    options = {"cwd": tmp_path, "env": environment(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **options) as watcher:
        try:
            said = next(text for text in watcher.stderr if "has waited" in text)
            watcher.terminate()
            watcher.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(watcher.pid, signal.SIGKILL)
        rest = watcher.stderr.read()
    assert "rank 0" in said and "Worker 2 " in said and "of indices [" in said
    assert "indices [40, 41]" in said or how == "held"
    assert f'{SCRIPT}", line {line(SCRIPT, mark).partition(":")[2]}' in rest
    assert "has waited" not in rest
    run = stored(tmp_path)
    assert run.trials[0].data_wait > 0.5 and "hang" in {notice.kind for notice in run.warnings}
