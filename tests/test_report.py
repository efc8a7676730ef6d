"""ocarl_report.py, on made-up results whose tables can be worked out by hand."""

import csv
import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ocarl_report
from helpers import ROOT, refusal

Z1C1, Z4C4 = "Hunter-Z1C1-v0", "Hunter-Z4C4-v0"


@pytest.fixture(autouse=True)
def round_references(monkeypatch):
    monkeypatch.setattr(ocarl_report, "references", lambda task: {"random": 1, "blind": 2, "scripted": 11})


def write(score, seed=1, script="ocarl_ppo", task=Z1C1, steps=100, scores=None, found=None, **settings):
    args = {"env_id": task, "seed": seed, "preset": "quick", "learning_rate": 0.1, "disable_module": None} | settings
    scores = scores or {Z4C4: 2 * score, task: score}
    outcome = {"format": 1, "kind": "result", "script": script, "args": args, "steps": steps}
    outcome |= {"eval": {name: {"return_mean": x} for name, x in scores.items()}, "curve": [[50, 0], [100, score]]}
    outcome["eval_curves"] = {name: [[100, x]] for name, x in scores.items()}
    outcome |= found or {}
    folder = Path("runs", f"run {len(list(Path().glob('runs/*')))}")
    folder.mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps(outcome))
    return folder / "result.json"


def report(*flags):
    ocarl_report.main(["runs", "--out", "out", *flags])
    return Path("out/report.md").read_text()


def rows_of(name):
    with Path("out", name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_means_intervals_and_single_seeds():
    for seed, score in ((3, 6), (1, 4), (2, 5)):
        write(score, seed, device=f"cuda:{seed}", run_dir=f"{seed}")
    text = report()  # t(0.975, 2) = 4.303, and the standard error is 1 / sqrt(3)
    assert "| OCARL | 5.00 ± 2.48 (4.00, 5.00, 6.00) |" in text and "| *blind* | 2.00 |" in text
    assert "| OCARL | 10.00 ± 4.97 (8.00, 10.00, 12.00) |" in text.split("Fig. 5")[-1]
    assert "| OCARL | 2.50 ± 1.24 (2.00, 2.50, 3.00) |" in text.split("mean of the training curve")[1]


def test_the_interquartile_mean_is_of_normalised_returns_and_needs_every_task():
    for task, scores in ((Z1C1, (1, 4, 5, 11)), (Z4C4, (2, 6, 9, 10))):
        for seed, score in enumerate(scores):
            write(score, seed, task=task)
    write(3, script="rrl_ppo")
    table = report().split("interquartile")[1].split("###")[0]
    assert "| OCARL | 0.50 | 0.50 | - | 8 |" in table and "RRL" not in table  # the middle half is 4, 5, 6 and 9


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [9, 10])
def test_the_interquartile_mean_stands_beside_the_mean_and_has_an_interval_from_ten_seeds_on(seeds):
    for seed in range(seeds):
        write(6 + seed % 2, seed)
        write(6 if seed else -94, seed, task=Z4C4)
    table = report().split("interquartile")[1]
    mean, middle, interval = re.search(r"\| OCARL \| (\S+) \| (\S+) \| (.+?) \|", table).groups()
    assert float(mean) < 0.1 and 0.5 <= float(middle) < 0.55
    assert re.fullmatch(r"0.50 to 0.5\d" if seeds == 10 else "-", interval)


def test_a_task_with_more_seeds_weighs_no_more_in_the_interquartile_mean():
    write(1, task=Z4C4)
    for seed, score in ((3, 9), (1, 11), (2, 10)):
        write(score, seed)
    assert "| OCARL | 0.50 | 0.50 | - | 2 |" in report()


