"""Runs a test's dataset or loader for `loader_benchmark`, one round at a time."""

import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import cloudpickle

from ddp_bench.analysis.estimates.summary import summarize
from ddp_bench.base.errors import UserError
from ddp_bench.base.records import parsing
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.figures import LoaderInfo
from ddp_bench.base.records.options import Options, parse_options
from ddp_bench.base.records.settings import TUNABLE
from ddp_bench.base.records.trial import Observation, Trial
from ddp_bench.base.telemetry.machine import this_machine
from ddp_bench.checks.compare.one_setting import case_of, reading_of, settings_for
from ddp_bench.checks.compare.read_stored import workload_of
from ddp_bench.loader.inspection.factories import one_line
from ddp_bench.trials.engine.cases import prepare_dataset, use_cuda
from ddp_bench.trials.engine.trial_runner import TrialRunner
from ddp_bench.trials.ranks.local import LocalExecutor

_AXES = (*TUNABLE, "gpus", "batch_size")
_KEYWORDS = (
    *_AXES,
    "global_batch_size",
    "model",
    "step",
    "step_time",
    "step_cpu",
    "emulate",
    "timeout",
)
_WARM_UP_S = 0.2


class FixtureRunner:
    """Measures one test's loader each time that pytest-benchmark asks for a round."""

    def __init__(self, runner: TrialRunner, case: Case, options: Options) -> None:
        spec = runner.specs[0]
        self._runner = runner
        self._trial = Trial(
            dataset=case.dataset,
            world_size=case.world_size,
            batch_size=spec.batch_size,
            step=str(case.step),
            settings=settings_for(options, spec.own_settings),
            finished=True,
        )
        self._observations: list[Observation] = []
        runner.observe(self._trial.settings, _WARM_UP_S)

    def run(self, seconds: float) -> None:
        self._observations.append(self._runner.observe(self._trial.settings, seconds))

    def trial(self) -> Trial:
        return summarize(self._trial, self._observations)


@contextmanager
def open_fixture_runner(
    data: Any, arguments: Mapping[str, Any], test_modules: Sequence[ModuleType | None]
) -> Iterator[FixtureRunner]:
    """Launches the ranks for a test's dataset, loader or factory, and ends them afterwards."""
    options = _options(arguments)
    if isinstance(data, str | os.PathLike):
        name = prepare_dataset(os.fspath(data))
        make = None
    else:
        name = getattr(data, "__name__", type(data).__name__)
        make = _maker(data, test_modules)
    case = case_of(name, next(iter(options.gpus), 1), options)
    executor = LocalExecutor(case.world_size, cuda=use_cuda(options), timeout_s=options.timeout)
    with closing(executor):
        yield FixtureRunner(TrialRunner(executor, case, make), case, options)


def extra_info(trial: Trial) -> dict[str, Any]:
    """The figures, for pytest-benchmark's JSON."""
    workload = workload_of(trial)
    del workload["dataset"]  # the test's name says which it is, and a class may be renamed
    info = LoaderInfo(
        machine=this_machine(),
        workload=workload,
        readings=tuple(map(reading_of, trial.observations)),
        seconds=sum(observation.seconds for observation in trial.observations),
    )
    figures = trial.model_dump(mode="json", exclude={"observations", "timeline", "detail"})
    return {**figures, "ddp_bench": info.model_dump(mode="json")}


def _options(arguments: Mapping[str, Any]) -> Options:
    """Checks the fixture's keyword arguments, and turns them into a command's options."""
    for key in arguments:
        if key not in _KEYWORDS:
            raise UserError(
                f"loader_benchmark takes no {key}: give it a DataLoader built with that, "
                f"or {parsing.nearest(key, _KEYWORDS)}"
            )
    options = parse_options(arguments)
    for key in _AXES:
        if len(getattr(options, key)) > 1:
            raise UserError(f"loader_benchmark takes one {key}: use pytest.mark.parametrize.")
    return options


def _maker(data: Any, test_modules: Sequence[ModuleType | None]) -> Callable[[], Any]:
    """A function that rebuilds `data` on a rank. It includes the code of any test module that a
    rank could not import."""
    registered = cloudpickle.list_registry_pickle_by_value()
    hidden = {
        module
        for module in test_modules
        if module and module.__name__ not in registered and not _importable(module)
    }
    hidden = {module for module in hidden if sys.modules.get(module.__name__) is module}
    for module in hidden:
        cloudpickle.register_pickle_by_value(module)
    try:
        payload = cloudpickle.dumps(data)
    except Exception as error:
        raise UserError(
            f"The data cannot be sent to the ranks ({one_line(error)}): "
            "pass a function that builds it."
        ) from error
    finally:
        for module in hidden:
            cloudpickle.unregister_pickle_by_value(module)
    # A class or a plain function is a factory. Anything else is the data itself.
    readable = hasattr(data, "__getitem__") or hasattr(data, "__iter__")
    if inspect.isclass(data) or (callable(data) and not readable):
        return lambda: _unwrapped(pickle.loads(payload)())
    return lambda: _unwrapped(pickle.loads(payload))


def _unwrapped(source: Any) -> Any:
    from ddp_bench.loader.inspection.wrappers import unwrap  # on a rank, which has torch

    return unwrap(source)


def _importable(module: ModuleType) -> bool:
    """Whether its name leads to its file along sys.path, which is all that a rank inherits."""
    path = None
    spec = None
    for part in module.__name__.split("."):
        if (spec := PathFinder.find_spec(part, path)) is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return spec is not None and spec.origin == module.__file__
