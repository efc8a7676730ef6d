"""The published tables follow from the files in results/."""

import functools
import importlib
import itertools
import operator
import re
import runpy
import shutil
from pathlib import Path
from statistics import mean

import pytest

import hunter_env
import ocarl_ppo
import ocarl_report
from helpers import ROOT, SHIPPED
from tools import claims, versions

Z4C4 = "Hunter-Z4C4-v0"
PUBLISHED_WITH = dict.fromkeys(("quick", "ablations", "focus", "robot"), "--preset quick")
PUBLISHED_WITH |= dict.fromkeys(("minigrid", "minatar"), "--preset quick --ent-coef 0.02")
PUBLISHED_WITH |= {"crafter": "--preset crafter", "impala": "--preset impala"}
tables = runpy.run_path(ROOT / "tools/tables.py")


def results(pattern):
    return tables["results"](pattern)


def quick_returns(task, tested_on=None):
    return [run["eval"][tested_on or task]["return_mean"] for run in results(f"quick/{task}__ocarl_ppo__*")]


@pytest.mark.slow
@pytest.mark.parametrize("page", tables["PAGES"], ids=lambda page: page.name)
def test_the_tables_are_current(page):
    assert tables["rewritten"](page.read_text()) == page.read_text(), "run python tools/tables.py"


def test_every_table_stands_once_and_a_stale_figure_is_noticed():
    text = "".join(page.read_text() for page in tables["PAGES"])
    assert sorted(re.findall(r"(?m)^<!-- table: (\w+) -->$", text)) == sorted(tables["TABLES"])
    current = tables["markdown"]("headline")
    assert (
        tables["rewritten"](current.replace("| RRL |", "| LLR |")) == current != current.replace("| RRL |", "| LLR |")
    )


def test_the_index_names_every_folder_of_results():
    named = re.findall(r"(?<=[|,] )`([\w-]+)/`", (ROOT / "results/README.md").read_text())
    assert sorted(named) == sorted(path.name for path in (ROOT / "results").iterdir() if path.is_dir())


def test_the_quick_preset_solves_z1c1():
    assert mean(quick_returns("Hunter-Z1C1-v0")) >= 6.3


MISSED = pytest.mark.xfail(strict=True, raises=AssertionError, reason="see Limits in docs/results.md")


@pytest.mark.parametrize(
    ("task", "least"),
    [pytest.param("Z1C0-Z0C1", 10, marks=MISSED), ("Z1C1", 11.5), ("Z4C0-Z0C4", 9.5), ("Z4C4", 11)],
)
def test_the_quick_preset_reaches_its_return_on_z4c4(task, least):
    assert mean(quick_returns(f"Hunter-{task}-v0", Z4C4)) >= least


@pytest.mark.parametrize("task", tables["TASKS"])
def test_no_seed_of_the_quick_preset_stalls(task):
    assert min(quick_returns(task, Z4C4)) > claims.Evidence([], ocarl_report.references(Z4C4)).progress


@pytest.mark.parametrize("game", ["hunter", "crafter"])
def test_a_shipped_detector_is_the_one_whose_scores_are_published(game):
    detector = ocarl_ppo.load(SHIPPED / f"{game}.pt", "detector")
    assert detector["id"] == results(f"detectors/{game}-seed1/result.json")[0]["detector_id"]


def test_the_crafter_preset_reaches_its_score():
    runs = results("crafter/Crafter-v0__ocarl_ppo__?__crafter")
    assert [run["args"]["seed"] for run in runs] == [1, 2, 3]
    assert mean(run["crafter"]["final_window"]["score"] for run in runs) >= 9.5


@pytest.mark.slow
@pytest.mark.parametrize("folder", PUBLISHED_WITH)
def test_the_published_runs_used_todays_preset(folder):
    for run in results(f"{folder}/*/result.json"):
        if run["kind"] == "reference":
            continue
        script = importlib.import_module(run["script"])
        changed = script.changes(script.stored_args(run), script.parse_args(PUBLISHED_WITH[folder].split()))
        variants = {"detector", "method", "explore", "ocap", "ocmr", "drop_prob"}
        if run["args"].get("method") in ocarl_report.NO_EXPLORER:
            variants |= set(ocarl_report.EXPLORING)
        assert set(changed) <= {"env_id", "seed", "total_timesteps", *variants}


