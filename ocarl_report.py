"""Tables and figures from the result.json files of finished runs.

    python ocarl_report.py runs --out runs/report
    python ocarl_report.py runs --against ent-coef
    python ocarl_report.py results/quick results/ablations results/paper results/crafter results/focus --out docs/report

Runs are averaged only if they differ in nothing but the seed. Each game, preset and number of steps gets a section,
with those of the paper's tables and figures for which it has runs.
"""

import csv
import functools
import json
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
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

FORMAT = 1  # the newest result.json that this script reads
METHODS = {"focus_dreamer": "FOCUS", "ocarl_ppo": "OCARL", "rrl_ppo": "RRL", "smorl_ppo": "SMORL", "cnn_ppo": "PPO"}
METHODS |= {"crafter_random": "Random"}
ROBOT_METHODS = {"focus": "FOCUS", "apt": "APT", "random": "Random exploration", "scratch": "From scratch"}
COLOURS = {"OCARL": "#d55e00", "RRL": "#0072b2", "SMORL": "#009e73", "PPO": "#8c510a", "Random": "#777777"}
COLOURS |= {"OCARL without OCAP": "#cc79a7", "OCARL without OCMR": "#56b4e9"}
SPARE_COLOURS: tuple[str, ...] = ("#6a3d9a", "#e69f00", "#17becf", "#e7298a", "#66a61e", "#000000")
SPARE_COLOURS += tuple(to_hex(colour) for colour in matplotlib.colormaps["tab20b"](range(20)))
TEST_TASK = "Hunter-Z4C4-v0"
FREE: tuple[str, ...] = ("env_id", "seed", "device", "run_dir", "save_every", "eval_", "capture_video")  # not settings
FREE += ("disable_module", "track", "wandb_", "trust_detector", "init_from", "env_workers", "preset_")
NAMED = ("ocap", "ocmr", "drop_prob", "method", "masks", "exp_name", "greedy")  # settings that a label spells out
EXPLORING = ("explore", "reward_gradient", "mask_particles", "explorer_gamma", "explorer_lambda")  # an explorer's
NO_EXPLORER = ("random", "scratch", "dreamer")  # methods on which those have no effect
IQM_SEEDS = 10  # with fewer seeds a task, the bootstrap's 95% interval is too narrow


@dataclass
class Args:
    """Write Markdown tables and figures from every result.json under some folders."""

    folders: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs"),)  # where to look for runs, at any depth
    out: Path = Path("runs/report")  # the folder for report.md, its figures, runs.csv and curves.csv
    against: str | None = None  # also plot the final return against this numeric flag, such as ent-coef


# --------------------------------------------------------------------------------------------------------- Reading runs


@dataclass
class Run:
    """One result.json. Within a section, two runs share a label only if they share their settings."""

    path: Path
    result: dict[str, Any]
    label: str = ""

    def __post_init__(self) -> None:
        self.script, self.args = self.result["script"], self.result["args"]
        self.task, self.seed, self.steps = self.args["env_id"], self.args["seed"], self.result["steps"]
        asked = self.args.get("total_timesteps", 0)
        rollout = self.args.get("num_envs", 1) * self.args.get("num_steps", 1)
        if 0 <= asked - self.steps < rollout:  # methods round the same budget down differently
            self.steps = asked
        self.settings = {name: x for name, x in self.args.items() if not name.startswith(FREE)}
        self.settings |= {"masks": self.result.get("masks"), "detector_id": self.result.get("detector_id")}
        if isinstance(self.settings.get("pretrained"), bool):  # in a PPO script it only says where the checkpoint is
            del self.settings["pretrained"]
        self.origin = self.result.get("started_from")  # of a fine-tuned run
        self.settings["origin"] = self.origin and f"{self.origin['steps']} steps of {self.origin['settings']}"
        self.question = bool(self.args.get("eval_only"))  # not a training run, but an evaluation of one
        self.ablated = not (self.args.get("ocap", True) and self.args.get("ocmr", True))
        self.dropped = self.args.get("drop_prob", 0)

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

    def follows_preset(self) -> bool:
        """Whether every setting that its name leaves out is its preset's. Results from commit 5060b85 do not say."""
        usual = (self.get("defaults") or {}) | (self.args.get("preset_values") or {})
        ours = {name: x for name, x in self.settings.items() if name not in (*NAMED, "preset", "total_timesteps")}
        return bool(usual) and all(usual.get(name, x) == x for name, x in ours.items())

    def name(self) -> str:
        name = {"dreamer": "Dreamer", "random": "FOCUS exploring at random"}.get(self.args.get("method"))
        if self.script == "focus_continuous":
            name = ROBOT_METHODS[self.args["method"]]
        name = name or METHODS.get(self.script, self.script)
        if name.startswith("_"):  # which a legend would leave out
            name = f"'{name}'"
        name += "".join(f" without {part.upper()}" for part in ("ocap", "ocmr") if not self.args.get(part, True))
        name += {"true grid": ", true masks", "detector": ", SPACE masks"}.get(self.settings["masks"], "")
        if self.args.get("exp_name"):
            name += f", {self.args['exp_name']}"
        if self.origin:
            name += f", fine-tuned from {short(self.origin['env_id'])}"
        if self.args.get("greedy"):
            name += ", greedy"
        if self.dropped:
            name += f", p = {self.dropped:g}"
        return name


