"""Tables and figures from the result.json files of finished runs.

    python ocarl_report.py runs --out runs/report
    python ocarl_report.py runs --against ent-coef

Runs are averaged only if they differ in nothing but the seed. Each game, preset and number of steps gets a section,
with those of the paper's tables and figures for which it has runs.
"""

import csv
import functools
import importlib
import json
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from scipy import stats

import hunter_env

# An installed wheel has tools/ under another name.
claims = importlib.import_module(f"{'ocarl_' if Path(__file__).with_name('ocarl_tools').exists() else ''}tools.claims")

FORMAT = 1  # the newest result.json that this script reads
METHODS = {"focus_dreamer": "FOCUS", "ocarl_ppo": "OCARL", "rrl_ppo": "RRL", "smorl_ppo": "SMORL", "cnn_ppo": "PPO"}
METHODS |= {"focus_continuous": "FOCUS", "random_play": "Random"}
WORLD_METHODS = {"focus": "FOCUS", "dreamer": "Dreamer", "random": "FOCUS exploring at random"}
ROBOT_METHODS = {"focus": "FOCUS", "apt": "APT", "random": "Random exploration", "scratch": "From scratch"}
COLOURS = {"OCARL": "#d55e00", "RRL": "#0072b2", "SMORL": "#009e73", "PPO": "#000000", "Random": "#999999"}
COLOURS |= {"OCARL without OCAP": "#cc79a7", "OCARL without OCMR": "#56b4e9"}
SPARE_COLOURS: tuple[str, ...] = ("#6a3d9a", "#e69f00", "#17becf", "#e7298a", "#66a61e", "#8c510a")
SPARE_COLOURS += tuple(to_hex(colour) for colour in matplotlib.colormaps["tab20b"](range(20)))
TEST_TASK, CRAFTER = "Hunter-Z4C4-v0", "Crafter-v0"
# A result's `defaults` name its settings. In one that has no `game_code` yet, they are all flags but these.
OLD_FREE = "device env_workers run_dir preset_values track wandb_project_name wandb_entity save_every".split()
OLD_FREE += "eval_every eval_env_ids eval_episodes eval_only capture_video trust_detector disable_module".split()
APART = ("env_id", "seed", "init_from", "pretrained")  # settings that make a column, a repeat or an origin
NAMED = (
    "ocap",
    "ocmr",
    "drop_prob",
    "method",
    "masks",
    "goal",
    "exp_name",
    "greedy",
)  # settings that a name spells out
IN_HEADING = ("preset", "total_timesteps")
PHASES = ("pretrain_share", "warmup_share")  # which a fine-tuning has not
EXPLORING = ("explore", "reward_gradient", "mask_particles", "explorer_gamma", "explorer_lambda")  # an explorer's
NO_EXPLORER = ("random", "scratch", "dreamer")  # methods on which those have no effect
IQM_SEEDS = 10  # with fewer seeds a task, the bootstrap's 95% interval is too narrow


@dataclass
class Args:
    """Write Markdown tables and figures from every result.json under some folders."""

    folders: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs"),)  # where to look for runs, at any depth
    out: Path = Path("runs/report")  # the folder for report.md, its figures, runs.csv and curves.csv
    against: str | None = None  # also plot the final return against this numeric flag, such as ent-coef
    trust_code: bool = False  # average runs although their scripts or games differ in their code


# --------------------------------------------------------------------------------------------------------- Reading runs


@dataclass
class Run:
    """One result.json. Within a section, two runs share a label only if they share their settings."""

    path: Path
    result: dict[str, Any]
    trust_code: bool = False

    def __post_init__(self) -> None:
        self.args, self.question = self.result["args"], bool(self.result["args"].get("eval_only"))
        self.script = {"crafter_random": "random_play"}.get(self.result["script"], self.result["script"])
        self.task, self.seed = hunter_env.canonical_id(self.args["env_id"]), self.args["seed"]
        for key in ("eval", "eval_curves"):
            self.result[key] = {hunter_env.canonical_id(task): x for task, x in self.result.get(key, {}).items()}
        self.steps = self.result["steps"]
        self.budget = self.args.get("total_timesteps", self.steps)
        if 0 <= self.budget - self.steps < self.args.get("num_envs", 1) * self.args.get("num_steps", 1):
            self.steps = self.budget  # methods round the same budget down differently

        self.origin = self.get("started_from")  # of a fine-tuned run
        if not self.origin and isinstance(source := self.args.get("pretrained"), str):  # FOCUS once kept only its path
            self.origin = {"env_id": source, "steps": "some", "settings": source}
        self.edition = "v1" if self.trust_code else hunter_env.version(self.get("game_code"))
        self.settings = self.read_settings()
        self.ablated = not (self.args.get("ocap", True) and self.args.get("ocmr", True))
        self.dropped = self.settings.get("drop_prob", 0)
        self.goal = self.args.get("goal", claims.GOALS[0])  # the robot's
        self.name = self.label = self.read_name()
        self.off_preset: list[str] = []

    def read_settings(self) -> dict[str, Any]:
        """All that must be equal for two runs to be averaged."""
        names = self.result["defaults"] if "game_code" in self.result else self.args.keys() - OLD_FREE
        flags = self.args | (self.get("trained_with") or {})
        settings = {name: x for name, x in flags.items() if name in names and name not in self.left_out()}
        return settings | {
            "greedy": bool(self.args.get("greedy")),
            "masks": self.get("masks"),
            "detector_id": self.get("detector_id"),
            "origin": self.origin and f"{self.origin['steps']} steps of {self.origin['settings']}",
            "code": "v1" if self.trust_code else hunter_env.version(self.get("code")),
        }

    def left_out(self) -> tuple[str, ...]:
        return APART + EXPLORING if self.args.get("method") in NO_EXPLORER else APART

    def get(self, *keys: str) -> Any:
        """What lies under these keys of the result, or None."""
        found: Any = self.result
        for key in keys:
            found = (found or {}).get(key)
        return found

    def score(self, task: str | None = None) -> float | None:
        return self.get("eval", task or self.task, "return_mean")

    def curve(self, tested_on: str | None = None) -> dict[int, float]:
        """Step -> return, in training or in the evaluations on a task."""
        return dict((self.get("eval_curves", tested_on) if tested_on else self.get("curve")) or ())

    def training_mean(self) -> float | None:
        return float(np.mean(list(self.curve().values()))) if self.curve() else None

    def preset(self) -> dict[str, Any]:
        """The settings of its preset when it began. The first results do not say."""
        values = self.args.get("preset_values")
        if values and self.args.get("pretrained") is True:  # it may have shipped before the preset took its values
            values = {name: self.args[name] for name in values}
        return {} if values is None else (self.get("defaults") or {}) | values

    def departures(self) -> list[str]:
        """What keeps it out of a verdict. bfloat16 only rounds differently."""
        return [name for name in self.off_preset if name != "bfloat16"]

    def never_met(self, task: str) -> bool:
        """Whether no episode of a Hunter task can have trained it or its ancestors. None is an unknown ancestor."""
        met = [self.task, *(self.origin.get("tasks", [None]) if self.origin else ())]
        boards = [board for x in met if x and hunter_env.is_hunter(x) for board in hunter_env.hunter_tasks(x)]
        return all(met) and not set(hunter_env.hunter_tasks(task)) & set(boards)

    def read_name(self) -> str:
        method = self.args.get("method")
        ours = {"focus_dreamer": WORLD_METHODS, "focus_continuous": ROBOT_METHODS}.get(self.script, {})
        name = ours.get(method) or METHODS.get(self.script, self.script) + (f", {method}" if method else "")
        if name.startswith("_"):  # which a legend would leave out
            name = f"'{name}'"
        name += "".join(f" without {part.upper()}" for part in ("ocap", "ocmr") if not self.args.get(part, True))
        name += {"true grid": ", true masks", "detector": ", SPACE masks"}.get(self.settings["masks"], "")
        if self.args.get("exp_name"):
            name += f", {self.args['exp_name']}"
        if self.origin:
            name += f", fine-tuned from {short(self.origin['env_id'])}"
        if self.goal != claims.GOALS[0]:
            name += f", goal {self.goal}"
        if self.args.get("greedy"):
            name += ", greedy"
        if self.dropped:
            name += f", p = {self.dropped:g}"
        if self.args.get("pretrained") is True:
            name += ", shipped"
        if self.args.get("drop_prob", 0) != self.dropped:
            name += f", tested with p = {self.args['drop_prob']:g}"
        return name


