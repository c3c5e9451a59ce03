"""The answer that every report begins with: one sentence, and at most three things to do.
Nothing here is escaped."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from ddp_bench.analysis.diagnosis.findings import CORE_WAIT_WORTH_SAYING
from ddp_bench.analysis.diagnosis.predictions import WORTH_SAYING
from ddp_bench.base import units
from ddp_bench.base.records.run import Diagnosis, Recommendation, Run, WhatIf
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.synthetic import is_synthetic
from ddp_bench.base.records.trial import Trial
from ddp_bench.results.reports import recommendations, watched
from ddp_bench.results.reports.cases import CaseView, case_name, cases_of, is_emulated, rank_noun
from ddp_bench.results.reports.watched import LoaderView

_MOST_ACTIONS = 3
_NO_NEW_CODE = 1.1  # a change of settings ranks above a change of code that gains up to this more


@dataclass(frozen=True)
class Action:
    """One thing to do, as a numbered line of the answer."""

    change: str  # a sentence
    gain: str  # such as "2.1×, predicted"
    note: str = ""
    code: str | None = None
    worth: float = 0.0  # the speed-up of the whole job, by which actions are ranked
    target: Hashable = None  # what it changes, where two loaders may have that in common

    def __str__(self) -> str:
        return f"{self.change.removesuffix('.')}: {self.gain}. {self.note}".rstrip()


@dataclass(frozen=True)
class Answer:
    """The first lines of a report: the verdict, what to do, and why."""

    verdict: str
    actions: tuple[Action, ...] = ()
    why: str = ""
    is_fine: bool = False
    subject: LoaderView | CaseView | None = None


def answer_of(run: Run) -> Answer:
    """The answer for any kind of run. Of several cases or loaders, it speaks of the chief one."""
    if run.loaders:
        return _watched(run)
    cases = [case for case in cases_of(run) if case.recommendation]
    if not run.recommendations:
        failed = run.trials and run.complete and not any(t.samples_per_s for t in run.trials)
        return Answer("No trial worked." if failed else "There is no recommendation yet.")
    # Of the cases most like a real job, the one in which settings matter most.
    pick = max(
        run.recommendations,
        key=lambda p: (not is_synthetic(p.dataset), p.world_size, p.gain_over_default or 0.0),
    )
    return _measured(run, pick, next((c for c in cases if c.recommendation is pick), None))


def _measured(run: Run, pick: Recommendation, case: CaseView | None) -> Answer:
    """The answer for a sweep or a tuning, about its chief recommendation."""
    name = case_name(run, pick.dataset, pick.world_size)
    rate = pick.samples_per_s
    arguments = recommendations.advice(run, pick).arguments
    if pick.loader:
        return _recommended_by_run(pick, arguments)
    if rate is None:
        action = Action(f"Use {arguments}", "not measured")
        return Answer(f"{name}: no setting could be measured, as the warnings say.", (action,))
    diagnosis = case.diagnosis if case else None
    emulated = is_emulated(pick.step)
    ceiling = diagnosis and diagnosis.ceiling_samples_per_s
    best = (
        "PyTorch's defaults are best, at"
        if pick.settings == Settings()
        else "the best settings give"
    )
    trials = (trial for trial in (case.ranked if case else ()) if trial.settings == pick.settings)
    counted = next((trial for trial in trials if trial.tokens_per_s), None)
    verdict = f"{name}: {best} {_rate(counted) if counted else f'{units.rate(rate)} samples/s'}"
    step = "emulated step" if emulated else "step"
    keeps_up = bool(diagnosis and diagnosis.bottleneck == "step")
    if ceiling and (keeps_up or ceiling < WORTH_SAYING * rate):
        verdict = f"{verdict}, and keep up with the {step}"
        keeps_up = True
    elif ceiling:
        verdict += f"; the {step} could use {units.ratio(ceiling / rate)} as many"
    elif emulated:
        verdict += " (emulated)"
    mark = ", emulated" if emulated else ""
    actions = []
    kept = any(notice.kind == "kept" for notice in run.warnings) and len(run.recommendations) == 1
    if pick.settings != Settings() and not kept:
        over = pick.gain_over_default
        gain = f"{units.ratio(over)} PyTorch's defaults" if over else "among the fastest"
        actions.append(Action(f"Set {arguments}", f"{gain}, measured{mark}"))
    further = [
        _action(what_if, mark, "a further " if actions else "")
        for what_if in _what_ifs(diagnosis)
        if not (what_if.cause == "cpu" and is_synthetic(pick.dataset))  # that code is ours
    ]
    actions += sorted(further, key=lambda action: -action.worth)
    why = diagnosis.findings[0] if diagnosis and diagnosis.findings and not keeps_up else ""
    return Answer(f"{verdict}.", tuple(actions[:_MOST_ACTIONS]), why, keeps_up, case)


def _rate(trial: Trial) -> str:
    """A trial's rate in words: in tokens and padding if it has those, and otherwise in samples."""
    if trial.tokens_per_s is None:
        return f"{units.rate(trial.samples_per_s)} samples/s"
    return f"{units.rate(trial.tokens_per_s)} tokens/s with {units.share(trial.padding)} padding"