def read_run(path: Path) -> Run | None:
    """A checked run, or None for a detector's. Raises ValueError, with the reason, for a file that cannot be used."""

    def refuse(constant: str) -> None:
        raise ValueError(f"it holds {constant}")

    try:
        result = json.loads(path.read_bytes(), parse_constant=refuse)
        if result["format"] > FORMAT:
            raise ValueError(f"it has format {result['format']}, newer than this script's {FORMAT}")
        if result["script"] == "space_pretrain":
            return None
        run = Run(path, result)
        hunter_env.canonical_id(run.task)
        curves = [] if run.question else [result["curve"], *result.get("eval_curves", {}).values()]
        curves += result.get("measure_curves", {}).values()
        numbers = [run.seed, run.steps, run.dropped, *(score["return_mean"] for score in result["eval"].values())]
        numbers += [x for curve in curves for point in curve for x in (point[0], point[1])]
        numbers += [score.get("shot_rate", 0) for score in result["eval"].values()]
        for span in result.get("crafter", {}).values():
            if span["episodes"]:
                numbers += [span["return_mean"], span["score"], *span["success_rates"].values()]
        if not all(type(x) in (int, float) for x in numbers) or not run.name():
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


def find_runs(folders: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs under these folders, and a line for each that is unfinished or damaged."""
    runs: list[Run] = []
    notes = []
    for folder in run_folders(folders):
        if not (folder / "result.json").exists():
            notes.append(f"{code(folder)} is unfinished: it has no result.json.")
            continue
        try:
            runs += filter(None, [read_run(folder / "result.json")])
        except ValueError as error:
            notes.append(f"{code(folder / 'result.json')} cannot be used: {error}.")
    return runs, notes


def fill_in_settings(runs: list[Run]) -> None:
    """Complete the settings of older results from newer ones, so that the same method keeps one row."""
    for ours in group(runs, lambda run: run.script).values():
        defaults = {name: x for run in ours for name, x in (run.get("defaults") or {}).items()}
        for run in ours:
            run.settings |= {
                name: x for name, x in defaults.items() if name not in run.args and not name.startswith(FREE)
            }
    for ours in group(runs, lambda run: (run.script, run.args.get("detector"))).values():
        if len(known := {run.settings["detector_id"] for run in ours} - {None}) == 1:
            for run in ours:
                run.settings["detector_id"] = next(iter(known))


def label_of(run: Run, runs: list[Run]) -> str:
    """Its name, with every setting on which runs of its script disagree."""
    others = [other.settings for other in runs if other.script == run.script]
    namesakes = [other.settings for other in runs if other.name() == run.name()]
    peers = {  # these matter only between runs that have nothing else to tell them apart
        "detector": namesakes if run.get("masks") else others,
        "detector_id": [x for x in namesakes if x.get("detector") == run.settings.get("detector")],
        "origin": namesakes,
    }
    method = run.settings.get("method")
    same_explorer = [] if method in NO_EXPLORER else [x for x in others if x.get("method") == method]
    peers |= {name: same_explorer for name in EXPLORING}
    differing = [
        f"{name}={value}"
        for name, value in run.settings.items()
        if name not in NAMED and any(x.get(name) != value for x in peers.get(name, others))
    ]
    return f"{run.name()} ({', '.join(differing)})" if differing else run.name()


def label_runs(runs: list[Run], notes: list[str]) -> list[Run]:
    """Label a section's runs, and drop repeats of a seed."""
    fill_in_settings(runs)
    kept: dict[tuple[Any, ...], Run] = {}
    for run in runs:
        run.label = label_of(run, runs)
        asked = (run.args.get("disable_module"), *run.result["eval"]) if run.question else None
        if (first := kept.setdefault((run.label, run.task, run.seed, asked), run)) is not run:
            notes.append(
                f"{code(run.path)} repeats the settings and seed of {code(first.path)}, and is not counted again."
            )
    order = [*METHODS, *sorted({run.script for run in runs})]
    return sorted(kept.values(), key=lambda run: (order.index(run.script), run.label, run.seed))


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


def by_protocol(runs: Iterable[Run]) -> dict[Protocol, list[Run]]:
    """Hunter first, and longer runs before shorter. Random play has no preset, and so joins those that there are."""
    groups = group(runs, lambda run: Protocol(hunter_env.game_of(run.task), str(run.args.get("preset", "")), run.steps))
    for bare in [protocol for protocol in groups if not protocol.preset]:
        if hosts := [protocol for protocol in groups if protocol.preset and protocol._replace(preset="") == bare]:
            guests = groups.pop(bare)
            for host in hosts:
                groups[host] += guests
    order = sorted(groups, key=lambda x: (x.game != "Hunter", x.game, -x.steps, x.preset))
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
    """The returns of Hunter's reference policies; nothing for other games."""
    return hunter_env.reference_returns(task, 4000) if hunter_env.is_hunter(task) else {}


def normalised(score: float, task: str) -> float:
    return (score - references(task)["random"]) / (references(task)["scripted"] - references(task)["random"])


def training_mean(run: Run) -> float | None:
    return float(np.mean([value for _, value in run.result["curve"]])) if run.result["curve"] else None


# --------------------------------------------------------------------------------------------------- Tables and figures


def plain(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split("\n")))


