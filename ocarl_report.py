"""Tables and figures from the result.json files of finished runs.

    python ocarl_report.py runs --out runs/report
    python ocarl_report.py results/quick results/ablations results/paper results/crafter results/focus --out docs/report

Runs are averaged only if they differ in nothing but the seed. Each game, preset and number of steps gets a section,
with those of the paper's tables and figures for which it has runs.
"""

import functools
import json
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

import hunter_env

FORMAT = 1  # the newest result.json that this script reads
METHODS = {"focus_dreamer": "FOCUS", "ocarl_ppo": "OCARL", "rrl_ppo": "RRL", "smorl_ppo": "SMORL", "cnn_ppo": "PPO"}
METHODS |= {"crafter_random": "Random"}
COLOURS = {"OCARL": "#d55e00", "RRL": "#0072b2", "SMORL": "#009e73", "PPO": "#8c510a", "Random": "#777777"}
COLOURS |= {"OCARL without OCAP": "#cc79a7", "OCARL without OCMR": "#56b4e9"}
SPARE_COLOURS = ("#6a3d9a", "#e69f00", "#17becf", "#e7298a", "#66a61e", "#000000")
TEST_TASK = "Hunter-Z4C4-v0"
FREE = ("env_id", "seed", "device", "run_dir", "save_every", "eval_", "capture_video", "disable_module")  # not settings
NAMED = ("ocap", "ocmr", "drop_prob", "method", "masks")  # settings that a label always spells out


@dataclass
class Args:
    """Write Markdown tables and figures from every result.json under some folders."""

    folders: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs"),)  # where to look for runs, at any depth
    out: Path = Path("runs/report")  # the folder for report.md and its figures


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
        self.settings |= {"masks": self.result.get("masks")}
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

    def name(self) -> str:
        name = {"dreamer": "Dreamer", "random": "FOCUS exploring at random"}.get(self.args.get("method"))
        name = name or METHODS.get(self.script, self.script)
        name += "".join(f" without {part.upper()}" for part in ("ocap", "ocmr") if not self.args.get(part, True))
        name += {"true grid": ", true masks", "detector": ", SPACE masks"}.get(self.settings["masks"], "")
        return name + (f", p = {self.dropped:g}" if self.dropped else "")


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
        numbers = [run.seed, run.steps, run.dropped, *(score["return_mean"] for score in result["eval"].values())]
        numbers += [x for curve in curves for point in curve for x in (point[0], point[1])]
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


