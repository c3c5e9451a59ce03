"""What `autotune` returns, as a cache entry: `settings`, a one-line `summary` and the `run` as
JSON text. Nothing here needs Linux."""

import json
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

from ddp_bench.base.records.run import Notice, Recommendation, Run
from ddp_bench.base.telemetry.machine import this_machine, this_software
from ddp_bench.loader.inspection import loaders
from ddp_bench.trials.engine.request import TuningRequest

Answer = dict[str, Any]


class Report(Run):
    """A run that prints as `tune` shows it."""

    @classmethod
    def from_text(cls, text: str) -> "Report":
        return cls.model_validate(json.loads(text))

    def __str__(self) -> str:
        from ddp_bench.results.reports.text import render_brief

        return render_brief(self)


def tuning_run(**results: Any) -> Run:
    """The record of a tuning on this machine, now."""
    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    where: Any = {"machine": this_machine(), "software": this_software()}
    return Run(command="tune", created=created, complete=True, **where, **results)


def as_given(request: TuningRequest, world_size: int, notice: Notice) -> Answer:
    """An answer that keeps the user's own settings, with nothing measured. `notice` says why."""
    loader = request.loader
    found = Recommendation(
        dataset=type(loader.dataset).__name__,
        world_size=world_size,
        batch_size=loader.batch_size,
        step="none",
        settings=loaders.settings_of(loader),
        samples_per_s=None,
    )
    run = tuning_run(recommendations=(found,))
    answer = {
        "settings": dict(found.settings.model_dump()),
        "summary": str(found.settings),
        "run": json.dumps(run.model_dump()),
    }
    return with_notices(answer, [notice])


def with_notices(answer: Answer, notices: Sequence[Notice]) -> Answer:
    """Adds warnings to an answer's report, and to the line that is logged."""
    if not notices:
        return answer
    run = json.loads(answer["run"])
    run["warnings"] += [notice.model_dump() for notice in notices]
    summary = ". ".join([answer["summary"], *(notice.message.rstrip(".") for notice in notices)])
    return {**answer, "summary": summary, "run": json.dumps(run)}
