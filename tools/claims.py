"""The paper's claims, each as a rule by which ocarl_report.py judges a section's runs."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

Run = Any  # ocarl_report.Run

HOLDS, CANNOT_TELL, FAILS = "holds", "cannot tell", "does not hold"
MIXED_TASKS = ("Hunter-Z1C0-Z0C1-v0", "Hunter-Z4C0-Z0C4-v0")
Z1C1, TEST_TASK, CRAFTER = "Hunter-Z1C1-v0", "Hunter-Z4C4-v0", "Crafter-v0"
SIMPLE_TASKS = (MIXED_TASKS[0], Z1C1, MIXED_TASKS[1])
FETCH_PUSH, GOALS = "gymnasium_robotics:FetchPush-v4", ("left", "ahead", "right", "behind")
ALONE = {"zombie": "Hunter-Z4C0-v0", "cow": "Hunter-Z0C4-v0"}  # the task that has only this creature
BASELINES = ("RRL", "SMORL", "PPO")
AS_GOOD = 0.1  # two returns are alike within this share of the way from random to scripted play
PROGRESS = 0.25  # a return shows progress beyond this share of the way from blind to scripted play
FAR_MORE = 5  # times random play's rate of contact; FOCUS's authors have 8 to 14


class Difference(NamedTuple):
    """A difference of means, and its 95% interval over seeds. What too few runs cannot give is NaN."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan


def difference(ours: Sequence[float], theirs: Sequence[float] | float) -> Difference:
    """Between two sets of seeds, by Welch's t, or from one set to a fixed line."""
    samples = [np.array(x, float) for x in (ours, theirs) if isinstance(x, Sequence)]
    if not all(map(len, samples)):
        return Difference()
    mean = float(np.mean(ours) - np.mean(theirs))
    if min(map(len, samples)) < 2:
        return Difference(mean)
    variances = [x.var(ddof=1) / len(x) for x in samples]
    if not sum(variances):
        return Difference(mean, mean, mean)
    freedom = sum(variances) ** 2 / sum(v**2 / (len(x) - 1) for v, x in zip(variances, samples, strict=True))
    half = float(stats.t.ppf(0.975, freedom) * sum(variances) ** 0.5)
    return Difference(mean, mean - half, mean + half)


class Condition(NamedTuple):
    """Part of a claim's rule: a difference that must exceed `least`."""

    what: str
    found: Difference
    least: float = 0

    def verdict(self) -> str:
        if self.found.low > self.least:
            return HOLDS
        return FAILS if self.found.high <= self.least else CANNOT_TELL


def hardest(conditions: Iterable[Condition]) -> Condition:
    """The one that decides whether all hold. Among equal verdicts, that with the smallest difference."""
    order = (FAILS, CANNOT_TELL, HOLDS)
    return min(conditions, key=lambda x: (order.index(x.verdict()), math.isnan(x.found.mean), x.found.mean))


def short(task: str) -> str:
    return task.removeprefix("Hunter-").removesuffix("-v0").replace("-Z", "/Z")


def label_without_goal(run: Run) -> str:
    return re.sub(f", goal {run.goal}", "", run.label)


def means_over_goals(runs: list[Run]) -> list[float]:
    """The mean return of each seed that has all goals."""
    returns = {(run.seed, run.goal): run.score() for run in runs}
    seeds = [[returns.get((seed, goal)) for goal in GOALS] for seed in sorted({run.seed for run in runs})]
    return [float(np.mean(np.array(x))) for x in seeds if None not in x]