def read_run(path: Path, trust_code: bool = False) -> Run | None:
    """A checked run, or None for a detector's. Raises ValueError, with the reason, for a file that cannot be used."""

    def refuse(constant: str) -> None:
        raise ValueError(f"it holds {constant}")

    try:
        result = json.loads(path.read_bytes(), parse_constant=refuse)
        if result["format"] > FORMAT:
            raise ValueError(f"it has format {result['format']}, newer than this script's {FORMAT}")
        if result["script"] == "space_pretrain" or "clusters" in result:
            return None
        if not result["eval"]:
            raise LookupError
        run = Run(path, result, trust_code)
        curves = [] if run.question else [result["curve"], *result.get("eval_curves", {}).values()]
        curves += result.get("measure_curves", {}).values()
        numbers = [run.seed, run.steps, run.dropped, *(score["return_mean"] for score in result["eval"].values())]
        numbers += [x for curve in curves for point in curve for x in (point[0], point[1])]
        numbers += [score.get("shot_rate", 0) for score in result["eval"].values()]
        for span in result.get("crafter", {}).values():
            if span["episodes"]:
                numbers += [span["return_mean"], span["score"], *span["success_rates"].values()]
        if not all(type(x) in (int, float) for x in numbers):
            raise TypeError
    except (json.JSONDecodeError, UnicodeError, AttributeError, LookupError, TypeError):
        raise ValueError("it is cut short, damaged or not a result of this project") from None
    except OSError as error:
        raise ValueError(error.strerror) from None
    return run


def run_folders(tops: Sequence[Path]) -> list[Path]:
    """The folders in and below these that hold a run. Symbolic links are followed, and each folder counts once."""
    found, visited = [], set()
    for top in tops:
        for place, folders, files in os.walk(top, followlinks=True):
            if Path(place).resolve() in visited:
                folders.clear()
                continue
            visited.add(Path(place).resolve())
            folders.sort()
            if {"result.json", "checkpoint.pt", "log.txt"} & set(files):
                found.append(Path(place))
    return sorted(found)


def find_runs(folders: Sequence[Path], trust_code: bool = False) -> tuple[list[Run], list[str]]:
    """The runs under these folders, and a line for each thing that is left out."""
    runs: list[Run] = []
    notes = []
    for folder in run_folders(folders):
        if not (folder / "result.json").exists():
            notes.append(f"{code(folder)} is unfinished: it has no result.json.")
            continue
        try:
            runs += filter(None, [read_run(folder / "result.json", trust_code)])
        except ValueError as error:
            notes.append(f"{code(folder / 'result.json')} cannot be used: {error}.")
    for run in runs:
        for task in [task for task, score in run.result["eval"].items() if score.get("cut_episodes")]:
            notes.append(f"{code(run.path)} has no return on {code(task)}: its evaluation cut episodes short.")
            del run.result["eval"][task]
            run.result["eval_curves"].pop(task, None)
    fill_in_settings(runs)
    return without_stale_evaluations(runs, notes), notes


def without_stale_evaluations(runs: list[Run], notes: list[str]) -> list[Run]:
    """An evaluation counts if it played a finished agent, and not one that a new training has replaced."""

    def training(run: Run) -> str:
        settings = {name: x for name, x in run.settings.items() if name not in ("code", "greedy", "detector_id")}
        return repr((run.script, run.task, run.seed, sorted(settings.items()), run.args.get("pretrained") is True))

    trained = group((run for run in runs if not run.question), training)
    kept = []
    for run in runs:
        weights = {other.get("weights_id") for other in trained.get(training(run), ())} if run.question else set()
        if run.question and run.steps != run.budget:
            notes.append(f"{code(run.path)} evaluates an unfinished agent, at step {run.steps:,}.")
        elif weights and not weights & {None, run.get("weights_id")}:
            notes.append(f"{code(run.path)} evaluates other weights than its run now has.")
        else:
            kept.append(run)
    return kept


