"""Films a Crafter agent beside what it detects, for the docs: `python tools/film_crafter.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import torch
import tyro

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
import hunter_env  # noqa: E402
import ocarl_ppo  # noqa: E402

CRAFTER = "Crafter-v0"
DAYLIGHT = 140  # steps before dusk, whose noise would make the file several times as large


def main(run_dir: tyro.conf.Positional[Path], gif: Path = ROOT / "docs/images/crafter-agent.gif") -> None:
    """The first day of the first evaluation episode, with the first attention head."""
    agent = ocarl_ppo.load_agent(run_dir)
    if agent.args.env_id != CRAFTER:
        raise SystemExit(f"{run_dir} was trained on {agent.args.env_id}, not on Crafter")
    torch.manual_seed(0)
    seen: list[np.ndarray] = []
    hunter_env.evaluate(agent.act, CRAFTER, episodes=1, watch=lambda before, *_: seen.extend(before))
    frames = np.stack(seen[:DAYLIGHT])
    view = agent.view(frames)
    view["attention"] = view["attention"][:, :1]
    hunter_env.save_gif(hunter_env.draw_view(CRAFTER, frames, **view), gif, scale=1)
    print(f"Wrote {gif}")


if __name__ == "__main__":
    tyro.cli(main)
