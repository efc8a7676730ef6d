"""Rewrites the tables of the README and the docs from results/: `python tools/tables.py`.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. The function NAME yields its header, then its rows.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
import hunter_env  # noqa: E402
import ocarl_report  # noqa: E402
from ocarl_report import METHODS, ROBOT_METHODS, references, short  # noqa: E402

Rows = Iterator[Sequence[Any]]
Result = dict[str, Any]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TASKS = MIX_1, Z1C1, MIX_4, Z4C4 = tuple(f"Hunter-{x}-v0" for x in ("Z1C0-Z0C1", "Z1C1", "Z4C0-Z0C4", "Z4C4"))
SIMPLE_TASKS = MIX_1, Z1C1, MIX_4
SCRIPTS = OCARL, RRL, SMORL, CNN = "ocarl_ppo", "rrl_ppo", "smorl_ppo", "cnn_ppo"
PAPER_MODULES = {"none": (8.27, 8.29), "zombie": (1.17, 8.13), "cow": (8.32, 4.90)}  # Table 2
CRAFTER_COUNTS = {"water": 2.76, "grass": 46.5, "stone": 1.09, "path": 0.36, "sand": 0.94, "tree": 2.24}  # Table 5
CRAFTER_COUNTS |= {"lava": 0.018, "coal": 0.094, "iron": 0.0294, "diamond": 0.0025, "table": 0.0108, "furnace": 0}
CRAFTER_COUNTS |= {"player": 1, "cow": 0.495, "zombie": 0.14, "skeleton": 0.0947, "arrow": 0.0973, "plant": 0.165}
CRAFTER_RATES = {"collect_coal": 9.5, "collect_drink": 49.0, "collect_sapling": 89.7}  # Table 4; the others are 0
CRAFTER_RATES |= {"collect_stone": 46.1, "collect_wood": 98.5, "defeat_skeleton": 3.5, "defeat_zombie": 51.4}
CRAFTER_RATES |= {"eat_cow": 67.2, "make_stone_pickaxe": 0.4, "make_stone_sword": 0.6, "make_wood_pickaxe": 86.1}
CRAFTER_RATES |= {"make_wood_sword": 83.5, "place_furnace": 3.2, "place_plant": 86.9, "place_stone": 44.1}
CRAFTER_RATES |= {"place_table": 95.6, "wake_up": 88.1}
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
CRAFTER_LEARNING_RATES = "7e-4", "1.4e-3"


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


def average(script: str, task: str, tested_on: str = "", variant: str = "") -> str:
    return f"{mean(returns(script, task, tested_on, variant)):.2f}"


def with_error(score: Result) -> str:
    return f"{score['return_mean']:.2f} ± {score['return_se']:.2f}"


def minutes(run: Result) -> str:
    return f"{run['steps'] / run['steps_per_second'] / 60:.1f}"


# --------------------------------------------------------------------------------------------------------------- Hunter


def headline() -> Rows:
    columns = [*((task, task) for task in TASKS), (MIX_1, Z4C4), (Z1C1, Z4C4)]
    yield "Trained on", *map(short, TASKS), "Z1C0/Z0C1, tested on Z4C4", "Z1C1, tested on Z4C4"
    for script in SCRIPTS:
        yield METHODS[script], *(average(script, *column) for column in columns)
    for policy in ("random", "scripted"):
        yield f"*{policy}*", *(f"{references(tested_on)[policy]:.2f}" for _, tested_on in columns)


def claims() -> Rows:
    runs, notes = ocarl_report.find_runs([ROOT / "results/quick", ROOT / "results/ablations"])
    yield from ocarl_report.claims_table(ocarl_report.judge(ocarl_report.label_runs(runs, notes)))


def hunter_search(script: str) -> dict[tuple[float, float], dict[str, Result]]:
    """(learning rate, entropy bonus) -> task -> that run's scores, for the settings tried on both tasks."""
    found: dict[tuple[float, float], dict[str, Result]] = {}
    for run in results(f"search/{script}__Z*__lr*__ent*"):
        args = run["args"]
        found.setdefault((args["learning_rate"], args["ent_coef"]), {})[args["env_id"]] = run["eval"]
    return {settings: found[settings] for settings in sorted(found) if set(found[settings]) == {MIX_1, Z4C4}}