def fill_in_settings(runs: list[Run]) -> None:
    """Complete the settings of older results from newer ones, so that the same method keeps one row."""
    for ours in group(runs, lambda run: run.script).values():
        defaults = {name: x for run in ours for name, x in (run.get("defaults") or {}).items()}
        for run in ours:
            run.settings |= {name: x for name, x in defaults.items() if name not in (*run.args, *run.left_out())}
    for ours in group(runs, lambda run: (run.script, hunter_env.game_of(run.task), run.args.get("detector"))).values():
        if len(known := {run.settings["detector_id"] for run in ours} - {None}) == 1:
            for run in ours:
                run.settings["detector_id"] = next(iter(known))
    for (_, detector_id), ours in group(runs, lambda run: (run.script, run.settings["detector_id"])).items():
        path = min((run.args.get("detector") for run in ours), key=bool)
        for run in ours if detector_id else ():  # a detector is known by its weights, wherever it lay
            run.settings["detector"] = path


def varying(runs: list[Run]) -> set[str]:
    """The settings on which these runs disagree."""
    names = {name for run in runs for name in run.settings}
    return {name for name in names if len({repr(run.settings.get(name)) for run in runs}) > 1}


def find_departures(runs: list[Run]) -> None:
    """For the runs of one script and preset. A value follows the preset if any of them knew it as the preset's."""
    usual = defaultdict(set)
    for run in runs:
        for name, value in run.preset().items():
            usual[name].add(repr(value))
    for run in runs:
        free = NAMED + IN_HEADING + (PHASES if run.origin else ())
        ours = {name: x for name, x in run.settings.items() if name not in free and name in usual}
        run.off_preset = [name for name, x in ours.items() if repr(x) not in usual[name] and x != "shipped"]
        if run.script in METHODS and not re.fullmatch(r"v\d+", run.settings["code"]):
            run.off_preset.append("code")


def give_labels(runs: list[Run]) -> None:
    """Each run's name, with the settings that are off its preset or on which its script's runs disagree."""
    for ours in group(runs, lambda run: (run.script, run.args.get("preset"))).values():
        find_departures(ours)
    for ours in group(runs, lambda run: (run.script, run.args.get("method"))).values():
        anywhere = varying(ours) - {"detector", "detector_id", "origin"}
        for namesakes in group(ours, lambda run: run.name).values():
            shown = anywhere | varying(namesakes) - {"detector_id"}
            for alike in group(namesakes, lambda run: run.settings.get("detector")).values():
                differing = (shown | varying(alike)) - set(NAMED)
                for run in alike:
                    parts = sorted(f"{name}={run.settings.get(name)}" for name in differing.union(run.off_preset))
                    run.label = f"{run.name} ({', '.join(parts)})" if parts else run.name


def label_runs(runs: list[Run], notes: list[str]) -> list[Run]:
    """Label a section's runs, and drop repeats of a seed."""
    give_labels(runs)
    kept: dict[tuple[Any, ...], Run] = {}
    for run in runs:
        asked = (run.args.get("disable_module"), *run.result["eval"]) if run.question else None
        if (first := kept.setdefault((run.label, run.task, run.seed, asked), run)) is not run:
            notes.append(f"{code(run.path)} repeats the settings and seed of {code(first.path)}, and counts once.")
    order = {script: place for place, script in enumerate(METHODS)}
    return sorted(kept.values(), key=lambda run: (order.get(run.script, len(order)), run.label, run.seed))


def group(runs: Iterable[Run], key: Callable[[Run], Any] = lambda run: run.label) -> dict[Any, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def by_task(runs: Iterable[Run]) -> dict[str, list[Run]]:
    order = [*hunter_env.PAPER_TASKS]
    tasks = group(runs, lambda run: run.task)
    return {task: tasks[task] for task in sorted(tasks, key=lambda task: ([*order, task].index(task), task))}


class Protocol(NamedTuple):
    """What the runs of one section share."""

    game: str
    preset: str
    steps: int
    edition: str  # the version of an edited game, or of one that the runs have in several


def by_protocol(runs: list[Run]) -> dict[Protocol, list[Run]]:
    """Hunter first, and larger comparisons before smaller. Random play has no preset, and joins those there are."""
    editions = {task: {run.edition for run in ours} for task, ours in by_task(runs).items()}

    def protocol_of(run: Run) -> Protocol:
        game = hunter_env.game_of(run.task)
        is_in_doubt = game in ("Hunter", "Crafter") or len(editions[run.task]) > 1
        edition = run.edition if is_in_doubt and run.edition != "v1" else ""
        return Protocol(game, str(run.args.get("preset", "")), run.steps, edition)

    groups = group(runs, protocol_of)
    for bare in [protocol for protocol in groups if not protocol.preset]:
        if hosts := [protocol for protocol in groups if protocol.preset and protocol._replace(preset="") == bare]:
            guests = groups.pop(bare)
            for host in hosts:
                groups[host] += guests
    order = sorted(groups, key=lambda x: (x.game != "Hunter", x.game, -len(groups[x]), -x.steps, x))
    return {protocol: groups[protocol] for protocol in order}


# ----------------------------------------------------------------------------------------------------------- Statistics


def half_interval(values: np.ndarray) -> np.ndarray:
    """Half the width of the 95% interval of the mean over seeds (axis 0), by Student's t."""
    return stats.t.ppf(0.975, len(values) - 1) * values.std(0, ddof=1) / len(values) ** 0.5


def summary(values: Iterable[float | None], digits: int = 2, seeds: bool = True) -> str:
    """The mean ± its interval, then each seed's figure."""
    known = np.array([x for x in values if x is not None])
    if not len(known):
        return "-"
    style = hunter_env.number_style(known.tolist(), digits)
    if len(known) == 1:
        return f"{known[0]:{style}}"
    singles = f" ({', '.join(f'{x:{style}}' for x in known)})" if seeds else ""
    return f"{known.mean():{style}} ± {half_interval(known):{style}}{singles}"


def interquartile_mean(tasks: Sequence[Sequence[float]]) -> tuple[float, float, float]:
    """The mean of the middle half of all runs, and its 95% interval from resampling the seeds of each task."""

    def statistic(*samples: np.ndarray, axis: int = -1) -> Any:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    samples = [np.resize(scores, 2) if len(scores) == 1 else np.array(scores) for scores in tasks]  # SciPy needs two
    low, high = stats.bootstrap(samples, statistic, n_resamples=5000, method="percentile", rng=0).confidence_interval
    return statistic(*map(np.array, tasks)), low, high


@functools.cache
def references(task: str) -> dict[str, float]:
    """The returns of the reference policies in today's Hunter."""
    return hunter_env.reference_returns(task, 4000)


def normalised(score: float, references: dict[str, float]) -> float:
    return (score - references["random"]) / (references["scripted"] - references["random"])


# --------------------------------------------------------------------------------------------------- Tables and figures


def plain(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split("\n")))