def code(text: Any) -> str:
    fence = "`" * (1 + str(text).count("`"))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


class Markup(str):
    """A cell that is Markdown already."""


def short(task: str) -> str:
    return task.removeprefix("Hunter-").removesuffix("-v0").replace("-Z", "/Z") if hunter_env.is_hunter(task) else task


class Section:
    """The Markdown and figures of the runs that share a game, a preset and a number of steps."""

    def __init__(self, game: str, preset: str, steps: int, runs: list[Run]) -> None:
        self.stem, self.runs = (
            f"{hunter_env.distinct_name(game)}-{hunter_env.distinct_name(preset)}-{steps}".lower(),
            runs,
        )
        self.lines = [f"## {plain(game)}, {plain(preset)} preset, {steps:,} steps", ""]
        self.figures: dict[str, Figure] = {}
        spare = [label for label in group(run for run in runs if not run.dropped) if label not in COLOURS]
        self.colours = COLOURS | {label: SPARE_COLOURS[i % len(SPARE_COLOURS)] for i, label in enumerate(spare)}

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
            for name in references(runs[0].task):
                rows.append([Markup(f"*{name}*"), *(f"{references(tested_on or task)[name]:.2f}" for task in tasks)])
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
        draw_references(axes, task)
        axes.set_ylim(axes.get_ylim())  # the band of a few seeds can be wider than the game's whole range
        for steps, mean, half, colour in bands:
            axes.fill_between(steps, mean - half, mean + half, color=colour, alpha=0.12, linewidth=0)
        axes.set(xlabel="steps", xlim=0)
        axes.xaxis.set_major_formatter(lambda x, _: f"{x / 1e6:g}M" if x >= 1e6 else f"{x / 1e3:g}k" if x else "0")
        axes.locator_params("x", nbins=5)


def draw_references(axes: Axes, task: str) -> None:
    for (name, value), style in zip(references(task).items(), (":", "-.", "--"), strict=False):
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
    count = sum(not run.question for run in section.runs)
    section.text(f"Runs: {count}. Seeds: {', '.join(map(str, seeds))}. Hardware: {'; '.join(sorted(machines))}.")
    for label, runs in group(run for run in section.runs if not run.question).items():
        if len(versions := {run.get("code") for run in runs} - {None}) > 1:
            section.text(plain(f"{label} mixes {len(versions)} versions of its script. --exp-name keeps them apart."))
    for label, runs in group(section.runs).items():
        if count := sum(bool(run.get("never_rewarded")) for run in runs):
            section.text(plain(f"{count} run(s) of {label} never saw a reward in training."))
        if count := sum(score.get("cut_episodes", 0) for run in runs for score in run.result["eval"].values()):
            section.text(plain(f"{count} evaluation episode(s) of {label} were cut short: later rewards are missing."))


