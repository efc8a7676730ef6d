"""Rewrites the tables of the README and the docs from results/: `python tools/tables.py`.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. The function NAME yields its header, then its rows.
"""

import functools
import importlib
import itertools
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
import ocarl_ppo  # noqa: E402
import ocarl_report  # noqa: E402
from ocarl_report import METHODS, ROBOT_METHODS, references, short, summary  # noqa: E402
from tools import claims as rules  # noqa: E402

Rows = Iterator[Sequence[Any]]
Result = dict[str, Any]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TASKS = MIX_1, Z1C1, MIX_4, Z4C4 = tuple(f"Hunter-{x}-v0" for x in ("Z1C0-Z0C1", "Z1C1", "Z4C0-Z0C4", "Z4C4"))
SCRIPTS = OCARL, RRL, SMORL, CNN = "ocarl_ppo", "rrl_ppo", "smorl_ppo", "cnn_ppo"
FOLDERS = {"paper": ["paper"], "impala": ["impala"], "quick": ["quick", "ablations"]}  # of each preset's runs
HEADLINE = {short(task): (task, task) for task in (Z1C1, Z4C4)}  # a column's title -> trained on, tested on
HEADLINE |= {f"{short(task)} → Z4C4": (task, Z4C4) for task in (Z1C1, MIX_1, MIX_4)}
Z4C0, Z0C4 = rules.ALONE.values()
PAPER_MODULES = {(Z4C0, None): "8.27", (Z4C0, "zombie"): "1.17", (Z4C0, "hunter"): "-"}  # Table 2
PAPER_MODULES |= {(Z0C4, None): "8.29", (Z0C4, "cow"): "4.90", (Z0C4, "hunter"): "-"}
CARRIES = 0.25  # a module carries a behaviour if the return falls by this share without it
CRAFTER_PAPER = {"OCARL": 12.31, "RRL": 4.22, "SMORL": 3.94}  # Table 1
CRAFTER_PUBLISHED = {
    "OCARL": f"{CRAFTER_PAPER['OCARL']}: the last 1M of 25M steps (the paper)",
    "OCARL without OCAP": "-",
    "OCARL without OCMR": "-",
    "RRL": f"{CRAFTER_PAPER['RRL']}: the last 1M of 25M steps (the paper)",
    "SMORL": f"{CRAFTER_PAPER['SMORL']}: the last 1M of 25M steps (the paper)",
    "PPO": "4.6: all of 1M steps (Hafner 2022)",
    "Random": "1.6: all of 1M steps (Hafner 2022)",
    "Object-centric self-attention": "11.1: all of 1M steps (Stanić et al. 2022)",
    "PPO with an LSTM": "12.1: all of 1M steps (Stanić et al. 2022)",
    "PPO with a large ResNet": "15.6: all of 1M steps (Moon et al. 2023)",
    "Achievement Distillation": "21.8: all of 1M steps (Moon et al. 2023)",
}
CRAFTER_SOAP = "--preset crafter --optimizer soap --learning-rate 1.5e-3"
# The ending of each trial's folders, and its edit of the script.
CRAFTER_TRIALS = dict.fromkeys(("apart", "base", "epochs2", "lr7e-4", "lr3e-3", "horizon"), "")
CRAFTER_TRIALS |= dict.fromkeys(("entropy", "entropy4", "no-ocmr"), "")
CRAFTER_TRIALS["merge"] = ", and `merge_dims=True` in `make_optimizer`"
CRAFTER_TRIALS["wide"] = ", and `FEATURES = 64` and `HIDDEN = 128`"
CRAFTER_TRIALS["summary"] = ", and 256 outputs of each f_c, to which Z-hat is padded with zeros"


def results(pattern: str) -> list[Result]:
    """The JSON files, or the results in the folders, that match under results/."""
    paths = sorted((ROOT / "results").glob(pattern if pattern.endswith(".json") else f"{pattern}/result.json"))
    if not paths:
        raise SystemExit(f"there is no result in results/{pattern}")
    return [json.loads(path.read_bytes()) for path in paths]


# --------------------------------------------------------------------------------------------------------------- Hunter


@functools.cache
def published(preset: str) -> list[ocarl_report.Run]:
    """The runs on Hunter that have a preset's own steps."""
    runs, notes = ocarl_report.find_runs([ROOT / "results" / name for name in FOLDERS[preset]])
    steps = ocarl_ppo.PRESETS[preset].get("total_timesteps", ocarl_ppo.Settings.total_timesteps)
    return ocarl_report.label_runs([run for run in runs if run.steps == steps], notes)