def code(text: Any) -> str:
    fence = "`" * (1 + str(text).count("`"))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


class Markup(str):
    """A cell that is Markdown already."""


def short(task: str) -> str:
    return task.removeprefix("Hunter-").removesuffix("-v0").replace("-Z", "/Z") if hunter_env.is_hunter(task) else task


class Section:
    """The Markdown and figures of the runs that share a game, a preset and a number of steps."""

    def __init__(self, protocol: Protocol, runs: list[Run]) -> None:
        game, preset, steps, edition = protocol
        parts = filter(None, (game, edition, preset or "no", str(steps)))
        self.stem, self.runs = "-".join(map(hunter_env.distinct_name, parts)).lower(), runs
        self.title = plain(f"{game}{edition and f' in version {edition}'}, {preset or 'no'} preset, {steps:,} steps")
        self.lines: list[str] = []
        self.references = functools.cache(self.find_references)
        self.figures: dict[str, Figure] = {}
        spare = [label for label in group(run for run in runs if not run.dropped) if label not in COLOURS]
        self.colours = COLOURS | {label: SPARE_COLOURS[i % len(SPARE_COLOURS)] for i, label in enumerate(spare)}

    def find_references(self, task: str) -> dict[str, float]:
        """Those of the game that these runs played: today's Hunter if it is the same, else the mean of their own."""
        first = self.runs[0]
        if hunter_env.is_hunter(task) and (
            first.trust_code or first.edition == hunter_env.version(hunter_env.game_code(task))
        ):
            return references(task)
        found = [x for run in self.runs if (x := run.get("references", task))]
        return {name: float(np.mean([x[name] for x in found])) for name in found[0]} if found else {}

    def text(self, *paragraphs: str) -> None:
        self.lines += [line for paragraph in paragraphs for line in (paragraph, "")]

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        cells = [[cell if isinstance(cell, Markup) else plain(cell) for cell in row] for row in (header, *rows)]
        lines = ["| " + " | ".join(row) + " |" for row in cells]
        self.lines += [lines[0], "|" + "---|" * len(header), *lines[1:], ""]

    def task_table(self, runs: list[Run], value: Callable[[Run], float | None], tested_on: str | None = "") -> None:
        """Labels by training tasks. The reference policies play `tested_on`, or each column's task; None omits them."""
        tasks = by_task(runs)
        rows = [
            [label, *(summary(value(run) for run in ours if run.task == task) for task in tasks)]
            for label, ours in group(runs).items()
        ]
        if tested_on is not None:
            columns = [self.references(tested_on or task) for task in tasks]
            for name in dict.fromkeys(name for column in columns for name in column):
                rows.append([Markup(f"*{name}*"), *(summary([column.get(name)]) for column in columns)])
        self.table(["Trained on", *map(short, tasks)], rows)

    def panels(self, name: str, caption: str, count: int, size: tuple[float, float] = (3.3, 3.1)) -> list[Axes]:
        columns, rows = min(count, 4), math.ceil(count / 4)
        figure = Figure((max(6.5, size[0] * columns), size[1] * rows + 0.2), layout="constrained")
        file = f"{self.stem}-{name}.png"
        self.figures[file] = figure
        self.text(f"![{caption}]({file})")
        return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]

    def curves(self, name: str, caption: str, runs: list[Run], tested_on: str | None = None) -> None:
        """A panel of returns for each training task."""
        tasks = by_task(runs)
        for axes, (task, ours) in zip(self.panels(name, caption, len(tasks)), tasks.items(), strict=True):
            self.draw_curves(axes, ours, lambda run: run.curve(tested_on), tested_on or task)
            axes.set(title=short(task) + (f" → {short(tested_on)}" if tested_on not in (None, task) else ""))
            axes.set(ylabel="return in evaluation" if tested_on else "return in training")

    def draw_curves(self, axes: Axes, runs: list[Run], curve_of: Callable[[Run], dict[int, float]], task: str) -> None:
        """Thin lines for seeds, their mean, and its interval as a band, beside the task's reference policies."""
        bands = []
        for label, seeds in group(runs).items():
            colour = self.colours.get(label, "black")
            curves = [curve_of(run) for run in seeds]
            steps = sorted(set.intersection(*map(set, curves)))
            values = np.array([[curve[step] for step in steps] for curve in curves])
            if len(curves) > 1:
                for curve in curves:
                    axes.plot(list(curve), list(curve.values()), color=colour, linewidth=0.5, alpha=0.6)
            axes.plot(steps, values.mean(0), color=colour, linewidth=1.8, label=label)
            if len(curves) > 2:
                bands.append((steps, values.mean(0), half_interval(values), colour))
        draw_references(axes, self.references(task))
        axes.set_ylim(axes.get_ylim())  # the band of a few seeds can be wider than the game's whole range
        for steps, mean, half, colour in bands:
            axes.fill_between(steps, mean - half, mean + half, color=colour, alpha=0.12, linewidth=0)
        axes.set(xlabel="steps", xlim=0)
        axes.xaxis.set_major_formatter(lambda x, _: f"{x / 1e6:g}M" if x >= 1e6 else f"{x / 1e3:g}k" if x else "0")
        axes.locator_params("x", nbins=5)


def draw_references(axes: Axes, returns: dict[str, float]) -> None:
    for (name, value), style in zip(returns.items(), (":", "-.", "--"), strict=False):
        axes.axhline(value, color="0.35", linestyle=style, linewidth=0.9, label=name)


def draw_points(axes: Axes, scores: dict[float, list[Any]], colour: str, label: str) -> None:
    """A dot for each seed's score at each x, and a line through their means with their intervals."""
    halves = [float(half_interval(np.array(seeds))) if len(seeds) > 1 else 0 for seeds in scores.values()]
    axes.errorbar(list(scores), [np.mean(x) for x in scores.values()], halves, color=colour, capsize=3, label=label)
    for x, seeds in scores.items():
        axes.plot([x] * len(seeds), seeds, ".", color=colour)