def comparison(section: Section, runs: list[Run]) -> None:
    hunter = hunter_env.is_hunter(runs[0].task)
    section.text("### Learning (Fig. 3)" if hunter else "### Learning")
    section.curves("learning", "Learning curves", runs)
    section.text("The final policy's return on fresh episodes of its training task:")
    section.task_table(runs, Run.score)
    section.text("The mean of the training curve, which is higher for a method that learns sooner:")
    section.task_table(runs, training_mean, tested_on=None)
    if hunter:
        over_all_tasks(section, runs)


def over_all_tasks(section: Section, runs: list[Run]) -> None:
    """One figure for each method that ran on all of several Hunter tasks."""
    rows, tasks = [], by_task(runs)
    for label, ours in group(run for run in runs if run.score() is not None).items():
        if 1 < len(tasks) == len(by_task(ours)):
            scores = [[normalised(run.score() or 0, task) for run in seeds] for task, seeds in by_task(ours).items()]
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
    runs = [run for run in runs if TEST_TASK not in (run.task, run.get("started_from", "env_id"))]
    if runs := [run for run in runs if run.score(TEST_TASK) is not None]:
        section.text(f"### {title}")
        section.curves(name, title, runs, tested_on=TEST_TASK)
        section.text(f"The final policy's return on {short(TEST_TASK)}, which it never saw:")
        section.task_table(runs, lambda run: run.score(TEST_TASK), TEST_TASK)


def dropped_objects(section: Section, runs: list[Run]) -> None:
    """Fig. 6. Runs form one line if their labels differ in p alone."""
    tasks = by_task(run for run in runs if run.dropped and run.score() is not None)
    section.text("### Dropped objects (Fig. 6)")
    runs = [
        run for run in runs if run.task in tasks and run.script in ("ocarl_ppo", "rrl_ppo") and run.score() is not None
    ]
    for axes, task in zip(section.panels("dropped", "Return as objects are dropped", len(tasks)), tasks, strict=True):
        for label, line in group(by_task(runs)[task], lambda run: re.sub(r", p = [\d.e-]+", "", run.label)).items():
            colour, points = section.colours.get(label, "black"), sorted(group(line, lambda run: run.dropped).items())
            scores = {p: [run.score() for run in seeds] for p, seeds in points}
            if line[0].script == "rrl_ppo":
                axes.axhline(np.array(scores[0]).mean(), color=colour, label=label)
            else:
                draw_points(axes, scores, colour, label)
        draw_references(axes, task)
        axes.set(title=short(task), xlabel="chance p that a detected object is dropped", ylabel="final return")
    section.task_table(runs, Run.score)


def disabled_modules(section: Section, questions: list[Run]) -> None:
    """Table 2, from --eval-only results."""
    tables = group(questions, lambda run: (run.label, run.task))
    tables = {key: runs for key, runs in tables.items() if any(run.args.get("disable_module") for run in runs)}
    if tables:
        section.text("### Disabled modules (Table 2)")
    for (label, task), runs in tables.items():
        columns = dict(sorted(group(runs, lambda run: run.args.get("disable_module") or "").items()))
        tests = [test for run in runs if run.args.get("disable_module") for test in run.result["eval"]]
        rows = []
        for test in dict.fromkeys(tests):
            seeds = [{run.seed: run.score(test) for run in x if run.score(test) is not None} for x in columns.values()]
            yardsticks = [f"{x:.2f}" for x in references(test).values()]
            rows.append([short(test), *(summary(x.values()) for x in seeds), *yardsticks])
        section.text(plain(f"{label}, trained on {short(task)}:"))
        names = [f"{module} disabled" if module else "All modules" for module in columns]
        section.table(["Tested on", *names, *(Markup(f"*{name}*") for name in references(task))], rows)


