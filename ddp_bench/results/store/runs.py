"""Runs on disk: OUT/MACHINE/RUN/run.json and, until the run is complete, a file for each trial
under trials/. docs/reports.md describes the format."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ddp_bench.analysis.search.conclusions import conclude
from ddp_bench.base.errors import UserError
from ddp_bench.base.files import write_whole
from ddp_bench.base.records.run import FORMAT, Run
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.suppression import suppress

_RUN = "run.json"
_TRIALS = "trials"


class RunFolder:
    """A run's folder, locked so that only one process writes to it."""

    def __init__(self, path: Path) -> None:
        import fcntl  # not on Windows, where stored runs can still be read

        self.path = path
        self._lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise UserError(f"Another sweep is writing {path}: wait for it to end.") from None
        except OSError:
            pass  # some network file systems have no locks

    @classmethod
    def create(cls, out: str | Path, run: Run) -> "RunFolder":
        """Makes a new folder for the run under `out`, and stores the run as it is so far."""
        stamp = re.sub(r"\D", "", run.created)
        # Thousands of jobs may begin in the same second, and store their runs in the same folder.
        name = f"{stamp[:8]}-{stamp[8:14]}-{run.command}-{uuid.uuid4().hex[:12]}"
        path = Path(out).expanduser() / run.machine.id / name
        try:
            path.mkdir(parents=True)
            write_whole(path / _RUN, _text(run))
        except OSError as error:
            raise UserError(
                f"Cannot store results in {out}: {error.strerror}. Name another folder with --out."
            ) from error
        return cls(path)

    def save_trial(self, index: int, trial: Trial) -> None:
        with self._explained():
            (self.path / _TRIALS).mkdir(exist_ok=True)
            write_whole(self.path / _TRIALS / f"{index:05}.json", _text(trial))

    def save(self, run: Run) -> None:
        """Writes the whole run, which makes the files of its single trials needless."""
        with self._explained():
            write_whole(self.path / _RUN, _text(run))
        shutil.rmtree(self.path / _TRIALS, ignore_errors=True)

    def save_page(self, render: Callable[[list[Run]], str]) -> None:
        """Writes report.html from the run as it is stored, so with its secrets masked."""
        html = render([read_run(self.path).model_copy(update={"run_dir": None})])
        with self._explained():
            write_whole(self.path / "report.html", html)

    def mark_running(self, job: str, trial: Trial) -> None:
        """Notes the trial to blame, should `torchrun` have to restart the job."""
        with self._explained():
            write_whole(self.path / f"running-{job}.json", _text(trial))

    def clear_running(self) -> None:
        for mark in self.path.glob("running-*.json"):
            mark.unlink(missing_ok=True)

    @staticmethod
    def interrupted(
        out: str | Path, resume: str | Path | None, job: str
    ) -> tuple[Path, Trial] | None:
        """The run that this job was writing before its restart, and the trial that ended it."""
        for folder in [Path(resume)] if resume else runs_in(Path(out).expanduser()):
            if (mark := folder / f"running-{job}.json").exists():
                reason = "A rank died during this trial, and torchrun restarted the job."
                died = {"status": "failed", "reason": reason, "finished": True}
                return folder, Trial.model_validate(_parse(mark) | died)
        return None

    def discard(self) -> None:
        """Removes a run that bad input stopped before its first trial."""
        self.clear_running()
        (self.path / _RUN).unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def close(self) -> None:
        os.close(self._lock)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns a failed write into a UserError with the remedy."""
        try:
            yield
        except OSError as error:
            is_sweep = "-sweep-" in self.path.name
            resume = f", then go on with --resume {self.path}" if is_sweep else ""
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. What was stored so far is safe: "
                f"make room{resume}."
            ) from error


def load_run(path: str | Path) -> Run:
    """Like `read_run`, and adds the recommendations that an interrupted run lacks."""
    run = read_run(path)
    return run if run.complete or run.command == "run" else conclude(run)


def read_run(path: str | Path) -> Run:
    """Reads a run from its folder, its run.json, or a document that --json printed."""
    path = Path(path).expanduser()
    file = path / _RUN if path.is_dir() else path
    if not file.exists():
        inside = runs_in(path) if path.is_dir() else []
        hint = (
            f"name one, such as {inside[-1]}"
            if inside
            else "give a folder like results/MACHINE/RUN"
        )
        raise UserError(f"{path} is not a stored run: {hint}.")
    # Trials first: a writer removes their files only after run.json holds them.
    loose = _loose_trials(file.parent / _TRIALS) if file.name == _RUN else {}
    document = _parse(file)
    _check_format(document, file)
    with _damage_named(file):
        run = Run.model_validate(document)
    trials = dict(enumerate(run.trials))
    for index, (source, text) in loose.items():
        with _damage_named(source):
            trials[index] = Trial.model_validate(json.loads(text))
    folder = str(file.parent) if file.name == _RUN else run.run_dir
    ordered = tuple(trials[index] for index in sorted(trials))
    return run.model_copy(update={"trials": ordered, "run_dir": folder})


def _check_format(document: Any, file: Path) -> None:
    """Raises a UserError unless the document is a run in a format that we can read."""
    version = document.get("format") if isinstance(document, dict) else None
    if version is None:
        raise UserError(
            f"{file} is not a ddp_bench run, as it names no format: give a run's folder."
        )
    if str(version) in ("1", "1.0"):  # another program may have saved it as text, or as a float
        document["format"] = 1
    elif type(version) is not int or version < 1:
        raise UserError(f"{file} is damaged (its format is {version!r}, not a number): restore it.")
    elif version > FORMAT:
        raise UserError(
            f"{file} has format {version}, and this ddp_bench reads up to {FORMAT}: upgrade it."
        )


def runs_in(folder: Path) -> list[Path]:
    """The runs in a results folder or a machine's folder, oldest first."""
    files = [*folder.glob(f"*/{_RUN}"), *folder.glob(f"*/*/{_RUN}")]
    return sorted((file.parent for file in files), key=lambda run: run.name)


def _loose_trials(folder: Path) -> dict[int, tuple[Path, bytes]]:
    """The files of the trials that run.json may not hold yet, with their bytes, by position."""
    found = {}
    for file in folder.glob("[0-9]" * 5 + ".json"):
        with suppress(FileNotFoundError):
            found[int(file.stem)] = file, file.read_bytes()
    return found


def _parse(file: Path) -> Any:
    with _damage_named(file):
        return json.loads(file.read_bytes())


@contextlib.contextmanager
def _damage_named(file: Path) -> Iterator[None]:
    """Turns any error in reading the file into a UserError that names it."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UserError(f"{file} is damaged ({where}: {first['msg']}): restore it.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({error}): restore it.") from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check the path.") from error


def _text(record: BaseModel) -> str:
    # Python's writer, since pydantic's refuses the surrogates of a file name that is not UTF-8.
    return json.dumps(record.model_dump(exclude={"run_dir"}), separators=(",", ":")) + "\n"
