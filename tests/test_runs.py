"""Run folders: what they hold, resuming, and evaluating again."""

import errno
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image

import cnn_ppo
import ocarl_ppo
import rrl_ppo
import smorl_ppo
from helpers import (
    PPO_SCRIPTS,
    SHIPPED,
    TINY,
    checkpoint,
    crash,
    curves,
    every_ppo_script,
    refusal,
    result,
    same,
    saved_step,
    start,
    tiny,
    wait_until,
)


def assert_same_run(a, b):
    for part in ("agent", "optimizer", "games", "rng", "kept"):
        assert same(checkpoint(a)[part], checkpoint(b)[part]), part
    assert all(result(a)[key] == result(b)[key] for key in ("eval", "curve", "eval_curves"))
    ours, theirs = curves(a), curves(b)
    assert [step for step, _ in ours.pop("charts/SPS")] == [step for step, _ in theirs.pop("charts/SPS")]
    assert ours == theirs


def snapshot(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.slow
@every_ppo_script
def test_what_a_finished_run_holds(script, capsys):
    tiny(script, "--env-id Hunter-Z1C0/Z0C1 --total-timesteps 150 --eval-every 64 --capture-video")
    outcome, tasks = result(), ["Hunter-Z1C0-Z0C1-v0", "Hunter-Z4C4-v0"]
    assert (outcome["format"], outcome["script"], outcome["steps"]) == (1, script.SCRIPT, 128)
    assert outcome["args"]["env_id"] == tasks[0] and outcome["args"]["total_timesteps"] == 150
    assert outcome["steps_per_second"] > 0 and outcome["versions"]["torch"] and outcome["hardware"]["cpu"]
    assert list(outcome["eval"]) == tasks and outcome["curve"]
    assert set(outcome["eval"][tasks[1]]) - {"shot_rate"} == {"return_mean", "return_se", "episodes", "clear_rate"}
    assert [step for step, _ in outcome["eval_curves"][tasks[1]]] == [64, 128]
    assert {"charts/episodic_return", "charts/SPS", "losses/value_loss", f"eval/{tasks[1]}"} <= set(curves())
    views = [f"{task}-view" for task in tasks if script.SCRIPT in ("ocarl_ppo", "rrl_ppo")]
    assert {path.stem for path in Path("run/videos").iterdir()} == {*tasks, *views}
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("steps/s", "left", "random", "scripted")) and "\r" not in printed


@pytest.mark.slow
def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, cnn_ppo.__file__, *TINY.split()]
    subprocess.run(
        command, stdout=theirs, stderr=theirs, check=True, env=os.environ | {"TQDM_NCOLS": "100", "TQDM_NROWS": "9"}
    )
    screen = os.read(ours, 10_000).decode()
    assert "\r100%" in screen and "steps/s" in screen


def test_flags_override_the_preset_and_different_runs_get_different_folders():
    args = ocarl_ppo.parse_args("--gamma 0.99 --preset quick".split())
    assert (args.gamma, args.encoder, args.num_envs * args.num_steps) == (0.99, "patch", 1024)
    variants = ["", "--seed 2", "--preset quick", "--env-id Hunter-Z4C4", "--gamma 0.9", "--total-timesteps 1e6"]
    folders = [script.parse_args(flags.split()).run_dir for script in PPO_SCRIPTS for flags in variants]
    folders += [ocarl_ppo.parse_args(x.split()).run_dir for x in ("--no-ocap", "--no-ocmr", "--detector x.pt")]
    assert len(set(folders)) == len(folders)
    assert ocarl_ppo.parse_args("--env-id Hunter-Z1C1 --device cpu --eval-episodes 5".split()).run_dir == folders[0]


