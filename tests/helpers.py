"""Ways to run the scripts and to read what they leave."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import cnn_ppo
import ocarl_ppo
import rrl_ppo
import smorl_ppo

ROOT = Path(__file__).parent.parent
SHIPPED = ROOT / "ocarl_weights"
# benchmark.sh's list, from an interpreter that only prints its arguments.
EXPERIMENTS = subprocess.check_output(["bash", ROOT / "benchmark.sh"], env=os.environ | {"PYTHON": "echo"}, text=True)
EXPERIMENTS = EXPERIMENTS.split("benchmark.py ", 1)[1].strip()
PPO_SCRIPTS = [ocarl_ppo, rrl_ppo, smorl_ppo, cnn_ppo]
every_ppo_script = pytest.mark.parametrize("script", PPO_SCRIPTS, ids=lambda script: script.SCRIPT)

SEED_FLAG = "    seed: Annotated"  # a copy of a script gets a new flag before this

# Two rollouts of 32 steps. A flag given later overrides one given here.
TINY = "--preset quick --device cpu --num-envs 2 --num-steps 16 --num-minibatches 2 --total-timesteps 64"
TINY += " --eval-episodes 2 --run-dir run"
# 16 steps of warm-up, 16 more of pre-training and 32 of fine-tuning, with an update every 8.
TINY_FOCUS = "--preset quick --device cpu --num-envs 2 --total-timesteps 64 --pretrain-share 0.5 --warmup-share 0.25"
TINY_FOCUS += " --learning-starts 8 --train-frequency 8 --batch-size 2 --batch-length 3 --horizon 2"
TINY_FOCUS += " --eval-episodes 2 --run-dir run"
# An episode of FetchPush in pre-training and one in fine-tuning, each followed by two updates.
TINY_ROBOT = "--preset quick --device cpu --total-timesteps 100 --pretrain-share 0.5 --warmup-share 0"
TINY_ROBOT += " --learning-starts 10 --train-frequency 25 --batch-size 2 --batch-length 3 --horizon 2"
TINY_ROBOT += " --eval-episodes 1 --run-dir run"


def tiny(script, flags=""):
    """Run a PPO script for a moment, in this process. Returns its result."""
    return script.train(script.parse_args(f"{TINY} {flags}".split()))


def agent_of(script, flags="", num_actions=9):
    return script.make_agent(script.parse_args(f"--preset quick {flags}".split()), num_actions, {})


def refusal(script, flags):
    """The one line with which a script refuses these flags, or tyro's complaint about them."""
    with pytest.raises(SystemExit) as stop, contextlib.redirect_stderr(io.StringIO()) as complaint:
        script.main(flags.split())
    message = " ".join(complaint.getvalue().replace("│", "").split()) if stop.value.code == 2 else stop.value.code
    assert isinstance(message, str) and message and "\n" not in message
    return message


def crash(script, flags, at, monkeypatch):
    """Train until step `at` has been logged, then fall over."""
    advance = script.Run.advance

    def advance_then_crash(run, step, scalars):
        advance(run, step, scalars)
        if step == at:
            raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(script.Run, "advance", advance_then_crash)
        script.train(script.parse_args(flags.split()))


def start(script, flags, **options):
    """Start a script as a user would, in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, script.__file__, *flags.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        **options,
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)  # a condition may load a checkpoint, and must leave the core to the run that it watches


def copy_project(folder="."):
    """What a user's checkout holds, for tests that edit it."""
    Path(folder).mkdir(exist_ok=True)
    for path in [*ROOT.glob("*.py"), ROOT / "benchmark.sh"]:
        shutil.copy(path, folder)
    for name in ("ocarl_games", "ocarl_weights", "tools"):
        shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("*.pyc"))


def replace_in(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new, 1))


def checkpoint(folder="run"):
    return torch.load(Path(folder, "checkpoint.pt"), map_location="cpu", weights_only=True)


def saved_step(folder="run"):
    return checkpoint(folder)["step"] if Path(folder, "checkpoint.pt").exists() else -1


def result(folder="run"):
    return json.loads(Path(folder, "result.json").read_text())


def curves(folder="run"):
    """Every point in the event files, unfiltered: tag -> [(step, value)]."""
    points = {}
    for file in sorted(Path(folder).glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                points.setdefault(value.tag, []).append((event.step, value.simple_value))
    return {tag: sorted(values) for tag, values in points.items()}


def same(a, b):
    """Bit for bit, through nested containers of tensors."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b