def save_figure(figure: Figure, path: Path) -> None:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        entries |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    labels = sorted(entries, key=lambda label: label in ("random", "blind", "scripted"))
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.065 * max(map(len, labels), default=0))))
    figure.set_figheight(figure.get_figheight() + 0.23 * math.ceil(len(labels) / columns))  # room for the legend
    if labels:
        figure.legend([entries[x] for x in labels], labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path, dpi=110)


# ---------------------------------------------------------------------------------------------- The paper's experiments


def describe(section: Section) -> None:
    seeds = sorted({run.seed for run in section.runs})
    machines = {
        f"{x.get('cpu')}, {x.get('threads')} thread(s), device {x.get('device')}, torch {run.get('versions', 'torch')}"
        for run in section.runs
        if (x := run.get("hardware"))
    }
    trained = sum(not run.question for run in section.runs)
    size = f"Runs: {trained}" if trained else f"Evaluations: {len(section.runs)}"
    hardware = "; ".join(sorted(machines)) or "not recorded"
    section.text(f"{size}. Seeds: {', '.join(map(str, seeds))}. Hardware: {hardware}.")
    for label, runs in group(section.runs).items():
        if count := sum(bool(run.get("never_rewarded")) for run in runs):
            section.text(plain(f"{count} run(s) of {label} never saw a reward in training."))


def comparison(section: Section, runs: list[Run]) -> None:
    hunter = hunter_env.is_hunter(runs[0].task)
    section.text("### Learning (Fig. 3)" if hunter else "### Learning")
    section.curves("learning", "Learning curves", runs)
    section.text("The final policy's return on fresh episodes of its training task:")
    section.task_table(runs, Run.score)
    section.text("The mean of the training curve, which is higher for a method that learns sooner:")
    section.task_table(runs, Run.training_mean, tested_on=None)
    if all("scripted" in section.references(task) for task in by_task(runs)):
        over_all_tasks(section, runs)


def over_all_tasks(section: Section, runs: list[Run]) -> None:
    """One figure for each method that ran on all of several Hunter tasks."""
    rows, tasks = [], by_task(runs)
    for label, ours in group(run for run in runs if run.score() is not None).items():
        if 1 < len(tasks) == len(by_task(ours)):
            scores = [
                [normalised(x.score() or 0, section.references(x.task)) for x in seeds]
                for seeds in by_task(ours).values()
            ]
            count = min(map(len, scores))  # a task with more seeds must not weigh more
            scores = [seeds[:count] for seeds in scores]
            middle, low, high = interquartile_mean(scores)
            interval = f"{low:.2f} to {high:.2f}" if count >= IQM_SEEDS else "-"
            rows.append([label, f"{np.mean(scores):.2f}", f"{middle:.2f}", interval, str(count * len(scores))])
    if rows:
        section.text(
            "Final returns over these tasks, with random play at 0 and scripted at 1. The interquartile mean (IQM) "
            f"leaves out the best and the worst quarter of the runs; its interval needs {IQM_SEEDS} seeds a task:"
        )
        section.table(["Method", "Mean", "IQM", "Its 95% bootstrap interval", "Runs"], rows)


def transfer(section: Section, runs: list[Run], name: str, title: str) -> None:
    if runs := [run for run in runs if run.score(TEST_TASK) is not None and run.never_met(TEST_TASK)]:
        section.text(f"### {title}")
        section.curves(name, title, runs, tested_on=TEST_TASK)
        section.text(f"The final policy's return on {short(TEST_TASK)}, which it never saw:")
        section.task_table(runs, lambda run: run.score(TEST_TASK), TEST_TASK)


def dropped_objects(section: Section, runs: list[Run]) -> None:
    """Fig. 6. Runs form one line if their labels differ in p alone."""
    tasks = by_task(run for run in runs if run.dropped and run.score() is not None)
    section.text("### Dropped objects (Fig. 6)")
    scripts = {"rrl_ppo", *(run.script for run in runs if run.dropped)}
    runs = [run for run in runs if run.task in tasks and run.script in scripts and run.score() is not None]
    for axes, task in zip(section.panels("dropped", "Return as objects are dropped", len(tasks)), tasks, strict=True):
        for label, line in group(by_task(runs)[task], lambda run: re.sub(r", p = [\d.e-]+", "", run.label)).items():
            colour, points = section.colours.get(label, "black"), sorted(group(line, lambda run: run.dropped).items())
            scores = {p: [run.score() for run in seeds] for p, seeds in points}
            if line[0].script == "rrl_ppo":
                axes.axhline(np.array(scores[0]).mean(), color=colour, label=label)
            else:
                draw_points(axes, scores, colour, label)
        draw_references(axes, section.references(task))
        axes.set(title=short(task), xlabel="chance p that a detected object is dropped", ylabel="final return")
    section.task_table(runs, Run.score)


def disabled_modules(section: Section, questions: list[Run]) -> None:
    """Table 2 from --eval-only results, and then the others of those."""
    agents = group(questions, lambda run: (run.label, run.task))
    tables = {key: runs for key, runs in agents.items() if any(run.args.get("disable_module") for run in runs)}
    if tables:
        section.text("### Disabled modules (Table 2)")
    for (label, task), runs in tables.items():
        columns = dict(sorted(group(runs, lambda run: run.args.get("disable_module") or "").items()))
        tests = [test for run in runs if run.args.get("disable_module") for test in run.result["eval"]]
        rows = []
        for test in dict.fromkeys(tests):
            seeds = [{run.seed: run.score(test) for run in x if run.score(test) is not None} for x in columns.values()]
            yardsticks = [f"{x:.2f}" for x in section.references(test).values()]
            rows.append([short(test), *(summary(x.values()) for x in seeds), *yardsticks])
        section.text(plain(f"{label}, trained on {short(task)}:"))
        names = [f"{module} disabled" if module else "All modules" for module in columns]
        section.table(["Tested on", *names, *(Markup(f"*{name}*") for name in section.references(tests[0]))], rows)

    rows = []
    for (label, task), runs in agents.items():
        for test in () if (label, task) in tables else dict.fromkeys(x for run in runs for x in run.result["eval"]):
            by_seed = {run.seed: run.score(test) for run in runs if run.score(test) is not None}
            rows.append([label, short(task), short(test), summary(by_seed.values())])
    if rows:
        section.text("### Further evaluations")
        section.table(["Method", "Trained on", "Tested on", "Return"], rows)


