"""Bad values and files get one line that names the cause, before anything is written."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import ocarl_ppo
import smorl_ppo
import space_pretrain
from helpers import SHIPPED, TINY, every_ppo_script, refusal, tiny

COUNTS = "total-timesteps num-envs num-steps num-minibatches update-epochs save-every eval-every eval-episodes"


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        *(f"--{name} {value}" for name in COUNTS.split() for value in ("0", "1.5")),
        *(f"--{name} {value}" for name in ("gamma", "gae-lambda", "drop-prob") for value in ("2", "-0.1", "nan")),
        *(f"--{name} {value}" for name in ("learning-rate", "max-grad-norm") for value in ("0", "inf", "fast")),
        *("--ent-coef -1", "--cat-coef nan", "--seed -1", "--seed 1e30", "--num-heads 3", "--preset fast"),
        *("--device gpu", "--device cuda:99", "--no-such-flag 1", "--num-minibatches 3", "--num-minibatches 1024"),
        *("--num-envs 1 --num-steps 129", "--num-steps 1e6", "--num-envs 1e5 --num-steps 1"),
        *("--eval-episodes 2e9", "--expert-scale 0", "--num-envs nan", "--num-envs -3"),
    ],
)
def test_a_bad_value_is_refused_by_its_flags_name(flags, tmp_path):
    assert flags.split()[0] in refusal(ocarl_ppo, flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags",
    [
        *("--num-categories 0", "--num-categories some", "--num-categories 300", "--object-size 64", "--sigma 0"),
        *("--train-steps 0", "--num-frames 1e9", "--background-components -1", "--device gpu", "--frames nowhere"),
    ],
)
def test_pretraining_refuses_bad_values_too(flags, tmp_path):
    assert flags.split()[0] in refusal(space_pretrain, flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("value", ["0", "1e9"])
def test_smorl_checks_its_queries(value):
    assert "--num-queries" in refusal(smorl_ppo, f"--num-queries {value}")


@pytest.mark.parametrize("flags", ["--total-timesteps 1e6", "--total-timesteps 1_000_000", "--total_timesteps=1.0E6"])
def test_a_million_can_be_written_in_the_usual_ways(flags):
    total = ocarl_ppo.parse_args(flags.split()).total_timesteps
    assert total == 1_000_000 and type(total) is int


@every_ppo_script
def test_mistakes_that_any_script_catches_before_training(script, tmp_path):
    assert "1,024" in refusal(script, "--total-timesteps 100")
    assert "Hunter-ZmCn" in refusal(script, "--env_id hunter-z1c1")
    assert "1 to 49" in refusal(script, "--eval-env-ids Hunter-Z1C1-v0 Hunter-Z40C40-v0")
    assert "17 actions" in refusal(script, "--eval-env-ids Crafter-v0")
    assert "no checkpoint" in refusal(script, "--eval-only --run-dir nowhere")
    assert not list(tmp_path.iterdir())
    Path("run").write_text("a file")
    assert "run" in refusal(script, TINY) and Path("run").read_text() == "a file"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size)
    data[largest.header_offset + 1000] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "empty": (lambda path: path.write_bytes(b""), "cut short"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:5000]), "cut short"),
    "one bit": (flip_a_bit, "damaged"),
    "text": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "not a"),
    "pickle": (lambda path: path.write_bytes(pickle.dumps(Path("x"))), "not a"),
    "someone else's": (lambda path: torch.save({"weight": torch.zeros(1)}, path), "not a"),
    "a tensor": (lambda path: torch.save(torch.zeros(1), path), "not a"),
    "newer": (lambda path: torch.save(torch.load(path) | {"format": 2}, path), "format 2, newer"),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_detector_or_checkpoint_is_named_and_left_alone(damage):
    harm, cause = DAMAGE[damage]
    Path("mine.pt").write_bytes((SHIPPED / "hunter.pt").read_bytes())
    harm(Path("mine.pt"))
    assert "mine.pt" in (message := refusal(ocarl_ppo, f"{TINY} --detector mine.pt")) and cause in message
    assert not Path("run").exists()

    tiny(ocarl_ppo)
    Path("run/result.json").unlink()
    harm(path := Path("run/checkpoint.pt"))
    before = path.read_bytes()
    for flags in (TINY, "--eval-only --run-dir run"):
        assert str(path) in (message := refusal(ocarl_ppo, flags)) and cause in message
    assert path.read_bytes() == before


@pytest.mark.slow
def test_a_bad_result_is_named():
    outcome = tiny(ocarl_ppo)
    for text, cause in ((json.dumps(outcome)[:99], "cut short"), ("[]", "not a result"), ('{"format": 2}', "newer")):
        Path("run/result.json").write_text(text)
        assert cause in refusal(ocarl_ppo, TINY)


@pytest.mark.slow
@pytest.mark.parametrize("script", [ocarl_ppo, smorl_ppo])
def test_a_detector_must_exist_be_a_detector_and_fit_the_game(script):
    tiny(script, "--run-dir other")
    assert "no detector file at nowhere.pt" in refusal(script, "--detector nowhere.pt")
    assert "no detector file at other" in refusal(script, "--detector other")
    assert "is a checkpoint file of" in refusal(script, "--detector other/checkpoint.pt")
    assert "made for Hunter, not Crafter-v0" in refusal(script, f"--env-id Crafter-v0 --detector {SHIPPED}/hunter.pt")


def test_args_made_by_hand_are_refused_because_they_would_ignore_their_preset():
    with pytest.raises(ValueError, match="parse_args"):
        ocarl_ppo.train(ocarl_ppo.Args(preset="quick"))


@pytest.mark.slow
def test_from_a_shell_a_refusal_is_one_line_and_help_is_not_an_error():
    command = [sys.executable, ocarl_ppo.__file__]
    bad = subprocess.run([*command, "--total-timesteps", "1"], capture_output=True, text=True, check=False)
    assert (bad.returncode, bad.stdout, bad.stderr.count("\n")) == (1, "", 1) and "less than a rollout" in bad.stderr
    assert "lambda_cat" in subprocess.check_output([*command, "--help"], text=True)


@pytest.mark.slow
def test_a_wrong_flag_is_named_in_a_windows_code_page():
    command, environment = [sys.executable, ocarl_ppo.__file__, "--gama", "1"], {"PYTHONIOENCODING": "cp1252"}
    bad = subprocess.run(command, capture_output=True, env=os.environ | environment, check=False)
    assert bad.returncode == 2 and b"--gama" in bad.stderr and b"Traceback" not in bad.stderr


def test_a_value_after_a_switch_is_refused():
    assert "False" in refusal(ocarl_ppo, "--ocap False")
