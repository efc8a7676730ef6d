"""The published tables follow from the files in results/."""

import importlib
import json
from statistics import mean, median

import pytest

import ocarl_ppo
from helpers import PPO_SCRIPTS, ROOT, SHIPPED

NAMES = {"ocarl_ppo": "OCARL", "rrl_ppo": "RRL", "smorl_ppo": "SMORL", "cnn_ppo": "PPO", "crafter_random": "Random"}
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


def headline():
    runs = results(f"quick/{Z1C1}__ocarl_ppo__*/result.json")
    for task in (Z1C1, Z4C4):
        yield (f"**{mean(run['eval'][task]['return_mean'] for run in runs):.2f}**",)


def hunter_detectors():
    for run in results("detectors/hunter-*/result.json"):
        found = run["discovery"]
        scores = min(found["recall"].values()), found["precision"], found["cell_accuracy"], found["ari"]
        yield run["args"]["seed"], *(f"{x:.4f}" for x in scores)


def search():
    for name in ("rrl_ppo", "smorl_ppo", "cnn_ppo"):
        runs = sorted(results(f"search/{name}__*/result.json"), key=lambda run: run["args"]["learning_rate"])
        yield NAMES[name], *(shown(run["eval"][Z4C4]) for run in runs)


def crafter_detector():
    found = results("detectors/crafter-seed1/result.json")[0]["discovery"]
    for kind, count in list(found["objects_per_frame"].items())[1:]:
        yield kind, f"{found['recall'][kind]:.3f}" if kind in found["recall"] else "–", f"{count:.3f}"  # noqa: RUF001


def crafter():
    for run in results("crafter/*/result.json") + results("crafter/random-*.json"):
        spans = (f"{span[key]:.2f}" for span in run["crafter"].values() for key in ("return_mean", "score"))
        yield NAMES[run["script"]], run["args"]["seed"], *spans, shown(run["eval"]["Crafter-v0"])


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
PAGES |= dict.fromkeys([quick, hunter_detectors, search], "docs/results.md")
PAGES |= dict.fromkeys([crafter_detector, crafter], "docs/crafter.md")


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


@pytest.mark.parametrize("folder", ["quick", "crafter", "minigrid"])
def test_the_published_runs_used_todays_quick_preset(folder):
    for run in results(f"{folder}/*/result.json"):
        script = importlib.import_module(run["script"])
        changed = script.changes(script.Args(**run["args"]), script.parse_args(["--preset", "quick"]))
        assert set(changed) <= {"env_id", "seed", "total_timesteps", "detector"}