@pytest.mark.parametrize("name", tables["SCRIPTS"])
def test_every_method_had_the_search_that_the_docs_describe(name):
    script = importlib.import_module(name)
    (earlier,) = re.findall(r"The rates were tried with `(.*?)`", (ROOT / "docs/results.md").read_text())
    tried = {f"lr{rate}": f"{earlier} --learning-rate {rate}" for rate in ("5e-4", "1e-3", "2e-3")}
    tried |= {f"ent{bonus}": f"--ent-coef {bonus}" for bonus in (0.03, 0.11)}
    for (variant, flags), seed in itertools.product(tried.items(), (11, 12)):
        (run,) = results(f"search/*__{name}__{seed}__{variant}")
        asked = script.parse_args(f"--preset quick --env-id Hunter-Z4C0-Z0C4-v0 --seed {seed} {flags}".split())
        assert not script.changes(script.stored_args(run), asked)


def test_the_published_paper_runs_used_todays_defaults():
    for run in results("paper/*/result.json"):
        script = importlib.import_module(run["script"])
        defaults = script.parse_args(["--env-id", run["args"]["env_id"]])
        assert set(script.changes(script.stored_args(run), defaults)) <= {"total_timesteps", "bfloat16"}


@pytest.mark.slow
def test_the_published_report_follows_from_the_results():
    folders = [f"results/{name}" for name in ("quick", "ablations", "impala", "paper", "crafter", "focus", "robot")]
    for path in (path for folder in folders for path in (ROOT / folder).glob("*/result.json")):
        path.parent.relative_to(ROOT).mkdir(parents=True)
        shutil.copy(path, path.relative_to(ROOT))
    ocarl_report.main([*folders, "--out", "report"])
    assert Path("report/report.md").read_text() == (ROOT / "docs/report/report.md").read_text()
    assert {x.name for x in Path("report").glob("*.png")} == {x.name for x in (ROOT / "docs/report").glob("*.png")}


def focus_mean(name, *keys):
    runs = tables["focus_runs"](name)
    assert [run["args"]["seed"] for run in runs] == [1, 2, 3]
    return mean(functools.reduce(operator.getitem, keys, run) for run in runs)


@pytest.mark.parametrize("name", ["FOCUS, true masks", "FOCUS, SPACE's masks"])
class TestFocusOnHunter:
    def test_the_explorer_eats_twice_as_many_cows_as_random_play(self, name):
        cows = "pretraining", "interactions", "cows_eaten"
        assert focus_mean(name, *cows) >= 2 * focus_mean("Random exploration, true masks", *cows)

    def test_the_reward_head_knows_cows_and_zombies(self, name):
        assert focus_mean(name, "eval", Z4C4, "rewards", "cow", "predicted") >= 0.6
        assert focus_mean(name, "eval", Z4C4, "rewards", "zombie", "predicted") < -0.5

    def test_fine_tuning_reaches_its_return(self, name):
        assert focus_mean(name, "eval", Z4C4, "return_mean") >= 6.5


@pytest.mark.parametrize("seed", [1, 2, 3])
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


def explorer_mean(method, *keys):
    runs = tables["robot_runs"](method)
    assert [run["args"]["seed"] for run in runs] == [1, 2, 3]
    return mean(functools.reduce(operator.getitem, keys, run["pretraining"]["explorer"]) for run in runs)


class TestFocusWithTheRobot:
    def test_the_explorer_touches_the_cube_twice_as_often_as_random_play(self):
        assert explorer_mean("focus", "contact_rate") >= 2 * explorer_mean("random", "contact_rate")

    def test_the_model_finds_a_cube_that_has_moved(self):
        assert explorer_mean("focus", "iou", "moved") >= 0.6


def test_todays_code_is_listed_under_a_version():
    unlisted = [name for name, code in versions.todays_codes().items() if hunter_env.version(code) == code]
    assert unlisted == [], "see tools/versions.py"


def test_the_readmes_experiment_is_the_shipped_agents():
    (whole,), (part,) = results("shipped/all-modules"), results("shipped/disable-zombie")
    shipped = ocarl_ppo.weights_id(ocarl_ppo.load_checkpoint(SHIPPED / "ocarl_ppo-agent.pt")["agent"])
    assert whole["weights_id"] == part["weights_id"] == results("skeletons/shipped")[0]["weights_id"] == shipped
    before, after = (run["eval"][Z4C4]["return_mean"] for run in (whole, part))
    assert f"falls from {before:.1f} to {after:.1f}:" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("folder", ["results/shipped/all-modules", "tests/fixtures/format1/pretrained"])
def test_a_report_of_the_shipped_agent_alone_has_it_on_its_preset(folder):
    ocarl_report.main([str(ROOT / folder), "--out", "report"])
    text = Path("report/report.md").read_text()
    assert "| OCARL, shipped | Z1C1 | Z4C4 |" in text and "depart" not in text
    assert "Evaluations: 1. Seeds: 1." in text
