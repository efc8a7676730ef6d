"""A begun run keeps its settings when its preset changes."""

import shutil
from pathlib import Path

import pytest

import cnn_ppo
import focus_continuous
import focus_dreamer
import ocarl_ppo
from helpers import PPO_SCRIPTS, ROOT, TINY, TINY_FOCUS, TINY_ROBOT, checkpoint, crash, refusal, result, same, tiny

pytestmark = pytest.mark.slow
ANYWHERE = TINY.replace(" --run-dir run", "")


def retune(script, monkeypatch, **values):
    monkeypatch.setitem(script.PRESETS, "quick", script.PRESETS["quick"] | values)


@pytest.mark.parametrize("script", [*PPO_SCRIPTS, focus_dreamer], ids=lambda script: script.SCRIPT)
def test_a_stopped_run_ends_as_if_its_preset_had_stayed(script, monkeypatch, capsys):
    flags = f"{TINY_FOCUS if script is focus_dreamer else TINY} --save-every 16"
    script.main(f"{flags} --run-dir whole".split())
    crash(script, flags, 32, monkeypatch)
    retune(script, monkeypatch, gamma=0.5, max_grad_norm=0.1)  # one value changes, and one is new to the preset
    script.main(flags.split())
    assert same(checkpoint()["agent"], checkpoint("whole")["agent"])
    assert f"keeps its --gamma {result('whole')['args']['gamma']}" in capsys.readouterr().err

    retune(script, monkeypatch, gamma=0.6)
    assert script.train(script.parse_args(flags.split())) == result()
    assert script.parse_args(f"{flags} --run-dir new".split()).gamma == 0.6


def test_a_robot_run_keeps_its_preset(monkeypatch):
    crash(focus_continuous, f"{TINY_ROBOT} --save-every 50", 50, monkeypatch)
    retune(focus_continuous, monkeypatch, gamma=0.5)
    assert focus_continuous.parse_args(TINY_ROBOT.split()).gamma == checkpoint()["args"]["gamma"] != 0.5


def test_a_warm_up_that_outlasts_the_presets_pre_training_still_leaves_time_to_explore():
    args = focus_dreamer.parse_args("--preset quick --warmup-share 0.5".split())
    assert (args.warmup_share, args.pretrain_share) == (0.5, 0.7)
    assert focus_dreamer.parse_args("--preset quick --warmup-share 0.3".split()).pretrain_share == 0.35
    assert "cannot exceed" in refusal(focus_dreamer, "--preset quick --warmup-share 0.5 --pretrain-share 0.35")


def test_a_begun_runs_settings_are_the_defaults_and_a_flag_that_contradicts_them_is_refused():
    began = tiny(cnn_ppo, "--gae-lambda 0.7")
    assert cnn_ppo.train(cnn_ppo.parse_args(["--run-dir", "run"])) == began
    assert "began with --gae-lambda 0.7" in refusal(cnn_ppo, f"{TINY} --gae-lambda 0.9")


@pytest.mark.parametrize(
    "flag", ["", "--gamma 0.5", f"--gamma {cnn_ppo.PRESETS['quick']['gamma']}"], ids=["none", "new value", "old value"]
)
def test_the_same_command_finds_its_folder_after_the_preset_has_changed(flag, monkeypatch):
    words = f"{ANYWHERE} {flag}".split()
    began = cnn_ppo.train(cnn_ppo.parse_args(words))
    retune(cnn_ppo, monkeypatch, gamma=0.5, ent_coef=0.3)
    assert cnn_ppo.train(cnn_ppo.parse_args(words)) == began
    assert len(list(Path("runs").iterdir())) == 1
    assert cnn_ppo.parse_args([*words, "--gamma", "0.7"]).ent_coef == 0.3  # another command is a new run


def test_a_damaged_run_stops_its_own_command_alone():
    folder = Path(cnn_ppo.parse_args(ANYWHERE.split()).run_dir)
    folder.mkdir(parents=True)
    (folder / "checkpoint.pt").write_text("cut short")
    assert "damaged" in refusal(cnn_ppo, ANYWHERE)
    assert Path(cnn_ppo.parse_args(f"{ANYWHERE} --gamma 0.7".split()).run_dir) != folder


def test_a_checkpoint_that_does_not_record_its_preset_keeps_it_too(monkeypatch):
    Path("run").mkdir()
    shutil.copy(ROOT / "tests/fixtures/format1/checkpoint.pt", "run")
    assert "preset_values" not in checkpoint()["args"]
    retune(ocarl_ppo, monkeypatch, ent_coef=0.3)
    assert tiny(ocarl_ppo)["args"]["ent_coef"] == 0.02