def crafter(section: Section, runs: list[Run]) -> None:
    methods = group(runs)
    section.text(
        "### Return and score (Table 1)", "The paper counts the final window; Crafter's protocol, all episodes."
    )
    keys = [("crafter", span, key) for span in ("final_window", "all") for key in ("return_mean", "score")]
    section.table(
        ["Method", "Return, final window", "Score, final window", "Return, all", "Score, all", "Final policy"],
        (
            [label, *(summary(run.get(*key) for run in seeds) for key in keys), summary(map(Run.score, seeds))]
            for label, seeds in methods.items()
        ),
    )
    section.text("### Learning (Fig. 8)")
    section.curves("learning", "Learning curves", runs)

    section.text("### Achievements (Fig. 4, Table 4)", "Success rates in percent, in the final window. Dots are seeds.")
    (axes,) = section.panels("achievements", "Success rates", 1, size=(12, 3.8))
    names, width, columns = [name.replace("_", " ") for name in hunter_env.ACHIEVEMENTS], 0.8 / len(methods), []
    for i, (label, seeds) in enumerate(methods.items()):
        found = filter(None, (run.get("crafter", "final_window", "success_rates") for run in seeds))
        rates = np.array([[x.get(name, 0) for name in hunter_env.ACHIEVEMENTS] for x in found]).reshape(-1, len(names))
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
    lines = ", ".join(f"{name} {x:.2f}" for name, x in references(task).items())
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
    section.curves(f"task-{stem}", "The task policy's return", runs, tested_on=task)
    columns = {"Before fine-tuning": at("pretraining", "eval", task, "return_mean"), "Final return": Run.score}
    columns |= {"Share of episodes with a reward": at("eval", task, "success_rate")}
    method_table(section, runs, "The task policy:", columns)


def fill(section: Section) -> None:
    describe(section)
    if hunter_env.is_hunter(section.runs[0].task) or section.runs[0].task == CRAFTER:
        claims(section)
    for task, runs in by_task(run for run in section.runs if run.get("measure_curves")).items():
        robot(section, task, runs)
    trained = [run for run in section.runs if not (run.question or run.get("measure_curves"))]
    whole = [run for run in trained if not (run.ablated or run.dropped)]
    model_free = [run for run in whole if run.script != "focus_dreamer" and not run.get("crafter")]
    world_models = by_task(run for run in whole if run.script == "focus_dreamer")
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
        runs = [run for run in trained if run.script == "ocarl_ppo" and run.task in tasks and not run.dropped]
        transfer(section, runs, "ablations", "Ablations (Fig. 7)")
        if runs:
            section.text("With parts of OCARL left out, the return on the training task:")
            section.task_table(runs, Run.score)
    disabled_modules(section, [run for run in section.runs if run.question])


# --------------------------------------------------------------------------------------------------- The paper's claims

HOLDS, CANNOT_TELL, FAILS = "holds", "cannot tell", "does not hold"
MIXED_TASKS = ("Hunter-Z1C0-Z0C1-v0", "Hunter-Z4C0-Z0C4-v0")
Z1C1, CRAFTER = "Hunter-Z1C1-v0", "Crafter-v0"
SIMPLE_TASKS = (MIXED_TASKS[0], Z1C1, MIXED_TASKS[1])
BASELINES = ("RRL", "SMORL", "PPO")
AS_GOOD = 0.1  # two returns are alike within this share of the way from random to scripted play
PROGRESS = 0.25  # a return shows progress beyond this share of the way from blind to scripted play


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


class Evidence:
    """A section's runs, by the names that the claims use."""

    def __init__(self, runs: list[Run]) -> None:
        self.cells = group(runs, lambda run: (run.name(), run.task, run.question))

    def runs(self, name: str, task: str, question: bool = False) -> list[Run]:
        """If the method ran with several settings, only the runs that follow their preset count."""
        rows = list(group(self.cells.get((name, task, question), ())).values())
        if len(rows) > 1:
            rows = [row for row in rows if row[0].follows_preset()]
        return rows[0] if len(rows) == 1 else []

    def final(self, name: str, task: str, tested_on: str | None = None) -> list[float]:
        return [x for run in self.runs(name, task) if (x := run.score(tested_on)) is not None]

    def learning(self, name: str, task: str) -> list[float]:
        return [x for run in self.runs(name, task) if (x := training_mean(run)) is not None]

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

    def without_module(self, module: str | None, tested_on: str) -> dict[int, float]:
        """Seed -> the return of OCARL, trained on Z4C4."""
        runs = [run for run in self.runs("OCARL", TEST_TASK, True) if run.args.get("disable_module") == module]
        return {run.seed: x for run in runs if (x := run.score(tested_on)) is not None}


def as_good() -> float:
    return AS_GOOD * (references(TEST_TASK)["scripted"] - references(TEST_TASK)["random"])