def searched_returns(trial: dict[str, Result]) -> list[float]:
    """The three returns whose mean judges a trial of the search."""
    return [trial[task][tested_on]["return_mean"] for task, tested_on in ((MIX_1, MIX_1), (MIX_1, Z4C4), (Z4C4, Z4C4))]


def best_settings(script: str) -> tuple[float, float]:
    trials = hunter_search(script)
    return max(trials, key=lambda settings: mean(searched_returns(trials[settings])))


def entropy_search() -> Rows:
    yield (
        "Method",
        "Learning rate",
        "Entropy bonus",
        "Z1C0/Z0C1",
        "From there, on Z4C4",
        "Shots at a zombie in line",
        "Trained on Z4C4",
        "Mean of the returns",
    )
    for script in SCRIPTS:
        for settings, trial in hunter_search(script).items():
            apart, transferred, together = scores = searched_returns(trial)
            shots = trial[MIX_1][Z4C4]["shot_rate"]
            overall = f"**{mean(scores):.2f}**" if settings == best_settings(script) else f"{mean(scores):.2f}"
            figures = f"{apart:.2f}", f"{transferred:.2f}", f"{shots:.0%}", f"{together:.2f}"
            yield METHODS[script], *settings, *figures, overall


def transfer() -> Rows:
    yield "On Z4C4: return (shots)", *(f"From {short(task)}" for task in SIMPLE_TASKS)
    for script in SCRIPTS:
        cells = []
        for task in SIMPLE_TASKS:
            shots = mean(run["eval"][Z4C4]["shot_rate"] for run in hunter_runs(script, task))
            cells.append(f"{average(script, task, Z4C4)} ({shots:.0%})")
        yield METHODS[script], *cells


def entropy_bonus() -> Rows:
    yield "Method", "Entropy bonus", "Seeds", "Z1C0/Z0C1", "From there, on Z4C4", "Lowest and highest", "Shots"
    for script in (OCARL, RRL):
        runs = results(f"entropy/{MIX_1}__{script}__*") + hunter_runs(script, MIX_1)
        for bonus in sorted({run["args"]["ent_coef"] for run in runs}):
            scores = [run["eval"] for run in runs if run["args"]["ent_coef"] == bonus]
            apart = mean(score[MIX_1]["return_mean"] for score in scores)
            together = [score[Z4C4]["return_mean"] for score in scores]
            shots = mean(score[Z4C4]["shot_rate"] for score in scores)
            figures = f"{apart:.2f}", f"{mean(together):.2f}", f"{min(together):.2f}, {max(together):.2f}"
            yield METHODS[script], bonus, len(scores), *figures, f"{shots:.0%}"


def longer() -> Rows:
    yield "Method", "Steps", "Z4C0/Z0C4", "From there, on Z4C4", "Each seed on Z4C4", "Shots"
    for script in (OCARL, RRL):
        for runs in (hunter_runs(script, MIX_4), results(f"longer/{MIX_4}__{script}__?")):
            apart = mean(run["eval"][MIX_4]["return_mean"] for run in runs)
            together = [run["eval"][Z4C4]["return_mean"] for run in runs]
            shots = mean(run["eval"][Z4C4]["shot_rate"] for run in runs)
            figures = f"{apart:.2f}", f"{mean(together):.2f}", ", ".join(f"{x:.2f}" for x in together)
            yield METHODS[script], f"{runs[0]['steps']:,}", *figures, f"{shots:.0%}"


