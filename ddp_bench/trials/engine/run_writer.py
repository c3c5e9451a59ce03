"""Stores a command's run while it is being measured."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ddp_bench.analysis.search.conclusions import conclude
from ddp_bench.analysis.search.pick import choose
from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.records.case import Case, Variant
from ddp_bench.base.records.options import Options
from ddp_bench.base.records.pipelines import PipelineChange
from ddp_bench.base.records.progress import Listener, Progress
from ddp_bench.base.records.run import Diagnosis, Notice, Run
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.machine import this_machine, this_software
from ddp_bench.results.store.runs import RunFolder, read_run
from ddp_bench.trials.engine import cases, findings, pipelines, what_ifs
from ddp_bench.trials.engine.evaluator import Evaluator
from ddp_bench.trials.engine.trial_runner import TrialRunner
from ddp_bench.trials.engine.trials import TrialSet
from ddp_bench.trials.ranks.failures import OutOfTime
from ddp_bench.trials.ranks.launcher import Launcher

_NAMED_IMAGES = 10  # a warning names no more bad images than this
# Checkpoints that take longer than the first are spaced so as to take the second share of the time.
_QUICK_WRITE_S = 0.05
_CHECKPOINT_SHARE = 0.02
_COLD = Notice(
    kind="cold",
    message="The dataset's files are dropped from the page cache before each observation, so "
    "other jobs that read them slow down too.",
)


class RunWriter:
    """Keeps a run, and its folder, up to date while a sweep or a tune measures it.

    `change` alters the run in memory, `save_trial` also writes one trial to disk, and `store`
    writes the whole run.
    """

    def __init__(
        self, run: Run, folder: RunFolder, options: Options, launcher: Launcher, listener: Listener
    ) -> None:
        self.run = run
        self.options = options
        self.launcher = launcher
        self._folder = folder
        self._listener = listener
        self.began = time.monotonic()
        self.deadline = self.began + options.budget if options.budget else None
        self.case_deadline = self.deadline  # so that what-ifs leave later cases their time
        self._earlier_s = run.seconds or 0.0
        self._prepared: set[str] = set()
        self._next_checkpoint = 0.0
        # Where each trial is in `run.trials`, by case and settings.
        self._places: dict[tuple[str, int, Variant], dict[Settings, int]] = {}
        for place, trial in enumerate(run.trials):
            self._place(trial, place)

    def tell(self, doing: str, seconds_left: float | None = None, notable: bool = False) -> None:
        """Passes a line of progress to the listener."""
        self._listener(Progress(doing=doing, seconds_left=seconds_left, notable=notable))

    def trials_of(self, case: Case) -> list[Trial]:
        places = self._places.get((case.dataset, case.world_size, case.variant), {})
        return [self.run.trials[place] for place in places.values()]

    def first_pick(self, case: Case, same_pipeline: bool = False) -> Trial | None:
        """The pick of the first variant that worked, for the case's dataset and GPU count."""
        picks = (
            choose([self.run.trials[place] for place in places.values()])
            for (dataset, world_size, variant), places in self._places.items()
            if (dataset, world_size) == (case.dataset, case.world_size)
            and (variant.pipeline == case.variant.pipeline or not same_pipeline)
        )
        return next(filter(None, picks), None)

    def trial_set(self, case: Case) -> TrialSet:
        """The case's trials, which are stored with the run as they change."""
        return TrialSet(case, self.trials_of(case), self.save_trial, self._running)

    def open_case(self, trials: TrialSet, max_memory: int | None = None) -> Evaluator | None:
        """Has the ranks build the case's loader. None if they could not; `trials` says why."""
        if self.deadline and time.monotonic() > self.deadline:
            raise OutOfTime()
        executor = self.launcher.job(trials.case)
        for name in self.options.dataset:  # while the ranks import torch, and nothing is timed
            if name not in self._prepared:
                self._prepared.add(cases.prepare_dataset(name, self._listener))
        connect = partial(
            TrialRunner, executor, trials.case, deadline=self.deadline, max_memory=max_memory
        )
        return Evaluator.open(trials, connect)

    def save_trial(self, trial: Trial) -> None:
        """Adds or replaces one trial, in the run and on disk."""
        place = self._place(trial, len(self.run.trials))
        self.change(trials=(*self.run.trials[:place], trial, *self.run.trials[place + 1 :]))
        self._folder.save_trial(place, trial)
        if trial.status != "ok" and trial.finished:
            self.tell(f"{trial.settings}: {trial.status}: {trial.reason}", notable=True)

    def change(self, **fields: Any) -> None:
        """Sets fields of the run, in memory."""
        self.run = self.run.model_copy(update=fields)

    def warn(self, notices: Iterable[Notice]) -> None:
        """Adds warnings. One about the machine is given once, and not for each case."""
        for notice in notices:
            once = notice.kind in ("other_load", "affinity", "thread_pools")
            if not any(n == notice or (once and n.kind == notice.kind) for n in self.run.warnings):
                self.change(warnings=(*self.run.warnings, notice))

    def close_case(self, evaluator: Evaluator, pick: Trial | None, diagnosed: bool = True) -> None:
        """Adds the warnings and the diagnosis, for which it needs the case's ranks a last time."""
        runner = evaluator.runner
        case = evaluator.runner.case
        if pick and runner.measurements:
            self._check_replicas(runner)
            self.warn(findings.notices(evaluator, pick))
            self._name_slowest_node(runner)
            if diagnosed:
                self._conclude_case(evaluator, pick)
        self.warn(_bad_images(case.dataset))

    def store(self, force: bool = False, **fields: Any) -> None:
        """Sets the `fields`, and writes the whole run.

        With no fields and no `force` it is only a checkpoint, which is skipped if the last was
        recent: each trial is already on disk, and a large run is slow to write.
        """
        began = time.monotonic()
        if force or fields or began >= self._next_checkpoint:
            self.change(seconds=self._earlier_s + began - self.began, **fields)
            self.run = conclude(self.run)
            self._folder.save(self.run)
            if (took_s := time.monotonic() - began) > _QUICK_WRITE_S:
                self._next_checkpoint = began + took_s / _CHECKPOINT_SHARE

    def write_page(self) -> None:
        from ddp_bench.results.reports.html import render_html  # matplotlib takes a second to load

        self.tell("writing the report")
        self._folder.save_page(render_html)

    def _place(self, trial: Trial, if_new: int) -> int:
        """The trial's position in `run.trials`, which is `if_new` for one that is not there yet."""
        places = self._places.setdefault((trial.dataset, trial.world_size, trial.variant), {})
        return places.setdefault(trial.settings, if_new)

    def _conclude_case(self, evaluator: Evaluator, pick: Trial) -> None:
        """Diagnoses a case. Of several pipelines only the first is diagnosed."""
        pipeline = pick.variant.pipeline
        first = self.first_pick(evaluator.runner.case) or pick
        if pipeline:
            results = {(r.dataset, r.world_size, r.pipeline): r for r in self.run.pipelines}
            result = pipelines.result_of(pipeline, evaluator, pick)
            results[pick.dataset, pick.world_size, pipeline] = result
            self.change(pipelines=tuple(results.values()))
        if first.variant.pipeline == pipeline:
            self._diagnose(evaluator, pick)
        elif pipeline and first.variant.pipeline == "pillow":
            # Each of our other pipelines is a change to the usual one, so it is a what-if of that.
            self._add_what_if(PipelineChange(pipeline=pipeline), first, pick)

    def _diagnose(self, evaluator: Evaluator, pick: Trial) -> None:
        """Stores the diagnosis, and then tries cheaper pipelines unless the user listed some."""
        diagnosis = findings.diagnosis(evaluator, pick)
        self._set_diagnosis(diagnosis)  # first, in case a try is interrupted
        if not pick.variant.pipeline or len(self.options.pipeline) == 1:
            self._set_diagnosis(
                what_ifs.try_changes(
                    diagnosis, evaluator.runner, pick, self._open_what_if, self._case_time_left
                )
            )

    def _add_what_if(self, change: PipelineChange, first: Trial, pick: Trial) -> None:
        """Adds a later pipeline's measured gain to the diagnosis of the first."""
        for diagnosis in self.run.diagnoses:
            if (diagnosis.dataset, diagnosis.world_size) == (pick.dataset, pick.world_size):
                gain = what_ifs.gain_of_trials(first, pick)
                self._set_diagnosis(what_ifs.with_result(diagnosis, change, first, pick, gain))

    def _set_diagnosis(self, diagnosis: Diagnosis) -> None:
        """Adds or replaces the diagnosis of one dataset and number of ranks."""
        by_case = {(each.dataset, each.world_size): each for each in self.run.diagnoses}
        by_case[diagnosis.dataset, diagnosis.world_size] = diagnosis
        self.change(diagnoses=tuple(by_case.values()))

    def _open_what_if(self, trials: TrialSet) -> Evaluator | None:
        self.tell(f"{trials.case.dataset}: trying the {trials.case.variant.pipeline} pipeline")
        return self.open_case(trials)

    def _case_time_left(self) -> float:
        return math.inf if self.case_deadline is None else self.case_deadline - time.monotonic()

    def _running(self, trial: Trial) -> None:
        """Notes the trial that is starting, so that a job which is restarted knows what killed
        it."""
        if self.launcher.restart_key:
            self._folder.mark_running(self.launcher.restart_key, trial)

    def _check_replicas(self, runner: TrialRunner) -> None:
        """Notes whether all ranks' models are still equal, as DDP should have kept them."""
        case = runner.case
        with suppress(JobFailure):
            sums = set(runner.call(lambda rank: rank.checksum(case)))
            if None not in sums:
                self.change(replicas_agree=len(sums) == 1 and self.run.replicas_agree is not False)

    def _name_slowest_node(self, runner: TrialRunner) -> None:
        """Notes the node whose ranks take longest to make a batch."""
        nodes = [spec.place.node for spec in runner.specs]
        if len(set(nodes)) > 1 and (profile := runner.profile()):
            slower = profile.slower_cpu_s + profile.slower_wait_s
            self.change(slowest_node=nodes[int(slower.argmax())])