def find_runs(folders: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs under these folders, and a line for each that is unfinished or damaged."""
    runs: list[Run] = []
    notes = []
    marks = (path for top in folders for x in ("result.json", "checkpoint.pt", "log.txt") for path in top.rglob(x))
    for folder in sorted({mark.parent.resolve(): mark.parent for mark in marks}.values()):
        if not (folder / "result.json").exists():
            notes.append(f"`{folder}` is unfinished: it has no result.json.")
            continue
        try:
            runs += filter(None, [read_run(folder / "result.json")])
        except ValueError as error:
            notes.append(f"`{folder / 'result.json'}` cannot be used: {error}.")
    return runs, notes


def label_runs(runs: list[Run], notes: list[str]) -> list[Run]:
    """Label a section's runs, with every setting on which runs of one name disagree. Drop repeats of a seed."""
    kept: dict[tuple[Any, ...], Run] = {}
    for run in runs:
        others = [other.settings for other in runs if other.script == run.script]
        namesakes = [other.settings for other in runs if other.name() == run.name()]
        differing = [  # a detector's path matters only between runs that both have masks from one
            f"{name}={value}"
            for name, value in run.settings.items()
            if name not in NAMED
            and any(x.get(name) != value for x in (namesakes if name == "detector" and run.get("masks") else others))
        ]
        run.label = run.name() + (f" ({', '.join(differing)})" if differing else "")
        asked = (run.args.get("disable_module"), *run.result["eval"]) if run.question else None
        if (first := kept.setdefault((run.label, run.task, run.seed, asked), run)) is not run:
            notes.append(f"`{run.path}` repeats the settings and seed of `{first.path}`, and is not counted again.")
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
    if len(known) < 2:
        return f"{known[0]:.{digits}f}" if len(known) else "-"
    singles = f" ({', '.join(f'{x:.{digits}f}' for x in known)})" if seeds else ""
    return f"{known.mean():.{digits}f} ± {half_interval(known):.{digits}f}{singles}"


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


def short(task: str) -> str:
    return task.removeprefix("Hunter-").removesuffix("-v0").replace("-Z", "/Z") if hunter_env.is_hunter(task) else task


class Section:
    """The Markdown and figures of the runs that share a game, a preset and a number of steps."""

    def __init__(self, game: str, preset: str, steps: int, runs: list[Run]) -> None:
        self.stem, self.runs = hunter_env.file_name(f"{game}-{preset}-{steps}").lower(), runs
        self.lines = [f"## {game}, {preset} preset, {steps:,} steps", ""]
        self.figures: dict[str, Figure] = {}
        spare = [label for label in group(run for run in runs if not run.dropped) if label not in COLOURS]
        self.colours = COLOURS | {label: SPARE_COLOURS[i % len(SPARE_COLOURS)] for i, label in enumerate(spare)}

    def text(self, *paragraphs: str) -> None:
        self.lines += [line for paragraph in paragraphs for line in (paragraph, "")]

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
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
                rows.append([f"*{name}*", *(f"{references(tested_on or task)[name]:.2f}" for task in tasks)])
        self.table(["Trained on", *map(short, tasks)], rows)

    def panels(self, name: str, caption: str, count: int, size: tuple[float, float] = (3.3, 3.1)) -> list[Axes]:
        columns, rows = min(count, 4), math.ceil(count / 4)
        figure = Figure((max(6.5, size[0] * columns), size[1] * rows + 0.2), layout="constrained")
        file = f"{self.stem}-{name}.png"
        self.figures[file] = figure
        self.text(f"![{caption}]({file})")
        return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]

    def curves(self, name: str, caption: str, runs: list[Run], tested_on: str | None = None) -> None:
        """A panel for each training task: thin lines for seeds, their mean, and its interval as a band."""
        tasks = by_task(runs)
        for axes, (task, ours) in zip(self.panels(name, caption, len(tasks)), tasks.items(), strict=True):
            bands = []
            for label, seeds in group(ours).items():
                colour = self.colours.get(label, "black")
                curves = [run.curve(tested_on) for run in seeds]
                steps = sorted(set.intersection(*map(set, curves)))
                values = np.array([[curve[step] for step in steps] for curve in curves])
                if len(curves) > 1:
                    for curve in curves:
                        axes.plot(list(curve), list(curve.values()), color=colour, linewidth=0.5, alpha=0.6)
                axes.plot(steps, values.mean(0), color=colour, linewidth=1.8, label=label)
                if len(curves) > 2:
                    bands.append((steps, values.mean(0), half_interval(values), colour))
            draw_references(axes, tested_on or task)
            axes.set_ylim(axes.get_ylim())  # the band of a few seeds can be wider than the game's whole range
            for steps, mean, half, colour in bands:
                axes.fill_between(steps, mean - half, mean + half, color=colour, alpha=0.12, linewidth=0)
            axes.set(title=short(task) + (f" → {short(tested_on)}" if tested_on not in (None, task) else ""))
            axes.set(xlabel="steps", ylabel="return in evaluation" if tested_on else "return in training", xlim=0)
            axes.xaxis.set_major_formatter(lambda x, _: f"{x / 1e6:g}M" if x >= 1e6 else f"{x / 1e3:g}k" if x else "0")
            axes.locator_params("x", nbins=5)