def modules() -> Rows:
    patterns = {module: f"ablations/*__disable-{module}" for module in ("none", "zombie", "cow")}
    patterns["hunter"] = "search/*__disable-hunter"
    seeds = [run["args"]["seed"] for run in results(patterns["none"])]
    yield "Tested on", "Disabled module", *(f"Seed {seed}" for seed in seeds), "Mean", "The paper's"
    for column, task in enumerate(("Hunter-Z4C0-v0", "Hunter-Z0C4-v0")):
        for module, pattern in patterns.items():
            by_seed = {run["args"]["seed"]: run["eval"][task]["return_mean"] for run in results(pattern)}
            ours = [by_seed[seed] for seed in seeds]
            theirs = f"{PAPER_MODULES[module][column]:.2f}" if module in PAPER_MODULES else "-"
            yield short(task), module, *(f"{x:.2f}" for x in (*ours, mean(ours))), theirs


def paper_preset() -> Rows:
    runs = results(f"paper/{Z1C1}__*")
    along_the_way = slice(1, 8, 2)
    steps = (f"{step:,} steps" for step, _ in runs[0]["eval_curves"][Z1C1][along_the_way])
    yield "Method", "Tested on", *steps, f"{runs[0]['steps']:,}", "Cleared"
    for run in runs:
        for task, score in run["eval"].items():
            returns = (f"{x:.2f}" for _, x in run["eval_curves"][task][along_the_way])
            yield METHODS[run["script"]], short(task), *returns, with_error(score), f"{score['clear_rate']:.0%}"


def paper_preset_mixed() -> Rows:
    (run,) = results(f"paper/{MIX_1}__{OCARL}__1")
    along_the_way = slice(3, 16, 4)
    steps = (f"{step:,} steps" for step, _ in run["eval_curves"][MIX_1][along_the_way])
    yield "OCARL, tested on", *steps, f"{run['steps']:,}", "Cleared", "Shots"
    for task, score in run["eval"].items():
        returns = (f"{x:.2f}" for _, x in run["eval_curves"][task][along_the_way])
        shots = f"{score['shot_rate']:.0%}" if "shot_rate" in score else "-"
        yield short(task), *returns, with_error(score), f"{score['clear_rate']:.0%}", shots


def quick_preset() -> Rows:
    yield "Seed", "Threads", "Minutes of training", "Z1C1 (of 7)", "Cleared", "Z4C4 (of 13)", "Cleared"
    for run in hunter_runs(OCARL, Z1C1):
        cells = (x for score in run["eval"].values() for x in (with_error(score), f"{score['clear_rate']:.0%}"))
        yield run["args"]["seed"], run["hardware"]["threads"], minutes(run), *cells


def hunter_detectors() -> Rows:
    yield "Seed", "Lowest recall of the four kinds", "Precision", "Cell accuracy", "ARI"
    for run in results("detectors/hunter-*"):
        found = run["discovery"]
        scores = min(found["recall"].values()), found["precision"], found["cell_accuracy"], found["ari"]
        yield run["args"]["seed"], *(f"{x:.4f}" for x in scores)


# -------------------------------------------------------------------------------------------------------------- Crafter


def crafter_detector() -> Rows:
    found = results("detectors/crafter-seed1")[0]["discovery"]
    yield "Kind", "Recall", "Count in a training frame", "The paper's count (Table 5)"
    for kind, theirs in CRAFTER_COUNTS.items():
        recall = f"{found['recall'][kind]:.3f}" if kind in found["recall"] else "-"
        yield kind, recall, f"{found['objects_per_frame'][kind]:.3f}", theirs


def crafter_runs(steps: int = 1_000_000) -> list[ocarl_report.Run]:
    runs, notes = ocarl_report.find_runs([ROOT / "results/crafter"])
    return ocarl_report.label_runs([run for run in runs if run.steps == steps], notes)


def crafter_headline() -> Rows:
    ours = ocarl_report.group(crafter_runs())
    yield "Method", "Ours, 1M steps", "The paper's, 25M steps"
    for name in (*(METHODS[script] for script in SCRIPTS), "Random"):
        score = mean(run.get("crafter", "final_window", "score") for run in ours[name])
        yield name, f"{score:.2f}", CRAFTER_PAPER.get(name, "-")


