"""Run folders: what they hold, resuming, and evaluating again."""

import errno
import fcntl
import os
import re
import shlex
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image

import cnn_ppo
import hunter_env
import ocarl_ppo
import ocarl_report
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


def assert_same_run(a, b, killed=False):
    for part in ("agent", "optimizer", "games", "rng", "kept"):
        assert same(checkpoint(a)[part], checkpoint(b)[part]), part
    assert all(result(a)[key] == result(b)[key] for key in ("eval", "curve", "eval_curves"))
    ours, theirs = curves(a), curves(b)
    for tag in theirs.keys() - {"charts/SPS", "hyperparameters/text_summary"}:
        assert len(set(ours[tag])) == len(ours[tag]) and set(ours[tag]) <= set(theirs[tag])
        assert killed or ours[tag] == theirs[tag]  # a kill just after a checkpoint loses its points


def hear_ctrl_c():
    """Tests that run in the background inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def snapshot(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.slow
@every_ppo_script
def test_what_a_finished_run_holds(script, capsys):
    tiny(script, "--env-id Hunter-Z1C0/Z0C1 --total-timesteps 150 --eval-every 64 --capture-video --eval-episodes 1")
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
    for at in (64, 160, 320):  # between checkpoints, and before the final evaluation
        crash(script, f"{TINY} {flags}", at, monkeypatch)
    tiny(script, flags)
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_resumed_runs_time_left_follows_its_present_speed(monkeypatch, capsys):
    flags = "--total-timesteps 96 --save-every 32"
    crash(cnn_ppo, f"{TINY} {flags}", 32, monkeypatch)
    torch.save(checkpoint() | {"seconds": 1e9}, "run/checkpoint.pt")  # it began on a very slow machine
    outcome = tiny(cnn_ppo, flags)
    assert re.search(r"step 64 of 96: .* steps/s, 0:\d\d:\d\d left", capsys.readouterr().out)
    assert outcome["steps_per_second"] < 1e-6  # the result counts the whole run


@pytest.mark.slow
def test_a_run_with_soap_resumes_exactly_across_a_change_of_its_bases(monkeypatch):
    flags = "--optimizer soap --update-epochs 6 --total-timesteps 128 --save-every 32"  # 12 steps a rollout
    tiny(ocarl_ppo, f"{flags} --run-dir whole")
    for at in (32, 64):
        crash(ocarl_ppo, f"{TINY} {flags}", at, monkeypatch)
    tiny(ocarl_ppo, flags)
    assert_same_run("run", "whole")
    assert "Q" in checkpoint()["optimizer"]["state"][0]


@pytest.mark.slow
def test_a_run_survives_ctrl_c_sigterm_and_kill_9():
    flags = f"{TINY} --total-timesteps 1600 --save-every 96 --eval-every 800"
    for number, delay in ((signal.SIGINT, 0), (signal.SIGKILL, 0.013), (signal.SIGTERM, 0.09)):
        process, goal = start(ocarl_ppo, flags, preexec_fn=hear_ctrl_c), saved_step() + 100
        wait_until(lambda goal=goal: saved_step() > goal)
        time.sleep(delay)
        process.send_signal(number)
        output, _ = process.communicate(timeout=60)
        assert "Traceback" not in output and not Path("run/result.json").exists()
        if number == signal.SIGINT:
            assert process.returncode == 130 and output.endswith(
                "\nStopped. The same command resumes from the last checkpoint.\n"
            )
    ocarl_ppo.main(flags.split())
    ocarl_ppo.main(f"{flags} --run-dir whole".split())
    assert_same_run("run", "whole", killed=True)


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
    assert "began with --seed 1" in refusal(ocarl_ppo, f"{TINY} --seed 7")
    assert "--gamma" in refusal(ocarl_ppo, "--eval-only --run-dir run --gamma 0.5")
    for script in (rrl_ppo, smorl_ppo):
        assert "ocarl_ppo.py" in refusal(script, TINY) and "ocarl_ppo.py" in refusal(
            script, "--eval-only --run-dir run"
        )
    assert snapshot() == before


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
        assert re.fullmatch("run has stopped: .*No space left.*same command resumes it", refusal(ocarl_ppo, TINY))
    assert Path("run/checkpoint.pt").read_bytes() == before[Path("run/checkpoint.pt")]
    assert tiny(ocarl_ppo)["steps"] == 64 and not list(Path("run").glob("*.tmp"))


def test_a_loss_that_is_not_finite_is_never_saved_and_the_advice_works():
    assert "not finite" in refusal(ocarl_ppo, f"{TINY} --learning-rate 1e9 --update-epochs 2 --save-every 1")
    assert saved_step() == -1 and not Path("run/result.json").exists()
    assert tiny(ocarl_ppo, "--learning-rate 1e-3")["steps"] == 64


def test_time_alone_brings_a_checkpoint(monkeypatch):
    for seconds, saved in ((1000, 32), (0, 96)):  # the first update is always saved
        monkeypatch.setattr(cnn_ppo, "SAVE_SECONDS", seconds)
        crash(cnn_ppo, f"{TINY} --total-timesteps 320 --run-dir {seconds}", 96, monkeypatch)
        assert saved_step(str(seconds)) == saved


def test_a_run_that_finished_while_this_one_started_is_not_overwritten(monkeypatch):
    make_episodes = hunter_env.make_episodes

    def be_overtaken(*arguments):
        monkeypatch.setattr(hunter_env, "make_episodes", make_episodes)
        tiny(cnn_ppo, "--seed 2")
        return make_episodes(*arguments)

    monkeypatch.setattr(hunter_env, "make_episodes", be_overtaken)
    assert "began with --seed 2" in refusal(cnn_ppo, TINY) and checkpoint()["args"]["seed"] == 2


def test_a_folder_that_cannot_be_locked_is_named(monkeypatch, capsys):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert tiny(cnn_ppo)["steps"] == 64 and "run cannot be locked" in capsys.readouterr().err


def test_a_tilde_is_the_home_folder_in_every_path(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    Path("home").mkdir()
    shutil.copy(SHIPPED / "hunter.pt", "home")
    tiny(ocarl_ppo, "--run-dir=~/a --detector=~/hunter.pt")
    tiny(ocarl_ppo, "--run-dir=~/b --init-from=~/a")
    ocarl_report.main(["~", "--out=~/report"])
    assert Path("home/report/report.md").exists() and list(Path().iterdir()) == [Path("home")]


@pytest.mark.parametrize("words", ["--preset quick --help", "-h --preset=quick"])
def test_help_shows_the_chosen_presets_defaults(words, capsys):
    with pytest.raises(SystemExit):
        ocarl_ppo.main(words.split())
    shown = capsys.readouterr().out
    assert str(ocarl_ppo.PRESETS["quick"]["total_timesteps"]) in shown and "5000000" not in shown


@every_ppo_script
def test_help_has_groups_and_explains_every_flag(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    with pytest.raises(SystemExit):
        script.main(["--help"])
    shown = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert re.search("method options.*--layer-norm.*run options.*--seed.*PPO options.*--gamma.*evaluation opt", shown)
    source = Path(script.__file__).read_text()
    for name in vars(script.Args()).keys() - {"preset_values"}:
        assert re.search(rf"(?m)^    {name}: .*  # (.*)", source)[1] in shown


def test_a_run_opens_with_its_yardsticks_and_ends_with_commands_that_work(capsys):
    references = rrl_ppo.train(rrl_ppo.parse_args([*TINY.split(), "--run-dir", "my runs/a;b"]))["references"]
    first, *_, film, _, compare = capsys.readouterr().out.splitlines()
    assert "returns {random:.2f} and scripted {scripted:.2f}".format(**references["Hunter-Z1C1-v0"]) in first
    for script, line in ((rrl_ppo, film), (ocarl_report, compare)):
        path, *words = shlex.split(line.partition(" python ")[2])
        assert Path(path).samefile(script.__file__)
        script.main(words)
    assert list(Path("my runs/a;b").rglob("*.gif")) and "RRL" in Path("runs/report/report.md").read_text()


def test_each_seed_is_evaluated_on_episodes_of_its_own():
    flags = "--learning-rate 1e-9 --eval-episodes 20 --env-id toy_games:Signal-v0"
    outcomes = [tiny(cnn_ppo, f"{flags} --seed {seed} --run-dir {seed}") for seed in (1, 2, 3)]
    for key in ("eval", "references"):
        assert len({str(outcome[key]) for outcome in outcomes}) > 1


@pytest.mark.slow
def test_other_games_have_a_view_too():
    tiny(ocarl_ppo, "--env-id Crafter-v0 --eval-episodes 1 --capture-video --category-input")
    tiny(rrl_ppo, "--env-id toy_games:Counter-v0 --capture-video --run-dir other")
    for path, height in (("run/videos/Crafter-v0-view.gif", 452), ("other/videos/toy_games_Counter-v0-view.gif", 424)):
        with Image.open(path) as gif:
            assert gif.size == (600, height) and gif.n_frames > 1


def test_a_run_trains_in_a_thread():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(cnn_ppo.main, TINY.split()).result()
    assert result()["steps"] == 64


@pytest.mark.slow
def test_a_result_names_its_detector():
    assert tiny(ocarl_ppo)["detector_id"] == ocarl_ppo.load(SHIPPED / "hunter.pt", "detector")["id"]