@contextmanager
def recording(
    command: Literal["sweep", "tune"],
    options: Options,
    launcher: Launcher,
    out: str | Path,
    resume: str | Path | None,
    listener: Listener | None,
) -> Iterator[RunWriter]:
    """Opens a new run, or the one to `resume`, and yields its writer.

    A job that its launcher has restarted resumes by itself, and records the trial that it `died`
    in. On an interrupt it stores what there is, and passes on the run's folder in the exception.
    """
    died = None
    if launcher.restart_key and (found := RunFolder.interrupted(out, resume, launcher.restart_key)):
        resume, died = found
    if resume is None:
        run = Run(
            command=command,
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            options=options.model_dump(mode="json"),
            machine=this_machine(),
            nodes=launcher.nodes,
            software=this_software(),
        )
        folder = RunFolder.create(out, run)
    else:
        # `resume` may name the run's file or its folder.
        folder = RunFolder(Path(read_run(resume).run_dir or resume))
        run = read_run(folder.path)
    run = run.model_copy(update={"run_dir": str(folder.path)})
    writer = RunWriter(run, folder, options, launcher, listener or (lambda progress: None))
    with closing(folder):
        try:
            if options.page_cache == "cold":
                writer.tell(_COLD.message, notable=True)
                writer.warn([_COLD])
            if died:
                writer.save_trial(died)
            yield writer
            folder.clear_running()
        except KeyboardInterrupt:
            with suppress(UserError):
                writer.store(force=True)
            raise KeyboardInterrupt(str(folder.path)) from None
        except UserError:
            if not writer.run.trials:
                folder.discard()
            raise


def _bad_images(dataset: str) -> Iterator[Notice]:
    """Warns of the files in an image folder that could not be loaded."""
    if (root := Path(dataset).expanduser()).is_dir():
        from ddp_bench.trials.datasets.bad_images import bad_images

        if bad := bad_images(root):
            names = "; ".join(f"{path} ({reason})" for path, reason in bad[:_NAMED_IMAGES])
            more = f"; and {len(bad) - _NAMED_IMAGES} more" if len(bad) > _NAMED_IMAGES else ""
            yield Notice(
                kind="bad_images",
                message=f"{len(bad)} of the images read in {dataset} could not be used: "
                f"{names}{more}. Mend or remove them.",
            )