@pytest.mark.parametrize("seed", range(5))
def test_the_bootstrap_keeps_each_tasks_share(seed):
    scores = np.random.default_rng(seed).random(4)
    mean, low, high = ocarl_report.interquartile_mean([[x] * 3 for x in scores])
    assert mean == low == high == pytest.approx(np.sort(scores)[1:3].mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    "other",
    [
        {"learning_rate": 0.2},
        {"a_later_flag": 1},
        {"detector": "mine.pt"},
        {"exp_name": "mine"},
        {"greedy": True},
        {"found": {"started_from": {"env_id": Z1C1, "steps": 100, "settings": "a"}}},
        {"found": {"code": "edited"}},
        {"found": {"game_code": "edited", "defaults": {}}},
        {"seed_steps": 500},
        {"tracking_coef": 0.1},
        {"steps": 200},
        {"preset": "paper"},
        {"ocap": False},
        {"drop_prob": 0.5},
        {"script": "rrl_ppo"},
    ],
    ids=str,
)
def test_runs_whose_settings_differ_are_never_averaged(other):
    write(3, 1)
    write(7, 2, **other)
    tables = [line for line in report().splitlines() if line.startswith("|")]
    assert not any("±" in line for line in tables)
    assert all(any(f"| {x:.2f} |" in line for line in tables) for x in (3, 7))


def test_a_label_names_the_setting_that_differs_and_a_seed_counts_once():
    write(3)
    write(4, learning_rate=0.2)
    copy = write(3)
    text = report()
    assert "| OCARL (learning_rate=0.1) | 3.00 |" in text and "| OCARL (learning_rate=0.2) | 4.00 |" in text
    assert f"`{copy}` repeats" in text


def test_explored_slots_label_only_the_method_that_has_an_explorer():
    for method, explore in (("focus", "cow"), ("focus", "zombie"), ("dreamer", "")):
        write(3, script="focus_dreamer", method=method, explore=explore)
    text = report()
    assert "(explore=cow) |" in text and "(explore=zombie) |" in text and "| Dreamer |" in text


@pytest.mark.parametrize("method", ["random", "dreamer"])
def test_a_method_without_an_explorer_keeps_one_row_whatever_the_explorers_settings(method):
    for seed, explore in enumerate(("cow", "zombie")):
        write(3, script="focus_dreamer", method=method, explore=explore, seed=seed)
    assert "explore=" not in report()


def test_the_ablations_get_their_tables_and_every_figure_exists():
    for seed in (1, 2):
        write(6, seed), write(1, seed, "rrl_ppo"), write(5, seed, ocmr=False), write(4, seed, drop_prob=0.25)
        for module, score in ((None, 8), ("zombie", 3)):
            write(0, seed, task=Z4C4, scores={"Hunter-Z4C0-v0": score}, eval_only=True, disable_module=module)
    text = report()
    parts = {part.split("\n")[0]: part for part in text.split("### ")}
    assert "without" not in parts["Learning (Fig. 3)"] and "Z4C4" not in parts["Learning (Fig. 3)"]
    assert "| OCARL, p = 0.25 | 4.00 ± 0.00" in parts["Dropped objects (Fig. 6)"]
    assert "| OCARL without OCMR | 10.00 ± 0.00" in parts["Ablations (Fig. 7)"]
    assert "| Z4C0 | 8.00 ± 0.00 (8.00, 8.00) | 3.00 ± 0.00 (3.00, 3.00) |" in parts["Disabled modules (Table 2)"]
    figures = re.findall(r"\]\((.+\.png)\)", text)
    assert len(set(figures)) == 4 and all(Image.open(Path("out", name)).width > 500 for name in figures)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"curve"', '"cur', "damaged"),
        ('"return_mean": 9', '"return_mean": NaN', "NaN"),
        ('"return_mean": 9', '"return_mean": "9"', "damaged"),
        ("[50, 0]", "[50]", "damaged"),
        ('"steps": 100, ', "", "damaged"),
        ('"format": 1', '"format": 2', "format 2"),
        ('"env_id": "Hunter-Z1C1-v0"', '"env_id": "Hunter-Z"', "not a Hunter id"),
    ],
)
def test_damaged_and_unfinished_runs_are_named_and_the_rest_reported(old, new, cause, capsys):
    write(3)
    path = write(9, seed=2)
    path.write_text(path.read_text().replace(old, new))
    write(9, seed=3).rename("runs/run 2/checkpoint.pt")
    text = report()
    for shown in (text.replace("`", ""), capsys.readouterr().out):
        assert re.search(f"run 1/result.json cannot be used: .*{cause}", shown) and "run 2 is unfinished" in shown
    assert "| OCARL | 3.00 |" in text


def test_nothing_to_report_is_an_error():
    assert "nowhere is not a folder" in refusal(ocarl_report, "nowhere")
    assert "no finished run" in refusal(ocarl_report, ".")
    assert list(Path().iterdir()) == []