def _recommended_by_run(pick: Recommendation, arguments: str) -> Answer:
    """What `recommend` repeats of a watched job, of which only some settings were ever run."""
    basis = "predicted" if pick.predicted else "measured"
    rate = f"{units.rate(pick.samples_per_s)} samples/s ({basis})"
    if not (gain := pick.gain_over_start):
        return Answer(f"{pick.loader} gives {rate} with {arguments}. No faster setting is known.")
    basis = "predicted" if pick.predicted or pick.start_predicted else "measured"
    action = Action(f"Set {arguments}", f"{units.ratio(gain)} the job's own settings, {basis}")
    return Answer(f"{pick.loader} can give {rate}.", (action,))


def _watched(run: Run) -> Answer:
    """The answer for a watched job: about the loader that costs it most, or else the training
    one."""
    views = watched.loaders_of(run)
    total_s = sum(view.seconds for view in views)
    costly = [
        v for v in views if not v.keeps_up and v.lost * v.seconds > (1 - 1 / WORTH_SAYING) * total_s
    ]
    view = max(costly, key=lambda each: each.lost * each.seconds, default=views[0])
    trial = view.trial
    core_wait = view.history.step_core_wait
    ranks = units.count(trial.world_size, rank_noun(run))
    rate = f"({_rate(trial)}, {ranks})"
    waits = f"waits for data {units.share(view.lost)} of the time"
    if view.diagnosis is None:
        reason = " so far" if not run.complete else ": too few to advise on"
        batches = units.count(view.history.batches, "batch")
        return Answer(f"{view.label} {waits} {rate}, over {batches}{reason}.", subject=view)
    if view.keeps_up:
        verdict = f"{view.label} keeps up: the job {waits} {rate}."
    else:
        slowed = core_wait if core_wait >= CORE_WAIT_WORTH_SAYING else 0.0
        # From the rounded shares, so that the sentence's figures agree with each other.
        most = 1 / max(1e-3, (1 - round(view.lost, 2)) * (1 - round(slowed, 2)))
        verdict = f"{view.label} {waits} {rate}."
        if slowed:
            verdict += (
                f" The step also waits for a free core for {units.share(slowed)} of its time."
            )
        if view.lost < 0.95:
            verdict += f" The job could run up to {units.ratio(most)} as fast."
    actions = [a for each in views for a in _loader_actions(run, each, each is view, total_s)]
    # Loaders of one dataset have the same causes.
    ranked: dict[Hashable, Action] = {}
    for action in sorted(actions, key=lambda action: -action.worth):
        ranked.setdefault(action.target or action.change, action)
    is_fine = view.keeps_up and view.diagnosis.cause != "padding"
    findings = view.diagnosis.findings_with_kinds()
    said = [] if is_fine else [each.text for each in findings[:1]]
    said += [each.text for each in findings if each.kind == "token_imbalance"]
    why = " ".join(dict.fromkeys(said))
    return Answer(verdict, tuple(ranked.values())[:_MOST_ACTIONS], why, is_fine, view)


def _loader_actions(run: Run, view: LoaderView, is_subject: bool, total_s: float) -> list[Action]:
    """What to do about one loader. Each gain is the loader's, and each `worth` the whole job's."""

    def worth(gain: float) -> float:
        return 1 / (1 - view.seconds / total_s * (1 - 1 / gain))

    actions = []
    of = "" if is_subject else f" for {view.label}"
    pick = view.recommendation
    start = view.history.initial_settings
    if pick and pick.settings != start:
        said = recommendations.advice(run, pick)
        gain = pick.gain_over_start
        change = f"Set {said.change}{of}"
        basis = "predicted" if pick.predicted or pick.start_predicted else "measured"
        note = said.flags or (
            "--tune has done this." if view.history.changes and not pick.predicted else ""
        )
        least_worth = WORTH_SAYING - 0.02 if is_subject else WORTH_SAYING
        if gain and gain >= WORTH_SAYING and worth(gain) >= least_worth:
            said_gain = f"{units.ratio(gain)}, {basis}"
            actions.append(Action(change, said_gain, note, worth=worth(gain * _NO_NEW_CODE)))
        elif not gain and is_subject and view.history.changes:
            actions.append(Action(change, "gain not measured", note, None, WORTH_SAYING))
    for what_if in _what_ifs(view.diagnosis):
        if worth(what_if.gain) >= WORTH_SAYING:
            action = _action(what_if, of, "")
            actions.append(replace(action, worth=worth(action.worth)))
    return actions


def _what_ifs(diagnosis: Diagnosis | None) -> tuple[WhatIf, ...]:
    return diagnosis.what_ifs if diagnosis else ()


def _action(what_if: WhatIf, after: str, before: str) -> Action:
    """Turns a what-if into an action. `before` and `after` are words to put around its gain."""
    basis = "measured" if what_if.measured else "predicted"
    worth = 1.0 if what_if.cause == "cores" else what_if.gain  # other hardware is the last resort
    bound = "up to " if what_if.upper_bound else ""
    gain = f"{before}{bound}{units.ratio(what_if.gain)}, {basis}{after}"
    target = None
    if what_if.kind not in (None, "settings"):
        target = what_if.kind, what_if.cause, what_if.where, what_if.stage
    return Action(what_if.change, gain, code=what_if.code, worth=worth, target=target)