def crafter_scores() -> Rows:
    figures = ("final_window", "score"), ("all", "score"), ("final_window", "return_mean")
    ours = ocarl_report.group(crafter_runs())
    yield "Method", "Score, last tenth", "Score, all episodes", "Return, last tenth", "Published score"
    for name, published in CRAFTER_PUBLISHED.items():
        cells = (ocarl_report.summary(run.get("crafter", *x) for run in ours.get(name, ())) for x in figures)
        yield name, *cells, published


def crafter_claims() -> Rows:
    yield from ocarl_report.claims_table(ocarl_report.judge(crafter_runs()))


def crafter_achievements() -> Rows:
    ours = ocarl_report.group(crafter_runs())
    yield "Achievement", *ours, "The paper's OCARL (Table 4)"
    for name in hunter_env.ACHIEVEMENTS:
        rates = (mean(run.get("crafter", "final_window", "success_rates", name) for run in x) for x in ours.values())
        yield name.replace("_", " "), *(f"{x:.1f}" for x in (*rates, CRAFTER_RATES.get(name, 0)))


def crafter_longer() -> Rows:
    (shorter,), (longer,) = (results(f"crafter/Crafter-v0__{OCARL}__1__crafter{x}") for x in ("", "__5000000-steps"))
    yield "OCARL", "Seed 1, 1M steps", "Seed 1, 5M steps", "The paper's, 25M steps"

    def row(name: str, span: str, figure: str, theirs: float | str) -> Sequence[Any]:
        return name, *(f"{run['crafter'][span][figure]:.2f}" for run in (shorter, longer)), theirs

    yield row("Score at the end", "final_window", "score", CRAFTER_PAPER["OCARL"])
    yield row("Score, all episodes", "all", "score", "-")
    yield row("Return at the end", "final_window", "return_mean", "-")
    for name in ("collect_coal", "place_furnace", "make_stone_pickaxe", "collect_iron", "collect_diamond"):
        rates = (run["crafter"]["final_window"]["success_rates"][name] for run in (shorter, longer))
        yield f"{name.replace('_', ' ').capitalize()}, %", *(f"{x:.1f}" for x in (*rates, CRAFTER_RATES.get(name, 0)))


def crafter_search(script: str) -> dict[str, Result]:
    """Learning rate -> the `crafter` part of the run that tried it."""
    return {rate: results(f"search/{script}__crafter__lr{rate}")[0]["crafter"] for rate in CRAFTER_LEARNING_RATES}


def crafter_learning_rates() -> Rows:
    yield "Score, last tenth / all episodes", *(f"At {rate}" for rate in CRAFTER_LEARNING_RATES)
    for script in SCRIPTS:
        found = crafter_search(script).values()
        yield METHODS[script], *(f"{x['final_window']['score']:.2f} / {x['all']['score']:.2f}" for x in found)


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


def over_seeds(runs: list[Result], *keys: str, style: str = ".2f") -> str:
    """The mean and the standard deviation of the figure under those keys, if the runs have it."""
    figures: list[Any] = list(runs)
    for key in keys:
        figures = [figure[key] for figure in figures if figure and key in figure]
    return f"{mean(figures):{style}} ± {stdev(figures):{style}}" if figures else "-"


def focus_returns() -> Rows:
    yield "Method", "Before fine-tuning", "Final return", "Seed 1", "Seed 2", "Seed 3", "Minutes a run"
    for name in FOCUS_RUNS:
        runs, keys = focus_runs(name), ("eval", Z4C4, "return_mean")
        means = over_seeds(runs, "pretraining", *keys), over_seeds(runs, *keys)
        seeds = (f"{run['eval'][Z4C4]['return_mean']:.2f}" for run in runs)
        yield name, *means, *seeds, f"{mean(float(minutes(run)) for run in runs):.0f}"