def crafter(section: Section, runs: list[Run]) -> None:
    methods = group(runs)
    section.text(
        "### Return and score (Table 1)", "Crafter's protocol counts all episodes; the paper, the final window."
    )
    keys = [("crafter", span, key) for span in ("all", "final_window") for key in ("score", "return_mean")]
    rows = [
        [label, *(summary(run.get(*key) for run in seeds) for key in keys), summary(map(Run.score, seeds))]
        for label, seeds in methods.items()
    ]
    rows += [[Markup(f"*{name}*"), *"-" * len(keys), f"{x:.2f}"] for name, x in section.references(CRAFTER).items()]
    section.table(
        ["Method", "Score, all", "Return, all", "Score, final window", "Return, final window", "Final policy"], rows
    )
    section.text("### Learning (Fig. 8)")
    section.curves("learning", "Learning curves", runs)

    achievements = dict.fromkeys(name for run in runs for name in run.get("crafter", "all", "success_rates") or ())
    if not achievements:
        return
    section.text("### Achievements (Fig. 4, Table 4)", "Success rates in percent, in the final window. Dots are seeds.")
    (axes,) = section.panels("achievements", "Success rates", 1, size=(12, 3.8))
    names, width, columns = [name.replace("_", " ") for name in achievements], 0.8 / len(methods), []
    for i, (label, seeds) in enumerate(methods.items()):
        found = filter(None, (run.get("crafter", "final_window", "success_rates") for run in seeds))
        rates = np.array([[x.get(name, 0) for name in achievements] for x in found]).reshape(-1, len(names))
        columns.append([summary(column, digits=1, seeds=False) for column in rates.T])
        if len(rates):
            places = np.arange(len(names)) - 0.4 + width * (i + 0.5)
            axes.bar(places, rates.mean(0), width, color=section.colours.get(label, "black"), label=label)
            axes.plot(places, rates.T, ".", color="black", markersize=2.5)
    axes.set_yscale("symlog", linthresh=0.1, linscale=0.4)
    axes.set_yticks([0, 0.1, 1, 10, 100], ["0", "0.1", "1", "10", "100"])
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
    axes.set(ylabel="success rate (%)", ylim=(0, 120), xlim=(-0.6, len(names) - 0.4))
    section.table(["Achievement", *methods], zip(names, *columns, strict=True))


def at(*keys: str) -> Callable[[Run], float | None]:
    return lambda run: run.get(*keys)


def method_table(
    section: Section, runs: list[Run], caption: str, columns: dict[str, Callable[[Run], float | None]], digits: int = 2
) -> None:
    """A row for each method that has any of the columns' figures."""
    rows = [[x, *(summary(map(f, seeds), digits) for f in columns.values())] for x, seeds in group(runs).items()]
    if rows := [row for row in rows if set(row[1:]) != {"-"}]:
        section.text(caption)
        section.table(["Method", *columns], rows)


def focus(section: Section, task: str, runs: list[Run]) -> None:
    """FOCUS and its baselines, beside any other method that had the same steps."""
    add = functools.partial(method_table, section, runs)

    def per_100_steps(key: str) -> Callable[[Run], float | None]:
        return lambda run: (x := run.get("pretraining", "interactions")) and 100 * x[key] / x["steps"]

    section.text(f"### World models on {plain(short(task))}")
    section.curves(f"focus-{hunter_env.distinct_name(task)}", "The task policy's return", runs, tested_on=task)
    before = at("pretraining", "eval", task, "return_mean")
    lines = ", ".join(f"{name} {x:.2f}" for name, x in section.references(task).items())
    columns = {
        "Before fine-tuning": before,
        "Final return": Run.score,
        "Its s.e. over episodes": at("eval", task, "return_se"),
    }
    add(f"The task policy's return ({lines}):" if lines else "The task policy's return:", columns)
    kinds = hunter_env.HUNTER_KINDS[1:]
    add("The masks' IoU with the true grid:", {x: at("eval", task, "iou", "posterior", x, "mean") for x in kinds})
    for steps, ahead in ((1, "1 step"), (5, "5 steps")):
        ways = {"True actions": "open_loop", "Shuffled actions": "shuffled", "Last frame repeated": "repeated"}
        columns = {name: at("eval", task, "iou", f"{way}_{steps}", "hunter", "mean") for name, way in ways.items()}
        add(f"The hunter's IoU, imagined {ahead} on from five frames:", columns)
    for way, when in (("posterior", "with the frame in view"), ("open_loop_1", "imagined 1 step on")):
        columns = {kind: at("eval", task, "pixel_error", way, kind) for kind in kinds}
        add(f"The error of each kind's pixels, out of 255, {when}:", columns)
    events = {"Eating a cow": "cow", "Walking into a zombie": "zombie", "Shooting one": "hit"}
    add("The predicted reward:", {name: at("eval", task, "rewards", x, "predicted") for name, x in events.items()})
    keys = {"Explorer": "explorer", "Uniform actions": "uniform", "s.e. of the gap": "gap_se"}
    add("Imagined exploration reward:", {name: at("pretraining", "imagined_reward", x) for name, x in keys.items()}, 3)
    columns = {"Cows an episode": at("pretraining", "interactions", "cows_eaten")}
    columns |= {"Cows in 100 steps": per_100_steps("cows_eaten"), "Zombies in 100 steps": per_100_steps("zombies_shot")}
    columns |= {"Cells visited": at("pretraining", "interactions", "cells_visited")}
    add("What the exploration policy does in the game at the end of pre-training:", columns)