def headline() -> Rows:
    columns = HEADLINE.values()
    crafter = {
        name: summary((run.get("crafter", "all", "score") for run in runs), seeds=False)
        for name, runs in ocarl_report.group(crafter_runs()).items()
    }
    yield "Preset", "Method", *HEADLINE, "Crafter"
    for preset, scores in (("impala", {}), ("quick", crafter)):
        evidence = rules.Evidence(published(preset), references(Z4C4))
        for name in (METHODS[script] for script in SCRIPTS):
            cells = [summary(evidence.final(name, *column), seeds=False) for column in columns]
            if set(cells) != {"-"}:
                yield f"`{preset}`", name, *cells, scores.get(name, "-")
    for policy in ("random", "scripted"):
        cells = [f"{references(tested_on)[policy]:.2f}" for _, tested_on in columns]
        yield "", f"*{policy}*", *cells, crafter.get(policy.title(), "-")


def verdicts(runs: list[ocarl_report.Run]) -> Rows:
    yield "Claim", "Verdict", "The part that decides it", "Must exceed", "Found (95% interval)"
    for claim, conditions in rules.judge(runs, references(Z4C4)).items():
        part = rules.hardest(conditions)
        found = "{:.2f} ({:.2f} to {:.2f})".format(*part.found)
        yield claim, f"**{part.verdict()}**", part.what, f"{part.least:.3g}", found


def in_short(conditions: list[rules.Condition]) -> str:
    """A claim's verdict or, if runs are missing for one, that."""
    verdict = rules.hardest(conditions).verdict()
    if verdict != rules.CANNOT_TELL:
        return f"**{verdict}**"
    return "runs missing" if any(math.isnan(x.found.mean) for x in conditions) else verdict


def claims() -> Rows:
    judged = [rules.judge(published(preset), references(Z4C4)) for preset in FOLDERS]
    yield "Claim", "Full length", "`impala`", "`quick`"
    for claim in rules.CLAIMS:
        yield claim, *(in_short(column[claim]) for column in judged)


def parts() -> Rows:
    evidence = {preset: rules.Evidence(published(preset), references(Z4C4)) for preset in ("impala", "quick")}
    columns = [(preset, task) for preset in evidence for task in rules.MIXED_TASKS]
    yield "On Z4C4", *(f"`{preset}`, from {short(task)}" for preset, task in columns)
    for name in ("OCARL", "OCARL without OCAP", "OCARL without OCMR", "RRL"):
        yield name, *(summary(evidence[preset].final(name, task, Z4C4), seeds=False) for preset, task in columns)


def dropped() -> Rows:
    columns = [rules.Evidence(published(preset), references(Z4C4)) for preset in ("impala", "quick")]
    yield "On Z1C1", "`impala`", "`quick`"
    for name in ("OCARL", *(f"OCARL, p = {p}" for p in (0.25, 0.5, 0.75, 1)), "RRL"):
        yield name, *(summary(evidence.final(name, Z1C1), seeds=False) for evidence in columns)


def search() -> Rows:
    """The quick preset's, with a column for each value tried."""
    columns = {f"Rate {rate}": f"lr{rate}" for rate in ("5e-4", "1e-3", "2e-3")}
    columns |= {f"Entropy {bonus}": f"ent{bonus}" for bonus in (0.03, 0.11)}
    yield "On Z4C4, seeds 11 and 12", *columns
    for script in SCRIPTS:
        cells = (results(f"search/{MIX_4}__{script}__*__{variant}") for variant in columns.values())
        yield METHODS[script], *(", ".join(f"{run['eval'][Z4C4]['return_mean']:.1f}" for run in x) for x in cells)


def single_runs(rows: list[tuple[str, Result]]) -> Rows:
    """A row for each run, beside its flags."""
    yield "Method", "Trained on", "Flags", "Its own task", "Z4C4", "Shots"
    for flags, run in rows:
        task, shots = run["args"]["env_id"], run["eval"][Z4C4]["shot_rate"]
        scores = (f"{run['eval'][test]['return_mean']:.2f}" for test in (task, Z4C4))
        yield METHODS[run["script"]], short(task), f"`{flags}`" if flags else "none", *scores, f"{shots:.0%}"