def focus_objects() -> Rows:
    exploring = {"Cows an episode": "cows_eaten", "Zombies shot": "zombies_shot", "Its steps": "steps"}
    columns: dict[str, tuple[str, ...]] = {
        title: ("pretraining", "interactions", key) for title, key in exploring.items()
    }
    columns["Predicted for a cow"] = "eval", Z4C4, "rewards", "cow", "predicted"
    columns["For walking into a zombie"] = "eval", Z4C4, "rewards", "zombie", "predicted"
    yield "Method", *columns
    for name in list(FOCUS_RUNS)[:-1]:
        yield name, *(over_seeds(focus_runs(name), *keys) for keys in columns.values())


def focus_departures() -> Rows:
    settings = "Steps", "Masks", "`--explore`", "Replay", "`--anneal-lr`", "Barrier"
    yield *settings, "Explorer's cows an episode", "Predicted for a cow", "For walking into a zombie", "Final return"
    for run in results("search/focus_dreamer__bins-*"):
        args = run["args"]
        score, eaten = run["eval"][Z4C4], run["pretraining"]["interactions"]["cows_eaten"]
        predicted = (f"{score['rewards'][event]['predicted']:.2f}" for event in ("cow", "zombie"))
        replay = "kept" if args.get("keep_replay") else "rehearsed" if args.get("rehearsal") else "emptied"
        switches = ("yes" if args.get(flag) else "no" for flag in ("anneal_lr", "barrier_coef"))
        flags = args["explore"] or "zombie,cow", replay, *switches
        yield f"{run['steps']:,}", run["masks"], *flags, f"{eaten:.2f}", *predicted, with_error(score)


def focus_pixels() -> Rows:
    kinds = hunter_env.HUNTER_KINDS
    yield "Frame", "Method", *(kind.capitalize() for kind in kinds)
    for way, frame in {"posterior": "In view", "open_loop_1": "The next, imagined"}.items():
        for name in ("FOCUS, true masks", "Random exploration, true masks", "Dreamer"):
            runs = focus_runs(name)
            yield frame, name, *(over_seeds(runs, "eval", Z4C4, "pixel_error", way, x, style=".1f") for x in kinds)


# ------------------------------------------------------------------------------------------------------------ The robot

FETCH_PUSH = "gymnasium_robotics:FetchPush-v4"


def robot_runs(method: str) -> list[Result]:
    return results(f"robot/*__{method}")


def mean_between(run: Result, measure: str, start: float, end: float) -> float:
    return mean(figure for step, figure in run["measure_curves"][measure] if start < step <= end)


def end_of_warmup(run: Result) -> float:
    return run["args"]["warmup_share"] * run["args"]["total_timesteps"]


def while_exploring(run: Result, measure: str) -> float:
    return mean_between(run, measure, end_of_warmup(run), run["pretraining"]["steps"])


def robot_exploring() -> Rows:
    moves = {"Displacement (m)": "positional_displacement", "Rotation (rad)": "angular_displacement"}
    yield "Explorer", "Contact while exploring", "At the end", "Seeds 1, 2, 3", *moves, "IoU, unmoved cube", "Moved"
    for method in ("focus", "apt", "random"):
        runs = robot_runs(method)
        explorers = [run["pretraining"]["explorer"] for run in runs]
        throughout = [while_exploring(run, "contact_rate") for run in runs]
        yield (
            ROBOT_METHODS[method],
            f"{mean(throughout):.1%} ± {stdev(throughout):.1%}",
            over_seeds(explorers, "contact_rate", style=".1%"),
            ", ".join(f"{explorer['contact_rate']:.1%}" for explorer in explorers),
            *(over_seeds(explorers, key) for key in moves.values()),
            *(over_seeds(explorers, "iou", state) for state in ("unmoved", "moved")),
        )


def robot_returns() -> Rows:
    returns = "Before fine-tuning", "Final return", "Seeds 1, 2, 3"
    yield "Method", "Explorer's episodes with a reward, by seed", *returns, "Episodes with a reward", "Minutes a run"
    for method, name in ROBOT_METHODS.items():
        runs = robot_runs(method)
        scores = [run["eval"][FETCH_PUSH] for run in runs]
        yield (
            name,
            ", ".join(f"{while_exploring(run, 'success_rate'):.1%}" for run in runs if run["pretraining"]) or "-",
            over_seeds(runs, "pretraining", "eval", FETCH_PUSH, "return_mean", style=".1f"),
            over_seeds(scores, "return_mean", style=".1f"),
            ", ".join(f"{score['return_mean']:.1f}" for score in scores),
            over_seeds(scores, "success_rate", style=".0%"),
            f"{mean(float(minutes(run)) for run in runs):.0f}",
        )