def progress() -> float:
    blind, scripted = (references(TEST_TASK)[name] for name in ("blind", "scripted"))
    return blind + PROGRESS * (scripted - blind)


def no_progress(evidence: Evidence, name: str, task: str) -> Condition:
    negated = [-x for x in evidence.final(name, task, TEST_TASK)]
    where = "on Z4C4" if task == TEST_TASK else f"from {short(task)} on Z4C4"
    return Condition(f"{progress():.2f} - {name}, {where}", difference(negated, -progress()))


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
    yield evidence.lead("RRL", "OCARL", TEST_TASK)._replace(least=-as_good())


def smorl_needs_few_objects(evidence: Evidence) -> Iterator[Condition]:
    for task in SIMPLE_TASKS:
        yield hardest(evidence.lead("SMORL", name, task) for name in ("RRL", "PPO"))
    yield no_progress(evidence, "SMORL", TEST_TASK)


def only_ocarl_transfers(evidence: Evidence) -> Iterator[Condition]:
    for task in SIMPLE_TASKS:
        found = difference(evidence.final("OCARL", task, TEST_TASK), progress())
        yield Condition(f"OCARL - {progress():.2f}, from {short(task)} on Z4C4", found)
    for task in SIMPLE_TASKS:
        yield hardest(no_progress(evidence, name, task) for name in BASELINES)


def transfer_matches_training(evidence: Evidence) -> Iterator[Condition]:
    found = difference(evidence.final("OCARL", Z1C1, TEST_TASK), evidence.final("OCARL", TEST_TASK))
    yield Condition("OCARL from Z1C1 - OCARL from Z4C4, on Z4C4", found, -as_good())


def both_parts_matter(evidence: Evidence) -> Iterator[Condition]:
    for part in ("OCMR", "OCAP"):
        for task in MIXED_TASKS:
            yield evidence.lead("OCARL", f"OCARL without {part}", task, TEST_TASK)


def degrades_gently(evidence: Evidence) -> Iterator[Condition]:
    for p in (0.25, 0.5):
        yield evidence.lead(f"OCARL, p = {p}", "RRL", Z1C1)


def modules_carry_behaviours(evidence: Evidence) -> Iterator[Condition]:
    for module, task in (("zombie", "Hunter-Z4C0-v0"), ("cow", "Hunter-Z0C4-v0")):
        whole, part = evidence.without_module(None, task), evidence.without_module(module, task)
        falls = [whole[seed] - part[seed] for seed in whole if seed in part]  # each agent against itself
        yield Condition(f"All modules - all but the {module}'s, on {short(task)}", difference(falls, 0))


def leads_on_crafter(evidence: Evidence) -> Iterator[Condition]:
    yield from map(evidence.crafter_lead, ("RRL", "SMORL"))


def method_gains_on_crafter(evidence: Evidence) -> Iterator[Condition]:
    yield from map(evidence.crafter_lead, ("PPO", "OCARL without OCAP", "OCARL without OCMR"))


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


def judge(runs: list[Run]) -> dict[str, list[Condition]]:
    """Each claim's conditions, for the labelled runs of one section."""
    rules = CRAFTER_CLAIMS if any(run.task == CRAFTER for run in runs) else CLAIMS
    return {claim: list(rule(Evidence(runs))) for claim, rule in rules.items()}


def claims_table(judged: dict[str, list[Condition]]) -> Iterator[Sequence[str]]:
    """The header, then a row for each condition."""
    yield "Claim", "Verdict", "Difference", "Must exceed", "Found (95% interval)", "This part"
    for claim, conditions in judged.items():
        opening = claim, Markup(f"**{hardest(conditions).verdict()}**")
        for condition in conditions:
            mean, low, high = condition.found
            interval = "one seed" if math.isnan(low) else f"{low:.2f} to {high:.2f}"
            found = "no runs" if math.isnan(mean) else f"{mean:.2f} ({interval})"
            yield *opening, condition.what, f"{condition.least:.3g}", found, condition.verdict()
            opening = "", Markup()


def claims(section: Section) -> None:
    """Only the claims for which the section has at least one interval."""
    judged = {
        claim: conditions
        for claim, conditions in judge(section.runs).items()
        if not all(math.isnan(x.found.low) for x in conditions)
    }
    if not judged:
        return
    section.text(
        "### The paper's claims",
        "A part holds if its whole interval exceeds its line, and does not if none of the interval does. A claim holds "
        "if all its parts do, and does not if one does not. A part that concerns several baselines shows the hardest.",
    )
    header, *rows = claims_table(judged)
    section.table(header, rows)