def test_one_budget_is_one_section_however_it_was_rounded():
    write(3, steps=96, total_timesteps=100, num_envs=4, num_steps=8)
    write(4, script="focus_dreamer", total_timesteps=100, found={"masks": "none"})
    text = report()
    assert re.findall("\n## .*", text) == ["\n## Hunter, quick preset, 100 steps"]
    assert "| FOCUS | - | 4.00 |" in text and "| OCARL | - | 3.00 |" in text


def test_two_detectors_under_one_path_get_two_rows():
    write(3, 1, detector="mine.pt", found={"detector_id": "aaaa"})
    write(7, 2, detector="mine.pt", found={"detector_id": "bbbb"})
    assert "| OCARL (detector_id=aaaa) | 3.00 |\n| OCARL (detector_id=bbbb) | 7.00 |" in report()


def test_fine_tuned_seeds_share_a_row_and_their_source_task_is_not_called_unseen():
    origin = {"started_from": {"env_id": Z4C4, "steps": 100, "settings": "a", "tasks": [Z4C4]}}
    for seed in (1, 2):
        write(3, seed, init_from=f"runs/seed-{seed}", found=origin)
    text = report()
    assert "| OCARL, fine-tuned from Z4C4 | 3.00 ± 0.00" in text and "never saw" not in text


def test_a_linked_run_folder_counts_once():
    write(3).parent.rename("elsewhere")
    for name in ("link", "another"):
        Path("runs", name).symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../runs")
    text = report()
    assert "| OCARL | 3.00 |" in text and "repeats" not in text


def test_a_script_of_ones_own_gets_a_row_a_colour_and_a_curve(monkeypatch):
    figures = []
    monkeypatch.setattr(ocarl_report, "save_figure", lambda figure, path: figures.append(figure))
    write(3), write(4, script="my_ppo"), write(5, script="_other")
    assert "| my_ppo | 4.00 |" in report()
    lines = figures[0].axes[0].lines[:3]
    assert len({line.get_color() for line in lines}) == 3
    assert [line.get_ydata()[-1] for line in lines] == [3, 5, 4]
    assert figures[0].axes[0].get_legend_handles_labels()[1][:3] == ["OCARL", "'_other'", "my_ppo"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "in_markdown", "in_a_spreadsheet"),
    [
        (r"\\host\c$\x_\d$", r"\\\\host\\c\$\\x\_\\d\$", r"\\host\c$\x_\d$"),
        ("=SUM(A1)|<b>", r"=SUM(A1)\|\<b\>", "'=SUM(A1)|<b>"),
        ("1-2", "1-2", "'1-2"),
        ('a,"b"', 'a,"b"', 'a,"b"'),
    ],
)
def test_a_users_text_stays_text(name, in_markdown, in_a_spreadsheet):
    write(3, exp_name=name)
    assert f"| OCARL, {in_markdown} | 3.00 |" in report()
    assert {row["exp_name"] for row in rows_of("runs.csv")} == {in_a_spreadsheet}


def test_the_csv_files_have_a_row_for_each_score_and_each_point():
    write(-3), write(4, seed=2)
    report()
    scores = [(row["seed"], row["tested_on"], row["return_mean"], row["learning_rate"]) for row in rows_of("runs.csv")]
    assert scores == [
        ("1", Z4C4, "-6", "0.1"),
        ("1", Z1C1, "-3", "0.1"),
        ("2", Z4C4, "8", "0.1"),
        ("2", Z1C1, "4", "0.1"),
    ]
    points = [(row["curve"], row["tested_on"], row["step"], row["return"]) for row in rows_of("curves.csv")]
    assert len(points) == 8 and points[1:3] == [("training", Z1C1, "100", "-3"), ("evaluation", Z4C4, "100", "-6")]


def test_the_final_return_against_a_flag():
    for seed in (1, 2):
        write(3, seed), write(5, seed, learning_rate=0.3), write(1, seed, "rrl_ppo")
    text = report("--against", "learning-rate").split("the final return against")[-1]
    assert "| OCARL | Z1C1 | 0.1 | 3.00 ± 0.00 (3.00, 3.00) |\n| OCARL | Z1C1 | 0.3 | 5.00 ±" in text
    assert "| RRL | Z1C1 → Z4C4 | 0.1 | 2.00 ±" in text
    assert Path("out", re.search(r"\]\((.+)\)", text)[1]).exists()
    assert "choose from learning-rate" in refusal(ocarl_report, "runs --against preset")