class Evidence:
    """The runs of a section that follow their preset, by the names that the claims use."""

    def __init__(self, runs: list[Run], references: dict[str, float]) -> None:
        """`references` are the returns of the reference policies on Z4C4."""
        self.cells = defaultdict(list)
        for run in runs:
            if not run.departures():
                self.cells[run.name, run.task, run.question].append(run)
        random, blind, scripted = (references[name] for name in ("random", "blind", "scripted"))
        self.as_good = AS_GOOD * (scripted - random)
        self.progress = blind + PROGRESS * (scripted - blind)

    def runs(self, name: str, task: str, question: bool = False) -> list[Run]:
        """None if they fill several rows, as after a change of the preset."""
        runs = self.cells[name, task, question]
        return runs if len({run.label for run in runs}) == 1 else []

    def final(self, name: str, task: str, tested_on: str | None = None) -> list[float]:
        return [x for run in self.runs(name, task) if (x := run.score(tested_on)) is not None]

    def learning(self, name: str, task: str) -> list[float]:
        return [x for run in self.runs(name, task) if (x := run.training_mean()) is not None]

    def lead(self, name: str, other: str, task: str, tested_on: str | None = None) -> Condition:
        where = f"from {short(task)} on {short(tested_on)}" if tested_on else f"on {short(task)}"
        found = difference(self.final(name, task, tested_on), self.final(other, task, tested_on))
        return Condition(f"{name} - {other}, {where}", found)

    def crafter_lead(self, other: str) -> Condition:
        """OCARL's, in the score of the final window, which is what the paper counts."""
        ours, theirs = (
            [x for run in self.runs(name, CRAFTER) if (x := run.get("crafter", "final_window", "score")) is not None]
            for name in ("OCARL", other)
        )
        return Condition(f"OCARL - {other}, score", difference(ours, theirs))

    def contact(self, name: str) -> list[float]:
        """In percent of the explorer's steps, at the end of pre-training."""
        rates = (run.get("pretraining", "explorer", "contact_rate") for run in self.runs(name, FETCH_PUSH))
        return [100 * x for x in rates if x is not None]

    def adapted(self, method: str) -> list[float]:
        runs = [run for cell in self.cells.values() for run in cell if run.origin and not run.question]
        runs = [run for run in runs if run.args["method"] == method]
        return means_over_goals(runs) if len(set(map(label_without_goal, runs))) == 1 else []

    def without_module(self, module: str | None, tested_on: str, task: str = TEST_TASK) -> dict[int, float]:
        """Seed -> the return of OCARL, trained on `task`."""
        runs = [run for run in self.runs("OCARL", task, True) if run.args.get("disable_module") == module]
        return {run.seed: x for run in runs if (x := run.score(tested_on)) is not None}


def no_progress(evidence: Evidence, name: str, task: str) -> Condition:
    negated = [-x for x in evidence.final(name, task, TEST_TASK)]
    where = "on Z4C4" if task == TEST_TASK else f"from {short(task)} on Z4C4"
    return Condition(f"{evidence.progress:.2f} - {name}, {where}", difference(negated, -evidence.progress))


def learns_fastest(evidence: Evidence) -> Iterator[Condition]:
    for task in (*SIMPLE_TASKS, TEST_TASK):
        ours = evidence.learning("OCARL", task)
        yield hardest(
            Condition(
                f"OCARL - {name}, training curve on {short(task)}", difference(ours, evidence.learning(name, task))
            )
            for name in BASELINES
        )


def rrl_needs_many_objects(evidence: Evidence) -> Iterator[Condition]:
    for task in SIMPLE_TASKS:
        yield evidence.lead("OCARL", "RRL", task)
    yield evidence.lead("RRL", "OCARL", TEST_TASK)._replace(least=-evidence.as_good)


def smorl_needs_few_objects(evidence: Evidence) -> Iterator[Condition]:
    for task in SIMPLE_TASKS:
        yield hardest(evidence.lead("SMORL", name, task) for name in ("RRL", "PPO"))
    yield no_progress(evidence, "SMORL", TEST_TASK)


def only_ocarl_transfers(evidence: Evidence) -> Iterator[Condition]:
    for task in SIMPLE_TASKS:
        found = difference(evidence.final("OCARL", task, TEST_TASK), evidence.progress)
        yield Condition(f"OCARL - {evidence.progress:.2f}, from {short(task)} on Z4C4", found)
    for task in SIMPLE_TASKS:
        yield hardest(no_progress(evidence, name, task) for name in BASELINES)


def transfer_matches_training(evidence: Evidence) -> Iterator[Condition]:
    found = difference(evidence.final("OCARL", Z1C1, TEST_TASK), evidence.final("OCARL", TEST_TASK))
    yield Condition("OCARL from Z1C1 - OCARL from Z4C4, on Z4C4", found, -evidence.as_good)


