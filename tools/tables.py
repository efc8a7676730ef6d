"""Rewrites the tables of the README and the docs from results/: `python tools/tables.py`.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. The function NAME yields its header, then its rows.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
import ocarl_report  # noqa: E402
from ocarl_report import METHODS, ROBOT_METHODS, references, short, summary  # noqa: E402
from tools import claims as rules  # noqa: E402

Rows = Iterator[Sequence[Any]]
Result = dict[str, Any]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TASKS = MIX_1, Z1C1, MIX_4, Z4C4 = tuple(f"Hunter-{x}-v0" for x in ("Z1C0-Z0C1", "Z1C1", "Z4C0-Z0C4", "Z4C4"))
SCRIPTS = OCARL, RRL, SMORL, CNN = "ocarl_ppo", "rrl_ppo", "smorl_ppo", "cnn_ppo"
PAPER_MODULES = {"none": (8.27, 8.29), "zombie": (1.17, 8.13), "cow": (8.32, 4.90)}  # Table 2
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


def results(pattern: str) -> list[Result]:
    """The JSON files, or the results in the folders, that match under results/."""
    paths = sorted((ROOT / "results").glob(pattern if pattern.endswith(".json") else f"{pattern}/result.json"))
    if not paths:
        raise SystemExit(f"there is no result in results/{pattern}")
    return [json.loads(path.read_bytes()) for path in paths]


def hunter_runs(script: str, task: str, variant: str = "") -> list[Result]:
    return results(f"ablations/{task}__{script}__?__{variant}" if variant else f"quick/{task}__{script}__?")


def returns(script: str, task: str, tested_on: str = "", variant: str = "") -> list[float]:
    return [run["eval"][tested_on or task]["return_mean"] for run in hunter_runs(script, task, variant)]


# --------------------------------------------------------------------------------------------------------------- Hunter


def headline() -> Rows:
    columns = [(Z1C1, Z1C1), (Z4C4, Z4C4), *((task, Z4C4) for task in (Z1C1, MIX_1, MIX_4))]
    crafter = {
        name: summary((run.get("crafter", "all", "score") for run in runs), seeds=False)
        for name, runs in ocarl_report.group(crafter_runs()).items()
    }
    yield "Method", *(short(task) if task == test else f"{short(task)} → Z4C4" for task, test in columns), "Crafter"
    for script in SCRIPTS:
        cells = (summary(returns(script, *column), seeds=False) for column in columns)
        yield METHODS[script], *cells, crafter[METHODS[script]]
    for policy in ("random", "scripted"):
        cells = (f"{references(tested_on)[policy]:.2f}" for _, tested_on in columns)
        yield f"*{policy}*", *cells, crafter.get(policy.title(), "-")


def verdicts(runs: list[ocarl_report.Run]) -> Rows:
    yield "Claim", "Verdict", "The part that decides it", "Must exceed", "Found (95% interval)"
    for claim, conditions in rules.judge(runs, references(Z4C4)).items():
        part = rules.hardest(conditions)
        found = "{:.2f} ({:.2f} to {:.2f})".format(*part.found)
        yield claim, f"**{part.verdict()}**", part.what, f"{part.least:.3g}", found


def claims() -> Rows:
    runs, notes = ocarl_report.find_runs([ROOT / "results/quick", ROOT / "results/ablations"])
    yield from verdicts(ocarl_report.label_runs(runs, notes))


def other_settings() -> Rows:
    yield "Method", "Trained on", "Flags", "Seeds", "Its own task", "Z4C4", "Shots"
    studies = {
        "entropy/*__ent0.01": "--preset quick --ent-coef 0.01",
        "entropy/*__ent0.12": "--preset quick --ent-coef 0.12",
    }
    studies["longer/*"] = "--preset quick --total-timesteps 2e6"
    rows = [
        (flags, [run for run in results(x) if run["script"] == script])
        for x, flags in studies.items()
        for script in (OCARL, RRL)
    ]
    rows += [("--preset impala", results(f"impala/{Z1C1}__{script}__?__impala")) for script in (OCARL, RRL)]
    for run in results("paper/*"):
        rows.append((f"--total-timesteps {run['steps']}" + " --bfloat16" * run["args"].get("bfloat16", False), [run]))
    for flags, runs in rows:
        task = runs[0]["args"]["env_id"]
        scores = (summary((run["eval"][test]["return_mean"] for run in runs), seeds=False) for test in (task, Z4C4))
        shots = [run["eval"][Z4C4]["shot_rate"] for run in runs if "shot_rate" in run["eval"][Z4C4]]
        yield (
            METHODS[runs[0]["script"]],
            short(task),
            f"`{flags}`",
            len(runs),
            *scores,
            f"{mean(shots):.0%}" if shots else "-",
        )


def modules() -> Rows:
    yield "Disabled module", "Z4C0, seeds 1 to 6", "The paper's", "Z0C4, seeds 1 to 6", "The paper's"
    for module in ("none", "zombie", "cow", "hunter"):
        runs, row = results(f"ablations/*__disable-{module}"), [module]
        for task, theirs in zip(("Hunter-Z4C0-v0", "Hunter-Z0C4-v0"), PAPER_MODULES.get(module, "--"), strict=True):
            row += [
                ", ".join(f"{run['eval'][task]['return_mean']:.1f}" for run in runs),
                theirs if theirs == "-" else f"{theirs:.2f}",
            ]
        yield row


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
    other_settings,
    modules,
    skeletons,
    crafter_scores,
    crafter_claims,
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
