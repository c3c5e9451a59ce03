"""`audit`: does every rank get the data it should?"""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

from ddp_bench.engine import cases
from ddp_bench.errors import UserError
from ddp_bench.executors.launcher import open_launcher
from ddp_bench.regression.one_setting import settings_for
from ddp_bench.schema.audit import Audit
from ddp_bench.schema.case import Case
from ddp_bench.schema.options import Options, parse_options

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.utils.data import DataLoader

    from ddp_bench.measure.rank import Rank

_RANKS = 2  # the fewest on which a split can go wrong


def audit(
    loader: DataLoader[Any] | None = None,
    *,
    group: ProcessGroup | None = None,
    dataset: str | None = None,
    gpus: int | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    timeout: float | str | None = None,
) -> Audit | None:
    """Checks how data is split among ranks and workers, and returns the findings.

    Inside a job, pass the `loader` on every rank of `group` (default: all): each gets the same
    answer, and the loader is left untouched. Otherwise name a `dataset`, as on the command line,
    and `gpus` ranks are started; under `torchrun`, all ranks but 0 then get None.
    """
    flags = {"dataset": dataset, "gpus": gpus, "batch_size": batch_size, "num_workers": num_workers}
    options = parse_options({**flags, "timeout": timeout})
    if loader is None:
        return run_audit(options)
    if given := next((name for name, value in flags.items() if value is not None), None):
        raise UserError(f"audit(loader) checks the loader as it is in this job: drop {given}.")
    return _audit_here(loader, group, options.timeout)


def run_audit(options: Options) -> Audit | None:
    if "dataset" not in options.model_fields_set:
        raise UserError("There is nothing to audit: give --dataset file.py:factory, or a loader.")
    for name in ("dataset", "gpus", "batch_size", "num_workers"):
        if len(getattr(options, name)) > 1:
            raise UserError(f"audit takes one --{name.replace('_', '-')}: run it once for each.")
    with open_launcher() as launcher:
        if launcher is None:
            return None
        ranks = options.gpus or (launcher.size or _RANKS,)
        # It reads data and needs no GPU, so any number of ranks can be tried on any machine.
        (case,) = cases.plan(
            options.model_copy(update={"gpus": ranks, "emulate": "a100"}), launcher
        )
        job = launcher.job(case)
        cases.prepare_dataset(case.dataset)
        return job.call(lambda rank: _audit_on(rank, case, options))[0]


def _audit_on(rank: Rank, case: Case, options: Options) -> Audit | None:
    from ddp_bench.auditing.collect import Collector
    from ddp_bench.auditing.judge import judge
    from ddp_bench.data import loaders
    from ddp_bench.datasets.sources import build_loader, open_source

    loader = build_loader(open_source(case.dataset), case, rank.rank, rank.world_size)
    loader = loaders.with_settings(loader, settings_for(options, loaders.settings_of(loader)))
    # Each read gives up before the job's watcher would, so that the rest is still judged.
    evidence = rank.gather(Collector(loader, 0.9 * options.timeout, tick=rank.tick).collect())
    return None if rank.rank else judge(evidence, case.dataset)


def _audit_here(loader: DataLoader[Any], group: ProcessGroup | None, timeout_s: float) -> Audit:
    from torch.utils.data import DataLoader

    from ddp_bench.auditing.collect import MAX_READS, Collector
    from ddp_bench.auditing.judge import judge
    from ddp_bench.executors.control_group import ControlGroup

    if not isinstance(loader, DataLoader):
        raise UserError(
            f"audit takes a DataLoader, not {type(loader).__name__}: pass the job's own."
        )
    with closing(ControlGroup.join(group, timeout_s, "audit")) as peers:
        evidence = Collector(loader, timeout_s).collect()
        return judge(peers.gather(evidence, MAX_READS * timeout_s))
