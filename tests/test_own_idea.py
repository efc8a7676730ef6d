"""A copied and edited script: its flags, its runs, and the docs' recipes from start to end."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cnn_ppo
import ocarl_report
from helpers import ROOT, SEED_FLAG, TINY, checkpoint, copy_project, crash, refusal, replace_in, result, tiny


def test_a_new_flag_has_no_range_but_the_one_beside_it(edit):
    script = edit(SEED_FLAG, f"    extra_layers: int = 0\n    width: Count = 8\n{SEED_FLAG}")
    assert script.parse_args(["--extra-layers", "-1"]).extra_layers == -1
    assert "--width: 0 is no int from 1" in refusal(script, "--width 0")


@pytest.mark.slow
def test_a_run_opens_after_one_of_its_flags_is_removed(edit):
    trained = tiny(edit(SEED_FLAG, f"    extra_layers: int = 0\n{SEED_FLAG}"), "--extra-layers 2")
    script = edit()
    assert script.train(script.parse_args("--eval-only --run-dir run --trust-code".split()))["eval"] == trained["eval"]


@pytest.mark.slow
def test_runs_from_before_a_new_flag_share_a_row_with_those_at_its_default(edit):
    tiny(edit(), "--run-dir runs/1")
    script = edit(SEED_FLAG, f"    extra_layers: int = 0\n{SEED_FLAG}")
    tiny(script, "--run-dir runs/2 --seed 2")
    tiny(script, "--run-dir runs/3 --seed 3 --extra-layers 1")
    runs = ocarl_report.label_runs(ocarl_report.find_runs([Path("runs")], trust_code=True)[0], [])
    assert [re.search("extra_layers=(.)", run.label)[1] for run in runs] == ["0", "0", "1"]
    assert runs[0].label == runs[1].label


def test_an_experiments_name_gives_it_a_folder_under_runs_whatever_it_holds():
    names = ["", "wide", "a/b", "a_b", "../up", "迷路", "競走"]
    folders = [Path(cnn_ppo.parse_args(["--exp-name", name]).run_dir) for name in names]
    assert len(set(folders)) == len(names) and {folder.parent for folder in folders} == {Path("runs")}
    assert folders[1].name == "Hunter-Z1C1-v0__cnn_ppo__paper__1__wide"


def test_tensorboard_gets_the_settings():
    tiny(cnn_ppo, "--gamma 0.5 --exp-name *bold*")
    (event,) = EventAccumulator("run").Reload().Tensors("hyperparameters/text_summary")
    assert {"    gamma: 0.5", "    exp_name: '*bold*'"} <= set(event.tensor_proto.string_val[0].decode().splitlines())


def test_tracking_without_wandb_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal(cnn_ppo, f"{TINY} --track") and not Path("run/checkpoint.pt").exists()


@pytest.mark.slow
def test_tracking_logs_settings_and_curves_and_a_resumed_run_keeps_its_id(monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path.cwd()))
    flags = "--track --wandb-project-name my-project --save-every 32"
    try:
        crash(cnn_ppo, f"{TINY} {flags}", 32, monkeypatch)
        tiny(cnn_ppo, flags)
    finally:
        importlib.import_module("wandb").teardown()
    logs = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {log.stem for log in logs} == {f"run-{checkpoint()['kept']['wandb_id']}"}
    logged = b"".join(log.read_bytes() for log in logs)
    assert all(word in logged for word in (b"my-project", b"gae_lambda", b"losses/entropy", b"eval/Hunter-Z4C4-v0"))


BRIEFLY = "--num-envs 2 --num-steps 16 --num-minibatches 2 --total-timesteps 64 --eval-episodes 2"


def follow(page, edited, endings, monkeypatch):
    """Do what a page of the docs says. A command that holds a key of `endings` gets those flags too."""
    copy_project()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for kind, block in re.findall(r"```(bash|diff)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        if kind == "diff":
            old, new = ("".join(x[1:] for x in block.splitlines(True) if x[0] != sign) for sign in "+-")
            assert Path(edited).read_text().count(old) == 1
            replace_in(edited, old, new)
            continue
        for command in block.splitlines():
            if command.startswith("cd "):
                os.chdir(command[3:])
            else:
                flags = [ending for key, ending in endings.items() if key in command]
                subprocess.run(" ".join([command, *flags]), shell=True, check=True)


@pytest.mark.slow
def test_the_recipe_for_a_changed_game_leads_to_a_section_of_its_own(monkeypatch):
    endings = {"--preset": BRIEFLY, "--pretrained": "--eval-episodes 40"}
    endings["python space_pretrain.py"] = "--num-frames 500 --train-steps 150"
    follow("change-the-game.md", "hunter_env.py", endings, monkeypatch)
    (before,), (after,) = (Path(x).glob("pretrained/eval/*") for x in ("runs", "skeletons/runs"))
    assert (
        result(before)["eval"]["Hunter-Z4C4-v0"]["return_mean"]
        > 8
        > 4
        > result(after)["eval"]["Hunter-Z4C4-v0"]["return_mean"]
    )
    (trained,) = Path("skeletons/runs").glob("Hunter-*")
    assert result(trained)["detector_id"] == result("skeletons/runs/detector")["detector_id"]
    report = Path("runs/report/report.md").read_text()
    assert "## Hunter, quick" in report and f"## Hunter in version {result(trained)['game_code']}, quick" in report


@pytest.mark.slow
def test_the_walkthrough_leads_to_a_table_beside_ocarl_and_rrl(monkeypatch):
    endings = {"benchmark.sh": f"--seeds 1 -- {BRIEFLY}", "python my_ppo.py": BRIEFLY}
    follow("your-own-idea.md", "my_ppo.py", endings, monkeypatch)
    report = Path("runs/benchmark/quick/report/report.md").read_text()
    rows = re.findall(r"(?m)^\| ([^|*]+) \|", report.split("training task:")[1].split("The mean")[0])
    rows = [re.sub(r"(, | \()num_envs.*", "", row) for row in rows]
    assert rows == ["Trained on", "OCARL", "RRL", "my_ppo (mean_share=0.25", "my_ppo (mean_share=0.5"]
    assert re.search(r"\| my_ppo .* \| Z1C1 → Z4C4 \| 0.25 \|", Path("runs/report/report.md").read_text())
    folders = sorted(Path("runs/benchmark/quick").glob("*_ppo__*"))
    weights = {tuple(checkpoint(folder)["agent"]["critic.weight"][0].tolist()) for folder in folders}
    assert len(weights) == 4 and {result(folder)["script"] for folder in folders} == {"ocarl_ppo", "rrl_ppo", "my_ppo"}
