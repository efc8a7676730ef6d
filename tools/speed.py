"""The figures of docs/performance.md. Run it on an idle machine; each pair is measured side by side, on one thread.

pip install stable-baselines3==2.9.2 && python tools/speed.py
"""

import contextlib
import io
import json
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args
from unittest import mock

import numpy as np
import torch
import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))
import cnn_ppo
import hunter_env
import ocarl_ppo

ROLLOUT = 1024
ROOT = Path(__file__).parents[1]
Part = Literal["hunter", "loop", "sb3", "memory", "bfloat16", "crafter"]

# Runs the ocarl_ppo.py in its folder one rollout at a time: it prints the seconds of each, and waits to be asked again.
TAKE_TURNS = """
import sys, time, torch, ocarl_ppo
torch.set_num_threads(1)
answers, sys.stdout, advance, began = sys.stdout, sys.stderr, ocarl_ppo.Run.advance, time.perf_counter()
def pause(*arguments):
    global began
    advance(*arguments)
    print(time.perf_counter() - began, file=answers, flush=True)
    input()
    began = time.perf_counter()
ocarl_ppo.Run.advance = pause
ocarl_ppo.main(sys.argv[1:])
"""


def alone(function: Callable[..., float], *arguments: Any) -> float:
    """Call it in a fresh process on one thread, where nothing is left of an earlier measurement."""
    with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (1,)) as process:
        return process.submit(function, *arguments).result()


def run_script(script: ModuleType, preset: str, rollouts: int) -> list[float]:
    """Run the script itself, and return the moments at which its rollouts ended."""
    moments, advance = [], script.Run.advance

    def note(*arguments: Any) -> None:
        advance(*arguments)
        moments.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = f"--preset {preset} --device cpu --total-timesteps {rollouts * ROLLOUT} --run-dir".split()
        with mock.patch.object(script.Run, "advance", note):
            script.main([*settings, folder])
    return moments


def loop_rate(script: ModuleType, preset: str, rollouts: int) -> float:
    """Steps per second of the whole training loop, after one rollout of warm-up and without evaluation."""
    with mock.patch.object(script, "evaluate", return_value={"eval": {}}):
        moments = run_script(script, preset, 1 + rollouts)
    return rollouts * ROLLOUT / (moments[-1] - moments[0])


def rates_in_turns(contenders: list[tuple[Path, str]], rollouts: int) -> list[float]:
    """Steps per second of each (folder, flags). They take turns by the rollout, so that drift hits all alike."""
    with contextlib.ExitStack() as stack:
        processes = []
        for folder, flags in contenders:
            run_dir = stack.enter_context(tempfile.TemporaryDirectory())
            command = [sys.executable, "-c", TAKE_TURNS, *flags.split(), "--device", "cpu", "--run-dir", run_dir]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, text=True, **pipes))
            stack.callback(process.kill)
            processes.append(process)

        def turn(process: Any) -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        for process in processes:  # the first rollout is a warm-up
            assert process.stdout and process.stdout.readline(), "ocarl_ppo.py stopped at once"
        seconds = np.array([[turn(process) for process in processes] for _ in range(rollouts)]).sum(0)
    return (rollouts * ROLLOUT / seconds).tolist()


def hunter_rate() -> float:
    envs, actions = hunter_env.make_envs("Hunter-Z4C4-v0", 256), np.random.default_rng(0).integers(9, size=(1000, 256))
    envs.reset(seed=0)
    began = time.perf_counter()
    for action in actions:
        envs.step(action)
    return actions.size / (time.perf_counter() - began)