@pytest.mark.slow
def test_evaluating_and_saving_more_often_changes_nothing_in_training():
    tiny(ocarl_ppo, "--drop-prob 0.5 --run-dir a")
    tiny(ocarl_ppo, "--drop-prob 0.5 --run-dir b --eval-every 1 --save-every 1 --capture-video")
    tiny(ocarl_ppo, "--drop-prob 0.5 --run-dir c --seed 2")
    assert same(checkpoint("a")["agent"], checkpoint("b")["agent"]) and result("a")["eval"] == result("b")["eval"]
    assert not same(checkpoint("a")["agent"], checkpoint("c")["agent"])


@pytest.mark.slow
@every_ppo_script
def test_a_resumed_run_is_bit_identical(script, monkeypatch):
    flags = "--total-timesteps 320 --save-every 96 --eval-every 128" + " --drop-prob 0.3" * (script is ocarl_ppo)
    tiny(script, f"{flags} --run-dir whole")
    for at in (32, 160, 320):  # before the first periodic checkpoint, between two, and before the final evaluation
        crash(script, f"{TINY} {flags}", at, monkeypatch)
    tiny(script, flags)
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_run_survives_ctrl_c_sigterm_and_kill_9():
    flags = f"{TINY} --total-timesteps 2560 --save-every 96 --eval-every 640"
    for number, delay in ((signal.SIGINT, 0), (signal.SIGKILL, 0.013), (signal.SIGTERM, 0), (signal.SIGKILL, 0.09)):
        process, goal = start(ocarl_ppo, flags), saved_step() + 100
        wait_until(lambda goal=goal: saved_step() > goal)
        time.sleep(delay)
        process.send_signal(number)
        output, _ = process.communicate(timeout=60)
        assert "Traceback" not in output and not Path("run/result.json").exists()
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and f"saved at step {saved_step():,}" in output
    ocarl_ppo.main(flags.split())
    ocarl_ppo.main(f"{flags} --run-dir whole".split())
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_two_processes_cannot_train_in_one_folder():
    process = start(cnn_ppo, flags := f"{TINY} --total-timesteps 1e6")
    try:
        wait_until(lambda: saved_step() >= 0)
        assert "another process" in refusal(cnn_ppo, flags)
    finally:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_a_finished_run_says_so_even_without_its_checkpoint(capsys):
    first, before = tiny(ocarl_ppo), snapshot()
    assert tiny(ocarl_ppo) == first and snapshot() == before and "is finished" in capsys.readouterr().out
    Path("run/checkpoint.pt").unlink()
    assert tiny(ocarl_ppo) == first and not Path("run/checkpoint.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("finished", [False, True])
def test_changed_settings_and_other_scripts_are_refused_by_name(finished, monkeypatch):
    tiny(ocarl_ppo) if finished else crash(ocarl_ppo, TINY, 32, monkeypatch)
    before = snapshot()
    message = refusal(ocarl_ppo, f"{TINY} --gamma 0.5 --seed 7")
    assert "--gamma" in message and "--seed 1 (not 7)" in message
    assert "--gamma" in refusal(ocarl_ppo, "--eval-only --run-dir run --gamma 0.5")
    for script in (rrl_ppo, smorl_ppo):
        assert "ocarl_ppo.py" in refusal(script, TINY) and "ocarl_ppo.py" in refusal(
            script, "--eval-only --run-dir run"
        )
    assert snapshot() == before


@pytest.mark.slow
def test_a_detector_replaced_under_a_run_is_refused():
    shutil.copy(SHIPPED / "hunter.pt", "mine.pt")
    tiny(ocarl_ppo, "--detector mine.pt")
    torch.save(torch.load("mine.pt") | {"id": "retrained"}, "mine.pt")
    assert "--detector mine.pt has changed" in refusal(ocarl_ppo, f"{TINY} --detector mine.pt")


@pytest.mark.slow
@every_ppo_script
def test_eval_only_needs_nothing_but_the_folder_and_leaves_it_as_it_was(script):
    shutil.copy(SHIPPED / "hunter.pt", "mine.pt")
    trained = tiny(script, "--detector mine.pt" * (script in (ocarl_ppo, smorl_ppo)))
    Path("mine.pt").unlink()
    Path("run").rename("moved")
    before = snapshot("moved")
    assert script.train(script.parse_args("--eval-only --run-dir moved".split()))["eval"] == trained["eval"]
    other = script.train(script.parse_args("--eval-only --run-dir moved --eval-env-ids Hunter-Z8C8".split()))
    assert list(other["eval"]) == ["Hunter-Z8C8-v0"] and other["steps"] == 64
    assert len(list(Path("moved/eval").glob("*/result.json"))) == 2 and snapshot("moved") == before


@pytest.mark.slow
def test_eval_only_records_the_disabled_module():
    tiny(ocarl_ppo)
    for name in ("zombie", "cow"):
        ocarl_ppo.main(f"--eval-only --run-dir run --disable-module {name}".split())
    assert {result(folder)["args"]["disable_module"] for folder in Path("run/eval").iterdir()} == {"zombie", "cow"}
    for wrong in ("dragon", "0", "5"):
        assert "(zombie)" in refusal(ocarl_ppo, f"--eval-only --run-dir run --disable-module {wrong}")
    assert "--eval-only" in refusal(ocarl_ppo, f"{TINY} --run-dir new --disable-module cow")


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint_whole(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    crash(ocarl_ppo, f"{TINY} --save-every 32", 32, monkeypatch)
    before = snapshot()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in refusal(ocarl_ppo, TINY)
    assert Path("run/checkpoint.pt").read_bytes() == before[Path("run/checkpoint.pt")]
    assert not list(Path("run").glob("*.tmp")) and tiny(ocarl_ppo)["steps"] == 64


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint():
    assert "not finite" in refusal(ocarl_ppo, f"{TINY} --learning-rate 1e9 --save-every 1")
    assert all(x.isfinite().all() for x in checkpoint()["agent"].values() if torch.is_tensor(x))
    assert not Path("run/result.json").exists()


@pytest.mark.slow
def test_other_games_have_a_view_too():
    tiny(ocarl_ppo, "--env-id Crafter-v0 --eval-episodes 1 --capture-video --category-input")
    tiny(rrl_ppo, "--env-id toy_games:Counter-v0 --capture-video --run-dir other")
    for path, height in (("run/videos/Crafter-v0-view.gif", 452), ("other/videos/toy_games_Counter-v0-view.gif", 424)):
        with Image.open(path) as gif:
            assert gif.size == (600, height) and gif.n_frames > 1


@pytest.mark.slow
def test_a_closed_terminal_saves_the_run():
    process = start(cnn_ppo, f"{TINY} --total-timesteps 1e8 --save-every 1e8", preexec_fn=hear_hangups)
    assert any("steps/s" in line for line in process.stdout)
    process.send_signal(signal.SIGHUP)
    process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGHUP and saved_step() > 0


def hear_hangups():
    """Tests that run under nohup would pass its deafness on."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.mark.slow
@pytest.mark.parametrize(("ctrl_c", "status"), [(True, 130), (False, 141)], ids=["tee", "head"])
def test_a_run_whose_reader_has_gone_saves_first(ctrl_c, status):
    process = start(cnn_ppo, f"{TINY} --total-timesteps 1e8 --save-every 1e8")
    assert any("steps/s" in line for line in process.stdout)
    process.stdout.close()
    if ctrl_c:
        process.send_signal(signal.SIGINT)
    assert process.wait(60) == status and saved_step() > 0


def test_a_run_trains_in_a_thread():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(cnn_ppo.main, TINY.split()).result()
    assert result()["steps"] == 64


@pytest.mark.slow
def test_a_result_names_its_detector():
    assert tiny(ocarl_ppo)["detector_id"] == ocarl_ppo.load(SHIPPED / "hunter.pt", "detector")["id"]