def test_a_run_without_rewards_is_pointed_out_and_a_cut_return_is_not_shown():
    write(0, 1, found={"never_rewarded": True})
    write(0, 2, found={"eval": {Z1C1: {"return_mean": 77, "cut_episodes": 7}}})
    text = report()
    assert "never saw a reward" in text and "cut episodes short" in text and "77" not in text


def test_a_setting_off_the_preset_is_shown_although_all_runs_share_it():
    for seed in (1, 2):
        write(3, seed, found={"defaults": {"learning_rate": 0.5}}, preset_values={})
    assert "| OCARL (learning_rate=0.1) | 3.00 ±" in report()


@pytest.mark.parametrize("script", ["focus_dreamer", "focus_continuous"])
def test_each_script_and_method_has_a_row(script):
    for name, method in itertools.product((script, "my_copy"), ("focus", "random")):
        write(3, script=name, method=method)
    assert "repeats" not in report() and len({row["label"] for row in rows_of("runs.csv")}) == 4


@pytest.mark.parametrize(
    ("task", "ancestors", "is_unseen"),
    [
        (Z1C1, [Z1C1, "Hunter-Z2C2-v0"], True),
        ("Hunter-Z1C1-Z4C4-v0", [Z1C1], False),
        (Z1C1, [Z4C4, "Hunter-Z2C2-v0"], False),
        (Z1C1, [None, "Hunter-Z2C2-v0"], False),
    ],
)
def test_transfer_has_only_runs_that_never_met_z4c4(task, ancestors, is_unseen):
    write(
        3, task=task, found={"started_from": {"env_id": ancestors[-1], "steps": 1, "settings": "", "tasks": ancestors}}
    )
    assert ("never saw" in report()) == is_unseen


def test_an_evaluation_of_unfinished_or_replaced_weights_is_named_and_left_out():
    write(3, total_timesteps=100, found={"weights_id": "new"})
    asked = {"eval_only": True, "total_timesteps": 100, "disable_module": "cow"}
    write(77, found={"weights_id": "old"}, **asked)
    write(77, steps=50, found={"weights_id": "early"}, **asked)
    write(5, found={"weights_id": "new"}, **asked)
    text = report()
    assert "other weights" in text and "unfinished agent" in text and "77" not in text and "| Z1C1 | 5.00 |" in text


def test_any_game_has_a_row_for_random_play():
    write(3, task="mine:Game-v0", scores={"mine:Game-v0": 3}, found={"references": {"mine:Game-v0": {"random": 0.5}}})
    assert "| *random* | 0.50 |" in report()


def test_crafter_has_one_id():
    for seed, task in enumerate(("Crafter-v0", "hunter_env:Crafter-v0")):
        write(3, seed, task=task, scores={task: 3})
    assert "| OCARL | 3.00 ± 0.00" in report()


@pytest.mark.slow
def test_the_figures_of_crafter_and_the_robot_have_columns():
    for folder in (
        "crafter/Crafter-v0__rrl_ppo__1__crafter",
        f"robot/{next((ROOT / 'results/robot').glob('*apt')).name}",
    ):
        shutil.copytree(ROOT / "results" / folder, Path("runs", folder))
    report()
    crafter, robot = rows_of("runs.csv")
    assert (
        float(crafter["crafter.all.score"]) > 0
        and float(crafter["crafter.final_window.success_rates.collect_wood"]) > 0
    )
    assert float(robot["pretraining.explorer.contact_rate"]) > 0 and float(robot["positional_displacement"]) > 0


def test_labelling_reads_each_run_a_fixed_number_of_times():
    class Counted(dict):
        reads = 0

        def get(self, name):
            Counted.reads += 1
            return super().get(name)

    def reads(count):
        runs = [ocarl_report.read_run(path) for _ in range(count)]
        for seed, run in enumerate(runs):
            run.seed, run.settings = seed, Counted(run.settings, learning_rate=seed % 7)
        Counted.reads = 0
        ocarl_report.label_runs(runs, [])
        return Counted.reads

    path = write(3)
    assert reads(300) == 10 * reads(30) > 0
