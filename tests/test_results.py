"""The published tables follow from the files in results/."""

import importlib
import json
import re
import shutil
from pathlib import Path
from statistics import mean, median

import pytest

import ocarl_ppo
import ocarl_report
from helpers import PPO_SCRIPTS, ROOT, SHIPPED
from hunter_env import PAPER_TASKS

NAMES = {"ocarl_ppo": "OCARL", "rrl_ppo": "RRL", "smorl_ppo": "SMORL", "cnn_ppo": "PPO"}
Z1C1, Z4C4 = "Hunter-Z1C1-v0", "Hunter-Z4C4-v0"


def results(pattern):
    found = [json.loads(path.read_text()) for path in sorted((ROOT / "results").glob(pattern))]
    assert found, pattern
    return found


def shown(score):
    return f"{score['return_mean']:.2f} ± {score['return_se']:.2f}"


def quick():
    runs = results(f"quick/{Z1C1}__ocarl_ppo__*/result.json")
    for run in runs:
        scores = [run["eval"][task] for task in (Z1C1, Z4C4)]
        yield run["args"]["seed"], *(x for score in scores for x in (shown(score), f"{score['clear_rate']:.0%}"))


def paper():
    for run in results("paper/*/result.json"):
        for task, score in run["eval"].items():
            along_the_way = (f"{x:.2f}" for _, x in run["eval_curves"][task][1:8:2])
            yield ocarl_report.short(task), *along_the_way, shown(score), f"{score['clear_rate']:.0%}"


def headline():
    for script in PPO_SCRIPTS:
        means = []
        for trained, tested in (*((task, task) for task in PAPER_TASKS[:4]), (Z1C1, Z4C4)):
            runs = results(f"quick/{trained}__{script.SCRIPT}__*/result.json")
            means.append(mean(run["eval"][tested]["return_mean"] for run in runs))
        yield NAMES[script.SCRIPT], *(f"{x:.2f}" for x in means)


def behaviour():
    for run in results("behaviour/*.json"):
        for task, x in run["tasks"].items():
            counts = f"{x['steps']:.1f}", f"{x['cows_eaten']:.2f}", f"{x['zombies_shot']:.2f}"
            yield ocarl_report.short(task), f"{x['labelled_right']:.0%}", *counts, f"{x['shots']:.0%}"


def models():
    for run in results("search/focus_dreamer__*/result.json"):
        iou = run["eval"][Z4C4]["iou"]
        scores = [*iou["posterior"].values(), iou["open_loop_1"]["hunter"], iou["open_loop_5"]["hunter"]]
        yield f"`{run['args']['model']}`", *(f"{score['mean']:.2f}" for score in scores)


def hunter_detectors():
    for run in results("detectors/hunter-*/result.json"):
        found = run["discovery"]
        scores = min(found["recall"].values()), found["precision"], found["cell_accuracy"], found["ari"]
        yield run["args"]["seed"], *(f"{x:.4f}" for x in scores)


def search():
    for name in ("rrl_ppo", "smorl_ppo", "cnn_ppo"):
        runs = sorted(results(f"search/{name}__*/result.json"), key=lambda run: run["args"]["learning_rate"])
        yield NAMES[name], *(shown(run["eval"][Z4C4]) for run in runs)


def stalled_seed():
    for pattern in (f"quick/{Z4C4}__ocarl_ppo__3/result.json", "search/ocarl_ppo__seed3__lr*/result.json"):
        (run,) = results(pattern)
        yield run["args"]["learning_rate"], shown(run["eval"][Z4C4])


def category_input():
    patterns = "quick/Hunter-Z4C0-Z0C4-v0__ocarl_ppo__*", "search/ocarl_ppo__seed*__category-input"
    for pattern in patterns:
        runs = results(f"{pattern}/result.json")
        yield "yes" if runs[0]["args"]["category_input"] else "no", *(shown(run["eval"][Z4C4]) for run in runs)


def crafter_detector():
    found = results("detectors/crafter-seed1/result.json")[0]["discovery"]
    for kind, count in list(found["objects_per_frame"].items())[1:]:
        yield kind, f"{found['recall'][kind]:.3f}" if kind in found["recall"] else "–", f"{count:.3f}"  # noqa: RUF001


def minigrid():
    for run in results("minigrid/ocarl_ppo__*/result.json"):
        yield f"OCARL, seed {run['args']['seed']}", *map(shown, run["eval"].values())


