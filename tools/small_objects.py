"""How small an object the detector finds: trains one on a game's frames, and scores it on unseen ones.

pip install ale-py==0.12.1 && python tools/small_objects.py Freeway --pictures saturated --flags="--object-size 4"
"""

import json
import shlex
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from PIL import Image, ImageEnhance
from scipy import ndimage

sys.path.insert(0, str(Path(__file__).parents[1]))
import hunter_env
import space_pretrain

Game = Literal["Pong", "Freeway", "Squares"]
Pictures = Literal["plain", "thickened", "saturated"]
Scene = tuple[np.ndarray, dict[str, np.ndarray]]  # a picture, and kind -> which of its pixels show such an object
NEAR = 3  # an object is found if a box's centre is within this many pixels of its own, both across and down
PONG_COLOURS = {"ball": [(236, 236, 236)], "paddle": [(213, 130, 74), (92, 186, 92)]}
SQUARE_SIDES = (2, 3, 4, 8, 16)  # in a picture of 256 pixels


def squares(seed: int) -> Iterator[Scene]:
    """White squares on grey, one of each size, in separate tiles of a 4x4 grid."""
    rng = np.random.default_rng(seed)
    while True:
        picture, masks = np.full((256, 256, 3), 80, np.uint8), {}
        for side, tile in zip(SQUARE_SIDES, rng.permutation(16), strict=False):
            top, left = 64 * np.array(divmod(tile, 4)) + rng.integers(12, 36, size=2)
            mask = masks[f"side {side / 4:g}"] = np.zeros((256, 256), bool)
            mask[top : top + side, left : left + side] = True
            picture[mask] = 255
        yield picture, masks


def atari(game: str, seed: int) -> Iterator[Scene]:
    """Random play. Objects are told by their colours, within the playing field."""
    env, rng = gym.make(f"ale_py:ALE/{game}-v5"), np.random.default_rng(seed)
    env.reset(seed=seed)
    field = np.zeros((210, 160), bool)
    field[slice(34, 194) if game == "Pong" else slice(24, 184)] = True
    while True:
        picture, _, terminated, truncated, _ = env.step(rng.integers(env.action_space.n))  # type: ignore[attr-defined]
        if game == "Pong":
            masks = {kind: (picture[:, :, None] == x).all(3).any(2) for kind, x in PONG_COLOURS.items()}
        else:  # the road is grey, and the chickens and the middle lines are this yellow
            masks = {"car": (np.ptp(picture, axis=2) > 20) & (picture != (252, 252, 84)).any(2)}
        yield picture, {kind: mask & field for kind, mask in masks.items()}
        if terminated or truncated:
            env.reset()


def prepare(picture: np.ndarray, pictures: Pictures) -> np.ndarray:
    """What a wrapper might do before the picture shrinks."""
    if pictures == "thickened":
        return ndimage.maximum_filter(picture, (5, 5, 1))
    if pictures == "saturated":
        return np.array(ImageEnhance.Color(Image.fromarray(picture)).enhance(4))
    return picture


def watch(
    game: Game, seed: int, count: int, pictures: Pictures = "plain"
) -> tuple[np.ndarray, list[dict[str, np.ndarray]]]:
    """64x64 frames, and for each the centres (n, 2) of each kind of object, as x and y."""
    frames, centres = [], []
    for _, (picture, masks) in zip(
        range(count), squares(seed) if game == "Squares" else atari(game, seed), strict=False
    ):
        frames.append(hunter_env.to_frame(prepare(picture, pictures)))
        centres.append({kind: centres_of(mask) for kind, mask in masks.items()})
    return np.stack(frames), centres


def centres_of(mask: np.ndarray) -> np.ndarray:
    boxes = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
    middles = np.array([[(x.start + x.stop) / 2 for x in box] for box in boxes]).reshape(-1, 2)
    return (space_pretrain.FRAME * middles / mask.shape)[:, ::-1]


def recall(boxes: list[np.ndarray], truth: list[dict[str, np.ndarray]]) -> dict[str, float]:
    """Kind -> the share of its objects that have a box. `boxes` holds each frame's centres (n, 2)."""
    found: dict[str, list[bool]] = defaultdict(list)
    for centres, objects in zip(boxes, truth, strict=True):
        for kind, places in objects.items():
            found[kind] += (np.abs(places[:, None] - centres) <= NEAR).all(2).any(1).tolist()
    return {kind: float(np.mean(hits)) for kind, hits in found.items()}


def main(
    game: tyro.conf.Positional[Game],
    flags: str = "",
    pictures: Pictures = "plain",
    num_frames: int = 5000,
    out: Path = Path("runs/small-objects.json"),
) -> None:
    """`flags` go to space_pretrain.py."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/frames.npy", watch(game, 1, num_frames, pictures)[0])
        args = space_pretrain.parse_args([*shlex.split(flags), "--frames", f"{folder}/frames.npy", "--run-dir", folder])
        trained = space_pretrain.train(args)
        file = space_pretrain.load(Path(folder, "detector.pt"), "detector")
    detector = space_pretrain.Detector(len(file["names"]), file["relative"])
    detector.load_state_dict(file["weights"])

    unseen, truth = watch(game, 2, num_frames // 5, pictures)
    with torch.no_grad():
        present, centre, _, _ = detector(space_pretrain.to_images(torch.from_numpy(unseen)))
    boxes = [x[kept].numpy() for x, kept in zip(centre, present, strict=True)]
    found = {"recall": recall(boxes, truth), "boxes_per_frame": float(present.sum() / len(present))}
    about = {"format": 1, "kind": "small-objects", "game": game, "flags": flags, "pictures": pictures}
    about |= {"num_frames": num_frames, "seed": args.seed, "hardware": trained["hardware"]}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(about | found, indent=1) + "\n")
    print(found, f"Wrote {out}", sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
