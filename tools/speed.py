"""The figures of docs/performance.md. Run it on an idle machine; each pair is measured side by side, on one thread.

pip install stable-baselines3==2.9.2 && python tools/speed.py
"""

import contextlib
import io
import json
import resource
import statistics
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
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).parents[1]))
import cnn_ppo
import hunter_env
import ocarl_ppo

ROLLOUT = 1024
Part = Literal["hunter", "loop", "sb3", "memory"]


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
    with mock.patch.object(script, "evaluate", return_value={}):
        moments = run_script(script, preset, 1 + rollouts)
    return rollouts * ROLLOUT / (moments[-1] - moments[0])


def hunter_rate() -> float:
    envs, actions = hunter_env.make_envs("Hunter-Z4C4-v0", 256), np.random.default_rng(0).integers(9, size=(1000, 256))
    envs.reset(seed=0)
    began = time.perf_counter()
    for action in actions:
        envs.step(action)
    return actions.size / (time.perf_counter() - began)


def matmul_rate() -> float:
    """FLOP per second of the fastest of several large float32 products."""
    rates = []
    for size in (512, 1024, 2048) * 3:
        matrix, began = torch.ones(size, size), time.perf_counter()
        matrix @ matrix
        rates.append(2 * size**3 / (time.perf_counter() - began))
    return max(rates)


def flop_per_step() -> float:
    """Of the paper preset, by torch's counter: the detector and the agent once, and each epoch's two passes."""
    args = ocarl_ppo.parse_args([])
    agent, frames = ocarl_ppo.Agent(args, 9), torch.from_numpy(hunter_env.make_envs(args.env_id, 8).reset(seed=0)[0])
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        inputs = agent.perceive(frames)
        agent(*inputs)
        for _ in range(args.update_epochs):
            torch.stack([output.sum() for output in agent(*inputs)]).sum().backward()
    return counter.get_total_flops() / len(frames)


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
    if part == "hunter":
        return {"hunter steps/s": hunter_rate()}
    if part == "loop":
        rate, flop = matmul_rate(), flop_per_step()
        paper, quick = loop_rate(ocarl_ppo, "paper", 1), loop_rate(ocarl_ppo, "quick", 10)
        figures = {"matmul GFLOP/s": rate / 1e9, "paper MFLOP/step": flop / 1e6, "paper steps/s": paper}
        return figures | {"paper / limit": paper * flop / rate, "quick steps/s": quick, "quick / paper": quick / paper}
    figures = {}
    for preset, rollouts in (("paper", 1), ("quick", 10)):
        if part == "sb3":
            ours, theirs = loop_rate(cnn_ppo, preset, rollouts), alone(sb3_rate, preset, rollouts)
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
    for part in parts:
        rounds = [measure(part) for _ in range(1 if part == "memory" else repeats)]
        for name in rounds[0]:
            values = figures[name] = [round(figure[name], 3) for figure in rounds]
            print(
                f"{name:<30}{statistics.median(values):>12,.2f}   ({min(values):,.2f} to {max(values):,.2f})",
                flush=True,
            )
    if out:
        about = {
            "format": 1,
            "kind": "speed",
            "cpu": torch.cpu.get_capabilities()["cpu_name"],
            "torch": torch.__version__,
        }
        out.write_text(json.dumps(about | {"figures": figures}, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
