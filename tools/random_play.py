"""Random play under the protocol of a training run: the same steps, envs and episode statistics.

python tools/random_play.py --env-id Crafter-v0 --total-timesteps 1000000 --run-dir runs/random
"""

import contextlib
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))
import hunter_env


@dataclass
class Args:
    run_dir: str  # the folder for result.json
    env_id: str = "Crafter-v0"
    seed: int = 1
    total_timesteps: int = 1_000_000
    num_envs: int = 32
    trust_code: bool = False  # keep a result although this script or its game has changed since


def parse_args(argv: list[str] | None = None) -> Args:
    args = tyro.cli(Args, args=argv)
    args.env_id, args.run_dir = hunter_env.canonical_id(args.env_id), str(Path(args.run_dir).expanduser())
    return args


def prepare(args: Args) -> dict[str, Any]:
    """The start of its result. Refuses a folder that holds another."""
    settings = {name: x for name, x in asdict(args).items() if name not in ("run_dir", "trust_code")}
    codes = {"code": hunter_env.code_id(__file__), "game_code": hunter_env.game_code(args.env_id)}
    path = Path(args.run_dir, "result.json")
    if path.exists():
        earlier = json.loads(path.read_bytes())
        if earlier["args"] != settings:
            raise SystemExit(f"{args.run_dir} holds a run with other settings: choose another --run-dir")
        if any(hunter_env.lineage(earlier.get(name), now)[1] for name, now in codes.items()) and not args.trust_code:
            raise SystemExit(f"the code has changed since {path}: choose another --run-dir, or add --trust-code")
    header = {"format": 1, "kind": "reference", "script": Path(__file__).stem}
    return header | codes | {"args": settings, "defaults": settings}


def main(args: Args) -> None:
    result, path = prepare(args), Path(args.run_dir, "result.json")
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    policy = hunter_env.random_policy(hunter_env.count_actions(args.env_id), args.seed)
    games = hunter_env.make_episodes(args.env_id, args.num_envs, args.total_timesteps, args.seed, args.run_dir)
    with contextlib.closing(games):
        frames = games.reset()
        while games.steps < args.total_timesteps:
            frames = games.step(policy(frames))[0]
    scores = {args.env_id: hunter_env.evaluate(policy, args.env_id, seed=args.seed)}
    result |= {"steps": args.total_timesteps, "eval": scores, **games.summary()}
    draft = path.with_name(".result.json.tmp")
    draft.write_text(json.dumps(result, indent=1) + "\n")
    draft.replace(path)


if __name__ == "__main__":
    main(parse_args())