def draw_references(axes: Axes, task: str) -> None:
    for (name, value), style in zip(references(task).items(), (":", "-.", "--"), strict=False):
        axes.axhline(value, color="0.35", linestyle=style, linewidth=0.9, label=name)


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
            mean, low, high = interquartile_mean([seeds[:count] for seeds in scores])
            interval = f"{low:.2f} to {high:.2f}" if count > 1 else "-"
            rows.append([label, f"{mean:.2f}", interval, str(count * len(scores))])
    if rows:
        section.text(
            "The interquartile mean of final returns over these tasks, with random play at 0 and scripted at 1:"
        )
        section.table(["Method", "IQM", "95% bootstrap interval", "Runs"], rows)


def transfer(section: Section, runs: list[Run], name: str, title: str) -> None:
    if runs := [run for run in runs if run.task != TEST_TASK and run.score(TEST_TASK) is not None]:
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
            values = [np.array([run.score() for run in seeds]) for _, seeds in points]
            if line[0].script == "rrl_ppo":
                axes.axhline(values[0].mean(), color=colour, label=label)
                continue
            halves = [float(half_interval(x)) if len(x) > 1 else 0 for x in values]
            axes.errorbar(
                [p for p, _ in points], [x.mean() for x in values], halves, color=colour, capsize=3, label=label
            )
            axes.plot([run.dropped for run in line], np.array([run.score() for run in line]), ".", color=colour)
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
        section.text(f"{label}, trained on {short(task)}:")
        names = [f"{module} disabled" if module else "All modules" for module in columns]
        section.table(["Tested on", *names, *(f"*{name}*" for name in references(task))], rows)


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


def focus(section: Section, task: str, runs: list[Run]) -> None:
    """FOCUS and its baselines, beside any other method that had the same steps."""
    methods = group(runs)

    def add(caption: str, columns: dict[str, Callable[[Run], float | None]], digits: int = 2) -> None:
        rows = [[x, *(summary(map(f, seeds), digits) for f in columns.values())] for x, seeds in methods.items()]
        if rows := [row for row in rows if set(row[1:]) != {"-"}]:
            section.text(caption)
            section.table(["Method", *columns], rows)

    def at(*keys: str) -> Callable[[Run], float | None]:
        return lambda run: run.get(*keys)

    def per_100_steps(key: str) -> Callable[[Run], float | None]:
        return lambda run: (x := run.get("pretraining", "interactions")) and 100 * x[key] / x["steps"]

    section.text(f"### World models on {short(task)}")
    section.curves(f"focus-{hunter_env.file_name(task)}", "The task policy's return", runs, tested_on=task)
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
    keys = {"Explorer": "explorer", "Uniform actions": "uniform", "s.e. of the gap": "gap_se"}
    add("Imagined exploration reward:", {name: at("pretraining", "imagined_reward", x) for name, x in keys.items()}, 3)
    columns = {"Cows an episode": at("pretraining", "interactions", "cows_eaten")}
    columns |= {"Cows in 100 steps": per_100_steps("cows_eaten"), "Zombies in 100 steps": per_100_steps("zombies_shot")}
    columns |= {"Cells visited": at("pretraining", "interactions", "cells_visited")}
    add("What the exploration policy does in the game at the end of pre-training:", columns)


def fill(section: Section) -> None:
    describe(section)
    trained = [run for run in section.runs if not run.question]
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


# ----------------------------------------------------------------------------------------------------------- The report


def write_report(folders: Sequence[Path], out: Path) -> Path:
    """Write `out`/report.md and its figures, and return its path."""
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

    lines = ["# Report", "", f"Written by `python ocarl_report.py {shlex.join(map(str, folders))}`.", ""]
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
    (out / "report.md").write_text("\n".join(lines), encoding="utf-8")
    print(f"Wrote {out / 'report.md'}")
    return out / "report.md"


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    try:
        write_report(args.folders or Args.folders, args.out)
    except OSError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
