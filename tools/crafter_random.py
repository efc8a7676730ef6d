"""A random policy on Crafter, under the protocol of a training run: the same steps, envs and episode statistics.

python tools/crafter_random.py --seed 1
"""

import contextlib
import json
import sys
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))
import hunter_env


def main(
    seed: int = 1,
    total_timesteps: int = 307_200,
    num_envs: int = 32,
    out: Path = Path("runs/crafter-random"),
    run_dir: Path | None = None,
) -> None:
    """Write `out`/random-seed`seed`.json or, as the report expects, `run_dir`/result.json."""
    env_id = "Crafter-v0"
    policy = hunter_env.random_policy(hunter_env.count_actions(env_id), seed)
    with contextlib.closing(hunter_env.Episodes(env_id, num_envs, total_timesteps, seed)) as games:
        frames = games.reset()
        while games.steps < total_timesteps:
            frames = games.step(policy(frames))[0]
    args = {"env_id": env_id, "seed": seed, "total_timesteps": total_timesteps, "num_envs": num_envs}
    result = {"format": 1, "kind": "reference", "script": Path(__file__).stem, "args": args, "steps": games.steps}
    result |= {"eval": {env_id: hunter_env.evaluate(policy, env_id)}, **games.summary()}
    path = run_dir / "result.json" if run_dir else out / f"random-seed{seed}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