def speed():
    for run in results("speed/*.json"):
        for name, values in run["figures"].items():
            digits = 2 if max(values) < 50 else 0
            yield name, f"{median(values):,.{digits}f}", ", ".join(f"{x:,.{digits}f}" for x in values)


def line(row):
    return "| " + " | ".join(map(str, row)) + " |"


PAGES = {headline: "README.md", minigrid: "docs/your-own-game.md", speed: "docs/performance.md"}
PAGES |= dict.fromkeys([quick, paper, hunter_detectors, search], "docs/results.md")
PAGES |= dict.fromkeys([behaviour, category_input, stalled_seed], "docs/results.md")
PAGES |= {crafter_detector: "docs/crafter.md", models: "docs/focus.md"}


@pytest.mark.parametrize("table", PAGES, ids=lambda table: table.__name__)
def test_every_row_is_published(table):
    text = (ROOT / PAGES[table]).read_text()
    assert [line(row) for row in table() if line(row) not in text] == []


@pytest.mark.parametrize("game", ["hunter", "crafter"])
def test_a_shipped_detector_is_the_one_whose_scores_are_published(game):
    detector = ocarl_ppo.load(SHIPPED / f"{game}.pt", "detector")
    assert detector["id"] == results(f"detectors/{game}-seed1/result.json")[0]["detector_id"]


@pytest.mark.parametrize("script", PPO_SCRIPTS[1:], ids=lambda script: script.SCRIPT)
def test_a_baseline_uses_the_learning_rate_that_won_its_search(script):
    best = max(results(f"search/{script.SCRIPT}__*/result.json"), key=lambda run: run["eval"][Z4C4]["return_mean"])
    assert script.PRESETS["quick"]["learning_rate"] == best["args"]["learning_rate"]


@pytest.mark.parametrize("folder", ["quick", "ablations", "crafter", "minigrid", "focus"])
def test_the_published_runs_used_todays_quick_preset(folder):
    for run in results(f"{folder}/*/result.json"):
        if run["kind"] == "reference":
            continue
        script = importlib.import_module(run["script"])
        changed = script.changes(script.Args(**run["args"]), script.parse_args(["--preset", "quick"]))
        assert set(changed) <= {"env_id", "seed", "total_timesteps", "detector", "method", "ocap", "ocmr", "drop_prob"}


def test_the_published_paper_run_used_todays_defaults():
    for run in results("paper/*/result.json"):
        assert set(ocarl_ppo.changes(ocarl_ppo.Args(**run["args"]), ocarl_ppo.parse_args([]))) == {"total_timesteps"}


def test_the_published_report_follows_from_the_results():
    folders = [f"results/{name}" for name in ("quick", "ablations", "paper", "crafter", "focus")]
    for path in (path for folder in folders for path in (ROOT / folder).glob("*/result.json")):
        path.parent.relative_to(ROOT).mkdir(parents=True)
        shutil.copy(path, path.relative_to(ROOT))
    ocarl_report.main([*folders, "--out", "report"])
    assert Path("report/report.md").read_text() == (ROOT / "docs/report/report.md").read_text()
    assert {x.name for x in Path("report").iterdir()} == {x.name for x in (ROOT / "docs/report").iterdir()}


def test_each_claims_figures_are_the_reports():
    published = set(re.findall(r"\d+\.\d\d", (ROOT / "docs/report/report.md").read_text()))
    claims = re.findall(r"(?m)^\|.*?\|(.*?)\|.*\| (?:holds|does not hold) \|$", (ROOT / "docs/results.md").read_text())
    assert claims and set(re.findall(r"\d+\.\d\d", " ".join(claims))) <= published


@pytest.mark.parametrize("seed", [1, 2])
def test_focus_passed_its_checks(seed):
    (run,) = results(f"focus/{Z4C4}__focus_dreamer__{seed}/result.json")
    score, imagined = run["eval"][Z4C4], run["pretraining"]["imagined_reward"]
    for kind, least in {"wall": 0.85, "hunter": 0.9, "cow": 0.5, "zombie": 0.5}.items():
        assert score["iou"]["posterior"][kind]["mean"] >= least
    for steps, repeating in ((1, 0.51), (5, 0.16)):
        ours, *others = (score["iou"][f"{x}_{steps}"]["hunter"]["mean"] for x in ("open_loop", "shuffled", "repeated"))
        assert ours > max(repeating, *others)
    assert imagined["explorer"] - imagined["uniform"] > 1.96 * imagined["gap_se"]
    assert score["episodes"] == 500 and score["return_mean"] - 1.96 * score["return_se"] > 2.3
