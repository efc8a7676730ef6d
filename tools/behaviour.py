"""What a trained OCARL agent does on Hunter: whether a failure lies in its labels, its skills or its choice of them.

python tools/behaviour.py --run-dir runs/benchmark/quick/Hunter-Z4C0-Z0C4-v0__ocarl_ppo__1
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))
import hunter_env
import ocarl_ppo

TASKS = tuple(f"Hunter-{task}-v0" for task in ("Z0C4", "Z4C0", "Z4C1", "Z4C4"))


@torch.no_grad()
def observe(agent: ocarl_ppo.Agent, task: str, episodes: int) -> dict[str, float]:
    """Means per episode, the share of actions that are shots, and the share of frames without a wrong label."""
    kinds = hunter_env.HUNTER_KINDS
    kind_of_category = np.array([kinds.index(name) if name in kinds else -1 for name in agent.names])
    shots, right = [], []

    def policy(frames: np.ndarray) -> np.ndarray:
        pixels, category = agent.perceive(torch.from_numpy(frames))
        actions = ocarl_ppo.sample_actions(agent(pixels, category)[0]).numpy()
        shots.append(actions >= 5)
        right.append((kind_of_category[category.numpy()] == hunter_env.read_grids(frames).reshape(-1, 64)).all(1))
        return actions

    torch.manual_seed(0)
    means = hunter_env.count_interactions(policy, task, episodes)
    return means | {"shots": float(np.concatenate(shots).mean()), "labelled_right": float(np.concatenate(right).mean())}


def main(
    run_dir: Path, tasks: tuple[str, ...] = TASKS, episodes: int = 500, out: Path = Path("runs/behaviour")
) -> None:
    """Play the checkpoint in `run_dir`, and write `out`/NAME.json, where NAME is the run's."""
    checkpoint = ocarl_ppo.load(run_dir / "checkpoint.pt", "checkpoint")
    args = ocarl_ppo.parse_args(["--eval-only", "--run-dir", str(run_dir)])
    try:
        for task in (args.env_id, *tasks):
            hunter_env.hunter_tasks(task)
        agent = ocarl_ppo.Agent(args, hunter_env.NUM_ACTIONS)
        agent.load_state_dict(checkpoint["agent"])
        found = {task: observe(agent, task, episodes) for task in tasks}
    except hunter_env.GameError as error:
        raise SystemExit(str(error)) from None
    about = {"format": 1, "kind": "behaviour", "args": checkpoint["args"], "steps": checkpoint["step"]}
    path = out / f"{run_dir.resolve().name}.json"
    out.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(about | {"episodes": episodes, "tasks": found}, indent=1) + "\n")
    print(f"Wrote {path}")


if __name__ == "__main__":
    tyro.cli(main)