# ----------------------------------------------------------------------------------------------------------- The report


def composing(section: Section, flag: str, values: dict[Path, float]) -> None:
    """Whether agents that met zombies and cows only apart use both skills together, against a flag."""
    measures = {"return_mean": "return", "shot_rate": "share of zombies in line that it shoots"}
    measured = [run for run in section.runs if run.get("eval", TEST_TASK, "shot_rate") is not None]
    for task, runs in by_task(run for run in measured if run.task in MIXED_TASKS).items():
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
        draw_references(panels[0], TEST_TASK)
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
    having = [run for run in runs if type(run.settings.get(name)) in (int, float)]
    for game, ours in group(having, lambda run: hunter_env.game_of(run.task)).items():
        ours = [replace(run) for run in ours]  # copies, to be labelled anew
        fill_in_settings(ours)
        values = {run.path: run.settings.pop(name) for run in ours}
        for run in ours:
            run.dropped = 0 if name == "drop_prob" else run.dropped
        for run in ours:
            run.label = label_of(run, ours)
        section = Section(game, "against", 0, ours)
        section.lines = [f"## {plain(game)}: the final return against {code(flag)}", ""]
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
            draw_references(axes, test)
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


def write_tidy_tables(runs: list[Run], out: Path) -> None:
    """runs.csv has a row for each run and task, and curves.csv one for each point of a curve."""
    scores, points = [], []
    for run in runs:
        which = {"label": run.label, "script": run.script, "trained_on": run.task, "seed": run.seed}
        which |= {"steps": run.result["steps"], "folder": str(run.path.parent)}
        asked = {"eval_only": run.question, "disable_module": run.args.get("disable_module")}
        for task, score in run.result["eval"].items():
            found = {key: score.get(key) for key in ("return_mean", "return_se", "episodes", "clear_rate")}
            row = which | {"tested_on": task} | found | asked
            scores.append(row | {name: x for name, x in run.settings.items() if name not in row})
        for task in (None, *run.result.get("eval_curves", {})):
            curve = {"curve": "evaluation" if task else "training", "tested_on": task or run.task}
            points += [which | curve | {"step": step, "return": x} for step, x in run.curve(task).items()]
    write_csv(out / "runs.csv", scores)
    write_csv(out / "curves.csv", points)


@matplotlib.rc_context({"text.parse_math": False})  # a label's $ is a dollar
def write_report(folders: Sequence[Path], out: Path, against: str | None = None) -> Path:
    """Write `out`/report.md with its figures and CSV files, and return its path."""
    for folder in folders:
        if not folder.is_dir():
            raise SystemExit(f"{folder} is not a folder")
    runs, notes = find_runs(folders)
    sections = []
    for protocol, ours in by_protocol(runs).items():
        sections.append(Section(protocol.game, protocol.preset or "no", protocol.steps, label_runs(ours, notes)))
        fill(sections[-1])
    for note in notes:
        print(note.replace("`", ""))
    if not runs:
        raise SystemExit(f"there is no finished run of an agent under {', '.join(map(str, folders))}")
    counted = [run for section in sections for run in section.runs]
    if against:
        sections += against_flag(counted, against)

    command = ["python", "ocarl_report.py", *map(str, folders), *([f"--against={against}"] if against else [])]
    lines = ["# Report", "", f"Written by {code(shlex.join(command))}.", ""]
    lines += ["A cell gives the mean over seeds ± its 95% interval (Student's t), then each seed; a lone figure is one"]
    lines += ["seed. In a figure, thin lines are seeds and bands are the same intervals, from three seeds on."]
    lines += ["Hunter's random, blind and scripted policies each play 4,000 episodes.", ""]
    if notes:
        lines += ["## Left out", "", *(f"- {note}" for note in notes), ""]
    out.mkdir(parents=True, exist_ok=True)
    for section in sections:
        lines += section.lines
        for name, figure in section.figures.items():
            save_figure(figure, out / name)
    write_tidy_tables(counted, out)
    (out / "report.md").write_text("\n".join(lines), encoding="utf-8")
    print(f"Wrote {out / 'report.md'}")
    return out / "report.md"


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    try:
        write_report(args.folders or Args.folders, args.out, args.against)
    except OSError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