def as_typed(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return ocarl_ppo.flag(name if value else f"no_{name}")
    return f"{ocarl_ppo.flag(name)} {value}"


def paper_runs(whole: bool) -> list[tuple[str, Result]]:
    """Those of the paper's length, or the shorter ones, each beside the flags that change a default."""
    rows = []
    for run in results("paper/*"):
        changed = ocarl_ppo.changes(ocarl_ppo.stored_args(run), ocarl_ppo.Args(env_id=run["args"]["env_id"]))
        if whole == ("total_timesteps" not in changed):
            rows.append((" ".join(as_typed(name, x) for name, x in changed.items()), run))
    return rows


def full_length() -> Rows:
    yield from single_runs(paper_runs(whole=True))


def other_settings() -> Rows:
    rows = []
    for pattern, flags in {"ent1": "--ent-coef 0.01", "lr5e-4-ent2": "--ent-coef 0.02 --learning-rate 5e-4"}.items():
        rows.append((f"--preset impala {flags} --seed 11", results(f"search/*__impala-{pattern}")[0]))
    yield from single_runs(rows + paper_runs(whole=False))


def modules() -> Rows:
    """A column for the agents of each preset and training task."""
    columns: dict[str, dict[tuple[str, str | None], dict[int, float]]] = {}
    for preset in FOLDERS:
        evidence = rules.Evidence(published(preset), references(Z4C4))
        for task in (task for task in reversed(TASKS) if evidence.runs("OCARL", task, question=True)):
            found = {(test, module): evidence.without_module(module, test, task) for test, module in PAPER_MODULES}
            columns[f"`{preset}`, from {short(task)}"] = found
    yield "Tested on", "Disabled", "The paper's, from Z4C4", *columns
    for (test, module), theirs in PAPER_MODULES.items():
        seeds = (x[test, module].values() for x in columns.values())
        ours = (f"{mean(x):.1f} ({min(x):.1f} to {max(x):.1f})" for x in seeds)
        yield short(test), module or "none", theirs, *ours
    counts = []
    for x in columns.values():
        falls = [
            all(x[test, kind][seed] <= (1 - CARRIES) * x[test, None][seed] for kind, test in rules.ALONE.items())
            for seed in x[Z4C0, None]
        ]
        counts.append(f"{sum(falls)} of {len(falls)}")
    yield "Agents that reason as the paper's", "", "", *counts


def skeletons() -> Rows:
    yield "Agent, trained on Z1C1", "Zombies look like", "Z1C1", "Z4C4"
    for agent, look, folder in (
        ("shipped", "zombies", "shipped/all-modules"),
        ("shipped", "skeletons", "skeletons/shipped"),
        ("new, with a new detector", "skeletons", "skeletons/agent"),
    ):
        yield agent, look, *(f"{score['return_mean']:.2f}" for score in results(folder)[0]["eval"].values())


# -------------------------------------------------------------------------------------------------------------- Crafter


def crafter_runs(steps: int = 1_000_000) -> list[ocarl_report.Run]:
    runs, notes = ocarl_report.find_runs([ROOT / "results/crafter"])
    return ocarl_report.label_runs([run for run in runs if run.steps == steps], notes)


def crafter_scores() -> Rows:
    figures = ("all", "score"), ("final_window", "score")
    ours = ocarl_report.group(crafter_runs()) | {"OCARL, 5M steps, one seed": crafter_runs(5_000_000)}
    yield "Method", "Score, all episodes", "Score, last tenth", "Published score"
    for name in CRAFTER_PUBLISHED | ours:
        cells = (summary((run.get("crafter", *x) for run in ours.get(name, ())), seeds=False) for x in figures)
        yield name, *cells, CRAFTER_PUBLISHED.get(name, "-")


def crafter_search() -> Rows:
    """A row for each trial, with the flags that it adds to CRAFTER_SOAP."""
    yield "Method", "Added flags", "Score, all episodes", "Score, last tenth"
    for name, (variant, edit) in itertools.product(SCRIPTS, CRAFTER_TRIALS.items()):
        pattern = f"crafter-search/*__{name}__*__{variant}"
        if any((ROOT / "results").glob(pattern)):
            runs, script = results(pattern), importlib.import_module(name)
            start = script.parse_args([*CRAFTER_SOAP.split(), "--seed", str(runs[0]["args"]["seed"])])
            flags = " ".join(as_typed(*x) for x in script.changes(script.stored_args(runs[0]), start).items())
            scores = (", ".join(f"{run['crafter'][x]['score']:.2f}" for run in runs) for x in ("all", "final_window"))
            yield METHODS[name], f"`{flags}`{edit}" if flags else "none", *scores


def crafter_claims() -> Rows:
    yield from verdicts(crafter_runs())


# ---------------------------------------------------------------------------------------------------------------- FOCUS

FOCUS_RUNS = {
    "FOCUS, true masks": "focus_dreamer__?",
    "FOCUS, SPACE's masks": "focus_dreamer__?__detector",
    "Random exploration, true masks": "focus_dreamer__?__random",
    "Dreamer": "focus_dreamer__?__dreamer",
    "OCARL": "ocarl_ppo__?",
}


def focus_runs(name: str) -> list[Result]:
    return results(f"focus/{Z4C4}__{FOCUS_RUNS[name]}")


def over_seeds(runs: list[Result], *keys: str, scale: float = 1) -> str:
    """The mean and the interval of the figure under those keys, if the runs have it."""
    figures: list[Any] = list(runs)
    for key in keys:
        figures = [figure[key] for figure in figures if figure and key in figure]
    return summary((scale * figure for figure in figures), seeds=False)


def focus_on_hunter() -> Rows:
    columns: dict[str, tuple[str, ...]] = {
        "Explorer's cows an episode": ("pretraining", "interactions", "cows_eaten"),
        "Predicted reward for a cow": ("eval", Z4C4, "rewards", "cow", "predicted"),
        "Pixel error of a zombie": ("eval", Z4C4, "pixel_error", "posterior", "zombie"),
        "Final return": ("eval", Z4C4, "return_mean"),
    }
    yield "Method", *columns
    for name in FOCUS_RUNS:
        yield name, *(over_seeds(focus_runs(name), *keys) for keys in columns.values())


# ------------------------------------------------------------------------------------------------------------ The robot

FETCH_PUSH = "gymnasium_robotics:FetchPush-v4"


def robot_runs(method: str) -> list[Result]:
    return results(f"robot/*__{method}")


def robot() -> Rows:
    yield "Method", "Contact (% of steps)", "Displacement (m)", "IoU of a moved cube", "Final return, seeds 1 to 3"
    for method, name in ROBOT_METHODS.items():
        runs, explorer = robot_runs(method), ("pretraining", "explorer")
        yield (
            name,
            over_seeds(runs, *explorer, "contact_rate", scale=100),
            over_seeds(runs, *explorer, "positional_displacement"),
            over_seeds(runs, *explorer, "iou", "moved"),
            summary((run["eval"][FETCH_PUSH]["return_mean"] for run in runs), digits=1),
        )


# ---------------------------------------------------------------------------------------------------------- Other games


def other_games() -> Rows:
    yield "Game", "Method", "Return, then each seed's"
    for game, pattern in (("MiniGrid", "minigrid/*"), ("Breakout", "minatar/*")):
        for script in SCRIPTS:
            runs = [run for run in results(pattern) if run["script"] == script]
            if runs:
                yield game, METHODS[script], summary(x["return_mean"] for run in runs for x in run["eval"].values())
        ours = results(f"{pattern}ocarl_ppo__*")
        yield game, "*random*", summary(x["random"] for run in ours for x in run["references"].values())


def small_objects() -> Rows:
    yield "Game", "Pictures", "Flags of `space_pretrain.py`", "Share of objects found", "Boxes a frame"
    for run in results("small-objects/*.json"):
        found = ", ".join(f"{kind}: {share:.2f}" for kind, share in run["recall"].items())
        yield (
            run["game"],
            run["pictures"],
            f"`{run['flags']}`" if run["flags"] else "none",
            found,
            f"{run['boxes_per_frame']:.1f}",
        )


# ---------------------------------------------------------------------------------------------------------------- Speed


def speed() -> Rows:
    yield "Figure", "Median", "Range"
    for run in results("speed/*.json"):
        for name, values in run["figures"].items():
            digits = 2 if max(values) < 50 else 0
            yield name, f"{median(values):,.{digits}f}", f"{min(values):,.{digits}f} to {max(values):,.{digits}f}"


# ------------------------------------------------------------------------------------------------------------ The pages

ALL_TABLES = (
    headline,
    claims,
    full_length,
    parts,
    dropped,
    search,
    other_settings,
    modules,
    skeletons,
    crafter_scores,
    crafter_claims,
    crafter_search,
    focus_on_hunter,
    robot,
    other_games,
    small_objects,
    speed,
)
TABLES = {table.__name__: table for table in ALL_TABLES}


def markdown(name: str) -> str:
    header, *rows = ("| " + " | ".join(map(str, row)) + " |" for row in TABLES[name]())
    return "\n".join(
        [f"<!-- table: {name} -->", header, "|" + "---|" * (header.count("|") - 1), *rows, "", "<!-- end -->"]
    )


def rewritten(text: str) -> str:
    return re.sub(r"(?ms)^<!-- table: (\w+) -->$.*?^<!-- end -->", lambda found: markdown(found[1]), text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8")), encoding="utf-8")