def both_parts_matter(evidence: Evidence) -> Iterator[Condition]:
    for part in ("OCMR", "OCAP"):
        for task in MIXED_TASKS:
            yield evidence.lead("OCARL", f"OCARL without {part}", task, TEST_TASK)


def degrades_gently(evidence: Evidence) -> Iterator[Condition]:
    for p in (0.25, 0.5):
        yield evidence.lead(f"OCARL, p = {p}", "RRL", Z1C1)


def modules_carry_behaviours(evidence: Evidence) -> Iterator[Condition]:
    for module, task in ALONE.items():
        whole, part = evidence.without_module(None, task), evidence.without_module(module, task)
        falls = [whole[seed] - part[seed] for seed in whole if seed in part]  # each agent against itself
        yield Condition(f"All modules - all but the {module}'s, on {short(task)}", difference(falls, 0))


def leads_on_crafter(evidence: Evidence) -> Iterator[Condition]:
    yield from map(evidence.crafter_lead, ("RRL", "SMORL"))


def method_gains_on_crafter(evidence: Evidence) -> Iterator[Condition]:
    yield from map(evidence.crafter_lead, ("PPO", "OCARL without OCAP", "OCARL without OCMR"))


def touches_far_more(evidence: Evidence) -> Iterator[Condition]:
    ours, random = evidence.contact("FOCUS"), evidence.contact("Random exploration")
    yield Condition(f"FOCUS - {FAR_MORE} x random, contact (%)", difference(ours, [FAR_MORE * x for x in random]))
    yield Condition("FOCUS - APT, contact (%)", difference(ours, evidence.contact("APT")))


def adapts_better(evidence: Evidence) -> Iterator[Condition]:
    found = difference(evidence.adapted("focus"), evidence.adapted("random"))
    yield Condition("FOCUS - random exploration, mean return over the goals", found)


CLAIMS = {
    "OCARL learns fastest on every task (Fig. 3)": learns_fastest,
    "RRL is competitive only on Z4C4 (Fig. 3)": rrl_needs_many_objects,
    "SMORL is the best baseline on the simple tasks, and fails on Z4C4 (Fig. 3)": smorl_needs_few_objects,
    "Only OCARL transfers to Z4C4 (Fig. 5)": only_ocarl_transfers,
    "Trained on Z1C1, it does as well on Z4C4 as when trained there (Fig. 5)": transfer_matches_training,
    "Transfer from a mixed task needs OCMR, and gains from OCAP (Fig. 7)": both_parts_matter,
    "With up to half of its objects dropped, it still beats RRL (Fig. 6)": degrades_gently,
    "Each creature's module carries its behaviour (Table 2)": modules_carry_behaviours,
}
CRAFTER_CLAIMS = {
    "OCARL outscores RRL and SMORL (Table 1)": leads_on_crafter,
    "The gain needs both OCAP and OCMR (our question, not the paper's)": method_gains_on_crafter,
}
ROBOT_CLAIMS = {
    "FOCUS's explorer touches objects far more than others": touches_far_more,
    "What it learns adapts better to sparse rewards": adapts_better,
}


def judge(runs: list[Run], references: dict[str, float]) -> dict[str, list[Condition]]:
    """Each claim's conditions, for the labelled runs of one section."""
    rules = {CRAFTER: CRAFTER_CLAIMS, FETCH_PUSH: ROBOT_CLAIMS}.get(runs[0].task, CLAIMS) if runs else CLAIMS
    evidence = Evidence(runs, references)
    return {claim: list(rule(evidence)) for claim, rule in rules.items()}


def claims_table(judged: dict[str, list[Condition]]) -> Iterator[Sequence[str]]:
    """The header, then a row for each condition, in Markdown."""
    yield "Claim", "Verdict", "Difference", "Must exceed", "Found (95% interval)", "This part"
    for claim, conditions in judged.items():
        opening = claim, f"**{hardest(conditions).verdict()}**"
        for condition in conditions:
            mean, low, high = condition.found
            interval = "one seed" if math.isnan(low) else f"{low:.2f} to {high:.2f}"
            found = "no runs" if math.isnan(mean) else f"{mean:.2f} ({interval})"
            yield *opening, condition.what, f"{condition.least:.3g}", found, condition.verdict()
            opening = "", ""
