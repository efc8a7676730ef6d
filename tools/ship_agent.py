"""Ships a finished run's agent for --pretrained, and films it for the docs: `python tools/ship_agent.py FOLDER`."""

import sys
import tempfile
from pathlib import Path

import torch
import tyro
from PIL import Image

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
import hunter_env  # noqa: E402
import ocarl_ppo  # noqa: E402

FOR_RESUMING = ("optimizer", "games", "rng", "logs", "inputs")


def main(run_dir: tyro.conf.Positional[Path], root: Path = ROOT) -> None:
    """Writes into `root`'s ocarl_weights/ and docs/images/."""
    ocarl_ppo.load(run_dir / "result.json", "result")  # only a finished run has one
    checkpoint = {name: x for name, x in ocarl_ppo.load_checkpoint(run_dir).items() if name not in FOR_RESUMING}
    checkpoint["kept"].pop("inputs")
    path, images = root / "ocarl_weights/ocarl_ppo-agent.pt", root / "docs/images"
    torch.save(checkpoint, path)

    agent = ocarl_ppo.load_agent(path)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        hunter_env.evaluate(agent.act, "Hunter-Z4C4-v0", gif=Path(folder, "film.gif"), view=agent.view)
        (images / "hunter-agent.gif").write_bytes(Path(folder, "film.gif").read_bytes())
        with Image.open(Path(folder, "film-view.gif")) as view:
            view.save(images / "hunter-view.png")
    print(f"Wrote {path}, and hunter-agent.gif and hunter-view.png in {images}")


if __name__ == "__main__":
    tyro.cli(main)