def robot(section: Section, task: str, runs: list[Run]) -> None:
    """How much each explorer touches and moves the objects, and how soon the task is learned afterwards."""
    measures = {"contact_rate": "Share of steps with contact", "positional_displacement": "Displacement (m)"}
    measures |= {"angular_displacement": "Rotation (rad)"}
    stem = hunter_env.distinct_name(task)

    def while_exploring(measure: str, run: Run) -> dict[int, float]:
        return {step: x for step, x in run.get("measure_curves", measure) if step <= run.get("pretraining", "steps")}

    if explorers := [run for run in runs if run.get("pretraining")]:
        section.text(f"### Exploring {plain(task)}")
        panels = section.panels(f"exploring-{stem}", "What the explorers do in training", len(measures))
        for axes, (measure, name) in zip(panels, measures.items(), strict=True):
            section.draw_curves(axes, explorers, functools.partial(while_exploring, measure), task)
            axes.set(title=name)
    columns = {name: at("pretraining", "explorer", measure) for measure, name in measures.items()}
    method_table(section, runs, "The explorer at the end of pre-training, in an unseen episode:", columns, 3)
    columns = {f"Object {state}": at("pretraining", "explorer", "iou", state) for state in ("unmoved", "moved")}
    method_table(section, runs, "The IoU of the predicted masks in those episodes:", columns)

    section.text(f"### Learning {plain(task)}")
    if len(group(runs, lambda run: run.goal)) > 1:
        section.text("The final return with each goal, and the mean over them of each seed that has all four:")
        section.table(["Method", *claims.GOALS, "Mean"], goal_rows(runs))
        return
    section.curves(f"task-{stem}", "The task policy's return", runs, tested_on=task)
    columns = {"Before fine-tuning": at("pretraining", "eval", task, "return_mean"), "Final return": Run.score}
    columns |= {"Share of episodes with a reward": at("eval", task, "success_rate")}
    method_table(section, runs, "The task policy:", columns)


def goal_rows(runs: list[Run]) -> Iterable[list[str]]:
    for label, ours in group(runs, claims.label_without_goal).items():
        each = (summary((run.score() for run in ours if run.goal == goal), seeds=False) for goal in claims.GOALS)
        yield [label, *each, summary(claims.means_over_goals(ours))]


def fill(section: Section) -> None:
    describe(section)
    verdicts(section)
    for task, runs in by_task(run for run in section.runs if run.get("measure_curves")).items():
        robot(section, task, runs)
    trained = [run for run in section.runs if not (run.question or run.get("measure_curves"))]
    whole = [run for run in trained if not (run.ablated or run.dropped)]
    model_free = [run for run in whole if not (run.get("masks") or run.get("crafter"))]
    world_models = by_task(run for run in whole if run.get("masks"))
    if len(group(model_free)) > 1 or any(run.task not in world_models for run in model_free):
        comparison(section, model_free)
    for task in world_models:
        focus(section, task, by_task(whole)[task])
    if with_scores := [run for run in trained if run.get("crafter")]:
        crafter(section, with_scores)
    transfer(section, whole, "transfer", "Transfer (Fig. 5)")
    if any(run.dropped and run.score() is not None for run in trained):
        dropped_objects(section, [run for run in trained if run.dropped or not run.ablated])
    if tasks := by_task(run for run in trained if run.ablated):
        scripts = {run.script for run in trained if run.ablated}
        runs = [run for run in trained if run.script in scripts and run.task in tasks and not run.dropped]
        transfer(section, runs, "ablations", "Ablations (Fig. 7)")
        if runs:
            section.text("With parts of OCARL left out, the return on the training task:")
            section.task_table(runs, Run.score)
    disabled_modules(section, [run for run in section.runs if run.question])


def verdicts(section: Section) -> None:
    """Only where the paper's methods meet on its own games, and only the claims for which there is an interval."""
    first = section.runs[0]
    is_hunter = hunter_env.is_hunter(first.task)
    is_the_papers = (is_hunter or first.task in (CRAFTER, claims.FETCH_PUSH)) and first.edition == "v1"
    if not is_the_papers or any(run.script not in METHODS for run in section.runs):
        return
    if departures := sorted({name for run in section.runs for name in run.departures()}):
        section.text(plain(f"Runs that depart from their preset, here in {', '.join(departures)}, enter no verdict."))
    if not any(
        (run.name == "OCARL" or run.script == "focus_continuous") and not run.departures() for run in section.runs
    ):
        return
    yardsticks = section.references(TEST_TASK) if is_hunter else references(TEST_TASK)
    judged = claims.judge(section.runs, yardsticks) if yardsticks else {}
    judged = {claim: parts for claim, parts in judged.items() if not all(math.isnan(x.found.low) for x in parts)}
    if judged:
        section.text(
            "### The paper's claims",
            "A part holds if its whole interval exceeds its line, and does not if none of the interval does. A claim "
            "holds if all its parts do, and does not if one does not. A part on several baselines shows the hardest.",
        )
        header, *rows = (list(map(Markup, row)) for row in claims.claims_table(judged))
        section.table(header, rows)


# ----------------------------------------------------------------------------------------------------------- The report


def composing(section: Section, flag: str, values: dict[Path, float]) -> None:
    """Whether agents that met zombies and cows only apart use both skills together, against a flag."""
    measures = {"return_mean": "return", "shot_rate": "share of zombies in line that it shoots"}
    measured = [run for run in section.runs if run.get("eval", TEST_TASK, "shot_rate") is not None]
    for task, runs in by_task(run for run in measured if run.task in claims.MIXED_TASKS).items():
        section.text(f"### From {short(task)} to Z4C4", "The shots are those at a zombie in line, with a cow in view.")
        panels = section.panels(f"{flag[2:]}-{hunter_env.file_name(task)}", "Return and shots", len(measures))
        rows = []
        for label, line in group(runs).items():
            points = dict(sorted(group(line, lambda run: values[run.path]).items()))
            columns = [
                {x: [run.get("eval", TEST_TASK, key) for run in seeds] for x, seeds in points.items()}
                for key in measures
            ]
            for axes, scores in zip(panels, columns, strict=True):
                draw_points(axes, scores, section.colours.get(label, "black"), label)
            rows += [[label, f"{x:g}", *(summary(scores[x]) for scores in columns)] for x in points]
        for axes, name in zip(panels, measures.values(), strict=True):
            axes.set(title=f"{short(task)} → Z4C4", xlabel=flag, ylabel=name)
        draw_references(panels[0], section.references(TEST_TASK))
        panels[1].set_ylim(0, 1)
        section.table(["Method", flag, "Return on Z4C4", "Share shot"], rows)