def crafter_rate(plain: bool, steps: int) -> float:
    """Steps for each second of CPU time of 8 envs under random actions, with frames and resets."""
    with mock.patch.dict(sys.modules, {"ocarl_games.crafter_fast": None} if plain else {}):
        actions = np.random.default_rng(0).integers(17, size=(steps // 8, 8))
        with contextlib.closing(hunter_env.make_envs("Crafter-v0", 1)) as envs:  # compile first
            envs.reset(seed=0), envs.step(actions[0, :1])
        with contextlib.closing(hunter_env.make_envs("Crafter-v0", 8)) as envs:
            began = time.process_time()
            envs.reset(seed=0)
            for action in actions:
                envs.step(action)
    return actions.size / (time.process_time() - began)


def sb3_rate(preset: str, rollouts: int) -> float:
    """Stable-Baselines3's PPO with cnn_ppo.py's network, game and settings, made the way that its manual shows."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    args = cnn_ppo.parse_args(["--preset", preset])

    class Trunk(BaseFeaturesExtractor):
        def __init__(self, observation_space: Any) -> None:
            super().__init__(observation_space, 256)
            agent = cnn_ppo.Agent(args, 9)
            self.encoder, self.mlp = agent.encoder, agent.mlp

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return self.mlp(self.encoder(images).flatten(1))

    names = ("learning_rate", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm")
    model = PPO(
        "CnnPolicy",
        make_vec_env(args.env_id, args.num_envs, seed=1),
        n_steps=args.num_steps,
        batch_size=ROLLOUT // args.num_minibatches,
        n_epochs=args.update_epochs,
        clip_range=args.clip_coef,
        policy_kwargs={"features_extractor_class": Trunk, "net_arch": []},
        device="cpu",
        **{name: getattr(args, name) for name in names},
    )
    model.learn(ROLLOUT)
    began = time.perf_counter()
    model.learn(rollouts * ROLLOUT, reset_num_timesteps=False)
    return rollouts * ROLLOUT / (time.perf_counter() - began)


def peak_megabytes(preset: str, rollouts: int) -> float:
    """Of this process after a whole run, its evaluations included."""
    run_script(ocarl_ppo, preset, rollouts)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(part: Part) -> dict[str, float]:
    if part == "bfloat16":
        plain, narrow = rates_in_turns([(ROOT, "--preset paper"), (ROOT, "--preset paper --bfloat16")], 1)
        return {"paper bfloat16 / float32": narrow / plain}
    if part == "crafter":
        ours, plain = alone(crafter_rate, False, 16_000), alone(crafter_rate, True, 2400)
        return {"crafter steps/CPU-s": ours, "plain crafter steps/CPU-s": plain, "crafter / plain": ours / plain}
    if part == "hunter":
        return {"hunter steps/s": hunter_rate()}
    if part == "loop":
        return {"paper steps/s": loop_rate(ocarl_ppo, "paper", 1), "quick steps/s": loop_rate(ocarl_ppo, "quick", 10)}
    figures: dict[str, float] = {}
    for preset, rollouts in (("paper", 1), ("quick", 10)):
        if part == "sb3":
            ours = loop_rate(cnn_ppo, f"{preset} --optimizer adam", rollouts)  # as theirs
            theirs = alone(sb3_rate, preset, rollouts)
            figures |= {
                f"{preset} cnn steps/s": ours,
                f"{preset} sb3 steps/s": theirs,
                f"{preset} cnn / sb3": ours / theirs,
            }
        else:
            for count in (rollouts, 10 * rollouts):
                figures[f"{preset} MB after {count} rollouts"] = alone(peak_megabytes, preset, count)
    return figures


def main(parts: tuple[Part, ...] = get_args(Part), repeats: int = 3, out: Path | None = None) -> None:
    """Print the median and range of each figure; `out` names a JSON file for all of them. Memory is measured once."""
    torch.set_num_threads(1)
    figures: dict[str, list[float]] = {}
    for part in sorted(parts, key=lambda part: part != "memory"):  # a new process inherits this one's peak memory
        rounds = [measure(part) for _ in range(1 if part == "memory" else repeats)]
        for name in rounds[0]:
            values = figures[name] = [round(figure[name], 3) for figure in rounds]
            print(
                f"{name:<30}{statistics.median(values):>12,.2f}   ({min(values):,.2f} to {max(values):,.2f})",
                flush=True,
            )
    if out:
        info = Path("/proc/cpuinfo")
        cpus = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        about = {
            "format": 1,
            "kind": "speed",
            "cpu": cpus[0] if cpus else platform.machine(),
            "torch": torch.__version__,
        }
        out.write_text(json.dumps(about | {"figures": figures}, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