def robot_search() -> Rows:
    settings = "Method", "Seed", "Steps of pre-training", "`--reward-gradient`", "Discount, lambda, entropy bonus"
    yield *settings, "Contact in the random warm-up", "While exploring", "At its end", "Displacement at its end (m)"
    runs = results("search/focus_continuous__*")
    for run in sorted(runs, key=lambda run: (run["args"]["seed"], run["args"].get("reward_gradient", False))):
        args, end = run["args"], run["pretraining"]["steps"]
        explorer = run["pretraining"]["explorer"]
        warming_up = mean_between(run, "contact_rate", 0, end_of_warmup(run))
        rates = warming_up, while_exploring(run, "contact_rate"), explorer["contact_rate"]
        gradient = "yes" if args.get("reward_gradient") else "no"
        tuned = ", ".join(str(args[name]) for name in ("gamma", "gae_lambda", "ent_coef"))
        figures = *(f"{rate:.1%}" for rate in rates), f"{explorer['positional_displacement']:.2f}"
        yield args["method"].upper(), args["seed"], f"{end:,}", gradient, tuned, *figures


# ---------------------------------------------------------------------------------------------------------- Other games


def minigrid() -> Rows:
    yield "Policy", "Return"
    for run in results("minigrid/*"):
        yield f"OCARL, seed {run['args']['seed']}", *map(with_error, run["eval"].values())


def minatar() -> Rows:
    yield "Method", "Mean return", "Seed 1", "Seed 2", "Seed 3"
    for script in (OCARL, RRL, CNN):
        scores = [score for run in results(f"minatar/{script}__?") for score in run["eval"].values()]
        yield METHODS[script], f"{mean(score['return_mean'] for score in scores):.2f}", *map(with_error, scores)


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
    yield "Figure", "Median", "Repeats"
    for run in results("speed/*.json"):
        for name, values in run["figures"].items():
            digits = 2 if max(values) < 50 else 0
            yield name, f"{median(values):,.{digits}f}", ", ".join(f"{x:,.{digits}f}" for x in values)


def bfloat16() -> Rows:
    (plain,), (narrow,) = results(f"paper/{Z1C1}__{OCARL}__1"), results(f"bfloat16/{Z1C1}__{OCARL}__1")
    steps = [step for step, _ in narrow["eval_curves"][Z1C1]]
    yield "Return after steps", *(f"{step:,}" for step in steps)
    for task in (Z1C1, Z4C4):
        for name, run in (("float32", plain), ("bfloat16", narrow)):
            yield f"{short(task)}, {name}", *(f"{dict(run['eval_curves'][task])[step]:.2f}" for step in steps)


# ------------------------------------------------------------------------------------------------------------ The pages

HUNTER_TABLES = (
    headline,
    claims,
    entropy_search,
    transfer,
    entropy_bonus,
    longer,
    modules,
    paper_preset,
    paper_preset_mixed,
    quick_preset,
    hunter_detectors,
)
CRAFTER_TABLES = (
    crafter_headline,
    crafter_scores,
    crafter_claims,
    crafter_achievements,
    crafter_longer,
    crafter_learning_rates,
    crafter_detector,
)
FOCUS_TABLES = focus_returns, focus_objects, focus_pixels, focus_departures
ROBOT_TABLES = robot_exploring, robot_returns, robot_search
OTHER_TABLES = minigrid, minatar, small_objects, speed, bfloat16
ALL_TABLES = *HUNTER_TABLES, *CRAFTER_TABLES, *FOCUS_TABLES, *ROBOT_TABLES, *OTHER_TABLES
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