def against_flag(runs: list[Run], flag: str) -> list[Section]:
    """For each game, the final return against a numeric flag. Runs form one line if they differ in that alone."""
    name = flag.lstrip("-").replace("-", "_")
    runs = [run for run in runs if not run.question]
    numeric = {key for run in runs for key, x in run.settings.items() if type(x) in (int, float)}
    if name not in numeric:
        known = ", ".join(sorted(key.replace("_", "-") for key in numeric))
        raise SystemExit(f"--against {flag} is no numeric setting of these runs: choose from {known}")

    sections, flag = [], "--" + name.replace("_", "-")
    protocols = {run.path: protocol for protocol, ours in by_protocol(runs).items() for run in ours}
    having = [run for run in runs if type(run.settings.get(name)) in (int, float)]
    for (game, edition), ours in group(
        having, lambda run: (protocols[run.path].game, protocols[run.path].edition)
    ).items():
        ours = [replace(run) for run in ours]  # copies, to be labelled anew
        fill_in_settings(ours)
        values = {run.path: run.settings.pop(name) for run in ours}
        if name == "drop_prob":
            for run in ours:
                run.name, run.dropped = re.sub(r", p = [\d.e-]+", "", run.name), 0
        give_labels(ours)
        section = Section(Protocol(game, "against", 0, edition), ours)
        section.title = f"{plain(f'{game} {edition}'.strip())}: the final return against {code(flag)}"
        pairs = list(
            dict.fromkeys((task, test) for task, x in by_task(ours).items() for run in x for test in run.result["eval"])
        )
        rows = []
        for axes, (task, test) in zip(section.panels(name, "The final return", len(pairs)), pairs, strict=True):
            title = short(task) if test == task else f"{short(task)} → {short(test)}"
            for label, line in group(run for run in ours if run.task == task and run.score(test) is not None).items():
                points = sorted(group(line, lambda run: values[run.path]).items())  # noqa: B023
                scores = {x: [run.score(test) for run in seeds] for x, seeds in points}
                draw_points(axes, scores, section.colours.get(label, "black"), label)
                rows += [[label, title, f"{x:g}", summary(seeds)] for x, seeds in scores.items()]
            draw_references(axes, section.references(test))
            wide = 0 < 20 * min(values.values()) <= max(values.values())
            axes.set(title=title, xlabel=flag, ylabel="final return", xscale="log" if wide else "linear")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        section.table(["Method", "Task", flag, "Final return"], rows)
        composing(section, flag, values)
        sections.append(section)
    return sections


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    """An apostrophe goes before any text that a spreadsheet would take for a formula, a number or a date."""
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        for row in rows:
            risky = {name for name, x in row.items() if isinstance(x, str) and re.match(r"[-=+@'\s]|\.?\d", x)}
            writer.writerow({name: f"'{x}" if name in risky else x for name, x in row.items()})


def flatten(values: dict[str, Any] | None, prefix: str = "") -> dict[str, Any]:
    """Nested figures, under their keys joined by dots."""
    flat: dict[str, Any] = {}
    for key, value in (values or {}).items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def write_tidy_tables(runs: list[Run], out: Path) -> None:
    """runs.csv has a row for each run and task, and curves.csv one for each point of a curve."""
    scores, points = [], []
    for run in runs:
        which = {"label": run.label, "script": run.script, "trained_on": run.task, "seed": run.seed}
        which |= {"steps": run.result["steps"], "folder": str(run.path.parent)}
        asked = {"eval_only": run.question, "disable_module": run.args.get("disable_module")}
        for task, score in run.result["eval"].items():
            row = which | {"tested_on": task} | flatten(score) | asked | {"training_mean": run.training_mean()}
            row |= flatten(run.get("crafter"), "crafter.") | flatten(run.get("pretraining"), "pretraining.")
            row |= {"game_code": run.edition, "tested_drop_prob": run.args.get("drop_prob")}
            scores.append(row | {name: x for name, x in run.settings.items() if name not in row})
        for task in (None, *run.result.get("eval_curves", {})):
            curve = {"curve": "evaluation" if task else "training", "tested_on": task or run.task}
            points += [which | curve | {"step": step, "return": x} for step, x in run.curve(task).items()]
    write_csv(out / "runs.csv", scores)
    write_csv(out / "curves.csv", points)


@matplotlib.rc_context({"text.parse_math": False})  # a label's $ is a dollar
def write_report(folders: Sequence[Path], out: Path, against: str | None = None, trust_code: bool = False) -> Path:
    """Write `out`/report.md with its figures and CSV files, and return its path."""
    for folder in folders:
        if not folder.is_dir():
            raise SystemExit(f"{folder} is not a folder")
    runs, notes = find_runs(folders, trust_code)
    sections = []
    for protocol, ours in by_protocol(runs).items():
        sections.append(Section(protocol, label_runs(ours, notes)))
        fill(sections[-1])
    for note in notes:
        print(note.replace("`", ""))
    if not runs:
        raise SystemExit(f"there is no finished run of an agent under {', '.join(map(str, folders))}")
    counted = list({run.path: run for section in sections for run in section.runs}.values())
    if against:
        sections += against_flag(counted, against)

    command = ["python", "ocarl_report.py", *map(str, folders), *([f"--against={against}"] if against else [])]
    lines = ["# Report", "", f"Written by {code(shlex.join(command + ['--trust-code'] * trust_code))}.", ""]
    lines += [*(f"- [{section.title}](#{anchor(section.title)})" for section in sections), ""]
    lines += ["A cell gives the mean over seeds ± its 95% interval (Student's t), then each seed; a lone figure is one"]
    lines += ["seed. In a figure, thin lines are seeds and bands are the same intervals, from three seeds on."]
    lines += ["In today's Hunter, each reference policy plays 4,000 episodes; in another game, those of the runs.", ""]
    if notes:
        lines += ["## Left out", "", *(f"- {note}" for note in notes), ""]
    out.mkdir(parents=True, exist_ok=True)
    for section in sections:
        lines += [f"## {section.title}", "", *section.lines]
        for name, figure in section.figures.items():
            save_figure(figure, out / name)
    write_tidy_tables(counted, out)
    (out / "report.md").write_text("\n".join(lines), encoding="utf-8")
    print(f"Wrote {out / 'report.md'}")
    return out / "report.md"


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    try:
        folders = [folder.expanduser() for folder in args.folders or Args.folders]
        write_report(folders, args.out.expanduser(), args.against, args.trust_code)
    except OSError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
